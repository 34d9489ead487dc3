//! The options of a stream that say how a payload is read.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::StreamTable;
use crate::codec::stream::{AvroSchema, Encoding};
use crate::config::{Config, logic};
use crate::setting::Invalid;
use crate::source::DecoderScript;
use crate::sql::{FieldType, Fields};
use crate::trigger::StreamScript;

/// The format of a stream's payloads.
#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum FormatName {
    #[default]
    Json,
    Avro,
    Delimited,
    Binary,
    Value,
    Line,
    Sparkplug,
}

/// What comes before each record of Avro.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Framing {
    /// A zero byte and the schema's id.
    Confluent,
}

impl StreamTable {
    /// Refuses the options that do not go with the format.
    pub(super) fn check_against_format(&self, fields: &Fields) -> Result<(), Invalid> {
        use FormatName::{Avro, Binary, Delimited, Json, Line, Sparkplug, Value};
        const NOT_SPARKPLUG: &[FormatName] = &[Json, Avro, Delimited, Binary, Value, Line];
        let options: [(&str, bool, &[FormatName]); 13] = [
            ("delimiter", self.delimiter.is_some(), &[Delimited]),
            ("schema_file", self.schema_file.is_some(), &[Avro]),
            ("schema_registry", self.schema_registry.is_some(), &[Avro]),
            ("framing", self.framing.is_some(), &[Avro]),
            ("rebirth", self.rebirth, &[Sparkplug]),
            ("unnest", self.unnest.is_some(), &[Json, Avro]),
            ("decoder", self.decoder.is_some(), &[Json]),
            ("measurement", self.measurement.is_some(), NOT_SPARKPLUG),
            ("value", self.value.is_some(), NOT_SPARKPLUG),
            ("timestamp", self.timestamp.is_some(), NOT_SPARKPLUG),
            ("timestamp_format", self.timestamp_format.is_some(), NOT_SPARKPLUG),
            ("timestamp_unit", self.timestamp_unit.is_some(), NOT_SPARKPLUG),
            ("timezone", self.timezone.is_some(), NOT_SPARKPLUG),
        ];
        let name = |format: &FormatName| format!("{format:?}").to_lowercase();
        for (key, is_set, formats) in options {
            if !is_set || formats.contains(&self.format) {
                continue;
            }
            let problem = match formats {
                [only] if key != "decoder" => format!("is for the format {}", name(only)),
                _ => format!("does not go with the format {}", name(&self.format)),
            };
            return Err(Invalid::new(key, problem));
        }
        if matches!(self.format, Line | Sparkplug) && !fields.all().is_empty() {
            return Err(Invalid::new(
                "format",
                "has names and types of its own, so the stream declares no fields; leave out `fields`, or write () in a statement",
            ));
        }
        Ok(())
    }

    /// Works out the payloads' encoding from `format` and its related options.
    pub(super) fn encoding(&self, fields: &Fields, config: &Config) -> Result<Encoding, Invalid> {
        let refuse = |problem| Err(Invalid::new("format", problem));
        let all = fields.all();
        let are_scalars = all.iter().all(|field| field.kind.is_scalar());
        match self.format {
            FormatName::Json => Ok(Encoding::Json),
            FormatName::Avro => self.avro(fields, config),
            FormatName::Delimited if are_scalars => self.delimiter().map(Encoding::Delimited),
            FormatName::Delimited => refuse("delimited text has neither arrays nor structs"),
            FormatName::Binary
                if all.len() <= 1 && all.iter().all(|field| field.kind == FieldType::Bytea) =>
            {
                Ok(Encoding::Binary)
            }
            FormatName::Binary => refuse("a binary stream has one field of the type bytea, or none"),
            FormatName::Value if all.len() <= 1 && are_scalars => Ok(Encoding::Value),
            FormatName::Value => {
                refuse("a stream of bare values has one field, which is no array or struct, or none")
            }
            #[cfg(feature = "line-protocol")]
            FormatName::Line => Ok(Encoding::Line),
            #[cfg(not(feature = "line-protocol"))]
            FormatName::Line => Err(Invalid::needs_feature("format", "line-protocol")),
            FormatName::Sparkplug => Ok(Encoding::Sparkplug),
        }
    }

    fn avro(&self, fields: &Fields, config: &Config) -> Result<Encoding, Invalid> {
        if let Some(url) = &self.schema_registry {
            if self.schema_file.is_some() {
                return Err(Invalid::new(
                    "schema_file",
                    "does not go with a registry, which has the schemas",
                ));
            }
            if !["http", "https"].contains(&url.expose().scheme()) {
                return Err(Invalid::new("schema_registry", "must start with http:// or https://"));
            }
            return Ok(Encoding::FramedAvro(None));
        }
        let schema = match &self.schema_file {
            Some(name) => {
                let text = config.general.trigger_root_dir.read_within(name, &config.files);
                let schema = text.and_then(|json| AvroSchema::parse(json.as_bytes()));
                Some(schema.map_err(|problem| Invalid::new("schema_file", problem))?)
            }
            None => (!fields.all().is_empty()).then(|| AvroSchema::of_fields(fields)),
        };
        match (self.framing, schema) {
            (None, schema) => Ok(Encoding::Avro(schema)),
            (Some(Framing::Confluent), None) => {
                Err(Invalid::new("framing", "needs SCHEMA_REGISTRY, SCHEMA_FILE or fields"))
            }
            (Some(Framing::Confluent), schema) => Ok(Encoding::FramedAvro(schema)),
        }
    }

    fn delimiter(&self) -> Result<u8, Invalid> {
        match self.delimiter.as_deref().unwrap_or(",").as_bytes() {
            b"\\t" => Ok(b'\t'),
            [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
            _ => Err(Invalid::new(
                "delimiter",
                "expected one ASCII character, other than a quote or a line break",
            )),
        }
    }

    /// Reads the stream's `DECODER`, and loads it once to find its mistakes.
    pub(super) fn script(
        &self,
        stream: &str,
        config: &Config,
    ) -> Result<Option<Arc<dyn DecoderScript>>, Invalid> {
        let Some(name) = &self.decoder else {
            let limits = [
                ("script_timeout", self.script_timeout.is_some()),
                ("script_memory", self.script_memory.is_some()),
            ];
            return match limits.into_iter().find(|(_, is_set)| *is_set) {
                Some((key, _)) => Err(Invalid::new(key, "has no effect without a DECODER")),
                None => Ok(None),
            };
        };
        let timeout = self.script_timeout.unwrap_or_else(logic::default_script_timeout);
        let memory = self.script_memory.unwrap_or_else(logic::default_script_memory);
        let script = StreamScript {
            stream: stream.into(),
            file: logic::read_script("decoder", name, timeout, memory, config)?,
        };
        script.check().map_err(|problem| Invalid::new("decoder", problem))?;
        Ok(Some(Arc::new(script)))
    }
}
