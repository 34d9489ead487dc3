//! Puts points into the windows of their series or group, and evaluates the windows that close.

use super::alerts::AlertRow;
use super::input::InputSeries;
use super::program::Program;
use super::series::{Judged, SeriesState};
use super::step::{Evaluation, Fault, holds};
use crate::expression::{Scope, is_nan};
use crate::metrics::{Skip, Warning};
use crate::model::{Value, Watermark};
use crate::trace::{StepKind, Subject};
use crate::trigger::buffered::{self, Admission, BufferedWindows, Buffering, Closed, Duplicates, Insertion};
use crate::trigger::summary::{Arguments, Summary};
use crate::trigger::window::{Beginning, Stamp, Window, Windowing};

/// The parts of a series' or a group's state that its windows need.
pub struct WindowRow<'a> {
    pub window: &'a mut Option<Box<Window<Summary>>>,
    pub buffered: &'a mut Option<Box<BufferedWindows>>,
    /// `None` if the results may not change the alert.
    pub alert: Option<AlertRow<'a>>,
}

impl SeriesState {
    pub fn window_row(&mut self, has_alert: bool) -> WindowRow<'_> {
        let Self { window, buffered, alert, notes, .. } = self;
        WindowRow { window, buffered, alert: has_alert.then_some(AlertRow { alert, notes }) }
    }
}

fn reborrow<'a>(row: &'a mut Option<AlertRow<'_>>) -> Option<AlertRow<'a>> {
    row.as_mut().map(|row| AlertRow { alert: row.alert, notes: row.notes })
}

/// Returns the name under which a series' points lie in its buffered windows.
#[inline]
pub fn member_name<'a>(input_series: &'a InputSeries<'_>, settings: &Buffering) -> &'a str {
    if settings.is_group { input_series.path() } else { "" }
}

