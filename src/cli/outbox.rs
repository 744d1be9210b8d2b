//! `outbox`.

use super::exit::Exit;
use super::help::example;
use super::output::{self, Output};
use crate::config::Config;
use crate::db::outbox::table::SHARED_NAME;
use crate::ops::outbox::Adoption;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Have the worker send, clear and delete the rows of the application's own table
    #[command(after_help = example!("outbox adopt mq_message --dry-run"))]
    Adopt {
        /// The table's name
        #[arg(value_parser = [SHARED_NAME])]
        table: String,
        /// Show what would be altered, sent and deleted, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

pub fn run(config: &Config, out: &mut Output, command: &Command) -> anyhow::Result<Exit> {
    let Command::Adopt { table, dry_run, yes } = command;
    let Some(adoption) = Adoption::plan(config)? else {
        log::info!(table:%; "the table is relayed already, so nothing was changed");
        return Ok(Exit::Success);
    };
    out.record(&adoption.effects)?;
    if !dry_run {
        let question = format!(
            "From now on the worker would send every row of {table} whose status is not 3, clear its content, \
             and delete it after outbox.keep_days. Adopt the table?"
        );
        output::confirm(&question, *yes)?;
        adoption.carry_out()?;
        log::info!(table:%; "the table is adopted; the worker's role needs SELECT, UPDATE and DELETE on it");
    }
    Ok(Exit::Success)
}
