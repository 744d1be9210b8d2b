//! Encrypting material in the age format, and decrypting it.

pub mod keys;

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::Arc;

use age::{DecryptError, Decryptor, EncryptError, Encryptor};
use age_core::format::{FileKey, Stanza};
use aws_lc_rs::digest::{SHA256, digest};

use self::keys::{Identity, Recipient};
use super::content::Content;

pub const MAX_RECIPIENTS: usize = 16;
/// Enough for that many post-quantum recipients.
const MAX_HEADER_BYTES: usize = 32 << 10;
/// With one recipient, and the nonce that follows it.
const MIN_HEADER_BYTES: usize = 184;
const CHUNK_BYTES: usize = 64 << 10;
const TAG_BYTES: usize = 16;
const LABEL: &str = "identity-uploader";

/// The keys of this process. The default has none, and leaves material as it is.
#[derive(Clone, Default)]
pub struct Keyring(Arc<Keys>);

#[derive(Default)]
struct Keys {
    identities: Vec<Identity>,
    /// Empty if new material is not encrypted.
    recipients: Vec<Recipient>,
    label: Label,
}

/// The first stanza of each header, which age itself skips. A header does not name its recipients,
/// so this is how `reencrypt` sees that they have changed.
#[derive(Default)]
struct Label {
    digest_of_recipients: String,
    is_post_quantum: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// It may be perfectly good.
    #[error("it is encrypted, and no key in encryption.identity_file opens it")]
    NoKey,
    #[error("it is encrypted and damaged")]
    Damaged,
}

/// Whether these bytes start an age file. Material is JSON, so it never does.
pub fn is_encrypted(start: &[u8]) -> bool {
    start.starts_with(b"age-encryption.org/") || start.starts_with(b"-----BEGIN AGE ENCRYPTED FILE")
}

impl Keyring {
    pub fn new(identities: Vec<Identity>, mut recipients: Vec<Recipient>) -> Result<Self, &'static str> {
        recipients.sort_by(|a, b| a.text.cmp(&b.text));
        recipients.dedup_by(|a, b| a.text == b.text);
        let is_post_quantum = recipients.iter().any(|each| each.is_post_quantum);
        if recipients.iter().any(|each| each.is_post_quantum != is_post_quantum) {
            return Err("age cannot mix post-quantum keys with others; use the kind of the first identity");
        }
        let all = String::from_iter(recipients.iter().map(|each| &*each.text));
        let digest_of_recipients = hex::encode(&digest(&SHA256, all.as_bytes()).as_ref()[..8]);
        let label = Label { digest_of_recipients, is_post_quantum };
        Ok(Self(Arc::new(Keys { identities, recipients, label })))
    }

    pub fn has_keys(&self) -> bool {
        !self.0.identities.is_empty()
    }

    /// Whether new material is encrypted.
    pub fn encrypts(&self) -> bool {
        !self.0.recipients.is_empty()
    }

    /// The public keys whose material it can decrypt.
    pub fn identity_names(&self) -> Vec<String> {
        self.0.identities.iter().map(|identity| identity.recipient.name()).collect()
    }

    /// The public keys that it encrypts to, in a fixed order.
    pub fn recipient_names(&self) -> Vec<String> {
        self.0.recipients.iter().map(Recipient::name).collect()
    }

    /// Whether material that starts so is in the form in which it would be written today.
    pub fn is_current(&self, start: &[u8]) -> bool {
        if !self.encrypts() {
            return !is_encrypted(start);
        }
        let label = format!("age-encryption.org/v1\n-> {LABEL} {}\n", self.0.label.digest_of_recipients);
        start.starts_with(label.as_bytes())
    }

    /// The most bytes that material of this size can have where it is stored.
    pub fn max_stored_size(&self, size: usize) -> usize {
        if self.has_keys() { with_tags(size) + MAX_HEADER_BYTES } else { size }
    }

    /// Whether encrypting `size` bytes can give `stored_size`. Each header has a random length.
    pub fn may_encrypt_to(&self, size: usize, stored_size: usize) -> bool {
        (with_tags(size) + MIN_HEADER_BYTES..=self.max_stored_size(size)).contains(&stored_size)
    }

    /// A message's body as it is to be stored.
    pub fn seal_body<'a>(&self, body: &'a [u8]) -> Cow<'a, [u8]> {
        if self.encrypts() {
            self.encrypt(body, body.len()).expect("a slice can be read").into()
        } else {
            body.into()
        }
    }

    /// An object as it is to be stored, from any form that it is in.
    pub fn seal(&self, content: &Content) -> Result<Content, Error> {
        if self.is_current(&content.start()) {
            return Ok(content.clone());
        }
        let (plain, size) = (self.open(content.reader())?, content.digest.size);
        let bytes = if self.encrypts() { self.encrypt(plain, size) } else { read_all(plain, size) };
        Ok(Content::new(bytes.map_err(|_| Error::Damaged)?).holding(content.digest))
    }

    /// The material in `stored`, which has at most `size` bytes and need not be encrypted.
    pub fn decrypt(&self, stored: impl Read, size: usize) -> Result<Vec<u8>, Error> {
        read_all(self.open(stored)?, size).map_err(|_| Error::Damaged)
    }

    /// The same as a stream, which fails where it is damaged.
    pub fn open<'a>(&self, mut stored: impl Read + 'a) -> Result<Box<dyn Read + 'a>, Error> {
        let start = read_all(stored.by_ref().take(MAX_HEADER_BYTES as u64), 0).map_err(|_| Error::Damaged)?;
        if !is_encrypted(&start) {
            return Ok(Box::new(io::Cursor::new(start).chain(stored)));
        }
        // One of our keys would open a header with our label. Of any other header, nothing is known.
        let failure = if self.is_current(&start) { Error::Damaged } else { Error::NoKey };
        // The crate would read a header of any length.
        if !start.windows(5).any(|bytes| bytes == b"\n--- ") {
            return Err(failure);
        }
        let identities = self.0.identities.iter().map(|identity| &*identity.key as &dyn age::Identity);
        let input = io::Cursor::new(start).chain(io::BufReader::new(stored));
        match Decryptor::new_buffered(input).and_then(|file| file.decrypt(identities)) {
            Ok(plain) => Ok(Box::new(plain)),
            Err(DecryptError::InvalidMac) => Err(Error::Damaged),
            Err(_) => Err(failure),
        }
    }

    fn encrypt(&self, mut plain: impl Read, size: usize) -> io::Result<Vec<u8>> {
        let recipients = self.0.recipients.iter().map(|each| &*each.key as &dyn age::Recipient);
        let encryptor = Encryptor::with_recipients([&self.0.label as _].into_iter().chain(recipients));
        let room = with_tags(size) + (self.0.recipients.len() * 2048).min(MAX_HEADER_BYTES);
        let mut file =
            encryptor.expect("the recipients are of one kind").wrap_output(Vec::with_capacity(room))?;
        io::copy(&mut plain, &mut file)?;
        file.finish()
    }
}

