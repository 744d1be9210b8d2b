//! Sends again the retries that the retry queue has lost.

use super::job::{Job, Progress};
use crate::broker::publisher::Publisher;
use crate::ledger::held;

const OVERDUE_AFTER_DELAYS: u32 = 10;

pub fn step(job: &Job, publisher: &mut Publisher) -> anyhow::Result<Progress> {
    let (db, broker) = (&job.pipeline.db, &job.config.broker);
    let age = broker.retry_delay * OVERDUE_AFTER_DELAYS;
    // Behind a backlog, a retry is late rather than lost.
    if !held::any_overdue(db, age)? || publisher.backlog()? > 0 {
        return Ok(Progress::Idle);
    }
    let overdue = held::take_overdue(db, age, db.batch_bytes().min(publisher.batch_bytes()))?;
    let readable =
        |held: Result<_, _>| held.inspect_err(|cause| log::error!(cause:%; "cannot send a retry again")).ok();
    let overdue = Vec::from_iter(overdue.into_iter().filter_map(readable));
    if overdue.is_empty() {
        return Ok(Progress::Idle);
    }
    log::warn!(count = overdue.len(); "sending overdue retries again");
    let results = publisher
        .publish_to_queue(&broker.main.queue, &Vec::from_iter(overdue.iter().map(|held| &held.message)));
    results.into_iter().collect::<Result<(), _>>()?;
    Ok(Progress::More)
}
