//! Sends failed messages to the retry or dead-letter queue, and reports when they are safe.
//!
//! One thread writes to PostgreSQL and another publishes, since an alarm can stall that for minutes.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{SendTimeoutError, Sender};

use super::Report;
use super::queue::Queue;
use crate::broker::Broker;
use crate::broker::publisher::{Alarm, Publisher, Unsent};
use crate::broker::subscription::Tag;
use crate::config::Config;
use crate::db::held::{self, State};
use crate::db::{self, BATCH_BYTES, Db};
use crate::duties::dead_letters;
use crate::message::Message;
use crate::message::label::Label;
use crate::message::outcome::Fate;
use crate::observe::metrics::METRICS;
use crate::observe::outage::Outage;
use crate::support::stop::Backoff;
use crate::support::{batch, threads};

pub struct Outbound {
    pub tag: Tag,
    pub fate: Fate,
    pub message: Message,
    pub reports: Sender<Report>,
}

pub fn start(config: &Config, broker: &Broker, db: &Arc<Db>) -> Arc<Queue<Outbound>> {
    let copies = Arc::new(Queue::new());
    let (to_publish, batches) = crossbeam_channel::bounded::<Vec<Outbound>>(0);
    let mut publisher = Publisher::new(broker);
    let keeper = Keeper { db: db.clone(), alarm: publisher.alarm(), to_publish };
    // A batch that an alarm catches must leave prefetch for other messages.
    let (inbox, batch_size) = (copies.clone(), usize::from(config.prefetch() / 2));
    threads::spawn("retry-keeper", move || keeper.run(&inbox, batch_size));

    let (settings, db) = (broker.config.clone(), db.clone());
    threads::spawn("republisher", move || {
        let mut reporter = Reporter::new("duty=republish");
        for batch in batches {
            let key = |fate| if fate == Fate::Retry { &*settings.retry.key } else { &*settings.dead.key };
            let sent = publisher.publish_own(batch.iter().map(|copy| (key(copy.fate), &copy.message)));
            let results = batch.iter().zip(sent).map(|(copy, sent)| conclude(&db, copy, sent)).collect();
            reporter.report(batch, results);
        }
    });
    copies
}

struct Keeper {
    db: Arc<Db>,
    alarm: Alarm,
    to_publish: Sender<Vec<Outbound>>,
}

impl Keeper {
    fn run(&self, inbox: &Queue<Outbound>, batch_size: usize) {
        let mut reporter = Reporter::new("duty=keep-retries");
        loop {
            let batch = batch::fill(inbox.burst(), batch_size, BATCH_BYTES, |copy| copy.message.body.len());
            // Expiry from the retry queue can lose a message, so PostgreSQL gets a copy first.
            let kept =
                with_fate(&batch, Fate::Retry, |retries| held::keep(&self.db, State::Retrying, retries));
            if kept.is_err() {
                reporter.report_all(batch, kept);
                continue;
            }
            reporter.recover();
            // Left to wait, failures would fill the prefetch, and the backlog behind an alarm could
            // never drain. So then PostgreSQL alone has them, and retries are sent when overdue.
            if let Some(batch) = self.hand_over(batch) {
                let kept = with_fate(&batch, Fate::Dead, |dead| dead_letters::keep(&self.db, dead));
                if kept.is_ok() {
                    batch.iter().for_each(announce);
                }
                reporter.report_all(batch, kept);
            }
        }
    }

    /// Gives the batch back if an alarm holds the publisher.
    fn hand_over(&self, mut batch: Vec<Outbound>) -> Option<Vec<Outbound>> {
        loop {
            let patience = if self.alarm.is_on() { Duration::ZERO } else { Duration::from_millis(250) };
            batch = self.to_publish.send_timeout(batch, patience).err().map(SendTimeoutError::into_inner)?;
            if patience.is_zero() {
                return Some(batch);
            }
        }
    }
}

fn with_fate(
    batch: &[Outbound],
    fate: Fate,
    keep: impl FnOnce(Vec<Message>) -> Result<(), db::Error>,
) -> Result<(), db::Error> {
    let messages: Vec<_> =
        batch.iter().filter(|copy| copy.fate == fate).map(|copy| copy.message.clone()).collect();
    if messages.is_empty() { Ok(()) } else { keep(messages) }
}

fn conclude(db: &Db, copy: &Outbound, sent: Result<(), Unsent>) -> Result<(), String> {
    match sent {
        Ok(()) => announce(copy),
        Err(Unsent::TooLarge(_)) => {
            dead_letters::keep(db, vec![copy.message.clone()]).map_err(|error| error.to_string())?;
            METRICS.count("dead");
        }
        Err(unsent) => return Err(unsent.to_string()),
    }
    Ok(())
}

/// A dead letter is logged where it is kept.
fn announce(copy: &Outbound) {
    if copy.fate == Fate::Retry {
        log::warn!("retrying {}", Label::of(&copy.message));
    }
    METRICS.count(if copy.fate == Fate::Retry { "retried" } else { "dead" });
}

struct Reporter {
    outage: Outage,
    backoff: Backoff,
}

impl Reporter {
    fn new(subject: &str) -> Self {
        Self { outage: Outage::new(subject), backoff: Backoff::new() }
    }

    fn recover(&mut self) {
        self.outage.end();
        self.backoff.reset();
    }

    fn report_all(&mut self, batch: Vec<Outbound>, result: Result<(), db::Error>) {
        let results = vec![result.map_err(|error| error.to_string()); batch.len()];
        self.report(batch, results);
    }

    fn report(&mut self, batch: Vec<Outbound>, results: Vec<Result<(), String>>) {
        match results.iter().find_map(|result| result.as_ref().err()) {
            Some(cause) => {
                self.outage.report(cause);
                // A requeued message comes straight back, and would fail the same way.
                std::thread::sleep(self.backoff.delay());
            }
            None => self.recover(),
        }
        for (copy, result) in batch.into_iter().zip(results) {
            // If its connection has ended, the broker delivers the original again.
            let _ = copy.reports.send(if result.is_ok() {
                Report::Ack(copy.tag)
            } else {
                Report::Requeue(copy.tag)
            });
        }
    }
}
