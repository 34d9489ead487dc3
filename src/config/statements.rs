//! Turns statements into the tables that the file would have, and adds or removes what they name.
//!
//! After a change, [`Config::link`] must follow.

use config::{Value, ValueKind};

use super::tree::{self, Environment, holds_names};
use super::trigger::{self, DEFAULT_QUEUE_SIZE, SINK_KEYS};
use super::{Config, ConfigError, Trigger, store_name, stream};
use crate::matching::Pattern;
use crate::model::path;
use crate::setting::table::{Table, check_name};
use crate::setting::{FilePath, FileRecorder, Invalid, shown, suggest};
use crate::sql::{CreateStream, CreateTrigger, WithEntry};

/// The Java class of IoTDB's built-in trigger. A statement that names it needs no script.
const FORWARD_TRIGGER: &str = "org.apache.iotdb.db.engine.trigger.builtin.ForwardTrigger";
/// The attributes that configure the trigger itself when it has a script. So do [`SINK_KEYS`], if there is a
/// `protocol`. A trailing dot marks a table. The list is not derived from the trigger's keys, since any other
/// name is passed to the script, which may rely on it.
const KEYS_BESIDE_A_SCRIPT: [&str; 17] = [
    "on",
    "sinks",
    "sources",
    "late",
    "queue_number",
    "queue_size",
    "batch_size",
    "max_batch_size",
    "batch_bytes",
    "linger",
    "stop_if_exception",
    "script_timeout",
    "script_memory",
    "max_ahead",
    "state.",
    "with.",
    "overrides.",
];

/// Normalises a key, so that `queueNumber`, `QUEUE_NUMBER` and `queuenumber` are the same.
fn folded(key: &str) -> String {
    key.to_lowercase().replace('_', "")
}

/// Returns the offset in the statement of the attribute that an error is about.
pub fn place_of(invalid: &Invalid, attributes: &[WithEntry]) -> Option<usize> {
    let key = folded(&invalid.key);
    let is_meant = |written: &str| {
        key == written || key.starts_with(&format!("{written}[")) || written.starts_with(&format!("{key}."))
    };
    attributes.iter().find(|attribute| is_meant(&folded(&attribute.key))).map(|attribute| attribute.at)
}

impl Config {
    /// Adds the trigger that a statement defines, and returns warnings for the user.
    pub fn create_trigger(&mut self, statement: &CreateTrigger) -> Result<Vec<String>, Invalid> {
        let name = &statement.name;
        check_name(name)?;
        if self.triggers.contains_key(name) {
            return Err(Invalid::new(
                "",
                format!("there is a trigger named {name} already; choose another name"),
            ));
        }
        let mut table = trigger_table(statement)?;
        if statement.is_on_table && !table.contains_key("sinks") && table.contains_key("script") {
            // Cassandra's form of the statement cannot name sinks, so the script gets all that take only statements.
            let for_scripts = self.sinks.iter().filter(|(_, sink)| sink.takes_only_statements());
            table.insert("sinks".into(), Vec::from_iter(for_scripts.map(|(name, _)| name.clone())).into());
        }
        let mut notes = self.cap(&mut table);
        let had_sink = self.sinks.contains_key(name);
        let mut trigger = trigger::read(name, table, self)
            .inspect_err(|_| self.sinks.retain(|sink, _| had_sink || sink != name))?;
        let shown =
            statement.attributes.iter().map(|one| (one.key.clone(), shown(&one.key, &one.value).into()));
        trigger.attributes = Some(shown.collect());
        notes.extend(trigger.analysis.warnings.clone());
        self.triggers.insert(name.clone(), trigger);
        Ok(notes)
    }

    /// Removes a trigger, and its own sink if it has one.
    pub fn drop_trigger(&mut self, name: &str) {
        if self.triggers.remove(name).is_some_and(|trigger| trigger.has_own_sink) {
            self.sinks.remove(name);
        }
    }

