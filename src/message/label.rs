//! What can be said of a message without showing its body.

use strum::VariantNames;

use super::body::Fields;
use super::outcome::Reason;
use super::{Message, key};
use crate::support::redact;
use crate::support::text::storable;

#[derive(Clone)]
pub struct Label {
    pub certify_id: Option<String>,
    pub username: Option<String>,
    pub reason: Option<String>,
    pub last_error: Option<String>,
    pub retry_count: i32,
}

impl Label {
    pub fn of(message: &Message) -> Self {
        let (fields, history) = (Fields::salvage(&message.body), &message.envelope.history);
        // `erase` finds a message by these, so they stay exact unless no key could hold them.
        let name =
            |text: String| storable(&if text.len() > key::MAX_BYTES { redact::excerpt(&text) } else { text });
        // Spring's consumer leaves its error in the body alone.
        let error = history.error.clone().or_else(|| fields.last_error());
        Self {
            certify_id: fields.certify_id().map(name),
            username: fields.username().map(name),
            reason: history.reason.as_deref().map(known_reason),
            last_error: error.map(|text| storable(&redact::excerpt(&text))),
            retry_count: history.retry_count,
        }
    }
}

/// A reason travels in a header, where any program can write anything.
pub fn known_reason(code: &str) -> String {
    if Reason::VARIANTS.contains(&code) { code } else { Reason::Unknown.code() }.into()
}
