//! Makes a trigger's alert carry what the placeholders of its sinks ask for.
//!
//! A sink sees only an alert's labels and annotations. So a reading or an attribute that a `body` names
//! becomes an annotation of that name.

use std::collections::BTreeSet;

use super::Config;
use crate::codec::placeholders::node_number;
use crate::setting::{is_secret, suggest};
use crate::sink::shape::ALERT_NAMES;
use crate::trigger::Definition;

/// Adds the annotations that the trigger's sinks need. Returns a warning for each placeholder that will not
/// give what it seems to.
pub(super) fn provide(definition: &mut Definition, config: &Config) -> Vec<String> {
    let Some(alert) = &mut definition.alert else { return Vec::new() };
    let overridden = definition.overrides.iter().flat_map(|(_, texts)| texts.keys());
    let attributes = Vec::from_iter(definition.with.keys().chain(overridden).map(String::as_str));
    let has_groups = !definition.group_by.is_empty();
    let groups_by_node = |number: i64| {
        definition
            .group_by
            .iter()
            .any(|text| text.replace(' ', "").eq_ignore_ascii_case(&format!("node({number})")))
    };
    let mut warnings = Vec::new();
    for sink in definition.sinks.iter().filter(|sink| sink.takes_alerts).map(|sink| &sink.name) {
        let placeholders = config.sinks.get(sink).into_iter().flat_map(|sink| sink.placeholders());
        for name in BTreeSet::from_iter(placeholders) {
            let is_own = alert.labels.get(name).is_some_and(|text| !text.is_empty())
                || alert.annotations.contains_key(name);
            let is_of_path = ["device", "measurement"].contains(&name) || node_number(name).is_some();
            // A sink takes the path's parts from the label `series` or `device`, if the alert has left that as it is.
            let has_path_label =
                !has_groups && !["series", "device"].iter().any(|label| alert.labels.contains_key(*label));
            let needs_no_annotation = match name {
                _ if ALERT_NAMES.contains(&name) => {
                    if is_own {
                        warnings.push(format!("{{{{.{name}}}}} in the sink {sink} is the alert's own, and hides its label or annotation of that name; rename that label or annotation"));
                    }
                    true
                }
                "alertname" => true,
                "group" if has_groups => true,
                "series" if has_groups || has_path_label => true,
                _ => is_own || (is_of_path && has_path_label),
            };
            if needs_no_annotation {
                continue;
            }
            if attributes.contains(&name) && is_secret(name) {
                warnings.push(format!(
                    "the sink {sink} gets no {{{{.{name}}}}}, since an alert is stored and shown; put that secret into the sink"
                ));
                continue;
            }
            let can_be_added = ["value", "timestamp"].contains(&name)
                || attributes.contains(&name)
                || ((is_of_path || name == "series") && !has_groups)
                || node_number(name).is_some_and(groups_by_node);
            if can_be_added {
                alert.annotations.insert(name.into(), format!("{{{{.{name}}}}}"));
            } else {
                let own = alert.labels.keys().chain(alert.annotations.keys()).map(String::as_str);
                let advice = suggest(name, own.chain(ALERT_NAMES).chain(["alertname", "series", "value"]));
                warnings
                    .push(format!("its alert has no {{{{.{name}}}}}, which the sink {sink} names{advice}"));
            }
        }
    }
    warnings
}
