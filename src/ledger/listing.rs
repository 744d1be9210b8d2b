//! Narrowing a million verifications down to the few that `list` has to look at.

use std::time::SystemTime;

use super::held::{COLUMNS, Held};
use crate::db::sql::column;
use crate::db::table::Shape;
use crate::db::{Db, Error};

/// Each page can cost a scan of the tables, so pages are long.
pub const PAGE_IDS: usize = 20_000;

/// The application's column can have an order of its own. Pages and the ledger's index need the default one.
const ROW_ID: &str = r#"v.{id}::text COLLATE "default""#;

/// What has become of a verification. It has the first of these that fits.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Standing {
    Expired,
    Erased,
    /// A store has it, and another still lacks it.
    Owed,
    Stored,
    Retrying,
    Parked,
    Dead,
    Missing,
}

/// An empty field matches all.
#[derive(Clone)]
pub struct Filter {
    pub username: Option<String>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub states: Vec<Standing>,
}

impl Filter {
    pub fn has_times(&self) -> bool {
        self.since.or(self.until).is_some()
    }

    pub fn wants(&self, state: Standing) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }
}

/// The next ids that may match, in order. Those that do are all among them. An id can come several times.
pub fn candidates(db: &Db, filter: Filter, after: String) -> Result<Vec<String>, Error> {
    db.with_table(move |tx, shape| {
        // A planner that sees the limit walks the ids in order, and is very slow if few match. This hides it.
        let fence = if filter.has_times() || !filter.wants(Standing::Stored) { "OFFSET 0" } else { "" };
        let parts = sources(&filter, shape).into_iter().map(|(id, source)| {
            let matches = format!("SELECT {id} FROM {source} AND {id} > $1 {fence}");
            format!("(SELECT * FROM ({matches}) matches ORDER BY 1 LIMIT {PAGE_IDS})")
        });
        // Repeats stay in. Otherwise a page could look like the last, or reach past the point where a part was cut.
        let sql = format!("{} ORDER BY 1 LIMIT {PAGE_IDS}", Vec::from_iter(parts).join(" UNION ALL "));
        let username = tx.as_stored(filter.username.as_deref())?;
        tx.allow_for_a_scan()?;
        tx.script("SET LOCAL work_mem = '32MB'")?;
        let rows = tx.query(&shape.sql(&sql), &[&after, &username, &filter.since, &filter.until])?;
        Ok(column(&rows, |row| row.get(0)))
    })
}

/// SQL for an id, and for a table with its condition. None joins two large tables unless it must.
fn sources(filter: &Filter, shape: &Shape) -> Vec<(&'static str, String)> {
    let rows = |condition: &str| (ROW_ID, format!("{{table}} v WHERE {condition}"));
    let ledger = |condition: &str| ("certify_id", format!("identity_uploader_ledger WHERE {condition}"));
    let held = |condition: &str| ("certify_id", format!("identity_uploader_held WHERE {condition}"));
    if filter.username.is_some() {
        let [stored, asked] = ["v.{username}", "$2"].map(|name| shape.comparable_name(name));
        return vec![rows(&format!("{stored} = {asked}")), ledger("username = $2"), held("username = $2")];
    }

    let in_time = |time: &str| format!("($3 IS NULL OR {time} >= $3) AND ($4 IS NULL OR {time} < $4)");
    let (created, updated) = (in_time("v.{created_at}"), in_time("v.{updated_at}"));
    let has_no_age = "(v.{created_at} IS NULL OR v.{created_at} < 'epoch'::timestamptz)";
    let row_in_time = match (shape.has_ages, shape.has_times) {
        (true, true) => format!("({created} OR ({has_no_age} AND {updated}))"),
        (true, false) => created,
        (false, true) => updated,
        (false, false) => in_time("NULL::timestamptz"),
    };
    use Standing::*;
    let [expired, erased, owed, stored, retrying, parked, dead, missing] =
        [Expired, Erased, Owed, Stored, Retrying, Parked, Dead, Missing].map(|state| filter.wants(state));
    // The planner drops each part that is false, and with it whole scans.
    let entry_is_wanted = format!(
        "((state IN ('erasing', 'erased') AND (({expired} AND expired) OR ({erased} AND NOT expired)))
          OR (state = 'stored' AND ({stored} OR ({missing} AND cardinality(stores) = 0))) OR (({stored} OR {missing}) AND state IN ('claimed', 'replacing'))
          OR ({owed} AND certify_id IN (SELECT certify_id FROM identity_uploader_owed)))"
    );
    let message_is_wanted = format!(
        "(({retrying} AND state = 'retrying') OR ({parked} AND state = 'parked') OR ({dead} AND state = 'dead'))"
    );
    let is_not_erased = format!(
        "NOT EXISTS (SELECT FROM identity_uploader_ledger WHERE certify_id = {ROW_ID} AND state IN ('erasing', 'erased'))"
    );
    let mut sources = vec![
        held(&format!("{} AND {message_is_wanted}", in_time("held_at"))),
        ledger(&format!("{} AND {entry_is_wanted}", in_time("claimed_at"))),
    ];
    if filter.states.is_empty() {
        return [sources, vec![rows(&row_in_time)]].concat();
    }
    sources.push(rows(&format!("{stored} AND {row_in_time} AND v.{{url}} <> ''")));
    // The planner can estimate this form and not `coalesce`, so it hashes when many rows are erased.
    sources.push(rows(&format!(
        "{missing} AND {row_in_time} AND (v.{{url}} IS NULL OR v.{{url}} = '') AND {is_not_erased}"
    )));
    if filter.has_times() {
        // An entry with no time of its own goes by that of its row.
        let (_, timeless) = ledger(&format!("claimed_at IS NULL AND {entry_is_wanted}"));
        sources.push(rows(&format!("{row_in_time} AND {ROW_ID} IN (SELECT certify_id FROM {timeless})")));
    }
    sources
}

/// The latest held message of each of these that has one, with its state.
pub fn latest_messages(db: &Db, ids: Vec<String>) -> Result<Vec<(Standing, Held)>, Error> {
    let sql = format!(
        "SELECT DISTINCT ON (certify_id) {COLUMNS}, state FROM identity_uploader_held WHERE certify_id = ANY ($1)
         ORDER BY certify_id, held_at DESC"
    );
    db.transaction(move |tx| {
        let state =
            |row: &postgres::Row| row.get::<_, &str>("state").parse().expect("the table checks its states");
        tx.query(&sql, &[&ids])?.iter().map(|row| Ok((state(row), Held::from_row(row)?))).collect()
    })
}