    /// Adds the stream that a statement defines, and returns warnings for the user.
    pub fn create_stream(&mut self, statement: &CreateStream) -> Result<Vec<String>, Invalid> {
        check_name(&statement.name)?;
        let mut table = Table::new();
        let options = stream::option_names;
        for WithEntry { key, value, .. } in &statement.options {
            let wanted = if folded(key) == "source" { "datasource".into() } else { folded(key) };
            let Some(known) = options().find(|known| folded(known) == wanted) else {
                return Err(Invalid::new(key, format!("unknown option{}", suggest(key, options()))));
            };
            table.insert(known.into(), value.as_str().into());
        }
        let name = &statement.name;
        if let Some(store) = table.get("store") {
            self.check_store(&store.to_string()).map_err(|problem| Invalid::new("store", problem))?;
        }
        stream::add(name, table, Some(&statement.fields), self)?;
        self.add_store_trigger(name)?;
        Ok(self.stream_warnings(name))
    }

    /// Returns the warnings about a stream and its source.
    pub fn stream_warnings(&self, name: &str) -> Vec<String> {
        let mut warnings = self.streams.get(name).map(|stream| stream.warnings.clone()).unwrap_or_default();
        warnings.extend(self.sources.get(name).into_iter().flat_map(|source| source.warnings()));
        warnings
    }

    /// Removes a stream and its source, unless a trigger names it.
    pub fn drop_stream(&mut self, name: &str) -> Result<(), Invalid> {
        self.triggers.remove(&store_name(name));
        let names_it =
            |trigger: &Trigger| trigger.named_sources.iter().flatten().any(|source| source == name);
        if let Some((user, _)) = self.triggers.iter().find(|(_, trigger)| names_it(trigger)) {
            return Err(Invalid::new(
                "",
                format!("the trigger {user} names this stream in `sources`; drop that first"),
            ));
        }
        self.streams.remove(name);
        self.sources.remove(name);
        Ok(())
    }

    /// Extracts one trigger's table from a file as TOML, without the keys of its own receiver. The result is
    /// the input of [`Self::edited_trigger`].
    pub fn trigger_alone(name: &str, file: &FilePath) -> Result<String, ConfigError> {
        let text = file.read_text().map_err(ConfigError)?;
        let invalid = |error: toml::de::Error| {
            ConfigError(format!("{}: not valid TOML: {}", file.display(), error.message()))
        };
        let document: toml::Table = text.parse().map_err(invalid)?;
        let section = document.iter().find(|(key, _)| key.eq_ignore_ascii_case("triggers"));
        let table = section.and_then(|(_, all)| all.get(name)?.as_table().cloned());
        let mut table =
            table.ok_or_else(|| ConfigError(format!("{} has no [triggers.{name}]", file.display())))?;
        table.retain(|key, _| !SINK_KEYS.contains(&key.to_lowercase().trim_end_matches("_file")));
        let within = |key: &str, inner: toml::Table| toml::Table::from_iter([(key.into(), inner.into())]);
        Ok(within("triggers", within(name, table)).to_string())
    }

    /// Reads a trigger from TOML text, for a dry run. No environment variable and no secret's file is read.
    pub fn edited_trigger(&self, name: &str, text: &str) -> Result<Trigger, ConfigError> {
        let (mut tree, _) = tree::read("the edited table".as_ref(), text, &Environment::new())?;
        let mut config = Self { files: FileRecorder::default(), ..self.clone() };
        let mut read = || {
            let tables = tree.shift_remove("triggers").and_then(|all| all.into_table().ok());
            let table = tables.and_then(|mut all| all.shift_remove(name)?.into_table().ok());
            let mut table = table.ok_or_else(|| Invalid::new("", "is missing"))?;
            // Nothing is sent, so a receiver needs no address.
            if self.triggers.get(name).is_some_and(|trigger| trigger.has_own_sink) {
                table.insert("endpoint".into(), "http://dry-run.invalid".into());
            }
            config.drop_trigger(name);
            let trigger = trigger::read(name, table, &mut config)?;
            config.triggers.insert(name.into(), trigger);
            config.link()?;
            config.triggers.remove(name).ok_or_else(|| Invalid::new("", "is missing"))
        };
        read().map_err(|invalid| ConfigError(invalid.under(&format!("triggers.{name}")).to_string()))
    }

