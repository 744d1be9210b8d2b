//! Publishes the outbox's rows.

use super::job::{Job, Progress};
use crate::broker;
use crate::broker::publisher::{Outgoing, Publisher, Unsent};
use crate::config::Config;
use crate::db;
use crate::db::BATCH_ROWS;
use crate::db::Db;
use crate::db::outbox::table::{NOT_RELAYED, Table, Tables};
use crate::db::outbox::{self, Row, Setback};
use crate::message::{Envelope, Header, Message};
use crate::support::redact;

#[derive(Default)]
pub struct Relay {
    /// Whether the log has said that the application's table is not relayed.
    warned: bool,
}

impl Relay {
    pub fn step(&mut self, job: &Job, publisher: &mut Publisher) -> anyhow::Result<Progress> {
        let (db, config) = (&job.pipeline.db, &job.config);
        let Tables { relayed, foreign } = outbox::with_due_rows(db)?;
        if foreign.is_some() && !self.warned {
            log::warn!("{NOT_RELAYED}");
        }
        self.warned = foreign.is_some();
        let mut progress = if relayed.is_empty() { Progress::Idle } else { Progress::Done };
        for table in &relayed {
            let limit = room(config, publisher)?.min(BATCH_ROWS);
            let rows = outbox::take_due(db, table, limit, publisher.batch_bytes(), config.max_message_bytes)?;
            if !rows.is_empty() {
                send(db, config, publisher, table, rows)?;
                progress = Progress::More;
            }
        }
        Ok(progress)
    }
}

/// How many more messages the main queue may be given.
pub fn room(config: &Config, publisher: &mut Publisher) -> Result<usize, broker::Error> {
    Ok(config.outbox.max_queue_depth.saturating_sub(publisher.backlog()?) as usize)
}

/// Publishes rows that are marked as sent, writes down how each fared, and says how many arrived.
pub fn send(
    db: &Db,
    config: &Config,
    publisher: &mut Publisher,
    table: &Table,
    rows: Vec<Row>,
) -> Result<usize, db::Error> {
    let (mut sendable, mut arrived, mut setbacks) = (Vec::new(), Vec::new(), Vec::new());
    for mut row in rows {
        match message(&mut row, config) {
            Ok(message) => sendable.push((row, message)),
            Err(error) => setbacks.push(Setback { id: row.id, refused: true, error: error.into() }),
        }
    }
    let outgoing = sendable.iter().map(|(row, message)| Outgoing {
        exchange: row.exchange.as_deref().unwrap_or(&config.broker.exchange),
        routing_key: row.routing_key.as_deref().unwrap_or(&config.broker.main.key),
        message,
    });
    let results = std::thread::scope(|scope| {
        let (_sending, sent) = crossbeam_channel::bounded::<()>(0);
        let ids = || sendable.iter().map(|(row, _)| row.id.clone()).collect();
        scope.spawn(move || {
            while sent.recv_timeout(outbox::RENEW_AFTER).is_err_and(|error| error.is_timeout()) {
                // If this fails, another relay may send the rows too, which is harmless.
                let _ = outbox::renew(db, table, ids());
            }
        });
        publisher.publish(&outgoing.collect::<Vec<_>>())
    });
    for ((Row { id, .. }, _), result) in sendable.into_iter().zip(results) {
        match result {
            Ok(()) => arrived.push(id),
            Err(unsent) => {
                setbacks.push(Setback {
                    id,
                    refused: !matches!(unsent, Unsent::Unconfirmed(_)),
                    error: unsent.to_string(),
                });
            }
        }
    }
    if let Some(Setback { id, error, .. }) = setbacks.first() {
        log::warn!(
            rows = setbacks.len(), message_id:% = redact::name(id), cause:% = redact::excerpt(error);
            "outbox rows will be sent again"
        );
    }
    let count = arrived.len();
    outbox::record_results(db, table, arrived, setbacks).map(|()| count)
}

/// The message as Spring's JSON converter would have sent it.
fn message(row: &mut Row, config: &Config) -> Result<Message, &'static str> {
    let why_not = if row.unreadable.is_some() {
        "the content cannot be decrypted"
    } else {
        "the content is over worker.max_message_bytes"
    };
    let body = row.content.take().ok_or(why_not)?;
    let class_type = row.class_type.take().or_else(|| config.outbox.class_type.clone());
    if row.id.len() > 255 || class_type.as_ref().is_some_and(|name| name.len() > 1024) {
        return Err("message_id is over 255 bytes, or class_type over 1,024");
    }
    let envelope = Envelope {
        content_type: Some("application/json".into()),
        content_encoding: Some("UTF-8".into()),
        message_id: Some(row.id.clone()),
        headers: class_type.map(|name| ("__TypeId__".into(), Header::Text(name))).into_iter().collect(),
        ..Envelope::default()
    };
    Ok(Message { body, envelope })
}
