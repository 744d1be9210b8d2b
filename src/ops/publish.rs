//! Publishing: each message is committed to the outbox first, and then sent.

use std::io::{self, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use serde::Serialize;

use super::input::{Entries, Entry};
use super::pace::Pace;
use super::{Partial, setup};
use crate::broker::Broker;
use crate::broker::publisher::Publisher;
use crate::config::Config;
use crate::db::outbox::table::Table;
use crate::db::outbox::{self, Row};
use crate::flow::batch;
use crate::jobs::relay;
use crate::message::material::{Material, Rules};
use crate::support::text::random_id;
use crate::support::threads;

#[derive(Serialize)]
pub struct Published {
    arrived: usize,
    waiting_in_outbox: usize,
    pub bad_lines: u64,
}

/// A valid message, or `None` for a bad line that has been reported.
type Line = io::Result<Option<Bytes>>;

pub fn run(
    config: &Config,
    input: impl Read + Send + 'static,
    mut pace: Pace,
) -> anyhow::Result<Partial<Published>> {
    let (db, rules) = (setup::db_for_messages(config)?, config.rules());
    let entries = Entries::new(BufReader::with_capacity(64 * 1024, input), rules.max_bytes);
    // A thread reads ahead, so that a slow pipe does not keep earlier messages waiting.
    let (sender, lines) = crossbeam_channel::bounded(0);
    threads::spawn("input", move || read(entries, &rules, &sender));

    let broker = Broker::new(config);
    let mut publisher = Some(Publisher::new(&broker));
    let max_bytes = || db.batch_bytes().min(broker.batch_bytes());
    let (mut accepted, mut arrived, mut bad) = (0, 0, 0);
    let mut read_error = None;
    while let Some(rows) = gather(&lines, pace.batch_size(), max_bytes(), &mut bad, &mut read_error) {
        pace.wait_for(rows.len());
        accepted += rows.len();
        let room = publisher
            .as_mut()
            .map_or(Ok(0), |publisher| relay::room(config, publisher))
            .unwrap_or_else(|error| {
                log::warn!(cause:% = error; "messages will wait in the outbox for a worker");
                publisher = None;
                0
            });
        let (mut now, before) = (rows, accepted);
        let later = now.split_off(room.min(now.len()));
        let failed = || {
            format!(
                "stopped, with fewer than {before} messages in the outbox; sending them again is harmless"
            )
        };
        if !later.is_empty() {
            outbox::insert(&db, later, false).with_context(failed)?;
        }
        if let Some(publisher) = publisher.as_mut().filter(|_| !now.is_empty()) {
            arrived += outbox::insert(&db, now.clone(), true)
                .and_then(|()| relay::send(&db, config, publisher, &Table::own(), now))
                .with_context(failed)?;
        }
    }
    if accepted == 0 && bad == 0 {
        log::warn!("the input holds no message");
    }
    let tally = Published { arrived, waiting_in_outbox: accepted - arrived, bad_lines: bad };
    Ok(Partial {
        tally,
        stopped_by: read_error.map(|error| anyhow!(error).context("cannot read the rest of the input")),
    })
}

fn read(entries: Entries, rules: &Rules, lines: &Sender<Line>) {
    for entry in entries {
        let line = entry.map(|Entry { line, item, bytes }| {
            validate(bytes, rules).inspect_err(|cause| log::error!(line, item, cause:%; "not sent")).ok()
        });
        let failed = line.is_err();
        if lines.send(line).is_err() || failed {
            return;
        }
    }
}

fn validate(bytes: Bytes, rules: &Rules) -> Result<Bytes, String> {
    if bytes.len() > rules.max_bytes {
        return Err(format!("it is over worker.max_message_bytes, {}", rules.max_bytes));
    }
    let text = str::from_utf8(&bytes).map_err(|_| "it is not UTF-8; save the file as UTF-8")?;
    if text.starts_with('[') {
        return Err("it is a JSON array, and only the start of the input may be one".into());
    }
    Material::parse(&bytes, rules).map_err(|failure| {
        match text.contains("}\n{") || text.contains("}\r\n{") {
            true => "it is several messages over many lines; put each on one line, as `jq -c .` does".into(),
            false => failure.detail,
        }
    })?;
    Ok(bytes)
}

/// The next batch, or `None` at the end of the input.
fn gather(
    lines: &Receiver<Line>,
    size: usize,
    max_bytes: usize,
    bad: &mut u64,
    read_error: &mut Option<io::Error>,
) -> Option<Vec<Row>> {
    let first = lines.recv().ok()?;
    let deadline = Instant::now() + Duration::from_millis(100);
    let arrived = std::iter::once(first).chain(std::iter::from_fn(|| lines.recv_deadline(deadline).ok()));
    let valid = arrived.filter_map(|line| {
        let line = line.map_err(|error| *read_error = Some(error)).ok()?;
        *bad += u64::from(line.is_none());
        line
    });
    let row = |content| Row { id: random_id(), content: Some(content), ..Row::default() };
    Some(batch::fill(valid, size, max_bytes, Bytes::len).into_iter().map(row).collect())
}
