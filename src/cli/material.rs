//! `fetch`, `link` and `export`.

use std::path::PathBuf;
use std::time::Duration;

use super::audit::Reasons;
use super::exit::Exit;
use super::output::Output;
use super::progress;
use crate::config::Config;
use crate::ops::{export, fetch};

#[derive(clap::Args)]
pub struct Fetch {
    /// The verification's id
    certify_id: String,
    /// Write the decoded picture instead
    #[arg(long)]
    picture: bool,
    #[command(flatten)]
    reasons: Reasons,
}

#[derive(clap::Args)]
pub struct Link {
    /// The verification's id
    certify_id: String,
    /// For how long the link works, up to 24h
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = lifetime)]
    expires: Duration,
    #[command(flatten)]
    reasons: Reasons,
}

#[derive(clap::Args)]
pub struct Export {
    /// Whose material
    #[arg(long, value_name = "NAME")]
    username: String,
    /// A new or empty folder. An earlier export of the same person in it is replaced
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    reasons: Reasons,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok();
    time.filter(|time| (Duration::from_secs(1)..=fetch::LONGEST_LINK).contains(time))
        .ok_or("write a time from 1s to 24h, such as 10m")
}

pub fn fetch(config: &Config, out: &mut Output, arguments: Fetch) -> anyhow::Result<Exit> {
    let read = if arguments.picture { fetch::picture } else { fetch::material };
    out.bytes(&read(config, &arguments.reasons.caller(), &arguments.certify_id)?).map(|()| Exit::Success)
}

pub fn link(config: &Config, out: &mut Output, arguments: Link) -> anyhow::Result<Exit> {
    let link = fetch::link(config, &arguments.reasons.caller(), &arguments.certify_id, arguments.expires)?;
    out.line_or_record(&link.url, &link).map(|()| Exit::Success)
}

pub fn export(config: &Config, out: &mut Output, arguments: Export) -> anyhow::Result<Exit> {
    let Export { username, out: folder, reasons } = arguments;
    let manifest = export::run(config, &reasons.caller(), &username, &folder, &progress::bar())?;
    out.record(&manifest).map(|()| Exit::problems_if(!manifest.complete))
}
