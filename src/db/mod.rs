//! PostgreSQL: all the SQL, and whether the database is fit for the worker's writes.

pub mod batch;
mod connect;
mod connections;
pub mod erasure;
mod error;
pub mod held;
pub mod ledger;
pub mod outbox;
pub mod owed;
pub mod schema;
pub mod selection;
mod sql;
pub mod verification;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::connections::Connections;
pub use self::error::Error;
use self::schema::Shape;
use self::sql::Tx;
use crate::config::Config;
use crate::observe::outage::Outage;

/// The bounds of one batch of whole messages. A single larger message is a batch of its own.
pub const BATCH_ROWS: usize = 1000;
pub const BATCH_BYTES: usize = 2 << 20;

pub struct Db {
    connections: Connections,
    /// What the last probe found, if it passed and there has been no outage since.
    probed: Mutex<Option<Shape>>,
    outage: Outage,
    refused_write: Mutex<Option<RefusedWrite>>,
}

type Write = dyn Fn(&mut Tx) -> Result<(), Error> + Send + Sync;

/// The last of many writes that were refused in a row, for the probe to try again.
#[derive(Clone)]
struct RefusedWrite {
    write: Arc<Write>,
    /// The rows might each be bad after all, so the pause does not last past this.
    until: Instant,
}

impl Db {
    pub fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self {
            connections: Connections::new(config),
            probed: Mutex::new(None),
            outage: Outage::new("service=postgres"),
            refused_write: Mutex::new(None),
        })
    }

    /// Runs a transaction, and takes a server that does not answer for an outage.
    fn transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let result = self.connections.transaction(work);
        if let Err(error @ Error::Unavailable(_)) = &result
            && self.probed.lock().take().is_some()
        {
            self.outage.report(error);
        }
        result
    }

    pub fn is_ready(&self) -> bool {
        self.probed.lock().is_some()
    }

    /// Probes, unless the last probe still holds.
    pub fn get_ready(&self) -> Result<(), Error> {
        if self.is_ready() { Ok(()) } else { self.probe() }
    }

    pub fn is_wedged(&self) -> bool {
        self.connections.are_wedged()
    }

    /// Brings the tables up to date and proves that the worker's writes would succeed.
    fn probe(&self) -> Result<(), Error> {
        let result = self
            .retry_refused_write()
            .and_then(|()| schema::migrate(self))
            .and_then(|_| schema::rehearse(self));
        match &result {
            Ok(_) => self.outage.end(),
            Err(error) => self.outage.report(error),
        }
        *self.probed.lock() = result.as_ref().ok().copied();
        result.map(drop)
    }

    /// Declares an outage that lasts until `write` goes through, or for a minute.
    fn refuses_all(&self, cause: &Error, write: Arc<Write>) -> Error {
        let until = Instant::now() + Duration::from_mins(1);
        *self.refused_write.lock() = Some(RefusedWrite { write, until });
        *self.probed.lock() = None;
        let outage = Error::Unavailable(format!("it refuses every row ({cause})"));
        self.outage.report(&outage);
        outage
    }

    fn retry_refused_write(&self) -> Result<(), Error> {
        let refused = self.refused_write.lock().clone();
        if let Some(refused) = refused.filter(|refused| Instant::now() < refused.until) {
            self.transaction(move |tx| (refused.write)(tx))?;
        }
        *self.refused_write.lock() = None;
        Ok(())
    }
}
