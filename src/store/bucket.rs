//! The requests that one bucket takes: put, get and delete.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, AsSendBody};

use super::error::{Class, Error};
use super::sign::{Headers, Signer};
use super::transport;
use crate::config::store::{Kind, StoreConfig};
use crate::message::key;
use crate::message::material::Content;
use crate::support::net::Trust;

/// No message, and so no object of ours, is larger.
const MAX_OBJECT_BYTES: u64 = 257 << 20;

pub type Answer = Response<Vec<u8>>;

pub struct Bucket {
    pub config: StoreConfig,
    signer: Signer,
    agent: Agent,
}

impl Bucket {
    pub fn new(config: &StoreConfig, trust: &Trust, connections: usize) -> Self {
        Self {
            config: config.clone(),
            signer: Signer::new(config),
            agent: transport::agent(trust, connections),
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
        match self.get(&format!("{}.probe/none.json", key::PREFIX), Instant::now() + Duration::from_secs(5)) {
            // Write-only credentials get this, and are enough.
            Err(error) if error.code == "AccessDenied" => Ok(()),
            result => result.map(drop),
        }
    }

    /// What anyone gets who asks for `url`, redirects followed as a browser would.
    pub fn get_anonymously(&self, url: &str, deadline: Instant) -> Result<Answer, Error> {
        self.send(Request::get(url).body(()), Route::Anonymous, deadline)
    }

    /// Tries twice, since a kept connection may have closed and a key file may have been rotated.
    fn signed(
        &self,
        method: &Method,
        key: &str,
        content: Option<&Content>,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        match self.attempt(method, key, content, Route::Kept, deadline) {
            Err(error)
                if error.class != Class::Object && error.code != NO_SUCH_KEY && Instant::now() < deadline =>
            {
                self.attempt(method, key, content, Route::New, deadline)
            }
            result => result,
        }
    }

    fn attempt(
        &self,
        method: &Method,
        key: &str,
        content: Option<&Content>,
        route: Route,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        let mut headers = Headers::with_capacity(8);
        if let Some(content) = content {
            headers.push(("content-md5", STANDARD.encode(content.md5)));
            headers.push(("content-type", "application/json".into()));
            headers.extend(self.config.encrypt.then(|| (self.encryption_header(), "AES256".into())));
        }
        let (endpoint, key) = (&self.config.endpoint, key::encode(key));
        self.signer.sign(&self.config, method.as_str(), &[endpoint.path(), &key].concat(), &mut headers)?;
        let request = Request::builder().method(method).uri([endpoint.as_str(), &key].concat());
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let answer = match content {
            Some(content) => self.send(request.body(&content.bytes[..]), route, deadline)?,
            None => self.send(request.body(()), route, deadline)?,
        };
        if answer.status().is_success() {
            return Ok(answer);
        }
        let error = Error::from_response(&answer);
        if error.class == Class::Operator && error.code != NO_SUCH_KEY {
            self.signer.forget_keys();
        }
        Err(error)
    }

    fn send(
        &self,
        request: ureq::http::Result<Request<impl AsSendBody>>,
        route: Route,
        deadline: Instant,
    ) -> Result<Answer, Error> {
        let request = request
            .map_err(|_| Error::new(Class::Operator, "the credentials hold characters that no header can"))?;
        let time_left = deadline.saturating_duration_since(Instant::now());
        let request = self.agent.configure_request(request).timeout_global(Some(time_left));
        let request = match route {
            Route::Kept => request,
            Route::New => request.max_idle_age(Duration::ZERO),
            Route::Anonymous => request.max_idle_age(Duration::ZERO).max_redirects(5),
        };
        // Reading to the end is what frees the connection for the next request.
        let (head, body) = self.agent.run(request.build())?.into_parts();
        Ok(Response::from_parts(head, body.into_with_config().limit(MAX_OBJECT_BYTES).read_to_vec()?))
    }
}

/// The connection that a request takes.
#[derive(Clone, Copy)]
enum Route {
    Kept,
    New,
    Anonymous,
}

const NO_SUCH_KEY: &str = "NoSuchKey";

/// Only the store's own word counts: a missing bucket or a proxy answers 404 too.
fn unless_absent(result: Result<Answer, Error>) -> Result<Option<Answer>, Error> {
    match result {
        Err(error) if error.code == NO_SUCH_KEY => Ok(None),
        result => result.map(Some),
    }
}
