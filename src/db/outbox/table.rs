//! Which outbox tables there are, and whose they are.

use crate::db::Db;
use crate::db::Error;
use crate::db::sql::Tx;

/// The outbox for producers. An application may have a table of this name for its own messages.
pub const SHARED_NAME: &str = "mq_message";

/// A table that has all three was created or adopted by the worker.
/// Unlike a note kept elsewhere, they go if the application drops the table and makes its own.
pub(super) const INDEXES: [(&str, &str); 3] = [
    ("mq_message_due", "(due_at) WHERE message_status IS DISTINCT FROM 3"),
    ("mq_message_with_content", "(message_id) WHERE content IS NOT NULL"),
    ("mq_message_arrived", "(update_time) WHERE message_status = 3"),
];

/// An outbox table, with the types that its maker chose. Each is a name that SQL can take as it is.
#[derive(Clone)]
pub struct Table {
    pub name: &'static str,
    pub(super) id_type: String,
    pub(super) content_type: String,
}

impl Table {
    /// Where `publish` writes.
    pub fn own() -> Self {
        Self { name: "identity_uploader_outbox", id_type: "text".into(), content_type: "bytea".into() }
    }

    /// Only that one is ever encrypted.
    pub fn is_own(&self) -> bool {
        self.name != SHARED_NAME
    }

    /// A large object is only a number in its row.
    pub fn holds_its_content(&self) -> bool {
        self.content_type != "oid"
    }

    /// SQL for the content's size, and for its bytes.
    pub(super) fn content(&self) -> (&'static str, &'static str) {
        match &*self.content_type {
            "bytea" => ("octet_length(content)", "content"),
            _ => ("octet_length(content::text)", "convert_to(content::text, 'UTF8')"),
        }
    }
}

pub struct Tables {
    pub relayed: Vec<Table>,
    /// The application's own `mq_message`, which is only ever read.
    pub foreign: Option<Table>,
}

pub const NOT_RELAYED: &str = "mq_message is the application's table, so its rows are not relayed; to change \
                               that, run `identity-uploader outbox adopt mq_message`";

impl Tables {
    pub fn find(db: &Db) -> Result<Self, Error> {
        db.transaction(Self::read)
    }

    pub fn read(tx: &mut Tx) -> Result<Self, Error> {
        let type_of = |column| {
            format!(
                "coalesce((SELECT quote_ident(typname) FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                           WHERE attrelid = outbox AND attname = '{column}'), 'text')"
            )
        };
        let sql = format!(
            "SELECT {}, {}, (SELECT count(*) = cardinality($1) FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                             WHERE indrelid = outbox AND relname = ANY ($1))
             FROM to_regclass('{SHARED_NAME}') outbox WHERE outbox IS NOT NULL",
            type_of("message_id"),
            type_of("content"),
        );
        let mut tables = Self { relayed: vec![Table::own()], foreign: None };
        if let Some(row) = tx.query(&sql, &[&INDEXES.map(|(name, _)| name).to_vec()])?.first() {
            let table = Table { name: SHARED_NAME, id_type: row.get(0), content_type: row.get(1) };
            if row.get(2) { tables.relayed.push(table) } else { tables.foreign = Some(table) }
        }
        Ok(tables)
    }
}
