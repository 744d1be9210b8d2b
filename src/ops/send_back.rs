//! Returning held messages to the main queue, for `dlq replay` and `backlog release`.

use serde::Serialize;

use super::pace::Pace;
use super::{Partial, Progress};
use crate::broker::Broker;
use crate::broker::publisher::{Publisher, Unsent};
use crate::config::Config;
use crate::db::Db;
use crate::ledger::held::{self, State};
use crate::ledger::selection::Selection;
use crate::message::History;

#[derive(Default, Serialize)]
pub struct Sent {
    pub sent: usize,
    pub refused: usize,
}

/// Deletes each message only once the broker has confirmed it, so being killed loses nothing.
pub(super) fn run(
    config: &Config,
    db: &Db,
    mut selection: Selection,
    mut pace: Pace,
    progress: &dyn Progress,
) -> anyhow::Result<Partial<Sent>> {
    let (mut publisher, mut tally) = (Publisher::new(&Broker::new(config)), Sent::default());
    progress.set_total(selection.count);
    let mut outage = None;
    while outage.is_none() {
        let mut batch = selection.next_messages(db, pace.batch_size(), publisher.batch_bytes())?;
        if batch.is_empty() {
            break;
        }
        if selection.state == State::Dead {
            batch.iter_mut().for_each(|held| held.message.envelope.history = History::default());
        }
        pace.wait_for(batch.len());
        let results = publisher.publish_to_queue(
            &config.broker.main.queue,
            &Vec::from_iter(batch.iter().map(|held| &held.message)),
        );
        let mut confirmed = Vec::new();
        for (held, result) in batch.iter().zip(results) {
            match result {
                Ok(()) => confirmed.push(held.id),
                Err(Unsent::Unconfirmed(error)) => outage = Some(error),
                Err(refusal) => {
                    tally.refused += 1;
                    log::error!(id = held.id, cause:% = refusal; "not sent, and still kept");
                }
            }
        }
        tally.sent += confirmed.len();
        held::delete(db, selection.state, confirmed)?;
        progress.advance(batch.len() as u64);
    }
    Ok(Partial { tally, stopped_by: outage.map(Into::into) })
}
