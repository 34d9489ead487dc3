//! A sink as the configuration describes it: its type, and what the rest of the program may ask of its settings.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::shape::Shape;
use super::{Encoder, Sink, SinkContext, TYPES, http};
use crate::codec::Format;
use crate::matching::Pattern;
use crate::model::{Kind, Precision};
use crate::net::{Database, Subscription};
use crate::setting::table::{Table, take_type, typed_part};
use crate::setting::{self, Comparable, Invalid, Keys};

type ReadOutcome = Result<Box<dyn SinkConfig>, Invalid>;

/// A type of sink: one line of [`TYPES`].
#[derive(Debug)]
pub struct SinkType {
    /// The value of `type` in the file.
    pub name: &'static str,
    /// Reads and validates the keys of the table, less `type`, `format`, `precision` and `feeds`.
    pub read: fn(Table, MessageFormat) -> ReadOutcome,
    /// Lists the keys that `read` takes, for the JSON Schema.
    pub keys: fn() -> Keys,
    /// The values that `format` may have. Empty if the sink has only one form of message.
    pub formats: &'static [MessageFormat],
    /// The kind of database that this type can write to, if any. [`SinkConfig::database`] says whether one
    /// sink does.
    pub database: Option<Database>,
}

impl SinkType {
    /// Lists the type's own keys, and those of the common keys that apply to it.
    pub fn all_keys(&self) -> Keys {
        let applies = |key: &str| match key {
            "format" => !self.formats.is_empty(),
            "precision" => self.database == Some(Database::Iotdb),
            _ => self.database.is_some(),
        };
        (self.keys)().and(Keys::of::<CommonKeys>().optional(applies))
    }
}

/// The values of the key `format`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MessageFormat {
    /// The fixed template.
    #[default]
    Points,
    /// The fixed template with the operation, the type and any details.
    Changes,
    /// A row as IoTDB's MQTT service takes it.
    Iotdb,
    /// Alerts in place of points.
    Alerts,
}

impl MessageFormat {
    /// The formats that any sink of JSON can offer.
    pub const JSON: &[Self] = &[Self::Points, Self::Changes, Self::Alerts];

    /// The template's format for one of [`Self::JSON`].
    pub fn template(self) -> Format {
        match self {
            Self::Points | Self::Iotdb => Format::Points,
            Self::Changes => Format::Changes,
            Self::Alerts => Format::Alerts,
        }
    }
}

/// The validated settings of one sink. Only [`Self::build`] must be written.
pub trait SinkConfig: Comparable + Debug + Send + Sync {
    /// Makes the sink. This reads the files that the settings name, and connects to nothing.
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid>;

    /// The form in which the sink wants its points, given its `format`.
    fn choose_encoder(&self, format: MessageFormat) -> Encoder {
        Encoder::Json(format.template())
    }

    /// Names the settings that work, but are probably not what was meant.
    fn warnings(&self) -> Vec<String> {
        self.http_servers().iter().flat_map(http::Settings::warnings).collect()
    }

    /// Names the settings that are probably wrong for the points of one trigger, whose timestamps have one of
    /// these `units`.
    fn warnings_for_points(
        &self,
        _name: &str,
        _units: &[Precision],
        _has_many_measurements: bool,
    ) -> Vec<String> {
        Vec::new()
    }

    /// The servers that the sink reaches through the shared HTTP pool, each of which gets a quota there.
    fn http_servers(&self) -> &[http::Settings] {
        &[]
    }

    /// The sink's `body` and `envelope`, if its type has them.
    fn shape(&self) -> Option<&Shape> {
        None
    }

    /// The names in the placeholders that the sink fills from a point or an alert.
    fn placeholders(&self) -> Vec<&str> {
        self.shape().into_iter().flat_map(Shape::placeholders).collect()
    }

    /// The kind of database that the sink writes to. The sink's points come back through a source that reads
    /// that database's log.
    fn database(&self) -> Option<Database> {
        None
    }

    /// A pattern for the series under which the sink's points come back, if they come back as a table's
    /// series and not as their own.
    fn written_table(&self) -> Option<Pattern> {
        None
    }

    /// Whether a source with this subscription could receive what the sink publishes.
    fn may_publish_to(&self, _subscription: &Subscription<'_>) -> bool {
        false
    }

    /// Whether the sink's connections would end the session of a source with this subscription.
    fn shares_session_with(&self, _subscription: &Subscription<'_>) -> bool {
        false
    }

    /// Whether the sink repeats firing alerts, and so must be told of those that come with a partition.
    fn repeats_alerts(&self) -> bool {
        false
    }

    /// Whether the sink takes scripts' statements, and no points.
    fn takes_only_statements(&self) -> bool {
        false
    }

