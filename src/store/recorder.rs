//! Digesting a body while it is read, and keeping its start.

use std::io::{self, Read};

use md5::{Digest as _, Md5};

use crate::message::content::Digest;

pub struct Recorder<R> {
    reader: R,
    kept: Vec<u8>,
    max_kept: usize,
    md5: Md5,
    size: usize,
    /// Whoever reads through this cannot tell a failed network from damaged bytes, so the cause stays here.
    failure: Option<io::Error>,
}

impl<R: Read> Recorder<R> {
    /// It makes room for `expected` bytes, and keeps that many or `at_least`.
    pub fn new(reader: R, expected: usize, at_least: usize) -> Self {
        let (kept, max_kept) = (Vec::with_capacity(expected), expected.max(at_least));
        Self { reader, kept, max_kept, md5: Md5::new(), size: 0, failure: None }
    }

    /// Reads the rest. Returns what was kept, and the digest of all.
    pub fn finish(mut self) -> io::Result<(Vec<u8>, Digest)> {
        match io::copy(&mut self, &mut io::sink()) {
            Ok(_) => Ok((self.kept, Digest { md5: self.md5.finalize().into(), size: self.size })),
            Err(error) => Err(self.failure.unwrap_or(error)),
        }
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let result = self.failure.take().map_or_else(|| self.reader.read(into), Err);
        let count =
            result.map_err(|error| _ = self.failure.insert(error)).map_err(|()| io::ErrorKind::Other)?;
        self.kept.extend(&into[..count.min(self.max_kept - self.kept.len())]);
        self.md5.update(&into[..count]);
        self.size += count;
        Ok(count)
    }
}
