//! Refuses triggers whose output would come back to them through a broker.

use std::collections::{BTreeMap, BTreeSet};

use super::{Config, Trigger};
use crate::setting::Invalid;
use crate::sink::SinkSettings;
use crate::source::SourceSettings;

pub(super) fn check(config: &Config) -> Result<(), Invalid> {
    let mut feeds: BTreeMap<&str, BTreeSet<&str>> = config
        .triggers
        .iter()
        .map(|(name, trigger)| (name.as_str(), fed_triggers(config, trigger)))
        .collect();
    // A trigger that feeds none of those left is on no loop.
    loop {
        let left: BTreeSet<_> = feeds.keys().copied().collect();
        feeds.retain(|_, fed| !fed.is_disjoint(&left));
        if feeds.len() == left.len() {
            break;
        }
    }
    let mut walk = Vec::new();
    let mut next = feeds.keys().next().copied();
    while let Some(name) = next {
        if let Some(start) = walk.iter().position(|earlier| *earlier == name) {
            let around = walk.split_off(start).join(" → ");
            let problem = format!(
                "its output comes back to it through an MQTT source ({around} → {name}); \
                 publish to another topic, or leave that source out of `sources`"
            );
            return Err(Invalid::new(&format!("triggers.{name}"), problem));
        }
        walk.push(name);
        next = feeds.get(name).and_then(|fed| fed.iter().copied().find(|fed| feeds.contains_key(fed)));
    }
    Ok(())
}

fn fed_triggers<'a>(config: &'a Config, trigger: &Trigger) -> BTreeSet<&'a str> {
    let sinks = || trigger.sinks.iter().filter_map(|name| config.sinks.get(name));
    let fed_sources = config.sources.iter().filter(|(_, source)| sinks().any(|sink| feeds(sink, source)));
    let fed = fed_sources
        .flat_map(|(source, _)| config.triggers.iter().filter(|(_, other)| other.selector.sees(source)));
    fed.filter(|(_, other)| other.selector.path.overlaps(&trigger.selector.path))
        .map(|(name, _)| name.as_str())
        .collect()
}

fn feeds(sink: &SinkSettings, source: &SourceSettings) -> bool {
    let (SinkSettings::Mqtt(sink), SourceSettings::Mqtt(source)) = (sink, source) else { return false };
    let same_broker = matches!((sink.broker(), source.broker()), (Ok(a), Ok(b)) if a.is_same_server(&b));
    same_broker && source.filters().any(|filter| sink.may_publish_to(filter))
}
