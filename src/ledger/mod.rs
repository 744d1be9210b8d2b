//! What is known of each verification, and every write that changes it. [`state`] draws the states.

pub mod audit;
pub mod batch;
pub mod claim;
pub mod erasure;
mod halving;
pub mod held;
pub mod holding;
pub mod lease;
pub mod list_indexes;
pub mod listing;
pub mod owed;
pub mod recheck;
pub mod record;
pub mod replacement;
mod request;
pub mod retirement;
pub mod schema;
pub mod selection;
pub mod state;
pub mod trial;
pub mod urls;
pub mod verification;

use std::sync::Arc;

use crate::config::Config;
use crate::db::{Checks, Db};

/// The database. It connects when it is first used.
pub fn open(config: &Config) -> Arc<Db> {
    let writes_work = |db: &Db| {
        schema::migrate(db).and_then(|_| {
            let table = db.table.clone();
            db.transaction(move |tx| schema::prove_writes(tx, &table))
        })
    };
    Db::new(config, Checks { writes_work, has_room: trial::keep_dead_letter })
}
