//! Indexes that keep `list` fast on large tables. They slow each write a little, so an operator creates them.

use crate::db::columns::{Column, find};
use crate::db::sql::column;
use crate::db::{Db, Error};

/// With fewer rows, a scan takes well under a second on a slow machine.
const MANY_ROWS: u32 = 300_000;

/// SQL that creates each index which is missing, if the application's table is large.
pub fn missing(db: &Db, columns: &[Column]) -> Result<Vec<String>, Error> {
    let names_have_an_index = find(columns, &db.table.names.username).is_some_and(|name| name.leads_an_index);
    db.with_table(move |tx, shape| {
        let table = shape.sql("{table}");
        let is_large = format!("SELECT FROM pg_class WHERE oid = to_regclass($1) AND reltuples >= {MANY_ROWS}");
        if tx.query(&is_large, &[&table])?.is_empty() {
            return Ok(Vec::new());
        }
        let mut indexes = vec![
            ("identity_uploader_list_rows", "{table} ({id}) WHERE {url} IS NULL OR {url} = ''"),
            (
                "identity_uploader_list_entries",
                "identity_uploader_ledger (certify_id) INCLUDE (state, stores, expired, claimed_at) \
                 WHERE state <> 'stored' OR cardinality(stores) = 0",
            ),
            ("identity_uploader_list_entry_names", "identity_uploader_ledger (username)"),
        ];
        let row_names = format!("{{table}} ({})", shape.comparable_name("{username}"));
        if shape.names_ignore_case || !names_have_an_index {
            indexes.push(("identity_uploader_list_row_names", &row_names));
        }
        let valid = "SELECT relname::text FROM pg_index JOIN pg_class ON oid = indexrelid
                     WHERE indisvalid AND indrelid IN (to_regclass($1), to_regclass('identity_uploader_ledger'))";
        let valid: Vec<String> = column(&tx.query(valid, &[&table])?, |row| row.get(0));
        indexes.retain(|(name, _)| !valid.iter().any(|found| found == name));
        Ok(column(&indexes, |(name, what)| shape.sql(&format!("CREATE INDEX CONCURRENTLY {name} ON {what};"))))
    })
}
