//! The background jobs of `run`, each a thread that repeats one step.

pub mod dead_letters;
mod gauges;
pub mod hand_back;
mod job;
mod recheck;
pub mod relay;
mod repair;
mod resend;

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use self::job::{Job, Progress, Step};
use self::relay::Relay;
use self::repair::Repairer;
use crate::broker::declarer::Declarer;
use crate::broker::publisher::Publisher;
use crate::broker::{self, Broker};
use crate::config::Config;
use crate::db::outbox;
use crate::flow::prefetch::Prefetch;
use crate::observe::outage::Outage;
use crate::pipeline::Pipeline;
use crate::support::stop::Stop;
use crate::support::threads;

/// Each job holds a clone of `alive` until it has stopped. An error that is sent there ends the process.
pub fn start(config: &Config, pipeline: &Arc<Pipeline>, stop: &Stop, alive: &Sender<anyhow::Result<()>>) {
    let every = |rest: Duration, name: &str, mut step: Step| {
        let outage = Outage::new("job", name);
        let job = Job { config: config.clone(), pipeline: pipeline.clone(), stop: stop.clone(), outage };
        let alive = alive.clone();
        threads::spawn(name, move || {
            job.repeat(rest, &mut step);
            drop((step, alive));
        });
    };
    let (second, broker) = (Duration::from_secs(1), Broker::new(config));
    // These two take turns, so that only one batch is in memory.
    let publisher = Arc::new(Mutex::new(Publisher::new(&broker)));
    let (mut relay, resending) = (Relay::default(), publisher.clone());

    every(second / 2, "relay", Box::new(move |job| relay.step(job, &mut publisher.lock())));
    every(
        config.broker.retry_delay.clamp(second, second * 10),
        "resend",
        Box::new(move |job| resend::step(job, &mut resending.lock())),
    );
    if config.broker.declare {
        let (mut declarer, fatal) = (Declarer::new(&broker), alive.clone());
        let declare = move |_: &Job| {
            match declarer.declare() {
                Err(mismatch @ broker::Error::Mismatch(_)) => _ = fatal.send(Err(mismatch.into())),
                result => result?,
            }
            Ok(Progress::Done)
        };
        every(second * 10, "declare", Box::new(declare));
    }
    let mut prefetch = Prefetch::new(dead_letters::PREFETCH, &config.memory.dead_letters);
    every(second, "dead-letters", Box::new(move |job| dead_letters::step(job, &broker, &mut prefetch)));
    every(second * 5, "recheck", Box::new(recheck::step));
    every(second * 60, "sweep", Box::new(sweep));
    for store in pipeline.stores.iter() {
        let repairer = Repairer::new(store);
        every(second * 2, &format!("repair-{}", store.name()), Box::new(move |job| repairer.step(job)));
    }
    if config.listen.is_some() {
        gauges::start(config, pipeline);
    }
}

/// Deletes outbox records that arrived long enough ago.
fn sweep(job: &Job) -> anyhow::Result<Progress> {
    Ok(if outbox::sweep(&job.pipeline.db, job.config.outbox.keep)? { Progress::More } else { Progress::Done })
}
