//! Sends failed messages to the retry or dead-letter queue, and reports when they are safe.
//!
//! One thread writes to PostgreSQL and another publishes, since an alarm can stall that for minutes.
//! A message is safe once either has it. It is never requeued, which some queues count toward dropping it.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{SendTimeoutError, Sender};

use super::queue::Queue;
use super::report::Report;
use crate::broker::Broker;
use crate::broker::publisher::{Alarm, Publisher, Unsent};
use crate::broker::subscription::Tag;
use crate::config::Config;
use crate::db::Db;
use crate::flow::batch;
use crate::ledger::held::State;
use crate::ledger::holding;
use crate::message::Message;
use crate::message::label::Label;
use crate::message::outcome::Fate;
use crate::observe::metrics::METRICS;
use crate::observe::outage::Outage;
use crate::support::{redact, threads};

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
    let keeper = Keeper { db: db.clone(), broker: broker.clone(), alarm: publisher.alarm(), to_publish };
    // A batch that an alarm catches must leave prefetch for other messages.
    let (inbox, batch_size) = (copies.clone(), usize::from(config.prefetch() / 2));
    threads::spawn("retry-keeper", move || keeper.run(&inbox, batch_size));

    let (settings, db) = (broker.config.clone(), db.clone());
    threads::spawn("republisher", move || {
        let outage = Outage::new("job", "republish");
        for batch in batches {
            let key = |fate| if fate == Fate::Retry { &*settings.retry.key } else { &*settings.dead.key };
            let results = publisher.publish_own(batch.iter().map(|copy| (key(copy.fate), &copy.message)));
            match results.iter().find_map(|result| result.as_ref().err()) {
                Some(cause) => outage.report(cause),
                None => outage.end(),
            }
            let mut unsent = Vec::new();
            for (copy, result) in batch.into_iter().zip(results) {
                match result {
                    Ok(()) => copy.report_safe(),
                    Err(Unsent::TooLarge(_)) => unsent.push(Outbound { fate: Fate::Dead, ..copy }),
                    Err(_) => unsent.push(copy),
                }
            }
            leave_to_postgres(&db, unsent);
        }
    });
    copies
}

struct Keeper {
    db: Arc<Db>,
    broker: Broker,
    alarm: Alarm,
    to_publish: Sender<Vec<Outbound>>,
}

impl Keeper {
    fn run(&self, inbox: &Queue<Outbound>, batch_size: usize) {
        loop {
            let max_bytes = self.db.batch_bytes().min(self.broker.batch_bytes());
            let batch = batch::fill(inbox.burst(), batch_size, max_bytes, |copy| copy.message.body.len());
            let (retries, mut ready) = split_by_fate(batch);
            // Expiry from the retry queue can lose a message, so PostgreSQL gets a copy first.
            let results = holding::hold(&self.db, State::Retrying, &messages_of(&retries));
            for (copy, result) in retries.into_iter().zip(results) {
                match result {
                    Ok(()) => ready.push(copy),
                    Err(outage) if outage.is_outage() => copy.report(|_| Report::Outage),
                    // The dead-letter queue can hold it without a copy.
                    Err(_) => ready.push(Outbound { fate: Fate::Dead, ..copy }),
                }
            }
            // Left to wait, failures would fill the prefetch, and the backlog behind an alarm could never drain.
            if let Some(blocked) = self.hand_over(ready) {
                leave_to_postgres(&self.db, blocked);
            }
        }
    }

    /// Gives the batch back if an alarm holds the publisher.
    fn hand_over(&self, mut batch: Vec<Outbound>) -> Option<Vec<Outbound>> {
        while !batch.is_empty() {
            let patience = if self.alarm.is_on() { Duration::ZERO } else { Duration::from_millis(250) };
            batch = self.to_publish.send_timeout(batch, patience).err().map(SendTimeoutError::into_inner)?;
            if patience.is_zero() {
                return Some(batch);
            }
        }
        None
    }
}

/// For copies that the broker did not take. A retry is in PostgreSQL already, and is sent when overdue.
fn leave_to_postgres(db: &Db, copies: Vec<Outbound>) {
    let (retries, dead) = split_by_fate(copies);
    retries.into_iter().for_each(Outbound::report_safe);
    let results = holding::hold(db, State::Dead, &messages_of(&dead));
    for (copy, result) in dead.into_iter().zip(results) {
        if result.is_ok() { copy.report_safe() } else { copy.report(|_| Report::Outage) }
    }
}

/// The retries, and the dead letters.
fn split_by_fate(copies: Vec<Outbound>) -> (Vec<Outbound>, Vec<Outbound>) {
    copies.into_iter().partition(|copy| copy.fate == Fate::Retry)
}

fn messages_of(copies: &[Outbound]) -> Vec<Message> {
    copies.iter().map(|copy| copy.message.clone()).collect()
}

impl Outbound {
    /// A dead letter is logged where it is kept.
    fn report_safe(self) {
        if self.fate == Fate::Retry {
            let Label { certify_id, reason, last_error, retry_count, .. } = Label::of(&self.message);
            log::warn!(
                certify_id:% = redact::name(&certify_id.unwrap_or_default()),
                retry_count,
                reason:% = reason.unwrap_or_default(),
                last_error:% = last_error.unwrap_or_default();
                "retrying"
            );
        }
        METRICS.count(if self.fate == Fate::Retry { "retried" } else { "dead" });
        self.report(Report::Ack);
    }

    fn report(self, report: impl FnOnce(Tag) -> Report) {
        drop(self.message);
        // If its connection has ended, the broker delivers the original again.
        let _ = self.reports.send(report(self.tag));
    }
}
