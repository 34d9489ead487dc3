//! Reads and checks a `[triggers.NAME]` table.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::events::{self, Operation};
use super::logic::Logic;
use super::sections::Forward;
use super::{Config, alert_fields, stores, written};
use crate::matching::{PathSet, Paths, Pattern, Selector, parse_patterns};
use crate::model::Kind;
use crate::setting::table::{Table, also_suggesting, take_type, typed, typed_part};
use crate::setting::{self, Count, Invalid, Period, Size, TextOrList, suggest};
use crate::sink::{self, SinkSettings, SinkType};
use crate::trigger::{Analysis, Definition};

pub(super) type QueueNumber = Count<1024>;
pub(super) type QueueSize = Count<10_000_000>;
pub(super) type BatchSize = Count<1_000_000>;

/// The most patterns in `path`, and in `exclude`.
const MAX_PATTERNS: usize = 100;

pub(super) const DEFAULT_QUEUE_SIZE: usize = 2000;
/// The least and the most that `batch_bytes` can be.
pub(super) const BATCH_BYTES: (u64, u64) = (1, 256 << 20);
/// The types of sink that ForwardTrigger's `protocol` can name.
pub(super) const PROTOCOLS: [&SinkType; 2] = [&sink::http::TYPE, &sink::mqtt::TYPE];
/// ForwardTrigger's attributes for its receiver. On a trigger they make a sink of the same name.
pub(super) const SINK_KEYS: [&str; 12] = [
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

/// A checked trigger.
#[derive(Debug, Clone)]
pub struct Trigger {
    /// The series, sources and kinds of change that the trigger receives.
    pub selector: Selector,
    /// The `sources` setting as written. The selector has the sources that the trigger really sees.
    pub named_sources: Option<Vec<String>>,
    /// Whether the trigger names its receiver itself, and so has a sink of the same name.
    pub has_own_sink: bool,
    /// The attributes of the trigger's statement, with secrets masked. `None` unless SQL made the trigger.
    pub attributes: Option<Vec<(String, String)>>,
    /// The trigger's settings as a statement's attributes, with secrets masked.
    pub(super) written: Vec<(String, String)>,
    /// The names of all its sinks, including those for late points.
    pub sinks: Vec<String>,
    pub queues: QueueSettings,
    pub stop_if_exception: bool,
    pub is_before: bool,
    pub logic: Definition,
    /// What checking the logic found, such as the series that it reads and writes.
    pub analysis: Analysis,
}

impl Trigger {
    /// Whether the trigger needs no stage, so that its sinks are fed straight from the sources' frames.
    pub fn only_forwards(&self) -> bool {
        !self.is_before && self.logic.is_plain()
    }

    /// Returns patterns for all series that the trigger reads.
    pub fn reads(&self) -> impl Iterator<Item = &Pattern> {
        self.selector.path.included.iter().chain(self.also_reads())
    }

    /// Returns patterns for the series that its expressions read, though its path may not match them.
    pub fn also_reads(&self) -> impl Iterator<Item = &Pattern> {
        self.analysis.also_reads.iter().chain(&self.logic.follows)
    }
}

/// Whether a trigger runs before or after the write to the database.
#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TriggerEvent {
    #[serde(alias = "before insert", alias = "before_insert")]
    Before,
    #[default]
    #[serde(alias = "after insert", alias = "after_insert")]
    After,
}

/// The queues that a trigger has for each of its sinks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueSettings {
    pub number: usize,
    /// The capacity of one queue in points, including those that are being sent.
    pub size: usize,
    pub batch_size: usize,
    /// The size up to which a queue that is behind grows its messages. It is at least `batch_size`.
    pub max_batch_size: usize,
    pub batch_bytes: usize,
    /// How long a batch that is not full waits for more points.
    pub linger: Duration,
}

impl QueueSettings {
    /// Returns default settings, for delivering the backlog of a trigger that is no longer configured.
    pub fn for_backlog(number: usize) -> Self {
        let Forward { batch_size, batch_bytes, linger, .. } = Forward::default();
        Self {
            number,
            size: DEFAULT_QUEUE_SIZE,
            batch_size: batch_size.0,
            max_batch_size: batch_size.0,
            batch_bytes: batch_bytes.0 as usize,
            linger: linger.0,
        }
    }
}

