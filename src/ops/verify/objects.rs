//! From the buckets to the rows: is each object one that should be there?

use super::finding::{Finding, Problem, Remedy};
use super::listing::{Copy, Listed};
use super::rows;
use super::verifier::Verifier;
use crate::ledger::state::State;
use crate::ledger::verification::Verification;

pub fn examine(verifier: &Verifier, listed: &Listed, owner: Option<Verification>) -> Vec<Finding> {
    let (key, prefix) = (&listed.key, &verifier.config.key_prefix);
    let holders = || verifier.stores.iter().zip(&listed.copies).filter(|(_, copy)| **copy != Copy::None);
    let in_each_store = |certify_id: Option<&str>, problem| {
        holders()
            .map(|(store, _)| {
                Finding::new(certify_id, Some(store.name()), problem, Remedy::Remains(key.clone()))
            })
            .collect()
    };
    match owner {
        Some(found) if found.row_exists() && found.expects_object() && found.key.as_ref() == Some(key) => {
            if verifier.selects(&found) {
                tally(verifier, listed, &found);
            }
            Vec::new()
        }
        _ if !verifier.is_recent(listed.modified) => Vec::new(),
        // A deeper folder can be that of another installation, with ids of its own.
        Some(found) if !prefix.has_usual_depth(key) && !found.usual_keys(prefix).contains(key) => {
            in_each_store(None, Problem::NoRow)
        }
        Some(found) if found.is_erased() => {
            let findings = holders().map(|(store, _)| {
                let remedy = verifier.try_repair(|_| Ok(store.purge(key)?));
                Finding::new(Some(&found.certify_id), Some(store.name()), Problem::Erased, remedy)
            });
            findings.collect()
        }
        None => in_each_store(None, Problem::NoRow),
        Some(found) if !found.row_exists() => in_each_store(Some(&found.certify_id), Problem::NoRow),
        // The first is on its way to a URL, and the second has a finding of its own.
        Some(found) if found.is_uploading || found.state == Some(State::Replacing) => Vec::new(),
        _ if !listed.copies.iter().any(|copy| matches!(copy, Copy::Size(_))) => Vec::new(),
        Some(found) => match &found.key {
            // Its URL was lost, as with a database that was restored.
            Some(claimed) if claimed == key => rows::examine(verifier, &found),
            None if found.usual_keys(prefix).contains(key) => {
                rows::examine(verifier, &Verification { key: Some(key.clone()), ..found })
            }
            _ => in_each_store(Some(&found.certify_id), Problem::OtherKey),
        },
    }
}

/// Notes each copy that has the ledger's size or, where there is none, the size of all the others.
fn tally(verifier: &Verifier, listed: &Listed, owner: &Verification) {
    let agreed = Some(listed.copies[0]).filter(|first| listed.copies.iter().all(|copy| copy == first));
    let is_right = |size: usize| match owner.digest {
        // The ledger cannot know the size of an encrypted copy, but all stores get the same one.
        Some(digest) if verifier.config.keyring.may_encrypt_to(digest.size, size) => {
            listed.copies.iter().all(|copy| !matches!(*copy, Copy::Size(other) if other != size))
        }
        Some(digest) => size == digest.size,
        None => agreed.is_some(),
    };
    for (tally, copy) in verifier.tallies.iter().zip(&listed.copies) {
        if matches!(*copy, Copy::Size(size @ 1..) if is_right(size)) {
            tally.note_listed(&listed.key);
        }
    }
}