    /// The settings for the sink's server, which a stream of the same type may borrow.
    fn connection(&self) -> Option<&dyn Any> {
        None
    }
}

/// The keys that all types of sink share.
#[derive(Deserialize, JsonSchema)]
struct CommonKeys {
    /// What the messages hold: `points`, which is the default; `changes`, which adds types and deletes; or
    /// `alerts`. An `mqtt` sink also has `iotdb`, for IoTDB's MQTT service.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    format: Option<MessageFormat>,
    /// The unit of time of the IoTDB that the sink writes to: `ms`, `us` or `ns`. Timestamps are converted to
    /// it; with `address` that happens by itself, and this key only allows rounding. The default is the unit
    /// of each point's source.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    precision: Option<Precision>,
    /// The names of the sources in whose log the sink's writes show, by which loops are found. `[]` says that
    /// it writes to another database. The default is every source that reads the log of this kind of
    /// database.
    #[serde(default, deserialize_with = "setting::some_list")]
    feeds: Option<Vec<String>>,
}

/// A sink's type and its settings. Clones are cheap.
#[derive(Debug, Clone)]
pub struct SinkSettings {
    pub sink_type: &'static SinkType,
    pub encoder: Encoder,
    /// The unit of timestamps in the database that the sink writes to, if that differs from the sources' unit.
    pub precision: Option<Precision>,
    /// The log sources that show the sink's writes. `None` means all of them.
    pub feeds: Option<Vec<String>>,
    config: Arc<dyn SinkConfig>,
}

impl SinkSettings {
    /// Reads a table of `[sinks]`.
    pub fn read(mut table: Table) -> Result<Self, Invalid> {
        let sink_type = take_type(&mut table, "type", TYPES, |one| one.name)?;
        Self::read_as(sink_type, table)
    }

    /// Reads a sink's table whose type is already known.
    pub fn read_as(sink_type: &'static SinkType, table: Table) -> Result<Self, Invalid> {
        typed_part(table, |CommonKeys { format, precision, feeds }, table| {
            if format.is_some() && sink_type.formats.is_empty() {
                return Err(Invalid::new(
                    "format",
                    format!("is fixed for a sink of type {}; remove this key", sink_type.name),
                ));
            }
            if let Some(format) = format
                && !sink_type.formats.contains(&format)
            {
                let problem = match format {
                    MessageFormat::Iotdb => {
                        "iotdb is for an mqtt sink; to write to IoTDB's native port or REST service, set type = \"iotdb\"".into()
                    }
                    _ => format!("is not offered by a sink of type {}", sink_type.name),
                };
                return Err(Invalid::new("format", problem));
            }
            let format = format.unwrap_or_default();
            let config = (sink_type.read)(table, format)?;
            if precision.is_some() && config.database() != Some(Database::Iotdb) {
                return Err(Invalid::new("precision", "is for a sink that writes to IoTDB"));
            }
            if feeds.is_some() && config.database().is_none() {
                return Err(Invalid::new("feeds", "is for a sink that writes to IoTDB or Cassandra"));
            }
            Ok(Self {
                sink_type,
                encoder: config.choose_encoder(format),
                precision,
                feeds,
                config: config.into(),
            })
        })
    }

    pub fn takes_alerts(&self) -> bool {
        self.encoder.json_format() == Some(Format::Alerts)
    }

    /// Whether the sink can be given changes of this kind.
    pub fn takes(&self, kind: Kind) -> bool {
        self.encoder.takes(kind)
    }

    /// Whether a script can give the sink statements.
    pub fn takes_statements(&self) -> bool {
        self.takes(Kind::Statement)
    }

    /// Whether the sink's writes appear in that source. The caller checks the kind of database.
    pub fn feeds_source(&self, name: &String) -> bool {
        self.feeds.as_ref().is_none_or(|feeds| feeds.contains(name))
    }

    /// Whether the sink writes points to IoTDB, under their own paths.
    pub fn writes_back(&self) -> bool {
        self.database() == Some(Database::Iotdb)
    }

    /// Whether two sinks agree in the keys of their own type. The keys that all sinks have may differ.
    pub(super) fn has_same_config(&self, other: &Self) -> bool {
        (*self.config).equals(&*other.config)
    }
}

impl Deref for SinkSettings {
    type Target = dyn SinkConfig;

    fn deref(&self) -> &Self::Target {
        &*self.config
    }
}

impl PartialEq for SinkSettings {
    fn eq(&self, other: &Self) -> bool {
        self.has_same_config(other)
            && self.encoder == other.encoder
            && self.precision == other.precision
            && self.feeds == other.feeds
    }
}
