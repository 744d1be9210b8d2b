//! Name lookups, sockets and TLS settings, shared by the three clients.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::{SockRef, TcpKeepalive};

use super::lanes::Lanes;
use super::threads::Mailbox;

/// Silence after which the kernel starts to ask whether the peer is still there.
pub const KEEPALIVE: Duration = Duration::from_secs(10);

/// The system's resolver takes no deadline, so it runs where it can be left behind.
static LOOKUPS: LazyLock<Lanes<()>> = LazyLock::new(|| Lanes::new("lookup", 16));

pub fn is_loopback(host: &str) -> bool {
    literal(host).is_some_and(|ip| ip.is_loopback())
}

/// The address of a host that needs no lookup. Names under `localhost` are loopback by RFC 6761.
fn literal(host: &str) -> Option<IpAddr> {
    let local = host.ends_with(".localhost") || host == "localhost";
    if local { Some(Ipv4Addr::LOCALHOST.into()) } else { unbracketed(host).parse().ok() }
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

fn resolve(host: &str, port: u16, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Some(ip) = literal(host) {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let (answer, name) = (Mailbox::new(), (host.to_owned(), port));
    let reply = answer.clone();
    let asked = LOOKUPS.start(deadline, move |()| reply.put(name.to_socket_addrs()));
    let found = asked.ok().and_then(|()| answer.take_until(deadline));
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
                // Blocking calls return this often, so that callers can watch their own deadlines.
                socket.set_read_timeout(Some(Duration::from_millis(250)))?;
                socket.set_write_timeout(Some(Duration::from_millis(250)))?;
                return Ok(socket);
            }
            Err(error) => last = error,
        }
    }
    Err(last)
}

/// Repeats a call on a socket from [`connect`] until it gets somewhere or `deadline` has passed.
pub fn until<T>(deadline: Instant, phase: &str, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    while Instant::now() < deadline {
        match call() {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            result => return result,
        }
    }
    Err(timed_out(phase))
}

fn timed_out(phase: &str) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("timed out {phase}"))
}

/// The certificate authorities that every connection trusts.
#[derive(Clone, Debug)]
pub struct Trust {
    pub roots: Arc<RootCertStore>,
    client: Arc<ClientConfig>,
}

impl Trust {
    pub fn system() -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::new(roots)
    }

    /// These authorities, and those in a PEM file.
    pub fn with_file(&self, path: &Path) -> Result<Self, String> {
        let unreadable = |error: &dyn std::fmt::Display| format!("cannot read {}: {error}", path.display());
        let pem = std::fs::read(path).map_err(|error| unreadable(&error))?;
        let certificates = CertificateDer::pem_slice_iter(super::text::without_bom(&pem));
        let mut roots = (*self.roots).clone();
        match roots.add_parsable_certificates(certificates.flatten()) {
            (0, _) => Err(unreadable(&"it holds no PEM certificate")),
            _ => Ok(Self::new(roots)),
        }
    }

    fn new(roots: RootCertStore) -> Self {
        let roots = Arc::new(roots);
        let client =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .expect("the provider speaks TLS 1.2 and 1.3")
                .with_root_certificates(roots.clone())
                .with_no_client_auth();
        Self { roots, client: Arc::new(client) }
    }

    pub fn client_config(&self) -> ClientConfig {
        (*self.client).clone()
    }

    /// Completes a TLS handshake with `host`, whose certificate must bear that name.
    pub fn handshake(
        &self,
        host: &str,
        socket: &mut TcpStream,
        deadline: Instant,
    ) -> io::Result<ClientConnection> {
        let name = ServerName::try_from(unbracketed(host).to_owned()).map_err(io::Error::other)?;
        let mut tls = ClientConnection::new(self.client.clone(), name).map_err(io::Error::other)?;
        let shake = || {
            while tls.is_handshaking() || tls.wants_write() {
                until(deadline, "in the TLS handshake", || tls.complete_io(socket))?;
            }
            io::Result::Ok(())
        };
        // The key exchange goes deep into a stack, and a lasting thread would keep those pages.
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, shake)?.join().expect("a panic ends the process")
        })?;
        Ok(tls)
    }
}

/// Reads plain text from a TLS session, fetching from `socket` only when none is waiting.
pub fn read_tls(
    tls: &mut ClientConnection,
    socket: &mut impl io::Read,
    into: &mut [u8],
) -> io::Result<usize> {
    loop {
        match io::Read::read(&mut tls.reader(), into) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tls.read_tls(socket)?;
                tls.process_new_packets().map_err(io::Error::other)?;
            }
            result => return result,
        }
    }
}
