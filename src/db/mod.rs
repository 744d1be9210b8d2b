//! PostgreSQL: a few connections, a deadline on every transaction, and all the SQL.

pub mod batch;
mod connect;
pub mod erasure;
mod error;
pub mod held;
pub mod ledger;
pub mod outbox;
pub mod owed;
pub mod schema;
mod sql;
pub mod verification;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postgres::Client;

pub use self::error::Error;
use self::sql::Tx;
use crate::config::{Config, DatabaseConfig};
use crate::observe::outage::Outage;
use crate::support::lanes::Lanes;
use crate::support::net::Trust;
use crate::support::threads::Mailbox;

const MAX_CONNECTIONS: usize = 8;

/// The bounds of one batch of whole messages. A single larger message is a batch of its own.
pub const BATCH_ROWS: usize = 1000;
pub const BATCH_BYTES: usize = 2 << 20;

pub struct Db {
    server: Arc<Server>,
    /// Nothing in the client bounds a frozen server, so each connection has a thread to be left on.
    connections: Lanes<Option<Kept>>,
    /// Whether the application's table has `updated_at`, from a probe that passed with no outage since.
    ready: Mutex<Option<bool>>,
    outage: Outage,
    refused_write: Mutex<Option<RefusedWrite>>,
}

type Write = dyn Fn(&mut Tx) -> Result<(), Error> + Send + Sync;

/// The last of many writes that were refused in a row, for the probe to try again.
struct RefusedWrite {
    write: Arc<Write>,
    /// The rows might each be bad after all, so the pause does not last past this.
    until: Instant,
}

struct Server {
    settings: DatabaseConfig,
    trust: Trust,
    begin: String,
    /// Connections from before a failure may be frozen, and are not worth a deadline each.
    last_failure: Mutex<Instant>,
}

struct Kept {
    client: Client,
    opened: Instant,
}

impl Db {
    pub fn new(config: &Config) -> Arc<Self> {
        // Local settings end with the transaction, so none leaks to a pooler's other clients.
        let patience = config.database.timeout.as_millis() * 4 / 5;
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {patience}; \
             SET LOCAL idle_in_transaction_session_timeout = {patience}; SET LOCAL lock_timeout = 500; \
             SET LOCAL jit = off"
        );
        Arc::new(Self {
            server: Arc::new(Server {
                settings: config.database.clone(),
                trust: config.trust.clone(),
                begin,
                last_failure: Mutex::new(Instant::now()),
            }),
            connections: Lanes::new("postgres", MAX_CONNECTIONS),
            ready: Mutex::new(None),
            outage: Outage::new("service=postgres"),
            refused_write: Mutex::new(None),
        })
    }

    /// Runs `work` in a transaction, and commits it unless it fails or runs out of time.
    fn transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let result = self.on_connection(move |server, kept, deadline| server.transact(kept, deadline, work));
        if let Err(error @ Error::Unavailable(_)) = &result
            && self.ready.lock().take().is_some()
        {
            self.outage.report(error);
        }
        result
    }

    /// Runs one statement that is harmless to repeat, in one round trip instead of three.
    /// The server puts no limit on its time, and its failure is not taken for an outage.
    fn statement<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.on_connection(move |server, kept, _| work(&mut Tx(server.client(kept)?)))
    }

    fn on_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Server, &mut Option<Kept>, Instant) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.timeout();
        let (answer, server) = (Mailbox::new(), self.server.clone());
        let reply = answer.clone();
        let started = self.connections.start(deadline, move |kept| {
            let result = work(&server, kept, deadline);
            let broken = matches!(result, Err(Error::Unavailable(_)));
            reply.put(result);
            if broken {
                *kept = None;
            }
        });
        let result =
            started.ok().and_then(|()| answer.take_until(deadline)).unwrap_or_else(|| Err(no_answer()));
        if matches!(result, Err(Error::Unavailable(_))) {
            *self.server.last_failure.lock() = Instant::now();
        }
        result
    }

    fn timeout(&self) -> Duration {
        self.server.settings.timeout
    }

    pub fn is_ready(&self) -> bool {
        self.ready.lock().is_some()
    }

    /// Brings the tables up to date and proves that the worker's writes would succeed.
    pub fn probe(&self) -> Result<(), Error> {
        let result = self
            .retry_refused_write()
            .and_then(|()| schema::migrate(self))
            .and_then(|_| schema::rehearse(self));
        match &result {
            Ok(_) => self.outage.end(),
            Err(error) => self.outage.report(error),
        }
        *self.ready.lock() = result.as_ref().ok().copied();
        result.map(drop)
    }

    /// Declares an outage that lasts until `write` goes through, or for a minute.
    fn refuses_all(
        &self,
        cause: &Error,
        write: impl Fn(&mut Tx) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Error {
        let until = Instant::now() + Duration::from_mins(1);
        *self.refused_write.lock() = Some(RefusedWrite { write: Arc::new(write), until });
        *self.ready.lock() = None;
        let outage = Error::Unavailable(format!("it refuses every row ({cause})"));
        self.outage.report(&outage);
        outage
    }

    fn retry_refused_write(&self) -> Result<(), Error> {
        let write = self
            .refused_write
            .lock()
            .as_ref()
            .filter(|refused| Instant::now() < refused.until)
            .map(|refused| refused.write.clone());
        write.map_or(Ok(()), |write| self.transaction(move |tx| write(tx)))?;
        *self.refused_write.lock() = None;
        Ok(())
    }

    /// Every connection hangs, and only a new process can close them.
    pub fn is_wedged(&self) -> bool {
        self.connections.jammed_for().is_some_and(|time| time > self.timeout() * 3)
    }
}

impl Server {
    fn client<'a>(&self, kept: &'a mut Option<Kept>) -> Result<&'a mut Client, Error> {
        let last_failure = *self.last_failure.lock();
        let usable = match kept.take().filter(|kept| kept.opened > last_failure) {
            Some(usable) => usable,
            None => Kept { client: connect::connect(&self.settings, &self.trust)?, opened: Instant::now() },
        };
        Ok(&mut kept.insert(usable).client)
    }

    fn transact<T>(
        &self,
        kept: &mut Option<Kept>,
        deadline: Instant,
        work: impl FnOnce(&mut Tx) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // A kept connection may have been closed while it was idle.
        if self.client(kept)?.batch_execute(&self.begin).is_err() {
            *kept = None;
            self.client(kept)?.batch_execute(&self.begin)?;
        }
        let client = &mut kept.as_mut().expect("it has just begun a transaction").client;
        // Whoever asked has given up by the deadline, and counts on nothing being committed later.
        let result = work(&mut Tx(client))
            .and_then(|value| if Instant::now() < deadline { Ok(value) } else { Err(no_answer()) });
        match &result {
            Ok(_) => client.batch_execute("COMMIT")?,
            Err(Error::Unavailable(_)) => {}
            Err(_) => client.batch_execute("ROLLBACK")?,
        }
        result
    }
}

fn no_answer() -> Error {
    Error::Unavailable("no answer within postgres.timeout_ms".into())
}
