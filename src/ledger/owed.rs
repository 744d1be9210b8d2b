//! Copies that a store still lacks. Receipts add and remove them.

use std::time::Duration;

use serde::Serialize;

use crate::db::BATCH_ROWS;
use crate::db::Db;
use crate::db::Error;
use crate::db::sql::{column, one_batch};

pub const REQUEST_BYTES: usize = 20_000;

/// Takes due copies of up to `max_bytes` in all, and hides them from other instances for `lease`.
pub fn take_due(db: &Db, store: &str, max_bytes: usize, lease: Duration) -> Result<Vec<String>, Error> {
    let (store, due) = (store.to_owned(), one_batch("due", "size", "due_at", max_bytes));
    // Each copy counts for a request too, however small it is.
    let sql = format!(
        "WITH due AS MATERIALIZED (
             SELECT certify_id, due_at, {REQUEST_BYTES} + coalesce(
                 (SELECT size FROM identity_uploader_ledger WHERE certify_id = owed.certify_id), 0) AS size
             FROM identity_uploader_owed owed WHERE store = $1 AND due_at <= now()
             ORDER BY due_at LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED)
         UPDATE identity_uploader_owed SET due_at = now() + $2 * interval '1 s'
         WHERE store = $1 AND certify_id = ANY (ARRAY(SELECT certify_id FROM {due})) RETURNING certify_id"
    );
    db.transaction(move |tx| Ok(column(&tx.query(&sql, &[&store, &lease.as_secs_f64()])?, |row| row.get(0))))
}

/// Notes a failed attempt. The wait before the next one doubles, up to `longest`. With none, no attempt follows.
pub fn postpone(
    db: &Db,
    certify_id: &str,
    store: &str,
    error: &str,
    longest: Option<Duration>,
) -> Result<(), Error> {
    let [certify_id, store, error] = [certify_id, store, error].map(String::from);
    let sql = "UPDATE identity_uploader_owed
               SET attempts = attempts + 1, last_error = $3,
                   due_at = CASE WHEN $4 IS NULL THEN 'infinity' ELSE now() + least(2 ^ least(attempts, 20), $4) * interval '1 s' END
               WHERE certify_id = $1 AND store = $2";
    db.transaction(move |tx| {
        tx.execute(sql, &[&certify_id, &store, &error, &longest.map(|time| time.as_secs_f64())]).map(drop)
    })
}

#[derive(Serialize)]
pub struct OwedCopies {
    pub store: String,
    pub copies: i64,
    pub oldest_seconds: i64,
    pub last_error: Option<String>,
}

/// What each store is owed: in all, or of one verification.
pub fn by_store(db: &Db, certify_id: Option<String>) -> Result<Vec<OwedCopies>, Error> {
    db.transaction(move |tx| {
        let rows = tx.query(
            "SELECT store, count(*), max(last_error), extract(epoch FROM now() - min(owed_at))::bigint
             FROM identity_uploader_owed
             WHERE $1 IS NULL OR certify_id = $1 GROUP BY store ORDER BY store",
            &[&certify_id],
        )?;
        Ok(rows
            .iter()
            .map(|row| OwedCopies {
                store: row.get(0),
                copies: row.get(1),
                last_error: row.get(2),
                oldest_seconds: row.get(3),
            })
            .collect())
    })
}

/// Stops owing a copy to a store. The ledger remembers that an upload may have landed there all the same.
pub fn cancel(db: &Db, certify_id: &str, store: &str) -> Result<(), Error> {
    let [certify_id, store] = [certify_id, store].map(String::from);
    let sql = "WITH cancelled AS (DELETE FROM identity_uploader_owed WHERE certify_id = $1 AND store = $2 RETURNING store)
               UPDATE identity_uploader_ledger SET other_places = array_remove(other_places, store) || store
               FROM cancelled WHERE certify_id = $1";
    db.transaction(move |tx| tx.execute(sql, &[&certify_id, &store]).map(drop))
}
