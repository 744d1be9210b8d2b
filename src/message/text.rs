//! Material spelled out, for as long as it takes to check that it is JSON and to digest it.

use bytes::Bytes;
use json_escape::explicit::unescape;
use serde::de::IgnoredAny;

use super::outline::Outline;

const LONG_RUN_BYTES: usize = 1024;

pub struct Text {
    pub bytes: Bytes,
    long_runs: Vec<Run>,
}

/// A stretch that stood in the message unescaped, as a picture does.
struct Run {
    start: usize,
    in_message: Bytes,
}

impl Text {
    pub fn plain(bytes: Bytes) -> Self {
        Self { bytes, long_runs: Vec::new() }
    }

    /// The text of a well-formed JSON string, given without its quotes.
    /// `None` if an escape stands for no character.
    pub fn unescaped(source: &Bytes) -> Option<Self> {
        let (mut text, mut long_runs) = (Vec::with_capacity(source.len()), Vec::new());
        for chunk in unescape(source) {
            let chunk = chunk.ok()?;
            if chunk.literal().len() >= LONG_RUN_BYTES {
                long_runs.push(Run { start: text.len(), in_message: source.slice_ref(chunk.literal()) });
            }
            text.extend_from_slice(chunk.literal());
            if let Some(escape) = chunk.unescaped() {
                text.extend_from_slice(escape.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        Some(Self { bytes: text.into(), long_runs })
    }

    /// Skipping a value takes no recursion, so nesting needs no limit.
    pub fn check_json(&self) -> serde_json::Result<()> {
        let check = |json: &[u8]| serde_json::from_slice::<IgnoredAny>(json).map(drop);
        check(&Outline::of(&self.bytes).json).or_else(|_| check(&self.bytes))
    }

    /// The same bytes, in pieces that share their long runs with the message.
    pub(super) fn pieces(&self) -> Vec<Bytes> {
        if self.long_runs.is_empty() {
            return vec![self.bytes.clone()];
        }
        let (mut pieces, mut from) = (Vec::new(), 0);
        for Run { start, in_message } in &self.long_runs {
            pieces.extend([Bytes::copy_from_slice(&self.bytes[from..*start]), in_message.clone()]);
            from = start + in_message.len();
        }
        pieces.push(Bytes::copy_from_slice(&self.bytes[from..]));
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_as_serde_reads_them() {
        let mut random = fastrand::Rng::with_seed(5);
        let run = "张abc".repeat(LONG_RUN_BYTES / 4);
        let pieces = r#"a 张 \" \\ \/ \b \f \n \r \t \u0000 \u5F20 \ud83d \ude00 \ud83d\ude00 u"#;
        let pieces: Vec<_> = pieces.split(' ').chain([&*run]).collect();
        for _ in 0..20_000 {
            let source: String = (0..random.usize(..9)).map(|_| *random.choice(&pieces).unwrap()).collect();
            let expected =
                serde_json::from_str::<String>(&format!("\"{source}\"")).ok().map(String::into_bytes);
            let found = Text::unescaped(&source.clone().into());
            assert_eq!(found.as_ref().map(|text| text.bytes.to_vec()), expected, "{source}");
            assert_eq!(found.map(|text| text.pieces().concat()), expected, "{source}");
        }
    }
}