/// A trigger's table as it is written, without the keys of its [`Logic`] and of its own receiver.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TriggerTable {
    /// The series that the trigger takes: a path, or a list of up to 100. Without wildcards, a path takes
    /// that series and everything below it. With `*` (one node) or `**` (one or more), it matches whole
    /// series only.
    path: TextOrList,
    /// A path, or a list of up to 100, whose series the trigger leaves out.
    exclude: Option<TextOrList>,
    /// Whether the trigger runs `after` the write to the database, which is the default, or `before` it.
    /// `before` needs a broker source with a `store`.
    #[serde(default, deserialize_with = "setting::any_case")]
    event: TriggerEvent,
    /// The changes that the trigger gets: `insert`, `delete` or both. The default is inserts only, or both
    /// for a script with `fireRow`.
    #[serde(default, deserialize_with = "setting::some_list")]
    on: Option<Vec<Operation>>,
    /// The names of the sources and streams that the trigger sees. The default is all of them.
    #[serde(default, deserialize_with = "setting::some_list")]
    sources: Option<Vec<String>>,
    /// The names of the sinks that get the trigger's points or alerts.
    #[serde(default, deserialize_with = "setting::list")]
    sinks: Vec<String>,
    /// The number of queues for each sink, up to 1,024. A device keeps to one queue, and a queue has one
    /// message in flight. The default is that of `[forward]`, or 1 if the trigger forwards deletes.
    queue_number: Option<QueueNumber>,
    /// The points that each queue holds in memory, up to 10 million; the rest waits in the journal. Unless
    /// `[forward]` sets it, the default is 2000, or two of the largest batches if that is more.
    queue_size: Option<QueueSize>,
    /// The most points in a message, up to 1 million. The default is 50, unless `[forward]` sets another.
    batch_size: Option<BatchSize>,
    /// Lets a queue that is behind grow its messages up to this many points. The default is that of
    /// `[forward]` if the trigger has no `batch_size` of its own. Without either, messages do not grow.
    max_batch_size: Option<BatchSize>,
    /// The most bytes in a message, up to "256MiB"; a larger point goes alone. The default is "1MiB", unless
    /// `[forward]` sets another.
    batch_bytes: Option<Size>,
    /// How long a point waits for its batch to fill. The default is "5ms", unless `[forward]` sets another.
    linger: Option<Period>,
    /// Whether the trigger halts at its first failed send, until START TRIGGER or a restart. The default is
    /// false, unless `[forward]` sets it.
    stop_if_exception: Option<bool>,
}

/// Reads and checks a trigger's table. The trigger's own sink, if it has one, is added to `config`.
pub(super) fn read(name: &str, table: Table, config: &mut Config) -> Result<Trigger, Invalid> {
    if stores::is_reserved(name) {
        return Err(Invalid::new(
            "",
            "names that start with `store:` or `before:` are kept for a source's `store`; choose another name",
        ));
    }
    let attributes = written::attributes_of(&table);
    let (own_sink, table): (Table, Table) =
        table.into_iter().partition(|(key, _)| SINK_KEYS.contains(&key.as_str()));
    let parts = typed_part(table, |logic, rest| Ok((typed(rest)?, logic)));
    let (mut written, logic): (TriggerTable, Logic) =
        parts.map_err(|invalid| also_suggesting(invalid, &SINK_KEYS))?;
    check_names("sinks", "sinks", &written.sinks, &config.sinks)?;
    check_names("late", "sinks", &logic.late, &config.sinks)?;
    check_names("sources", "sources", written.sources.as_deref().unwrap_or_default(), &config.sources)?;
    if written.sources.as_ref().is_some_and(Vec::is_empty) {
        return Err(Invalid::new("sources", "is empty; leave it out to take every source"));
    }
    let is_private = |sink: &&String| config.triggers.get(*sink).is_some_and(|owner| owner.has_own_sink);
    if let Some(sink) = written.sinks.iter().chain(&logic.late).find(is_private) {
        return Err(Invalid::new(
            "sinks",
            format!("{sink} is another trigger's own receiver; share one in [sinks]"),
        ));
    }
    let has_own_sink = !own_sink.is_empty();
    if has_own_sink {
        add_own_sink(name, own_sink, config)?;
        written.sinks.push(name.into());
    }
    // This only checks the sources. `Config::link` sets them, once all parts are known.
    config.sources_for(written.event == TriggerEvent::Before, written.sources.clone(), &written.paths()?)?;
    Ok(Trigger { has_own_sink, written: attributes, ..written.into_trigger(name, logic, config)? })
}

