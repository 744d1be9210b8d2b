//! One connection with one channel, and a timeout on each call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use amiquip::{
    Auth, Channel, Connection, ConnectionBlockedNotification, ConnectionOptions, ConnectionTuning,
};
use crossbeam_channel::Receiver;

use super::bodies::Bodies;
use super::screen::Screen;
use super::stream::Stream;
use super::watchdog::{Alarm, CALL_TIMEOUT, Watchdog};
use super::{Broker, Error};
use crate::config::amqp_url::AmqpUrl;
use crate::support::net;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const HEARTBEAT_SECONDS: u16 = 10;

/// Fields drop in this order, each under the deadline that `drop` sets.
pub struct Link {
    channel: Channel,
    connection: Connection,
    watchdog: Arc<Watchdog>,
    /// Its place in the list of addresses.
    place: usize,
}

impl Link {
    /// A link that is given no bodies. Of a returned message, only the properties are needed.
    pub fn open(broker: &Broker) -> Result<Self, Error> {
        Self::open_with(broker, None, true)
    }

    /// Connects to the first address that takes the login.
    pub fn open_with(broker: &Broker, bodies: Option<Arc<Bodies>>, heartbeats: bool) -> Result<Self, Error> {
        let urls = broker
            .config
            .urls
            .read()
            .and_then(|text| AmqpUrl::parse_all(&text))
            .map_err(Error::Unavailable)?;
        let mut causes = Vec::new();
        let first = broker.first_address.load(Relaxed);
        for place in (0..urls.len()).map(|offset| (first + offset) % urls.len()) {
            let url = &urls[place];
            match Self::open_at(url, place, broker, bodies.clone(), heartbeats) {
                Ok(link) => return Ok(link),
                Err(Error::Unavailable(cause) | Error::Refused(_, cause) | Error::Mismatch(cause)) => {
                    causes.push(format!("{}:{}: {cause}", url.host, url.port));
                }
            }
        }
        Err(Error::Unavailable(causes.join("; ")))
    }

    fn open_at(
        url: &AmqpUrl,
        place: usize,
        broker: &Broker,
        bodies: Option<Arc<Bodies>>,
        heartbeats: bool,
    ) -> Result<Self, Error> {
        // amiquip copies what is published, and these bound that copy. Acks are tiny, and come in bursts.
        let frames = if bodies.is_some() { 256 } else { 16 };
        let tuning =
            ConnectionTuning::default().mem_channel_bound(frames).buffered_writes_high_water(1 << 20);
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let dial = || {
            let socket = net::connect(&url.host, url.port, deadline)?;
            let tls = url.tls.then(|| broker.trust.handshake(&url.host, &socket, deadline)).transpose()?;
            let watchdog = Watchdog::on(socket.try_clone()?);
            Stream::new(socket, tls, Screen::new(bodies), watchdog.progress.clone())
                .map(|stream| (watchdog, stream))
        };
        let (watchdog, stream) = dial().map_err(|error| Error::Unavailable(error.to_string()))?;
        let options = ConnectionOptions::default()
            .auth(Auth::Plain { username: url.username.clone(), password: url.password.clone() })
            .virtual_host(&url.virtual_host)
            .heartbeat(if heartbeats { HEARTBEAT_SECONDS } else { 0 })
            .information(Some(env!("CARGO_PKG_NAME").into()));
        let (channel, connection) = watchdog.within(CONNECT_TIMEOUT, || {
            let mut connection = Connection::insecure_open_stream(stream, options, tuning)?;
            Ok((connection.open_channel(None)?, connection))
        })?;
        Ok(Self { channel, connection, watchdog, place })
    }

    /// Makes new connections start at the next address, since a node can accept logins and then not work.
    pub fn distrust(&self, broker: &Broker) {
        broker.first_address.store(self.place + 1, Relaxed);
    }

    pub fn call<'a, T>(&'a self, call: impl FnOnce(&'a Channel) -> amiquip::Result<T>) -> Result<T, Error> {
        self.call_within(CALL_TIMEOUT, call)
    }

    pub fn call_within<'a, T>(
        &'a self,
        time: Duration,
        call: impl FnOnce(&'a Channel) -> amiquip::Result<T>,
    ) -> Result<T, Error> {
        self.watchdog.within(time, || call(&self.channel))
    }

    /// Whether nothing has crossed it for longer than heartbeats would allow.
    pub fn is_silent(&self) -> bool {
        self.watchdog.silence().as_secs() > 2 * u64::from(HEARTBEAT_SECONDS)
    }

    /// Replaces a channel that the broker has closed.
    pub fn reopen_channel(&mut self) -> Result<(), Error> {
        let Self { channel, connection, watchdog, .. } = self;
        watchdog.within(CALL_TIMEOUT, || connection.open_channel(None).map(|new| *channel = new))
    }

    /// Extends each deadline while the broker says that it blocks this connection for an alarm.
    /// Giving up sooner would only queue the same publishes again on another blocked connection.
    pub fn wait_out_alarms(&mut self, alarm: &Alarm) -> Result<(), Error> {
        let notices = self.listen_for_alarms()?;
        self.watchdog.watch_blocked(notices, alarm);
        Ok(())
    }

    pub fn listen_for_alarms(&mut self) -> Result<Receiver<ConnectionBlockedNotification>, Error> {
        Ok(self.connection.listen_for_connection_blocked()?)
    }

    /// Bounds whatever calls follow, as those of `Drop`s, which cannot be wrapped.
    pub fn begin_closing(&self) {
        self.watchdog.close_after(CLOSE_TIMEOUT);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.begin_closing();
    }
}
