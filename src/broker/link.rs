//! One connection with one channel, and a deadline on each call.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use amiquip::{Auth, Channel, Connection, ConnectionOptions, ConnectionTuning};
use parking_lot::Mutex;

use super::stream::Stream;
use super::{Broker, Error};
use crate::config::urls::AmqpUrl;
use crate::support::{net, threads};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const HEARTBEAT_SECONDS: u16 = 15;

/// Fields drop in this order, each under the deadline that `drop` sets.
pub struct Link {
    channel: Channel,
    connection: Connection,
    fuse: Arc<Fuse>,
}

impl Link {
    /// Connects to the first address that takes the login.
    pub fn open(broker: &Broker) -> Result<Self, Error> {
        let urls = broker
            .config
            .urls
            .read()
            .and_then(|text| AmqpUrl::parse_all(&text))
            .map_err(Error::Unavailable)?;
        let mut causes = Vec::new();
        for url in urls {
            match Self::open_at(&url, broker) {
                Ok(link) => return Ok(link),
                Err(Error::Unavailable(cause) | Error::Refused(_, cause) | Error::Mismatch(cause)) => {
                    causes.push(format!("{}:{}: {cause}", url.host, url.port));
                }
            }
        }
        Err(Error::Unavailable(causes.join("; ")))
    }

    fn open_at(url: &AmqpUrl, broker: &Broker) -> Result<Self, Error> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let dial = || {
            let mut socket = net::connect(&url.host, url.port, deadline)?;
            let tls =
                url.tls.then(|| broker.trust.handshake(&url.host, &mut socket, deadline)).transpose()?;
            std::io::Result::Ok((Fuse::on(socket.try_clone()?), Stream::new(socket, tls)?))
        };
        let (fuse, stream) = dial().map_err(|error| Error::Unavailable(error.to_string()))?;
        let options = ConnectionOptions::default()
            .auth(Auth::Plain { username: url.username.clone(), password: url.password.clone() })
            .virtual_host(&url.virtual_host)
            .heartbeat(HEARTBEAT_SECONDS)
            .information(Some(env!("CARGO_PKG_NAME").into()));
        let tuning = ConnectionTuning::default().mem_channel_bound(256);
        let (channel, connection) = fuse.within(CONNECT_TIMEOUT, || {
            let mut connection = Connection::insecure_open_stream(stream, options, tuning)?;
            Ok((connection.open_channel(None)?, connection))
        })?;
        Ok(Self { channel, connection, fuse })
    }

    pub fn call<'a, T>(&'a self, call: impl FnOnce(&'a Channel) -> amiquip::Result<T>) -> Result<T, Error> {
        self.call_within(CALL_TIMEOUT, call)
    }

    pub fn call_within<'a, T>(
        &'a self,
        time: Duration,
        call: impl FnOnce(&'a Channel) -> amiquip::Result<T>,
    ) -> Result<T, Error> {
        self.fuse.within(time, || call(&self.channel))
    }

    /// Replaces a channel that the broker has closed.
    pub fn reopen_channel(&mut self) -> Result<(), Error> {
        let Self { channel, connection, fuse } = self;
        fuse.within(CALL_TIMEOUT, || connection.open_channel(None).map(|new| *channel = new))
    }

    /// Has deadlines stretch while the broker says that it blocks this connection for an alarm.
    /// Giving up sooner would only queue the same publishes again on another blocked connection.
    pub fn wait_out_alarms(&mut self) -> Result<(), Error> {
        *self.fuse.alarms.lock() = Some(self.connection.listen_for_connection_blocked()?);
        Ok(())
    }

    /// Bounds whatever calls follow, as those of `Drop`s, which cannot be wrapped.
    pub fn begin_closing(&self) {
        *self.fuse.deadline.lock() = Some(Instant::now() + CLOSE_TIMEOUT);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.begin_closing();
    }
}

/// No amiquip call has a timeout, but each returns at once when its socket is shut down.
struct Fuse {
    socket: TcpStream,
    deadline: Mutex<Option<Instant>>,
    alarms: Mutex<Option<crossbeam_channel::Receiver<amiquip::ConnectionBlockedNotification>>>,
    blown: AtomicBool,
}

impl Fuse {
    const ALARM_PATIENCE: Duration = Duration::from_mins(5);

    fn on(socket: TcpStream) -> Arc<Self> {
        let fuse = Arc::new(Self {
            socket,
            deadline: Mutex::new(None),
            alarms: Mutex::new(None),
            blown: false.into(),
        });
        let watched = Arc::downgrade(&fuse);
        threads::spawn("amqp-fuse", move || {
            let mut patience = Duration::ZERO;
            while watched.upgrade().map(|fuse| fuse.check(&mut patience)).is_some() {
                std::thread::sleep(Duration::from_millis(500));
            }
        });
        fuse
    }

    fn check(&self, patience: &mut Duration) {
        let mut deadline = self.deadline.lock();
        for notice in self.alarms.lock().iter().flat_map(|alarms| alarms.try_iter()) {
            if let amiquip::ConnectionBlockedNotification::Blocked(cause) = notice {
                log::warn!("RabbitMQ blocks publishing cause={cause:?}");
                *patience = Self::ALARM_PATIENCE;
            } else {
                log::info!("RabbitMQ allows publishing again");
                *patience = Duration::ZERO;
                *deadline = deadline.map(|_| Instant::now() + CALL_TIMEOUT);
            }
        }
        if deadline.is_some_and(|deadline| deadline + *patience < Instant::now()) {
            self.blown.store(true, Relaxed);
            // It fails only if the socket is closed already.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }

    fn within<T>(&self, time: Duration, call: impl FnOnce() -> amiquip::Result<T>) -> Result<T, Error> {
        *self.deadline.lock() = Some(Instant::now() + time);
        let result = call();
        *self.deadline.lock() = None;
        result.map_err(|error| {
            if self.blown.load(Relaxed) {
                Error::Unavailable("no answer in time".into())
            } else {
                error.into()
            }
        })
    }
}