impl Evaluation<'_> {
    /// Adds a point at the time `nanos` to its windows, and evaluates the windows that this closes. Returns whether
    /// the point came in time.
    #[inline]
    pub(super) fn add_to_window(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        nanos: i128,
        windowing: &Windowing,
        mut row: WindowRow<'_>,
    ) -> Result<bool, Fault> {
        let program = self.program;
        let aggregates = &program.needs.aggregates;
        let mut computed;
        let arguments = match scope.value {
            Some(value) if !program.needs.computed_arguments => Arguments::Same(value),
            _ => {
                computed = computed_arguments(program, scope)?;
                if computed.contains(&None) {
                    self.explain_null(scope);
                }
                if program.buffering.as_ref().is_some_and(|settings| settings.keeps_readings) {
                    computed.push(scope.value.map(Value::borrowed));
                }
                Arguments::Each(&computed)
            }
        };
        let arguments = arguments.check(aggregates).map_err(|mismatch| ("window", mismatch))?;
        if scope.value.is_some_and(is_nan) {
            self.warn(Warning::NotANumber, scope);
        }
        if let Some(settings) = &program.buffering {
            return Ok(self.add_to_buffered(input_series, scope, (nanos, arguments), settings, row));
        }
        let window = row.window.get_or_insert_with(|| Box::new(Window::starting_at(program.windows_from)));
        if window.contents.would_mix_kinds(aggregates, arguments) {
            self.warn(Warning::Mismatch, scope);
        }
        let mut closed = |summary: &Summary, beginning| {
            self.closed_summary(input_series, summary, beginning, reborrow(&mut row.alert));
        };
        window.add(windowing, aggregates, (scope.timestamp, nanos), arguments, &mut closed);
        Ok(true)
    }

    /// Adds a point to windows that keep their points, and returns whether it came in time.
    #[inline]
    fn add_to_buffered(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        (nanos, arguments): (i128, Arguments<'_>),
        settings: &Buffering,
        mut row: WindowRow<'_>,
    ) -> bool {
        let clock = self.arrival.clock;
        let member = member_name(input_series, settings);
        let windows = row.buffered.get_or_insert_with(|| Box::new(BufferedWindows::new(nanos, clock)));
        if windows.would_mix_kinds(member, arguments, settings) {
            self.warn(Warning::Mismatch, scope);
        }
        let is_correction = windows.has_passed(nanos);
        let admission = windows.add(member, (nanos, clock), arguments, settings, &mut |closed| {
            self.closed_buffered(input_series, closed, settings, reborrow(&mut row.alert));
        });
        if is_correction && matches!(admission, Admission::Taken(Insertion::Added | Insertion::Replaced)) {
            if scope.latest.iter().flatten().any(|latest| latest.nanos > nanos) {
                self.warn(Warning::NewerLatest, scope);
            }
            if windows.is_in_a_partial_window(nanos, settings) {
                self.warn(Warning::PartialWindow, scope);
            }
        }
        match admission {
            Admission::Taken(Insertion::Added) => {}
            Admission::Taken(insertion) => {
                self.emitter.skip(Skip::Replaced);
                if insertion == Insertion::Replaced
                    && settings.duplicates == (Duplicates::Replace { is_reported: true })
                {
                    self.warn(Warning::Replaced, scope);
                }
            }
            Admission::PartlyLate => self.warn(Warning::Late, scope),
            Admission::Late => {
                if let Some(point) = scope.point() {
                    self.emitter.out_of_order(Skip::Late, &point, self.arrival.precision, self.output);
                }
            }
        }
        admission != Admission::Late
    }

    /// Lets `act` work on a row's buffered windows, if it has any, and evaluates the results that it sends.
    pub(super) fn with_buffered(
        &mut self,
        input_series: &InputSeries<'_>,
        mut row: WindowRow<'_>,
        act: impl FnOnce(&mut BufferedWindows, &Buffering, buffered::OnResult<'_>),
    ) {
        let program = self.program;
        let Some((windows, settings)) = row.buffered.as_deref_mut().zip(program.buffering.as_ref()) else {
            return;
        };
        act(windows, settings, &mut |closed| {
            self.closed_buffered(input_series, closed, settings, reborrow(&mut row.alert));
        });
    }

    /// Lets `act` work on a row's running totals, if it has any, and evaluates the windows that it closes.
    fn with_summary(
        &mut self,
        input_series: &InputSeries<'_>,
        mut row: WindowRow<'_>,
        act: impl FnOnce(&mut Window<Summary>, &Windowing, &mut dyn FnMut(&Summary, Beginning)),
    ) {
        let program = self.program;
        let Some((window, windowing)) = row.window.as_deref_mut().zip(program.windowing.as_ref()) else {
            return;
        };
        act(window, windowing, &mut |summary, beginning| {
            self.closed_summary(input_series, summary, beginning, reborrow(&mut row.alert));
        });
    }

    /// Takes the series' windows back to the time of this point.
    pub(super) fn rewind(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        series: &mut SeriesState,
    ) {
        if series.window.is_some() {
            self.warn(Warning::ClockJump, scope);
        }
        let aggregates = &self.program.needs.aggregates;
        let nanos = self.arrival.precision.nanos(scope.timestamp);
        self.with_summary(input_series, series.window_row(true), |window, windowing, mut closed| {
            window.rewind(windowing, aggregates, nanos, &mut closed);
        });
    }

    /// Sends the windows that are due at a tick: corrections, those that a group has waited for, and idle ones.
    pub(super) fn run_window_timers(
        &mut self,
        input_series: &InputSeries<'_>,
        series: &mut SeriesState,
        watermark: Watermark,
        has_alert: bool,
    ) {
        self.with_buffered(input_series, series.window_row(has_alert), |windows, settings, send| {
            windows.tick(watermark, settings, send);
        });
        if series.window_due(watermark.since).is_none_or(|due| due > watermark.until) {
            return;
        }
        let aggregates = &self.program.needs.aggregates;
        self.with_summary(input_series, series.window_row(has_alert), |window, windowing, mut closed| {
            window.close_idle(windowing, aggregates, &mut closed);
        });
        self.with_buffered(input_series, series.window_row(has_alert), |windows, settings, send| {
            windows.send_open(watermark.until, settings, send);
        });
    }

    /// Closes a series' windows that end at or before `nanos`.
    pub fn close_windows(&mut self, input_series: &InputSeries<'_>, series: &mut SeriesState, nanos: i128) {
        let aggregates = &self.program.needs.aggregates;
        self.with_summary(input_series, series.window_row(false), |window, windowing, mut closed| {
            window.close_until(nanos, windowing, aggregates, &mut closed);
        });
        // The other series of its group may have points after its last.
        let holds_on = input_series.group.is_some();
        self.with_buffered(input_series, series.window_row(false), |windows, settings, send| {
            windows.close_until(nanos, holds_on, settings, send);
        });
    }

    /// Evaluates a closed window that has kept running totals.
    fn closed_summary(
        &mut self,
        input_series: &InputSeries<'_>,
        summary: &Summary,
        Beginning { start, first }: Beginning,
        alert: Option<AlertRow<'_>>,
    ) {
        let program = self.program;
        let precision = self.arrival.precision;
        let timestamp = match (program.stamp, &program.windowing) {
            (Stamp::Start, _) => precision.of_nanos(start),
            (Stamp::End, Some(windowing)) => precision.of_nanos(start + windowing.length),
            _ => first,
        };
        self.closed_window(input_series, &summary.results(&program.needs.aggregates), timestamp, alert);
    }

    /// Evaluates the result of a buffered window. In a backfill, a member's result is added to its group's
    /// instead.
    fn closed_buffered(
        &mut self,
        input_series: &InputSeries<'_>,
        closed: Closed,
        settings: &Buffering,
        alert: Option<AlertRow<'_>>,
    ) {
        let precision = self.arrival.precision;
        let timestamp = precision.of_nanos(closed.nanos);
        if closed.begins_long_gap {
            let example = || format!("{} after {timestamp}", input_series.path());
            self.emitter.metrics.warnings.report(Warning::LongGap, 1, example);
        }
        if input_series.group.is_some() && !settings.is_group {
            self.history.add(input_series, closed, precision, settings);
            return;
        }
        let alert = alert.filter(|_| closed.is_newest);
        self.closed_window(input_series, &closed.totals.results(settings), timestamp, alert);
    }

    /// Counts and traces a closed window, and evaluates its aggregates.
    pub(super) fn closed_window(
        &mut self,
        input_series: &InputSeries<'_>,
        aggregates: &[Option<Value<'static>>],
        timestamp: i64,
        alert: Option<AlertRow<'_>>,
    ) {
        self.emitter.counters.windows += 1;
        self.about(input_series, Some(timestamp), |evaluation| {
            evaluation.emitter.trace.note(StepKind::Window, || {
                let shown =
                    aggregates.iter().map(|value| value.as_ref().map_or("NULL".into(), Subject::shown));
                format!("the window closes, and its aggregates give {}", Vec::from_iter(shown).join(", "))
            });
            evaluation.evaluate_window(input_series, aggregates, timestamp, alert);
        });
    }

    /// Evaluates `having` and the later rules for a window's aggregates.
    fn evaluate_window(
        &mut self,
        input_series: &InputSeries<'_>,
        aggregates: &[Option<Value<'static>>],
        timestamp: i64,
        mut alert: Option<AlertRow<'_>>,
    ) {
        let scope = Scope { timestamp, aggregates, latest: self.latest, ..input_series.scope() };
        let outcome = match holds("having", &self.program.having, &scope) {
            Ok(true) => {
                if let Some(row) = alert.as_mut().filter(|_| self.program.judges_anew) {
                    let judged = Judged { timestamp, aggregates: aggregates.into(), ..Judged::default() };
                    row.notes.get_or_insert_default().judged = Some(judged);
                }
                self.emit_result(input_series, &scope, alert)
            }
            Ok(false) => {
                self.emitter.skip(Skip::Having);
                Ok(())
            }
            Err(fault) => Err(fault),
        };
        if let Err(fault) = outcome {
            self.mismatch(fault, &scope);
        }
    }
}

/// Evaluates each aggregate's argument for a point.
fn computed_arguments<'a>(program: &'a Program, scope: &Scope<'a>) -> Result<Vec<Option<Value<'a>>>, Fault> {
    let values = program.needs.aggregates.iter().map(|aggregate| aggregate.argument.value(scope));
    values.collect::<Result<_, _>>().map_err(|mismatch| ("window", mismatch))
}
