//! Stores identity-verification material from RabbitMQ in object stores, and its URL in PostgreSQL.
//!
//! Imports run one way: `cli`, `ops`, `worker`, `jobs`, `pipeline`, `ledger`, then `broker`, `store` and `db`,
//! and then the modules that do no I/O. docs/architecture.md follows one message through them.

mod broker;
mod cli;
mod config;
mod db;
mod flow;
mod jobs;
mod ledger;
mod message;
mod observe;
mod ops;
mod pipeline;
mod store;
mod support;
mod worker;

use clap::Parser;

fn main() {
    support::heap::configure();
    support::scheduling::as_batch();
    support::descriptors::raise_limit();
    let arguments = cli::Arguments::parse();
    observe::logger::init();
    observe::logger::exit(match cli::run(arguments) {
        Ok(cli::Exit::Success) => 0,
        Ok(cli::Exit::Problems) => 1,
        Err(error) => {
            let lines = error.downcast_ref().map_or_else(|| vec![format!("{error:#}")], config::Error::lines);
            lines.iter().for_each(|line| log::error!("{line}"));
            if needs_a_person(&error) { 2 } else { 1 }
        }
    })
}

/// Supervisors do not restart on exit 2, since a restart cannot fix these.
fn needs_a_person(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(broker::Error::Mismatch(_)))
        || matches!(error.downcast_ref(), Some(db::Error::WrongKey(_)))
        || error.is::<config::Error>()
        || error.is::<cli::Usage>()
        || error.is::<worker::process::TooFewFiles>()
}
