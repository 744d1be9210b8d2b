//! What an operation starts with.

use std::sync::Arc;

use anyhow::bail;

use crate::config::Config;
use crate::db::{Db, keys};
use crate::ledger::{self, schema};
use crate::pipeline::Pipeline;

const NOT_MIGRATED: &str = "the worker's tables are missing or out of date; run `identity-uploader migrate`";

/// The database, for an operation that must not create tables.
pub fn existing_db(config: &Config) -> anyhow::Result<Arc<Db>> {
    let db = ledger::open(config);
    if schema::version(&db)? < schema::VERSION {
        bail!(NOT_MIGRATED);
    }
    Ok(db)
}

/// The same, for an operation that judges material. It may have none of the worker's tables at all.
pub fn readable_db(config: &Config) -> anyhow::Result<Arc<Db>> {
    let db = ledger::open(config);
    match schema::version(&db)? {
        0 => {}
        schema::VERSION => db.transaction(keys::check)?,
        _ => bail!(NOT_MIGRATED),
    }
    Ok(db)
}

fn migrated_db(config: &Config) -> anyhow::Result<Arc<Db>> {
    let db = ledger::open(config);
    schema::migrate(&db)?;
    Ok(db)
}

/// The same, for an operation that may end with its plan. An upgrade pauses older workers, so it needs consent too.
pub fn db_for_a_plan(config: &Config, has_consent: bool) -> anyhow::Result<Arc<Db>> {
    let db = ledger::open(config);
    if !has_consent && (1..schema::VERSION).contains(&schema::version(&db)?) {
        bail!(NOT_MIGRATED);
    }
    schema::migrate(&db)?;
    Ok(db)
}

/// The database, for an operation that reads or writes messages there.
pub fn db_for_messages(config: &Config) -> anyhow::Result<Arc<Db>> {
    let db = migrated_db(config)?;
    db.transaction(keys::check)?;
    Ok(db)
}

/// The pipeline, once the database and at least one store have passed their probes.
pub fn ready_pipeline(config: &Config) -> anyhow::Result<Pipeline> {
    let pipeline = Pipeline::start(config, migrated_db(config)?);
    pipeline.db.get_ready()?;
    pipeline.stores.wait_for_first_probes();
    match pipeline.stores.outage() {
        Some(outage) => bail!(outage),
        None => Ok(pipeline),
    }
}
