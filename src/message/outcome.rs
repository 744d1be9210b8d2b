//! What happened to a message, and what that means for it: ack, retry or dead letter.

use super::body::{self, MAX_ERROR_BYTES};
use super::{History, Message};
use crate::support::text::clip;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// At least one store has the material, and the row has its URL.
    Stored,
    /// All of that was so already.
    Duplicate,
    /// The verification was erased, so the message is dropped.
    Erased,
    Failed(Failure),
    /// PostgreSQL or every store is down. This says nothing about the message.
    Outage,
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Why an attempt failed. `detail` never holds material.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    NotJson,
    BadField,
    BadMaterial,
    BadProperties,
    TooLarge,
    Conflict,
    RowMissing,
    RowLocked,
    RowRefused,
    StoresFailed,
    Unverifiable,
    /// A queue that counts deliveries gave it to a connection that was then lost.
    ConnectionLost,
    /// The broker made it a dead letter.
    DeliveryLimit,
    /// Another consumer made it a dead letter.
    Unknown,
}

impl Reason {
    pub fn because(self, detail: impl Into<String>) -> Failure {
        Failure { reason: self, detail: detail.into() }
    }

    /// The word that headers, tables and `dlq list --reason` use.
    pub fn code(self) -> &'static str {
        self.into()
    }

    /// The message itself is at fault, so its bytes are evidence and stay untouched.
    fn is_bad_input(self) -> bool {
        matches!(
            self,
            Self::NotJson | Self::BadField | Self::BadMaterial | Self::BadProperties | Self::TooLarge
        )
    }

    pub fn is_permanent(self) -> bool {
        self.is_bad_input() || self == Self::Conflict
    }
}

/// Where a failed message goes next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Retry,
    Dead,
}

impl Failure {
    /// Writes this failure into the message's history, and says where the message goes.
    pub fn mark(&self, message: &mut Message, max_retries: i32) -> Fate {
        // These use up no attempt. The message only waits, with no limit.
        let waits = matches!(self.reason, Reason::RowLocked | Reason::ConnectionLost);
        let retry_count = message.envelope.history.retry_count.saturating_add(i32::from(!waits));
        let error = clip(&self.detail, MAX_ERROR_BYTES);
        if !self.reason.is_bad_input()
            && let Some(body) = body::with_last_error(&message.body, error)
        {
            message.body = body.into();
        }
        message.envelope.history = History {
            retry_count,
            unreadable: false,
            reason: Some(self.reason.code().into()),
            error: Some(error.into()),
        };
        if self.reason.is_permanent() || (!waits && retry_count > max_retries) {
            Fate::Dead
        } else {
            Fate::Retry
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Envelope;

    fn attempts(reason: Reason, count: usize) -> (Vec<(Fate, i32)>, Vec<u8>) {
        let mut message = Message { body: r#"{"lastError":null}"#.into(), envelope: Envelope::default() };
        let fates = (0..count)
            .map(|_| (reason.because("why").mark(&mut message, 3), message.envelope.history.retry_count))
            .collect();
        (fates, message.body.into())
    }

    #[test]
    fn three_retries_and_then_a_dead_letter() {
        let (fates, body) = attempts(Reason::StoresFailed, 4);
        assert_eq!(fates, [(Fate::Retry, 1), (Fate::Retry, 2), (Fate::Retry, 3), (Fate::Dead, 4)]);
        assert_eq!(body, br#"{"lastError":"why"}"#);
    }

    #[test]
    fn a_locked_row_spends_no_attempt() {
        assert_eq!(attempts(Reason::RowLocked, 9).0, [(Fate::Retry, 0); 9]);
    }

    #[test]
    fn bad_input_dies_at_once_with_its_bytes_intact() {
        assert_eq!(attempts(Reason::BadField, 1), (vec![(Fate::Dead, 1)], br#"{"lastError":null}"#.to_vec()));
    }
}
