//! Encryption at rest. An upload that names a method overrides the bucket's own, which may be stronger.
//! So a method is named only once an upload that named none has come back unencrypted.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::http::{HeaderMap, HeaderValue};

use super::answer::Answer;
use crate::config::store::{Kind, StoreConfig};

const WARN_EVERY: Duration = Duration::from_hours(1);

/// On OSS, KMS wraps a key for the cipher that this names, or else for AES-256.
const OSS_CIPHER: &str = "x-oss-server-side-data-encryption";

/// What an upload asks for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Method {
    #[default]
    BucketDefault,
    Aes256,
    Kms {
        sm4: bool,
    },
}

/// A vendor's words for it.
struct Names {
    method_header: &'static str,
    kms: &'static str,
    key_header: &'static str,
}

fn names(kind: Kind) -> Names {
    let (method_header, kms, key_header) = match kind {
        Kind::Cos => {
            ("x-cos-server-side-encryption", "cos/kms", "x-cos-server-side-encryption-cos-kms-key-id")
        }
        Kind::Oss => ("x-oss-server-side-encryption", "KMS", "x-oss-server-side-encryption-key-id"),
        Kind::S3 => {
            ("x-amz-server-side-encryption", "aws:kms", "x-amz-server-side-encryption-aws-kms-key-id")
        }
    };
    Names { method_header, kms, key_header }
}

impl Method {
    /// What to ask for, given the answer to an upload that asked for nothing. `None` means that it was refused.
    pub fn after(config: &StoreConfig, plain: Option<&Answer>) -> Self {
        let default = plain.and_then(|answer| reported(config, answer));
        match &config.kms_key {
            Some(_) => {
                let cipher = plain.and_then(|answer| answer.header(OSS_CIPHER)).or(default);
                Self::Kms { sm4: config.kind == Kind::Oss && cipher == Some("SM4") }
            }
            None if config.encrypt && default.is_none() => Self::Aes256,
            None => Self::BucketDefault,
        }
    }

    pub fn add_headers(self, config: &StoreConfig, headers: &mut HeaderMap) -> ureq::http::Result<()> {
        let names = names(config.kind);
        match self {
            Self::BucketDefault => {}
            Self::Aes256 => _ = headers.insert(names.method_header, HeaderValue::from_static("AES256")),
            Self::Kms { sm4 } => {
                headers.insert(names.method_header, HeaderValue::from_static(names.kms));
                headers.insert(names.key_header, config.kms_key.as_deref().unwrap_or_default().try_into()?);
                if sm4 {
                    headers.insert(OSS_CIPHER, HeaderValue::from_static("SM4"));
                }
            }
        }
        Ok(())
    }
}

/// The method with which the store says that it encrypted an upload.
pub fn reported<'a>(config: &StoreConfig, answer: &'a Answer) -> Option<&'a str> {
    let method =
        [config.kind, Kind::S3].into_iter().find_map(|kind| answer.header(names(kind).method_header));
    method.filter(|method| !method.is_empty())
}

/// Whether the answer to an upload shows all that the configuration asks for.
pub fn is_confirmed(config: &StoreConfig, answer: &Answer) -> bool {
    let enough = |method: &str| config.kms_key.is_none() || method.to_ascii_lowercase().contains("kms");
    !config.encrypt || reported(config, answer).is_some_and(enough)
}

/// What is known of one bucket.
#[derive(Default)]
pub struct Encryption {
    pub method: Mutex<Method>,
    warned: Mutex<Option<Instant>>,
}

impl Encryption {
    pub fn warn_unless_confirmed(&self, config: &StoreConfig, answer: &Answer) {
        if is_confirmed(config, answer) {
            return;
        }
        let mut warned = self.warned.lock();
        if warned.is_none_or(|last| last.elapsed() > WARN_EVERY) {
            *warned = Some(Instant::now());
            log::warn!(
                store:% = config.name; "an upload was to be encrypted at rest, and the store does not confirm it"
            );
        }
    }
}
