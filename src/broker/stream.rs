//! The socket as amiquip sees it: non-blocking, with TLS if asked for, and screened.

use std::io::{self, Read, Write};

use mio::net::TcpStream;
use mio::{Evented, Poll, PollOpt, Ready, Token};
use rustls::ClientConnection;

use super::screen::Screen;
use crate::support::tls;

pub struct Stream {
    wire: Wire,
    screen: Screen,
}

struct Wire {
    socket: TcpStream,
    tls: Option<ClientConnection>,
    /// Plain bytes that `tls` has taken, but that are not yet reported as written.
    taken: usize,
}

impl Stream {
    pub fn new(socket: std::net::TcpStream, tls: Option<ClientConnection>) -> io::Result<Self> {
        Ok(Self {
            wire: Wire { socket: TcpStream::from_stream(socket)?, tls, taken: 0 },
            screen: Screen::new(),
        })
    }
}

impl amiquip::IoStream for Stream {}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.screen.read(&mut self.wire, into)
    }
}

impl Read for Wire {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls::read(tls, &mut self.socket, into),
            None => self.socket.read(into),
        }
    }
}

impl Write for Stream {
    /// amiquip never flushes, so bytes count as written only once their ciphertext is in the
    /// socket. Until then it offers the same bytes again.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Wire { socket, tls, taken } = &mut self.wire;
        let Some(tls) = tls else { return socket.write(bytes) };
        if *taken == 0 {
            *taken = tls.writer().write(bytes)?;
        }
        while tls.wants_write() {
            tls.write_tls(socket)?;
        }
        Ok(std::mem::take(taken))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Evented for Stream {
    fn register(&self, poll: &Poll, token: Token, interest: Ready, options: PollOpt) -> io::Result<()> {
        self.wire.socket.register(poll, token, interest, options)
    }

    fn reregister(&self, poll: &Poll, token: Token, interest: Ready, options: PollOpt) -> io::Result<()> {
        self.wire.socket.reregister(poll, token, interest, options)
    }

    fn deregister(&self, poll: &Poll) -> io::Result<()> {
        self.wire.socket.deregister(poll)
    }
}
