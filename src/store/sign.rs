//! Signature Version 4, in headers, from rust-s3's signing functions.

use std::borrow::Cow;
use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::RwLock;
use s3::{Region, signing};
use time::format_description::BorrowedFormatItem;
use time::macros::format_description;
use time::{Date, OffsetDateTime};

use super::error::{Class, Error};
use crate::config::store::StoreConfig;

/// The body is bound to the signature by its signed `Content-MD5`, which spares a second digest.
const PAYLOAD: &str = "UNSIGNED-PAYLOAD";

const STAMP: &[BorrowedFormatItem] = format_description!("[year][month][day]T[hour][minute][second]Z");

pub type Headers = Vec<(&'static str, Cow<'static, str>)>;

pub struct Signer {
    region: Region,
    keys: RwLock<Option<Arc<Keys>>>,
}

/// The credentials, and the key that is derived from them for one day.
struct Keys {
    day: Date,
    access_key: String,
    session_token: Option<String>,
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

    /// Adds the signature over `headers` to them. `path` is already encoded.
    pub fn sign(
        &self,
        config: &StoreConfig,
        method: &str,
        path: &str,
        headers: &mut Headers,
    ) -> Result<(), Error> {
        let now = OffsetDateTime::now_utc();
        let keys = self.keys(config, now)?;
        headers.push(("host", config.endpoint.authority().to_owned().into()));
        headers.push(("x-amz-content-sha256", PAYLOAD.into()));
        headers.push(("x-amz-date", now.format(STAMP).map_err(unsignable)?.into()));
        headers.extend(keys.session_token.clone().map(|token| ("x-amz-security-token", token.into())));
        headers.sort_unstable_by_key(|(name, _)| *name);

        let (mut request, mut names) = (String::with_capacity(512), String::with_capacity(128));
        request.extend([method, "\n", path, "\n\n"]);
        for (name, value) in headers.iter() {
            request.extend([name, ":", value, "\n"]);
            names.extend([if names.is_empty() { "" } else { ";" }, name]);
        }
        request.extend(["\n", &names, "\n", PAYLOAD]);

        let text = signing::string_to_sign(&now, &self.region, &request).map_err(unsignable)?;
        let signature = hex::encode(hmac::sign(&keys.signing_key, text.as_bytes()));
        let authorization =
            signing::authorization_header(&keys.access_key, &now, &self.region, &names, &signature);
        headers.push(("authorization", authorization.map_err(unsignable)?.into()));
        Ok(())
    }

    fn keys(&self, config: &StoreConfig, now: OffsetDateTime) -> Result<Arc<Keys>, Error> {
        if let Some(keys) = self.keys.read().clone().filter(|keys| keys.day == now.date()) {
            return Ok(keys);
        }
        let secret_key = config.secret_key.read().map_err(unsignable)?;
        let derived = signing::signing_key(&now, &secret_key, &self.region, "s3").map_err(unsignable)?;
        let keys = Arc::new(Keys {
            day: now.date(),
            access_key: config.access_key.read().map_err(unsignable)?,
            session_token: config
                .session_token
                .as_ref()
                .map(|token| token.read())
                .transpose()
                .map_err(unsignable)?,
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, &derived),
        });
        *self.keys.write() = Some(keys.clone());
        Ok(keys)
    }
}

fn unsignable(cause: impl std::fmt::Display) -> Error {
    Error::new(Class::Operator, format!("cannot sign: {cause}"))
}
