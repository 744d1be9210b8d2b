//! `[table]`: the names of the application's table and its columns.

use super::file;
use super::problem::{Problem, Problems};
use super::values::Expanded;

/// Each name is exactly as PostgreSQL's catalog has it.
#[derive(Clone)]
pub struct TableConfig {
    /// Without it, the table is looked for in the search path.
    pub schema: Option<String>,
    pub name: String,
    pub id: String,
    pub username: String,
    pub url: String,
    /// The table need not have these two.
    pub updated_at: String,
    pub created_at: String,
}

impl TableConfig {
    pub(super) fn resolve(raw: file::Table, problems: &mut Problems) -> Self {
        let mut name = |key: &str, given: Option<Expanded>| {
            let Expanded(name) = given?;
            // PostgreSQL would cut a longer name, and `$$` would end the text of a function.
            if !(1..=63).contains(&name.len()) || name.contains('\0') || name.contains("$$") {
                problems
                    .add(Problem::new(format!("table.{key}"), "write a name of 1 to 63 bytes, with no $$"));
            }
            Some(name)
        };
        let default = Self::default();
        Self {
            schema: name("schema", raw.schema),
            name: name("name", raw.name).unwrap_or(default.name),
            id: name("id_column", raw.id_column).unwrap_or(default.id),
            username: name("username_column", raw.username_column).unwrap_or(default.username),
            url: name("url_column", raw.url_column).unwrap_or(default.url),
            updated_at: name("updated_at_column", raw.updated_at_column).unwrap_or(default.updated_at),
            created_at: name("created_at_column", raw.created_at_column).unwrap_or(default.created_at),
        }
    }
}

impl Default for TableConfig {
    fn default() -> Self {
        Self {
            schema: None,
            name: "identity_verification".into(),
            id: "certify_id".into(),
            username: "username".into(),
            url: "material_info_url".into(),
            updated_at: "updated_at".into(),
            created_at: "created_at".into(),
        }
    }
}
