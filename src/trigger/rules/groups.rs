//! Checks that a trigger with `group_by` names its results only by what is the same throughout a group.

use super::program::{AlertCause, Program};
use crate::codec::placeholders::{self, node_number};
use crate::expression::{CompiledExpression, SeriesPart};
use crate::matching::Pattern;
use crate::setting::Invalid;
use crate::trigger::Definition;
use crate::trigger::alert::Per;

/// What the series of a group have in common.
struct Common<'a> {
    /// The parts that `group_by` names.
    grouped: Vec<SeriesPart>,
    definition: &'a Definition,
}

impl Common<'_> {
    /// Whether a part is the same for all series of a group.
    fn has(&self, part: &SeriesPart) -> bool {
        let paths = &self.definition.path.included;
        let has_device = || self.grouped.contains(&SeriesPart::Device);
        if self.grouped.contains(part) || self.grouped.contains(&SeriesPart::Series) {
            return true;
        }
        match part {
            SeriesPart::Series => self.has(&SeriesPart::Device) && self.has(&SeriesPart::Measurement),
            SeriesPart::Device => {
                self.depth().is_some_and(|depth| (1..depth).all(|number| self.has_node(number)))
            }
            SeriesPart::Measurement => self.has_node(-1),
            SeriesPart::Node(number) => {
                let is_in_device = |path: &Pattern| *number < -1 || (0..path.depth() as i64).contains(number);
                self.has_node(*number) || (has_device() && paths.iter().all(is_in_device))
            }
            SeriesPart::Attribute(name) => {
                self.definition.overrides.iter().all(|(_, texts)| !texts.contains_key(name))
            }
        }
    }

    /// Returns the number of the measurement's node, if that is the same for all series.
    fn depth(&self) -> Option<i64> {
        let depth = self.definition.path.depth();
        let has_this_depth = |path: &Pattern| path.has_fixed_depth() && path.depth() == depth;
        self.definition.path.included.iter().all(has_this_depth).then_some(depth as i64)
    }

    /// Whether `group_by` names a node, by either of its numbers, or the path fixes it.
    fn has_node(&self, number: i64) -> bool {
        let other = self
            .depth()
            .map_or(number, |depth| if number < 0 { number + depth + 1 } else { number - depth - 1 });
        let is_grouped = |number: i64| {
            self.grouped.contains(&SeriesPart::Node(number))
                || (number == -1 && self.grouped.contains(&SeriesPart::Measurement))
        };
        let mut names = self.definition.path.included.iter().map(|path| path.name_at(number));
        let fixed = names.next().flatten();
        is_grouped(number) || is_grouped(other) || (fixed.is_some() && names.all(|name| name == fixed))
    }

    /// Refuses a text with a placeholder that differs within a group.
    fn check_placeholders(&self, key: &str, text: &str) -> Result<(), Invalid> {
        for name in placeholders::names(text) {
            let part = match name {
                "device" => SeriesPart::Device,
                "measurement" => SeriesPart::Measurement,
                "series" => SeriesPart::Series,
                _ => node_number(name).map_or_else(|| SeriesPart::Attribute(name.into()), SeriesPart::Node),
            };
            if !self.has(&part) {
                let problem = format!(
                    "{{{{.{name}}}}} differs within a group; add {} to `group_by`",
                    as_written(&part)
                );
                return Err(Invalid::new(key, problem));
            }
        }
        Ok(())
    }
}

/// Returns a part as it is written in `group_by`.
fn as_written(part: &SeriesPart) -> String {
    match part {
        SeriesPart::Device => "device".into(),
        SeriesPart::Measurement => "measurement".into(),
        SeriesPart::Series => "series".into(),
        SeriesPart::Node(number) => format!("node({number})"),
        SeriesPart::Attribute(name) => name.clone(),
    }
}

impl Program {
    /// Refuses a `group_by` that does not fit the other settings, or under which a result has no single name.
    pub(super) fn check_groups(&self, definition: &Definition) -> Result<(), Invalid> {
        if self.group_by.is_empty() {
            return Ok(());
        }
        if self.windowing.is_none() && self.alert_rule.is_none() {
            return Err(Invalid::new("group_by", "needs a `window` or an `alert`"));
        }
        let common = Common {
            grouped: self.group_by.iter().filter_map(CompiledExpression::series_part).collect(),
            definition,
        };
        match &definition.into {
            Some(into) => common.check_placeholders("into", into)?,
            None if self.alert_rule.is_none() || definition.sinks.iter().any(|sink| !sink.takes_alerts) => {
                return Err(Invalid::new(
                    "group_by",
                    "needs `into`, which names the series of a group's result",
                ));
            }
            None => {}
        }
        if let Some(part) = self.needs.parts_of_windows.iter().find(|part| !common.has(part)) {
            let problem = format!(
                "the window's result depends on {}, which differs within a group; group by it, or use it inside an aggregate",
                as_written(part)
            );
            return Err(Invalid::new("group_by", problem));
        }
        let Some(alert_rule) = &self.alert_rule else { return Ok(()) };
        if let AlertCause::Silence { per, expected, .. } = &alert_rule.cause
            && (*per == Per::Series || !expected.is_empty())
        {
            return Err(Invalid::new("group_by", "goes with neither `alert.per` nor `alert.expected`"));
        }
        for (name, text) in &alert_rule.alert_text.labels {
            common.check_placeholders(&format!("alert.labels.{name}"), text)?;
        }
        // The annotations of an alert on points are about the series that has raised it.
        if self.windowing.is_some() || !self.has_condition() {
            for (name, text) in &alert_rule.alert_text.annotations {
                common.check_placeholders(&format!("alert.annotations.{name}"), text)?;
            }
        }
        Ok(())
    }
}
