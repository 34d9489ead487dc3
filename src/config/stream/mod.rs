//! Reads a `[streams.NAME]` table, and makes the source that carries the stream.
//!
//! `format` has the options that say how a payload is read, and `rows` those that say how its rows become points.

mod format;
mod rows;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use crate::codec::stream::{Compression, Stream, TimeUnit};
use crate::model::Precision;
use crate::net::SecretUrl;
use crate::setting::table::{Table, find_type, typed_part};
use crate::setting::{self, Invalid, Period, Size, TextOrList, key_names, shown};
use crate::source::{
    SourceConfig, SourceSettings, SourceType, StreamDefinition, StreamRequest, stream_types,
};
use crate::sql::{self, Fields};
use format::{FormatName, Framing};

/// The keys of a stream's source that CREATE STREAM may set too.
const SOURCE_OPTIONS: [&str; 2] = ["precision", "store"];

/// Returns the options of CREATE STREAM, in the order in which they are shown.
pub(super) fn option_names() -> impl Iterator<Item = &'static str> {
    key_names::<StreamTable>().iter().copied().filter(|key| *key != "fields").chain(SOURCE_OPTIONS)
}

/// Facts about a stream that its source does not hold.
#[derive(Debug, Clone)]
pub struct StreamInfo {
    pub is_from_sql: bool,
    /// The options as DESCRIBE STREAM shows them.
    pub options: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

/// A stream's table as it is written, without the keys of its source.
#[derive(Deserialize, JsonSchema)]
pub(super) struct StreamTable {
    /// The fields that the stream keeps, with their types, such as "id STRING, heat FLOAT". Without them, it
    /// keeps everything as it comes.
    fields: Option<String>,
    /// The MQTT topic filters or the Kafka topics that the stream reads.
    #[serde(deserialize_with = "setting::list")]
    datasource: Vec<String>,
    /// The form of the payloads: `json`, which is the default, `value`, `line`, `sparkplug`, `avro`,
    /// `delimited` or `binary`.
    #[serde(default, deserialize_with = "setting::any_case")]
    format: FormatName,
    /// Expressions that tell devices apart, such as "topic(2)" or a field's name. Each adds a node to the
    /// series, between `root.<stream>` and the field's name.
    key: Option<TextOrList>,
    /// An expression that gives the name of the point made from `value`, such as "topic(-1)". A message that
    /// lacks it is dead-lettered.
    measurement: Option<String>,
    /// An expression for the only thing that makes points: one point, or one for each field of an object. By
    /// default every field makes a point.
    value: Option<String>,
    /// The field with a list whose elements are each a row, such as "data.readings". A row also has the
    /// fields around the list.
    unnest: Option<String>,
    /// The kind of broker: `mqtt`, which is the default, or `kafka`.
    r#type: Option<String>,
    /// For MQTT, the section of `mqtt_source.yaml` that has the broker. For Kafka, the name of the source or
    /// sink whose brokers and login the stream takes.
    conf_key: Option<String>,
    /// Whether a message is dead-lettered if a declared field is missing or does not fit its type. The
    /// default is false, which leaves out only that value.
    #[serde(default)]
    strict_validation: bool,
    /// An expression for the row's time, such as a field's name. A message where it is missing or unreadable
    /// is dead-lettered. By default a row has the time of its arrival, or of its Kafka record.
    timestamp: Option<String>,
    /// The Java pattern of the rows' times, such as "dd.MM.yyyy HH:mm:ss.SSS". The default is ISO 8601.
    timestamp_format: Option<String>,
    /// The unit of a time that comes as a number: `s`, `ms`, `us` or `ns`. The default is the stream's
    /// `precision`, or `ns` in the format `line`.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    timestamp_unit: Option<TimeUnit>,
    /// The zone of a time without an offset, such as "Europe/Berlin" or "+05:30". The default is UTC.
    timezone: Option<String>,
    /// Unpacks each payload first: `gzip`, `zlib`, `zstd`, or `flate` for deflate without a header. By
    /// default payloads are read as they come, unless `mqtt_source.yaml` sets this.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    decompression: Option<Compression>,
    /// The one ASCII character between the cells of the format `delimited`, or `\t` for a tab. The default is
    /// a comma.
    delimiter: Option<String>,
    /// The file under `trigger_root_dir` with the schema of the format `avro`. A container needs none.
    schema_file: Option<String>,
    /// The URL of a Confluent schema registry for the format `avro`, such as
    /// `https://user:password@registry:8081`.
    schema_registry: Option<SecretUrl>,
    /// `confluent` says that each Avro record follows a zero byte and a schema id. With it, such records are
    /// read by `schema_file` or `fields`, with no registry.
    #[serde(default, deserialize_with = "setting::some_any_case")]
    framing: Option<Framing>,
    /// Whether a Sparkplug edge node is asked for its births after a gap or an unknown alias. The broker must
    /// let afterwrite publish to the node's NCMD topic. The default is false.
    #[serde(default)]
    rebirth: bool,
    /// A script under `trigger_root_dir` whose function `decode(bytes, meta)` turns each payload into rows.
    decoder: Option<String>,
    /// The CPU time that `decoder` may take for one message. The default is "1s".
    script_timeout: Option<Period>,
    /// The memory that `decoder` may use, from "1MiB" to "4GiB". The default is "64MiB".
    script_memory: Option<Size>,
    // The remaining keys are eKuiper's.
    /// As in eKuiper, a JSON object that overrides keys of `mqtt_source.yaml`, such as `qos` and
    /// `decompression`. It cannot set a server, a login or TLS.
    extra: Option<String>,
    /// Accepted for eKuiper's sake, and has no effect.
    version: Option<String>,
    /// Accepted for eKuiper's sake, and has no effect: a stream is kept until it is dropped.
    #[serde(default)]
    temp: bool,
    /// Accepted for eKuiper's sake, and has no effect: all triggers share a stream's subscription anyway.
    #[serde(default, rename = "shared")]
    _shared: bool,
}

/// Adds a stream and its source to `config`. `fields` is given for a statement, which has parsed them
/// already. Keys that the stream does not know go to its source.
pub(super) fn add(
    name: &str,
    table: Table,
    fields: Option<&Fields>,
    config: &mut Config,
) -> Result<(), Invalid> {
    if !name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-')) {
        return Err(Invalid::new("", "a stream's name has only letters, digits, _ and -"));
    }
    if config.sources.contains_key(name) {
        return Err(Invalid::new(
            "",
            format!("there is a source named {name} already; give the stream another name"),
        ));
    }
    let options = option_names().filter_map(|key| Some((key.to_uppercase(), shown_option(&table, key)?)));
    let mut info =
        StreamInfo { is_from_sql: fields.is_some(), options: options.collect(), warnings: Vec::new() };
    let source = typed_part(table, |written: StreamTable, own| {
        if own.contains_key("topics") {
            return Err(Invalid::new("topics", "a stream has its topics in `datasource`"));
        }
        let mut compression = None;
        let (source_type, mut source) =
            written.source(name, own, config, &mut compression, &mut info.warnings)?;
        let of_source = (source_type, source.stated_precision());
        let mut definition = written.definition(name, fields, of_source, config, &mut info.warnings)?;
        definition.compression = definition.compression.or(compression);
        source.set_stream(definition.into());
        Ok(SourceSettings::new(source_type, source, config.general.instance_id.as_deref()))
    })?;
    config.sources.insert(name.into(), source);
    config.streams.insert(name.into(), info);
    Ok(())
}

