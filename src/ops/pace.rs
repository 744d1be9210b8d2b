//! A limit on the messages a second.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::db::BATCH_ROWS;

pub struct Pace {
    rate: Option<NonZeroU32>,
    next: Instant,
}

impl Pace {
    pub fn new(rate: Option<NonZeroU32>) -> Self {
        Self { rate, next: Instant::now() }
    }

    /// A tenth of a second's worth, so that a rate is kept evenly.
    pub fn batch_size(&self) -> usize {
        self.rate.map_or(BATCH_ROWS, |rate| (rate.get() as usize / 10).clamp(1, BATCH_ROWS))
    }

    /// Waits until `count` more messages may go. Time that was lost in a stall is not made up later.
    pub fn wait_for(&mut self, count: usize) {
        if let Some(rate) = self.rate {
            let now = Instant::now();
            std::thread::sleep(self.next.saturating_duration_since(now));
            self.next = self.next.max(now) + Duration::from_secs(count as u64) / rate.get();
        }
    }
}
