//! A source as the configuration describes it: its type, and what the rest of the program may ask of its
//! settings.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{DecoderSettings, History, HistoryQuery, Source, StreamDefinition, TYPES};
use crate::codec::stream::{Compression, stream_path};
use crate::matching::{Paths, Pattern};
use crate::model::Precision;
use crate::net::{Database, Subscription};
use crate::setting::table::{Table, take_type};
use crate::setting::{Comparable, FilePath, FileRecorder, Invalid, Keys, Secret};

type ReadOutcome = Result<Box<dyn SourceConfig>, Invalid>;

/// One line of [`TYPES`].
#[derive(Debug)]
pub struct SourceType {
    /// The value of `type` in the file.
    pub name: &'static str,
    /// Reads and validates the other keys of the table.
    pub read: fn(Table) -> ReadOutcome,
    /// Lists those keys, for the JSON Schema.
    pub keys: fn() -> Keys,
    pub capabilities: Capabilities,
}

/// The abilities of a type of source, beyond bringing points.
#[derive(Debug)]
pub struct Capabilities {
    /// The database whose log the source reads. The writes of a sink for that database come back through the
    /// source.
    pub database: Option<Database>,
    /// Whether the source can read to an end, and so works with `run --once`.
    pub has_an_end: bool,
    /// Whether the server keeps input for days, so that a full journal may make the source wait by default.
    pub can_wait: bool,
    /// Whether several processes divide the input by partition. If so, the source tells its watermark tracker
    /// which partitions are its own.
    pub is_partitioned: bool,
    /// Reads a source's settings from a stream's. `None` if the type cannot carry a stream.
    pub read_for_stream: Option<fn(StreamRequest<'_>) -> ReadOutcome>,
    /// The character between the levels of a topic.
    pub topic_separator: char,
    /// Whether a message has a key beside its payload.
    pub has_keys: bool,
    /// Whether the source can publish a command to a device.
    pub can_publish: bool,
}

impl Capabilities {
    pub const NONE: Self = Self {
        database: None,
        has_an_end: false,
        can_wait: false,
        is_partitioned: false,
        read_for_stream: None,
        topic_separator: '/',
        has_keys: false,
        can_publish: false,
    };
}

/// Returns the types that can carry a stream. The first is the default.
pub fn stream_types() -> Vec<&'static SourceType> {
    TYPES.iter().copied().filter(|one| one.capabilities.read_for_stream.is_some()).collect()
}

/// The parts of a stream's definition from which its source's settings are read.
pub struct StreamRequest<'a> {
    pub name: &'a str,
    /// The keys of the stream's table that are meant for the source.
    pub table: Table,
    /// The topics that the stream reads.
    pub datasource: &'a [String],
    /// The name of a section in Kuiper's file, or of a connection to borrow.
    pub conf_key: Option<&'a str>,
    /// Kuiper's `mqtt_source.yaml`.
    pub kuiper_file: &'a FilePath,
    /// The variables with which eKuiper overrides that file, by name.
    pub kuiper_variables: &'a BTreeMap<String, Secret>,
    /// The stream's `EXTRA`, which is JSON with further keys of that file.
    pub extra: Option<&'a str>,
    /// Takes the compression that the file names.
    pub compression: &'a mut Option<Compression>,
    /// By name, the connections that the file's sources and sinks lend to streams.
    pub connections: Vec<(&'a str, &'a dyn Any)>,
    /// Records each further file that is read for the stream.
    pub files: &'a FileRecorder,
    pub warnings: &'a mut Vec<String>,
}

/// The validated settings of one source. Only [`Self::prepare`] must be written.
pub trait SourceConfig: Comparable + Debug + Send + Sync {
    /// Reads the files that the settings name, and returns a source that is ready to run. Connects to
    /// nothing.
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid>;

    /// Returns the unit of the source's timestamps, as far as the settings tell.
    fn stated_precision(&self) -> Precision {
        Precision::default()
    }

