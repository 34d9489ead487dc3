//! The logic that is written in TOML, with its state for each series.
//!
//! A series' key in the state table is its path. A device or series that is watched for silence has a
//! separate row, since points that `where` drops do not count as activity. That row's key starts with `?`,
//! and has an empty measurement for a whole device. A group's key starts with `=`, and that of a series which
//! `latest` names with `@`.

mod alerts;
mod batch;
mod groups;
mod history;
mod input;
mod latest;
mod migration;
mod program;
mod series;
mod step;
mod warnings;
mod windows;

pub use program::Program;

use super::output::Emitter;
use super::table::{Place, StateTable};
use super::{Arrival, Changed, Definition, Output};
use crate::metrics::Merges;
use crate::model::{Assignment, Micros, PartitionId, Watermark};
use history::History;
use input::InputSeries;
use latest::Dependents;
use program::{AlertCause, AlertRule, LATEST_PREFIX, subject_of};
use series::{AlertState, SeriesState};
use step::Evaluation;

/// One trigger's compiled rules, with their state.
pub struct Rules {
    program: Program,
    table: StateTable<SeriesState>,
    pub emitter: Emitter,
    /// Detects input series that share an output series or an alert.
    merges: Merges,
    history: History,
    /// The setting `state.max_size`, which `history` must keep to as well.
    max_size: u64,
    /// When the last batch arrived.
    clock: Micros,
    dependents: Dependents,
    /// A buffer for building the table's keys.
    key: String,
}

impl Rules {
    pub fn new(program: Program, definition: &Definition, emitter: Emitter) -> Self {
        Self {
            program,
            table: StateTable::new(definition.state),
            emitter,
            merges: Merges::default(),
            history: History::default(),
            max_size: definition.state.max_size.0,
            clock: 0,
            dependents: Dependents::default(),
            key: String::new(),
        }
    }

    /// Ends the alerts about devices whose partition has gone to another process, and begins to wait for the
    /// expected devices that are ours.
    pub fn reassign(&mut self, assignments: &[Assignment], clock: Micros, output: &mut dyn Output) {
        for place in self.table.reassign(assignments) {
            let is_foreign = self.table.is_foreign(place);
            let Some((key, series)) = self.table.get(place) else { continue };
            let is_unseen =
                series.is_expected && series.alert.as_ref().is_none_or(|alert| alert.last().is_none());
            let is_foreign = is_foreign.unwrap_or_else(|| {
                is_unseen && assignments.iter().all(|one| one.is_foreign_key(subject_of(key).0))
            });
            if is_foreign && series.alert.is_some() {
                if let Some(firing) = series.take_firing() {
                    self.emitter.resolve(firing, None, clock, output);
                }
            } else if !is_foreign
                && series.is_expected
                && series.alert.is_none()
                && let Some((after, _)) = self.program.watch_of(key)
            {
                series.alert = AlertState::waiting(clock, after, None);
            } else {
                continue;
            }
            self.table.settle(place);
        }
    }

    pub fn repeat_alerts(&mut self, output: &mut dyn Output) {
        for place in self.table.places() {
            if let Some(firing) = self.table.get(place).and_then(|(_, series)| series.firing()) {
                self.emitter.repeat(firing, output);
            }
        }
    }

    /// Passes the rows of one partition to `take`, and removes them. An expected device that has never reported
    /// belongs to the partition that its name hashes to.
    pub fn extract(&mut self, partition_id: PartitionId, assignment: &Assignment, take: Changed<'_>) {
        for place in self.table.places() {
            let row_partition = self.table.partition_id(place);
            let Some((key, series)) = self.table.get(place) else { continue };
            let is_awaited_here = row_partition == PartitionId::default()
                && series.is_expected
                && !assignment.is_foreign_key(subject_of(key).0);
            if (row_partition == partition_id || is_awaited_here)
                && let Some(series) = self.table.extract(place, take)
                && let Some(firing) = series.firing()
            {
                self.emitter.remove_firing(firing);
            }
        }
    }

    /// Runs the timers that are due, and removes expired state.
    pub fn tick(&mut self, watermark: Watermark, output: &mut dyn Output) {
        while let Some(place) = self.table.pop_due(watermark) {
            let is_foreign = self.table.is_foreign(place) == Some(true);
            self.with_row(place, watermark.until, output, |evaluation, input_series, series| {
                evaluation.run_timers(input_series, series, watermark, is_foreign);
            });
            self.table.settle(place);
        }
        self.send_history(watermark.until, output);
        self.evict(Some(watermark), watermark.until, output);
    }

    /// Closes the windows that end at or before `nanos`, and forgets all series.
    pub fn end_series(&mut self, nanos: i128, clock: Micros, output: &mut dyn Output) {
        let places = self.table.places();
        for place in &places {
            self.with_row(*place, clock, output, |evaluation, input_series, series| {
                evaluation.close_windows(input_series, series, nanos);
            });
        }
        for place in places {
            self.table.remove(place);
        }
    }

