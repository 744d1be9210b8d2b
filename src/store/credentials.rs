//! The keys that a store's requests are signed with, and keeping them fresh.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock};

use super::instance_role::InstanceRole;
use super::keys::Keys;
use crate::config::Secret;
use crate::config::store::{KeySource, StoreConfig};
use crate::observe::outage::Outage;
use crate::support::threads;
use crate::support::tls::Trust;

/// A role's keys are asked for when half of their time is left, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_mins(5);

pub struct Credentials {
    config: StoreConfig,
    trust: Trust,
    /// The latest that could be had. Only the store can say that they no longer work.
    keys: RwLock<Option<Arc<Keys>>>,
    /// When a role's service was last asked, and why that failed. Held while keys are loaded.
    last_load: Mutex<Option<(Instant, Result<(), String>)>>,
    outage: Outage,
}

impl Credentials {
    pub fn new(config: &StoreConfig, trust: &Trust) -> Arc<Self> {
        let credentials = Arc::new(Self {
            config: config.clone(),
            trust: trust.clone(),
            keys: RwLock::new(None),
            last_load: Mutex::new(None),
            outage: Outage::of_store("credentials", &config.name),
        });
        if matches!(config.keys, KeySource::InstanceRole(_)) {
            let watched = Arc::downgrade(&credentials);
            threads::spawn("role-keys", move || {
                while let Some(wait) = watched.upgrade().map(|credentials| credentials.refresh()) {
                    std::thread::sleep(wait);
                }
            });
        }
        credentials
    }

    pub fn keys(&self) -> Result<Arc<Keys>, String> {
        if let Some(keys) = &*self.keys.read() {
            return Ok(keys.clone());
        }
        self.load()?;
        Ok(self.keys.read().clone().expect("they have just been loaded"))
    }

    /// Looks for new keys, since the store has refused a request. It does not wait for a thread that is doing so.
    pub fn note_refusal(&self) {
        let service_is_slow = matches!(self.config.keys, KeySource::InstanceRole(_))
            && self.last_load.try_lock().is_none_or(|last| matches!(*last, Some((_, Err(_)))));
        if !service_is_slow {
            let _logged = self.load();
        }
    }

    /// Returns the time until the next refresh.
    fn refresh(&self) -> Duration {
        let _logged = self.load();
        let expires = self.keys.read().as_ref().and_then(|keys| keys.expires);
        let left =
            expires.and_then(|moment| moment.duration_since(SystemTime::now()).ok()).unwrap_or_default();
        (left / 2)
            .clamp(MIN_INTERVAL, if self.outage.cause().is_some() { MIN_INTERVAL * 5 } else { MAX_INTERVAL })
    }

    fn load(&self) -> Result<(), String> {
        let mut last_load = self.last_load.lock();
        let loaded = match (&self.config.keys, &*last_load) {
            (KeySource::InstanceRole(_), Some((at, result))) if at.elapsed() < MIN_INTERVAL => {
                return result.clone();
            }
            (KeySource::InstanceRole(url), _) => {
                InstanceRole { url, trust: &self.trust }.keys(self.config.kind)
            }
            (KeySource::Given { access_key, secret_key, session_token }, _) => {
                read(access_key, secret_key, session_token.as_ref())
            }
        };
        let result = loaded.map(|keys| self.start_using(keys));
        match &result {
            Ok(()) => self.outage.end(),
            Err(cause) => self.outage.report(cause),
        }
        last_load.insert((Instant::now(), result)).1.clone()
    }

    fn start_using(&self, new: Keys) {
        let mut keys = self.keys.write();
        if keys.as_deref() == Some(&new) {
            return;
        }
        let expires = new.expires.map(|moment| humantime::format_rfc3339_seconds(moment).to_string());
        if expires.is_some() || keys.is_some() {
            log::info!(store:% = self.config.name, expires = expires.as_deref(); "using new keys");
        }
        *keys = Some(new.into());
    }
}

fn read(access_key: &Secret, secret_key: &Secret, session_token: Option<&Secret>) -> Result<Keys, String> {
    Ok(Keys {
        access_key: access_key.read()?,
        secret_key: secret_key.read()?,
        session_token: session_token.map(Secret::read).transpose()?,
        expires: None,
    })
}
