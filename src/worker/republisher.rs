//! Sends failed messages to the retry or dead-letter queue, and reports when they are safe there.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use super::Report;
use super::intake::Queue;
use crate::broker::Broker;
use crate::broker::publisher::{Publisher, Unsent};
use crate::broker::subscription::Tag;
use crate::config::BrokerConfig;
use crate::db::held::{self, Label, State};
use crate::db::{BATCH_BYTES, Db};
use crate::message::Message;
use crate::message::outcome::Fate;
use crate::observe::metrics::METRICS;
use crate::observe::outage::Outage;
use crate::support::stop::Backoff;
use crate::support::threads;

pub struct Copy {
    pub tag: Tag,
    pub fate: Fate,
    pub message: Message,
    pub reports: Sender<Report>,
}

struct Republisher {
    publisher: Publisher,
    config: BrokerConfig,
    db: Arc<Db>,
}

pub fn start(broker: &Broker, db: &Arc<Db>) -> Queue<Copy> {
    let (sender, copies) = crossbeam_channel::unbounded();
    let (inbox, broker, db) = (copies.clone(), broker.clone(), db.clone());
    threads::spawn("republisher", move || {
        Republisher { publisher: Publisher::new(&broker), config: broker.config, db }.run(&inbox)
    });
    (sender, copies)
}

impl Republisher {
    fn run(&mut self, inbox: &Receiver<Copy>) {
        let (outage, mut backoff) = (Outage::new("duty=republish"), Backoff::new());
        while let Ok(first) = inbox.recv() {
            let batch = gather(first, inbox);
            let results = self.send(&batch);
            match results.iter().find_map(|result| result.as_ref().err()) {
                Some(cause) => {
                    outage.report(cause);
                    // A requeued message comes straight back, and would fail the same way.
                    std::thread::sleep(backoff.delay());
                }
                None => {
                    outage.end();
                    backoff.reset();
                }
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

    fn send(&mut self, batch: &[Copy]) -> Vec<Result<(), String>> {
        // Expiry from the retry queue can lose a message, so PostgreSQL gets a copy first.
        let retries: Vec<_> =
            batch.iter().filter(|copy| copy.fate == Fate::Retry).map(|copy| copy.message.clone()).collect();
        if !retries.is_empty()
            && let Err(error) = held::keep(&self.db, State::Retrying, retries)
        {
            return vec![Err(error.to_string()); batch.len()];
        }
        let key = |copy: &Copy| {
            if copy.fate == Fate::Retry { &*self.config.retry.key } else { &*self.config.dead.key }
        };
        let results = self.publisher.publish_own(batch.iter().map(|copy| (key(copy), &copy.message)));
        batch.iter().zip(results).map(|(copy, result)| self.conclude(copy, result)).collect()
    }

    fn conclude(&self, copy: &Copy, result: Result<(), Unsent>) -> Result<(), String> {
        match result {
            Ok(()) if copy.fate == Fate::Retry => {
                log::warn!("retrying {}", Label::of(&copy.message));
                METRICS.count("retried");
            }
            Ok(()) => METRICS.count("dead"),
            Err(Unsent::TooLarge(_)) => {
                crate::duties::dead_letters::keep(&self.db, vec![copy.message.clone()])
                    .map_err(|error| error.to_string())?;
                METRICS.count("dead");
            }
            Err(unsent) => return Err(unsent.to_string()),
        }
        Ok(())
    }
}

fn gather(first: Copy, inbox: &Receiver<Copy>) -> Vec<Copy> {
    let mut bytes = first.message.body.len();
    let mut batch = vec![first];
    while bytes < BATCH_BYTES
        && let Ok(copy) = inbox.try_recv()
    {
        bytes += copy.message.body.len();
        batch.push(copy);
    }
    batch
}
