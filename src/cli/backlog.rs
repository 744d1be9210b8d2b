//! `backlog`.

use serde_json::json;

use super::exit::Exit;
use super::help::example;
use super::output::Output;
use super::progress::{self, Rate};
use crate::config::Config;
use crate::ops::backlog;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move the messages that are in the main queue now into PostgreSQL
    #[command(after_help = example!("backlog park --limit 100000"))]
    Park {
        /// At most this many messages
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Store parked messages without using the broker
    #[command(after_help = example!("backlog process --rate 200"))]
    Process(Rate),
    /// Put parked messages back on the main queue
    #[command(after_help = example!("backlog release --rate 200"))]
    Release(Rate),
}

pub fn run(config: &Config, out: &mut Output, command: &Command) -> anyhow::Result<Exit> {
    match command {
        Command::Park { limit } => {
            let parked = backlog::park(config, limit.unwrap_or(u64::MAX), &progress::bar())?;
            out.record(&json!({ "parked": parked })).map(|()| Exit::Success)
        }
        Command::Process(rate) => {
            let processed = backlog::process(config, rate.pace(), &progress::bar())?;
            out.partial(&processed.tally, processed.stopped_by)?;
            Ok(Exit::problems_if(processed.tally.any_failed()))
        }
        Command::Release(rate) => {
            let sent = backlog::release(config, rate.pace(), &progress::bar())?;
            out.partial(&sent.tally, sent.stopped_by).map(|()| Exit::problems_if(sent.tally.refused > 0))
        }
    }
}
