//! `erase`: mark, wait for uploads that are under way, delete, and forget.

use std::collections::BTreeSet;

use anyhow::bail;
use serde_json::{Value, json};

use super::output::{self, Output};
use super::{Finding, progress};
use crate::config::Config;
use crate::db::verification::{self, Verification};
use crate::db::{Db, erasure, outbox};
use crate::message::body::Fields;
use crate::message::key;
use crate::store::{Class, Stores};
use crate::support::text::storable;
use crate::support::threads;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("whose").required(true))]
pub struct Arguments {
    /// All of this person's verifications
    #[arg(long, value_name = "NAME", group = "whose")]
    username: Option<String>,
    /// One verification
    #[arg(long, value_name = "ID", group = "whose")]
    certify_id: Option<String>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

pub fn run(config: &Config, out: &mut Output, arguments: &Arguments) -> anyhow::Result<Finding> {
    let (db, username) = (&*super::db_to_write(config)?, arguments.username.as_deref());
    let ids_of = |also_named| {
        username.map_or(Ok(Vec::from_iter(arguments.certify_id.clone())), |name| {
            erasure::ids_of(db, name, also_named)
        })
    };
    let known = ids_of(Vec::new())?;
    let (outbox_rows, named_in_outbox) = search_outbox(config, db, username, &known)?;
    let ids = ids_of(named_in_outbox)?;
    let whose = username.or(arguments.certify_id.as_deref()).unwrap_or_default();
    if ids.is_empty() && outbox_rows.is_empty() && erasure::count_held(db, whose)? == 0 {
        bail!("no row and no message names {whose:?}, so nothing was erased");
    }
    output::confirm(
        &format!("Erase the material of {} verifications of {whose:?}, for good?", ids.len()),
        arguments.yes,
    )?;

    let before = verification::find(db, ids.clone())?;
    let busy_for = erasure::mark(db, &before)?;
    // Read after the mark, since a claim may have come just before it.
    let targets = verification::find(db, ids.clone())?;
    let messages =
        erasure::delete_held(db, ids.clone(), arguments.username.clone())? + outbox::delete(db, outbox_rows)?;
    let stores = Stores::new(config);
    let mut remaining = delete_objects(config, &stores, &targets);
    if !busy_for.is_zero() {
        log::info!("waiting for uploads that may be under way seconds={}", busy_for.as_secs() + 1);
        std::thread::sleep(busy_for);
        remaining = delete_objects(config, &stores, &targets);
    }
    erasure::clear_urls(db, ids.clone())?;
    let finished: Vec<_> =
        ids.into_iter().filter(|id| !remaining.iter().any(|object| object["certify_id"] == **id)).collect();
    erasure::finish(db, finished.clone())?;

    remaining.extend(out_of_reach(&stores, &before));
    out.record(&json!({ "erased": finished, "messages_deleted": messages, "remaining": remaining }))?;
    if !remaining.is_empty() {
        log::error!("some copies remain; run this again when their stores are back, or delete them by hand");
    }
    Ok(Finding::when(!remaining.is_empty()))
}

/// The outbox rows that are this person's or these verifications', and the ids that they name.
fn search_outbox(
    config: &Config,
    db: &Db,
    username: Option<&str>,
    ids: &[String],
) -> anyhow::Result<(Vec<String>, Vec<String>)> {
    let (mut after, mut rows, mut named) = (String::new(), Vec::new(), Vec::new());
    let waiting = super::items(|| {
        outbox::page_with_content(db, after.clone()).inspect(|page| {
            after = page.last().map(|last| last.id.clone()).unwrap_or_default();
        })
    });
    for row in waiting {
        let row = row?;
        let fields = Fields::salvage(row.content.as_deref().unwrap_or_default().as_bytes());
        let for_us = row.exchange.is_none_or(|exchange| exchange == config.broker.exchange)
            && row.routing_key.is_none_or(|key| key == config.broker.main.key);
        // The application may send its other messages about this person the same way.
        if !for_us && fields.material_info.is_none() {
            continue;
        }
        let certify_id = fields.certify_id().as_deref().map(storable);
        if (username.is_some() && fields.username().as_deref() == username)
            || certify_id.as_ref().is_some_and(|id| ids.contains(id))
        {
            named.extend(certify_id.filter(|id| id.len() <= key::MAX_BYTES));
            rows.push(row.id);
        }
    }
    Ok((rows, named))
}

/// The copies that the ledger had in stores which are no longer configured.
fn out_of_reach(stores: &Stores, targets: &[Verification]) -> Vec<Value> {
    let copies = targets.iter().flat_map(|target| target.stores.iter().map(move |name| (target, name)));
    copies
        .filter(|(_, name)| !stores.iter().any(|store| store.name() == *name))
        .map(|(target, name)| remainder(target, name, target.key(), "it is no longer configured"))
        .collect()
}

fn remainder(target: &Verification, store: &str, key: Option<String>, error: &str) -> Value {
    json!({ "certify_id": target.certify_id, "store": store, "key": key, "error": error })
}

/// Deletes every key that this worker or an earlier consumer may have used. Returns what remains.
fn delete_objects(config: &Config, stores: &Stores, targets: &[Verification]) -> Vec<Value> {
    let mut deletions = Vec::new();
    for target in targets {
        let usual = target.username.as_ref().map(|username| key::of(username, &target.certify_id));
        let keys: BTreeSet<_> =
            [target.ledger_key.clone(), target.key_behind_url(), usual].into_iter().flatten().collect();
        deletions.extend(keys.iter().flat_map(|key| stores.iter().map(|store| (target, key.clone(), store))));
    }
    let (bar, mut remaining) = (progress::bar(deletions.len() as u64), Vec::new());
    threads::for_each(
        config.threads,
        deletions.into_iter(),
        |(target, key, store)| {
            // A key that the store cannot hold has no object to delete.
            let error = store.delete(&key).err().filter(|error| error.class != Class::Object)?;
            Some(remainder(target, store.name(), Some(key), &error.to_string()))
        },
        |left| {
            bar.inc(1);
            remaining.extend(left);
        },
    );
    remaining
}
