//! Whose material is meant, and reading that from a list as people save it.

use std::collections::HashSet;
use std::io::Read;

use anyhow::{anyhow, bail, ensure};

use crate::db::Db;
use crate::ledger::verification;

const MAX_LINES: usize = 10_000;
const MAX_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct Subjects {
    pub usernames: Vec<String>,
    pub ids: Vec<String>,
    /// Lines that can mean two things: one person's name and another's id, or a name and a column's title.
    pub ambiguous: Vec<String>,
    /// For a command that does without the broker.
    pub skip_queues: bool,
}

impl Subjects {
    /// A line that is known neither as a name nor as an id is searched for as both.
    pub fn of_lines(db: &Db, lines: Vec<String>) -> anyhow::Result<Self> {
        let names = &db.table.names;
        let titles =
            ["username", "name", "certify_id", "certifyId", "id", "用户名", &names.username, &names.id];
        let has_title =
            lines.first().is_some_and(|line| titles.iter().any(|title| title.eq_ignore_ascii_case(line)));
        let people: HashSet<_> =
            verification::of_people(db, &lines)?.into_iter().map(|(index, _)| index).collect();
        let mut subjects = Self::default();
        for (index, (found, line)) in
            verification::find(db, lines.clone())?.into_iter().zip(lines).enumerate()
        {
            match (people.contains(&index), found.is_known()) {
                (false, false) if index == 0 && has_title => {}
                _ if index == 0 && has_title => subjects.ambiguous.push(line),
                (true, true) if found.username.as_ref().is_some_and(|name| *name != line) => {
                    subjects.ambiguous.push(line)
                }
                (true, _) => subjects.usernames.push(line),
                (false, true) => subjects.ids.push(line),
                (false, false) => {
                    subjects.usernames.push(line.clone());
                    subjects.ids.push(line);
                }
            }
        }
        Ok(subjects)
    }

    /// Those that were taken for ids alone.
    pub fn known_ids(&self) -> Vec<String> {
        let usernames: HashSet<_> = self.usernames.iter().collect();
        self.ids.iter().filter(|id| !usernames.contains(id)).cloned().collect()
    }
}

/// The distinct names or ids in a text or a one-column CSV, in order.
pub fn read_list(input: impl Read) -> anyhow::Result<Vec<String>> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 4 MiB; split it");
    let text = String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it as that"))?;
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut lines, mut seen) = (Vec::new(), HashSet::new());
    for record in reader.records() {
        let record = record?;
        let number = record.position().map_or(0, csv::Position::line);
        match Vec::from_iter(record.iter().map(str::trim).filter(|field| !field.is_empty()))[..] {
            [] => {}
            [name] if name.contains(['\n', '\0']) => bail!("line {number} has an open quote, or is not text"),
            [name] => lines.extend(seen.insert(name.to_owned()).then(|| name.to_owned())),
            _ => bail!("line {number} has several columns; keep one, and put a name with a comma in quotes"),
        }
        ensure!(lines.len() <= MAX_LINES, "it has more than {MAX_LINES} lines; split it");
    }
    ensure!(!lines.is_empty(), "it has no name or id");
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_save_it() {
        let list = "\u{feff}li\r\n\r\n  张 三\u{3000}\t\r\"a,\"\"b\"\"\",\nli\n \no'x\"y";
        assert_eq!(read_list(list.as_bytes()).unwrap(), ["li", "张 三", "a,\"b\"", "o'x\"y"]);
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        let many = String::from_iter((0..=MAX_LINES).map(|number| format!("{number}\n")));
        for (list, cause) in [
            (&b"li\nwang,7"[..], "line 2 has several columns"),
            (b"\"li\nwang\n", "line 1 has an open quote"),
            (b"\xff\xfel\0i\0", "not UTF-8"),
            (b"\n", "no name"),
            (many.as_bytes(), "more than 10000"),
        ] {
            assert!(read_list(list).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
