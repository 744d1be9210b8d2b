//! The bytes of an object, and their digest.

use std::io::{self, Read};

use bytes::Bytes;

use super::text::Text;

#[derive(Clone)]
pub struct Content {
    /// A message is kept until its ack, for a retry. Sharing its picture halves the memory of the two.
    pieces: Vec<Bytes>,
    pub size: usize,
    /// Serves both as `Content-MD5` and as the ledger's digest.
    pub md5: [u8; 16],
}

impl Content {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        Self::digest_all(&[&Text::plain(bytes.into())]).remove(0)
    }

    /// One MD5 cannot use vector instructions, but many can: sixteen cost about as much as two.
    pub fn digest_all(texts: &[&Text]) -> Vec<Self> {
        let inputs: Vec<_> = texts.iter().map(|text| &text.bytes[..]).collect();
        let mut digests = vec![[0; 16]; texts.len()];
        md5_many::md5_many(&inputs, &mut digests);
        let contents = texts.iter().zip(digests);
        contents.map(|(text, md5)| Self { pieces: text.pieces(), size: text.bytes.len(), md5 }).collect()
    }

    pub fn reader(&self) -> impl Read {
        Reader { piece: &[], later: self.pieces.iter() }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.pieces.concat()
    }
}

struct Reader<'a> {
    piece: &'a [u8],
    later: std::slice::Iter<'a, Bytes>,
}

impl Read for Reader<'_> {
    /// Fills `into` across pieces, since each read becomes a TLS record.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = self.piece.read(into)?;
        while filled < into.len()
            && let Some(piece) = self.later.next()
        {
            self.piece = piece;
            filled += self.piece.read(&mut into[filled..])?;
        }
        Ok(filled)
    }
}

#[cfg(test)]
mod tests {
    use md5::{Digest, Md5};

    use super::*;

    #[test]
    fn digests_are_those_of_another_md5_in_groups_of_any_shape() {
        let mut random = fastrand::Rng::with_seed(6);
        let noise = Bytes::from_iter((0..20_000).map(|_| random.u8(..)));
        for _ in 0..400 {
            let (shortest, spread) = (random.usize(..3000), *random.choice(&[0, 70, 9000]).unwrap());
            let texts: Vec<_> = (0..random.usize(..=20))
                .map(|_| noise.slice(random.usize(..8000)..).slice(..shortest + random.usize(..=spread)))
                .map(Text::plain)
                .collect();
            let found = Content::digest_all(&Vec::from_iter(&texts));
            let expected = texts.iter().map(|text| <[u8; 16]>::from(Md5::digest(&text.bytes)));
            assert!(found.iter().map(|content| content.md5).eq(expected));
        }
    }

    #[test]
    fn pieces_are_read_whole_in_reads_of_any_size() {
        let pieces = ["", "abc", "", "d", "efghij", ""].map(Bytes::from).to_vec();
        let content = Content { pieces, size: 10, md5: [0; 16] };
        for size in 1..12 {
            let (mut reader, mut buffer, mut reads) = (content.reader(), vec![0; size], Vec::new());
            while let count @ 1.. = reader.read(&mut buffer).unwrap() {
                reads.push(buffer[..count].to_vec());
            }
            assert_eq!(reads, Vec::from_iter(b"abcdefghij".chunks(size)));
        }
    }
}
