//! `[encryption]`: the keys with which the worker itself encrypts material.

use std::path::Path;

use super::file;
use super::problem::{Problem, Problems};
use super::secret::Secret;
use super::values::Lines;
use crate::message::keyring::keys::{Identity, Recipient};
use crate::message::keyring::{Keyring, MAX_RECIPIENTS};

const IDENTITY_FILE: &str = "encryption.identity_file";
const RECIPIENTS: &str = "encryption.recipients";

/// The first identity encrypts, beside the other recipients. Every identity decrypts.
pub(super) fn resolve(raw: file::Encryption, dir: &Path, problems: &mut Problems) -> Option<Keyring> {
    let others: Option<Vec<_>> = raw.recipients.iter().flat_map(Lines::each).map(Recipient::parse).collect();
    let hint = format!("write up to {} public keys that start with age1", MAX_RECIPIENTS - 1);
    let others =
        problems.note(others.filter(|all| all.len() < MAX_RECIPIENTS).ok_or(Problem::new(RECIPIENTS, hint)));
    if raw.identity_file.is_none() && raw.recipients.is_none() && raw.encrypt != Some(true) {
        return Some(Keyring::default());
    }
    let files = raw.identity_file.iter().flat_map(Lines::each).map(|name| read_identities(dir, name));
    let files = problems
        .note(files.collect::<Result<Vec<_>, _>>().map_err(|hint| Problem::new(IDENTITY_FILE, hint)))?;
    let identities = Vec::from_iter(files.into_iter().flatten());
    let missing = Problem::new(IDENTITY_FILE, "add this key; `identity-uploader keygen FILE` makes the file");
    let own = Recipient::parse(&problems.note(identities.first().ok_or(missing))?.recipient.text);
    let recipients = own.into_iter().chain(others?).filter(|_| raw.encrypt != Some(false)).collect();
    problems.note(Keyring::new(identities, recipients).map_err(|hint| Problem::new(RECIPIENTS, hint)))
}

fn read_identities(dir: &Path, name: &str) -> Result<Vec<Identity>, String> {
    let text = Secret::file(dir, name)?.read()?;
    let keys = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let identities: Option<Vec<_>> = keys.map(Identity::parse).collect();
    identities.filter(|all| !all.is_empty()).ok_or_else(|| {
        format!("{name} must hold only comments and keys that start with AGE-SECRET-KEY-, with no passphrase")
    })
}
