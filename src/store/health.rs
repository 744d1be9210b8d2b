//! Whether a store is in service, and the thread whose probes bring it back.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use super::bucket::Bucket;
use super::error::{Class, Error};
use super::privacy::{PUBLIC_HOST_FORBIDDEN, Privacy, Unsafe};
use super::probe::Probe;
use crate::config::UploadConfig;
use crate::flow::breaker::Breaker;
use crate::observe::metrics::{METRICS, store_label};
use crate::observe::outage::Outage;

pub const MIN_GRACE: Duration = Duration::from_millis(250);
pub const MAX_GRACE: Duration = Duration::from_secs(1);

/// A store that is in service is probed again this soon if a probe got no answer.
const RETRY_PROBE: Duration = Duration::from_secs(5);

pub struct Health {
    probe_interval: Duration,
    state: Mutex<State>,
    changed: Condvar,
    outage: Outage,
    up: Gauge,
    errors: Counter,
    seconds: Histogram,
}

struct State {
    breaker: Breaker,
    was_probed: bool,
    usual_time: Duration,
    /// Stays set until a probe gets a clear refusal at every address.
    may_be_public: bool,
}

impl State {
    fn in_service(&self) -> bool {
        self.was_probed && self.breaker.next_try().is_none()
    }
}

/// What a probe found: whether it could write, and then whether the public can read.
type Verdict = Result<Result<Privacy, Unsafe>, Error>;

/// Why the store gets no material, if it should not. It updates `may_be_public`.
///
/// Only failed uploads, or an answer that does not show it private, take a store out of service.
fn objection(verdict: &Verdict, in_service: bool, may_be_public: &mut bool) -> Option<String> {
    let trouble = match verdict {
        Ok(Ok(Privacy::Private | Privacy::VouchedFor | Privacy::PublicHostForbidden)) => {
            *may_be_public = false;
            return None;
        }
        Ok(Ok(Privacy::PublicUrlUnreachable(_))) if !*may_be_public => return None,
        Ok(Ok(Privacy::PublicUrlUnreachable(cause))) => {
            format!("it may be public, and is not yet shown to be private: {cause}")
        }
        Ok(Err(danger)) => {
            *may_be_public |= !matches!(danger, Unsafe::Unreachable { .. });
            danger.to_string()
        }
        Err(error) => format!("cannot write the probe object: {error}; {}", error.hint()),
    };
    (*may_be_public || !in_service).then_some(trouble)
}

impl Health {
    pub fn new(name: &str, settings: UploadConfig) -> Self {
        let (label, breaker) = (store_label(name), Breaker::new(settings.max_failures, Instant::now()));
        Self {
            probe_interval: settings.probe_interval,
            state: Mutex::new(State {
                breaker,
                was_probed: false,
                usual_time: Duration::ZERO,
                may_be_public: false,
            }),
            changed: Condvar::new(),
            outage: Outage::of_store("store", name),
            up: METRICS.store_up.get_or_create_owned(&label),
            errors: METRICS.upload_errors.get_or_create_owned(&label),
            seconds: METRICS.upload_seconds.get_or_create_owned(&label),
        }
    }

    pub fn in_service(&self) -> bool {
        self.state.lock().in_service()
    }

    pub fn why_out_of_service(&self) -> String {
        self.outage.cause().unwrap_or_else(|| "not probed yet".into())
    }

