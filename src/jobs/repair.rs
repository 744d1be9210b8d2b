//! Makes the copies that one store is owed, from the stores that have them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::job::{Job, Progress};
use crate::flow::batch::BatchSize;
use crate::ledger::owed;
use crate::ledger::verification::{self, Verification};
use crate::pipeline::repair::NoGoodCopy;
use crate::store::Store;
use crate::support::threads;

/// The lease on a batch, and the longest wait after a store has failed: both short enough that
/// copying resumes within half a minute.
const SOON: Duration = Duration::from_secs(20);

/// The longest wait when no store has the right bytes, which time alone will hardly fix.
const EVENTUALLY: Duration = Duration::from_hours(1);

const MAX_THREADS: usize = 32;

pub struct Repairer {
    target: Arc<Store>,
    /// A batch is done well within its lease.
    batch_size: BatchSize,
}

impl Repairer {
    pub fn new(target: &Arc<Store>) -> Self {
        Self { target: target.clone(), batch_size: BatchSize::new(1 << 30, SOON / 3) }
    }

    pub fn step(&self, job: &Job) -> anyhow::Result<Progress> {
        let (db, began) = (&job.pipeline.db, Instant::now());
        if !self.target.in_service() {
            return Ok(Progress::Idle);
        }
        let due = owed::take_due(db, self.target.name(), self.batch_size.bytes(), SOON)?;
        if due.is_empty() {
            return Ok(Progress::Idle);
        }
        let (mut bytes, mut last_error) = (0, anyhow!("it is stopping"));
        let width = job.config.threads.min(MAX_THREADS).min(due.len());
        let batch = verification::find(db, due)?.into_iter().take_while(|_| !job.stop.requested());
        threads::for_each(
            width,
            batch,
            |item| self.copy(job, &item),
            |result| match result {
                Ok(size) => bytes += size + owed::REQUEST_BYTES,
                Err(error) => last_error = error,
            },
        );
        if bytes == 0 {
            return Err(last_error);
        }
        self.batch_size.note(bytes, began.elapsed());
        Ok(Progress::More)
    }

    /// Returns the copy's size. If it fails, its next attempt is put off.
    fn copy(&self, job: &Job, item: &Verification) -> anyhow::Result<usize> {
        let (pipeline, name) = (&job.pipeline, self.target.name());
        // An erase has overtaken us, and nothing is owed any more.
        let Some(digest) = item.digest else { return Ok(0) };
        let Err(error) = pipeline.repair(item, digest, item.stores.clone(), &[&self.target]) else {
            log::debug!(store = name, certify_id:% = item.certify_id; "made an owed copy");
            return Ok(digest.size);
        };
        let (longest_wait, cause) = match error.downcast_ref() {
            Some(NoGoodCopy { any_unreadable: false, any_archived: true, .. }) => {
                (None, format!("{error}; restore the archived object, and run `verify --repair`"))
            }
            Some(NoGoodCopy { any_unreadable: false, .. }) => (Some(EVENTUALLY), error.to_string()),
            _ => (Some(SOON), error.to_string()),
        };
        owed::postpone(&pipeline.db, &item.certify_id, name, &cause, longest_wait)?;
        if longest_wait.is_none() {
            log::warn!(
                store = name, certify_id:% = item.certify_id, cause:%; "an owed copy waits for an operator"
            );
            return Ok(0);
        }
        Err(anyhow!("cannot copy {:?}: {error}", item.certify_id))
    }
}
