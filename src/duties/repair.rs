//! Makes the copies that one store is owed, from the stores that have them.

use std::time::Duration;

use anyhow::anyhow;

use super::{Duty, Progress};
use crate::db::owed;
use crate::db::verification::{self, Verification};
use crate::pipeline::Pipeline;
use crate::pipeline::copies::Survey;
use crate::store::Store;
use crate::support::threads;

/// The lease on a batch, and the longest wait after a store has failed: both short enough that
/// copying resumes within half a minute.
const SOON: Duration = Duration::from_secs(20);

/// The longest wait when no store has the right bytes, which time alone will hardly mend.
const EVENTUALLY: Duration = Duration::from_hours(1);

pub fn step(duty: &Duty, store_index: usize) -> anyhow::Result<Progress> {
    let (pipeline, db) = (&*duty.pipeline, &duty.pipeline.db);
    let target = &*pipeline.stores[store_index];
    if !target.in_service() {
        return Ok(Progress::Idle);
    }
    // Its own few threads, so that live traffic keeps all of the pool.
    let width = duty.config.threads.div_ceil(4).min(32);
    let due = owed::take_due(db, target.name(), width * 8, SOON)?;
    if due.is_empty() {
        return Ok(Progress::Idle);
    }
    let (mut made, mut last_error) = (0, anyhow!("it is stopping"));
    let batch = verification::find(db, due)?.into_iter().take_while(|_| !duty.stop.requested());
    let make_or_postpone = |item: Verification| {
        make(pipeline, &item, target).or_else(|(error, longest)| {
            owed::postpone(db, &item.certify_id, target.name(), &error.to_string(), longest)?;
            Err(anyhow!("cannot copy {:?}: {error}", item.certify_id))
        })
    };
    threads::for_each(width, batch, make_or_postpone, |result| match result {
        Ok(()) => made += 1,
        Err(error) => last_error = error,
    });
    log::debug!("made owed copies store={} count={made}", target.name());
    if made > 0 { Ok(Progress::More) } else { Err(last_error) }
}

/// On failure, also says how long the next attempt may be put off.
fn make(pipeline: &Pipeline, item: &Verification, target: &Store) -> Result<(), (anyhow::Error, Duration)> {
    // An erase has overtaken us, and has deleted the debt.
    let (Some(key), Some(md5)) = (&item.ledger_key, &item.md5) else { return Ok(()) };
    let stores = &pipeline.stores;
    let survey = Survey::take(stores, Some(md5), |store| {
        if item.stores.iter().any(|name| name == store.name()) { store.get(key) } else { Ok(None) }
    });
    let (holders, found) = (survey.holders(stores), survey.describe(stores));
    let longest = if survey.any_unreadable() { SOON } else { EVENTUALLY };
    let content = survey.content.ok_or_else(|| (anyhow!("no good copy to read ({found})"), longest))?;
    pipeline.mend(item, content, holders, &[target]).map_err(|error| (error, SOON))
}
