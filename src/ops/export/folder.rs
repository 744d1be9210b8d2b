//! The folder of an export, and its manifest. Files are numbered, so that no name or id becomes part of a path.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{anyhow, bail};
use aws_lc_rs::digest::{SHA256, digest};
use serde::Serialize;

use crate::ops::private_file;
use crate::support::redact;

const MANIFEST: &str = "manifest.json";
/// Each file has this name until it is whole.
const UNFINISHED: &str = ".unfinished";

#[derive(Default, Serialize)]
pub struct Manifest {
    username: String,
    pub complete: bool,
    files: Vec<File>,
    /// The ids of verifications that have no object.
    pub(super) without_material: Vec<String>,
    failed: Vec<Failure>,
}

#[derive(Serialize)]
struct File {
    file: String,
    certify_id: Option<String>,
    /// `stored`, `outbox`, or the state of a held message.
    state: &'static str,
    bytes: usize,
    sha256: String,
}

#[derive(Serialize)]
struct Failure {
    certify_id: Option<String>,
    error: String,
}

pub struct Folder<'a> {
    path: &'a Path,
    pub manifest: Manifest,
}

impl<'a> Folder<'a> {
    /// The folder must be new, or empty, or hold an earlier export of the same person.
    pub fn begin(folder: &'a Path, username: &str) -> anyhow::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let earlier = fs::read(folder.join(MANIFEST))
            .ok()
            .and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok());
        let is_theirs = earlier.is_some_and(|manifest| manifest["username"] == username);
        if !is_theirs
            && fs::read_dir(folder)?.any(|entry| !entry.is_ok_and(|entry| entry.file_name() == UNFINISHED))
        {
            bail!("it is not empty, and holds no export of this person; name a new folder");
        }
        // The earlier export can have material that has been erased since.
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            let is_ours = |(number, kind): (&str, &str)| {
                number.parse::<u32>().is_ok() && ["material.json", "message.json"].contains(&kind)
            };
            if name.to_string_lossy().split_once('-').is_some_and(is_ours) {
                fs::remove_file(folder.join(name))?;
            }
        }
        let export =
            Self { path: folder, manifest: Manifest { username: username.into(), ..Manifest::default() } };
        export.write_manifest().map(|()| export)
    }

    pub fn add(
        &mut self,
        kind: &str,
        certify_id: Option<&str>,
        state: &'static str,
        bytes: &[u8],
    ) -> anyhow::Result<()> {
        let file = format!("{:04}-{kind}.json", self.manifest.files.len() + 1);
        self.write(&file, bytes)?;
        let (certify_id, sha256) =
            (certify_id.map(|id| redact::name(id).into()), hex::encode(digest(&SHA256, bytes)));
        self.manifest.files.push(File { file, certify_id, state, bytes: bytes.len(), sha256 });
        Ok(())
    }

    pub fn note_failure(&mut self, certify_id: Option<String>, error: impl ToString) {
        self.manifest.failed.push(Failure { certify_id, error: error.to_string() });
    }

    pub fn finish(mut self) -> anyhow::Result<Manifest> {
        self.manifest.complete = self.manifest.failed.is_empty();
        self.write_manifest().map(|()| self.manifest)
    }

    fn write_manifest(&self) -> anyhow::Result<()> {
        self.write(MANIFEST, &serde_json::to_vec_pretty(&self.manifest)?)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let path = self.path.join(name);
        write_privately(&self.path.join(UNFINISHED), bytes)
            .and_then(|()| fs::rename(self.path.join(UNFINISHED), &path))
            .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
    }
}

fn write_privately(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    private_file::create(path, bytes)
}
