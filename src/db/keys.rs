//! Which public keys material has been encrypted to. This is what stops an instance with a missing or wrong key.

use super::error::Error;
use super::sql::Tx;
use crate::support::text::random_id;

/// SQL that is true if this process may write material: it can decrypt all that exists, and others know of its keys.
/// The parameters with these numbers are the names of its identities and of its recipients.
/// An empty set stands for a process that has keys, and was told not to encrypt.
pub fn are_in_order(identities: usize, recipients: usize) -> String {
    format!(
        "(SELECT bool_and(recipients = '{{}}' OR recipients && ${identities}::text[]) IS NOT FALSE
                 AND (${identities} = '{{}}' OR bool_or(recipients = ${recipients}::text[] AND retired_by IS NULL) IS TRUE)
          FROM identity_uploader_keys)"
    )
}

/// Fails unless this process can decrypt all material.
pub fn check(tx: &mut Tx) -> Result<(), Error> {
    let sql = "SELECT recipients FROM identity_uploader_keys WHERE recipients <> '{}' AND NOT recipients && $1::text[]";
    match tx.query(sql, &[&tx.keyring.identity_names()])?.first() {
        Some(row) => Err(Error::WrongKey(row.get::<_, Vec<&str>>(0).join(" or "))),
        None => Ok(()),
    }
}

/// The same, and it notes the keys that this process is about to encrypt to. The transaction now waits for locks.
pub fn begin_writing(tx: &mut Tx) -> Result<(), Error> {
    let (identities, recipients) = (tx.keyring.identity_names(), tx.keyring.recipient_names());
    // No retirement begins until this transaction has ended, so each one sees what is written here.
    tx.wait_for_locks()?;
    tx.script("SELECT pg_advisory_xact_lock_shared(hashtext('identity-uploader retire'))")?;
    if tx.query_one(&format!("SELECT {}", are_in_order(1, 2)), &[&identities, &recipients])?.get(0) {
        return Ok(());
    }
    // Of two instances that start together with different keys, only one gets through.
    tx.script("SELECT pg_advisory_xact_lock(hashtext('identity-uploader keys'))")?;
    check(tx)?;
    let sql = "INSERT INTO identity_uploader_keys SELECT $1::text[] WHERE $2
               ON CONFLICT (recipients) DO UPDATE SET retired_by = NULL";
    tx.execute(sql, &[&recipients, &tx.keyring.has_keys()]).map(drop)
}

/// Marks every set of keys but this process's own. Returns the mark.
pub fn begin_retiring(tx: &mut Tx) -> Result<String, Error> {
    tx.wait_for_locks()?;
    tx.script("SELECT pg_advisory_xact_lock(hashtext('identity-uploader retire'))")?;
    let (mark, sql) =
        (random_id(), "UPDATE identity_uploader_keys SET retired_by = $1 WHERE recipients <> $2::text[]");
    tx.execute(sql, &[&mark, &tx.keyring.recipient_names()]).map(|_| mark)
}

/// Forgets the sets that still have the mark. Returns false if some process has written with another since.
pub fn finish_retiring(tx: &mut Tx, mark: &str) -> Result<bool, Error> {
    tx.execute("DELETE FROM identity_uploader_keys WHERE retired_by = $1", &[&mark])?;
    let others = "SELECT FROM identity_uploader_keys WHERE recipients <> $1::text[]";
    Ok(tx.query(others, &[&tx.keyring.recipient_names()])?.is_empty())
}