/// An option as DESCRIBE STREAM shows it, if it is set. The format is always shown.
fn shown_option(table: &Table, key: &str) -> Option<String> {
    let Some(value) = table.get(key) else { return (key == "format").then(|| "JSON".into()) };
    let as_list = || Some(value.clone().try_deserialize::<Vec<String>>().ok()?.join(", "));
    let text = value.clone().into_string().ok().or_else(as_list)?;
    Some(if key == "schema_registry" { shown(key, &text).into() } else { text })
}

impl StreamTable {
    /// Finds the stream's type of source, and lets that read its settings from `table`.
    fn source(
        &self,
        name: &str,
        table: Table,
        config: &Config,
        compression: &mut Option<Compression>,
        warnings: &mut Vec<String>,
    ) -> Result<(&'static SourceType, Box<dyn SourceConfig>), Invalid> {
        let types = stream_types();
        let given = self.r#type.as_deref().or(types.first().map(|first| first.name)).unwrap_or_default();
        let source_type = find_type("type", given, &types, |one| one.name)?;
        let read = source_type
            .capabilities
            .read_for_stream
            .ok_or_else(|| Invalid::new("type", "names a type of source that cannot carry a stream"))?;

        let is_in_the_file = |name: &String| !config.streams.get(name).is_some_and(|info| info.is_from_sql);
        let sources = config.sources.iter().filter(|(name, _)| is_in_the_file(name));
        let of_sources = sources.filter_map(|(name, source)| Some((name.as_str(), source.connection()?)));
        let of_sinks =
            config.sinks.iter().filter_map(|(name, sink)| Some((name.as_str(), sink.connection()?)));
        let request = StreamRequest {
            name,
            table,
            datasource: &self.datasource,
            conf_key: self.conf_key.as_deref(),
            kuiper_file: &config.general.mqtt_source_file,
            kuiper_variables: &config.kuiper_variables,
            extra: self.extra.as_deref(),
            compression,
            connections: of_sources.chain(of_sinks).collect(),
            files: &config.files,
            warnings,
        };
        Ok((source_type, read(request)?))
    }

