//! One Spring file, as documents of flat properties. No error here quotes the file.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{bail, ensure};
use java_properties::{LineContent, PropertiesIter};

use super::yaml;
use crate::support::text::without_bom;

const MAX_BYTES: usize = 1_000_000;

/// Values by their [`relaxed`] names. A list is one value with commas, which Spring treats alike.
pub type Document = HashMap<String, String>;

/// To Spring, `virtual-host`, `virtual_host` and `virtualHost` are one name.
pub fn relaxed(name: &str) -> String {
    name.replace(['-', '_'], "").to_lowercase()
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Document>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than 1 MB");
    ensure!(!bytes.contains(&0), "it is not plain text; save it as UTF-8");
    let documents = match path.extension().is_some_and(|extension| extension == "properties") {
        true => properties(without_bom(&bytes))?,
        false => yaml::documents(&String::from_utf8_lossy(without_bom(&bytes)))?,
    };
    Ok(documents.into_iter().map(document).collect())
}

fn document(mut pairs: Vec<(String, String)>) -> Document {
    let item = |name: &str| {
        let (list, index) = name.strip_suffix(']')?.rsplit_once('[')?;
        Some((relaxed(list), index.parse::<usize>().ok()?))
    };
    pairs.sort_by_cached_key(|(name, _)| item(name));
    let mut document = Document::new();
    for (name, value) in pairs {
        match item(&name).unwrap_or_else(|| (relaxed(&name), 0)) {
            (name, 0) => _ = document.insert(name, value),
            (list, _) => document.entry(list).or_default().extend([",", &value]),
        }
    }
    document
}

fn properties(bytes: &[u8]) -> anyhow::Result<Vec<Vec<(String, String)>>> {
    // Spring reads these files as ISO 8859-1.
    let text = String::from_iter(bytes.iter().copied().map(char::from)).replace("\r\n", "\n");
    let lines = Vec::from_iter(text.split(['\n', '\r']));
    let line = |number: usize| lines.get(number.wrapping_sub(1)).map_or("", |line| line.trim_end());
    let (mut documents, mut pairs) = (Vec::new(), Vec::new());
    // The mark tells the crate that the text is UTF-8 by now.
    for parsed in PropertiesIter::new(format!("\u{feff}{text}\n").as_bytes()) {
        match parsed.map(|parsed| (parsed.line_number(), parsed.consume_content())) {
            Ok((_, LineContent::KVPair(name, value))) => pairs.push((name, value)),
            Ok((number, _)) if matches!(line(number), "#---" | "!---") => {
                documents.push(std::mem::take(&mut pairs));
            }
            Ok(_) => {}
            Err(error) => {
                // The crate looks for escapes in comments too, where `C:\users` is no mistake.
                let number = error.line_number().unwrap_or(0);
                if !line(number).trim_start().starts_with(['#', '!']) {
                    bail!("line {number} has a \\u escape that cannot be read");
                }
            }
        }
    }
    documents.push(pairs);
    Ok(documents)
}
