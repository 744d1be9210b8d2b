//! Statements whose parameters carry their own types.
//!
//! Such a statement needs no prepare step: it takes one round trip, and works behind PgBouncer.

use std::time::SystemTime;

use postgres::types::{ToSql, Type};
use postgres::{Client, Row};

use super::{BATCH_BYTES, Error};

/// A connection, as a rule in an open transaction.
pub struct Tx<'a>(pub(super) &'a mut Client);

impl Tx<'_> {
    pub(super) fn query(&mut self, sql: &str, params: &[&dyn Param]) -> Result<Vec<Row>, Error> {
        Ok(self.0.query_typed(sql, &typed(params))?)
    }

    pub(super) fn query_one(&mut self, sql: &str, params: &[&dyn Param]) -> Result<Row, Error> {
        Ok(self.0.query_typed_one(sql, &typed(params))?)
    }

    /// Returns how many rows were changed.
    pub(super) fn execute(&mut self, sql: &str, params: &[&dyn Param]) -> Result<u64, Error> {
        Ok(self.0.execute_typed(sql, &typed(params))?)
    }

    /// Lifts the short lock timeout, which is there for batches of messages. The deadline stays.
    pub(super) fn wait_for_locks(&mut self) -> Result<(), Error> {
        self.script("SET LOCAL lock_timeout = 0")
    }

    pub(super) fn script(&mut self, sql: &str) -> Result<(), Error> {
        Ok(self.0.batch_execute(sql)?)
    }
}

/// One field of each item, as an array for `unnest`.
pub fn column<'a, T, V>(items: &'a [T], field: impl Fn(&'a T) -> V) -> Vec<V> {
    items.iter().map(field).collect()
}

/// SQL for the first of `rows`, in `order`, whose `size` fits one batch. The first row always does.
pub fn one_batch(rows: &str, size: &str, order: &str) -> String {
    format!(
        "(SELECT * FROM (SELECT *, sum({size}) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - {size} AS before
                         FROM {rows}) sized
          WHERE before < {BATCH_BYTES}) batch"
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
