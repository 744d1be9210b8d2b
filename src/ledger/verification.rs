//! The application's rows, each beside what the ledger knows of it. This only reads, and needs no ledger.

use std::time::{Duration, SystemTime};

use postgres::Row;

use super::state::State;
use crate::db::sql::{Tx, column};
use crate::db::table::Shape;
use crate::db::{BATCH_ROWS, Db, Error};
use crate::message::content::Digest;
use crate::message::key::{self, Prefix};
use crate::support::paging;

/// The width of the URL's column.
pub const MAX_URL_CHARS: usize = 500;

#[derive(Clone)]
pub struct Verification {
    /// As the row spells it.
    pub certify_id: String,
    /// How many rows have this id: one as a rule.
    pub rows: u64,
    /// The row's, or else the ledger's.
    pub username: Option<String>,
    /// Rows of several people have this id.
    pub is_shared: bool,
    pub url: Option<String>,
    /// `None` if the ledger has no entry.
    pub state: Option<State>,
    /// Where its object is, or would be, if this worker or an earlier consumer has chosen a key.
    pub key: Option<String>,
    /// That of the bytes under `key`.
    pub digest: Option<Digest>,
    pub stores: Vec<String>,
    pub owed_to: Vec<String>,
    /// More places that may hold its material.
    pub other_places: Vec<String>,
    pub is_uploading: bool,
    /// Its erasure was begun by the retention period.
    pub is_expired: bool,
    pub claimed_at: Option<SystemTime>,
    pub stored_at: Option<SystemTime>,
    /// When the application's row was last changed, if it says so.
    pub updated_at: Option<SystemTime>,
    pub created_at: Option<SystemTime>,
}

impl Verification {
    pub fn row_exists(&self) -> bool {
        self.rows > 0
    }

    /// Whether the application or the ledger has heard of it.
    pub fn is_known(&self) -> bool {
        self.row_exists() || self.state.is_some()
    }

    pub fn is_erased(&self) -> bool {
        self.state.is_some_and(State::is_erased)
    }

    /// Whether every store should have an object under [`Self::key`].
    pub fn expects_object(&self) -> bool {
        match self.state {
            None | Some(State::Claimed) => self.url.is_some(),
            Some(State::Stored) => true,
            Some(State::Replacing | State::Erasing | State::Erased) => false,
        }
    }

    /// The keys that a consumer would choose for it today.
    pub fn usual_keys(&self, prefix: &Prefix) -> Vec<String> {
        let Some(username) = &self.username else { return Vec::new() };
        let springs =
            prefix.folders_of(username).into_iter().skip(1).filter(|_| !self.certify_id.contains('/'));
        let springs = springs.map(|folder| format!("{folder}{}.json", self.certify_id));
        [prefix.key_of(username, &self.certify_id)].into_iter().chain(springs).collect()
    }

    pub fn key_behind_url(&self, prefix: &Prefix) -> Option<String> {
        Some(prefix.key_behind(
            self.url.as_ref()?,
            self.username.as_deref().unwrap_or_default(),
            &self.certify_id,
        ))
    }

    fn from_row(row: &Row, prefix: &Prefix) -> Result<Self, Error> {
        let time = |column| {
            SystemTime::UNIX_EPOCH
                .checked_add(Duration::try_from_secs_f64(row.get::<_, Option<_>>(column)?).ok()?)
        };
        let mut found = Self {
            certify_id: row.get("id"),
            rows: row.get::<_, i64>("rows") as u64,
            username: row.get("username"),
            is_shared: row.get::<_, Option<_>>("is_shared").unwrap_or_default(),
            url: row.get("url"),
            state: row.get::<_, Option<&str>>("state").map(State::parse).transpose()?,
            key: row.get("object_key"),
            digest: None,
            stores: row.get::<_, Option<_>>("stores").unwrap_or_default(),
            owed_to: row.get::<_, Option<_>>("owed_to").unwrap_or_default(),
            other_places: row.get::<_, Option<_>>("other_places").unwrap_or_default(),
            is_uploading: row.get::<_, Option<_>>("is_uploading").unwrap_or_default(),
            is_expired: row.get::<_, Option<_>>("expired").unwrap_or_default(),
            claimed_at: row.get("claimed_at"),
            stored_at: row.get("stored_at"),
            updated_at: time("updated_at"),
            created_at: time("created_at"),
        };
        // If the row has a URL but we never stored anything, another consumer wrote it.
        if found.url.is_some() && matches!(found.state, None | Some(State::Claimed)) {
            found.key = found.key_behind_url(prefix);
        } else if let Some((md5, size)) =
            row.get::<_, Option<&[u8]>>("md5").zip(row.get::<_, Option<i32>>("size"))
        {
            let damaged =
                |_| Error::Unfit(format!("the ledger's digest of {:?} is damaged", found.certify_id));
            found.digest = Some(Digest { md5: md5.try_into().map_err(damaged)?, size: size as usize });
        }
        Ok(found)
    }
}

