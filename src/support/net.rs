//! Name lookups and sockets, with deadlines, shared by the three clients.

use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

use super::thread_pool::ThreadPool;
use super::timer::Timer;

/// Silence after which the kernel starts to ask whether the peer is still there.
pub const KEEPALIVE: Duration = Duration::from_secs(10);

/// The kernel would take megabytes at once. With little waiting there, a write that returns shows progress.
const UNSENT_BYTES: u32 = 128 << 10;

/// The system's resolver takes no deadline, so it runs on a thread that the caller can stop waiting for.
static LOOKUPS: LazyLock<ThreadPool> = LazyLock::new(|| ThreadPool::new("lookup", 16));

pub fn is_loopback(host: &str) -> bool {
    literal(host).is_some_and(|ip| ip.is_loopback())
}

/// The address of a host that needs no lookup. Names under `localhost` are loopback by RFC 6761.
fn literal(host: &str) -> Option<IpAddr> {
    let local = host.ends_with(".localhost") || host == "localhost";
    if local { Some(Ipv4Addr::LOCALHOST.into()) } else { unbracketed(host).parse().ok() }
}

pub(super) fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

fn resolve(host: &str, port: u16, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Some(ip) = literal(host) {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let name = (host.to_owned(), port);
    let found = LOOKUPS.run_until(deadline, || false, move || (name.to_socket_addrs(), ()));
    Ok(found.ok_or_else(|| timed_out("looking up the host"))??.collect())
}

/// Connects to the first of the host's addresses that answers, giving each a share of the time.
pub fn connect(host: &str, port: u16, deadline: Instant) -> io::Result<TcpStream> {
    let addresses = resolve(host, port, deadline)?;
    let mut last = timed_out("connecting");
    for (address, untried) in addresses.iter().zip((1..=addresses.len() as u32).rev()) {
        let share = deadline.saturating_duration_since(Instant::now()) / untried;
        match TcpStream::connect_timeout(address, share.max(Duration::from_millis(1))) {
            Ok(socket) => {
                socket.set_nodelay(true)?;
                let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 2);
                SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
                SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES)?;
                wake_regularly(&socket)?;
                return Ok(socket);
            }
            Err(error) => last = error,
        }
    }
    Err(last)
}

/// Makes blocking calls return often, so that callers can watch their own deadlines.
pub fn wake_regularly(socket: &TcpStream) -> io::Result<()> {
    socket.set_read_timeout(Some(Duration::from_millis(250)))?;
    socket.set_write_timeout(Some(Duration::from_millis(250)))
}

/// Says whether a transfer may go on. It is asked several times a second.
pub type Permission = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("the permission to send was withdrawn")]
pub struct NotPermitted;

/// What ends a transfer early.
pub struct Bounds {
    pub timer: Timer,
    pub permission: Option<Permission>,
}

impl Bounds {
    pub fn until(deadline: Instant) -> Self {
        Self { timer: Timer::until(deadline), permission: None }
    }
}

/// A socket that [wakes regularly](wake_regularly), and whose calls fail outside their bounds.
pub struct Timed<'a> {
    pub socket: &'a TcpStream,
    pub bounds: &'a mut Bounds,
    /// What was going on, for the error.
    pub phase: &'static str,
}

impl Timed<'_> {
    fn repeat(&mut self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let Bounds { timer, permission } = &mut *self.bounds;
        while Instant::now() < timer.deadline() {
            if permission.as_ref().is_some_and(|permits| !permits()) {
                return Err(io::Error::other(NotPermitted));
            }
            match call(self.socket) {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                result => return result.inspect(|bytes| timer.note_progress(*bytes, Instant::now())),
            }
        }
        Err(timed_out(self.phase))
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.repeat(|mut socket| socket.read(into))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.repeat(|mut socket| socket.write(bytes))
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.repeat(|mut socket| socket.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn timed_out(phase: &str) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("timed out {phase}"))
}
