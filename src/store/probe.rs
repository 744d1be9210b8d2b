//! The probe object: proof that a store takes writes, that it encrypts them, and that the public cannot read them.

use std::time::{Duration, Instant};

use super::answer::Answer;
use super::bucket::{Bucket, PublicHost};
use super::encryption::Method;
use super::error::{Class, Error};
use super::listing::{Marker, Scope};
use super::privacy::{self, Privacy, Unsafe};
use super::traffic::despite_throttling;
use crate::message::content::Content;
use crate::support::text::random_id;

/// An object that a retention policy keeps serves for this long, so that a long outage leaves few behind.
const RETAINED_OBJECT_SERVES: Duration = Duration::from_mins(30);

/// Whether the store answers and knows our credentials, found without writing to it.
pub fn ping(bucket: &Bucket) -> Result<(), Error> {
    match despite_throttling(|| bucket.get(&new_key(bucket), None, 0)) {
        // Write-only credentials get this, and are enough.
        Err(error) if error.code == "AccessDenied" => Ok(()),
        result => result.map(drop),
    }
}

/// Each probe has a key of its own, so that one process's delete cannot pass for another's privacy.
fn new_key(bucket: &Bucket) -> String {
    bucket.config.key_prefix.probe_key(&random_id())
}

pub struct Probe<'a> {
    bucket: &'a Bucket,
    key: String,
    content: Content,
    /// When this key was last written.
    written: Option<Instant>,
    /// Those that it has made and not deleted, in a bucket that keeps versions.
    versions: Vec<String>,
    /// The code with which the store refuses to overwrite. Only OSS has one that means nothing else.
    retention_code: Option<String>,
}

impl<'a> Probe<'a> {
    pub fn new(bucket: &'a Bucket) -> Self {
        let content = Content::new(format!(r#"{{"probe":"{}"}}"#, random_id()));
        Self {
            bucket,
            key: new_key(bucket),
            content,
            written: None,
            versions: Vec::new(),
            retention_code: None,
        }
    }

    /// Writes the object, and so learns which encryption uploads must ask for.
    pub fn write(&mut self) -> Result<Answer, Error> {
        let Bucket { config, learned, .. } = self.bucket;
        self.versions.clear();
        let plain = match self.put(Method::BucketDefault) {
            Err(error) if error.class != Class::Operator => return Err(error),
            // The bucket has a default, and this key may not use it.
            Err(error) if error.is_about_kms && config.kms_key.is_none() => return Err(error),
            // A bucket's policy may refuse uploads that name no method.
            result => result,
        };
        let method = Method::after(config, plain.as_ref().ok());
        let answer = if method == Method::BucketDefault { plain? } else { self.put(method)? };
        *learned.encryption.method.lock() = method;
        learned.encryption.warn_unless_confirmed(config, &answer);
        Ok(answer)
    }

    /// The same, unless the store refuses to overwrite a recent object. That shows as much as writing another would.
    pub fn write_again(&mut self) -> Result<(), Error> {
        let is_recent = self.written.is_some_and(|moment| moment.elapsed() < RETAINED_OBJECT_SERVES);
        if let Some(code) = self.retention_code.as_ref().filter(|_| is_recent) {
            let method = *self.bucket.learned.encryption.method.lock();
            match self.put_once(method) {
                Err(error) if error.code == *code => return Ok(()),
                result => result?,
            };
        }
        self.write().map(drop)
    }

    /// The key is used again where that works, since write-only credentials leave each object behind.
    fn put(&mut self, method: Method) -> Result<Answer, Error> {
        let answer = match self.put_once(method) {
            Err(refusal)
                if matches!(refusal.class, Class::Retained | Class::Operator) && self.written.is_some() =>
            {
                (self.key, self.written, self.versions) = (new_key(self.bucket), None, Vec::new());
                self.put_once(method).inspect(|_| self.retention_code = Some(refusal.code))?
            }
            result => result?,
        };
        self.written = Some(Instant::now());
        self.versions.extend(answer.version().map(String::from));
        Ok(answer)
    }

    fn put_once(&self, method: Method) -> Result<Answer, Error> {
        despite_throttling(|| self.bucket.put_with(&self.key, &self.content, method, None))
    }

    /// Whether the store gives back what was written.
    pub fn read(&self) -> Result<bool, Error> {
        let found = despite_throttling(|| self.bucket.get(&self.key, None, 0))?;
        Ok(found.is_some_and(|found| found.digest == self.content.digest))
    }

    /// Whether the store describes what was written.
    pub fn head(&self) -> Result<bool, Error> {
        Ok(despite_throttling(|| self.bucket.head(&self.key))?.size == self.content.digest.size)
    }

    /// Whether a listing shows the object.
    pub fn list(&self, scope: Scope) -> Result<bool, Error> {
        let page = despite_throttling(|| self.bucket.list(scope, &self.key, &Marker::default(), 10))?;
        Ok(page.entries.iter().any(|entry| entry.key == self.key && entry.size == self.content.digest.size))
    }

    /// Whether a signed link gives the object to a client with no credentials.
    pub fn follow_link(&self) -> Result<bool, Error> {
        let link = self.bucket.link(&self.key, Duration::from_mins(15))?;
        let deadline = || Instant::now() + Duration::from_secs(3);
        despite_throttling(|| match self.bucket.get_anonymously(&link, None, deadline())? {
            answer if answer.status() == 200 => Ok(answer.body() == self.content.to_vec()),
            answer => Err(Error::from_answer(&answer)),
        })
    }

    /// Deletes by version where there are versions, so that neither they nor markers pile up.
    pub fn delete(&self) -> Result<(), Error> {
        let delete = |version| despite_throttling(|| self.bucket.delete(&self.key, version)).map(drop);
        match &self.versions[..] {
            [] => delete(None),
            versions => versions.iter().try_for_each(|id| delete(Some(id))).inspect_err(|_| _ = delete(None)),
        }
    }

    /// Asks for the written object with no credentials.
    pub fn privacy(&self) -> Result<Privacy, Unsafe> {
        let privacy = privacy::test(self.bucket, &self.key, &self.content.to_vec())?;
        let mut public_host = self.bucket.learned.public_host.lock();
        *public_host = match privacy {
            Privacy::PublicHostForbidden => PublicHost::Forbidden,
            Privacy::PublicUrlUnreachable(_) if *public_host == PublicHost::Forbidden => {
                PublicHost::Forbidden
            }
            _ => PublicHost::Usable,
        };
        Ok(privacy)
    }
}
