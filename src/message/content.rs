//! The bytes of an object, and their digest.

use std::io::Read;

use bytes::Bytes;

use super::md5_lanes;
use super::source::Source;

#[derive(Clone, Copy, PartialEq)]
pub struct Digest {
    pub md5: [u8; 16],
    pub size: usize,
}

#[derive(Clone)]
pub struct Content {
    text: Source,
    /// That of the material.
    pub digest: Digest,
    /// That of the bytes themselves, which differs if they are encrypted.
    pub stored: Digest,
}

impl Content {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self::digest_all(&[&Source::plain(bytes.into())]).remove(0)
    }

    /// Bytes whose digest is known already.
    pub fn digested(bytes: Vec<u8>, digest: Digest) -> Self {
        Self { text: Source::plain(bytes.into()), digest, stored: digest }
    }

    /// Says that these bytes are a form of the material with this digest.
    pub fn holding(self, digest: Digest) -> Self {
        Self { digest, ..self }
    }

    /// The texts must have passed their check.
    pub(super) fn digest_all(texts: &[&Source]) -> Vec<Self> {
        let inputs = texts.iter().map(|text| (text.reader(), text.max_size()));
        let digests = md5_lanes::digest_all(inputs).expect("checked text can be read");
        texts
            .iter()
            .zip(digests)
            .map(|(&text, (md5, size))| (text.clone(), Digest { md5, size }))
            .map(|(text, digest)| Self { text, digest, stored: digest })
            .collect()
    }

    pub fn reader(&self) -> impl Read {
        self.text.reader()
    }

    pub fn is_encrypted(&self) -> bool {
        self.stored != self.digest
    }

    /// Enough of its start to tell how it is encrypted, filled up with zeros.
    pub fn start(&self) -> [u8; 64] {
        let mut start = [0; 64];
        self.reader()
            .read_exact(&mut start[..self.stored.size.min(64)])
            .expect("it was read once for its digest");
        start
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.stored.size];
        self.reader().read_exact(&mut bytes).expect("it was read once for its digest");
        bytes
    }
}
