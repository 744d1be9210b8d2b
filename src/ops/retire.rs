//! Declaring that a store which is no longer configured holds no copies.

use std::sync::Arc;

use anyhow::bail;
use serde::Serialize;

use super::{Progress, setup};
use crate::config::Config;
use crate::db::Db;
use crate::ledger::retirement::{self, Holdings};

pub struct Retirement {
    db: Arc<Db>,
    place: String,
    pub holdings: Holdings,
}

#[derive(Default, Serialize)]
pub struct Retired {
    copies_forgotten: u64,
    erasures_finished: u64,
}

impl Retirement {
    /// Changes no data. `place` is a store's name, or a host as `erase` prints it.
    pub fn plan(config: &Config, place: &str, has_consent: bool) -> anyhow::Result<Self> {
        let configured = Vec::from_iter(config.stores.iter().map(|store| store.name.clone()));
        if configured.iter().any(|name| name == place) {
            bail!("{place:?} is still configured; remove it from the configuration of every instance first");
        }
        let db = setup::db_for_a_plan(config, has_consent)?;
        let holdings = retirement::holdings(&db, place, configured)?;
        if holdings.copies + holdings.owed_copies == 0 {
            bail!(
                "the ledger has no copy in {place:?}, so nothing was changed; `verify` lists the places that it knows"
            );
        }
        Ok(Self { db, place: place.into(), holdings })
    }

    pub fn carry_out(self, progress: &dyn Progress) -> anyhow::Result<Retired> {
        let (mut retired, mut after) = (Retired::default(), String::new());
        progress.set_total(self.holdings.copies as u64);
        while let Some(step) = retirement::forget(&self.db, &self.place, after)? {
            retired.copies_forgotten += step.copies;
            retired.erasures_finished += step.erasures_finished;
            progress.advance(step.copies);
            after = step.last_id;
        }
        Ok(retired)
    }
}
