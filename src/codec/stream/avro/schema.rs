//! Parses the parts of an Avro schema that reading needs.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::model::Precision;
use crate::sql::{FieldType, Fields};

/// A type in an Avro schema.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum AvroType {
    Null,
    Boolean,
    Long,
    Float,
    Double,
    Text,
    /// A string of bytes, with its length if that is fixed.
    Bytes(Option<usize>),
    Decimal {
        len: Option<usize>,
        scale: i32,
    },
    Date,
    /// A timestamp in this unit.
    Instant(Precision),
    /// A timestamp without an offset, in this unit.
    LocalTime(Precision),
    Enum(Vec<String>),
    Array(Box<AvroType>),
    Map(Box<AvroType>),
    Union(Vec<AvroType>),
    Record(Vec<(String, AvroType)>),
    /// A reference to a named type, as an index into [`Schema::named`].
    Named(usize),
}

/// A parsed Avro schema.
#[derive(Debug, Clone, PartialEq)]
pub struct Schema {
    /// The type of each record of a message.
    pub(super) root: AvroType,
    /// The records, enums and fixed types that the schema defines.
    pub(super) named: Vec<AvroType>,
}

impl Schema {
    /// Makes the schema of one record with these fields, none of which can be null.
    pub fn of_fields(fields: &Fields) -> Self {
        Self { root: record_of(fields), named: Vec::new() }
    }

    pub fn parse(json: &[u8]) -> Result<Self, String> {
        Self::parse_after(&[], json)
    }

    /// Parses a schema that may use the named types of `earlier` ones, each of which may use those before it.
    pub fn parse_after(earlier: &[String], json: &[u8]) -> Result<Self, String> {
        let mut parser = SchemaParser::default();
        let mut root = AvroType::Null;
        for json in earlier.iter().map(String::as_bytes).chain([json]) {
            let json = serde_json::from_slice(json)
                .map_err(|cause| format!("the Avro schema is not JSON: {cause}"))?;
            root = parser.read(&json, "").map_err(|problem| format!("not an Avro schema: {problem:.200}"))?;
        }
        Ok(Self { root, named: parser.types })
    }
}

fn record_of(fields: &Fields) -> AvroType {
    AvroType::Record(fields.all().iter().map(|field| (field.name.clone(), type_of(&field.kind))).collect())
}

fn type_of(kind: &FieldType) -> AvroType {
    match kind {
        FieldType::Bigint | FieldType::Datetime => AvroType::Long,
        FieldType::Float => AvroType::Double,
        FieldType::String => AvroType::Text,
        FieldType::Boolean => AvroType::Boolean,
        FieldType::Bytea => AvroType::Bytes(None),
        FieldType::Array(items) => AvroType::Array(type_of(items).into()),
        FieldType::Struct(fields) => record_of(fields),
    }
}

/// Parses types, and collects the named ones.
#[derive(Default)]
struct SchemaParser {
    /// Maps a type's full name to its index in `types`.
    places: HashMap<String, usize>,
    types: Vec<AvroType>,
}

impl SchemaParser {
    /// Parses one type. Names in it are looked up in `namespace` first.
    fn read(&mut self, json: &Json, namespace: &str) -> Result<AvroType, String> {
        let name = match json {
            Json::Array(choices) => {
                return choices
                    .iter()
                    .map(|one| self.read(one, namespace))
                    .collect::<Result<_, _>>()
                    .map(AvroType::Union);
            }
            Json::String(name) => name,
            _ => match required(json, "type")? {
                Json::String(name) => name,
                inner => return self.read(inner, namespace),
            },
        };
        Ok(match (name.as_str(), json.get("logicalType").and_then(Json::as_str).unwrap_or_default()) {
            ("null", _) => AvroType::Null,
            ("boolean", _) => AvroType::Boolean,
            ("int", "date") => AvroType::Date,
            ("long", "timestamp-millis") => AvroType::Instant(Precision::Ms),
            ("long", "timestamp-micros") => AvroType::Instant(Precision::Us),
            ("long", "timestamp-nanos") => AvroType::Instant(Precision::Ns),
            ("long", "local-timestamp-millis") => AvroType::LocalTime(Precision::Ms),
            ("long", "local-timestamp-micros") => AvroType::LocalTime(Precision::Us),
            ("long", "local-timestamp-nanos") => AvroType::LocalTime(Precision::Ns),
            ("int" | "long", _) => AvroType::Long,
            ("float", _) => AvroType::Float,
            ("double", _) => AvroType::Double,
            ("string", _) => AvroType::Text,
            ("bytes", _) => bytes(json, None),
            ("array", _) => AvroType::Array(self.read(required(json, "items")?, namespace)?.into()),
            ("map", _) => AvroType::Map(self.read(required(json, "values")?, namespace)?.into()),
            ("record" | "error" | "enum" | "fixed", _) => self.define(name, json, namespace)?,
            _ => {
                let place = self.places.get(&format!("{namespace}.{name}")).or_else(|| self.places.get(name));
                AvroType::Named(*place.ok_or_else(|| format!("unknown type {name}"))?)
            }
        })
    }

    /// Parses and registers a record, enum or fixed type. `outer` is the enclosing namespace.
    fn define(&mut self, kind: &str, json: &Json, outer: &str) -> Result<AvroType, String> {
        let name = text(required(json, "name")?)?;
        let own = json.get("namespace").and_then(Json::as_str);
        let (namespace, name) = name.rsplit_once('.').unwrap_or((own.unwrap_or(outer), name));
        if namespace.len() > crate::model::path::MAX_LEN {
            return Err("a namespace is too long".into());
        }
        let place = self.types.len();
        self.places.insert(format!("{namespace}.{name}"), place);
        // The type is registered with a placeholder first, so that its fields can refer to it.
        self.types.push(AvroType::Null);
        let list = |key| required(json, key)?.as_array().ok_or_else(|| format!("`{key}` is not a list"));
        let defined = match kind {
            "enum" => AvroType::Enum(
                list("symbols")?.iter().map(|one| text(one).map(String::from)).collect::<Result<_, _>>()?,
            ),
            "fixed" => {
                bytes(json, Some(required(json, "size")?.as_u64().ok_or("`size` is not a number")? as usize))
            }
            _ => {
                let field = |field| {
                    Ok((
                        text(required(field, "name")?)?.into(),
                        self.read(required(field, "type")?, namespace)?,
                    ))
                };
                AvroType::Record(list("fields")?.iter().map(field).collect::<Result<_, String>>()?)
            }
        };
        if let Some(placeholder) = self.types.get_mut(place) {
            *placeholder = defined;
        }
        Ok(AvroType::Named(place))
    }
}

/// Returns the type for `bytes` or `fixed`, which is a decimal if its `logicalType` says so.
fn bytes(json: &Json, len: Option<usize>) -> AvroType {
    let scale = json.get("scale").and_then(Json::as_u64).unwrap_or(0).min(1000) as i32;
    match json.get("logicalType").and_then(Json::as_str) {
        Some("decimal") => AvroType::Decimal { len, scale },
        _ => AvroType::Bytes(len),
    }
}

/// Returns an object's member, and fails if it is missing.
fn required<'a>(json: &'a Json, key: &str) -> Result<&'a Json, String> {
    json.get(key).ok_or_else(|| format!("`{key}` is missing"))
}

fn text(json: &Json) -> Result<&str, String> {
    json.as_str().ok_or_else(|| "a name is not text".into())
}