/// Builds the implicit trigger that forwards all of a source's points to its store.
pub(super) fn for_store(
    name: &str,
    source: String,
    store: String,
    config: &Config,
) -> Result<Trigger, Invalid> {
    let on = if config.sinks.get(&store).is_some_and(|sink| sink.takes(Kind::Delete)) {
        "insert, delete"
    } else {
        "insert"
    };
    let written: TriggerTable =
        typed(Table::from_iter([("path".into(), "root".into()), ("on".into(), on.into())]))?;
    TriggerTable { sources: Some(vec![source]), sinks: vec![store], ..written }.into_trigger(
        name,
        typed(Table::new())?,
        config,
    )
}

/// Checks that each of the `names` under `key` is a table of `section`, and occurs only once.
fn check_names<T>(
    key: &str,
    section: &str,
    names: &[String],
    known: &BTreeMap<String, T>,
) -> Result<(), Invalid> {
    for (number, name) in names.iter().enumerate() {
        if !known.contains_key(name) {
            return Err(Invalid::new(
                key,
                format!("there is no [{section}.{name}]{}", suggest(name, known.keys().map(String::as_str))),
            ));
        }
        if names.iter().take(number).any(|earlier| earlier == name) {
            return Err(Invalid::new(key, format!("names {name} twice")));
        }
    }
    Ok(())
}

/// Makes a sink with the trigger's name from the trigger's [`SINK_KEYS`].
fn add_own_sink(name: &str, mut table: Table, config: &mut Config) -> Result<(), Invalid> {
    let names_a_receiver = ["protocol", "endpoint", "host"].iter().any(|key| table.contains_key(*key));
    if !names_a_receiver && let Some(key) = table.keys().next() {
        return Err(Invalid::new(
            key,
            "belongs in the sink's table, unless the trigger has its own `endpoint` or `host`",
        ));
    }
    if config.sinks.contains_key(name) {
        return Err(Invalid::new(
            "",
            format!("its own receiver would be the sink {name}, but [sinks.{name}] exists; rename one"),
        ));
    }
    if table.contains_key("host") && !table.contains_key("protocol") {
        return Err(Invalid::new("host", "needs protocol = \"mqtt\""));
    }
    table.entry("protocol".into()).or_insert("http".into());
    let sink_type = take_type(&mut table, "protocol", &PROTOCOLS, |one| one.name)?;
    config.sinks.insert(name.into(), SinkSettings::read_as(sink_type, table)?);
    Ok(())
}

/// Reads the patterns of `path` or `exclude`.
fn patterns(key: &str, written: &TextOrList) -> Result<Vec<Pattern>, Invalid> {
    let patterns = match written {
        TextOrList::Text(text) => parse_patterns(text),
        TextOrList::List(texts) => texts.iter().map(|text| text.parse()).collect(),
    };
    let patterns = patterns.map_err(|cause| Invalid::new(key, cause))?;
    if patterns.len() > MAX_PATTERNS {
        return Err(Invalid::new(key, format!("has more than {MAX_PATTERNS} patterns")));
    }
    Ok(patterns)
}

impl TriggerTable {
    /// Joins `path` and `exclude`, and refuses a pattern that can have no effect.
    fn paths(&self) -> Result<PathSet, Invalid> {
        let included = patterns("path", &self.path)?;
        let excluded = self.exclude.as_ref().map(|written| patterns("exclude", written)).transpose()?;
        let excluded = excluded.unwrap_or_default();
        if included.is_empty() {
            return Err(Invalid::new("path", "is empty; name at least one path, such as \"root.plant\""));
        }
        if let Some(idle) = excluded.iter().find(|one| !included.iter().any(|path| path.overlaps(one))) {
            return Err(Invalid::new(
                "exclude",
                format!(
                    "{idle} matches none of the series of `path`; correct or remove it, and note that a path with a wildcard needs `.**` to take what lies below"
                ),
            ));
        }
        if let Some(lost) = included.iter().find(|path| !excluded.is_empty() && path.is_within(&excluded)) {
            return Err(Invalid::new(
                "exclude",
                format!("leaves nothing of {lost}; exclude less, or take that out of `path`"),
            ));
        }
        Ok(PathSet { included, excluded })
    }

