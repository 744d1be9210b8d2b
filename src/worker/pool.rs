//! The fixed pool of threads that take deliveries through the pipeline.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::Sender;

use super::queue::Queue;
use super::report::Report;
use crate::broker::subscription::Received;
use crate::config::Config;
use crate::flow::memory::Budget;
use crate::ledger::held;
use crate::message::History;
use crate::message::material::{Material, Rules};
use crate::message::outcome::{Failure, Outcome};
use crate::observe::metrics::METRICS;
use crate::pipeline::Pipeline;
use crate::pipeline::claim::Prepared;
use crate::support::stop::Stop;
use crate::support::{redact, threads};

pub struct Delivery {
    pub received: Box<Received>,
    pub reports: Sender<Report>,
    /// Requested when its subscription ends.
    pub recall: Stop,
}

type Parsed = (Delivery, Result<Prepared, Failure>);

enum Task {
    Parse(Vec<Delivery>),
    /// Another thread has parsed and claimed this along with its own delivery.
    Store(Parsed),
}

#[derive(Clone, Copy)]
pub enum Load {
    Idle,
    Partial,
    /// Every thread has a delivery.
    Full,
}

pub struct Pool {
    tasks: Queue<Task>,
    unfinished: AtomicUsize,
    threads: usize,
    pipeline: Arc<Pipeline>,
    rules: Rules,
    scratch: Budget,
}

impl Pool {
    pub fn start(config: &Config, pipeline: &Arc<Pipeline>) -> Arc<Self> {
        let pool = Arc::new(Self {
            tasks: Queue::new(),
            unfinished: AtomicUsize::new(0),
            threads: config.threads,
            pipeline: pipeline.clone(),
            rules: config.rules(),
            scratch: config.memory.scratch.clone(),
        });
        for _ in 0..config.threads {
            let pool = pool.clone();
            threads::spawn("worker", move || pool.work());
        }
        pool
    }

    pub fn submit(&self, group: Vec<Delivery>) {
        self.unfinished.fetch_add(group.len(), Relaxed);
        // It is claimed while other threads still have deliveries to take, so none waits for that.
        self.tasks.push_urgent(Task::Parse(group));
    }

    pub fn load(&self) -> Load {
        match self.unfinished.load(Relaxed) {
            0 => Load::Idle,
            deliveries if deliveries < self.threads => Load::Partial,
            _ => Load::Full,
        }
    }

    /// Drops the deliveries that no thread has started, and says how many.
    pub fn take_back(&self) -> usize {
        let count = self
            .tasks
            .drain()
            .map(|task| if let Task::Parse(deliveries) = task { deliveries.len() } else { 1 })
            .sum();
        self.unfinished.fetch_sub(count, Relaxed);
        count
    }

    fn work(&self) {
        loop {
            let (Delivery { received, reports, recall }, material) = match self.tasks.take() {
                Task::Parse(deliveries) => self.parse_group(deliveries),
                Task::Store(parsed) => parsed,
            };
            // Its group was being parsed when the others were taken back.
            let report =
                if recall.requested() { Report::Outage } else { self.handle(*received, material, &recall) };
            self.unfinished.fetch_sub(1, Relaxed);
            // If its connection has ended, the broker delivers the message again.
            let _ = reports.send(report);
        }
    }

    /// Returns one delivery of the group, and leaves the rest to other threads.
    fn parse_group(&self, deliveries: Vec<Delivery>) -> Parsed {
        let materials = Material::from_messages(
            deliveries.iter().map(|delivery| &delivery.received.message),
            &self.rules,
            &self.scratch,
        );
        let mut group = deliveries.into_iter().zip(self.pipeline.prepare(materials));
        let own = group.next().expect("no group is empty");
        group.for_each(|parsed| self.tasks.push(Task::Store(parsed)));
        own
    }

    fn handle(&self, received: Received, material: Result<Prepared, Failure>, recall: &Stop) -> Report {
        let Received { tag, message, redelivered, .. } = received;
        let (certify_id, outcome) = match material {
            Ok(prepared) => (
                redact::name(&prepared.material.certify_id).into_owned(),
                self.pipeline.process(prepared, recall),
            ),
            Err(failure) => (String::new(), failure.into()),
        };
        if redelivered {
            log::info!(certify_id:%; "redelivery");
        }
        let ending = match outcome {
            Outcome::Stored => "stored",
            Outcome::Duplicate => "duplicate",
            Outcome::Erased => "erased",
            Outcome::Failed(failure) => return Report::Failed(tag, Box::new((message, failure))),
            Outcome::Outage => return Report::Outage,
        };
        log::debug!(certify_id:%; "{ending}");
        METRICS.count(ending);
        // A copy that stays is sent again when overdue, and then ends as a duplicate.
        if (redelivered || message.envelope.history != History::default())
            && let Err(error) = held::forget_retry(&self.pipeline.db, &message)
        {
            log::debug!(certify_id:%, cause:% = error; "cannot delete the retry copy from PostgreSQL yet");
        }
        Report::Ack(tag)
    }
}
