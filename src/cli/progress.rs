//! Long work: its progress bar, and its pace.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::db::BATCH_ROWS;

/// A bar on standard error, drawn only where that is a terminal.
pub fn bar(total: u64) -> ProgressBar {
    styled(Some(total), "{wide_bar} {human_pos}/{human_len}  {eta} left")
}

/// A bar over some input, whose length may be unknown.
pub fn byte_bar(total: Option<u64>) -> ProgressBar {
    styled(
        total,
        if total.is_some() { "{wide_bar} {bytes}/{total_bytes}  {eta} left" } else { "{spinner} {bytes}" },
    )
}

fn styled(total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

#[derive(clap::Args)]
pub struct Rate {
    /// At most this many messages a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
}

pub struct Pace {
    rate: Option<NonZeroU32>,
    next: Instant,
}

impl Rate {
    pub fn pace(&self) -> Pace {
        Pace { rate: self.rate, next: Instant::now() }
    }
}

impl Pace {
    /// A tenth of a second's worth, so that a rate is kept evenly.
    pub fn batch_size(&self) -> usize {
        self.rate.map_or(BATCH_ROWS, |rate| (rate.get() as usize / 10).clamp(1, BATCH_ROWS))
    }

    /// Waits until `count` more messages may go. A stall earns no burst afterwards.
    pub fn wait_for(&mut self, count: usize) {
        if let Some(rate) = self.rate {
            let now = Instant::now();
            std::thread::sleep(self.next.saturating_duration_since(now));
            self.next = self.next.max(now) + Duration::from_secs(count as u64) / rate.get();
        }
    }
}
