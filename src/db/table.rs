//! The application's table: its names, what the worker needs of it, and how it differs between applications.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};

use super::columns::{self, Column};
use super::error::Error;
use super::sql::Tx;
use crate::config::table::TableConfig;

pub struct Table {
    pub names: TableConfig,
    /// What [`Self::sql`] puts in the place of each word in braces.
    quoted: [(&'static str, String); 7],
}

/// What was found of the table when it was last looked at.
pub struct Shape {
    pub table: Arc<Table>,
    pub id_type: IdType,
    pub has_updated_at: bool,
    /// `updated_at` is a date or a time.
    pub has_times: bool,
    /// `created_at` exists, and is a date or a time.
    pub has_ages: bool,
    /// The column is `NOT NULL`, so a row without a URL has an empty one.
    pub url_is_required: bool,
    /// The usernames are `citext`.
    pub names_ignore_case: bool,
    /// A policy decides which rows this role sees and updates.
    pub has_row_security: bool,
}

/// The type that an id is given before it is compared, so that the column's index serves.
#[derive(Clone, PartialEq, Debug)]
pub enum IdType {
    /// With its name, which is not `varchar` for `citext`.
    Text(String),
    Uuid,
    Integer,
    Numeric,
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Table {
    pub fn new(names: &TableConfig) -> Arc<Self> {
        let table =
            Vec::from_iter(names.schema.iter().chain([&names.name]).map(|name| quote(name))).join(".");
        let [id, username, url, updated_at] =
            [&names.id, &names.username, &names.url, &names.updated_at].map(|name| quote(name));
        let all = [&*table, &id, &username, &url, &updated_at].concat();
        let fingerprint = hex::encode(&digest(&SHA256, all.as_bytes()).as_ref()[..6]);
        let quoted = [
            ("table}", table),
            ("id}", id),
            ("username}", username),
            ("url}", url),
            ("updated_at}", updated_at),
            ("created_at}", quote(&names.created_at)),
            ("fingerprint}", fingerprint),
        ];
        Arc::new(Self { names: names.clone(), quoted })
    }

    /// Fills in `{table}`, `{id}`, `{username}`, `{url}`, `{updated_at}` and `{created_at}`, and a `{fingerprint}`
    /// of those that a message needs.
    pub fn sql(&self, template: &str) -> String {
        let mut parts = template.split('{');
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |sql, part| {
            match self.quoted.iter().find_map(|(word, name)| Some((name, part.strip_prefix(word)?))) {
                Some((name, rest)) => sql + name + rest,
                None => sql + "{" + part,
            }
        })
    }

    /// Empty if there is no such table.
    pub fn columns(&self, tx: &mut Tx) -> Result<Vec<Column>, Error> {
        columns::of(tx, &self.sql("{table}"))
    }

    /// Fails, with the cause, if the worker cannot use the table.
    pub fn shape(self: &Arc<Self>, tx: &mut Tx) -> Result<Shape, Error> {
        let columns = self.columns(tx)?;
        let id_type = self.judge(&columns).map_err(Error::Unfit)?;
        let updated_at = columns::find(&columns, &self.names.updated_at);
        Ok(Shape {
            table: self.clone(),
            id_type,
            has_updated_at: updated_at.is_some(),
            has_times: updated_at.is_some_and(|column| column.type_name.starts_with("timestamp")),
            has_ages: columns::find(&columns, &self.names.created_at).is_some_and(|column| {
                column.type_name.starts_with("timestamp") || column.type_name == "date"
            }),
            url_is_required: columns::find(&columns, &self.names.url)
                .is_some_and(|column| column.is_required),
            names_ignore_case: columns::find(&columns, &self.names.username)
                .is_some_and(|column| column.type_name.ends_with("citext")),
            has_row_security: tx
                .query_one("SELECT row_security_active($1::text)", &[&self.sql("{table}")])?
                .get(0),
        })
    }

    /// The type of the id, or why the worker cannot use a table with these columns, and what to do.
    pub fn judge(&self, columns: &[Column]) -> Result<IdType, String> {
        if columns.is_empty() {
            return Err(format!(
                "{self} does not exist; name the application's database in postgres.url, and check its \
                 currentSchema, the role's search_path, and the names under [table]"
            ));
        }
        let column = |name: &str| {
            let missing =
                || format!("{self} lacks {name}; have the application add it, or name another under [table]");
            columns::find(columns, name).ok_or_else(missing)
        };
        let unfit = |column: &Column, types| {
            format!("{self}.{} is {}; it must be {types}", column.name, column.type_name)
        };
        // The username is only read, and any type can be read as text.
        column(&self.names.username)?;
        let (id, url) = (column(&self.names.id)?, column(&self.names.url)?);
        match &*id.type_name {
            _ if url.category != "S" => Err(unfit(url, "text or varchar")),
            "uuid" => Ok(IdType::Uuid),
            "smallint" | "integer" | "bigint" => Ok(IdType::Integer),
            "numeric" => Ok(IdType::Numeric),
            name if name.ends_with("citext") => Ok(IdType::Text(name.into())),
            _ if id.category == "S" => Ok(IdType::Text("varchar".into())),
            _ => Err(unfit(id, "text, a uuid or a whole number")),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.names.schema.iter().try_for_each(|schema| write!(formatter, "{schema}."))?;
        formatter.write_str(&self.names.name)
    }
}

impl Shape {
    /// As [`Table::sql`], and with `{id_type}` too.
    pub fn sql(&self, template: &str) -> String {
        let id_type = match &self.id_type {
            IdType::Text(name) => name,
            IdType::Uuid => "uuid",
            IdType::Integer => "bigint",
            IdType::Numeric => "numeric",
        };
        self.table.sql(&template.replace("{id_type}", id_type))
    }

    /// SQL for a username in the form in which names are compared. An index serves only this very form.
    pub fn comparable_name(&self, name: &str) -> String {
        let case = if self.names_ignore_case { "lower" } else { "" };
        format!("{case}({name}::text)")
    }

    /// An id as text that can be cast to `{id_type}`. `None` if no row can have it.
    pub fn row_id<'a>(&self, certify_id: &'a str) -> Option<&'a str> {
        self.id_type.admits(certify_id).then_some(certify_id)
    }
}

impl IdType {
    /// A uuid or a number has many spellings. This is the one that its row, and so the ledger, has.
    pub fn spelling(&self, id: String) -> String {
        match self {
            Self::Uuid if self.admits(&id) => {
                let hex = id.replace('-', "").to_ascii_lowercase();
                [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
            }
            Self::Integer | Self::Numeric => id.parse::<i128>().map_or(id, |number| number.to_string()),
            _ => id,
        }
    }

    fn admits(&self, id: &str) -> bool {
        let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
        match self {
            Self::Text(_) => !id.contains('\0'),
            Self::Uuid => {
                id.split('-').all(is_hex)
                    && matches!(Vec::from_iter(id.split('-').map(str::len))[..], [32] | [8, 4, 4, 4, 12])
            }
            Self::Integer => id.parse::<i64>().is_ok(),
            Self::Numeric => (id.trim_prefix('-').splitn(2, '.'))
                .all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_quoted_and_never_filled_in_again() {
        let names =
            TableConfig { schema: Some("a\"; --".into()), name: "{id}".into(), ..TableConfig::default() };
        assert_eq!(
            Table::new(&names).sql("SELECT {id}, '{}' FROM {table}"),
            r#"SELECT "certify_id", '{}' FROM "a""; --"."{id}""#
        );
    }

    #[test]
    fn only_an_id_that_can_be_cast_is_looked_for() {
        let uuid = "0b9f7c52-3c1e-4d7a-9a55-6F0C2D8E41AA";
        for (id_type, good, bad) in [
            (IdType::Uuid, [uuid, &uuid.replace('-', "")], [&uuid[1..], &uuid.replace('b', "x")]),
            (IdType::Integer, ["-7", "007"], ["9223372036854775808", "7 "]),
            (IdType::Numeric, ["9223372036854775808", "-7.00"], ["", "NaN"]),
        ] {
            assert!(
                good.iter().all(|id| id_type.admits(id)) && !bad.iter().any(|id| id_type.admits(id)),
                "{id_type:?}"
            );
        }
    }
}
