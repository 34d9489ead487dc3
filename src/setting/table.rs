//! Deserializes tables of settings, with errors that name the key and quote no secret.

use std::collections::BTreeMap;

use config::{ConfigError, Value, ValueKind};
use serde::de::DeserializeOwned;

use super::{FilePath, Invalid, suggest};

/// A table of the file, or the options of a statement.
pub type Table = config::Map<String, Value>;

/// The keys that can hold secrets. Each can also be read from a file, under its name with `_file` appended.
pub const SECRETS: [&str; 13] = [
    "password",
    "password_hash",
    "token",
    "token_hash",
    "bearer_token",
    "endpoint",
    "endpoints",
    "url",
    "headers",
    "properties",
    "schema_registry",
    "signing_secret",
    "client_secret",
];
const MAX_NAME_LEN: usize = 256;

/// Deserializes a table.
pub fn typed<T: DeserializeOwned>(table: Table) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(Value::from(table)).map_err(|error| {
        let key = error.path().to_string();
        Invalid::new(key.trim_matches('.'), reword(error.inner()))
    })
}

/// Deserializes the keys that `P` has, and passes the result and the rest of the table to `read`. If `read`
/// meets an unknown key, the keys of `P` are among the suggestions.
pub fn typed_part<P: DeserializeOwned, T>(
    table: Table,
    read: impl FnOnce(P, Table) -> Result<T, Invalid>,
) -> Result<T, Invalid> {
    let keys = super::key_names::<P>();
    let (part, rest) = table.into_iter().partition(|(key, _)| keys.contains(&key.as_str()));
    let part = typed(part).map_err(|invalid| blaming_a_typo(invalid, &rest))?;
    read(part, rest).map_err(|invalid| also_suggesting(invalid, keys))
}

/// Turns the error for a missing key into one for the key among `others` that is a misspelling of it.
fn blaming_a_typo(invalid: Invalid, others: &Table) -> Invalid {
    let missing = invalid.problem.strip_suffix("` is missing").and_then(|start| start.strip_prefix('`'));
    let Some(missing) = missing.filter(|_| invalid.key.is_empty()) else { return invalid };
    let is_typo = |key: &&String| key.len() <= MAX_NAME_LEN && strsim::damerau_levenshtein(key, missing) == 1;
    match others.keys().find(is_typo) {
        Some(key) => Invalid::new(key, format!("unknown key; did you mean `{missing}`?")),
        None => invalid,
    }
}

/// Adds `keys`, which were taken out of the table earlier, to the suggestions in an "unknown key" error.
pub fn also_suggesting(invalid: Invalid, keys: &[&str]) -> Invalid {
    if invalid.key.contains('.') {
        return invalid;
    }
    let Some(ending) = invalid.problem.strip_prefix("unknown key") else { return invalid };
    let offered = ending.strip_prefix("; expected one of: ").or(ending.split('`').nth(1));
    let known = offered.into_iter().flat_map(|offered| offered.split(", ")).chain(keys.iter().copied());
    Invalid::new(&invalid.key, format!("unknown key{}", suggest(&invalid.key, known)))
}

/// Rewords an error of the `config` crate, whose own messages quote values that may be secrets.
fn reword(error: &ConfigError) -> String {
    let message = match error {
        ConfigError::At { error, .. } => return reword(error),
        ConfigError::Type { expected, .. } => return format!("expected {expected}"),
        ConfigError::NotFound(key) => {
            return format!("`{}` is missing", key.rsplit('.').next().unwrap_or(key));
        }
        other => other.to_string(),
    };
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        format!("unknown key{}", suggest(quoted.next().unwrap_or_default(), quoted))
    } else if message.starts_with("unknown variant") {
        format!("unknown value{}", suggest(quoted.next().unwrap_or_default(), quoted))
    } else if message.starts_with("invalid ")
        && let Some((_, expected)) = message.rsplit_once(", expected ")
    {
        let is_table = expected.starts_with("struct ") || expected == "a map";
        format!("expected {}", if is_table { "a table" } else { expected })
    } else {
        message
    }
}

