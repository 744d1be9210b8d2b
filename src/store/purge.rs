//! Deleting an object for good, and seeing that it is gone.

use super::error::{Class, Error};
use super::listing::{Entry, Scope};
use super::{Found, Store, settings};
use crate::message::content::Digest;

impl Store {
    /// Succeeds only if no version of the object is left.
    pub fn purge(&self, key: &str) -> Result<(), Error> {
        let answer = match self.small_request(|| self.bucket.delete(key, None)) {
            // A key that the store cannot hold has no object.
            Err(error) if error.class == Class::Object => return Ok(()),
            result => result?,
        };
        let only_hidden =
            answer.as_ref().is_some_and(|answer| answer.made_delete_marker() || answer.version().is_some());
        match self.versions_of(key) {
            Ok(versions) if versions.is_empty() => Ok(()),
            Ok(versions) => self.delete_versions(key, &versions),
            Err(error) if only_hidden => {
                Err(error.while_doing("the bucket keeps old versions, and listing them failed"))
            }
            Err(error) if error.class.is_transient() => Err(error),
            // A server that has no versions need not list them, and a key need not have that right.
            Err(_) => match self.inspect(key, Some(0)) {
                Ok(Found::Nothing) => Ok(()),
                Ok(_) => Err(still_there()),
                Err(error)
                    if error.code == "AccessDenied"
                        && answer.is_none_or(|answer| answer.request_id().is_some()) =>
                {
                    Ok(())
                }
                Err(error) => Err(error),
            },
        }
    }

    /// Deletes the old versions that hold the material of `digest` as it would no longer be stored.
    /// It fails if any other such version is left.
    pub fn purge_old_forms(&self, key: &str, digest: Option<Digest>) -> Result<(), Error> {
        let versions = match self.versions_of(key) {
            Err(error)
                if error.code == "NotImplemented"
                    || matches!(settings::has_versions(&self.bucket), Ok(false)) =>
            {
                return Ok(());
            }
            result => result.map_err(|error| error.while_doing("cannot list its old versions"))?,
        };
        let mut result = Ok(());
        for entry in versions.iter().filter(|entry| !entry.is_latest && !entry.is_delete_marker) {
            let id = entry.version.as_deref().unwrap_or("null");
            match self.request(entry.size, || Ok((self.bucket.get(key, Some(id), 0)?, entry.size))) {
                Ok(Some(old)) if !old.is_current && Some(old.digest) == digest => {
                    self.small_request(|| self.bucket.delete(key, Some(id)))?;
                }
                Ok(old) if old.as_ref().is_none_or(|old| old.is_current) => {}
                Err(error) if !error.class.is_about_the_object() => return Err(error),
                _ => {
                    let why = format!(
                        "its old version {id} is damaged or has other bytes; delete that version yourself"
                    );
                    result = Err(Error::new(Class::Object, why));
                }
            }
        }
        result
    }

    /// The keys under `prefix` that are `wanted`, with those that only an old version has.
    pub fn all_keys(&self, prefix: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>, Error> {
        let is_left_out = |entry: &Entry| entry.is_delete_marker || !wanted(&entry.key);
        let keys = |scope| {
            let objects = self.list(scope, prefix).filter(|entry| !entry.as_ref().is_ok_and(is_left_out));
            objects.map(|entry| Ok(entry?.key)).collect()
        };
        match keys(Scope::Versions) {
            Err(error @ Error { class, .. }) if class.is_transient() || self.may_have_versions() => {
                Err(error)
            }
            Err(_) => keys(Scope::Objects),
            keys => keys,
        }
    }

    /// Whether the bucket says that it keeps old versions, or fails to answer.
    pub fn may_have_versions(&self) -> bool {
        settings::has_versions(&self.bucket).unwrap_or_else(|error| error.class.is_transient())
    }

    fn versions_of(&self, key: &str) -> Result<Vec<Entry>, Error> {
        // Longer keys with the same start come later.
        self.list(Scope::Versions, key)
            .take_while(|entry| !entry.as_ref().is_ok_and(|entry| entry.key != key))
            .collect()
    }

    /// Markers go last, so that a failure brings no old version back into view.
    fn delete_versions(&self, key: &str, versions: &[Entry]) -> Result<(), Error> {
        let (markers, objects): (Vec<_>, Vec<_>) = versions.iter().partition(|entry| entry.is_delete_marker);
        for entry in objects.into_iter().chain(markers) {
            // This is the id of a version from before versioning.
            let id = entry.version.as_deref().unwrap_or("null");
            self.small_request(|| self.bucket.delete(key, Some(id)))?;
        }
        if self.versions_of(key)?.iter().all(|entry| entry.is_delete_marker) {
            Ok(())
        } else {
            Err(still_there())
        }
    }
}

fn still_there() -> Error {
    Error::new(Class::Transient, "the store took the deletion, and still has the object")
}
