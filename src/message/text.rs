//! Material spelled out, for as long as it takes to check that it is JSON and to digest it.

use bytes::Bytes;
use json_escape::explicit::unescape;
use serde::de::IgnoredAny;

const LONG_RUN_BYTES: usize = 1024;

/// An escape that begins just before a run ends within this many of its bytes.
const ESCAPE_BYTES: usize = "uXXXX".len();

pub struct Text {
    pub bytes: Bytes,
    long_runs: Vec<Run>,
}

/// A stretch that stood in the message unescaped, as a picture does. So it holds no quote, backslash
/// or control character.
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
                let in_message = source.slice_ref(&chunk.literal()[ESCAPE_BYTES..]);
                long_runs.push(Run { start: text.len() + ESCAPE_BYTES, in_message });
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
        // JSON allows `#` only inside a string, where any run is allowed too. So if the text is JSON
        // with that for each run, it is JSON, and a picture is spared a second reading.
        let outline = || self.pieces_with(|_| Bytes::from_static(b"#")).concat();
        if !self.long_runs.is_empty() && check(&outline()).is_ok() { Ok(()) } else { check(&self.bytes) }
    }

    /// The same bytes, in pieces that share their long runs with the message.
    pub(super) fn pieces(&self) -> Vec<Bytes> {
        match self.long_runs[..] {
            [] => vec![self.bytes.clone()],
            _ => self.pieces_with(|run| run.in_message.clone()),
        }
    }

    fn pieces_with(&self, piece_for: impl Fn(&Run) -> Bytes) -> Vec<Bytes> {
        let (mut pieces, mut from) = (Vec::new(), 0);
        for run in &self.long_runs {
            pieces.extend([Bytes::copy_from_slice(&self.bytes[from..run.start]), piece_for(run)]);
            from = run.start + run.in_message.len();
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

    #[test]
    fn long_runs_never_change_the_verdict() {
        let mut random = fastrand::Rng::with_seed(7);
        let [letters, digits, spaces] = ["z", "1", " "].map(|byte| byte.repeat(LONG_RUN_BYTES));
        let pieces = [&*letters, &digits, &spaces, "\"", "\"", "\\", "u", "00", "n", "\n", ",", "[", "]"];
        let mut valid = 0;
        for _ in 0..5000 {
            let middle: String = (0..random.usize(1..6)).map(|_| *random.choice(&pieces).unwrap()).collect();
            let json = if random.bool() { format!("[\"{middle}\"]") } else { format!("[{middle}]") };
            let quoted = serde_json::to_string(&json).unwrap();
            let text = Text::unescaped(&quoted[1..quoted.len() - 1].to_owned().into()).unwrap();
            let expected =
                serde_json::from_str::<IgnoredAny>(&json).map(drop).map_err(|error| error.to_string());
            assert_eq!(text.check_json().map_err(|error| error.to_string()), expected, "{json}");
            valid += usize::from(expected.is_ok());
        }
        assert!((500..4500).contains(&valid), "{valid}");
    }
}