/// One verification for each id, in their order, even where nothing is known of it.
pub fn find(db: &Db, ids: Vec<String>) -> Result<Vec<Verification>, Error> {
    let prefix = db.key_prefix.clone();
    db.with_table(move |tx, shape| select(tx, shape, &prefix, &ids))
}

pub fn find_one(db: &Db, certify_id: &str) -> Result<Verification, Error> {
    Ok(find(db, vec![certify_id.into()])?.remove(0))
}

/// For each key, the verification that its file is named after, unless it has no such name.
pub fn find_by_keys<'a>(
    db: &Db,
    keys: impl Iterator<Item = &'a str>,
) -> Result<Vec<Option<Verification>>, Error> {
    let (keys, candidates): (Vec<_>, Vec<_>) = keys.map(|key| (key, key::ids_in(key))).unzip();
    let mut found = find(db, candidates.concat())?.into_iter();
    let likeliest = |(key, ids): (&str, &Vec<String>)| {
        found.by_ref().take(ids.len()).max_by_key(|each| {
            (
                each.key.as_deref() == Some(key),
                each.is_known() && !each.is_erased(),
                each.is_known(),
                each.certify_id == ids[0],
            )
        })
    };
    Ok(keys.into_iter().zip(&candidates).map(likeliest).collect())
}

const HAS_ID: &str = "coalesce(v.{id}::text, '') <> ''";
const IS_THEIRS: &str = "($1 IS NULL OR v.{username}::text = $1)";

/// The next rows of the application's table, or of one person, in the order of their ids.
pub fn page(db: &Db, username: Option<String>, after: String) -> Result<Vec<Verification>, Error> {
    let (prefix, after) = (db.key_prefix.clone(), Some(after).filter(|id| !id.is_empty()));
    let sql = format!(
        "SELECT v.{{id}}::text FROM {{table}} v WHERE {HAS_ID} AND {IS_THEIRS} AND ($2 IS NULL OR v.{{id}} > $2::{{id_type}})
         GROUP BY v.{{id}} ORDER BY v.{{id}} LIMIT {BATCH_ROWS}"
    );
    db.with_table(move |tx, shape| {
        if username.is_some() {
            tx.allow_for_a_scan()?;
        }
        let rows = tx.query(&shape.sql(&sql), &[&username, &after])?;
        select(tx, shape, &prefix, &column(&rows, |row| row.get(0)))
    })
}

/// How many rows there are, or one person has, and how many of them have no id.
pub fn count(db: &Db, username: Option<String>) -> Result<(u64, u64), Error> {
    let sql =
        format!("SELECT count(*), count(*) FILTER (WHERE NOT {HAS_ID}) FROM {{table}} v WHERE {IS_THEIRS}");
    db.with_table(move |tx, shape| {
        tx.allow_for_a_scan()?;
        let row = tx.query_one(&shape.sql(&sql), &[&username])?;
        Ok((row.get::<_, i64>(0) as u64, row.get::<_, i64>(1) as u64))
    })
}

/// The next entries that a command began to erase or replace, whether they have a row or not.
pub fn unfinished(db: &Db, after: String) -> Result<Vec<Verification>, Error> {
    entries(db, "state IN ('erasing', 'replacing')", after)
}

/// Every row, and then every entry that has no row and may have material.
pub fn all(db: &Db) -> impl Iterator<Item = Result<Verification, Error>> {
    let id: fn(&Verification) -> &str = |found| &found.certify_id;
    let entries = paging::items_by_id(id, |after| entries(db, "state <> 'erased'", after));
    let without_a_row = entries.filter(|found| !found.as_ref().is_ok_and(Verification::row_exists));
    paging::items_by_id(id, |after| page(db, None, after)).chain(without_a_row)
}

