//! Making a key for `[encryption]`.

use std::io::ErrorKind;
use std::path::Path;

use age::secrecy::ExposeSecret;
use anyhow::anyhow;

use super::private_file;
use crate::message::keyring::keys::Identity;

/// Writes a new file in the form that `age-keygen` does, and returns the public key.
pub fn run(path: &Path, post_quantum: bool) -> anyhow::Result<String> {
    let (identity, secret) = Identity::generate(post_quantum);
    let text = format!("# public key: {}\n{}\n", identity.recipient.text, secret.expose_secret());
    private_file::create(path, text.as_bytes()).map(|()| identity.recipient.text).map_err(|error| match error
        .kind()
    {
        ErrorKind::AlreadyExists => {
            anyhow!("{} exists, and a key is never overwritten; name a new file", path.display())
        }
        _ => anyhow!("cannot write {}: {error}", path.display()),
    })
}
