//! `erase`.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::audit::Consent;
use super::exit::{Exit, Usage};
use super::output::{self, Output};
use super::progress;
use crate::config::Config;
use crate::ledger::audit::Action;
use crate::ops::erase::receipt::Preview;
use crate::ops::erase::{Erasure, Subject};
use crate::ops::search::subjects;

/// The question lists no more ids than this.
const IDS_SHOWN: usize = 20;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("whose").required(true))]
pub struct Arguments {
    /// All of this person's verifications
    #[arg(long, value_name = "NAME", group = "whose")]
    username: Option<String>,
    /// One verification
    #[arg(long, value_name = "ID", group = "whose")]
    certify_id: Option<String>,
    /// A file with one username or id on each line
    #[arg(long, value_name = "FILE", group = "whose")]
    from: Option<PathBuf>,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(config: &Config, out: &mut Output, arguments: Arguments) -> anyhow::Result<Exit> {
    let Arguments { username, certify_id, from, consent: Consent { dry_run, yes, reasons } } = arguments;
    let list = from.as_deref().map(read_list).transpose()?;
    let subject = username.map(Subject::Person).or(certify_id.map(Subject::Verification)).or(list);
    let erasure = Erasure::plan(config, subject.expect("clap requires one"), yes && !dry_run)?;
    if dry_run {
        return out.record(&erasure.preview()).map(|()| Exit::Success);
    }
    let Preview { verifications, waiting_messages, .. } = erasure.preview();
    let question = format!(
        "Verifications: {} {:?}; waiting messages: {waiting_messages}. Erase them permanently?",
        verifications.len(),
        &verifications[..verifications.len().min(IDS_SHOWN)],
    );
    output::confirm(&question, yes)?;
    let receipt = erasure.carry_out(Action::Erase, &reasons.caller(), &progress::bar())?;
    out.record(&receipt)?;
    if !receipt.remaining.is_empty() {
        log::error!("some copies may remain; fix each cause, and run this again");
    }
    Ok(Exit::problems_if(!receipt.is_complete()))
}

fn read_list(path: &Path) -> Result<Subject, Usage> {
    let lines = File::open(path).map_err(Into::into).and_then(subjects::read_list);
    lines.map(Subject::List).map_err(|error| Usage(format!("cannot use {}: {error}", path.display())))
}
