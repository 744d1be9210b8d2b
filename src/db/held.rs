//! Whole messages in PostgreSQL: copies of retries, dead letters and the parked backlog.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use postgres::Row;

use super::sql::{Tx, column, one_batch};
use super::{BATCH_ROWS, Db, Error};
use crate::message::label::Label;
use crate::message::outcome::{Failure, Reason};
use crate::message::{Message, body};
use crate::support::text::storable;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Retrying,
    Dead,
    Parked,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Retrying => "retrying",
            Self::Dead => "dead",
            Self::Parked => "parked",
        }
    }
}

pub struct Held {
    pub id: i64,
    pub label: Label,
    pub held_at: SystemTime,
    pub size: i32,
    /// Its body is empty unless bodies were asked for.
    pub message: Message,
}

/// What [`Held::from_row`] reads, but for the body that must follow.
pub(super) const COLUMNS: &str =
    "id, certify_id, username, reason, last_error, retry_count, held_at, octet_length(body), envelope";

impl Held {
    pub(super) fn from_row(row: &Row) -> Result<Self, Error> {
        let id = row.get(0);
        let damaged = |_| Error::Refused(format!("held message {id} has a damaged envelope"));
        Ok(Self {
            id,
            label: Label {
                certify_id: row.get(1),
                username: row.get(2),
                reason: row.get(3),
                last_error: row.get(4),
                retry_count: row.get(5),
            },
            held_at: row.get(6),
            size: row.get(7),
            message: Message {
                envelope: serde_json::from_str(row.get(8)).map_err(damaged)?,
                body: row.get::<_, Vec<u8>>(9).into(),
            },
        })
    }
}

/// Keeps messages whole, but none of an erased verification. Equal messages share one row.
pub fn keep(db: &Db, state: State, messages: Vec<Message>) -> Result<(), Error> {
    db.transaction(move |tx| insert(tx, state, &messages))
}

pub(super) fn insert(tx: &mut Tx, state: State, messages: &[Message]) -> Result<(), Error> {
    let mut seen = HashSet::new();
    let rows: Vec<_> = messages
        .iter()
        .map(|message| (body::fingerprint(&message.body), Label::of(message), message))
        .filter(|(fingerprint, ..)| seen.insert(fingerprint.clone()))
        .collect();
    let fingerprints = column(&rows, |(fingerprint, ..)| &fingerprint[..]);
    super::erasure::hold_off(tx)?;
    if state != State::Retrying {
        tx.execute(FORGET_RETRIES, &[&fingerprints])?;
    }
    // A message that returns gets a new id, so whoever sent it off cannot delete it by the old one.
    tx.execute(
        "INSERT INTO identity_uploader_held
             (state, fingerprint, certify_id, username, reason, last_error, retry_count, envelope, body)
         SELECT $1, m.* FROM ROWS FROM (unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7),
                                        unnest($8), unnest($9)) AS m (fingerprint, certify_id)
         WHERE (SELECT erased FROM identity_uploader_ledger WHERE certify_id = m.certify_id) IS NOT TRUE
         ON CONFLICT (fingerprint, state) DO UPDATE
         SET (id, held_at, reason, last_error, retry_count, envelope, body) = (excluded.id, now(),
             excluded.reason, excluded.last_error, excluded.retry_count, excluded.envelope, excluded.body)",
        &[
            &state.name(),
            &fingerprints,
            &column(&rows, |(_, label, _)| label.certify_id.as_deref()),
            &column(&rows, |(_, label, _)| label.username.as_deref()),
            &column(&rows, |(_, label, _)| label.reason.as_deref().or((state == State::Dead).then(|| Reason::Unknown.code()))),
            &column(&rows, |(_, label, _)| label.last_error.as_deref()),
            &column(&rows, |(_, label, _)| label.retry_count),
            &column(&rows, |(.., message)| serde_json::json!(message.envelope).to_string()),
            &column(&rows, |(.., message)| &message.body[..]),
        ],
    )
    .map(drop)
}

const FORGET_RETRIES: &str =
    "DELETE FROM identity_uploader_held WHERE state = 'retrying' AND fingerprint = ANY ($1)";

/// Deletes the retry copy of a message that has ended.
pub fn forget_retry(db: &Db, message: &Message) -> Result<(), Error> {
    let fingerprint = body::fingerprint(&message.body);
    db.transaction(move |tx| tx.execute(FORGET_RETRIES, &[&vec![&fingerprint[..]]]).map(drop))
}

const OVERDUE: &str =
    "identity_uploader_held WHERE state = 'retrying' AND held_at < now() - $1 * interval '1 s'";

pub fn any_overdue(db: &Db, age: Duration) -> Result<bool, Error> {
    db.transaction(move |tx| {
        Ok(!tx.query(&format!("SELECT FROM {OVERDUE} LIMIT 1"), &[&age.as_secs_f64()])?.is_empty())
    })
}

/// Takes retry copies older than `age`, and restarts their clocks so that no one else does.
pub fn take_overdue(db: &Db, age: Duration) -> Result<Vec<Held>, Error> {
    let overdue = one_batch("overdue", "size", "id");
    let sql = format!(
        "WITH overdue AS (
             SELECT id, octet_length(body) AS size FROM {OVERDUE}
             ORDER BY id LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED)
         UPDATE identity_uploader_held SET held_at = now()
         WHERE state = 'retrying' AND id = ANY (ARRAY(SELECT id FROM {overdue}))
         RETURNING {COLUMNS}, body"
    );
    db.transaction(move |tx| tx.query(&sql, &[&age.as_secs_f64()])?.iter().map(Held::from_row).collect())
}

pub fn delete(db: &Db, state: State, ids: Vec<i64>) -> Result<u64, Error> {
    db.transaction(move |tx| tx.execute(DELETE, &[&state.name(), &ids]))
}

const DELETE: &str = "DELETE FROM identity_uploader_held WHERE state = $1 AND id = ANY ($2)";

/// Notes why a parked message failed. One that can never succeed becomes a dead letter.
pub fn fail_parked(db: &Db, id: i64, failure: Failure) -> Result<(), Error> {
    db.transaction(move |tx| {
        let rows = tx.query(
            &format!(
                "UPDATE identity_uploader_held SET reason = $2, last_error = $3
                 WHERE state = 'parked' AND id = $1 RETURNING {COLUMNS}, CASE WHEN $4 THEN body ELSE '' END"
            ),
            &[&id, &failure.reason.code(), &storable(&failure.detail), &failure.reason.is_permanent()],
        )?;
        if let Some(row) = rows.first().filter(|_| failure.reason.is_permanent()) {
            let mut message = Held::from_row(row)?.message;
            failure.mark(&mut message, 0);
            insert(tx, State::Dead, &[message])?;
            tx.execute(DELETE, &[&State::Parked.name(), &vec![id]])?;
        }
        Ok(())
    })
}

/// How many messages are in a state, by reason, the commonest first.
pub fn count_by_reason(db: &Db, state: State) -> Result<Vec<(Option<String>, i64)>, Error> {
    let sql = "SELECT reason, count(*) FROM identity_uploader_held WHERE state = $1 GROUP BY 1 ORDER BY 2 DESC LIMIT 100";
    db.transaction(move |tx| {
        Ok(tx.query(sql, &[&state.name()])?.iter().map(|row| (row.get(0), row.get(1))).collect())
    })
}

pub fn count(db: &Db, state: State) -> Result<i64, Error> {
    let sql = "SELECT count(*) FROM identity_uploader_held WHERE state = $1";
    db.transaction(move |tx| Ok(tx.query_one(sql, &[&state.name()])?.get(0)))
}
