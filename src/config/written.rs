//! A trigger's table as it was written, for SHOW CREATE TRIGGER.

use config::{Value, ValueKind};

use super::Trigger;
use crate::setting::table::Table;
use crate::setting::{MASK, shown};

/// The keys that a statement has clauses for.
const CLAUSES: [&str; 4] = ["path", "exclude", "event", "script"];

/// Lists a trigger's settings as a statement's attributes, with secrets masked.
pub(super) fn attributes_of(table: &Table) -> Vec<(String, String)> {
    let mut attributes = Vec::new();
    for (key, value) in table.iter().filter(|(key, _)| !CLAUSES.contains(&key.as_str())) {
        flatten(key.clone(), key, value, &mut attributes);
    }
    // Beside a script, only `protocol` shows that `endpoint` is not one of the script's own attributes.
    if table.contains_key("script") && table.contains_key("endpoint") && !table.contains_key("protocol") {
        attributes.push(("protocol".into(), "http".into()));
    }
    attributes
}

/// Adds the settings at and below `key`, whose last part is `name`.
fn flatten(key: String, name: &str, value: &Value, attributes: &mut Vec<(String, String)>) {
    let text = match &value.kind {
        ValueKind::Table(table) => {
            for (name, value) in table {
                flatten(format!("{key}.{name}"), name, value, attributes);
            }
            return;
        }
        ValueKind::Array(items) => Vec::from_iter(items.iter().map(Value::to_string)).join(", "),
        _ => value.to_string(),
    };
    let is_from_a_variable = value.origin().is_some() && key.contains('.');
    let value = match shown(name, &text) {
        _ if is_from_a_variable => MASK.into(),
        // What is left of an address must not pass for all of it.
        start if start != text && start != MASK => format!("{start}/{MASK}"),
        shown => shown.into_owned(),
    };
    attributes.push((key, value));
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Trigger {
    /// Returns a setting as it was written, with secrets masked. A dot leads into a table, as in `alert.when`.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.written.iter().find(|(own, _)| own == key).map(|(_, value)| value.as_str())
    }

    /// Iterates over the settings that say what the trigger's rules do, as they were written.
    pub fn logic_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        const KEYS: [&str; 7] = ["where", "group_by", "window", "having", "select", "into", "alert"];
        let settings = self.written.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        settings.filter(|(key, _)| key.split('.').next().is_some_and(|first| KEYS.contains(&first)))
    }

    /// Returns the statement that would make this trigger, but for its secrets.
    pub fn statement(&self) -> String {
        let name = &self.logic.name;
        let is_word = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|one| one.is_ascii_alphanumeric() || one == '_')
            && !name.eq_ignore_ascii_case("if");
        let name = if is_word { name.clone() } else { format!("`{}`", name.replace('`', "``")) };
        let event = if self.is_before { "BEFORE" } else { "AFTER" };
        let mut text = format!("CREATE TRIGGER {name} {event} INSERT ON {}", self.selector.path);
        if let Some(script) = &self.logic.script {
            // A statement takes a name with neither a folder nor a script's ending for a Java class.
            let folder = if super::statements::is_script_name(&script.name) { "" } else { "./" };
            text += &format!(" AS {}", quoted(&format!("{folder}{}", script.name)));
        }
        let attributes =
            self.written.iter().map(|(key, value)| format!("  {} = {}", quoted(key), quoted(value)));
        format!("{text} WITH (\n{}\n);", Vec::from_iter(attributes).join(",\n"))
    }
}
