//! The keys of a table, taken from the type that reads it: their names, and their JSON Schema.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Map, Value as Json, json};

use super::table::SECRETS;

/// The keys that a struct reads, in the order of its fields.
pub fn key_names<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut names: &[&str] = &[];
    // This always fails, once the struct has named its fields.
    let _ = T::deserialize(FieldNames(&mut names));
    names
}

/// A deserializer that only notes which fields it is asked for.
struct FieldNames<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for FieldNames<'_> {
    type Error = de::value::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = fields;
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no data"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// The JSON Schema of each of a table's keys.
#[derive(Clone, Default)]
pub struct Keys {
    pub schemas: Map<String, Json>,
    required: Vec<Json>,
}

impl Keys {
    /// Returns the keys that `T` reads.
    pub fn of<T: JsonSchema>() -> Self {
        let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
        let generator = settings.with_transform(RecursiveTransform(fit_to_toml)).into_generator();
        let mut schema = generator.into_root_schema_for::<T>().to_value();
        keep_descriptions_of_keys(&mut schema, false);
        Self {
            schemas: schema.get("properties").and_then(Json::as_object).cloned().unwrap_or_default(),
            required: schema.get("required").and_then(Json::as_array).cloned().unwrap_or_default(),
        }
    }

    /// Adds the keys of another type that reads the same table. A key that both have gets the other's schema.
    pub fn and(mut self, others: Self) -> Self {
        self.schemas.extend(others.schemas);
        self.required.extend(others.required);
        self
    }

    /// Adds one optional key.
    pub fn with(mut self, key: &str, schema: Json) -> Self {
        self.schemas.insert(key.into(), schema);
        self
    }

    /// Sets a key's description.
    pub fn describe(mut self, key: &str, description: &str) -> Self {
        if let Some(Json::Object(schema)) = self.schemas.get_mut(key) {
            schema.insert("description".into(), description.into());
        }
        self
    }

    /// Keeps only some keys, and requires none of them.
    pub fn optional(mut self, is_kept: impl Fn(&str) -> bool) -> Self {
        self.schemas.retain(|key, _| is_kept(key));
        Self { required: Vec::new(), ..self }
    }

    /// The schema of the whole table, in which a secret's file can stand in for the secret.
    pub fn into_table(mut self) -> Json {
        for secret in SECRETS {
            if self.schemas.contains_key(secret) {
                self.required.retain(|key| key != secret);
                let description = format!("A file that holds the value of `{secret}`, in place of that key.");
                let schema = json!({ "type": ["string", "object"], "description": description });
                self = self.with(&format!("{secret}_file"), schema);
            }
        }
        json!({
            "type": "object",
            "properties": self.schemas,
            "required": self.required,
            "additionalProperties": false,
        })
    }
}

/// Joins the lines of each key's description, and removes all other descriptions. Those are the comments of types,
/// which are written for the code's readers.
fn keep_descriptions_of_keys(schema: &mut Json, is_a_key: bool) {
    match schema {
        Json::Object(members) => {
            if let Some(Json::String(text)) = members.remove("description").filter(|_| is_a_key) {
                members.insert("description".into(), text.replace('\n', " ").into());
            }
            for (name, member) in members {
                match member.as_object_mut().filter(|_| name == "properties") {
                    Some(keys) => {
                        for key in keys.values_mut() {
                            keep_descriptions_of_keys(key, true);
                        }
                    }
                    None => keep_descriptions_of_keys(member, false),
                }
            }
        }
        Json::Array(items) => {
            for item in items {
                keep_descriptions_of_keys(item, false);
            }
        }
        _ => {}
    }
}

/// Adapts a schema to our files: TOML has no null, a list may be one text, and a table of texts may hold
/// numbers and truths.
fn fit_to_toml(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|_, value| !value.is_null());
    if let Some(Json::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(kinds) = schema.get_mut("type").filter(|kinds| *kinds != "null") {
        let mut listed = kinds.as_array().cloned().unwrap_or_else(|| vec![kinds.clone()]);
        listed.retain(|kind| kind != "null");
        if listed.contains(&json!("array")) {
            listed.push(json!("string"));
        }
        *kinds = listed.into();
    }
    if let Some(each) = schema.get_mut("additionalProperties").filter(|each| each["type"] == "string") {
        *each = json!({});
    }
}
