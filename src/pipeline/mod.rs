//! Claim, upload, record. This knows nothing of AMQP, so the backlog and repairs use it too.

pub mod copies;
mod foreign;
mod mend;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::db::batch::Batcher;
use crate::db::ledger::{Claim, Claimed, Grant, Receipt, Recorded};
use crate::db::verification::MAX_URL_CHARS;
use crate::db::{self, Db};
use crate::message::material::Material;
use crate::message::outcome::{Failure, Outcome, Reason};
use crate::store::upload::{Attempt, Upload};
use crate::store::{Store, Stores};
use crate::support::stop::Backoff;

/// How long a thread stays with a locked row before the message waits in the retry queue instead.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

pub struct Pipeline {
    pub db: Arc<Db>,
    pub stores: Stores,
    claims: Arc<Batcher<Claim>>,
    receipts: Arc<Batcher<Receipt>>,
    upload_timeout: Duration,
    lease: Duration,
    /// How many more threads may wait on locked rows. Most must stay free for other messages.
    spare_waiters: AtomicUsize,
}

/// A step's value, or the outcome that ends the message early.
type Step<T> = Result<T, Outcome>;

impl Pipeline {
    /// Starts the batchers and the stores' probes.
    pub fn start(config: &Config, db: Arc<Db>) -> Self {
        let stores = Stores::new(config);
        stores.start_probes();
        Self {
            stores,
            claims: Batcher::start("claims", db.clone()),
            receipts: Batcher::start("receipts", db.clone()),
            db,
            upload_timeout: config.upload.timeout,
            lease: config.upload.timeout + config.database.timeout,
            spare_waiters: AtomicUsize::new(config.threads / 4),
        }
    }

    pub fn process(&self, material: Material) -> Outcome {
        self.claim_upload_record(material).unwrap_or_else(|outcome| outcome)
    }

    fn claim_upload_record(&self, material: Material) -> Step<Outcome> {
        self.check_url_fits(&material)?;
        let (material, mut grant) = self.claim(material)?;
        if !grant.row_exists {
            return Err(row_missing().into());
        }
        let lacking: Vec<_> = self.stores.iter().filter(|store| !holds(&grant, store)).collect();
        if lacking.is_empty() && grant.has_url && grant.recorded {
            return Ok(Outcome::Duplicate);
        }
        let attempts = self.upload(&material, &grant, &lacking);
        let taken = lacking.iter().zip(&attempts).filter(|(_, attempt)| matches!(attempt, Attempt::Taken));
        grant.stores.extend(taken.map(|(store, _)| store.name().to_owned()));
        if !self.stores.iter().any(|store| holds(&grant, store)) {
            return Err(self.no_store_took_it(&lacking, &attempts));
        }
        let straggling = attempts.iter().any(|attempt| matches!(attempt, Attempt::Straggling));
        self.record(&material, &grant, if straggling { self.upload_timeout } else { Duration::ZERO })?;
        Ok(if lacking.is_empty() && grant.has_url { Outcome::Duplicate } else { Outcome::Stored })
    }

