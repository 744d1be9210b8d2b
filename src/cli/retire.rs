//! `retire`.

use super::exit::Exit;
use super::output::{self, Output};
use super::progress;
use crate::config::Config;
use crate::ledger::retirement::Holdings;
use crate::ops::retire::Retirement;

#[derive(clap::Args)]
pub struct Arguments {
    /// The store's name, or a host as `erase` and `verify` print it
    store: String,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub fn run(config: &Config, out: &mut Output, Arguments { store, yes }: &Arguments) -> anyhow::Result<Exit> {
    let retirement = Retirement::plan(config, store, *yes)?;
    let Holdings { copies, only_copies, owed_copies } = retirement.holdings;
    let question = format!(
        "The ledger lists {copies} copies in {store:?}, and {only_copies} of them exist in no configured store. \
         {owed_copies} copies are owed to it. This command deletes nothing, and erase will never look there again. \
         Have you deleted all of its objects?"
    );
    output::confirm(&question, *yes)?;
    let retired = retirement.carry_out(&progress::bar())?;
    out.record(&retired).map(|()| Exit::Success)
}
