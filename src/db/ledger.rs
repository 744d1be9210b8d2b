//! The ledger: a claim before the first PUT, and a receipt with the URL after it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch::Request;
use super::sql::{Tx, column};
use super::{Db, Error};
use crate::message::material::Material;
use crate::support::text::storable;

/// Binds a `certifyId` to these bytes for good. Equal bytes may claim it again, even at once.
#[derive(Clone)]
pub struct Claim {
    pub material: Arc<Material>,
    /// If the row has a URL that the ledger knows nothing of, its object was compared already.
    pub compared: bool,
    /// For how long uploads are allowed. Whoever erases or replaces the material waits this out.
    pub lease: Duration,
}

pub enum Claimed {
    Granted(Grant),
    /// Other bytes hold this id.
    Conflict,
    Erased,
    RowMissing,
    /// The row has this URL, which someone else wrote.
    Foreign(String),
}

pub struct Grant {
    /// The key of the first claim, which is the one that counts.
    pub key: String,
    pub stores: Vec<String>,
    /// The ledger has a receipt for it already.
    pub recorded: bool,
    pub row_exists: bool,
    pub has_url: bool,
    pub lease_ends: Instant,
}

impl Request for Claim {
    type Answer = Claimed;

    fn certify_id(&self) -> &str {
        &self.material.certify_id
    }

    fn run(tx: &mut Tx, batch: &[Self], _: &str) -> Result<Vec<Claimed>, Error> {
        let asked = Instant::now();
        let rows = tx.query(
            "WITH asked AS (
                 SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7) WITH ORDINALITY
                     AS m (certify_id, username, object_key, md5, size, compared, lease, place),
                 LATERAL (SELECT count(*) > 0 AS row_exists, max(nullif(material_info_url, '')) AS url,
                                 coalesce(bool_and(coalesce(material_info_url, '') <> ''), false) AS has_url
                          FROM identity_verification WHERE certify_id = m.certify_id) v
             ), entry AS (
                 INSERT INTO identity_uploader_ledger AS l (certify_id, username, object_key, md5, size, claimed_at, busy_until)
                 SELECT certify_id, username, object_key, md5, size, now(), clock_timestamp() + lease * interval '1 s'
                 FROM asked
                 WHERE (row_exists AND (url IS NULL OR compared))
                    OR (SELECT true FROM identity_uploader_ledger WHERE certify_id = asked.certify_id)
                 ON CONFLICT (certify_id) DO UPDATE SET busy_until =
                     CASE WHEN l.md5 = excluded.md5 THEN greatest(l.busy_until, excluded.busy_until) ELSE l.busy_until END
                 RETURNING l.*
             )
             SELECT e.erased, (e.md5, e.size) = (a.md5, a.size), a.url, e.object_key, e.stores, a.row_exists, a.has_url,
                    e.stored_at IS NOT NULL
             FROM asked a LEFT JOIN entry e USING (certify_id) ORDER BY place",
            &[
                &column(batch, |claim| &*claim.material.certify_id),
                &column(batch, |claim| storable(&claim.material.username)),
                &column(batch, |claim| &*claim.material.key),
                &column(batch, |claim| &claim.material.content.md5[..]),
                &column(batch, |claim| claim.material.content.bytes.len() as i32),
                &column(batch, |claim| claim.compared),
                &column(batch, |claim| claim.lease.as_secs_f64()),
            ],
        )?;
        let answers = rows.iter().zip(batch).map(|(row, claim)| match (row.get(0), row.get(1)) {
            (Some(true), _) => Claimed::Erased,
            (Some(false), Some(true)) => Claimed::Granted(Grant {
                key: row.get(3),
                stores: row.get(4),
                row_exists: row.get(5),
                has_url: row.get(6),
                recorded: row.get(7),
                lease_ends: asked + claim.lease,
            }),
            (Some(false), _) => Claimed::Conflict,
            (None, _) => row.get::<_, Option<String>>(2).map_or(Claimed::RowMissing, Claimed::Foreign),
        });
        Ok(answers.collect())
    }
}

/// Notes which stores have the material and which are owed it, and gives the row its URL.
#[derive(Clone)]
pub struct Receipt {
    pub certify_id: String,
    pub md5: [u8; 16],
    /// Written only where the row has none.
    pub url: Option<String>,
    /// Store names, joined by commas.
    pub stores: String,
    pub owed_to: String,
    /// How long the owed copies are left alone, for a straggler to land.
    pub owed_after: Duration,
}

