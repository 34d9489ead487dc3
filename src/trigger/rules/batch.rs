//! Runs the points of one batch through the rules, row by row.

use std::collections::BTreeSet;

use super::Rules;
use super::input::InputSeries;
use super::latest::{Following, Reach};
use super::program::{AlertCause, AlertRule, SILENCE_PREFIX};
use super::series::SeriesState;
use super::step::Evaluation;
use crate::expression::{Reading, Scope};
use crate::metrics::Warning;
use crate::model::{Batch, Column, Kind, PartitionId, Point};
use crate::trigger::alert::Per;
use crate::trigger::buffered::BufferedWindows;
use crate::trigger::table::{Place, StateTable};
use crate::trigger::{Arrival, Output};

/// A column of the batch that is being evaluated.
struct InputColumn<'a> {
    column: Column<'a>,
    /// The column's index in the batch.
    number: u32,
    input_series: InputSeries<'a>,
    /// Whether the trigger's path matches the column. A BEFORE trigger passes the other columns on.
    is_chosen: bool,
    is_traced: bool,
    /// The series' row in the table, or its group's if it needs none of its own. `None` if the rules keep no state.
    place: Option<Place>,
    /// The group's row, if the series has one of its own.
    group_place: Option<Place>,
    /// The last row that `where` kept.
    last_kept: Option<usize>,
}

/// Joins the parts into a key, in a buffer that is reused to save allocations.
fn write_key<'a>(buffer: &'a mut String, parts: &[&str]) -> &'a str {
    buffer.clear();
    buffer.extend(parts.iter().copied());
    buffer
}

/// Finds or makes the row with this key for a series' group.
fn touch_group(
    table: &mut StateTable<SeriesState>,
    key: &str,
    member: &InputSeries<'_>,
    arrival: Arrival,
) -> Place {
    let place = table.touch(key, arrival);
    if let Some((_, group @ SeriesState { notes: None, .. })) = table.get(place) {
        group.notes.get_or_insert_default().member = member.path().into();
    }
    place
}

/// Restarts the `silent_for` timer of the input's device, series or group, if `where` kept any of its points.
#[inline]
fn restart_silence_timer(
    evaluation: &mut Evaluation<'_>,
    table: &mut StateTable<SeriesState>,
    key: &mut String,
    batch: &Batch<'_>,
    input: &InputColumn<'_>,
) {
    let Some(AlertRule { cause: AlertCause::Silence { after, per, expected }, .. }) =
        &evaluation.program.alert_rule
    else {
        return;
    };
    let Some(row) = input.last_kept else { return };
    let InputSeries { device, measurement, .. } = input.input_series;
    if *per == Per::Device && !expected.is_empty() {
        check_expected(evaluation, table, key, expected, (device, measurement));
    }
    let last = batch.times().nth(row).zip(input.column.get(row));
    let measurement = if *per == Per::Device { "" } else { measurement };
    let arrival = evaluation.arrival;
    let place = match &input.input_series.group {
        Some(group) => {
            touch_group(table, write_key(key, &[SILENCE_PREFIX, &group.key]), &input.input_series, arrival)
        }
        None => table.touch(write_key(key, &[SILENCE_PREFIX, device, ".", measurement]), arrival),
    };
    if let Some((_, series)) = table.get(place) {
        let last = last.map(|(timestamp, value)| Reading { timestamp, value: value.owned() });
        let timestamp = last.as_ref().map(|last| last.timestamp);
        evaluation.about(&input.input_series, timestamp, |evaluation| {
            evaluation.note_activity(series, *after, last);
        });
    }
    table.settle(place);
}

/// Warns if `expected` was meant to watch this series, but names the series itself or a device above it.
fn check_expected(
    evaluation: &Evaluation<'_>,
    table: &mut StateTable<SeriesState>,
    key: &mut String,
    expected: &BTreeSet<String>,
    (device, measurement): (&str, &str),
) {
    let warnings = &evaluation.emitter.metrics.warnings;
    if expected.contains(write_key(key, &[SILENCE_PREFIX, device, ".", measurement, "."])) {
        warnings.report(Warning::ExpectedSeries, 1, || format!("{device}.{measurement}"));
    }
    for parent in device.match_indices('.').filter_map(|(end, _)| device.get(..end)) {
        let key = write_key(key, &[SILENCE_PREFIX, parent, "."]);
        // A parent that has series of its own is rightly watched.
        if expected.contains(key)
            && let Some((_, series)) = table.find(key).and_then(|place| table.get(place))
            && series.firing().is_some()
            && series.alert.as_ref().is_some_and(|alert| alert.last().is_none())
        {
            warnings.report(Warning::ExpectedParent, 1, || device.into());
        }
    }
}

impl Rules {
    /// Keeps a batch's points of the series that `latest` names by their paths, ahead of a backfill.
    pub fn keep_followed(&mut self, batch: &Batch<'_>, arrival: Arrival) {
        let Self { program, table, history, .. } = self;
        Following::new(batch, program, table).keep_history(batch, arrival, program, history);
    }

