//! What a message is, and what becomes of it. Nothing here does I/O.

pub mod body;
pub mod content;
pub mod key;
pub mod keyring;
pub mod label;
pub mod material;
mod md5_lanes;
pub mod outcome;
mod outline;
pub mod picture;
mod source;

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A message as it travels and as it is held. It has no `Debug`, since the body is material.
#[derive(Clone)]
pub struct Message {
    pub body: Bytes,
    pub envelope: Envelope,
}

/// The AMQP properties and headers that are safe to publish again.
///
/// Held messages keep this as JSON, so a field's name must never change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Envelope {
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub correlation_id: Option<String>,
    pub message_id: Option<String>,
    pub message_type: Option<String>,
    pub app_id: Option<String>,
    pub priority: Option<u8>,
    pub timestamp: Option<u64>,
    pub headers: BTreeMap<String, Header>,
    pub history: History,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Header {
    Text(String),
    Flag(bool),
    Int(i32),
    Long(i64),
}

/// How earlier attempts went. The default is that of a new message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub retry_count: i32,
    /// The retry header was there, but held no count.
    pub unreadable: bool,
    pub reason: Option<String>,
    pub error: Option<String>,
}
