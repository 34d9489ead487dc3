//! Loads and checks the configuration.
//!
//! `tree` turns the file and the environment into one tree of values, `sections`, `sink`, `trigger`
//! and `logic` give its parts their types, and `places` tells the user where an error is.

mod logic;
mod loops;
mod places;
mod sections;
mod sink;
mod stores;
#[cfg(test)]
mod tests;
mod tree;
mod trigger;
mod typed;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use places::{ConfigError, Places};
pub use sections::{General, JournalSettings, LogFormat, LogLevel, LogSettings, WhenFull};
pub use stores::before_name;
pub use trigger::{QueueSettings, Trigger};

use crate::setting::{FilePath, Invalid};
use crate::sink::SinkSettings;
use crate::source::SourceSettings;
use crate::trigger::Feedback;
use tree::{Environment, Table};
use typed::{named_tables, take_type, typed};

#[derive(Debug)]
pub struct Config {
    pub general: General,
    pub sources: BTreeMap<String, SourceSettings>,
    pub sinks: BTreeMap<String, SinkSettings>,
    pub triggers: BTreeMap<String, Trigger>,
    pub feedback: Arc<Feedback>,
    /// For errors that show only when a setting is put to use.
    pub places: Places,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(path);
        let text = text.map_err(|cause| ConfigError(format!("cannot read {}: {cause}", path.display())))?;
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self::parse(path, &text, &variables.collect())
    }

    pub fn parse(path: &Path, text: &str, environment: &Environment) -> Result<Self, ConfigError> {
        FilePath::start_at(path.parent().unwrap_or(path));
        let (tree, places) = tree::read(path, text, environment)?;
        Self::from_tree(tree, places.clone()).map_err(|invalid| places.locate(&invalid))
    }

    fn from_tree(mut tree: Table, places: Places) -> Result<Self, Invalid> {
        let sources = named_tables(&mut tree, "sources", source);
        let sinks = named_tables(&mut tree, "sinks", sink::read);
        let triggers = named_tables(&mut tree, "triggers", Ok);
        let general: General = typed(tree)?;
        general.validate()?;
        let mut config = Self {
            general,
            sources: sources?,
            sinks: sinks?,
            triggers: BTreeMap::new(),
            feedback: Arc::default(),
            places,
        };
        config.check_stores()?;
        for (name, table) in triggers? {
            let trigger = trigger::read(&name, table, &mut config)
                .map_err(|invalid| invalid.under(&format!("triggers.{name}")))?;
            config.triggers.insert(name, trigger);
        }
        config.add_store_triggers()?;
        config.feedback = loops::check(&config)?.into();
        Ok(config)
    }

    /// What works, but is probably not what was meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.sources.is_empty() {
            warnings.push("no source is configured, so no point comes in".into());
        }
        if self.triggers.is_empty() {
            warnings.push("no trigger is configured, so no point goes out".into());
        }
        let is_used = |name: &&String| self.triggers.values().any(|trigger| trigger.sinks.contains(name));
        warnings.extend(
            self.sinks
                .keys()
                .filter(|name| !is_used(name))
                .map(|name| format!("no trigger uses the sink {name}")),
        );
        for (name, trigger) in &self.triggers {
            warnings
                .extend(trigger.findings.warnings.iter().map(|warning| format!("trigger {name}: {warning}")));
        }
        warnings
    }
}

fn source(mut table: Table) -> Result<SourceSettings, Invalid> {
    let settings = match take_type(&mut table, "type", &["iotdb_wal", "mqtt"])? {
        "iotdb_wal" => SourceSettings::IotdbWal(typed(table)?),
        _ => SourceSettings::Mqtt(typed(table)?),
    };
    match &settings {
        SourceSettings::IotdbWal(source) => source.validate(),
        SourceSettings::Mqtt(source) => source.validate(),
    }?;
    Ok(settings)
}