    fn into_trigger(self, name: &str, logic: Logic, config: &Config) -> Result<Trigger, Invalid> {
        let forward = &config.general.forward;
        let is_before = self.event == TriggerEvent::Before;
        let unused_keys = logic.warnings();
        let mut logic = logic.define(name, self.paths()?, &self.sinks, config)?;
        if self.sinks.is_empty()
            && logic.script.is_none()
            && (!is_before || logic.is_plain() || logic.alert.is_some())
        {
            return Err(Invalid::new("sinks", "needs the name of at least one sink"));
        }
        let placeholder_warnings = alert_fields::provide(&mut logic, config);
        let mut analysis = logic.check()?;
        analysis.warnings.extend(placeholder_warnings);
        logic.follows = std::mem::take(&mut analysis.follows);
        analysis.warnings.extend(unused_keys);
        if self.sinks.is_empty() && !is_before {
            analysis.warnings.push("it has no `sinks`, so its script can log but not emit".into());
        }
        if self.batch_size.zip(self.queue_size).is_some_and(|(batch, queue)| batch.0 > queue.0) {
            analysis.warnings.push("`batch_size` is above `queue_size`, which a batch cannot pass; raise `queue_size`, or leave it out".into());
        }
        if self.max_batch_size.zip(self.queue_size).is_some_and(|(batch, queue)| batch.0 > queue.0) {
            analysis
                .warnings
                .push("`max_batch_size` is above `queue_size`, which a batch cannot pass; raise `queue_size`, or leave it out".into());
        }
        logic.kinds = events::kinds(self.on.as_deref(), is_before, &logic, &analysis, config)?;
        let late = logic.late.iter().filter(|sink| !self.sinks.contains(sink));
        Ok(Trigger {
            sinks: self.sinks.iter().chain(late).cloned().collect(),
            queues: self.queues(forward, logic.only_filters() && logic.kinds.has(Kind::Delete))?,
            stop_if_exception: self.stop_if_exception.unwrap_or(forward.stop_if_exception),
            named_sources: self.sources.clone(),
            has_own_sink: false,
            attributes: None,
            written: Vec::new(),
            selector: Selector { path: logic.path.clone(), sources: self.sources, kinds: logic.kinds },
            is_before,
            analysis,
            logic,
        })
    }

    /// Works out the queue settings, with defaults from `[forward]`.
    fn queues(&self, forward: &Forward, forwards_deletes: bool) -> Result<QueueSettings, Invalid> {
        let batch_size = self.batch_size.unwrap_or(forward.batch_size).0;
        // A trigger's own `batch_size` may be its receiver's limit, so the default does not let it grow.
        let inherited = forward.max_batch_size.filter(|_| self.batch_size.is_none());
        let max_batch_size = self.max_batch_size.or(inherited).map_or(batch_size, |max| max.0);
        if max_batch_size < batch_size {
            let problem =
                format!("is below `batch_size`, {batch_size}, from which batches grow; lower that instead");
            return Err(Invalid::new("max_batch_size", problem));
        }
        // Unless its size is set beside the batch size, a queue has room for one batch in flight and the next.
        let size = match (self.queue_size, forward.queue_size) {
            (Some(size), _) => size.0,
            (None, Some(size)) if self.batch_size.or(self.max_batch_size).is_none() => size.0,
            (None, size) => size.map_or(DEFAULT_QUEUE_SIZE, |size| size.0).max(2 * max_batch_size),
        };
        // A delete can cover many devices, and only a single queue keeps it in order with all of them.
        let default_number = if forwards_deletes { Count(1) } else { forward.queue_number };
        Ok(QueueSettings {
            number: self.queue_number.unwrap_or(default_number).0,
            size,
            batch_size: batch_size.min(size),
            max_batch_size: max_batch_size.min(size),
            batch_bytes: self.batch_bytes.unwrap_or(forward.batch_bytes).within(
                "batch_bytes",
                BATCH_BYTES.0,
                BATCH_BYTES.1,
            )? as usize,
            linger: self.linger.unwrap_or(forward.linger).0,
        })
    }
}
