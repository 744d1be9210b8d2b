//! Whether the worker is consuming and whether it is stuck, for probes and for the supervisor.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;

use super::metrics::METRICS;

/// Longer than any one transfer, and shorter than the broker's patience.
const STALL_LIMIT: Duration = Duration::from_mins(25);

pub struct Vitals(Mutex<State>);

struct State {
    idle_because: Option<String>,
    caught_up_to: Instant,
    stuck_because: Option<String>,
}

impl Vitals {
    pub fn new() -> Self {
        METRICS.paused.set(1);
        Self(Mutex::new(State {
            idle_because: Some("starting".into()),
            caught_up_to: Instant::now(),
            stuck_because: None,
        }))
    }

    /// Notes why the worker is not consuming or, with `None`, that it is.
    pub fn set_idle(&self, reason: Option<String>) {
        let mut state = self.0.lock();
        state.caught_up_to = Instant::now();
        if state.idle_because != reason {
            METRICS.paused.set(reason.is_some().into());
            notify(NotifyState::Status(&crate::support::text::printable(
                reason.as_deref().unwrap_or("consuming"),
            )));
            state.idle_because = reason;
        }
    }

    /// Notes that every delivery from before `moment` is acked.
    pub fn caught_up_to(&self, moment: Instant) {
        self.0.lock().caught_up_to = moment;
    }

    pub fn set_stuck(&self, reason: Option<String>) {
        self.0.lock().stuck_because = reason;
    }

    pub fn idle_because(&self) -> Option<String> {
        self.0.lock().idle_because.clone()
    }

    pub fn stuck_because(&self) -> Option<String> {
        let state = self.0.lock();
        let stalled = state.caught_up_to.elapsed() > STALL_LIMIT;
        state
            .stuck_because
            .clone()
            .or_else(|| stalled.then(|| "a delivery has been unacked for 25 minutes".into()))
    }
}

/// Tells systemd, if it is listening.
pub fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::debug!(cause:% = error; "cannot notify the supervisor");
    }
}
