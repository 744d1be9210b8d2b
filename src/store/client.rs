//! ureq, set up for one request at a time on one connection.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::http::{Request, Response};
use ureq::{Agent, AsSendBody, Body};

use super::answer::Answer;
use super::error::Error;
use super::recorder::Recorder;
use super::transport::{Dialer, ResolveOnConnect, SharedBounds};
use crate::message::content::Digest;
use crate::support::net::Bounds;
use crate::support::tls::Trust;

/// No message, and so no object of ours, is larger.
const MAX_OBJECT_BYTES: u64 = 257 << 20;

/// Enough to find a probe's text or a refusal's reason in a page.
const MAX_PAGE_BYTES: usize = 64 << 10;

pub struct Client {
    agent: Agent,
    bounds: SharedBounds,
}

impl Client {
    /// It ignores proxy variables such as `HTTPS_PROXY`.
    pub fn new(trust: &Trust, max_redirects: u32) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(max_redirects)
            .max_redirects_will_error(false)
            .http_status_as_error(false)
            .accept("")
            .max_idle_age(Duration::from_secs(30))
            .user_agent(concat!("identity-uploader/", env!("CARGO_PKG_VERSION")))
            .build();
        let bounds = Arc::new(Mutex::new(Bounds::until(Instant::now())));
        let dialer = Dialer { trust: trust.clone(), bounds: bounds.clone() };
        Self { agent: Agent::with_parts(config, dialer, ResolveOnConnect), bounds }
    }

    /// Reads the answer to its end, which is what frees the connection for the next request.
    /// All of the body is digested, and shown to `look`. It is kept up to `keep` bytes, or the size of a page.
    pub fn send(
        &mut self,
        request: Request<impl AsSendBody>,
        bounds: Bounds,
        keep: usize,
        look: impl FnOnce(&mut dyn Read),
    ) -> Result<(Answer, Digest), Error> {
        let (head, body) = self.begin(request, bounds)?.into_parts();
        let mut body =
            Recorder::new(body.into_with_config().limit(MAX_OBJECT_BYTES).reader(), keep, MAX_PAGE_BYTES);
        look(&mut body);
        let (kept, digest) = body.finish().map_err(ureq::Error::from)?;
        Ok((Answer(Response::from_parts(head, kept)), digest))
    }

    /// Reads only the start of the answer. One that breaks off has still been given.
    pub fn skim(mut self, request: Request<()>, deadline: Instant) -> Result<Answer, Error> {
        let ((head, body), mut bytes) =
            (self.begin(request, Bounds::until(deadline))?.into_parts(), Vec::new());
        let _ = body.into_reader().take(MAX_PAGE_BYTES as u64).read_to_end(&mut bytes);
        Ok(Answer(Response::from_parts(head, bytes)))
    }

    fn begin(&mut self, request: Request<impl AsSendBody>, bounds: Bounds) -> Result<Response<Body>, Error> {
        *self.bounds.lock() = bounds;
        Ok(self.agent.run(request)?)
    }
}
