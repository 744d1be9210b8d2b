//! Statements whose parameters carry their own types.
//!
//! Such a statement needs no prepare step: it takes one round trip, and works behind PgBouncer.

use std::time::SystemTime;

use postgres::types::{ToSql, Type};
use postgres::{Client, Row};

use super::deadline::{Deadline, server_patience};
use super::error::Error;
use crate::message::keyring::Keyring;
use crate::support::timer;

pub const SHORT_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = 500";

/// A connection, as a rule in an open transaction.
pub struct Tx<'a> {
    pub(super) client: &'a mut Client,
    pub(super) deadline: &'a Deadline,
    pub keyring: &'a Keyring,
    /// A comment that goes before each query, by which it can be found on the server.
    pub(super) tag: &'a str,
}

impl<'a> Tx<'a> {
    pub fn new(client: &'a mut Client, deadline: &'a Deadline, keyring: &'a Keyring) -> Self {
        Self { client, deadline, keyring, tag: "" }
    }

    /// Gives the rest of the transaction the time to move this many bytes across a thin line.
    pub fn allow_for(&mut self, bytes: usize) -> Result<(), Error> {
        self.deadline.extend_for(bytes)?;
        self.script(&server_patience(self.deadline.timeout, self.deadline.bytes()))
    }

    /// Gives the rest of the transaction the time to read a large table from a slow disk.
    pub fn allow_for_a_scan(&mut self) -> Result<(), Error> {
        self.deadline.extend_to_the_longest()?;
        self.script(&format!("SET LOCAL statement_timeout = {}", timer::LONGEST.as_millis()))
    }

    pub fn query(&mut self, sql: &str, params: &[&dyn Param]) -> Result<Vec<Row>, Error> {
        Ok(self.client.query_typed(&[self.tag, sql].concat(), &typed(params))?)
    }

    pub fn query_one(&mut self, sql: &str, params: &[&dyn Param]) -> Result<Row, Error> {
        Ok(self.client.query_typed_one(sql, &typed(params))?)
    }

    /// Returns how many rows were changed.
    pub fn execute(&mut self, sql: &str, params: &[&dyn Param]) -> Result<u64, Error> {
        Ok(self.client.execute_typed(sql, &typed(params))?)
    }

    /// `text` as a held message's label has it, which differs if the database's encoding lacks a character.
    pub fn as_stored(&mut self, text: Option<&str>) -> Result<Option<String>, Error> {
        match text {
            None => Ok(None),
            Some(text) => {
                Ok(self.query_one("SELECT identity_uploader_text($1)", &[&text.as_bytes()])?.get(0))
            }
        }
    }

    /// Lifts the short lock timeout, which is there for batches of messages. The deadline stays.
    pub fn wait_for_locks(&mut self) -> Result<(), Error> {
        self.script("SET LOCAL lock_timeout = 0")
    }

    pub fn limit_lock_waits(&mut self) -> Result<(), Error> {
        self.script(SHORT_LOCK_TIMEOUT)
    }

    pub fn script(&mut self, sql: &str) -> Result<(), Error> {
        Ok(self.client.batch_execute(sql)?)
    }
}

/// One field of each item, as an array for `unnest`.
pub fn column<'a, T, V>(items: &'a [T], field: impl Fn(&'a T) -> V) -> Vec<V> {
    items.iter().map(field).collect()
}

/// SQL for the first of `rows`, in `order`, whose `size` fits `max_bytes`. The first row always does.
pub fn one_batch(rows: &str, size: &str, order: &str, max_bytes: usize) -> String {
    format!(
        "(SELECT * FROM (SELECT *, sum({size}) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - {size} AS before
                         FROM {rows}) sized
          WHERE before = 0 OR before + {size} <= {max_bytes}) batch"
    )
}

fn typed<'a>(params: &[&'a dyn Param]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    params.iter().map(|param| (*param as &(dyn ToSql + Sync), param.sql_type())).collect()
}

pub trait Param: ToSql + Sync {
    fn sql_type(&self) -> Type;
}

pub trait Scalar: ToSql + Sync {
    const ONE: Type;
    const MANY: Type;
}

macro_rules! scalars {
    ($($rust:ty => $one:ident $many:ident,)*) => {$(
        impl Scalar for $rust {
            const ONE: Type = Type::$one;
            const MANY: Type = Type::$many;
        }
    )*};
}

// Against a `char(n)` column, `varchar` can use an index where `text` cannot.
scalars! {
    &str => VARCHAR VARCHAR_ARRAY,
    String => VARCHAR VARCHAR_ARRAY,
    &[u8] => BYTEA BYTEA_ARRAY,
    bool => BOOL BOOL_ARRAY,
    i32 => INT4 INT4_ARRAY,
    i64 => INT8 INT8_ARRAY,
    f64 => FLOAT8 FLOAT8_ARRAY,
    SystemTime => TIMESTAMPTZ TIMESTAMPTZ_ARRAY,
}

impl<T: Scalar> Scalar for Option<T> {
    const ONE: Type = T::ONE;
    const MANY: Type = T::MANY;
}

impl<T: Scalar> Param for T {
    fn sql_type(&self) -> Type {
        T::ONE
    }
}

impl<T: Scalar> Param for Vec<T> {
    fn sql_type(&self) -> Type {
        T::MANY
    }
}
