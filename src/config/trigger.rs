//! A trigger's table.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::sections::Forward;
use super::tree::Table;
use super::typed::{suggest, take_type, typed};
use super::{Config, sink_of_kind};
use crate::model::Pattern;
use crate::setting::{self, Count, Invalid, Period, Size};
use crate::store::Selector;

pub(super) type QueueNumber = Count<1024>;
pub(super) type QueueSize = Count<10_000_000>;
pub(super) type BatchSize = Count<1_000_000>;

const DEFAULT_QUEUE_SIZE: usize = 2000;
pub(super) const BATCH_BYTES: (u64, u64) = (1, 256 << 20);
/// ForwardTrigger's attributes for its receiver. On a trigger they make a sink of the same name.
const SINK_KEYS: [&str; 12] = [
    "protocol",
    "endpoint",
    "host",
    "port",
    "username",
    "password",
    "topic",
    "qos",
    "retain",
    "pool_size",
    "reconnect_delay",
    "connect_attempts_max",
];

#[derive(Debug, Clone)]
pub struct Trigger {
    pub selector: Selector,
    pub sinks: Vec<String>,
    pub queues: QueueSettings,
    pub stop_if_exception: bool,
}

/// For each of a trigger's sinks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueSettings {
    pub number: usize,
    /// In points, with those being sent.
    pub size: usize,
    pub batch_size: usize,
    pub batch_bytes: usize,
    pub linger: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    path: Pattern,
    #[serde(default, deserialize_with = "setting::list")]
    sources: Vec<String>,
    #[serde(default, deserialize_with = "setting::list")]
    sinks: Vec<String>,
    queue_number: Option<QueueNumber>,
    queue_size: Option<QueueSize>,
    batch_size: Option<BatchSize>,
    batch_bytes: Option<Size>,
    linger: Option<Period>,
    stop_if_exception: Option<bool>,
}

/// Adds the trigger's own sink, if it has one, to `config`.
pub(super) fn read(name: &str, table: Table, config: &mut Config) -> Result<Trigger, Invalid> {
    let has_sources = table.contains_key("sources");
    let (own_sink, table): (Table, Table) =
        table.into_iter().partition(|(key, _)| SINK_KEYS.contains(&key.as_str()));
    let mut written: Written = typed(table).map_err(with_sink_keys)?;
    check_names("sinks", &written.sinks, &config.sinks)?;
    check_names("sources", &written.sources, &config.sources)?;
    if has_sources && written.sources.is_empty() {
        return Err(Invalid::new("sources", "is empty; leave it out to take every source"));
    }
    if !own_sink.is_empty() {
        add_own_sink(name, own_sink, config)?;
        written.sinks.push(name.into());
    } else if written.sinks.is_empty() {
        return Err(Invalid::new("sinks", "needs the name of at least one sink"));
    }
    let forward = &config.general.forward;
    Ok(Trigger {
        queues: written.queues(forward)?,
        stop_if_exception: written.stop_if_exception.unwrap_or(forward.stop_if_exception),
        selector: Selector { path: written.path, sources: has_sources.then_some(written.sources) },
        sinks: written.sinks,
    })
}

/// The keys that were set aside are candidates for a suggestion too.
fn with_sink_keys(invalid: Invalid) -> Invalid {
    let suggestion = suggest(&invalid.key, SINK_KEYS.into_iter());
    if invalid.problem.starts_with("unknown key; expected") && suggestion.ends_with('?') {
        return Invalid::new(&invalid.key, format!("unknown key{suggestion}"));
    }
    invalid
}

fn check_names<T>(key: &str, names: &[String], known: &BTreeMap<String, T>) -> Result<(), Invalid> {
    for (number, name) in names.iter().enumerate() {
        if !known.contains_key(name) {
            return Err(Invalid::new(
                key,
                format!("there is no [{key}.{name}]{}", suggest(name, known.keys().map(String::as_str))),
            ));
        } else if names.iter().take(number).any(|earlier| earlier == name) {
            return Err(Invalid::new(key, format!("names {name} twice")));
        }
    }
    Ok(())
}

fn add_own_sink(name: &str, mut table: Table, config: &mut Config) -> Result<(), Invalid> {
    if let Some(key) = table
        .keys()
        .next()
        .filter(|_| !["protocol", "endpoint", "host"].iter().any(|key| table.contains_key(*key)))
    {
        return Err(Invalid::new(
            key,
            "belongs in the sink's table, unless the trigger has its own `endpoint` or `host`",
        ));
    } else if config.sinks.contains_key(name) {
        return Err(Invalid::new(
            "",
            format!("its own receiver would be the sink {name}, but [sinks.{name}] exists; rename one"),
        ));
    } else if table.contains_key("host") && !table.contains_key("protocol") {
        return Err(Invalid::new("host", "needs protocol = \"mqtt\""));
    }
    table.entry("protocol".into()).or_insert("http".into());
    let kind = take_type(&mut table, "protocol", &["http", "mqtt"])?;
    config.sinks.insert(name.into(), sink_of_kind(kind, table)?);
    Ok(())
}

impl Written {
    fn queues(&self, forward: &Forward) -> Result<QueueSettings, Invalid> {
        let batch_size = self.batch_size.unwrap_or(forward.batch_size).0;
        // Unless it is set beside the batch size, a queue holds one batch in flight and the next.
        let size = match (self.queue_size, forward.queue_size) {
            (Some(size), _) => size.0,
            (None, Some(size)) if self.batch_size.is_none() => size.0,
            (None, size) => size.map_or(DEFAULT_QUEUE_SIZE, |size| size.0).max(2 * batch_size),
        };
        Ok(QueueSettings {
            number: self.queue_number.unwrap_or(forward.queue_number).0,
            size,
            batch_size: batch_size.min(size),
            batch_bytes: self.batch_bytes.unwrap_or(forward.batch_bytes).within(
                "batch_bytes",
                BATCH_BYTES.0,
                BATCH_BYTES.1,
            )? as usize,
            linger: self.linger.unwrap_or(forward.linger).0,
        })
    }
}
