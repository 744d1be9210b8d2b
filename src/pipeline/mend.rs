//! Putting bytes that were read from one store into those that lack them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::Pipeline;
use crate::db::ledger::Claimed;
use crate::db::verification::Verification;
use crate::message::content::Content;
use crate::message::material::Material;
use crate::message::outcome::Outcome;
use crate::store::Store;

impl Pipeline {
    /// Copies `content`, which `holders` have, to `targets`, and restores a missing URL.
    /// It claims and records as a message does, so an erase or a replacement stops it in the same way.
    pub fn mend(
        &self,
        verification: &Verification,
        content: Content,
        holders: Vec<String>,
        targets: &[&Store],
    ) -> anyhow::Result<()> {
        self.db.get_ready()?;
        let material = Arc::new(Material {
            username: verification.username.clone().unwrap_or_default(),
            certify_id: verification.certify_id.clone(),
            key: verification.key().context("it has no object")?,
            content,
        });
        let mut grant = match self.ask_for_claim(&material, true).take()? {
            Claimed::Granted(grant) => grant,
            Claimed::Erased => return Ok(()),
            _ => return Err(anyhow!("it was changed meanwhile")),
        };
        grant.stores = holders;
        let mut result = Ok(());
        for store in targets {
            match store.put(&material, self.deadline(&grant)) {
                Ok(()) => grant.stores.push(store.name().into()),
                Err(error) => result = Err(anyhow!("cannot write to {}: {error}", store.name())),
            }
        }
        match self.record(&material, &grant, Duration::ZERO) {
            Err(Outcome::Failed(failure)) => Err(failure.into()),
            Err(Outcome::Outage) => Err(anyhow!("PostgreSQL is unavailable")),
            _ => result,
        }
    }
}
