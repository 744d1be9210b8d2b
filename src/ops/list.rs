//! One line for each verification, from PostgreSQL alone.

use std::collections::HashMap;
use std::time::SystemTime;

use serde::Serialize;

use super::{setup, shown_url};
use crate::config::Config;
use crate::db::{self, BATCH_ROWS, Db};
use crate::ledger::held::Held;
use crate::ledger::listing::{self, Filter, PAGE_IDS, Standing};
use crate::ledger::state::State;
use crate::ledger::verification::{self, Verification};
use crate::support::redact;

#[derive(Serialize)]
pub struct Line {
    certify_id: String,
    username: Option<String>,
    state: &'static str,
    at: Option<String>,
    stores: Vec<String>,
    /// Why its latest held message failed.
    reason: Option<String>,
    url: Option<String>,
}

/// Each page goes to `report`, until that returns false.
pub fn run(
    config: &Config,
    filter: &Filter,
    mut report: impl FnMut(Vec<Line>) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let (db, mut after) = (setup::existing_db(config)?, String::new());
    loop {
        let mut ids = listing::candidates(&db, filter.clone(), after)?;
        let last_of_full_page = ids.get(PAGE_IDS - 1).cloned();
        ids.dedup();
        for page in ids.chunks(BATCH_ROWS) {
            if !report(lines(&db, filter, page)?)? {
                return Ok(());
            }
        }
        let Some(last) = last_of_full_page else { return Ok(()) };
        after = last;
    }
}

fn lines(db: &Db, filter: &Filter, ids: &[String]) -> Result<Vec<Line>, db::Error> {
    let messages = listing::latest_messages(db, ids.to_vec())?.into_iter();
    let mut messages: HashMap<_, _> =
        messages.map(|message| (message.1.label.certify_id.clone(), message)).collect();
    // A message can spell an id in another way than its row, which has a line of its own.
    let all = verification::find(db, ids.to_vec())?.into_iter().zip(ids);
    let all = all.filter(|(found, id)| found.certify_id == **id || !found.is_known());
    let line = |(found, id): (Verification, &String)| {
        let (held_as, held) = messages.remove(&Some(id.clone())).unzip();
        let (state, at) = (standing(&found, held_as), time(&found, held.as_ref()));
        let is_in_time = at.map_or(!filter.has_times(), |at| {
            Some(at) >= filter.since && filter.until.is_none_or(|until| at < until)
        });
        let (sender, reason) = held.map_or_default(|held| (held.label.username, held.label.reason));
        (is_in_time && filter.wants(state)).then(|| Line {
            certify_id: redact::name(id).into(),
            username: found.username.or(sender).map(|name| redact::name(&name).into()),
            state: state.into(),
            at: at.map(super::time),
            stores: found.stores,
            reason,
            url: found.url.as_deref().map(shown_url),
        })
    };
    Ok(all.filter_map(line).collect())
}

fn standing(found: &Verification, held_as: Option<Standing>) -> Standing {
    match (found.is_erased(), found.expects_object()) {
        (true, _) if found.is_expired => Standing::Expired,
        (true, _) => Standing::Erased,
        // Its only store was retired.
        (_, true) if found.state == Some(State::Stored) && found.stores.is_empty() => Standing::Missing,
        (_, true) if found.owed_to.is_empty() => Standing::Stored,
        (_, true) => Standing::Owed,
        _ => held_as.unwrap_or(Standing::Missing),
    }
}

fn time(found: &Verification, held: Option<&Held>) -> Option<SystemTime> {
    let waiting_since =
        held.filter(|_| !found.expects_object() && !found.is_erased()).map(|held| held.held_at);
    waiting_since.or(found.claimed_at).or(found.created_at).or(found.updated_at)
}
