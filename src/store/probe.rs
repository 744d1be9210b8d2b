//! The probe object: proof that a store takes writes, and that the public cannot read them.

use std::time::{Duration, Instant};

use super::bucket::Bucket;
use super::client::Answer;
use super::error::Error;
use crate::message::content::Content;
use crate::message::key;
use crate::support::text::random_id;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Shorter, since on a VM with no way out this wait is spent at every probe.
const PUBLIC_URL_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether the store answers and knows our credentials, found without writing to it.
pub fn ping(bucket: &Bucket) -> Result<(), Error> {
    match bucket.get(&key_of("none"), Instant::now() + TIMEOUT) {
        // Write-only credentials get this, and are enough.
        Err(error) if error.code == "AccessDenied" => Ok(()),
        result => result.map(drop),
    }
}

fn key_of(name: &str) -> String {
    format!("{}_probe/{name}.json", key::PREFIX)
}

pub struct Probe<'a> {
    bucket: &'a Bucket,
    key: String,
    content: Content,
}

pub enum Privacy {
    Private,
    /// The endpoint is private, but the public URL gave no clear answer, for this reason.
    PublicUrlUnreachable(String),
}

impl<'a> Probe<'a> {
    /// Each probe has a key of its own, so that one process's delete cannot pass for another's privacy.
    pub fn new(bucket: &'a Bucket) -> Self {
        Self {
            bucket,
            key: key_of(&random_id()),
            content: Content::new(format!(r#"{{"probe":"{}"}}"#, random_id())),
        }
    }

    pub fn write(&self) -> Result<Answer, Error> {
        self.bucket.put(&self.key, &self.content, Instant::now() + TIMEOUT)
    }

    /// Whether the store gives back what was written.
    pub fn read(&self) -> Result<bool, Error> {
        let found = self.bucket.get(&self.key, Instant::now() + TIMEOUT)?;
        Ok(found.is_some_and(|found| found.md5 == self.content.md5))
    }

    pub fn delete(&self) -> Result<(), Error> {
        self.bucket.delete(&self.key, Instant::now() + TIMEOUT)
    }

    /// Asks for the written object with no credentials, at the endpoint and at the public URL.
    pub fn privacy(&self) -> Result<Privacy, Unsafe> {
        let config = &self.bucket.config;
        self.ask(config.endpoint.as_str(), TIMEOUT)?;
        if config.public_url == config.endpoint {
            return Ok(Privacy::Private);
        }
        match self.ask(config.public_url.as_str(), PUBLIC_URL_TIMEOUT) {
            Err(Unsafe::Unknown { at, cause }) => Ok(Privacy::PublicUrlUnreachable(format!("{at}: {cause}"))),
            result => result.map(|()| Privacy::Private),
        }
    }

    fn ask(&self, base: &str, timeout: Duration) -> Result<(), Unsafe> {
        let unknown = |cause| Unsafe::Unknown { at: base.into(), cause };
        let answer = self
            .bucket
            .get_anonymously(&[base, &self.key].concat(), Instant::now() + timeout)
            .map_err(unknown)?;
        // A login page also answers 200, so it is the content that tells.
        let written = self.content.to_vec();
        if answer.body().windows(written.len()).any(|part| part == written) {
            return Err(Unsafe::Public { at: base.into() });
        }
        match answer.status().as_u16() {
            408 | 429 | 500.. => Err(unknown(Error::from_response(&answer))),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unsafe {
    #[error(
        "anyone can read objects at {at}, so it gets no material; make the bucket private, remove any \
         public-read policy on identity-material/*, and make any CDN before it ask for a signature"
    )]
    Public { at: String },
    #[error("cannot tell whether {at} is private: {cause}")]
    Unknown { at: String, cause: Error },
}
