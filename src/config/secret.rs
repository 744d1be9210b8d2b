//! Values that must never be shown, and that may change while the worker runs.

use std::path::{Path, PathBuf};

use super::problem::Problem;
use super::values::Expanded;
use crate::support::redact;

/// A secret, or the file that holds it. It has neither `Debug` nor `Display`, by intent.
#[derive(Clone)]
pub enum Secret {
    Value(String),
    File(PathBuf),
}

impl Secret {
    /// The secret given under `key` or under `{key}_file`, if either is.
    pub(super) fn optional(
        key: &str,
        value: &Option<Expanded>,
        file: &Option<Expanded>,
        dir: &Path,
    ) -> Result<Option<Self>, Problem> {
        let (key, secret) = match (value, file) {
            (None, None) => return Ok(None),
            (Some(value), None) => (key.to_owned(), Ok(Self::Value(value.0.clone()))),
            (None, Some(file)) => (format!("{key}_file"), Self::file(dir, &file.0)),
            (Some(_), Some(_)) => {
                return Err(Problem::new(key, format!("give this or {key}_file, not both")));
            }
        };
        secret.and_then(|secret| secret.read().map(|_| Some(secret))).map_err(|hint| Problem::new(key, hint))
    }

    pub(super) fn required(
        key: &str,
        value: &Option<Expanded>,
        file: &Option<Expanded>,
        dir: &Path,
    ) -> Result<Self, Problem> {
        Self::optional(key, value, file, dir)?
            .ok_or_else(|| Problem::new(key, format!("add this key, or {key}_file")))
    }

    /// The secret itself is easily given in place of its file, so a name is shown only if it looks like one.
    pub(super) fn file(dir: &Path, name: &str) -> Result<Self, String> {
        let (path, last) = (dir.join(name), name.rsplit('/').next().unwrap_or(name));
        let is_in_a_folder = path.with_file_name(".").is_dir();
        match path.metadata() {
            Err(error) if !is_in_a_folder || redact::excerpt(last) != last => {
                Err(format!("cannot read this file: {error}; give its path, and not the secret itself"))
            }
            _ => Ok(Self::File(path)),
        }
    }

    /// A file is read each time, so that rotating it needs no restart.
    pub fn read(&self) -> Result<String, String> {
        match self {
            Self::Value(value) if value.is_empty() => Err("this is empty; give it a value".into()),
            Self::Value(value) => Ok(value.clone()),
            Self::File(path) => {
                let text = std::fs::read_to_string(path)
                    .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
                match text.trim_start_matches('\u{feff}').trim() {
                    "" => Err(format!("{} is empty; write the value into it", path.display())),
                    value => Ok(value.into()),
                }
            }
        }
    }
}
