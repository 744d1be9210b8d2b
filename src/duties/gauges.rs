//! Refreshes the metrics that come from PostgreSQL, so that a scrape never waits for it.

use super::{Duty, Progress};
use crate::db::held::{self, State};
use crate::db::{outbox, owed};
use crate::observe::metrics::{METRICS, store_label};

pub fn step(duty: &Duty) -> anyhow::Result<Progress> {
    let db = &duty.pipeline.db;
    let debts = owed::by_store(db, None)?;
    for store in duty.pipeline.stores.iter() {
        let copies = debts.iter().find(|debt| debt.store == store.name()).map_or(0, |debt| debt.copies);
        METRICS.owed_copies.get_or_create(&store_label(store.name())).set(copies);
    }
    METRICS.dead_letters.set(held::count(db, State::Dead)?);
    METRICS.parked_messages.set(held::count(db, State::Parked)?);
    METRICS.outbox_lag_seconds.set(outbox::waiting(db)?.oldest_unsent_seconds.unwrap_or(0));
    Ok(Progress::Done)
}
