//! Keys in the forms that the `age` tool reads and writes.

// The crate prefers its post-quantum keys, but only age 1.3 and later can use those.
#![allow(deprecated)]

use age::secrecy::{ExposeSecret, SecretString};
use age::{pq, x25519};

/// The length of a usual public key. A post-quantum one is named by this much of its start.
const NAME_CHARS: usize = 62;

/// A public key.
pub struct Recipient {
    pub text: String,
    pub(super) is_post_quantum: bool,
    pub(super) key: Box<dyn age::Recipient + Send + Sync>,
}

/// A secret key.
pub struct Identity {
    pub recipient: Recipient,
    pub(super) key: Box<dyn age::Identity + Send + Sync>,
}

impl Recipient {
    pub fn parse(text: &str) -> Option<Self> {
        let usual = text.parse().map(|key: x25519::Recipient| Self::of(key, false));
        usual.or_else(|_| text.parse().map(|key: pq::Recipient| Self::of(key, true))).ok()
    }

    fn of(key: impl age::Recipient + ToString + Send + Sync + 'static, is_post_quantum: bool) -> Self {
        Self { text: key.to_string(), is_post_quantum, key: Box::new(key) }
    }

    pub(super) fn name(&self) -> String {
        self.text[..NAME_CHARS].into()
    }
}

impl Identity {
    pub fn parse(text: &str) -> Option<Self> {
        match text.parse::<x25519::Identity>() {
            Ok(key) => Some(Self { recipient: Recipient::of(key.to_public(), false), key: Box::new(key) }),
            Err(_) => {
                let key = text.parse::<pq::Identity>().ok()?;
                Some(Self { recipient: Recipient::of(key.to_public(), true), key: Box::new(key) })
            }
        }
    }

    /// A new one, and its secret text.
    pub fn generate(post_quantum: bool) -> (Self, SecretString) {
        let text = match post_quantum {
            true => pq::Identity::generate().to_string(),
            false => x25519::Identity::generate().to_string(),
        };
        (Self::parse(text.expose_secret()).expect("the crate reads what it writes"), text)
    }
}