    pub fn wait_for_first_probe(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| !state.was_probed);
    }

    /// How long this store is waited for once another has the object.
    pub fn grace(&self) -> Duration {
        (self.usual_time() * 4).clamp(MIN_GRACE, MAX_GRACE)
    }

    /// The same while it answers none of many uploads, and so holds up a whole backlog.
    pub fn short_grace(&self) -> Duration {
        (self.usual_time() * 2).clamp(MIN_GRACE / 5, MAX_GRACE)
    }

    pub fn usual_time(&self) -> Duration {
        self.state.lock().usual_time
    }

    /// Late uploads are timed too, so that a store which is merely slow earns a longer grace.
    pub fn upload_took(&self, time: Duration) {
        self.seconds.observe(time.as_secs_f64());
        let mut state = self.state.lock();
        state.usual_time = (state.usual_time * 7 + time) / 8;
    }

    pub fn attempt_ended(&self, result: &Result<(), Error>) {
        let mut state = self.state.lock();
        let Err(error) = result else { return state.breaker.note_success() };
        if error.class == Class::Withdrawn {
            return;
        }
        self.errors.inc();
        if state.in_service()
            && !error.class.is_about_the_object()
            && let Some(count) = state.breaker.note_failure(Instant::now())
        {
            self.outage.report(format!("out of service after {count} failed uploads in a row: {error}"));
            self.announce(&state);
        }
    }

    fn announce(&self, state: &State) {
        self.up.set(state.in_service().into());
        self.changed.notify_all();
    }

    /// Probes at the start, while the store is out of service, and at each interval. Never returns.
    pub fn probe_for_ever(&self, bucket: &Bucket) {
        let mut probe = Probe::new(bucket);
        loop {
            let interval =
                if self.examine(&mut probe, &bucket.config.name) { self.probe_interval } else { RETRY_PROBE };
            let mut state = self.state.lock();
            self.changed.wait_while_for(
                &mut state,
                |state| state.in_service(),
                interval.min(self.probe_interval),
            );
            let next_try = state.breaker.next_try();
            drop(state);
            std::thread::sleep(
                next_try.map_or(Duration::ZERO, |at| at.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Returns whether the probe came to an answer.
    fn examine(&self, probe: &mut Probe, name: &str) -> bool {
        let began = Instant::now();
        let written = probe.write_again();
        let took = began.elapsed();
        let verdict = written.map(|()| probe.privacy());
        let mut state = self.state.lock();
        let in_service = state.in_service();
        if let Some(trouble) = objection(&verdict, in_service, &mut state.may_be_public) {
            self.outage.report(trouble);
            // The wait counts from the start, so that a probe which hangs does not add to it.
            state.breaker.take_out(if in_service { Instant::now() } else { began });
        } else {
            match &verdict {
                Ok(Ok(Privacy::PublicHostForbidden)) => log::warn!(store = name; "{PUBLIC_HOST_FORBIDDEN}"),
                Ok(Ok(Privacy::PublicUrlUnreachable(cause))) => {
                    log::warn!(
                        store = name, cause:%; "cannot reach the public URL, so its privacy is untested"
                    );
                }
                _ => {}
            }
            if !in_service {
                state.usual_time = state.usual_time.max(took);
                state.breaker.bring_back(Instant::now());
                self.outage.end();
            }
        }
        state.was_probed = true;
        self.announce(&state);
        drop(state);
        if verdict.is_ok() {
            // Write-only credentials leave the probe object behind, which harms nothing.
            let _ = probe.delete();
        }
        matches!(verdict, Ok(Ok(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(name: &str) -> Verdict {
        let (at, cause) = (String::new(), Error::new(Class::Transient, ""));
        Ok(match name {
            "private" => Ok(Privacy::Private),
            "no public URL" => Ok(Privacy::PublicUrlUnreachable(at)),
            "public" => Err(Unsafe::Public { at }),
            "unreachable" => Err(Unsafe::Unreachable { at, cause }),
            _ => return Err(cause),
        })
    }

    #[test]
    fn only_a_refusal_at_every_address_clears_a_store_that_was_found_public() {
        let (mut in_service, mut may_be_public) = (false, false);
        for (found, expected) in [
            ("no write", false),
            ("unreachable", false),
            ("no public URL", true),
            ("no write", true),
            ("unreachable", true),
            ("public", false),
            ("no public URL", false),
            ("private", true),
            ("no public URL", true),
        ] {
            in_service = objection(&verdict(found), in_service, &mut may_be_public).is_none();
            assert_eq!(in_service, expected, "{found}");
        }
    }
}