    /// Names the settings that work, but are probably not what was meant.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Says what goes wrong if the `other` source, of any type, runs beside this one.
    fn conflict(&self, _name: &str, _other: &dyn Any, _other_name: &str) -> Option<&'static str> {
        None
    }

    /// Says why `check` cannot prepare the source here, if the settings seem to be for another machine.
    fn why_not_here(&self) -> Option<&'static str> {
        None
    }

    /// Returns a reader of what the source's database holds. The reader has yet to connect. The error says
    /// why there is none.
    fn history(&self, _query: HistoryQuery) -> Result<Box<dyn History>, String> {
        Err("it reads no database".into())
    }

    /// The most points a second that may be read from the source's database by query.
    fn max_query_rate(&self) -> Option<u64> {
        None
    }

    /// Whether the source heals its gaps, for which it looks up in the journal what it has forwarded already.
    fn heals_gaps(&self) -> bool {
        false
    }

    /// Whether the source keeps each partition's state with its server, so that all its points come under
    /// leases.
    fn has_leases(&self) -> bool {
        false
    }

    /// Whether the settings say that the source's records are keyed by the first nodes of their devices.
    fn has_key_depth(&self) -> bool {
        false
    }

    /// Returns the servers and topics that the source subscribes to, if it is a client of a broker.
    fn subscription(&self) -> Option<Subscription<'_>> {
        None
    }

    /// Whether the source reads this topic.
    fn reads_topic(&self, topic: &str) -> bool {
        self.subscription().is_some_and(|subscription| subscription.topics.iter().any(|own| own == topic))
    }

    /// Says how the source's messages are decoded, if it is a client of a broker.
    fn decoder(&self) -> Option<DecoderSettings> {
        None
    }

    /// Returns the name of the sink that writes the source's points to a database.
    fn store(&self) -> Option<&String> {
        None
    }

    /// Returns the stream that the source carries.
    fn stream(&self) -> Option<&Arc<StreamDefinition>> {
        None
    }

    /// Makes the source carry a stream. A type that has `read_for_stream` must implement this.
    fn set_stream(&mut self, _stream: Arc<StreamDefinition>) {}

    /// Sets the file's top-level `instance_id` as the default for this source.
    fn set_default_instance_id(&mut self, _id: &str) {}

    /// Returns the settings for the source's server, which a stream of the same type may borrow.
    fn connection(&self) -> Option<&dyn Any> {
        None
    }
}

/// A source's type and its settings. Clones are cheap.
#[derive(Debug, Clone)]
pub struct SourceSettings {
    pub source_type: &'static SourceType,
    config: Arc<dyn SourceConfig>,
}

impl SourceSettings {
    /// Reads a table of `[sources]`, as far as that needs no other part of the file.
    pub fn read(mut table: Table) -> Result<(&'static SourceType, Box<dyn SourceConfig>), Invalid> {
        let source_type = take_type(&mut table, "type", TYPES, |one| one.name)?;
        Ok((source_type, (source_type.read)(table)?))
    }

    pub fn new(
        source_type: &'static SourceType,
        mut config: Box<dyn SourceConfig>,
        instance_id: Option<&str>,
    ) -> Self {
        if let Some(id) = instance_id {
            config.set_default_instance_id(id);
        }
        Self { source_type, config: config.into() }
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.source_type.capabilities
    }

    /// Prepares the source. An error names the table of the source or stream `name`.
    pub fn prepare_as(&self, name: &str) -> Result<Box<dyn Source>, Invalid> {
        let section = if self.stream().is_some() { "streams" } else { "sources" };
        self.prepare().map_err(|invalid| invalid.under(&format!("{section}.{name}")))
    }

    /// Returns a pattern that covers all of the source's series. Those are known only for a stream.
    pub fn only(&self) -> Option<Pattern> {
        Some(stream_path(&self.stream()?.name))
    }

    /// Whether the source can have series that match the path.
    pub fn may_have(&self, path: &impl Paths) -> bool {
        self.only().is_none_or(|only| path.included().iter().any(|path| only.overlaps(path)))
    }

    /// Returns the unit of the source's timestamps, by the database's own settings where those can be read.
    pub fn precision(&self) -> Precision {
        if self.capabilities().database.is_some()
            && let Ok(source) = self.prepare()
            && let Some(detected) = source.detected_precision()
        {
            return detected;
        }
        self.stated_precision()
    }
}

impl Deref for SourceSettings {
    type Target = dyn SourceConfig;

    fn deref(&self) -> &Self::Target {
        &*self.config
    }
}

impl PartialEq for SourceSettings {
    fn eq(&self, other: &Self) -> bool {
        (*self.config).equals(&*other.config)
    }
}

/// Where reading begins on the first run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Start {
    Beginning,
    #[default]
    End,
}

/// Where reading a database begins on the first run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum LogStart {
    Beginning,
    #[default]
    End,
    /// The log, and beside it a backfill of all that the database holds.
    History,
}
