//! Refuses triggers whose output would come back to them, through a database or a broker.

use std::collections::{BTreeMap, BTreeSet};

use super::stores::store_name;
use super::{Config, Trigger};
use crate::matching::Pattern;
use crate::net::Database;
use crate::setting::Invalid;
use crate::source::SourceSettings;
use crate::trigger::{Channel, Feedback};

const ADVICE: &str = "if the sink writes to another database, give it `feeds = []`; otherwise give the output another \
                      path with `into` and `exclude` that, publish to another topic, or leave that source out of `sources`";

/// Refuses loops, and returns the known links between triggers. Scripts add their own links as they run.
pub(super) fn check(config: &Config) -> Result<Feedback, Invalid> {
    // A store's own trigger passes on what it is given, so it is followed and is no link of its own.
    let stores: BTreeSet<_> = config.stores().map(|(source, _)| store_name(source)).collect();
    let triggers: Vec<_> = config.triggers.iter().filter(|(name, _)| !stores.contains(*name)).collect();
    let readers = readers_by_channel(config, &triggers)?;
    let paths = triggers.iter().map(|(name, trigger)| {
        // A change in what `latest` names causes an output only by way of an alert.
        let causes =
            if trigger.logic.alert.is_some() { trigger.logic.inputs() } else { trigger.logic.path.clone() };
        (name.to_string(), causes)
    });
    let feedback = Feedback::new(paths.collect(), readers);
    for (name, trigger) in triggers {
        for (channel, pattern) in outputs(config, trigger) {
            feedback.add_pattern(name, &channel, &pattern).map_err(|around| {
                let (Channel::Sink(through)
                | Channel::Onward(through)
                | Channel::Stream(through)
                | Channel::Table(through)) = &channel;
                Invalid::new(
                    &format!("triggers.{name}"),
                    format!("its output {pattern} comes back to it through {through} ({around}); {ADVICE}"),
                )
            })?;
        }
    }
    Ok(feedback)
}

/// Finds, for each channel, the indexes of the `triggers` that see what is written to it.
/// Fails if a source's store publishes back to that source.
fn readers_by_channel(
    config: &Config,
    triggers: &[(&String, &Trigger)],
) -> Result<BTreeMap<Channel, BTreeSet<usize>>, Invalid> {
    let seeing = |sources: &BTreeSet<&String>, with_before: bool| -> BTreeSet<usize> {
        // Most sinks reach no source, and so need no look at each trigger.
        if sources.is_empty() {
            return BTreeSet::new();
        }
        let sees = |trigger: &Trigger| {
            (with_before || !trigger.is_before) && sources.iter().any(|source| trigger.selector.sees(source))
        };
        (0..).zip(triggers).filter(|(_, (_, trigger))| sees(trigger)).map(|(number, _)| number).collect()
    };
    let is_stream = |source: &&String| config.streams.contains_key(*source);
    let keeping_paths = |sink| {
        BTreeSet::from_iter(sources_reached(config, sink).into_iter().filter(|source| !is_stream(source)))
    };
    let mut readers = BTreeMap::new();
    for sink in config.sinks.keys() {
        readers.insert(Channel::Sink(sink.clone()), seeing(&keeping_paths(sink), true));
        let logs = config.logs_fed_by(sink, Database::Cassandra).collect();
        readers.insert(Channel::Table(sink.clone()), seeing(&logs, false));
    }
    for (name, source) in config.sources.iter().filter(|(name, _)| is_stream(name)) {
        let mut sources = source.store().map(keeping_paths).unwrap_or_default();
        sources.insert(name);
        readers.insert(Channel::Stream(name.clone()), seeing(&sources, true));
    }
    for (source, store) in config.stores() {
        let beyond = sources_reached(config, store);
        if beyond.contains(source) {
            return Err(Invalid::new(
                &format!("sources.{source}.store"),
                format!(
                    "what {store} publishes comes back to this source; have that sink publish to a topic that this source does not read"
                ),
            ));
        }
        readers.insert(
            Channel::Onward(source.clone()),
            &seeing(&beyond, true) | &seeing(&[source].into(), false),
        );
    }

    Ok(readers)
}

/// Lists each channel that a trigger is known to write to, with a pattern for the series that it writes there.
fn outputs(config: &Config, trigger: &Trigger) -> Vec<(Channel, Pattern)> {
    let Trigger { logic, analysis, selector, is_before, .. } = trigger;
    let point_sinks = logic.sinks.iter().filter(|sink| !sink.takes_alerts);
    let mut channels = Vec::from_iter(point_sinks.map(|sink| Channel::Sink(sink.name.clone())));
    let renames = *is_before && logic.into.is_some() && logic.alert.is_none();
    if renames {
        channels.extend(selector.sources.iter().flatten().map(|source| Channel::Onward(source.clone())));
    }
    let mut outputs = Vec::new();
    for channel in channels {
        outputs.extend(analysis.writes.iter().map(|pattern| (channel.clone(), pattern.clone())));
    }
    for sink in &logic.late {
        outputs.extend(logic.path.included.iter().map(|path| (Channel::Sink(sink.clone()), path.clone())));
    }
    outputs.extend(config.renamed_outputs(trigger));
    outputs
}

impl Config {
    /// Whether what a sink is sent becomes the same series of a database or a source.
    pub fn comes_back(&self, sink: &String) -> bool {
        let keeps_paths = |source: &&String| !self.streams.contains_key(*source);
        self.sinks.get(sink).is_some_and(|sink| sink.writes_back())
            || sources_reached(self, sink).iter().any(keeps_paths)
    }

    /// Returns the streams and Cassandra tables that a trigger's points reach, each with a pattern for its
    /// series.
    pub fn renamed_outputs(&self, trigger: &Trigger) -> Vec<(Channel, Pattern)> {
        let sources = Vec::from_iter(trigger.sinks.iter().flat_map(|sink| sources_reached(self, sink)));
        let streams = sources
            .iter()
            .filter_map(|name| Some((Channel::Stream((*name).clone()), self.sources.get(*name)?.only()?)));
        let stores = sources.iter().filter_map(|name| self.sources.get(*name)?.store());
        let table =
            |sink: &String| Some((Channel::Table(sink.clone()), self.sinks.get(sink)?.written_table()?));
        streams.chain(trigger.sinks.iter().chain(stores).filter_map(table)).collect()
    }
}

/// Returns the sources in which a sink's output appears, directly or by way of other sources' stores.
fn sources_reached<'a>(config: &'a Config, sink: &'a String) -> BTreeSet<&'a String> {
    let mut sources = BTreeSet::new();
    let mut sinks = vec![sink];
    while let Some(sink) = sinks.pop() {
        sources.extend(config.logs_fed_by(sink, Database::Iotdb));
        for (name, source) in config.sources.iter().filter(|(_, source)| publishes_to(config, sink, source)) {
            let is_new = sources.insert(name);
            if is_new && let Some(store) = source.store() {
                sinks.push(store);
            }
        }
    }
    sources
}

/// Whether the sink may publish points to a topic that the source subscribes to.
fn publishes_to(config: &Config, sink: &str, source: &SourceSettings) -> bool {
    let Some(sink) = config.sinks.get(sink).filter(|sink| !sink.takes_alerts()) else { return false };
    source.subscription().is_some_and(|subscription| sink.may_publish_to(&subscription))
}
