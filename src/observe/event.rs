//! A log record's message and fields, as text or as JSON. All escaping is done here.

use log::kv::{self, Key, VisitSource, VisitValue};
use serde_json::{Map, Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::support::text::{ascii_json, printable};

/// Their values are words of our own, or names that the configuration has checked, so they need no quotes.
const BARE: [&str; 7] = ["service", "job", "intake", "store", "version", "expires", "at"];

pub struct Event {
    message: String,
    fields: Map<String, Value>,
}

impl Event {
    pub fn of(record: &log::Record) -> Self {
        let mut event = Self { message: record.args().to_string(), fields: Map::new() };
        record.key_values().visit(&mut event).expect("neither visitor fails");
        event
    }

    /// What follows the time and the level.
    pub fn text(&self) -> String {
        let fields = self.fields.iter().map(|(key, value)| match value {
            Value::String(word) if BARE.contains(&key.as_str()) => format!(" {key}={word}"),
            Value::String(text) => format!(" {key}={text:?}"),
            number => format!(" {key}={number}"),
        });
        printable(&String::from_iter([self.message.clone()].into_iter().chain(fields))).into()
    }

    pub fn json(self, level: log::Level) -> String {
        let time = OffsetDateTime::now_utc().format(&Rfc3339).ok();
        let mut object =
            json!({ "time": time, "level": level.as_str().to_lowercase(), "message": self.message });
        self.fields.into_iter().for_each(|(key, value)| object[key] = value);
        ascii_json(&object)
    }
}

impl<'a> VisitSource<'a> for Event {
    fn visit_pair(&mut self, key: Key<'a>, value: kv::Value<'a>) -> Result<(), kv::Error> {
        let mut field = Field(None);
        value.visit(&mut field)?;
        self.fields.extend(field.0.map(|value| (key.to_string(), value)));
        Ok(())
    }
}

/// A number stays one, `None` is left out, and all else is text.
struct Field(Option<Value>);

impl VisitValue<'_> for Field {
    fn visit_any(&mut self, value: kv::Value) -> Result<(), kv::Error> {
        let number = value.to_i64().map(Value::from).or(value.to_f64().map(Value::from));
        self.0 = Some(number.unwrap_or_else(|| value.to_string().into()));
        Ok(())
    }

    fn visit_null(&mut self) -> Result<(), kv::Error> {
        Ok(())
    }
}
