//! Shows answers to people.

use std::io::{self, Write};

use comfy_table::{ContentArrangement, Table, presets};
use serde::Serialize;
use serde_json::Value as Json;

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

pub fn warning(text: &str) -> io::Result<()> {
    writeln!(io::stderr(), "warning: {}", harmless(text))
}

/// Names and payloads come from devices, and must not steer the terminal.
pub fn harmless(text: &str) -> String {
    let is_plain = |c: char| !c.is_control() || matches!(c, '\n' | '\t');
    text.chars().flat_map(|c| if is_plain(c) { vec![c] } else { c.escape_default().collect() }).collect()
}

/// Each row is an object with the columns as its keys. A column that is empty throughout is left out.
pub fn table(columns: &[impl AsRef<str>], rows: &[Json]) -> io::Result<()> {
    let cell_of = |row: &Json, column: &str| row.get(column).map(cell).unwrap_or_default();
    let is_used = |column: &&str| rows.is_empty() || rows.iter().any(|row| !cell_of(row, column).is_empty());
    let (columns, mut table) =
        (Vec::from_iter(columns.iter().map(AsRef::as_ref).filter(is_used)), Table::new());
    table.load_style(presets::UTF8_FULL_CONDENSED).set_header(&columns);
    table.add_rows(
        rows.iter()
            .map(|row| columns.iter().map(|column| harmless(&cell_of(row, column))).collect::<Vec<_>>()),
    );
    if let Ok(size @ rustix::termios::Winsize { ws_col: 1.., .. }) =
        rustix::termios::tcgetwinsize(io::stdout())
    {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(size.ws_col);
    }
    writeln!(io::stdout(), "{table}")
}

fn cell(value: &Json) -> String {
    match value {
        Json::Null => String::new(),
        Json::String(text) => text.clone(),
        Json::Array(items) => Vec::from_iter(items.iter().map(cell)).join(", "),
        Json::Object(members) => {
            Vec::from_iter(members.iter().map(|(key, value)| format!("{key}={}", cell(value)))).join("\n")
        }
        other => other.to_string(),
    }
}
