//! Restores URLs that the application has wiped. It can do that just after it has published a message.

use super::job::{Job, Progress};
use crate::ledger::{recheck, verification};
use crate::support::redact;

pub fn step(job: &Job) -> anyhow::Result<Progress> {
    let (pipeline, due) = (&job.pipeline, recheck::take_due(&job.pipeline.db)?);
    if !due.wiped.is_empty() {
        for found in verification::find(&pipeline.db, due.wiped)? {
            let certify_id = redact::name(&found.certify_id);
            match pipeline.restore_url(&found) {
                Ok(true) => log::info!(certify_id:%; "restored a URL that was wiped"),
                Ok(false) => {}
                Err(error) => {
                    log::warn!(certify_id:%, cause:% = error; "cannot restore a URL")
                }
            }
        }
    }
    Ok(if due.is_full { Progress::More } else { Progress::Done })
}
