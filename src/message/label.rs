//! What can be said of a message without showing its body.

use std::fmt;

use super::body::Fields;
use super::{Message, key};
use crate::support::text::{clip, storable};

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
        let short = |text: Option<String>| text.map(|text| storable(clip(&text, key::MAX_BYTES)));
        Self {
            certify_id: short(fields.certify_id()),
            username: short(fields.username()),
            reason: short(history.reason.clone()),
            // Spring's consumer leaves its error in the body alone.
            last_error: history.error.clone().or_else(|| fields.last_error()).as_deref().map(storable),
            retry_count: history.retry_count,
        }
    }
}

/// As log fields. The username is left to those who must log it.
impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [certify_id, reason, last_error] = [&self.certify_id, &self.reason, &self.last_error]
            .map(|text| text.as_deref().unwrap_or_default());
        write!(
            formatter,
            "certify_id={certify_id:?} retry_count={} reason={reason:?} last_error={last_error:?}",
            self.retry_count
        )
    }
}
