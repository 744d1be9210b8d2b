//! Relaying an `mq_message` that the application made.

use std::sync::Arc;

use anyhow::{Context, bail};
use serde::Serialize;

use crate::config::Config;
use crate::db::Db;
use crate::db::outbox::adoption::{self, Plan, Unsent};
use crate::db::outbox::table::{SHARED_NAME, Tables};
use crate::ledger;
use crate::support::redact;

pub struct Adoption {
    db: Arc<Db>,
    statements: Vec<String>,
    pub effects: Effects,
}

#[derive(Serialize)]
pub struct Effects {
    table: &'static str,
    changes: Vec<Change>,
    columns_to_overwrite: Vec<&'static str>,
    rows_to_send_and_clear: i64,
    destinations: Vec<Unsent>,
    rows_to_delete_now: i64,
    rows_to_delete_later: i64,
}

#[derive(Serialize)]
struct Change {
    sql: String,
}

impl Adoption {
    /// Changes nothing. Returns `None` if the table is relayed already.
    pub fn plan(config: &Config) -> anyhow::Result<Option<Self>> {
        let db = ledger::open(config);
        match Tables::find(&db)? {
            Tables { foreign: Some(_), .. } => {}
            Tables { relayed, .. } if relayed.iter().any(|each| each.name == SHARED_NAME) => return Ok(None),
            _ => bail!("there is no table {SHARED_NAME} to adopt; `run` creates one at its first start"),
        }
        let Plan { statements, taken_over, to_send, to_send_in_all, to_delete_now, to_delete_later } =
            adoption::plan(&db, config.outbox.keep)?;
        let or = |name: Option<String>, default: &str| {
            Some(redact::name(name.as_deref().unwrap_or(default)).into_owned())
        };
        let destination = |kind: Unsent| Unsent {
            to_exchange: or(kind.to_exchange, &config.broker.exchange),
            routing_key: or(kind.routing_key, &config.broker.main.key),
            ..kind
        };
        let effects = Effects {
            table: SHARED_NAME,
            changes: statements.iter().map(|sql| Change { sql: sql.clone() }).collect(),
            columns_to_overwrite: taken_over,
            rows_to_send_and_clear: to_send_in_all,
            destinations: to_send.into_iter().map(destination).collect(),
            rows_to_delete_now: to_delete_now,
            rows_to_delete_later: to_delete_later,
        };
        Ok(Some(Self { db, statements, effects }))
    }

    pub fn carry_out(self) -> anyhow::Result<()> {
        adoption::adopt(&self.db, self.statements).with_context(|| {
            format!(
                "{SHARED_NAME} is unchanged; run this as the table's owner, while nothing writes to the table"
            )
        })
    }
}
