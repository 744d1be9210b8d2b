//! From the text of the configuration file to its keys, with every mistake that is found on the way.

use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use super::file::File;
use super::problem::{Problem, Problems};

/// A file with more mistakes is hardly a configuration.
const MAX_MISTAKES: usize = 50;

/// Reads the sections that are `wanted`, and leaves out each key that is wrong.
/// toml's own report quotes the offending line, which may hold a secret, so it is not used.
pub fn parse(text: &str, wanted: impl Fn(&str) -> bool, problems: &mut Problems) -> Option<File> {
    let line_of = |error: &toml::de::Error| {
        text[..text.floor_char_boundary(error.span().map_or(0, |span| span.start))].matches('\n').count() + 1
    };
    let (mut document, errors) = DeTable::parse_recoverable(text);
    for error in errors.iter().take(MAX_MISTAKES) {
        let line = line_of(error);
        let value = text
            .lines()
            .nth(line - 1)
            .and_then(|text| text.split_once('='))
            .map_or("", |(_, value)| value.trim());
        let hint = if value.starts_with("${") { "put the ${NAME} in quotes" } else { error.message() };
        problems.add(Problem::new(format!("line {line}"), format!("this is not TOML: {hint}")));
    }
    let sections = std::mem::take(document.get_mut()).into_iter();
    document.get_mut().extend(sections.filter(|(name, _)| wanted(name.get_ref())));

    for _ in (0..MAX_MISTAKES).take_while(|_| errors.is_empty()) {
        let error = match serde_path_to_error::deserialize(toml::Deserializer::from(document.clone())) {
            Ok(file) => return Some(file),
            Err(error) => error,
        };
        let problem = Problem::new(error.path().to_string(), reword(error.inner().message()));
        problems.add(Problem { line: Some(line_of(error.inner())), ..problem });
        remove(document.get_mut(), &Vec::from_iter(error.path()))?;
    }
    None
}

/// Removes the innermost key on `path`.
fn remove(table: &mut DeTable, path: &[&Segment]) -> Option<()> {
    let [Segment::Map { key }, rest @ ..] = path else { return None };
    match (table.get_mut(key.as_str())?.get_mut(), rest) {
        (DeValue::Table(inner), [_, ..]) => remove(inner, rest),
        (DeValue::Array(items), [Segment::Seq { index }, rest @ ..]) if !rest.is_empty() => {
            let DeValue::Table(inner) = items.get_mut(*index)?.get_mut() else { return None };
            remove(inner, rest)
        }
        _ => table.remove(key.as_str()).map(drop),
    }
}

/// Turns serde's message into a hint, without the value that it quotes.
fn reword(message: &str) -> String {
    match message.rsplit_once(", expected ") {
        Some((fault, keys)) if fault.starts_with("unknown field") => {
            format!("there is no such key; remove it, or use {keys}")
        }
        Some((_, "a sequence")) => "write each store as [[store]], with double brackets".into(),
        Some((_, wanted)) if wanted.starts_with("struct ") => "write this as a [section] with keys".into(),
        Some((_, wanted)) => format!("write {wanted}"),
        None => message.into(),
    }
}
