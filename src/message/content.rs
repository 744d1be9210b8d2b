//! The bytes of an object, and their digest.
//!
//! A body must be kept until its ack, for a retry. So material is not copied out of it, which
//! would double a message's memory: it is unescaped again as each upload reads it.

use std::io::{self, Read};

use bytes::Bytes;
use json_escape::explicit::{Unescape, unescape};

#[derive(Clone)]
pub struct Content {
    source: Bytes,
    /// The source is the inside of a JSON string.
    escaped: bool,
    pub size: usize,
    /// Serves both as `Content-MD5` and as the ledger's digest.
    pub md5: [u8; 16],
}

impl Content {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let source = bytes.into();
        Self { size: source.len(), md5: fast_md5::digest(&source), source, escaped: false }
    }

    /// The text of a JSON string, given without its quotes: as content, and spelled out for
    /// inspection. `None` if an escape stands for no character.
    pub fn unescaped(source: Bytes) -> Option<(Self, Vec<u8>)> {
        let mut text = Vec::with_capacity(source.len());
        for chunk in unescape(&source) {
            let chunk = chunk.ok()?;
            text.extend_from_slice(chunk.literal());
            if let Some(escape) = chunk.unescaped() {
                text.extend_from_slice(escape.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        Some((Self { size: text.len(), md5: fast_md5::digest(&text), source, escaped: true }, text))
    }

    pub fn reader(&self) -> impl Read {
        let (literal, escaped) = self.source.split_at(if self.escaped { 0 } else { self.source.len() });
        Reader { literal, escape: [0; 4], escape_left: 0..0, rest: unescape(escaped) }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.size);
        self.reader().read_to_end(&mut bytes).expect("its escapes were read once before");
        bytes
    }
}

/// json-escape's own reader scans a long literal anew at each read, which takes quadratic time.
struct Reader<'a> {
    literal: &'a [u8],
    escape: [u8; 4],
    escape_left: std::ops::Range<usize>,
    rest: Unescape<'a>,
}

impl Read for Reader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        loop {
            filled += self.literal.read(&mut into[filled..])?;
            for (slot, index) in into[filled..].iter_mut().zip(&mut self.escape_left) {
                *slot = self.escape[index];
                filled += 1;
            }
            let Some(chunk) = (filled < into.len()).then(|| self.rest.next()).flatten() else {
                return Ok(filled);
            };
            let chunk = chunk.map_err(|_| io::ErrorKind::InvalidData)?;
            self.literal = chunk.literal();
            self.escape_left =
                0..chunk.unescaped().map_or(0, |escape| escape.encode_utf8(&mut self.escape).len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_as_serde_reads_them_in_pieces_of_any_size() {
        let mut random = fastrand::Rng::with_seed(5);
        let pieces =
            r#"a 张 0123456789abcdef \" \\ \/ \b \f \n \r \t \u0000 \u5F20 \ud83d \ude00 \ud83d\ude00 u"#;
        let pieces: Vec<_> = pieces.split(' ').collect();
        for _ in 0..50_000 {
            let source: String = (0..random.usize(..9)).map(|_| *random.choice(&pieces).unwrap()).collect();
            let expected =
                serde_json::from_str::<String>(&format!("\"{source}\"")).ok().map(String::into_bytes);
            let found = Content::unescaped(source.clone().into());
            assert_eq!(found.as_ref().map(|(_, text)| text), expected.as_ref(), "{source}");

            let Some((content, text)) = found else { continue };
            let (mut reader, mut read, mut piece) =
                (content.reader(), Vec::new(), vec![0; random.usize(1..20)]);
            while let count @ 1.. = reader.read(&mut piece).unwrap() {
                read.extend_from_slice(&piece[..count]);
            }
            assert_eq!((read.len(), read), (content.size, text), "{source}");
        }
    }
}
