//! Warns of settings that are valid, but probably not what the user meant.

use std::collections::BTreeMap;

use super::{Config, Trigger};
use crate::matching::Pattern;
use crate::model::{Precision, path};
use crate::net::Database;
use crate::source::SourceSettings;

/// The unit of each source's timestamps, by its name.
type Units<'a> = BTreeMap<&'a String, Precision>;

impl Config {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.sources.is_empty() {
            warnings.push(
                "no source is configured, so no point comes in; add a [sources.NAME] table or a stream"
                    .into(),
            );
        }
        if self.triggers.is_empty() {
            warnings.push("there is no trigger, so no point goes out; add a [triggers.NAME] table, or run CREATE TRIGGER".into());
        }
        for name in self.sinks.keys() {
            if !self.triggers.values().any(|trigger| trigger.sinks.contains(name)) {
                warnings.push(format!("no trigger uses the sink {name}"));
            }
        }
        for (name, sink) in &self.sinks {
            warnings.extend(sink.warnings().iter().map(|warning| format!("sink {name}: {warning}")));
        }
        for (name, stream) in &self.streams {
            warnings.extend(stream.warnings.iter().map(|warning| format!("stream {name}: {warning}")));
        }
        for (name, source) in &self.sources {
            let kind = if source.stream().is_some() { "stream" } else { "source" };
            warnings.extend(source.warnings().iter().map(|warning| format!("{kind} {name}: {warning}")));
            for (other_name, other) in self.sources.range::<String, _>(..name) {
                if let Some(conflict) = source.conflict(name, &**other, other_name) {
                    warnings.push(format!("the sources {other_name} and {name} {conflict}"));
                }
            }
        }
        for path in &self.general.journal.keep {
            if !has_series(path) || !self.sources.values().any(|source| source.may_have(path)) {
                warnings.push(format!("journal.keep has {path}, which matches no series of any source"));
            }
        }
        if !self.users.is_empty()
            && self.general.admin.tls.is_none()
            && !self.general.admin.listen.ip().is_loopback()
        {
            warnings.push(
                "without admin.tls, logins cross the network unencrypted; set its `cert_file` and `key_file`"
                    .into(),
            );
        }
        let units = Units::from_iter(self.sources.iter().map(|(name, source)| (name, source.precision())));
        for (name, trigger) in &self.triggers {
            let all = self.source_warnings(trigger).into_iter().chain(self.sink_warnings(trigger, &units));
            let all = all.chain(trigger.analysis.warnings.iter().cloned());
            warnings.extend(all.map(|warning| format!("trigger {name}: {warning}")));
        }
        warnings
    }

    /// Warns where a trigger's points do not fit the databases that its sinks write to.
    fn sink_warnings(&self, trigger: &Trigger, units: &Units<'_>) -> Vec<String> {
        let selector = &trigger.selector;
        let mut warnings = Vec::new();
        let is_read = |name: &String| {
            selector.sees(name)
                && self.sources.get(name).is_some_and(|source| source.may_have(&selector.path))
        };
        let own_units = Vec::from_iter(units.iter().filter(|(name, _)| is_read(name)).map(|(_, unit)| *unit));
        for (name, sink) in trigger.sinks.iter().filter_map(|name| self.sinks.get_key_value(name)) {
            for (log, unit) in
                self.logs_fed_by(name, Database::Iotdb).filter_map(|log| units.get_key_value(log))
            {
                let mut sent_units = own_units.iter().map(|own| sink.precision.unwrap_or(*own));
                if let Some(sent) = sent_units.find(|sent| sent != unit) {
                    warnings.push(format!(
                        "the sink {name} gets timestamps in {sent}, but the database of {log} counts in {unit}; \
                         set the sink's `precision`, or its `feeds = []` if it writes to another"
                    ));
                }
            }
            if trigger.logic.script.is_none() {
                let has_many_measurements = trigger.logic.only_filters()
                    && selector.path.included.iter().any(Pattern::ends_with_wildcard);
                warnings.extend(sink.warnings_for_points(name, &own_units, has_many_measurements));
            }
        }
        warnings
    }

    /// Warns where a trigger does not fit the sources that it sees.
    fn source_warnings(&self, trigger: &Trigger) -> Vec<String> {
        let selector = &trigger.selector;
        let mut warnings = Vec::new();
        let seen = Vec::from_iter(self.sources.iter().filter(|(name, _)| selector.sees(name)));
        let fitting = Vec::from_iter(
            seen.iter().map(|(_, source)| *source).filter(|source| source.may_have(&selector.path)),
        );
        let sources = Vec::from_iter(seen.iter().map(|(_, source)| *source));
        for path in &selector.path.included {
            let subject =
                if selector.path.included.len() > 1 { format!("its path {path}") } else { "its path".into() };
            warnings.extend(path_problem(path, &sources).map(|problem| format!("{subject} {problem}")));
        }
        for hidden in trigger.named_sources.iter().flatten().filter(|name| !selector.sees(name)) {
            warnings.push(format!(
                "it gets the points of {hidden} only from the log that its store feeds; if that is another database's, set the sink's `feeds = []`"
            ));
        }
        let partitioned = fitting.iter().filter(|source| source.capabilities().is_partitioned);
        let has_leases = fitting.iter().any(|source| source.has_leases());
        if has_leases
            && fitting.len() > 1
            && (trigger.analysis.joins_devices || trigger.logic.alert.is_some())
        {
            warnings.push(
                "it has a state for each partition of a source with a `state_topic`, which the points of its other sources do not reach; set its `sources`".into(),
            );
        } else if has_leases && trigger.analysis.joins_devices {
            if !fitting.iter().all(|source| source.has_key_depth()) {
                warnings.push(
                    "its `group_by` or `latest` sees only one partition; set `key_depth` on the sink that fills the topic, and on this source".into(),
                );
            }
        } else if trigger.analysis.joins_devices && partitioned.clone().next().is_some() {
            warnings.push(
                "its `group_by` or `latest` sees only the partitions of one worker, so it is right only with a single worker, or with `key_depth` on the sink that fills the topic".into(),
            );
        }
        let topics = partitioned.filter_map(|source| source.subscription()).map(|one| one.topics.len());
        if trigger.logic.alert.as_ref().is_some_and(|alert| !alert.expected.is_empty())
            && topics.sum::<usize>() > 1
        {
            warnings.push(
                "with several Kafka topics, a worker can report an `expected` device as silent though another worker gets its points; have the trigger's `sources` read only one topic"
                    .into(),
            );
        }
        warnings
    }
}

