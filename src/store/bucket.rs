//! The requests that one bucket takes: put, get and delete.

use std::borrow::Cow;
use std::io::Read;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use ureq::http::header::CONTENT_LENGTH;
use ureq::http::{HeaderName, HeaderValue, Method, Request, Response};
use ureq::{Agent, AsSendBody, SendBody};

use super::error::{Class, Error};
use super::sign::{Headers, Signer};
use super::transport;
use crate::config::store::{Kind, StoreConfig};
use crate::message::content::Content;
use crate::message::key;
use crate::support::net::Trust;

/// No message, and so no object of ours, is larger.
const MAX_OBJECT_BYTES: u64 = 257 << 20;

pub type Answer = Response<Vec<u8>>;

pub struct Bucket {
    pub config: StoreConfig,
    signer: Signer,
    trust: Trust,
    /// Each holds one connection. The one used last is used next, while it is still in the cache.
    idle: Mutex<Vec<Agent>>,
}

impl Bucket {
    pub fn new(config: &StoreConfig, trust: &Trust) -> Self {
        Self {
            config: config.clone(),
            signer: Signer::new(config),
            trust: trust.clone(),
            idle: Mutex::default(),
        }
    }

    /// The object's permanent address.
    pub fn url_of(&self, key: &str) -> String {
        [self.config.public_url.as_str(), &key::encode(key)].concat()
    }

    /// The header that asks for encryption at rest, and that the answer echoes.
    pub fn encryption_header(&self) -> &'static str {
        match self.config.kind {
            Kind::Cos => "x-cos-server-side-encryption",
            Kind::Oss => "x-oss-server-side-encryption",
            Kind::S3 => "x-amz-server-side-encryption",
        }
    }

    pub fn put(&self, key: &str, content: &Content, deadline: Instant) -> Result<Answer, Error> {
        self.signed(&Method::PUT, key, Some(content), deadline)
    }

    /// The object's bytes, or `None` if the store says that there is no such object.
    pub fn get(&self, key: &str, deadline: Instant) -> Result<Option<Content>, Error> {
        let answer = unless_absent(self.signed(&Method::GET, key, None, deadline))?;
        Ok(answer.map(|answer| Content::new(answer.into_body())))
    }

    pub fn delete(&self, key: &str, deadline: Instant) -> Result<(), Error> {
        unless_absent(self.signed(&Method::DELETE, key, None, deadline)).map(drop)
    }

    /// Whether the store answers and knows our credentials, found without writing to it.
    pub fn ping(&self) -> Result<(), Error> {
        match self.get(&format!("{}_probe/none.json", key::PREFIX), Instant::now() + Duration::from_secs(5)) {
            // Write-only credentials get this, and are enough.
            Err(error) if error.code == "AccessDenied" => Ok(()),
            result => result.map(drop),
        }
    }

    /// What anyone gets who asks for `url`, redirects followed as a browser would.
    pub fn get_anonymously(&self, url: &str, deadline: Instant) -> Result<Answer, Error> {
        let agent = transport::agent(&self.trust, 5);
        send(&agent, Request::get(url).body(()), deadline)
    }

    /// Tries twice, since a kept connection may have closed and a key file may have been rotated.
    fn signed(
        &self,
        method: &Method,
        key: &str,
        content: Option<&Content>,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        // A redirected PUT becomes a GET, and would report success.
        let new_agent = || transport::agent(&self.trust, 0);
        let kept = self.idle.lock().pop();
        let mut agent = kept.unwrap_or_else(new_agent);
        let mut result = self.attempt(&agent, method, key, content, deadline);
        if let Err(error) = &result
            && error.class != Class::Object
            && error.code != NO_SUCH_KEY
            && Instant::now() < deadline
        {
            if error.class == Class::Operator {
                self.signer.forget_keys();
            }
            agent = new_agent();
            result = self.attempt(&agent, method, key, content, deadline);
        }
        if result.as_ref().err().is_none_or(|error| error.code == NO_SUCH_KEY) {
            self.idle.lock().push(agent);
        }
        result
    }

    fn attempt(
        &self,
        agent: &Agent,
        method: &Method,
        key: &str,
        content: Option<&Content>,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        let mut headers = Headers::with_capacity(8);
        if let Some(content) = content {
            headers.push(("content-md5", STANDARD.encode(content.md5).into()));
            headers.push(("content-type", "application/json".into()));
            headers.extend(self.config.encrypt.then(|| (self.encryption_header(), "AES256".into())));
        }
        let endpoint = self.config.endpoint.as_str();
        let url = [endpoint, &key::encode(key)].concat();
        let path = &url[endpoint.len() - self.config.endpoint.path().len()..];
        self.signer.sign(&self.config, method.as_str(), path, &mut headers)?;
        let mut request = Request::builder().method(method).uri(url);
        for (name, value) in headers {
            let name = HeaderName::from_static(name);
            request = match value {
                Cow::Borrowed(fixed) => request.header(name, HeaderValue::from_static(fixed)),
                Cow::Owned(value) => request.header(name, value),
            };
        }
        let answer = match content {
            Some(content) => {
                // With a length, ureq does not chunk the body, which OSS would refuse.
                let request = request.header(CONTENT_LENGTH, content.size);
                send(agent, request.body(SendBody::from_reader(&mut content.reader())), deadline)?
            }
            None => send(agent, request.body(()), deadline)?,
        };
        if answer.status().is_success() { Ok(answer) } else { Err(Error::from_response(&answer)) }
    }
}

fn send(
    agent: &Agent,
    request: ureq::http::Result<Request<impl AsSendBody>>,
    deadline: Instant,
) -> Result<Answer, Error> {
    let request = request
        .map_err(|_| Error::new(Class::Operator, "the credentials hold characters that no header can"))?;
    let time_left = deadline.saturating_duration_since(Instant::now());
    let (head, body) =
        agent.run(agent.configure_request(request).timeout_global(Some(time_left)).build())?.into_parts();
    // Reading to the end is what frees the connection for the next request.
    let mut bytes = Vec::with_capacity(body.content_length().unwrap_or(0).min(MAX_OBJECT_BYTES) as usize);
    body.into_with_config()
        .limit(MAX_OBJECT_BYTES)
        .reader()
        .read_to_end(&mut bytes)
        .map_err(ureq::Error::from)?;
    Ok(Response::from_parts(head, bytes))
}

const NO_SUCH_KEY: &str = "NoSuchKey";

/// Only the store's own word counts: a missing bucket or a proxy answers 404 too.
fn unless_absent(result: Result<Answer, Error>) -> Result<Option<Answer>, Error> {
    match result {
        Err(error) if error.code == NO_SUCH_KEY => Ok(None),
        result => result.map(Some),
    }
}
