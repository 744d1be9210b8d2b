//! Moves dead letters from their queue into PostgreSQL, where they wait for a person.

use std::time::Duration;

use super::{Duty, Progress};
use crate::broker::Broker;
use crate::db::held::{self, State};
use crate::db::{self, BATCH_BYTES, Db};
use crate::message::Message;
use crate::message::label::Label;

const PREFETCH: u16 = 16;

pub fn step(duty: &Duty, broker: &Broker) -> anyhow::Result<Progress> {
    let db = &duty.pipeline.db;
    broker.subscribe(&broker.config.dead.queue, PREFETCH, |subscription| {
        duty.outage.end();
        while !duty.stop.requested() && db.is_ready() {
            let (tags, messages) =
                subscription.next_batch(PREFETCH.into(), BATCH_BYTES, Duration::from_millis(250))?;
            if !tags.is_empty() {
                keep(db, messages)?;
                subscription.ack(&tags)?;
            }
        }
        Ok(Progress::Done)
    })
}

/// Keeps dead letters whole, and logs one line for each.
pub fn keep(db: &Db, messages: Vec<Message>) -> Result<(), db::Error> {
    let labels: Vec<_> = messages.iter().map(Label::of).collect();
    held::keep(db, State::Dead, messages)?;
    for label in labels {
        log::error!("dead letter username={:?} {label}", label.username.as_deref().unwrap_or_default());
    }
    Ok(())
}
