//! Loads and checks the configuration.
//!
//! `tree` turns the file and the environment into one tree of values, and `statements` turns SQL into the
//! same tables. `sections`, `trigger`, `logic`, `stream` and `users` give the parts their types, while sources
//! and sinks read their own settings. `places` tells the user where an error is.

mod alert_fields;
mod events;
mod intent;
mod logic;
mod loops;
mod places;
mod schema;
mod sections;
mod statements;
mod stores;
mod stream;
#[cfg(test)]
mod tests;
mod tree;
mod trigger;
mod users;
mod warnings;
mod written;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use intent::{GRACE, Intent};
pub use places::{ConfigError, Places};
pub use schema::schema;
pub use sections::{General, JournalSettings, LogFormat, LogLevel, LogSettings, WhenFull};
pub use statements::place_of;
pub use stores::{before_name, is_reserved, store_name};
pub use stream::StreamInfo;
pub use trigger::{QueueSettings, Trigger};
pub use users::{Privilege, TOKEN_HASH_PREFIX, User, token_hash};

use crate::net::ServerTls;
use crate::net::TlsAcceptor;
use crate::setting::table::{Table, named_tables, typed};
use crate::setting::{FilePath, FileRecorder, Invalid, Secret};
use crate::sink::SinkSettings;
use crate::source::SourceSettings;
use crate::trigger::{Feedback, ScriptProcess, StageDefinition};
use tree::Environment;

/// A whole, checked configuration: the file's contents, plus what statements have added.
#[derive(Debug, Clone)]
pub struct Config {
    pub general: General,
    /// The sources by name, including the one that each stream makes.
    pub sources: BTreeMap<String, SourceSettings>,
    pub streams: BTreeMap<String, StreamInfo>,
    pub users: BTreeMap<String, User>,
    pub sinks: BTreeMap<String, SinkSettings>,
    pub triggers: BTreeMap<String, Trigger>,
    /// Tracks which triggers feed which, in order to refuse loops.
    pub feedback: Arc<Feedback>,
    /// The `MQTT_SOURCE__…` variables with which eKuiper overrides its file.
    kuiper_variables: BTreeMap<String, Secret>,
    /// Where each key was set, for errors that show only when a setting is put to use.
    pub places: Arc<Places>,
    /// Records each file that is read for this configuration, or for a statement that is added to it.
    pub files: FileRecorder,
}

impl Config {
    /// Reads the configuration file and the files that it names. `files` records them all, also after an
    /// error.
    pub fn load(path: &Path, files: &FileRecorder) -> Result<Self, ConfigError> {
        files.note(path);
        let text = std::fs::read_to_string(path);
        let text = text.map_err(|cause| ConfigError(format!("cannot read {}: {cause}", path.display())))?;
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self::parse_recording(path, &text, &variables.collect(), files)
    }

    /// Reads a configuration from `text`, as if it were the file at `path`.
    pub fn parse(path: &Path, text: &str, environment: &Environment) -> Result<Self, ConfigError> {
        Self::parse_recording(path, text, environment, &FileRecorder::default())
    }

    fn parse_recording(
        path: &Path,
        text: &str,
        environment: &Environment,
        files: &FileRecorder,
    ) -> Result<Self, ConfigError> {
        FilePath::start_at(path.parent().unwrap_or(path));
        let (tree, places) = tree::read(path, text, environment)?;
        // While this guard lives, the trial runs of all scripts share one child process.
        let _script_process = ScriptProcess::for_this_thread();
        files.note_named_in(&tree);
        Self::from_tree(tree, places.clone(), environment, files).map_err(|invalid| places.locate(&invalid))
    }