fn entries(db: &Db, condition: &str, after: String) -> Result<Vec<Verification>, Error> {
    let prefix = db.key_prefix.clone();
    let sql = format!(
        "SELECT certify_id FROM identity_uploader_ledger WHERE {condition} AND certify_id > $1 ORDER BY 1 LIMIT {BATCH_ROWS}"
    );
    db.with_table(move |tx, shape| {
        tx.allow_for_a_scan()?;
        let rows = if has_ledger(tx)? { tx.query(&sql, &[&after])? } else { Vec::new() };
        select(tx, shape, &prefix, &column(&rows, |row| row.get(0)))
    })
}

/// What the application's rows, or the ledger, have under these names. Each comes with the index of its name.
pub fn of_people(db: &Db, usernames: &[String]) -> Result<Vec<(usize, Verification)>, Error> {
    let (prefix, usernames) = (db.key_prefix.clone(), usernames.to_vec());
    db.with_table(move |tx, shape| {
        let [stored, asked] = ["v.{username}", "people.name"].map(|name| shape.comparable_name(name));
        let sql = format!(
            "WITH people AS (SELECT identity_uploader_text(name) AS name, place
                             FROM unnest($1) WITH ORDINALITY given (name, place))
             SELECT place, v.{{id}}::text FROM people JOIN {{table}} v ON {stored} = {asked}
             WHERE {HAS_ID}
             UNION SELECT place, certify_id FROM people JOIN identity_uploader_ledger ON username = name ORDER BY 1, 2"
        );
        tx.allow_for_a_scan()?;
        let rows = tx.query(&shape.sql(&sql), &[&column(&usernames, String::as_bytes)])?;
        let found = select(tx, shape, &prefix, &column(&rows, |row| row.get(1)))?;
        Ok(rows.iter().map(|row| row.get::<_, i64>(0) as usize - 1).zip(found).collect())
    })
}

fn has_ledger(tx: &mut Tx) -> Result<bool, Error> {
    Ok(tx.query_one("SELECT to_regclass('identity_uploader_ledger') IS NOT NULL", &[])?.get(0))
}

/// One statement reads both sides, so that they are of the same moment.
fn select(tx: &mut Tx, shape: &Shape, prefix: &Prefix, ids: &[String]) -> Result<Vec<Verification>, Error> {
    let entry = match has_ledger(tx)? {
        true => {
            "SELECT username, state, object_key, md5, size, stores, other_places, claimed_at, stored_at, expired,
                    leases <> '{}' AND busy_until > now(),
                    ARRAY(SELECT store FROM identity_uploader_owed WHERE certify_id = found.id)
             FROM identity_uploader_ledger WHERE certify_id = found.id LIMIT 1"
        }
        false => {
            "SELECT NULL::text, NULL::text, NULL::text, NULL::bytea, NULL::integer, NULL::text[], NULL::text[],
                    NULL::timestamptz, NULL::timestamptz, NULL::boolean, NULL::boolean, NULL::text[]"
        }
    };
    let seconds = |column, is_a_time| match is_a_time {
        true => format!("extract(epoch FROM max(v.{column})::timestamptz)"),
        false => "NULL".into(),
    };
    let (updated_at, created_at) =
        (seconds("{updated_at}", shape.has_times), seconds("{created_at}", shape.has_ages));
    // With a collation that the application's column may have, the id could not use the ledger's index.
    let sql = format!(
        "SELECT found.id, rows, coalesce(found.username, entry.owner) AS username, is_shared, url, updated_at, created_at, entry.*
         FROM unnest($1, $2::{{id_type}}[]) WITH ORDINALITY AS asked (id, row_id, place)
         CROSS JOIN LATERAL (
             SELECT coalesce(min(v.{{id}}::text), asked.row_id::text, asked.id) COLLATE \"default\",
                    count(*), max(v.{{username}}::text),
                    min(v.{{username}}::text) <> max(v.{{username}}::text),
                    max(nullif(v.{{url}}::text, '')), {updated_at}::float8, {created_at}::float8
             FROM {{table}} v WHERE v.{{id}} = asked.row_id) found (id, rows, username, is_shared, url, updated_at, created_at)
         LEFT JOIN LATERAL ({entry}) entry (
             owner, state, object_key, md5, size, stores, other_places, claimed_at, stored_at, expired, is_uploading, owed_to
         ) ON true
         ORDER BY place"
    );
    let rows =
        tx.query(&shape.sql(&sql), &[&column(ids, String::as_str), &column(ids, |id| shape.row_id(id))])?;
    rows.iter().map(|row| Verification::from_row(row, prefix)).collect()
}
