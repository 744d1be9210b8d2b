//! `keygen` and `reencrypt`.

use std::path::PathBuf;

use anyhow::bail;
use serde_json::json;

use super::exit::{Exit, Usage};
use super::output::{self, Output};
use super::progress;
use crate::config::Config;
use crate::ops::{keygen, reencrypt};

#[derive(clap::Args)]
pub struct Keygen {
    /// A new file for the secret key
    file: PathBuf,
    /// Make a post-quantum key, which needs age 1.3 or later
    #[arg(long)]
    post_quantum: bool,
}

#[derive(clap::Args)]
pub struct Reencrypt {
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub fn keygen(out: &mut Output, arguments: &Keygen) -> anyhow::Result<Exit> {
    let public_key = keygen::run(&arguments.file, arguments.post_quantum)?;
    log::info!("keep a copy of this file on another machine; without it, encrypted material is lost");
    out.line_or_record(&public_key, &json!({ "public_key": public_key })).map(|()| Exit::Success)
}

pub fn reencrypt(config: &Config, out: &mut Output, arguments: &Reencrypt) -> anyhow::Result<Exit> {
    let question = match config.keyring.recipient_names()[..] {
        _ if !config.keyring.has_keys() => bail!(Usage("set encryption.identity_file first".into())),
        [] => "Store all material decrypted, since encryption.encrypt is false?".into(),
        ref names => {
            format!("Encrypt all material to {}? The application cannot read it then.", names.join(" and "))
        }
    };
    output::confirm(&question, arguments.yes)?;
    let done = reencrypt::run(config, &progress::bar())?;
    out.record(&done).map(|()| Exit::problems_if(!done.complete))
}