/// Takes out the key that says which of the `types` a table has. `name_of` gives a type's name.
pub fn take_type<T: Copy>(
    table: &mut Table,
    key: &str,
    types: &[T],
    name_of: impl Fn(T) -> &'static str,
) -> Result<T, Invalid> {
    let Some(value) = table.shift_remove(key) else {
        let names = Vec::from_iter(types.iter().copied().map(name_of));
        return Err(Invalid::new("", format!("`{key}` is missing; it is one of: {}", names.join(", "))));
    };
    find_type(key, &value.into_string().unwrap_or_default(), types, name_of)
}

/// Finds the type that a key names, in any letter case.
pub fn find_type<T: Copy>(
    key: &str,
    given: &str,
    types: &[T],
    name_of: impl Fn(T) -> &'static str,
) -> Result<T, Invalid> {
    let found = types.iter().copied().find(|one| name_of(*one).eq_ignore_ascii_case(given));
    found.ok_or_else(|| {
        Invalid::new(key, format!("unknown value{}", suggest(given, types.iter().map(|one| name_of(*one)))))
    })
}

/// Takes out a section such as `[sinks.NAME]`, and reads each of its tables.
pub fn named_tables<T>(
    tree: &mut Table,
    section: &str,
    read: impl Fn(Table) -> Result<T, Invalid>,
) -> Result<BTreeMap<String, T>, Invalid> {
    let not_tables =
        |key: &str| Invalid::new(key, format!("expected tables with names, such as [{section}.NAME]"));
    let tables =
        tree.shift_remove(section).map(Value::into_table).transpose().map_err(|_| not_tables(section))?;
    let read_one = |(name, table): (String, Value)| {
        let key = format!("{section}.{name}");
        check_name(&name).map_err(|invalid| invalid.under(&key))?;
        let table = table.into_table().map_err(|_| not_tables(&key))?;
        Ok((name, with_secret_files(table).and_then(&read).map_err(|invalid| invalid.under(&key))?))
    };
    tables.into_iter().flatten().map(read_one).collect()
}

/// Checks the name of a source, sink, trigger, stream or user.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    if name.is_empty() || name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
        return Err(Invalid::new(
            "",
            format!("a name has 1 to {MAX_NAME_LEN} bytes and no control characters"),
        ));
    }
    Ok(())
}

/// Replaces each `<secret>_file` key with the secret that its file holds.
fn with_secret_files(mut table: Table) -> Result<Table, Invalid> {
    for secret in SECRETS {
        let file_key = format!("{secret}_file");
        let Some(files) = table.shift_remove(&file_key) else { continue };
        let slot = table.entry(secret.into()).or_default();
        fill_from_files(slot, files).map_err(|problem| Invalid::new(&file_key, problem))?;
    }
    if let Some(Value { kind: ValueKind::Table(login), .. }) = table.get_mut("oauth2") {
        *login = with_secret_files(std::mem::take(login)).map_err(|invalid| invalid.under("oauth2"))?;
    }
    Ok(table)
}

/// Fills `slot` with a file's text. `files` is a path, or a table of paths for a table of secrets.
fn fill_from_files(slot: &mut Value, files: Value) -> Result<(), String> {
    match (&mut slot.kind, files.kind) {
        (ValueKind::Nil, ValueKind::String(path)) => {
            *slot = FilePath::try_from(path)?.read_text()?.trim_end_matches(['\r', '\n']).into();
            Ok(())
        }
        (ValueKind::Nil, files @ ValueKind::Table(_)) => {
            *slot = Table::new().into();
            fill_from_files(slot, Value::new(None, files))
        }
        (ValueKind::Table(table), ValueKind::Table(files)) => {
            for (name, file) in files {
                fill_from_files(table.entry(name).or_default(), file)?;
            }
            Ok(())
        }
        (ValueKind::Nil, _) => Err("expected the path of a file".into()),
        _ => Err("give the secret or its file, not both".into()),
    }
}
