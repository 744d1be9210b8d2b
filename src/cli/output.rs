//! Results on standard output, as aligned text or as JSON, and the question before a deletion.

use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};
use unicode_width::UnicodeWidthStr;

use super::exit::Usage;
use crate::support::text::printable;

pub struct Output {
    json: bool,
    table: Table,
    /// The reader has gone. That is no error: work goes on, and the exit status stays true.
    pub closed: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, table: Table::default(), closed: false }
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.closed = true,
            result => result.context("cannot write the result")?,
        }
        Ok(())
    }

    /// Adds objects to one long table, which is never held whole.
    pub fn rows(&mut self, rows: &[impl Serialize]) -> anyhow::Result<()> {
        let (rows, mut text) = (Vec::from_iter(rows.iter().map(|row| json!(row))), String::new());
        if self.json {
            rows.iter().try_for_each(|row| writeln!(text, "{row}"))?;
        } else {
            self.table.render(&rows, "", &mut text);
        }
        self.bytes(text.as_bytes())
    }

    /// One long table, until it ends or the reader has gone.
    pub fn pages(
        &mut self,
        mut pages: impl Iterator<Item = Result<Vec<impl Serialize>, impl Into<anyhow::Error>>>,
    ) -> anyhow::Result<()> {
        while !self.closed
            && let Some(page) = pages.next()
        {
            self.rows(&page.map_err(Into::into)?)?;
        }
        Ok(())
    }

    /// One value that a script can take as it is, or with `--json` all of `record`.
    pub fn line_or_record(&mut self, line: &str, record: &impl Serialize) -> anyhow::Result<()> {
        if self.json { self.record(record) } else { self.bytes(format!("{line}\n").as_bytes()) }
    }

    /// What was done before work stopped, and then the reason why it did, if there is one.
    pub fn partial(
        &mut self,
        record: &impl Serialize,
        stopped_by: Option<anyhow::Error>,
    ) -> anyhow::Result<()> {
        self.record(record)?;
        stopped_by.map_or(Ok(()), Err)
    }

    /// One object: a line for each plain field, and an indented block for each other.
    pub fn record(&mut self, record: &impl Serialize) -> anyhow::Result<()> {
        let (record, mut text) = (json!(record), String::new());
        match &record {
            Value::Object(fields) if !self.json => {
                text += if self.table.widths.is_empty() { "" } else { "\n" };
                render_fields(fields, "", &mut text);
            }
            _ => writeln!(text, "{record}")?,
        }
        self.bytes(text.as_bytes())
    }
}

fn render_fields(fields: &Map<String, Value>, indent: &str, text: &mut String) {
    let width = fields.keys().map(|name| name.width()).max().unwrap_or(0);
    let deeper = format!("{indent}  ");
    for (name, value) in fields {
        let name = printable(name).replace('_', " ");
        match value {
            Value::Object(fields) => {
                text.extend([indent, &name, "\n"]);
                render_fields(fields, &deeper, text);
            }
            Value::Array(rows) if rows.first().is_some_and(Value::is_object) => {
                text.extend([indent, &name, "\n"]);
                Table::default().render(rows, &deeper, text);
            }
            _ => text.push_str(&format!("{indent}{name:width$}  {}\n", cell(value))),
        }
    }
}

#[derive(Default)]
struct Table {
    /// They only grow, so that later pages line up with earlier ones where they can.
    widths: Vec<usize>,
}

impl Table {
    fn render(&mut self, rows: &[Value], indent: &str, text: &mut String) {
        let objects = || rows.iter().filter_map(Value::as_object);
        let head = objects().next().filter(|_| self.widths.is_empty());
        let head = head.map(|first| first.keys().map(|name| name.to_uppercase()).collect());
        let lines: Vec<Vec<String>> =
            head.into_iter().chain(objects().map(|row| row.values().map(cell).collect())).collect();
        for line in &lines {
            self.widths.resize(self.widths.len().max(line.len()), 0);
            self.widths.iter_mut().zip(line).for_each(|(width, cell)| *width = cell.width().max(*width));
        }
        for line in &lines {
            text.push_str(indent);
            for (cell, width) in line.iter().zip(&self.widths) {
                text.push_str(cell);
                text.extend(std::iter::repeat_n(' ', width - cell.width() + 2));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(flag) => if *flag { "yes" } else { "no" }.into(),
        Value::String(text) => printable(text).into_owned(),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => printable(&other.to_string()).into_owned(),
    }
}

/// Goes on only after a yes, or with `--yes`.
pub fn confirm(question: &str, yes: bool) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    write!(io::stderr(), "{} [y/N] ", printable(question))?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 {
        writeln!(io::stderr())?;
        bail!(Usage("no answer, so nothing was changed; add --yes to go on without asking".into()));
    }
    if !matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
        bail!("nothing was changed");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_aligns_chinese_and_escapes_control_characters() {
        let mut text = String::new();
        Table::default().render(
            &[json!({"name": "张三丰", "n": 1}), json!({"name": "a\nb", "n": null})],
            "",
            &mut text,
        );
        assert_eq!(text, "NAME    N\n张三丰  1\na\\nb    -\n");
    }
}