    fn from_tree(
        mut tree: Table,
        places: Places,
        environment: &Environment,
        files: &FileRecorder,
    ) -> Result<Self, Invalid> {
        let sources = named_tables(&mut tree, "sources", SourceSettings::read);
        let sinks = named_tables(&mut tree, "sinks", SinkSettings::read);
        let triggers = named_tables(&mut tree, "triggers", Ok);
        let streams = named_tables(&mut tree, "streams", Ok);
        let users = named_tables(&mut tree, "users", users::read);
        let general: General = typed(tree)?;
        general.validate()?;
        let sources = sources?.into_iter().map(|(name, (source_type, source))| {
            (name, SourceSettings::new(source_type, source, general.instance_id.as_deref()))
        });
        let of_kuiper = environment.iter().filter(|(name, _)| name.starts_with("MQTT_SOURCE__"));
        let mut config = Self {
            sources: sources.collect(),
            general,
            streams: BTreeMap::new(),
            users: users?,
            sinks: sinks?,
            triggers: BTreeMap::new(),
            feedback: Arc::default(),
            kuiper_variables: of_kuiper.map(|(name, value)| (name.clone(), value.clone().into())).collect(),
            places: places.into(),
            files: files.clone(),
        };
        for (name, table) in streams? {
            stream::add(&name, table, None, &mut config)
                .map_err(|invalid| invalid.under(&format!("streams.{name}")))?;
        }
        config.check_stores()?;
        for (name, table) in triggers? {
            let trigger = trigger::read(&name, table, &mut config)
                .map_err(|invalid| invalid.under(&format!("triggers.{name}")))?;
            config.triggers.insert(name, trigger);
        }
        for source in Vec::from_iter(config.sources.keys().cloned()) {
            config.add_store_trigger(&source)?;
        }
        config.link()?;
        Ok(config)
    }

    /// Works out what depends on all parts together: the sources of each trigger, and the default of
    /// `journal.when_full`. Refuses feedback loops, and a sink that would end a source's session. Call this
    /// after adding or removing any part.
    pub fn link(&mut self) -> Result<(), Invalid> {
        let mut sources_per_trigger = Vec::new();
        for (name, trigger) in &self.triggers {
            let named = trigger.named_sources.clone();
            let sources = if stores::is_reserved(name) {
                named
            } else {
                self.sources_for(trigger.is_before, named, &trigger.logic.inputs())?
            };
            sources_per_trigger.push(sources);
        }
        for (trigger, sources) in self.triggers.values_mut().zip(sources_per_trigger) {
            trigger.selector.sources = sources;
        }
        for (source, settings) in &self.sources {
            let Some(subscription) = settings.subscription() else { continue };
            let sharing = self.sinks.iter().find(|(_, sink)| sink.shares_session_with(&subscription));
            if let Some((sink, _)) = sharing {
                let problem =
                    format!("is also that of {source}, whose session the sink would end; give each its own");
                return Err(Invalid::new(&format!("sinks.{sink}.client_id"), problem));
            }
        }
        let can_wait =
            !self.sources.is_empty() && self.sources.values().all(|source| source.capabilities().can_wait);
        self.general.journal.resolve_when_full(can_wait, self.has_leases())?;
        self.feedback = loops::check(self)?.into();
        Ok(())
    }

    /// Returns the stages to run, by name. `with_plain` includes the triggers that only forward.
    pub fn stages(&self, with_plain: bool) -> BTreeMap<String, StageDefinition> {
        let mut stages = BTreeMap::new();
        for (source, _) in self.stores() {
            let before =
                self.triggers.values().filter(|trigger| trigger.is_before && trigger.selector.sees(source));
            let mut triggers: Vec<_> = before.map(|trigger| trigger.logic.clone()).collect();
            if !triggers.is_empty() {
                triggers.sort_by_key(|trigger| Reverse(trigger.path.depth()));
                stages.insert(
                    before_name(source),
                    StageDefinition::Before { source: source.clone(), triggers },
                );
            }
        }
        for (name, trigger) in &self.triggers {
            if !trigger.is_before && (with_plain || !trigger.only_forwards()) {
                let sources = trigger.selector.sources.clone();
                stages.insert(
                    name.clone(),
                    StageDefinition::After { sources, trigger: trigger.logic.clone().into() },
                );
            }
        }
        stages
    }

    /// Whether any source has a `state_topic`, so that this process is one of several workers.
    pub fn has_leases(&self) -> bool {
        self.sources.values().any(|source| source.has_leases())
    }

    pub fn takes_alerts(&self, sink: &str) -> bool {
        self.sinks.get(sink).is_some_and(SinkSettings::takes_alerts)
    }

    /// Builds the TLS acceptor of the admin server, if `admin.tls` is set.
    pub fn admin_acceptor(&self) -> Result<Option<TlsAcceptor>, ConfigError> {
        let acceptor = self.general.admin.tls.as_ref().map(ServerTls::acceptor).transpose();
        acceptor.map_err(|invalid| self.places.locate(&invalid.under("admin")))
    }
}
