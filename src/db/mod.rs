//! PostgreSQL: connections, transactions, the outbox, and whether the database is fit for the worker's writes.

pub mod columns;
mod connect;
pub mod connections;
mod copy;
mod deadline;
mod error;
pub mod keys;
pub mod outbox;
pub mod sql;
pub mod table;

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use self::connections::Connections;
pub use self::error::Error;
use self::sql::Tx;
use self::table::{Shape, Table};
use crate::config::Config;
use crate::message::key::Prefix;
use crate::observe::outage::Outage;

/// The most rows in one batch.
pub const BATCH_ROWS: usize = 1000;

pub struct Db {
    pub connections: Connections,
    pub table: Arc<Table>,
    pub key_prefix: Prefix,
    /// What the last probe found, if it passed and there has been no outage since.
    probed: Mutex<Option<Arc<Shape>>>,
    checks: Checks,
    outage: Outage,
    /// What must pass before the current outage is over, where the usual probe would not notice it.
    proof_of_recovery: Mutex<Option<Arc<Proof>>>,
    /// What the URLs of a trial start with.
    pub public_url: String,
}

/// Tests of the worker's own tables, of which this module knows nothing.
pub struct Checks {
    /// Brings them up to date, and proves that the worker's writes would succeed.
    pub writes_work: fn(&Db) -> Result<Shape, Error>,
    pub has_room: fn(&Db) -> Result<(), Error>,
}

type Proof = dyn Fn(&Db) -> Result<(), Error> + Send + Sync;

/// Work that can be run again, to find out whether it would succeed now.
pub trait Repeatable<T>: Fn(&mut Tx) -> Result<T, Error> + Send + Sync + 'static {}

impl<T, F: Fn(&mut Tx) -> Result<T, Error> + Send + Sync + 'static> Repeatable<T> for F {}

impl Db {
    pub fn new(config: &Config, checks: Checks) -> Arc<Self> {
        Arc::new(Self {
            connections: Connections::new(config),
            table: Table::new(&config.table),
            key_prefix: config.key_prefix.clone(),
            checks,
            probed: Mutex::new(None),
            outage: Outage::new("service", "postgres"),
            proof_of_recovery: Mutex::new(None),
            public_url: config.stores[0].public_url.to_string(),
        })
    }

    /// Runs a transaction, and takes a server that does not answer, or has no room, for an outage.
    pub fn transaction<T: Send + 'static>(&self, work: impl Repeatable<T>) -> Result<T, Error> {
        let work = Arc::new(work);
        let once = work.clone();
        match self.connections.transaction(move |tx: &mut Tx| once(tx)) {
            Err(Error::DiskFull) => Err(self.disk_is_full(move |tx: &mut Tx| work(tx))),
            Err(outage @ Error::Unavailable(_)) => Err(self.begin_outage(outage)),
            result => result,
        }
    }

    fn begin_outage(&self, cause: Error) -> Error {
        if self.probed.lock().take().is_some() {
            self.outage.report(&cause);
        }
        cause
    }

    /// Begins an outage that lasts until `proof` passes.
    pub fn pause(
        &self,
        cause: String,
        proof: impl Fn(&Db) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Error {
        *self.proof_of_recovery.lock() = Some(Arc::new(proof));
        self.begin_outage(Error::Unavailable(cause))
    }

    /// Begins an outage that lasts until `failed_write` fits, and there is room to spare.
    pub fn disk_is_full<T: Send + 'static>(&self, failed_write: impl Repeatable<T>) -> Error {
        let failed_write = Arc::new(failed_write);
        self.pause("its disk is full".into(), move |db| {
            let write = failed_write.clone();
            match db.connections.rehearsal(move |tx: &mut Tx| write(tx)) {
                Err(outage) if outage.is_outage() => Err(outage),
                _ => (db.checks.has_room)(db),
            }
        })
    }

    pub fn now(&self) -> Result<SystemTime, Error> {
        self.transaction(|tx: &mut Tx| Ok(tx.query_one("SELECT now()", &[])?.get(0)))
    }

    /// How many bytes of messages to move in one transaction.
    pub fn batch_bytes(&self) -> usize {
        self.connections.batch_size.bytes()
    }

    /// The application's table as the last probe found it, unless there has been an outage since.
    pub fn shape(&self) -> Option<Arc<Shape>> {
        self.probed.lock().clone()
    }

    /// Runs a transaction that is given the application's table as it is now.
    pub fn with_table<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Tx, &Shape) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let table = self.table.clone();
        self.transaction(move |tx| table.shape(tx).and_then(|shape| work(tx, &shape)))
    }

    pub fn is_ready(&self) -> bool {
        self.probed.lock().is_some()
    }

    /// Probes, unless the last probe still holds.
    pub fn get_ready(&self) -> Result<(), Error> {
        if self.is_ready() { Ok(()) } else { self.probe() }
    }

    /// Whether a policy decides which of the application's rows this role sees and updates.
    pub fn has_row_security(&self) -> bool {
        self.shape().is_some_and(|shape| shape.has_row_security)
    }

    pub fn is_stuck(&self) -> bool {
        self.connections.are_stuck()
    }

    pub fn probe(&self) -> Result<(), Error> {
        let result = self.prove_recovery().and_then(|()| (self.checks.writes_work)(self)).map(Arc::new);
        match &result {
            Ok(_) => self.outage.end(),
            Err(error) => self.outage.report(error),
        }
        *self.probed.lock() = result.as_ref().ok().cloned();
        result.map(drop)
    }

    fn prove_recovery(&self) -> Result<(), Error> {
        let Some(proof) = self.proof_of_recovery.lock().clone() else { return Ok(()) };
        proof(self)?;
        self.proof_of_recovery.lock().take_if(|current| Arc::ptr_eq(current, &proof));
        Ok(())
    }
}
