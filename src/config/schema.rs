//! The JSON Schema of the file, put together from the types that read its tables.

use serde_json::{Value as Json, json};

use super::{General, logic, stream, trigger, users};
use crate::setting::Keys;
use crate::{sink, source};

/// Returns the JSON Schema of the whole configuration file.
pub fn schema() -> Json {
    let sections = [
        (
            "sources",
            "Where points come from, each under a name of your choice.",
            by_type(source::TYPES.iter().map(|one| (one.name, (one.keys)()))),
        ),
        (
            "streams",
            "Topics whose messages have a device's own format, each under the name that follows `root` in its points' paths.",
            stream_keys().into_table(),
        ),
        (
            "triggers",
            "Which points go to which sinks, and what happens to them on the way.",
            trigger_keys().into_table(),
        ),
        (
            "sinks",
            "Where points and alerts are delivered, each under a name of your choice.",
            by_type(sink::TYPES.iter().map(|one| (one.name, one.all_keys()))),
        ),
        (
            "users",
            "The logins of the API and the status page, by their names.",
            Keys::of::<users::UserTable>().into_table(),
        ),
    ];
    let mut file = Keys::of::<General>();
    for (name, description, each) in sections {
        file = file.with(
            name,
            json!({ "type": "object", "description": description, "additionalProperties": each }),
        );
    }
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "afterwrite",
        "type": "object",
        "properties": file.schemas,
        "additionalProperties": false,
    })
}

/// Returns the keys of a stream: its own, and those of any type of source that can carry it.
fn stream_keys() -> Keys {
    let types = source::stream_types();
    let of_sources = types.iter().fold(Keys::default(), |keys, one| keys.and((one.keys)()));
    let names = Vec::from_iter(types.iter().map(|one| one.name));
    let keys = Keys::of::<stream::StreamTable>().and(of_sources.optional(|key| key != "topics"));
    keys.with("type", json!({ "type": ["string"], "enum": names, "description": "The kind of broker. The default is `mqtt`." }))
}

/// Returns the keys of a trigger: its own, and ForwardTrigger's for a receiver.
fn trigger_keys() -> Keys {
    let of_sinks = trigger::PROTOCOLS.iter().fold(Keys::default(), |keys, one| keys.and((one.keys)()));
    let protocols = trigger::PROTOCOLS.map(|one| one.name);
    let receiver = of_sinks
        .optional(|key| trigger::SINK_KEYS.contains(&key))
        .describe("pool_size", "How many connections the trigger's own receiver gets, as on a sink of that type.")
        .with("protocol", json!({ "enum": protocols, "description": "The kind of receiver, for a trigger that names its own instead of `sinks`." }));
    Keys::of::<trigger::TriggerTable>().and(Keys::of::<logic::Logic>()).and(receiver)
}

/// The schema of a table whose keys depend on its `type`.
fn by_type(types: impl Iterator<Item = (&'static str, Keys)>) -> Json {
    const DESCRIPTION: &str = "The kind of system, which decides what the other keys are.";
    let mut names = Vec::new();
    let mut cases = Vec::new();
    for (name, keys) in types {
        let has_type = json!({ "required": ["type"], "properties": { "type": { "const": name } } });
        cases.push(json!({ "if": has_type, "then": keys.with("type", json!({ "description": DESCRIPTION })).into_table() }));
        names.push(name);
    }
    json!({ "required": ["type"], "properties": { "type": { "enum": names, "description": DESCRIPTION } }, "allOf": cases })
}