    fn check_url_fits(&self, material: &Material) -> Result<(), Failure> {
        match self.stores.iter().map(|store| store.bucket.url_of(&material.key).len()).max() {
            Some(length) if length > MAX_URL_CHARS => Err(Reason::TooLarge.because(format!(
                "its URL would have {length} characters; material_info_url holds {MAX_URL_CHARS}"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns the material under the key that the ledger has for it.
    fn claim(&self, material: Material) -> Step<(Arc<Material>, Grant)> {
        let mut material = Arc::new(material);
        let mut holders = None;
        loop {
            match self.claims.call(Claim {
                material: material.clone(),
                compared: holders.is_some(),
                lease: self.lease,
            })? {
                Claimed::Granted(mut grant) => {
                    grant.stores.extend(holders.unwrap_or_default());
                    return Ok((under_key(material, &grant.key), grant));
                }
                Claimed::Foreign(url) => {
                    let (key, found) = foreign::compare(&self.stores, &material, &url)?;
                    (material, holders) = (under_key(material, &key), Some(found));
                }
                Claimed::Conflict => return Err(conflict().into()),
                Claimed::RowMissing => return Err(row_missing().into()),
                Claimed::Erased => return Err(Outcome::Erased),
            }
        }
    }

    fn upload(&self, material: &Arc<Material>, grant: &Grant, lacking: &[&Arc<Store>]) -> Vec<Attempt> {
        let receipts = self.receipts.clone();
        let landed_late = move |material: &Material, store: &Store| {
            // If this fails, the copy stays owed and is made again.
            if let Ok(Recorded::Erased) = receipts.call(Receipt::of(material, store.name())) {
                take_back(store, material);
            }
        };
        let safe_already = lacking.len() < self.stores.len();
        Upload { material: material.clone(), deadline: self.deadline(grant), safe_already, landed_late }
            .send_to(lacking)
    }

    fn deadline(&self, grant: &Grant) -> Instant {
        grant.lease_ends.min(Instant::now() + self.upload_timeout)
    }

    fn no_store_took_it(&self, stores: &[&Arc<Store>], attempts: &[Attempt]) -> Outcome {
        if self.stores.outage().is_some() {
            return Outcome::Outage;
        }
        let causes = stores.iter().zip(attempts).map(|(store, attempt)| match attempt {
            Attempt::Failed(error) => format!("{}: {error}", store.name()),
            _ => format!("{}: no answer", store.name()),
        });
        Reason::StoresFailed
            .because(format!("no store took it ({})", causes.collect::<Vec<_>>().join("; ")))
            .into()
    }

    /// Commits which stores have the material, what the others are owed, and the URL.
    fn record(&self, material: &Material, grant: &Grant, owed_after: Duration) -> Step<()> {
        let (holders, owed): (Vec<_>, Vec<_>) = self.stores.iter().partition(|store| holds(grant, store));
        let names =
            |stores: &[&Arc<Store>]| stores.iter().map(|store| store.name()).collect::<Vec<_>>().join(",");
        let receipt = Receipt {
            url: holders.first().filter(|_| grant.row_exists).map(|store| store.bucket.url_of(&material.key)),
            owed_to: names(&owed),
            owed_after,
            ..Receipt::of(material, &names(&holders))
        };
        match self.record_patiently(receipt)? {
            Recorded::Done => Ok(()),
            Recorded::RowLocked => Err(row_locked().into()),
            Recorded::RowUnchanged => {
                Err(Reason::RowRefused.because("its row is gone, or a trigger discarded the URL").into())
            }
            Recorded::Replaced => Err(conflict().into()),
            Recorded::Erased => {
                holders.iter().for_each(|store| take_back(store, material));
                Err(Outcome::Erased)
            }
        }
    }

    fn record_patiently(&self, receipt: Receipt) -> Result<Recorded, db::Error> {
        let mut result = self.receipts.call(receipt.clone());
        let locked = |result: &Result<Recorded, db::Error>| matches!(result, Ok(Recorded::RowLocked));
        if locked(&result)
            && self.spare_waiters.try_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok()
        {
            let (began, mut backoff) = (Instant::now(), Backoff::new());
            while locked(&result) && began.elapsed() < LOCK_PATIENCE {
                std::thread::sleep(backoff.delay().min(LOCK_PATIENCE / 6));
                result = self.receipts.call(receipt.clone());
            }
            self.spare_waiters.fetch_add(1, Relaxed);
        }
        result
    }
}

fn holds(grant: &Grant, store: &Store) -> bool {
    grant.stores.iter().any(|name| name == store.name())
}

fn under_key(mut material: Arc<Material>, key: &str) -> Arc<Material> {
    if material.key != key {
        Arc::make_mut(&mut material).key = key.into();
    }
    material
}

/// Removes an upload that an erase overtook. `erase` waits out the lease and deletes too.
fn take_back(store: &Store, material: &Material) {
    if let Err(error) = store.delete(&material.key) {
        log::warn!(
            "cannot delete an erased upload store={} certify_id={:?} cause=\"{error}\"",
            store.name(),
            material.certify_id
        );
    }
}

fn conflict() -> Failure {
    Reason::Conflict.because("other bytes are already stored for this certifyId")
}

fn row_missing() -> Failure {
    Reason::RowMissing.because("identity_verification has no row with this certify_id")
}

fn row_locked() -> Failure {
    Reason::RowLocked.because("its row is locked")
}

impl From<db::Error> for Outcome {
    fn from(error: db::Error) -> Self {
        match error {
            db::Error::Unavailable(_) => Self::Outage,
            db::Error::Locked => row_locked().into(),
            db::Error::Refused(_) => Reason::RowRefused.because(error.to_string()).into(),
        }
    }
}
