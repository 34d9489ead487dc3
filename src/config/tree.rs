//! Merges the file and the environment into one tree, in which every number is still its text.

use std::collections::BTreeMap;
use std::path::Path;

use config::{Source, Value, ValueKind};
use toml::de::{DeTable, DeValue};

use super::{ConfigError, Places};
use crate::setting::Invalid;
use crate::setting::table::Table;

/// The environment variables, by name.
pub(super) type Environment = BTreeMap<String, String>;

/// The prefix of the variables that override keys, as in `AFTERWRITE__LOG__LEVEL`.
const PREFIX: &str = "AFTERWRITE";
/// The most levels of keys that a variable's name is split into.
const MAX_DEPTH: usize = 8;

/// Parses the file's text, expands `${VAR}`, and applies the overriding variables.
pub(super) fn read(
    path: &Path,
    text: &str,
    environment: &Environment,
) -> Result<(Table, Places), ConfigError> {
    let line_starts: Vec<_> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    let mut reader = TreeReader { line_starts, environment, places: Places::new(path) };
    // The library's own message would quote the line, secrets and all.
    let document = DeTable::parse(text).map_err(|error| {
        let line = reader.line(error.span().unwrap_or_default().start);
        ConfigError(format!("{}:{line}: not valid TOML: {}", path.display(), error.message()))
    })?;
    match reader.table(document.get_ref(), &[]).and_then(|tree| reader.override_keys(tree)) {
        Ok(tree) => Ok((tree, reader.places)),
        Err(invalid) => Err(reader.places.locate(&invalid)),
    }
}

/// Whether the keys of the table at `path` are the user's own names, which keep their letter case.
pub(super) fn holds_names(path: &[&str]) -> bool {
    matches!(
        path,
        ["sources" | "sinks" | "triggers" | "streams" | "users"]
            | [_, _, "headers" | "headers_file" | "with" | "overrides" | "grants" | "select"]
            | [_, _, "overrides", _]
            | [_, _, "alert", "labels" | "annotations"]
    )
}

/// Converts parsed TOML to a tree, and notes where each key was set.
struct TreeReader<'a> {
    /// The byte offset of each line but the first.
    line_starts: Vec<usize>,
    environment: &'a Environment,
    places: Places,
}

impl TreeReader<'_> {
    /// Returns the number of the line that holds a byte offset, counted from 1.
    fn line(&self, offset: usize) -> usize {
        1 + self.line_starts.partition_point(|start| *start <= offset)
    }

    fn table(&mut self, table: &DeTable<'_>, path: &[&str]) -> Result<Table, Invalid> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut converted = Table::new();
        for (key, value) in entries {
            let name =
                if holds_names(path) { key.get_ref().to_string() } else { key.get_ref().to_lowercase() };
            let path = [path, &[&name]].concat();
            self.places.set_line(&path.join("."), self.line(key.span().start));
            if converted.insert(name.clone(), self.value(value.get_ref(), &path)?).is_some() {
                return Err(Invalid::new(&path.join("."), "is set twice, in different letter case"));
            }
        }
        Ok(converted)
    }

    fn value(&mut self, value: &DeValue<'_>, path: &[&str]) -> Result<Value, Invalid> {
        let invalid = |problem: String| Invalid::new(&path.join("."), problem);
        Ok(match value {
            DeValue::String(text) => {
                let expanded = expand(text, self.environment).map_err(invalid)?;
                // A variable may hold a secret. So where one has gone into a trigger's own text, the value
                // gets an origin, which keeps it from being shown.
                let is_own_text = matches!(
                    path,
                    ["triggers", _, "with" | "overrides", _, ..] | ["triggers", _, "alert", _, _]
                );
                let origin = match path {
                    _ if expanded == **text => None,
                    // A sink finds the secrets in its templates by comparing them with what was written.
                    ["sinks", _, "body" | "envelope"] => Some(text.to_string()),
                    _ => is_own_text.then(|| String::from("the environment")),
                };
                Value::new(origin.as_ref(), expanded)
            }
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_err(|cause| invalid(cause.to_string()))?
                .to_string()
                .into(),
            DeValue::Float(number) => number.as_str().into(),
            DeValue::Boolean(flag) => (*flag).into(),
            DeValue::Datetime(time) => time.to_string().into(),
            DeValue::Array(items) => items
                .iter()
                .map(|item| self.value(item.get_ref(), path))
                .collect::<Result<Vec<_>, _>>()?
                .into(),
            DeValue::Table(table) => self.table(table, path)?.into(),
        })
    }

    /// Applies the `AFTERWRITE__…` variables to the tree.
    fn override_keys(&mut self, mut tree: Table) -> Result<Table, Invalid> {
        let variables = self.environment.clone().into_iter().collect();
        let source = config::Environment::with_prefix(PREFIX).separator("__").source(Some(variables));
        for (key, value) in source.collect().map_err(|cause| Invalid::new("", cause))? {
            let variable = format!("{PREFIX}__{}", key.replace('.', "__").to_uppercase());
            let path: Vec<_> = key.splitn(MAX_DEPTH, '.').collect();
            self.set(&mut tree, "", &path, value, &variable);
        }
        Ok(tree)
    }

    /// Sets the key at `path` to a variable's value. A variable's name has neither letter case nor hyphens,
    /// so `MY_HOOK` also matches an existing key `my-Hook`.
    fn set(&mut self, table: &mut Table, above: &str, path: &[&str], value: Value, variable: &str) {
        let Some((wanted, below)) = path.split_first() else { return };
        let folded = |name: &str| name.to_lowercase().replace(['-', '.', ' '], "_");
        let similar = || table.keys().find(|name| folded(name) == folded(wanted));
        let existing = table.get_key_value(*wanted).map(|(name, _)| name).or_else(similar);
        let name = existing.map_or(*wanted, String::as_str).to_owned();
        let key = format!("{above}{name}");
        let slot = table.entry(name).or_default();
        if !below.is_empty()
            && let ValueKind::Table(inner) = &mut slot.kind
        {
            self.set(inner, &format!("{key}."), below, value, variable);
            return;
        }
        self.places.set(&key, variable.into());
        *slot = if below.is_empty() {
            value
        } else {
            let mut inner = Table::new();
            self.set(&mut inner, &format!("{key}."), below, value, variable);
            inner.into()
        };
    }
}

/// Replaces each `${VAR}`. `$${` stands for `${` itself.
fn expand(mut text: &str, environment: &Environment) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let reference = after.split_once('}').filter(|(name, _)| is_name(name));
        let (name, rest) = reference
            .ok_or("`${` starts a variable such as ${NAME}; write `$${` for the characters themselves")?;
        expanded.push_str(environment.get(name).ok_or_else(|| {
            format!("the environment variable {name} is not set; set it where afterwrite is started")
        })?);
        text = rest;
    }
    Ok(expanded + text)
}
