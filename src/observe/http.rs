//! `/metrics`, `/healthz` and `/readyz`.
//!
//! Connections are few and short, so that no client can use up the worker's threads or descriptors.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::metrics::METRICS;
use super::outage::Outage;
use super::vitals::Vitals;
use crate::support::net::{self, Bounds, Timed};
use crate::support::stop::Backoff;
use crate::support::thread_pool::ThreadPool;
use crate::support::threads;

pub const MAX_CONNECTIONS: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(2);

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn serve(address: SocketAddr, vitals: Arc<Vitals>) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address)
        .map_err(|error| anyhow!("http.listen: cannot listen on {address}: {error}"))?;
    threads::spawn("http", move || {
        let (clients, outage) = (ThreadPool::new("http", MAX_CONNECTIONS), Outage::new("service", "http"));
        let mut backoff = Backoff::new();
        for accepted in listener.incoming() {
            match accepted {
                Ok(socket) => {
                    outage.end();
                    backoff.reset();
                    let vitals = vitals.clone();
                    // A client that is too slow, or has left, needs no answer.
                    let _ =
                        clients.start(Instant::now() + TIMEOUT * 2, move || _ = respond(&socket, &vitals));
                }
                Err(error) => {
                    outage.report(error);
                    std::thread::sleep(backoff.delay());
                }
            }
        }
    });
    Ok(())
}

fn respond(socket: &TcpStream, vitals: &Vitals) -> io::Result<()> {
    net::wake_regularly(socket)?;
    let bounds = &mut Bounds::until(Instant::now() + TIMEOUT);
    let mut client = Timed { socket, bounds, phase: "serving a request" };
    let (mut received, mut length) = (vec![0; 16 << 10], 0);
    while let count @ 1.. = client.read(&mut received[length..])? {
        length += count;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&received[..length]).map_err(io::Error::other)?.is_complete() {
            let (status, content_type, text) = answer(request.path.unwrap_or_default(), vitals);
            let (size, body) = (text.len(), if request.method == Some("HEAD") { "" } else { &text });
            let head = format!("Content-Type: {content_type}\r\nContent-Length: {size}\r\nConnection: close");
            return client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes());
        }
    }
    Ok(())
}

fn answer(url: &str, vitals: &Vitals) -> (&'static str, &'static str, String) {
    let unless = |trouble: Option<String>| match trouble {
        None => ("200 OK", PLAIN, "ok\n".into()),
        Some(reason) => ("503 Service Unavailable", PLAIN, reason + "\n"),
    };
    match url.split('?').next() {
        Some("/metrics") => ("200 OK", OPEN_METRICS, METRICS.render()),
        Some("/healthz") => unless(vitals.stuck_because()),
        Some("/readyz") => unless(vitals.idle_because()),
        _ => ("404 Not Found", PLAIN, "try /metrics, /healthz or /readyz\n".into()),
    }
}