    /// Lowers the sizes that a statement asks for to those of `[forward]`, and returns a note for each
    /// change.
    fn cap(&self, table: &mut Table) -> Vec<String> {
        let forward = &self.general.forward;
        let pool = if table.contains_key("endpoint") {
            ("pool_size", "http_pool_max_per_route", forward.http_pool_max_per_route.0)
        } else {
            ("pool_size", "mqtt_pool_size", forward.mqtt_pool_size.0)
        };
        let max_batch_size = forward.max_batch_size.unwrap_or(forward.batch_size).0;
        let queue_size = forward.queue_size.map_or(DEFAULT_QUEUE_SIZE.max(2 * max_batch_size), |size| size.0);
        let caps = [
            ("queue_number", "queue_number", forward.queue_number.0),
            ("queue_size", "queue_size", queue_size),
            ("batch_size", "batch_size", forward.batch_size.0),
            ("max_batch_size", "max_batch_size", max_batch_size),
            ("batch_bytes", "batch_bytes", forward.batch_bytes.0 as usize),
            pool,
        ];
        let mut notes = Vec::new();
        for (key, setting, cap) in caps {
            let Some(value) = table.get_mut(key) else { continue };
            let asked = value.to_string().trim().parse::<bytesize::ByteSize>();
            if asked.is_ok_and(|asked| asked.0 > cap as u64) {
                *value = cap.to_string().into();
                notes.push(format!("{key} is capped at {cap}, which is forward.{setting}"));
            }
        }
        notes
    }
}

/// Whether a statement's name for its executor is that of a script, and not of a Java class.
pub(super) fn is_script_name(name: &str) -> bool {
    name.contains('/') || [".js", ".mjs"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

/// Converts a CREATE TRIGGER statement to the table that the file would have for it.
fn trigger_table(statement: &CreateTrigger) -> Result<Table, Invalid> {
    let texts = |patterns: &[Pattern]| Value::from(Vec::from_iter(patterns.iter().map(Pattern::to_string)));
    let event = if statement.is_before { "before" } else { "after" };
    let mut table =
        Table::from_iter([("path".into(), texts(&statement.path.included)), ("event".into(), event.into())]);
    if !statement.path.excluded.is_empty() {
        table.insert("exclude".into(), texts(&statement.path.excluded));
    }
    let script = statement.executor.as_ref().map(|(_, name)| name).filter(|name| *name != FORWARD_TRIGGER);
    if let Some(name) = script {
        if !is_script_name(name) {
            let problem = "no Java runs here, and the only built-in class is ForwardTrigger; \
                           write the trigger as a script in trigger_root_dir, and name it as in AS 'name.js' (see docs/reference/scripts.md)";
            return Err(Invalid::new("script", problem));
        }
        table.insert("script".into(), name.as_str().into());
    }
    let has_receiver = statement.attributes.iter().any(|attribute| folded(&attribute.key) == "protocol");
    for WithEntry { key, value, .. } in &statement.attributes {
        let (first, rest) =
            key.split_once('.').map_or((key.as_str(), None), |(first, rest)| (first, Some(rest)));
        let sought = folded(first) + if rest.is_some() { "." } else { "" };
        let receiver: &[&str] = if has_receiver || script.is_none() { &SINK_KEYS } else { &[] };
        let known = KEYS_BESIDE_A_SCRIPT.iter().chain(receiver).find(|known| folded(known) == sought);
        let steps = match (known.map(|known| known.trim_end_matches('.')), rest) {
            (None, _) if script.is_some() => vec!["with", key],
            (Some("with"), Some(name)) => vec!["with", name],
            (Some("overrides"), Some(rest)) => {
                vec!["overrides", path::split_last(rest).0, path::split_last(rest).1]
            }
            (known, rest) => {
                let mut steps = vec![known.unwrap_or(first)];
                if let Some(rest) = rest {
                    steps.extend(rest.splitn(3, '.'));
                }
                steps
            }
        };
        if !insert(&mut table, &mut vec!["triggers", ""], &steps, value) {
            return Err(Invalid::new(key, "is set twice"));
        }
    }
    Ok(table)
}

/// Sets the nested key that `steps` spell, and returns whether it was free. `above` is the path of `table`.
fn insert<'a>(table: &mut Table, above: &mut Vec<&'a str>, steps: &[&'a str], value: &str) -> bool {
    let Some((step, below)) = steps.split_first() else { return false };
    let slot =
        table.entry(if holds_names(above) { (*step).into() } else { step.to_lowercase() }).or_default();
    above.push(step);
    if slot.kind == ValueKind::Nil {
        if below.is_empty() {
            *slot = Value::from(value);
            return true;
        }
        *slot = Table::new().into();
    }
    if let ValueKind::Table(inner) = &mut slot.kind { insert(inner, above, below, value) } else { false }
}
