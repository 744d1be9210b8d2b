//! Stores identity-verification material from RabbitMQ in object stores, and its URL in PostgreSQL.
//!
//! Imports run one way: `cli`, `worker` and `duties`, then `pipeline`, then `broker`, `store` and
//! `db`, then the modules that do no I/O. docs/architecture.md follows one message through them.

mod broker;
mod cli;
mod config;
mod db;
mod duties;
mod message;
mod observe;
mod pipeline;
mod store;
mod support;
mod worker;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    support::heap::use_only_one();
    support::scheduling::as_batch();
    let arguments = cli::Arguments::parse();
    observe::logger::init();
    match cli::run(arguments) {
        Ok(cli::Finding::None) => ExitCode::SUCCESS,
        Ok(cli::Finding::Some) => ExitCode::FAILURE,
        Err(error) => {
            log::error!("{}", support::text::printable(&format!("{error:#}")));
            let mismatch = matches!(error.downcast_ref(), Some(broker::Error::Mismatch(_)));
            // Supervisors do not restart on 2: only a person can mend these.
            if mismatch || error.is::<config::Error>() || error.is::<cli::Usage>() {
                ExitCode::from(2)
            } else {
                ExitCode::FAILURE
            }
        }
    }
}