    /// Checks the options, and builds the definition by which messages are decoded.
    fn definition(
        &self,
        name: &str,
        fields: Option<&Fields>,
        (source_type, precision): (&SourceType, Precision),
        config: &Config,
        warnings: &mut Vec<String>,
    ) -> Result<StreamDefinition, Invalid> {
        let text = self.fields.as_deref().unwrap_or_default();
        let fields = match fields {
            Some(fields) => fields.clone(),
            None => sql::parse_fields(text).map_err(|error| Invalid::new("fields", error.show_in(text)))?,
        };
        self.check_against_format(&fields)?;
        if self.rebirth && !source_type.capabilities.can_publish {
            return Err(Invalid::new(
                "rebirth",
                format!(
                    "a source of type {} cannot publish, and so cannot ask for births; leave this option out",
                    source_type.name
                ),
            ));
        }
        let mut stream = Stream {
            name: name.into(),
            encoding: self.encoding(&fields, config)?,
            topic_separator: source_type.capabilities.topic_separator,
            is_strict: self.strict_validation,
            null_time_is_arrival: self.decoder.is_some(),
            precision,
            fields,
            ..Stream::default()
        };
        self.add_expressions(&mut stream, source_type, warnings)?;
        stream.times = self.time_reader(&stream, warnings)?;
        warnings.extend(self.options_without_effect(&stream.fields).map(String::from));
        Ok(StreamDefinition {
            stream,
            compression: self.decompression,
            script: self.script(name, config)?,
            schema_registry: self.schema_registry.clone(),
            asks_for_rebirths: self.rebirth,
        })
    }

    /// Returns a warning for each option that is accepted for eKuiper's sake or an earlier release's, and does nothing.
    fn options_without_effect(&self, fields: &Fields) -> impl Iterator<Item = &'static str> {
        let all = [
            (
                self.strict_validation && fields.all().is_empty(),
                "STRICT_VALIDATION has no types to check, as the stream declares no fields",
            ),
            (
                self.version.is_some(),
                "VERSION has no effect; unlike in eKuiper, a stream is dropped and created anew",
            ),
            (self.temp, "TEMP has no effect; unlike in eKuiper, the stream is kept until it is dropped"),
        ];
        all.into_iter().filter(|(is_set, _)| *is_set).map(|(_, warning)| warning)
    }
}
