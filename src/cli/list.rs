//! `list`.

use std::time::SystemTime;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

use super::exit::Exit;
use super::moment;
use super::output::Output;
use crate::config::Config;
use crate::ledger::listing::{Filter, Standing};
use crate::ops::list;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this person's verifications
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// Only those at or after this time: 2h, 2027-01-02 (UTC) or 2027-01-02T08:00:00+08:00
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    since: Option<SystemTime>,
    /// Only those before this time
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    until: Option<SystemTime>,
    /// Only those in one of these states, separated by commas
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(Standing::VARIANTS).try_map(|name| name.parse::<Standing>()))]
    state: Vec<Standing>,
}

pub fn run(config: &Config, out: &mut Output, arguments: Arguments) -> anyhow::Result<Exit> {
    let (Arguments { username, since, until, state: states }, mut count) = (arguments, 0);
    list::run(config, &Filter { username, since, until, states }, |lines| {
        count += lines.len();
        out.rows(&lines).map(|()| !out.closed)
    })?;
    if count == 0 {
        log::info!("no verification matches");
    }
    Ok(Exit::Success)
}
