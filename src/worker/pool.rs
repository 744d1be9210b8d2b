//! The fixed pool of threads that take deliveries through the pipeline.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Select, Sender};

use super::Report;
use super::intake::Queue;
use crate::broker::subscription::Received;
use crate::config::Config;
use crate::db::held;
use crate::message::History;
use crate::message::material::Material;
use crate::message::outcome::Outcome;
use crate::observe::metrics::METRICS;
use crate::pipeline::Pipeline;
use crate::support::threads;

pub struct Job {
    pub received: Box<Received>,
    pub reports: Sender<Report>,
}

pub fn start(config: &Config, pipeline: &Arc<Pipeline>) -> Queue<Job> {
    let (sender, jobs) = crossbeam_channel::unbounded();
    for _ in 0..config.threads {
        let (jobs, pipeline, max_bytes) = (jobs.clone(), pipeline.clone(), config.max_message_bytes);
        threads::spawn("worker", move || {
            while let Some(Job { received, reports }) = next(&jobs) {
                // If its connection has ended, the broker delivers the message again.
                let _ = reports.send(handle(&pipeline, *received, max_bytes));
            }
        });
    }
    (sender, jobs)
}

/// A plain `recv` spins and yields before it parks. A select parks at once.
fn next(jobs: &Receiver<Job>) -> Option<Job> {
    let mut select = Select::new();
    select.recv(jobs);
    select.select().recv(jobs).ok()
}

fn handle(pipeline: &Pipeline, received: Received, max_bytes: usize) -> Report {
    let Received { tag, message, redelivered } = received;
    let (certify_id, outcome) = match Material::from_message(&message, max_bytes) {
        Ok(material) => (material.certify_id.clone(), pipeline.process(material)),
        Err(failure) => (String::new(), failure.into()),
    };
    if redelivered {
        log::info!("redelivery certify_id={certify_id:?}");
    }
    let ending = match outcome {
        Outcome::Stored => "stored",
        Outcome::Duplicate => "duplicate",
        Outcome::Erased => "erased",
        Outcome::Failed(failure) => return Report::Failed(tag, Box::new((message, failure))),
        Outcome::Outage => return Report::Outage,
    };
    log::debug!("{ending} certify_id={certify_id:?}");
    METRICS.count(ending);
    // A copy that stays is sent again when overdue, and then ends as a duplicate.
    if (redelivered || message.envelope.history != History::default())
        && let Err(error) = held::forget_retry(&pipeline.db, &message)
    {
        log::debug!("a retry copy stays for now certify_id={certify_id:?} cause={:?}", error.to_string());
    }
    Report::Ack(tag)
}
