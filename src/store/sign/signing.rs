//! What both kinds of signature are made of.

use std::sync::Arc;

use aws_lc_rs::hmac;
use time::{Date, OffsetDateTime};
use ureq::http::{HeaderMap, HeaderValue};

use crate::config::store::{Kind, StoreConfig};
use crate::store::error::{Class, Error};
use crate::store::keys::Keys;

/// The body is bound to the signature by its signed `Content-MD5`, so no second digest is needed.
pub const PAYLOAD: &str = "UNSIGNED-PAYLOAD";

/// The parameters after the `?`, not yet encoded.
pub type Query<'a> = [(&'a str, &'a str)];

/// What is derived from a secret key, and is good for one day.
pub struct DayKey {
    pub keys: Arc<Keys>,
    pub day: Date,
    pub key: hmac::Key,
}

/// All that one signature is made with.
pub struct Signing<'a> {
    pub config: &'a StoreConfig,
    pub day_key: Arc<DayKey>,
    pub now: OffsetDateTime,
    pub stamp: String,
}

impl Signing<'_> {
    pub fn keys(&self) -> &Keys {
        &self.day_key.keys
    }

    pub fn signature_of(&self, text: &str) -> String {
        hex::encode(hmac::sign(&self.day_key.key, text.as_bytes()))
    }
}

/// The parameters in the form that this kind of store signs. They are sent in that form too.
pub fn query_string(kind: Kind, query: &Query) -> String {
    let mut query = query.to_vec();
    query.sort_unstable();
    let parameter = |(name, value): &(&str, &str)| match (kind, *value) {
        (Kind::Oss, "") => (*name).to_owned(),
        _ => format!("{name}={}", ::s3::signing::uri_encode(value, true)),
    };
    Vec::from_iter(query.iter().map(parameter)).join("&")
}

/// A line for each header, sorted, and their names.
pub fn header_lines(headers: &HeaderMap) -> (String, String) {
    let mut headers = Vec::from_iter(headers);
    headers.sort_unstable_by_key(|(name, _)| name.as_str());
    let (mut lines, mut names) = (String::with_capacity(256), String::with_capacity(128));
    for (name, value) in headers {
        lines.extend([name.as_str(), ":", &String::from_utf8_lossy(value.as_bytes()), "\n"]);
        names.extend([if names.is_empty() { "" } else { ";" }, name.as_str()]);
    }
    (lines, names)
}

pub fn value(text: &str) -> Result<HeaderValue, Error> {
    text.try_into().map_err(|_| unsignable("the credentials hold characters that no header can"))
}

pub fn unsignable(cause: impl std::fmt::Display) -> Error {
    Error::new(Class::Operator, format!("cannot sign: {cause}"))
}