/// Says why a pattern matches none of the series of these sources, if that is so.
fn path_problem(path: &Pattern, sources: &[&SourceSettings]) -> Option<&'static str> {
    let fitting = Vec::from_iter(sources.iter().filter(|source| source.may_have(path)));
    let is_flat = |source: &&&SourceSettings| source.stream().is_some_and(|stream| !stream.has_devices());
    if !has_series(path) {
        Some("matches no series, since a series has a device and a measurement; end it with `.**`")
    } else if fitting.is_empty() && !sources.is_empty() {
        Some("matches no series of the streams that it sees, which lie below root.<stream>")
    } else if !fitting.is_empty() && fitting.iter().all(|source| skips_the_key(source, path)) {
        Some("lacks the node that the stream's KEY gives; put `*` before the field")
    } else if path.depth() == 2 && path.wildcards().eq([(2, false)]) && !fitting.iter().any(is_flat) {
        Some(
            "matches no device below its second node, as a last `*` stands for a measurement; end it with `**` to take all that is below",
        )
    } else {
        None
    }
}

/// Whether the pattern can match a series, which has at least a device and a measurement.
fn has_series(path: &Pattern) -> bool {
    "root.*.**".parse().is_ok_and(|series: Pattern| series.overlaps(path))
}

/// Whether the pattern names a declared field directly below the stream, where the value of the stream's KEY
/// belongs.
fn skips_the_key(source: &SourceSettings, pattern: &Pattern) -> bool {
    let Some(stream) = source.stream().filter(|stream| !stream.key.is_empty()) else { return false };
    path::split(&pattern.to_string())
        .nth(2)
        .is_some_and(|node| stream.fields.find(&path::unquote(node)).is_some())
}