impl age::Recipient for Label {
    fn wrap_file_key(&self, _: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let stanza =
            Stanza { tag: LABEL.into(), args: vec![self.digest_of_recipients.clone()], body: Vec::new() };
        Ok((vec![stanza], HashSet::from_iter(self.is_post_quantum.then(|| "postquantum".into()))))
    }
}

fn with_tags(size: usize) -> usize {
    size + size.div_ceil(CHUNK_BYTES).max(1) * TAG_BYTES
}

fn read_all(mut reader: impl Read, expected: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(expected);
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use age::secrecy::ExposeSecret;

    use super::*;

    /// It has the secrets at `identities`, and encrypts to those at `recipients`.
    fn keyrings<const N: usize>(post_quantum: bool, each: [(&[usize], &[usize]); N]) -> [Keyring; N] {
        let secrets = Vec::from_iter((0..MAX_RECIPIENTS).map(|_| Identity::generate(post_quantum).1));
        let identity = |index: &usize| Identity::parse(secrets[*index].expose_secret()).unwrap();
        each.map(|(identities, recipients)| {
            let recipients = recipients.iter().map(|index| identity(index).recipient);
            Keyring::new(identities.iter().map(identity).collect(), recipients.collect()).unwrap()
        })
    }

    #[test]
    fn each_size_comes_back_and_lies_within_its_bounds() {
        let (mut random, all) = (fastrand::Rng::with_seed(1), Vec::from_iter(0..MAX_RECIPIENTS));
        for keyring in
            [false, true].into_iter().flat_map(|kind| keyrings(kind, [(&[0], &[0]), (&[15], &all)]))
        {
            for size in [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES] {
                let plain = Vec::from_iter((0..size).map(|_| random.u8(..)));
                let stored = keyring.seal_body(&plain);
                assert!(keyring.is_current(&stored) && keyring.may_encrypt_to(size, stored.len()));
                assert!(keyring.decrypt(&stored[..], 0) == Ok(plain));
            }
        }
    }

    #[test]
    fn damage_is_never_read_as_material_and_a_missing_key_is_never_damage() {
        let ([ours, theirs], plain) = (keyrings(false, [(&[0], &[0]), (&[1], &[1])]), [b'x'; 100]);
        let stored = ours.seal_body(&plain).into_owned();
        for place in 30..stored.len() {
            let mut changed = stored.clone();
            changed[place] ^= 1;
            for damaged in [&changed[..], &stored[..place]] {
                let result = ours.decrypt(damaged, 0);
                assert!(result.is_err() && (place < 60 || result == Err(Error::Damaged)), "at {place}");
                assert_eq!(theirs.decrypt(damaged, 0), Err(Error::NoKey));
            }
        }
        assert_eq!(Keyring::default().decrypt(&stored[..], 0), Err(Error::NoKey));
    }

    #[test]
    fn an_object_goes_from_any_form_to_any_other() {
        let all = keyrings(false, [(&[0, 1], &[]), (&[0, 1], &[0]), (&[1, 0], &[1]), (&[0, 1], &[0, 2])]);
        let plain = Content::new("{}");
        for (from, first) in all.iter().enumerate() {
            for (to, second) in all.iter().enumerate() {
                let before = first.seal(&plain).unwrap();
                let after = second.seal(&before).unwrap();
                assert_eq!(before.stored == after.stored, from == to);
                assert!(second.is_current(&after.start()) && after.digest == plain.digest);
                assert_eq!(second.decrypt(after.reader(), 0).unwrap(), b"{}");
            }
        }
    }
}
