//! `mq_message`, the outbox: 0 new, 1 sent, 2 returned or refused, 3 arrived.

use std::time::Duration;

use postgres::Row as PgRow;

use super::sql::{column, one_batch};
use super::{BATCH_ROWS, Db, Error};
use crate::support::text::storable;

/// How long a sent row is left to its sender. If that one dies, another sends the row again.
const LEASE: &str = "interval '30 s'";

#[derive(Clone, Default)]
pub struct Row {
    pub id: String,
    /// `None` if it is over the limit, and so was not read.
    pub content: Option<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
    pub class_type: Option<String>,
}

/// Adds rows: as new, or as sent if the caller is about to send them itself.
pub fn insert(db: &Db, rows: Vec<Row>, sending: bool) -> Result<Vec<Row>, Error> {
    let sql = format!(
        "INSERT INTO mq_message (message_id, content, message_status, attempts, due_at)
         SELECT *, $3, $3, now() + $3 * {LEASE} FROM unnest($1, $2)"
    );
    db.transaction(move |tx| {
        let (ids, contents) = (column(&rows, |row| &*row.id), column(&rows, |row| row.content.as_deref()));
        tx.execute(&sql, &[&ids, &contents, &i32::from(sending)])?;
        Ok(rows)
    })
}

pub fn any_due(db: &Db) -> Result<bool, Error> {
    let sql = "SELECT FROM mq_message WHERE message_status IS DISTINCT FROM 3 AND due_at <= now() ORDER BY due_at LIMIT 1";
    db.transaction(move |tx| Ok(!tx.query(sql, &[])?.is_empty()))
}

/// Marks up to `limit` due rows as sent, and returns them.
pub fn take_due(db: &Db, limit: usize, max_bytes: usize) -> Result<Vec<Row>, Error> {
    let due = one_batch("due", "size", "due_at");
    let sql = format!(
        "WITH due AS (
             SELECT message_id, due_at, coalesce(octet_length(content), 0) AS size FROM mq_message
             WHERE message_status IS DISTINCT FROM 3 AND due_at <= now()
             ORDER BY due_at LIMIT {limit} FOR UPDATE SKIP LOCKED)
         UPDATE mq_message
         SET message_status = 1, attempts = attempts + 1, due_at = now() + {LEASE}, update_time = now()
         WHERE message_id = ANY (ARRAY(SELECT message_id FROM {due}))
         RETURNING message_id::text, CASE WHEN octet_length(content) > {max_bytes} THEN NULL ELSE coalesce(content, '') END,
                   to_exchange::text, routing_key::text, class_type::text"
    );
    db.transaction(move |tx| Ok(tx.query(&sql, &[])?.iter().map(row).collect()))
}

fn row(row: &PgRow) -> Row {
    Row {
        id: row.get(0),
        content: row.get(1),
        exchange: row.get(2),
        routing_key: row.get(3),
        class_type: row.get(4),
    }
}

pub struct Setback {
    pub id: String,
    /// The broker said no, as against not answering.
    pub refused: bool,
    pub error: String,
}

/// Clears the content of rows that arrived, and has the others tried again within a minute.
pub fn settle(db: &Db, arrived: Vec<String>, setbacks: Vec<Setback>) -> Result<(), Error> {
    db.transaction(move |tx| {
        tx.execute(
            "UPDATE mq_message SET message_status = 3, content = NULL, last_error = NULL, update_time = now()
             WHERE message_id = ANY ($1)",
            &[&arrived],
        )?;
        tx.execute(
            "UPDATE mq_message
             SET message_status = s.status, last_error = s.error, update_time = now(),
                 due_at = now() + least(2 ^ least(attempts - 1, 6), 60) * interval '1 s'
             FROM unnest($1, $2, $3) AS s (id, status, error)
             WHERE message_id = ANY ($1) AND message_id = s.id AND message_status <> 3",
            &[
                &column(&setbacks, |setback| &*setback.id),
                &column(&setbacks, |setback| if setback.refused { 2 } else { 1 }),
                &column(&setbacks, |setback| storable(&setback.error)),
            ],
        )
        .map(drop)
    })
}

/// Deletes a batch of records that arrived more than `keep` ago, and says whether there were any.
pub fn sweep(db: &Db, keep: Duration) -> Result<bool, Error> {
    let sql = format!(
        "DELETE FROM mq_message WHERE message_id = ANY (ARRAY(
             SELECT message_id FROM mq_message WHERE message_status = 3 AND update_time < now() - $1 * interval '1 s'
             ORDER BY update_time LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED))"
    );
    db.transaction(move |tx| Ok(tx.execute(&sql, &[&keep.as_secs_f64()])? > 0))
}

/// The next rows that still hold content, in the order of their ids.
pub fn page_with_content(db: &Db, after: String) -> Result<Vec<Row>, Error> {
    let page = format!(
        "(SELECT * FROM mq_message WHERE message_id > $1 AND content IS NOT NULL
          ORDER BY message_id LIMIT {BATCH_ROWS}) page"
    );
    let sql = format!(
        "SELECT message_id::text, content, to_exchange::text, routing_key::text, class_type::text
         FROM {} ORDER BY batch.message_id",
        one_batch(&page, "octet_length(content)", "message_id")
    );
    db.transaction(move |tx| Ok(tx.query(&sql, &[&after])?.iter().map(row).collect()))
}

pub fn delete(db: &Db, ids: Vec<String>) -> Result<u64, Error> {
    db.transaction(move |tx| tx.execute("DELETE FROM mq_message WHERE message_id = ANY ($1)", &[&ids]))
}

pub struct Summary {
    pub new: i64,
    pub sent: i64,
    pub refused: i64,
    pub oldest_unsent_seconds: Option<i64>,
    pub last_error: Option<String>,
}

/// The rows that have not arrived.
pub fn waiting(db: &Db) -> Result<Summary, Error> {
    db.transaction(|tx| {
        let row = tx.query_one(
            "SELECT count(*), count(*) FILTER (WHERE message_status = 1), count(*) FILTER (WHERE message_status = 2),
                    extract(epoch FROM now() - min(create_time))::bigint, max(last_error)
             FROM mq_message WHERE message_status IS DISTINCT FROM 3",
            &[],
        )?;
        let (all, sent, refused): (i64, i64, i64) = (row.get(0), row.get(1), row.get(2));
        Ok(Summary { new: all - sent - refused, sent, refused, oldest_unsent_seconds: row.get(3), last_error: row.get(4) })
    })
}

pub fn count_arrived(db: &Db) -> Result<i64, Error> {
    db.transaction(|tx| {
        Ok(tx.query_one("SELECT count(*) FROM mq_message WHERE message_status = 3", &[])?.get(0))
    })
}
