//! PostgreSQL's part of `check`: first the causes that have a known fix, and then trials for all others.

use super::report::{Report, Verdict, fail, note, ok};
use crate::config::Config;
use crate::db::Db;
use crate::db::columns::{Column, find};
use crate::db::outbox::table::{NOT_RELAYED, Tables};
use crate::db::table::Table;
use crate::ledger::schema::{self, Inspection};
use crate::ledger::verification::MAX_URL_CHARS;
use crate::ledger::{self, list_indexes, trial};

pub fn check(config: &Config, report: &mut Report) {
    let (db, failures_before) = (ledger::open(config), report.failures());
    let found = match schema::inspect(&db) {
        Ok(found) => found,
        Err(error) => {
            return report
                .add("postgres login", fail(error, "check postgres.url, its sslmode, and tls.ca_file"));
        }
    };
    let login = match found.read_only {
        true => fail("the server is read-only", "point postgres.url at the primary"),
        false => ok("accepted"),
    };
    report.add("postgres login", login);
    let encoding = match &*found.encoding {
        "UTF8" | "SQL_ASCII" => ok(&found.encoding),
        other => note(format!(
            "{other}; a message whose name has a character that this encoding lacks becomes a dead letter"
        )),
    };
    report.add("postgres encoding", encoding);
    report.add("postgres own tables", own_tables(&db, &found));
    report.add("postgres columns", columns(&db.table, &found.columns));
    if !found.columns.is_empty() {
        report.add("postgres rights", rights(&db.table, &found.columns));
        report.add("postgres index", index(&db, &found.columns));
    }
    if report.failures() == failures_before {
        trials(&db, report);
        // The indexes are partly on the ledger, as it is today.
        if matches!(schema::version(&db), Ok(schema::VERSION)) {
            report.add("postgres list", indexes_for_list(&db, &found.columns));
        }
    }
}

fn indexes_for_list(db: &Db, columns: &[Column]) -> Verdict {
    match list_indexes::missing(db, columns) {
        Ok(missing) if missing.is_empty() => ok("it needs no more indexes"),
        Ok(missing) => {
            note(format!("the table is large, and these make `list` faster: {}", missing.join(" ")))
        }
        Err(error) => fail(error, ""),
    }
}

fn own_tables(db: &Db, found: &Inspection) -> Verdict {
    match schema::version(db) {
        _ if !found.forbidden_tables.is_empty() => fail(
            "rights are missing",
            &format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {}", found.forbidden_tables.join(", ")),
        ),
        Ok(schema::VERSION) => ok(format!("version {}", schema::VERSION)),
        Ok(0) if found.may_create_tables => ok("will be created by run"),
        Ok(version) if found.may_create_tables => {
            ok(format!("will be upgraded from version {version} by run"))
        }
        Ok(_) => fail(
            "this role may not create or alter them",
            "have an administrator run the output of `migrate --print`",
        ),
        Err(error) => fail(error, ""),
    }
}

fn columns(table: &Table, columns: &[Column]) -> Verdict {
    let url = &table.names.url;
    match (table.judge(columns), find(columns, url).and_then(|url| url.width)) {
        (Err(fault), _) => fail(fault, ""),
        (Ok(_), Some(width)) if width < MAX_URL_CHARS as i32 => {
            fail(format!("{url} holds {width} characters"), &format!("make it varchar({MAX_URL_CHARS})"))
        }
        _ => ok(table),
    }
}

fn rights(table: &Table, columns: &[Column]) -> Verdict {
    let (names, column) = (&table.names, |name: &String| find(columns, name));
    let may =
        [&names.id, &names.username, &names.url].into_iter().filter_map(column).all(|column| column.readable)
            && [&names.url, &names.updated_at].into_iter().filter_map(column).all(|column| column.writable);
    if may {
        ok("read and update")
    } else {
        fail("rights are missing", &table.sql("GRANT SELECT, UPDATE ON {table}"))
    }
}

fn index(db: &Db, columns: &[Column]) -> Verdict {
    let (scans, id) = ("each message would scan the table", &db.table.names.id);
    let create = db.table.sql("CREATE INDEX CONCURRENTLY ON {table} ({id})");
    match find(columns, id).filter(|id| id.leads_an_index) {
        None => fail(scans, &create),
        // If the query itself fails, the rights or the columns have said why.
        Some(_) if matches!(trial::finds_rows_by_index(db), Ok(false)) => {
            fail(format!("{scans}, since its index does not serve an ordinary comparison"), &create)
        }
        Some(_) => ok(format!("on {id}")),
    }
}

fn trials(db: &Db, report: &mut Report) {
    let message = match trial::start_up(db).and_then(|()| trial::store_for_any_row(db)) {
        Ok(true) => ok("a URL was written, and rolled back"),
        Ok(false) => ok("its statements work; there is no row to try them on"),
        Err(error) => fail(error, ""),
    };
    report.add("postgres message", message);
    let dead_letter = match trial::keep_dead_letter(db) {
        Ok(()) => ok("one was kept, and rolled back"),
        Err(error) => fail(error, ""),
    };
    report.add("postgres dead letter", dead_letter);
    let outbox = match trial::relay(db) {
        Ok(Tables { foreign: Some(_), .. }) => note(NOT_RELAYED),
        Ok(_) => ok("the relay's statements work"),
        Err(error) => fail(error, "the worker's role needs SELECT, UPDATE and DELETE on mq_message"),
    };
    report.add("postgres outbox", outbox);
}
