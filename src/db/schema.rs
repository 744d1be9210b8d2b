//! The worker's own tables, and what it needs of the application's.

use super::sql::Tx;
use super::{Db, Error};

/// Version N is the first N of these. A released one is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];

pub const VERSION: i32 = MIGRATIONS.len() as i32;

const OWN_TABLES: [&str; 5] = [
    "identity_uploader_schema",
    "identity_uploader_ledger",
    "identity_uploader_owed",
    "identity_uploader_held",
    "mq_message",
];

/// All the SQL, for an administrator to run. Running it twice does no harm.
pub fn script() -> String {
    format!(
        "BEGIN;\n\n{}\nCOMMIT;\n\n\
         -- Then, for the worker's role:\n\
         -- GRANT SELECT, INSERT, UPDATE, DELETE ON {} TO the_role;\n\
         -- GRANT SELECT, UPDATE ON identity_verification TO the_role;\n",
        MIGRATIONS.join("\n"),
        OWN_TABLES.join(", ")
    )
}

/// Returns the version found. When that is the current one, no right to create tables is needed.
pub fn migrate(db: &Db) -> Result<i32, Error> {
    let found = version(db)?;
    if found == VERSION {
        return Ok(found);
    }
    db.transaction(|tx| {
        // Instances that start together take turns, and the later ones find nothing left to do.
        tx.wait_for_locks()?;
        tx.script("SELECT pg_advisory_xact_lock(hashtext('identity-uploader migrate'))")?;
        let found = read_version(tx)?;
        MIGRATIONS.iter().skip(found as usize).try_for_each(|sql| tx.script(sql))?;
        Ok(found)
    })
    .map_err(|error| match error {
        Error::Refused(cause) => Error::Refused(format!(
            "cannot create the worker's tables: {cause}; have an administrator run the output of `migrate --print`"
        )),
        error => error,
    })
}

/// The version of the tables, or 0 before they exist.
pub fn version(db: &Db) -> Result<i32, Error> {
    db.transaction(read_version)
}

fn read_version(tx: &mut Tx) -> Result<i32, Error> {
    // A query, unlike `to_regclass`, sees a table that was committed while we waited for the lock.
    let exists = "SELECT EXISTS (SELECT FROM pg_tables
                  WHERE tablename = 'identity_uploader_schema' AND schemaname = ANY (current_schemas(false)))";
    if !tx.query_one(exists, &[])?.get::<_, bool>(0) {
        return Ok(0);
    }
    match tx.query_one("SELECT coalesce(max(version), 0) FROM identity_uploader_schema", &[])?.get(0) {
        found @ ..=VERSION => Ok(found),
        found => Err(Error::Refused(format!(
            "its tables are at version {found}, newer than this program; upgrade it"
        ))),
    }
}

/// Tries each of the worker's writes on no rows, and commits one real write.
pub(super) fn rehearse(db: &Db) -> Result<Shape, Error> {
    db.transaction(|tx| {
        super::verification::clear_urls(tx, Vec::new())?;
        tx.script(
            "SELECT identity_uploader_claim(NULL, '', '', '', 0, false, 0),
                    identity_uploader_record(NULL, '', '', '{}', '{}', 0, false);
             INSERT INTO identity_uploader_ledger SELECT * FROM identity_uploader_ledger WHERE false;
             INSERT INTO identity_uploader_owed SELECT * FROM identity_uploader_owed WHERE false;
             DELETE FROM identity_uploader_owed WHERE false;
             UPDATE identity_uploader_schema SET checked_at = now()
             WHERE version IN (SELECT version FROM identity_uploader_schema FOR UPDATE SKIP LOCKED)",
        )?;
        super::held::insert(tx, super::held::State::Dead, &[])?;
        shape(tx)
    })
}

/// How the application's table differs from one application to the next.
#[derive(Clone, Copy)]
pub struct Shape {
    pub has_updated_at: bool,
}

pub(super) fn shape(tx: &mut Tx) -> Result<Shape, Error> {
    Ok(Shape { has_updated_at: columns(tx)?.iter().any(|column| column.name == "updated_at") })
}

/// A column of the application's table.
pub struct Column {
    pub name: String,
    pub readable: bool,
    pub writable: bool,
    /// The length limit of a `varchar(n)`.
    pub width: Option<i32>,
    pub leads_an_index: bool,
}

fn columns(tx: &mut Tx) -> Result<Vec<Column>, Error> {
    let rows = tx.query(
        "SELECT attname::text,
                has_column_privilege(attrelid, attnum, 'SELECT'), has_column_privilege(attrelid, attnum, 'UPDATE'),
                CASE WHEN atttypid = 'varchar'::regtype AND atttypmod > 0 THEN atttypmod - 4 END,
                EXISTS (SELECT FROM pg_index
                        WHERE indrelid = attrelid AND indkey[0] = attnum AND indisvalid AND indpred IS NULL)
         FROM pg_attribute
         WHERE attrelid = to_regclass('identity_verification') AND attnum > 0 AND NOT attisdropped",
        &[],
    )?;
    let column = |row: &postgres::Row| Column {
        name: row.get(0),
        readable: row.get(1),
        writable: row.get(2),
        width: row.get(3),
        leads_an_index: row.get(4),
    };
    Ok(rows.iter().map(column).collect())
}

/// What `check` needs to know, found without changing anything.
pub struct Inspection {
    pub read_only: bool,
    /// Also to alter an `mq_message` that the application made.
    pub may_create_tables: bool,
    /// Those of the worker's tables that exist, but that this role cannot fully use.
    pub forbidden_tables: Vec<String>,
    /// Empty if the application's table does not exist.
    pub columns: Vec<Column>,
}

pub fn inspect(db: &Db) -> Result<Inspection, Error> {
    db.transaction(|tx| {
        let row = tx.query_one(
            "SELECT current_setting('transaction_read_only')::boolean,
                    coalesce(has_schema_privilege(current_schema(), 'CREATE'), false) AND NOT EXISTS (
                        SELECT FROM pg_class WHERE oid = to_regclass('mq_message') AND NOT pg_has_role(relowner, 'USAGE')),
                    ARRAY(SELECT DISTINCT name::text
                          FROM unnest($1) name, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
                          WHERE NOT has_table_privilege(to_regclass(name), privilege))",
            &[&OWN_TABLES.to_vec()],
        )?;
        Ok(Inspection {
            read_only: row.get(0),
            may_create_tables: row.get(1),
            forbidden_tables: row.get(2),
            columns: columns(tx)?,
        })
    })
}