    /// Lets `act` evaluate a row while no batch is at hand.
    fn with_row(
        &mut self,
        place: Place,
        clock: Micros,
        output: &mut dyn Output,
        act: impl FnOnce(&mut Evaluation<'_>, &InputSeries<'_>, &mut SeriesState),
    ) {
        let Self { program, table, emitter, merges, history, .. } = self;
        let Some((key, series)) = table.get(place).filter(|(key, _)| !key.starts_with(LATEST_PREFIX)) else {
            return;
        };
        let subject = series.subject(key);
        let arrival = Arrival::new(clock, series.precision);
        let (device, measurement) = subject_of(&subject);
        let latest = &latest::values_for(device, program, table);
        let mut evaluation =
            Evaluation { program, emitter, merges, history, output, latest, arrival, emits: true };
        if let Some((_, series)) = table.get(place) {
            let input_series = InputSeries::new(device, measurement, program);
            act(&mut evaluation, &input_series, series);
            if program.may_merge {
                evaluation.check_destination(&input_series);
            }
        }
    }

    /// Sends the windows that a backfill has gathered for its groups. A backfill's clock moves, and so brings
    /// a tick, only once all is read.
    fn send_history(&mut self, clock: Micros, output: &mut dyn Output) {
        let Self { program, emitter, merges, history, .. } = self;
        let Some(settings) = &program.buffering else { return };
        for mut group in std::mem::take(&mut history.groups).into_values() {
            // No value is held beyond the group's last point.
            while group.windows.last_key_value().is_some_and(|(_, last)| last.totals.first.is_none()) {
                group.windows.pop_last();
            }
            let (device, measurement) = subject_of(&group.member);
            let input_series = InputSeries::new(device, measurement, program);
            let arrival = Arrival::new(clock, group.precision);
            let mut latest = vec![None; program.needs.followed.len()];
            for closed in group.windows.into_values() {
                history.look_up(settings.grid.windows(0).end(closed.number) + settings.grace, &mut latest);
                let latest = &latest;
                let mut evaluation =
                    Evaluation { program, emitter, merges, history, output, latest, arrival, emits: true };
                let timestamp = group.precision.of_nanos(closed.nanos);
                evaluation.closed_window(&input_series, &closed.totals.results(settings), timestamp, None);
            }
        }
    }

    /// Returns why the rules can give no right results any more, if so.
    pub fn failure(&self) -> Option<&'static str> {
        let advice = "its groups and the series that `latest` names need more than state.max_size; raise that, or backfill a shorter time";
        (self.history.size as u64 > self.max_size).then_some(advice)
    }

    /// Removes the rows that exceed the size limit or have expired by `watermark`, and resolves their alerts.
    fn evict(&mut self, watermark: Option<Watermark>, clock: Micros, output: &mut dyn Output) {
        while let Some(mut series) = self.table.evict(watermark, &self.emitter) {
            if let Some(firing) = series.take_firing() {
                self.emitter.resolve(firing, None, clock, output);
            }
        }
    }

    /// Loads one row of saved state.
    pub fn restore(&mut self, key: &str, bytes: &[u8]) -> Result<(), String> {
        if let Some(restored) = self.table.restore_part(key, bytes) {
            let place = restored?;
            if self.program.judges_anew && self.table.get(place).is_some_and(|(_, row)| row.notes.is_some()) {
                self.dependents.add(place, &mut self.table);
            }
            return Ok(());
        }
        let place = self.table.restore(key, bytes)?;
        if let Some((_, series)) = self.table.get(place)
            && let Some(firing) = series.firing()
        {
            self.emitter.add_firing(firing);
        }
        Ok(())
    }

    pub fn take_changes(&mut self, changed: Changed<'_>) {
        self.table.take_changes(changed);
    }

    pub fn mark_all_changed(&mut self) {
        self.table.mark_all_changed();
    }

    pub fn next_due(&mut self) -> Option<Micros> {
        let end_of_history = (!self.history.groups.is_empty()).then(|| self.clock.saturating_add(1));
        self.table.next_due().into_iter().chain(end_of_history).min()
    }

    /// Returns the number of rows in the state, and their estimated bytes.
    pub fn state_size(&self) -> (usize, usize) {
        (self.table.len(), self.table.size())
    }

    /// Lists the restored alerts with their last readings, and begins to wait for the expected devices that have never
    /// reported.
    pub fn start(&mut self, arrival: Arrival, output: &mut dyn Output) {
        if self.emitter.firing > 0 {
            for place in self.table.places() {
                if self.table.get(place).is_some_and(|(_, series)| series.firing().is_some()) {
                    self.with_row(place, arrival.clock, output, |evaluation, input_series, series| {
                        evaluation.list_with_last_reading(input_series, &series.alert);
                    });
                }
            }
        }
        let Some(AlertRule { cause: AlertCause::Silence { after, expected, .. }, .. }) =
            &self.program.alert_rule
        else {
            return;
        };
        for key in expected {
            let place = self.table.find(key).unwrap_or_else(|| self.table.touch(key, Arrival::default()));
            if let Some((_, series)) = self.table.get(place)
                && !series.is_expected
            {
                series.is_expected = true;
                if series.alert.is_none() {
                    series.precision = arrival.precision;
                    series.alert = AlertState::waiting(0, *after, None);
                }
                self.table.settle(place);
            }
        }
    }
}
