//! The first step: binding a `certifyId` to its bytes, before any of them is uploaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Pipeline, Step, conflict, foreign, row_missing};
use crate::db::batch::Reply;
use crate::db::ledger::{Claim, Claimed, Grant};
use crate::db::verification::MAX_URL_CHARS;
use crate::message::key;
use crate::message::material::Material;
use crate::message::outcome::{Failure, Outcome, Reason};

/// An early claim that is older than this is made again, since the world may have moved on.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// Material that waits for its turn.
pub struct Ticket {
    pub material: Arc<Material>,
    early_claim: Option<(Reply<Claim>, Instant)>,
}

impl Pipeline {
    /// Refuses material whose URL could never be recorded.
    pub fn admit(&self, material: Material) -> Result<Ticket, Failure> {
        let path = key::encode(&material.key).len();
        match self.stores.iter().map(|store| store.bucket.config.public_url.as_str().len() + path).max() {
            Some(length) if length > MAX_URL_CHARS => Err(Reason::TooLarge.because(format!(
                "its URL would have {length} characters; material_info_url holds {MAX_URL_CHARS}"
            ))),
            _ => Ok(Ticket { material: Arc::new(material), early_claim: None }),
        }
    }

    /// Has the claim committed while the ticket waits, and in one batch with its neighbours'.
    pub fn claim_early(&self, ticket: &mut Ticket) {
        ticket.early_claim = Some((self.ask_for_claim(&ticket.material, false), Instant::now()));
    }

    pub(super) fn ask_for_claim(&self, material: &Arc<Material>, compared: bool) -> Reply<Claim> {
        self.claims.submit(Claim { material: material.clone(), compared, lease: self.lease })
    }

    /// Returns the material under the key that the ledger has for it.
    pub(super) fn claim(&self, ticket: Ticket) -> Step<(Arc<Material>, Grant)> {
        let Ticket { mut material, early_claim } = ticket;
        let mut reply = match early_claim {
            Some((reply, asked)) if asked.elapsed() < FRESH_FOR => reply,
            _ => self.ask_for_claim(&material, false),
        };
        let mut holders = Vec::new();
        loop {
            match reply.take()? {
                Claimed::Granted(mut grant) => {
                    grant.stores.extend(holders);
                    return Ok((under_key(material, &grant.key), grant));
                }
                Claimed::Foreign(url) => {
                    let (key, found) = foreign::compare(&self.stores, &material, &url)?;
                    (material, holders) = (under_key(material, &key), found);
                    reply = self.ask_for_claim(&material, true);
                }
                Claimed::Conflict => return Err(conflict().into()),
                Claimed::RowMissing => return Err(row_missing().into()),
                Claimed::Erased => return Err(Outcome::Erased),
            }
        }
    }
}

fn under_key(mut material: Arc<Material>, key: &str) -> Arc<Material> {
    if material.key != key {
        Arc::make_mut(&mut material).key = key.into();
    }
    material
}