impl Receipt {
    /// Says only that `stores` have the material.
    pub fn of(material: &Material, stores: &str) -> Self {
        Self {
            certify_id: material.certify_id.clone(),
            md5: material.content.md5,
            url: None,
            stores: stores.into(),
            owed_to: String::new(),
            owed_after: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Recorded {
    Done,
    /// The stores are noted, but the URL must wait.
    RowLocked,
    /// The stores are noted, but the row is gone, or a trigger discarded the write.
    RowUnchanged,
    Erased,
    /// An operator has preferred other bytes since the claim.
    Replaced,
}

impl Request for Receipt {
    type Answer = Recorded;

    fn certify_id(&self) -> &str {
        &self.certify_id
    }

    fn run(tx: &mut Tx, batch: &[Self], touch: &str) -> Result<Vec<Recorded>, Error> {
        let sql = format!(
            "WITH told AS (
                 SELECT * FROM unnest($1, $2, $3, $4, $5, $6) WITH ORDINALITY
                     AS m (certify_id, md5, url, stores, owed_to, owed_after, place)
             ), entry AS (
                 UPDATE identity_uploader_ledger l
                 SET stores = CASE WHEN l.md5 = t.md5
                         THEN ARRAY(SELECT DISTINCT unnest(l.stores || string_to_array(t.stores, ',')) ORDER BY 1)
                         ELSE l.stores END,
                     stored_at = coalesce(l.stored_at, CASE WHEN l.md5 = t.md5 THEN now() END)
                 FROM told t WHERE l.certify_id = t.certify_id AND l.certify_id = ANY ($1)
                 RETURNING t.certify_id, t.url, t.owed_to, t.owed_after, l.stores, l.erased, l.md5 = t.md5 AS ours
             ), paid AS (
                 DELETE FROM identity_uploader_owed o USING entry e
                 WHERE o.certify_id = ANY ($1) AND o.certify_id = e.certify_id AND o.store = ANY (e.stores)
             ), owed AS (
                 INSERT INTO identity_uploader_owed (certify_id, store, due_at)
                 SELECT certify_id, store, now() + owed_after * interval '1 s'
                 FROM entry, unnest(string_to_array(owed_to, ',')) store WHERE ours AND store <> ALL (stores)
                 ON CONFLICT DO NOTHING
             ), free AS (
                 SELECT e.certify_id, e.url FROM entry e,
                 LATERAL (SELECT FROM identity_verification
                          WHERE certify_id = e.certify_id AND coalesce(material_info_url, '') = ''
                          FOR NO KEY UPDATE SKIP LOCKED) v
                 WHERE ours AND url IS NOT NULL
             ), written AS (
                 UPDATE identity_verification v SET material_info_url = f.url{touch}
                 FROM free f WHERE v.certify_id = ANY ($1) AND v.certify_id = f.certify_id
                 RETURNING f.certify_id
             )
             SELECT coalesce(e.erased, false), coalesce(e.ours, false),
                    CASE WHEN t.url IS NULL OR t.certify_id IN (SELECT certify_id FROM written) THEN true
                         WHEN t.certify_id NOT IN (SELECT certify_id FROM free) THEN
                             (SELECT bool_and(coalesce(material_info_url, '') <> '')
                              FROM identity_verification WHERE certify_id = t.certify_id) END
             FROM told t LEFT JOIN entry e USING (certify_id) ORDER BY place"
        );
        let rows = tx.query(
            &sql,
            &[
                &column(batch, |receipt| &*receipt.certify_id),
                &column(batch, |receipt| &receipt.md5[..]),
                &column(batch, |receipt| receipt.url.as_deref()),
                &column(batch, |receipt| &*receipt.stores),
                &column(batch, |receipt| &*receipt.owed_to),
                &column(batch, |receipt| receipt.owed_after.as_secs_f64()),
            ],
        )?;
        let answers = rows.iter().map(|row| match (row.get(0), row.get(1), row.get(2)) {
            (true, _, _) => Recorded::Erased,
            (_, false, _) => Recorded::Replaced,
            (_, _, Some(true)) => Recorded::Done,
            (_, _, Some(false)) => Recorded::RowLocked,
            (_, _, None) => Recorded::RowUnchanged,
        });
        Ok(answers.collect())
    }
}

/// Gives the id to `material` in place of the bytes that hold it, and clears the row's URL until
/// it is stored. Returns for how long an upload under an earlier claim can still be running.
pub fn replace(db: &Db, material: Arc<Material>) -> Result<Duration, Error> {
    db.transaction(move |tx| {
        let (id, content) = (&material.certify_id, &material.content);
        let rows = tx.query(
            "INSERT INTO identity_uploader_ledger AS l (certify_id, username, object_key, md5, size, claimed_at)
             VALUES ($1, $2, $3, $4, $5, now())
             ON CONFLICT (certify_id) DO UPDATE SET md5 = $4, size = $5, stores = '{}', stored_at = NULL WHERE NOT l.erased
             RETURNING greatest(extract(epoch FROM busy_until - now()), 0)::float8",
            &[id, &storable(&material.username), &material.key, &&content.md5[..], &(content.bytes.len() as i32)],
        )?;
        tx.execute("DELETE FROM identity_uploader_owed WHERE certify_id = $1", &[id])?;
        super::verification::clear_urls(tx, vec![id.clone()])?;
        Ok(rows.first().map_or(Duration::ZERO, |row| Duration::from_secs_f64(row.get(0))))
    })
}

/// How many verifications were first stored within `period`.
pub fn stored_within(db: &Db, period: Duration) -> Result<i64, Error> {
    let sql = "SELECT count(stored_at) FROM identity_uploader_ledger WHERE claimed_at > now() - $1 * interval '1 s'";
    db.transaction(move |tx| Ok(tx.query_one(sql, &[&period.as_secs_f64()])?.get(0)))
}
