//! Warns of rules that are valid, but do not do what they seem to say.

use super::program::{AlertCause, AlertRule, Program};
use crate::codec::placeholders::{self, node_number};
use crate::matching::{Paths, Pattern};
use crate::trigger::alert::Per;
use crate::trigger::destination::Destination;
use crate::trigger::{DEFAULT_MAX_AHEAD_SECONDS, Definition, StateLimits};

impl Program {
    pub(super) fn warnings(&self, definition: &Definition) -> Vec<String> {
        let mut warnings = match &self.alert_rule {
            Some(alert_rule) => self.of_alert_rule(alert_rule, definition),
            None => Vec::new(),
        };
        if !definition.late.is_empty() && !self.needs_order() {
            warnings.push("`late` has no effect without a `window` or an alert's `when`".into());
        }
        if definition.max_ahead.as_secs() != DEFAULT_MAX_AHEAD_SECONDS && !self.keeps_series_state() {
            warnings.push("`max_ahead` has no effect without a `window` or an alert's `when`".into());
        }
        if definition.state != StateLimits::default()
            && !self.keeps_series_state()
            && self.alert_rule.is_none()
            && self.needs.followed.is_empty()
        {
            warnings
                .push("`state` has no effect without a `window`, an `alert`, `previous` or `kept`".into());
        }
        warnings.extend(self.needs.warnings.iter().cloned());
        if self.filter_keeps_nothing {
            warnings.push(
                "`kept` is NULL until a point is kept, so `where` keeps none; begin it with `kept.value IS NULL OR`".into(),
            );
        }
        warnings.extend(self.of_into(definition));
        warnings.extend(self.of_nodes(definition));
        warnings.extend(self.of_attributes(definition));
        warnings
    }

    /// Warns of an alert's empty placeholders, ambiguous labels and settings without effect.
    fn of_alert_rule(&self, alert_rule: &AlertRule, definition: &Definition) -> Vec<String> {
        let mut warnings = alert_rule.alert_text.warnings(&self.attributes.names, !self.group_by.is_empty());
        let subject = if self.watches_devices() { "device" } else { "series" };
        if alert_rule.alert_text.labels.contains_key(subject) {
            let names = alert_rule.alert_text.labels.values().flat_map(|text| placeholders::names(text));
            let of_series = names.filter(|name| {
                ["device", "measurement", "series"].contains(name) || node_number(name).is_some()
            });
            let as_path = String::from_iter(of_series.map(|name| format!(".{{{{.{name}}}}}")));
            if self.lost_wildcard(&format!("root.alert{as_path}.labels"), definition).is_some() {
                warnings.push(
                    "its labels do not tell series apart, so in Alertmanager one series resolves another's alert; put {{.series}} into one of `alert.labels`".into(),
                );
            }
        }
        if self.watches_devices() && alert_rule.alert_text.placeholders().any(|name| name == "measurement") {
            warnings.push("{{.measurement}} in its alert will be empty, as a silent device has none; set alert.per = \"series\" to watch each series".into());
        }
        if let AlertCause::Condition { when, .. } = &alert_rule.cause {
            for (key, condition) in [("where", &self.filter), ("having", &self.having)] {
                if condition.as_ref() == Some(when) {
                    warnings.push(format!(
                        "`{key}` leaves out all that would resolve its alert; `when` alone is enough, so remove `{key}`"
                    ));
                }
            }
            if definition.alert.as_ref().is_some_and(|alert| alert.per == Per::Series) {
                warnings.push("`alert.per` has no effect without `silent_for`".into());
            }
        }
        if definition.into.is_some() && definition.sinks.iter().all(|sink| sink.takes_alerts) {
            warnings.push("`into` has no effect, as its sinks take alerts and not points".into());
        }
        warnings
    }

    /// Whether the alert is about the silence of whole devices.
    fn watches_devices(&self) -> bool {
        matches!(self.alert_rule, Some(AlertRule { cause: AlertCause::Silence { per: Per::Device, .. }, .. }))
            && self.group_by.is_empty()
    }

    /// Names a wildcard of the path that `into` leaves out. An alert for each device may leave out the
    /// measurement.
    fn lost_wildcard(&self, into: &str, definition: &Definition) -> Option<String> {
        let ending = if self.watches_devices() { ".{{.measurement}}" } else { "" };
        let into = Destination::of_result(&format!("{}{ending}", into.trim()), "name").ok()?;
        // A group is meant to merge its series. Groups that share an output are reported as they do.
        let mut paths = definition.path.included.iter().filter(|_| self.group_by.is_empty());
        paths.find_map(|path| into.lost_wildcard(path))
    }

    /// Warns if `into` gives several series the same output.
    fn of_into(&self, definition: &Definition) -> Option<String> {
        let lost = self.lost_wildcard(definition.into.as_ref()?, definition)?;
        Some(format!(
            "`into` leaves out the {lost} of its path, so series that differ there overwrite each other; \
             add {{{{.device}}}}, {{{{.measurement}}}} or that node's placeholder"
        ))
    }

    /// Warns of a placeholder or a call for a node that no series of the path has.
    fn of_nodes(&self, definition: &Definition) -> Option<String> {
        if !definition.path.included.iter().all(Pattern::has_fixed_depth) {
            return None;
        }
        let last = definition.path.depth() as i64;
        let is_beyond = |number: i64| number > last || number < -last - 1;
        let in_alert = self.alert_rule.iter().flat_map(|alert_rule| alert_rule.alert_text.placeholders());
        let mut names = definition.into.iter().flat_map(|into| placeholders::names(into)).chain(in_alert);
        let problem = match names.find(|name| node_number(name).is_some_and(is_beyond)) {
            Some(name) => format!("{{{{.{name}}}}} will be empty"),
            None => {
                format!("node({}) will be NULL", self.needs.nodes.iter().find(|number| is_beyond(**number))?)
            }
        };
        Some(format!("{problem}, as its path ends with node {last}; `root` is node 0"))
    }

    /// Warns of attributes that nothing uses, or that are NULL for some series.
    fn of_attributes(&self, definition: &Definition) -> Vec<String> {
        let mut used = Vec::from_iter(self.needs.attributes.iter().map(String::as_str));
        used.extend(self.alert_rule.iter().flat_map(|alert_rule| alert_rule.alert_text.placeholders()));
        let mut warnings = definition.attribute_warnings(|name| used.contains(&name), &used);

        let is_always_set = |name: &&String| {
            definition.with.contains_key(*name)
                || definition
                    .overrides
                    .iter()
                    .any(|(path, texts)| texts.contains_key(*name) && definition.path.is_within([path]))
        };
        if !self.needs.tests_null {
            warnings.extend(self.needs.attributes.iter().filter(|name| !is_always_set(name)).map(|name| {
                format!("`{name}` is NULL for the series that no override sets it for; give it a default in `with`")
            }));
        }
        warnings
    }
}
