//! Signature Version 4, in headers, from rust-s3's signing functions.

use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::RwLock;
use s3::{Region, signing};
use time::format_description::BorrowedFormatItem;
use time::macros::format_description;
use time::{Date, OffsetDateTime};
use ureq::http::header::{AUTHORIZATION, HOST};
use ureq::http::{HeaderName, HeaderValue, Request};

use super::error::{Class, Error};
use crate::config::store::StoreConfig;

/// The body is bound to the signature by its signed `Content-MD5`, which spares a second digest.
const PAYLOAD: &str = "UNSIGNED-PAYLOAD";

const STAMP: &[BorrowedFormatItem] = format_description!("[year][month][day]T[hour][minute][second]Z");

const CONTENT_SHA256: HeaderName = HeaderName::from_static("x-amz-content-sha256");
const DATE: HeaderName = HeaderName::from_static("x-amz-date");
const SECURITY_TOKEN: HeaderName = HeaderName::from_static("x-amz-security-token");

pub struct Signer {
    region: Region,
    keys: RwLock<Option<Arc<Keys>>>,
}

/// The credentials, and the key that is derived from them for one day.
struct Keys {
    day: Date,
    access_key: String,
    session_token: Option<HeaderValue>,
    signing_key: hmac::Key,
}

impl Signer {
    pub fn new(config: &StoreConfig) -> Self {
        Self {
            region: Region::Custom { region: config.region.clone(), endpoint: String::new() },
            keys: RwLock::new(None),
        }
    }

    /// Makes the next request read the credentials again.
    pub fn forget_keys(&self) {
        *self.keys.write() = None;
    }

    /// Signs the request's method, path and headers.
    pub fn sign(&self, config: &StoreConfig, request: &mut Request<()>) -> Result<(), Error> {
        let now = OffsetDateTime::now_utc();
        let keys = self.keys(config, now)?;
        let headers = request.headers_mut();
        headers.insert(HOST, value(config.endpoint.authority())?);
        headers.insert(CONTENT_SHA256, HeaderValue::from_static(PAYLOAD));
        headers.insert(DATE, value(&now.format(STAMP).map_err(unsignable)?)?);
        headers.extend(keys.session_token.clone().map(|token| (SECURITY_TOKEN, token)));

        let (canonical, names) = canonical(request);
        let text = signing::string_to_sign(&now, &self.region, &canonical).map_err(unsignable)?;
        let signature = hex::encode(hmac::sign(&keys.signing_key, text.as_bytes()));
        let authorization =
            signing::authorization_header(&keys.access_key, &now, &self.region, &names, &signature);
        request.headers_mut().insert(AUTHORIZATION, value(&authorization.map_err(unsignable)?)?);
        Ok(())
    }

    fn keys(&self, config: &StoreConfig, now: OffsetDateTime) -> Result<Arc<Keys>, Error> {
        if let Some(keys) = self.keys.read().clone().filter(|keys| keys.day == now.date()) {
            return Ok(keys);
        }
        let secret_key = config.secret_key.read().map_err(unsignable)?;
        let derived = signing::signing_key(&now, &secret_key, &self.region, "s3").map_err(unsignable)?;
        let token =
            config.session_token.as_ref().map(|token| token.read()).transpose().map_err(unsignable)?;
        let keys = Arc::new(Keys {
            day: now.date(),
            access_key: config.access_key.read().map_err(unsignable)?,
            session_token: token.as_deref().map(value).transpose()?,
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, &derived),
        });
        *self.keys.write() = Some(keys.clone());
        Ok(keys)
    }
}

/// The request as it is signed, and the names of its headers. rust-s3 would parse its URL twice over.
fn canonical(request: &Request<()>) -> (String, String) {
    let mut headers: Vec<_> = request.headers().iter().collect();
    headers.sort_unstable_by_key(|(name, _)| name.as_str());
    let (mut text, mut names) = (String::with_capacity(512), String::with_capacity(128));
    text.extend([request.method().as_str(), "\n", request.uri().path(), "\n\n"]);
    for (name, value) in headers {
        text.extend([name.as_str(), ":", &String::from_utf8_lossy(value.as_bytes()), "\n"]);
        names.extend([if names.is_empty() { "" } else { ";" }, name.as_str()]);
    }
    text.extend(["\n", &names, "\n", PAYLOAD]);
    (text, names)
}

fn value(text: &str) -> Result<HeaderValue, Error> {
    text.try_into().map_err(|_| unsignable("the credentials hold characters that no header can"))
}

fn unsignable(cause: impl std::fmt::Display) -> Error {
    Error::new(Class::Operator, format!("cannot sign: {cause}"))
}
