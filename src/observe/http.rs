//! `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::anyhow;
use tiny_http::{Header, Response, Server};

use super::metrics::METRICS;
use super::vitals::Vitals;
use crate::support::threads;

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn serve(address: SocketAddr, vitals: Arc<Vitals>) -> anyhow::Result<()> {
    let server =
        Server::http(address).map_err(|error| anyhow!("http.listen: cannot listen on {address}: {error}"))?;
    threads::spawn("http", move || {
        for request in server.incoming_requests() {
            let (status, content_type, text) = answer(request.url(), &vitals);
            let header = Header::from_bytes("Content-Type", content_type).expect("a valid header");
            // A client that has left needs no answer.
            let _ = request.respond(Response::from_string(text).with_status_code(status).with_header(header));
        }
    });
    Ok(())
}

fn answer(url: &str, vitals: &Vitals) -> (u16, &'static str, String) {
    let unless = |trouble: Option<String>| match trouble {
        None => (200, PLAIN, "ok\n".into()),
        Some(reason) => (503, PLAIN, reason + "\n"),
    };
    match url.split('?').next() {
        Some("/metrics") => (200, OPEN_METRICS, METRICS.render()),
        Some("/healthz") => unless(vitals.wedged_because()),
        Some("/readyz") => unless(vitals.idle_because()),
        _ => (404, PLAIN, "try /metrics, /healthz or /readyz\n".into()),
    }
}