    /// Runs the points of the `chosen` columns through the rules, row by row.
    pub fn take(&mut self, batch: &Batch<'_>, chosen: &[u32], arrival: Arrival, output: &mut dyn Output) {
        let Self { program, table, emitter, merges, history, dependents, key, .. } = self;
        let device = batch.device();
        let mut inputs = Vec::with_capacity(chosen.len());
        // A filter passes changes on as they are, with their details.
        let copies = batch.details.is_some() && program.only_filters() && emitter.onward.is_none();
        if program.only_filters() {
            emitter.set_layout(batch.layout);
        }
        let mut copied = Vec::new();
        let traced = emitter.trace.tracer.columns(batch, None);
        for (number, (column, is_chosen)) in (0..).zip(batch.flagged_columns(chosen)) {
            if column.kind != Kind::Value {
                if is_chosen {
                    copied.push(number);
                    emitter.counters.points_in += 1;
                }
                continue;
            }
            if !(is_chosen || emitter.onward.is_some()) || column.points() == 0 {
                continue;
            }
            let input_series = InputSeries::new(device, column.name(), program);
            let group = input_series.group.as_ref().filter(|_| is_chosen);
            if group.is_some_and(|group| group.values.contains(&None)) {
                emitter.metrics.warnings.report(Warning::MissingGroup, 1, || input_series.path().into());
            }
            if let Some(group) = group
                && ![PartitionId::default(), PartitionId::UNKNOWN].contains(&arrival.partition_id)
                && emitter.metrics.group_partitions.lock().is_shared(arrival.partition_id, &group.key)
            {
                emitter.metrics.warnings.report(Warning::SplitGroup, 1, || input_series.path().into());
            }
            let mut group_place = group
                .filter(|_| program.shares_state())
                .map(|group| touch_group(table, &group.key, &input_series, arrival));
            let needs_only_group_row =
                group_place.is_some() && program.windowing.is_some() && !program.needs.earlier_points;
            let place = if needs_only_group_row {
                group_place.take()
            } else if program.keeps_series_state() && is_chosen {
                Some(table.touch(write_key(key, &[device, ".", input_series.measurement]), arrival))
            } else {
                None
            };
            // A group's windows are judged in its row, and single points in that of their series.
            let judged = if program.windowing.is_some() { group_place.or(place) } else { place };
            if let Some(place) = judged.filter(|_| program.judges_anew) {
                dependents.add(place, table);
            }
            inputs.push(InputColumn {
                column,
                number,
                input_series,
                is_chosen,
                is_traced: traced.binary_search(&number).is_ok(),
                place,
                group_place,
                last_kept: None,
            });
        }
        let siblings: Vec<_> = program.needs.columns.iter().map(|name| batch.column(name)).collect();
        let mut following = Following::new(batch, program, table);
        let mut on_this_device = None;

        let precision = arrival.precision;
        for (row, timestamp) in batch.times().enumerate() {
            let nanos = precision.nanos(timestamp);
            let reach = following.advance(row, nanos, arrival, program);
            if program.is_backfill {
                history.look_up(nanos, &mut following.values);
            }
            let latest = following.values.as_slice();
            let mut evaluation =
                Evaluation { program, emitter, merges, history, output, latest, arrival, emits: !copies };
            for InputColumn {
                column,
                input_series,
                is_chosen,
                is_traced,
                place,
                group_place,
                last_kept,
                ..
            } in &mut inputs
            {
                let Some(value) = column.get(row) else { continue };
                if !*is_chosen {
                    let point = Point { device, measurement: input_series.measurement, timestamp, value };
                    evaluation.emitter.pass_on(&point, precision);
                    continue;
                }
                evaluation.emitter.counters.points_in += 1;
                let value = Some(&value);
                let scope = Scope {
                    timestamp,
                    precision,
                    value,
                    columns: &siblings,
                    row,
                    latest,
                    ..input_series.scope()
                };
                let rows = place.and_then(|place| table.get_both(place, *group_place));
                if *is_traced {
                    evaluation.emitter.trace.begin(input_series.traced(Some(timestamp), value, precision));
                }
                if evaluation.point(input_series, &scope, rows) {
                    *last_kept = Some(row);
                }
                if *is_traced {
                    evaluation.emitter.trace.subject = None;
                }
            }
            // If this row has changed a value of `latest`, the alerts that depend on it are judged anew.
            let Some(reach) = reach.filter(|_| program.judges_anew) else { continue };
            let everywhere;
            let reached = if reach == Reach::Device {
                on_this_device.get_or_insert_with(|| dependents.reached(reach, device, table))
            } else {
                everywhere = dependents.reached(reach, device, table);
                &everywhere
            };
            // An alert on points has just been judged if its series has a point in this row.
            let is_judged = |place: &Place| {
                program.windowing.is_none()
                    && inputs.iter().any(|input| input.place == Some(*place) && input.last_kept == Some(row))
            };
            let mut unjudged = reached.iter().filter(|place| !is_judged(place)).peekable();
            if unjudged.peek().is_some() {
                following.store(program, table, arrival);
            }
            for place in unjudged {
                evaluation.judge_anew(*place, nanos, table);
            }
        }
        following.store(program, table, arrival);

        let latest = following.values.as_slice();
        let mut evaluation =
            Evaluation { program, emitter, merges, history, output, latest, arrival, emits: true };
        for input in &inputs {
            if program.buffering.is_some()
                && let Some((_, row)) = input.group_place.or(input.place).and_then(|place| table.get(place))
            {
                evaluation.with_buffered(
                    &input.input_series,
                    row.window_row(true),
                    BufferedWindows::end_batch,
                );
            }
            for place in input.place.into_iter().chain(input.group_place) {
                table.settle(place);
            }
            if program.may_merge {
                evaluation.check_destination(&input.input_series);
            }
            restart_silence_timer(&mut evaluation, table, key, batch, input);
        }
        if copies {
            copied.extend(inputs.iter().filter(|input| input.last_kept.is_some()).map(|input| input.number));
            copied.sort_unstable();
            if !copied.is_empty() {
                emitter.copy(batch, &copied, arrival.precision, None, output);
            }
        }
        self.clock = arrival.clock;
        self.evict(None, arrival.clock, output);
    }
}
