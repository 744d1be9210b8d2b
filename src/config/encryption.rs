//! `[encryption]`: the keys with which the worker itself encrypts material.

use std::path::Path;

use super::file;
use super::problem::Problem;
use super::secret::Secret;
use super::values::Lines;
use crate::message::keyring::keys::{Identity, Recipient};
use crate::message::keyring::{Keyring, MAX_RECIPIENTS};

const IDENTITY_FILE: &str = "encryption.identity_file";
const RECIPIENTS: &str = "encryption.recipients";

/// The first identity encrypts, beside the other recipients. Every identity decrypts.
pub(super) fn resolve(raw: file::Encryption, dir: &Path) -> Result<Keyring, Problem> {
    let Some(files) = raw.identity_file else {
        return match raw.recipients.is_some() || raw.encrypt == Some(true) {
            true => Err(Problem::new(
                IDENTITY_FILE,
                "add this key; `identity-uploader keygen FILE` makes the file",
            )),
            false => Ok(Keyring::default()),
        };
    };
    let mut identities = Vec::new();
    for name in files.each() {
        identities
            .extend(read_identities(&dir.join(name)).map_err(|hint| Problem::new(IDENTITY_FILE, hint))?);
    }
    let first = identities.first().ok_or_else(|| Problem::new(IDENTITY_FILE, "name a file"))?;

    let others = raw.recipients.iter().flat_map(Lines::each);
    let recipients: Option<Vec<_>> =
        [&*first.recipient.text].into_iter().chain(others).map(Recipient::parse).collect();
    let mut recipients = recipients.filter(|all| all.len() <= MAX_RECIPIENTS).ok_or_else(|| {
        Problem::new(
            RECIPIENTS,
            format!("write up to {} public keys that start with age1", MAX_RECIPIENTS - 1),
        )
    })?;
    if raw.encrypt == Some(false) {
        recipients.clear();
    }
    Keyring::new(identities, recipients).map_err(|hint| Problem::new(RECIPIENTS, hint))
}

fn read_identities(path: &Path) -> Result<Vec<Identity>, String> {
    let (text, path) = (Secret::File(path.into()).read()?, path.display());
    let keys = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let identities: Option<Vec<_>> = keys.map(Identity::parse).collect();
    identities.filter(|all| !all.is_empty()).ok_or_else(|| {
        format!("{path} must hold only comments and keys that start with AGE-SECRET-KEY-, with no passphrase")
    })
}
