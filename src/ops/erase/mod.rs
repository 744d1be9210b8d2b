//! Planning an erasure: what a name, an id or a list comes to.

mod deletion;
pub mod receipt;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::bail;

use self::receipt::Preview;
use super::remaining::Remaining;
use super::search::subjects::Subjects;
use super::search::{self, Traces};
use super::setup;
use crate::config::Config;
use crate::db::Db;
use crate::store::Stores;

/// Whose material is to go.
pub enum Subject {
    Person(String),
    Verification(String),
    /// Each is a username or an id.
    List(Vec<String>),
}

pub struct Erasure<'a> {
    config: &'a Config,
    db: Arc<Db>,
    stores: Arc<Stores>,
    subjects: Subjects,
    traces: Traces,
}

impl<'a> Erasure<'a> {
    /// Changes no data. Fails if it finds nothing, since a mistyped name must not pass for an erasure.
    pub fn plan(config: &'a Config, subject: Subject, has_consent: bool) -> anyhow::Result<Self> {
        let (db, stores) = (setup::db_for_a_plan(config, has_consent)?, Arc::new(Stores::new(config)));
        let (what, subjects) = match subject {
            Subject::Person(name) => {
                (format!("{name:?}"), Subjects { usernames: vec![name], ..Subjects::default() })
            }
            Subject::Verification(id) => {
                (format!("{id:?}"), Subjects { ids: vec![id], ..Subjects::default() })
            }
            Subject::List(lines) => {
                let mut subjects = Subjects::of_lines(&db, lines)?;
                // An id can also be the name of someone who has only messages or objects.
                let as_names = Subjects { usernames: subjects.known_ids(), ..Subjects::default() };
                if !as_names.usernames.is_empty() {
                    let names = search::find(config, &db, &stores, &as_names)?.matched;
                    subjects.ambiguous.extend(subjects.ids.extract_if(.., |id| names.contains(id)));
                }
                ("any of these".into(), subjects)
            }
        };
        let erasure = Self::of(config, db, stores, subjects)?;
        if erasure.traces.matched.is_empty() && erasure.subjects.ambiguous.is_empty() {
            let gaps = erasure
                .traces
                .not_searched
                .iter()
                .take(3)
                .map(|gap| format!("; {}: {}", gap.store, gap.error));
            bail!("no row, message or object names {what}, so nothing was erased{}", String::from_iter(gaps));
        }
        Ok(erasure)
    }

    pub(super) fn of(
        config: &'a Config,
        db: Arc<Db>,
        stores: Arc<Stores>,
        subjects: Subjects,
    ) -> anyhow::Result<Self> {
        let mut traces = search::find(config, &db, &stores, &subjects)?;
        let why = "this line is ambiguous; erase it with --username or --certify-id";
        traces
            .beyond_reach
            .extend(subjects.ambiguous.iter().map(|line| Remaining::copy(line, "all", None, why)));
        Ok(Self { config, db, stores, subjects, traces })
    }

    pub fn preview(&self) -> Preview<'_> {
        let Traces { outbox_rows, held_messages, queued_messages, beyond_reach, not_searched, .. } =
            &self.traces;
        Preview {
            verifications: self.ids(),
            waiting_messages: held_messages.len()
                + queued_messages
                + outbox_rows.iter().map(|(_, ids)| ids.len()).sum::<usize>(),
            unmatched: self.unmatched(),
            remaining: beyond_reach.iter().chain(not_searched).collect(),
        }
    }

    fn unmatched(&self) -> Vec<String> {
        let Subjects { usernames, ids, .. } = &self.subjects;
        let asked = BTreeSet::from_iter(usernames.iter().chain(ids));
        asked.into_iter().filter(|line| !self.traces.matched.contains(*line)).cloned().collect()
    }

    fn ids(&self) -> Vec<String> {
        self.traces.verifications.keys().cloned().collect()
    }
}
