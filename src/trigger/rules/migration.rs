//! Decides which state is kept when a trigger's definition changes.

use std::time::Duration;

use tracing::warn;

use super::Rules;
use super::input::InputSeries;
use super::program::{LATEST_PREFIX, Program, SILENCE_PREFIX, covers, is_of_group, subject_of};
use super::series::{AlertState, SeriesState};
use crate::expression::Followed;
use crate::model::Micros;
use crate::trigger::table::StateEntry;
use crate::trigger::{Definition, Output, Select};

/// The next definition, and what it has in common with the last.
struct Successor<'a> {
    definition: &'a Definition,
    program: &'a Program,
    same_path: bool,
    /// Whether each series is still in the group that it was in, if in any.
    same_groups: bool,
    same_windows: bool,
    same_recipients: bool,
    /// Whether an alert condition that held under the last definition also holds under this one.
    same_condition: bool,
}

impl Rules {
    /// Drops the state that does not fit the next definition, or all state if there is none. Dropped alerts
    /// are resolved.
    pub fn migrate(
        &mut self,
        own: &Definition,
        next: Option<(&Definition, &Program)>,
        clock: Micros,
        output: &mut dyn Output,
    ) {
        let successor =
            next.map(|(definition, program)| Successor::new((own, &self.program), definition, program));
        let mut lost_windows = 0;
        for place in self.table.places() {
            let Some((key, series)) = self.table.get(place) else { continue };
            let successor = successor.as_ref().filter(|successor| successor.wants(key, series));
            if successor.is_none_or(|successor| !successor.same_windows) {
                if series.has_open_window() {
                    lost_windows += 1;
                }
                series.window = None;
                series.buffered = None;
                if let Some(notes) = &mut series.notes {
                    notes.judged = None;
                }
            } else if let Some((windows, settings)) =
                series.buffered.as_mut().zip(self.program.buffering.as_ref())
            {
                windows.freeze_expired(settings);
            }
            if successor.is_none_or(|successor| !successor.keeps_alert(key, series)) {
                let again = successor.and_then(|successor| successor.pending_alert(key, series));
                if let Some(firing) = series.take_firing() {
                    self.emitter.resolve(firing, None, clock, output);
                }
                if let Some(notes) = series.notes.as_mut().filter(|_| again.is_none()) {
                    notes.holding.clear();
                }
                series.alert = again;
            }
            match successor {
                Some(Successor { program, .. }) => {
                    series.idle = program.windowing.and_then(|windowing| windowing.idle);
                    series.is_expected &= program.watch_of(key).is_some_and(|(_, is_expected)| is_expected);
                }
                None => {
                    self.table.remove(place);
                }
            }
        }
        if lost_windows > 0 {
            warn!(
                trigger = own.name,
                series = lost_windows,
                "the trigger has changed, so open windows end without a result"
            );
        }
    }
}

impl<'a> Successor<'a> {
    fn new(
        (last, last_program): (&Definition, &Program),
        definition: &'a Definition,
        program: &'a Program,
    ) -> Self {
        let shape = |program: &Program| {
            let boundaries = program.windowing.map(|windowing| windowing.boundaries());
            let buffers = program.buffering.as_ref().map(|settings| (settings.grid.clone(), settings.width));
            (boundaries, buffers, program.needs.aggregates.clone())
        };
        let condition = |definition: &Definition| {
            let Definition { alert, select, with, overrides, .. } = definition;
            let alert = alert.as_ref().map(|alert| (alert.when.clone(), alert.hold));
            // An attribute that only the alert's texts use makes no difference.
            let results = select.iter().flat_map(Select::results).map(|(_, text)| text);
            let text = String::from_iter(alert.iter().filter_map(|(when, _)| when.as_deref()).chain(results));
            let of_paths = overrides.iter().map(|(path, texts)| (path.clone().into(), texts));
            let attributes = [(definition.path.clone(), with)].into_iter().chain(of_paths);
            let used = attributes.flat_map(|(path, texts)| {
                let named = texts.iter().filter(|(name, _)| text.contains(*name));
                named.map(move |(name, value)| (path.clone(), name.clone(), value.clone()))
            });
            (alert, select.clone(), Vec::from_iter(used))
        };
        let groups = |definition: &'_ Definition, program: &Program| {
            let is_named = |name: &String| definition.group_by.iter().any(|text| text.contains(name));
            let attributes = program.attributes.names.iter().any(is_named);
            (
                program.group_by.clone(),
                attributes.then(|| (definition.with.clone(), definition.overrides.clone())),
            )
        };
        let keeps_members = definition.path == last.path
            || last.path.included.iter().all(|path| definition.path.covers(path));
        let same_groups = groups(definition, program) == groups(last, last_program)
            && (program.group_by.is_empty() || keeps_members);
        Self {
            same_path: definition.path == last.path,
            same_groups,
            same_windows: same_groups && shape(program) == shape(last_program),
            same_recipients: (&definition.sinks, &definition.into) == (&last.sinks, &last.into),
            same_condition: same_groups && condition(definition) == condition(last),
            definition,
            program,
        }
    }

    /// Whether the successor keeps this row. A device or series that is no longer `expected` stays watched
    /// only if it is reporting.
    fn wants(&self, key: &str, series: &SeriesState) -> bool {
        let is_reporting = matches!(series.alert.as_deref(), Some(AlertState::Pending { last: Some(_), .. }));
        let is_watched =
            |(_, is_expected): (Duration, bool)| is_expected || is_reporting || !series.is_expected;
        if let Some(path) = key.strip_prefix(LATEST_PREFIX) {
            return self.program.needs.followed.iter().any(|followed| match followed {
                Followed::Sibling(name) => subject_of(path).1 == name,
                Followed::Series(followed) => path == followed,
            });
        }
        let is_covered = if is_of_group(key) {
            self.same_groups
        } else {
            self.same_path || covers(&self.definition.path, key)
        };
        is_covered && (!key.starts_with(SILENCE_PREFIX) || self.program.watch_of(key).is_some_and(is_watched))
    }

    /// Whether the row's alert carries over as it is. A firing alert must keep its labels and recipients, and
    /// a pending one its condition.
    fn keeps_alert(&self, key: &str, series: &SeriesState) -> bool {
        let is_watch = key.starts_with(SILENCE_PREFIX);
        let Some(firing) = series.firing() else { return self.same_condition && !is_watch };
        let Some(alert_rule) = &self.program.alert_rule else { return false };
        if !self.same_groups || (!is_watch && !self.program.has_condition()) {
            return false;
        }
        let subject = series.subject(key);
        let (device, measurement) = subject_of(&subject);
        let input_series = InputSeries::new(device, measurement, self.program);
        let subject = input_series.subject(self.program, None);
        let labels = alert_rule.alert_text.labels(&self.definition.name, &subject);
        self.same_recipients && labels == firing.alert.labels
    }

    /// Returns the pending alert that replaces one that cannot carry over. An alert whose cause is unchanged
    /// thus fires again without waiting for a point.
    fn pending_alert(&self, key: &str, series: &SeriesState) -> Option<Box<AlertState>> {
        let wait = match self.program.watch_of(key) {
            Some((after, _)) => after,
            None if self.same_condition && series.firing().is_some() => Duration::ZERO,
            None => return None,
        };
        AlertState::waiting(0, wait, series.alert.as_ref()?.last().cloned())
    }
}
