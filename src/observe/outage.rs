//! Trouble that lasts: logged when it starts, once a minute, and when it ends.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const SUMMARY_EVERY: Duration = Duration::from_secs(60);

pub struct Outage {
    /// The `key=value` fields that say what is out.
    subject: String,
    current: Mutex<Option<Spell>>,
}

struct Spell {
    began: Instant,
    logged: Instant,
    failures: u64,
    cause: String,
}

impl Outage {
    pub fn new(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), current: Mutex::new(None) }
    }

    pub fn report(&self, cause: impl Display) {
        let (subject, cause, now) = (&self.subject, cause.to_string(), Instant::now());
        let mut current = self.current.lock();
        let spell = current.get_or_insert_with(|| {
            log::error!("outage began {subject} cause={cause:?}");
            Spell { began: now, logged: now, failures: 0, cause: String::new() }
        });
        spell.failures += 1;
        if now - spell.logged >= SUMMARY_EVERY {
            spell.logged = now;
            let (seconds, failures) = (spell.began.elapsed().as_secs(), spell.failures);
            log::error!("outage goes on {subject} seconds={seconds} failures={failures} cause={cause:?}");
        }
        spell.cause = cause;
    }

    pub fn end(&self) {
        if let Some(Spell { began, failures, .. }) = self.current.lock().take() {
            log::info!(
                "outage ended {} seconds={} failures={failures}",
                self.subject,
                began.elapsed().as_secs()
            );
        }
    }

    /// The latest cause, while the outage lasts.
    pub fn cause(&self) -> Option<String> {
        self.current.lock().as_ref().map(|spell| spell.cause.clone())
    }
}
