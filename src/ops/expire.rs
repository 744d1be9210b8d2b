//! Erasing what is older than the retention periods, a page at a time.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::dlq::DeadLetters;
use super::erase::Erasure;
use super::remaining::Remainder;
use super::search::subjects::Subjects;
use super::{Progress, Unwatched, setup};
use crate::config::Config;
use crate::db::{self, BATCH_ROWS, Db};
use crate::ledger::audit::{Action, Caller};
use crate::ledger::selection::Filter;
use crate::ledger::state::State;
use crate::ledger::verification::{self, Verification};
use crate::store::Stores;
use crate::support::paging;

pub struct Expiry<'a> {
    config: &'a Config,
    db: Arc<Db>,
    material_before: Option<SystemTime>,
    dead_letters_before: Option<SystemTime>,
    pub due: Due,
}

#[derive(Default, Serialize)]
pub struct Due {
    pub verifications: u64,
    pub dead_letters: u64,
    /// Verifications with material, and with no time to go by. They are left.
    pub age_unknown: u64,
}

#[derive(Default, Serialize)]
pub struct Expired {
    expired: u64,
    dead_letters_deleted: u64,
    age_unknown: u64,
    #[serde(flatten)]
    remainder: Remainder,
}

impl Expired {
    pub fn is_complete(&self) -> bool {
        self.remainder.is_empty() && self.age_unknown == 0
    }
}

impl<'a> Expiry<'a> {
    /// Changes no data.
    pub fn plan(config: &'a Config, has_consent: bool) -> anyhow::Result<Self> {
        let db = setup::db_for_a_plan(config, has_consent)?;
        // The times in the tables are the database's, so a wrong clock on this machine must not decide.
        let now = db.now()?;
        let [material_before, dead_letters_before] =
            [config.retention.material, config.retention.dead_letters].map(|period| Some(now - period?));
        let (expiry, mut due) =
            (Self { config, db, material_before, dead_letters_before, due: Due::default() }, Due::default());
        for found in expiry.verifications() {
            let found = found?;
            due.verifications += u64::from(expiry.is_due(&found));
            due.age_unknown += u64::from(found.expects_object() && birth(&found).is_none());
        }
        due.dead_letters = expiry.dead_letters()?.map_or(0, |letters| letters.count());
        Ok(Self { due, ..expiry })
    }

    /// The ids of the verifications that are due.
    pub fn pages(&self) -> impl Iterator<Item = Result<Vec<String>, db::Error>> {
        let due = self.verifications().filter(|found| !found.as_ref().is_ok_and(|found| !self.is_due(found)));
        let mut ids = due.map(|found| Ok(found?.certify_id));
        paging::pages(move || ids.by_ref().take(BATCH_ROWS).collect())
    }

    /// It can be killed at any point, and run again.
    pub fn carry_out(&self, caller: &Caller, progress: &dyn Progress) -> anyhow::Result<Expired> {
        let mut done = Expired { age_unknown: self.due.age_unknown, ..Expired::default() };
        let stores = Arc::new(Stores::new(self.config));
        progress.set_total(self.due.verifications);
        for ids in self.pages() {
            let subjects = Subjects { ids: ids?, ..Subjects::default() };
            let count = subjects.ids.len() as u64;
            let erasure = Erasure::of(self.config, self.db.clone(), stores.clone(), subjects)?;
            let receipt = erasure.carry_out(Action::Expire, caller, &Unwatched)?;
            done.expired += receipt.erased.len() as u64;
            receipt.remaining.into_iter().for_each(|copy| done.remainder.add(copy));
            progress.advance(count);
        }
        if let Some(letters) = self.dead_letters()? {
            done.dead_letters_deleted = letters.delete(Action::Expire, caller, &Unwatched)?;
        }
        Ok(done)
    }

    fn verifications(&self) -> impl Iterator<Item = Result<Verification, db::Error>> {
        self.material_before.map(|_| verification::all(&self.db)).into_iter().flatten()
    }

    fn is_due(&self, found: &Verification) -> bool {
        match found.state {
            Some(State::Erased) => false,
            Some(State::Erasing) => true,
            _ => birth(found).is_some_and(|time| Some(time) < self.material_before),
        }
    }

    fn dead_letters(&self) -> anyhow::Result<Option<DeadLetters>> {
        let select =
            |until| DeadLetters::select(self.config, Filter { until: Some(until), ..Filter::default() });
        self.dead_letters_before.map(select).transpose()
    }
}

/// When the worker took the material. The row's time serves only for another consumer's, since an old row can get new material.
fn birth(found: &Verification) -> Option<SystemTime> {
    found.claimed_at.or(found.created_at.filter(|_| found.expects_object()))
}
