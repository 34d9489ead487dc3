//! Evaluates the rules for one point: `where`, `window`, `having`, `select`, then `alert` or `into`.

use super::alerts::AlertRow;
use super::history::History;
use super::input::InputSeries;
use super::program::{AlertCause, AlertRule, Program};
use super::series::{AlertState, EarlierPoints, Judged, SeriesState};
use super::windows::{WindowRow, member_name};
use crate::expression::{CompiledExpression, Followed, Latest, Mismatch, Scope, is_nan};
use crate::metrics::{Merges, Skip, Warning};
use crate::model::{Point, Value, Watermark};
use crate::trace::StepKind;
use crate::trigger::order::Order;
use crate::trigger::output::Emitter;
use crate::trigger::{Arrival, Output};

/// A type mismatch, with the key of the setting whose expression met it.
pub type Fault = (&'static str, Mismatch);

/// The context in which the rules are evaluated for one batch or timer.
pub struct Evaluation<'a> {
    pub program: &'a Program,
    pub emitter: &'a mut Emitter,
    pub merges: &'a mut Merges,
    pub history: &'a mut History,
    pub output: &'a mut dyn Output,
    /// The values that `latest` names.
    pub latest: &'a [Option<Latest>],
    pub arrival: Arrival,
    /// Whether kept points are sent to the sinks here. False if the caller copies them itself.
    pub emits: bool,
}

impl<'e> Evaluation<'e> {
    /// Runs the point in `scope` through the rules, and returns whether `where` kept it. `rows` has the
    /// state of its series and, if that is kept apart, of its group.
    #[inline]
    pub fn point(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        rows: Option<(&mut SeriesState, Option<&mut SeriesState>)>,
    ) -> bool {
        let outcome = match rows {
            Some((series, group)) => self.with_state(input_series, scope, series, group),
            None => self.without_state(input_series, scope),
        };
        match outcome {
            Ok(is_kept) => is_kept,
            Err(fault) => {
                self.mismatch(fault, scope);
                false
            }
        }
    }

    /// Runs `act` with a series' window or timer as the subject of traces, in place of the point at hand.
    #[inline]
    pub(super) fn about(
        &mut self,
        input_series: &InputSeries<'_>,
        timestamp: Option<i64>,
        act: impl FnOnce(&mut Self),
    ) {
        let trace = &mut self.emitter.trace;
        let outer = trace
            .tracer
            .is_active()
            .then(|| trace.begin(input_series.traced(timestamp, None, self.arrival.precision)));
        act(self);
        if let Some(outer) = outer {
            self.emitter.trace.subject = outer;
        }
    }

    /// Evaluates a point for rules that remember nothing of its series, and returns whether `where` kept it.
    #[inline]
    fn without_state(&mut self, input_series: &InputSeries<'_>, scope: &Scope<'_>) -> Result<bool, Fault> {
        let is_kept = self.filter(scope)?;
        if is_kept {
            self.emit_result(input_series, scope, None)?;
        }
        Ok(is_kept)
    }

    /// Checks a point's order, evaluates it and updates its series' state. Returns whether `where` kept it.
    fn with_state(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        series: &mut SeriesState,
        mut group: Option<&mut SeriesState>,
    ) -> Result<bool, Fault> {
        let program = self.program;
        let arrival = self.arrival;
        let Arrival { clock, precision, .. } = arrival;
        let nanos = precision.nanos(scope.timestamp);
        let alerts_on_points = program.windowing.is_none() && program.has_condition();
        let order = if alerts_on_points {
            arrival.order_for_alert(nanos, series.latest, program.max_ahead)
        } else {
            arrival.order(nanos, series.latest, series.added_at, program.max_ahead)
        };
        let is_in_order = !matches!(order, Order::Skipped(_));
        if let (Order::Skipped(reason), Some(point)) = (order, scope.point()) {
            if program.needs_order() && (program.buffering.is_none() || reason == Skip::Future) {
                self.emitter.out_of_order(reason, &point, precision, self.output);
                if alerts_on_points && self.emitter.onward.is_some() && self.filter(scope)? {
                    self.emit_result(input_series, scope, None)?;
                }
                return Ok(false);
            }
            if program.needs.earlier_points {
                self.emitter.warn(Warning::NoPrevious, &point);
            }
        }
        if order == Order::JumpedBack {
            self.rewind(input_series, scope, series);
        }
        let earlier = if is_in_order { series.earlier.as_deref() } else { None };
        let scope = &Scope {
            previous: earlier.and_then(|one| one.previous.as_ref()),
            kept: earlier.and_then(|one| one.kept.as_ref()),
            ..*scope
        };
        let is_kept = self.filter(scope)?;
        let (buffered, alert) = match group.as_deref_mut() {
            Some(SeriesState { buffered, alert, notes, .. }) => (buffered, AlertRow { alert, notes }),
            None => (&mut series.buffered, AlertRow { alert: &mut series.alert, notes: &mut series.notes }),
        };
        let mut has_joined = false;
        match &program.windowing {
            None if is_kept => {
                self.emit_result(input_series, scope, Some(alert))?;
                if program.judges_anew {
                    let value = scope.value.map(Value::owned);
                    let judged = Judged {
                        timestamp: scope.timestamp,
                        value,
                        earlier: EarlierPoints {
                            previous: scope.previous.cloned(),
                            kept: scope.kept.cloned(),
                        },
                        aggregates: Vec::new(),
                    };
                    series.notes.get_or_insert_default().judged = Some(judged);
                }
            }
            Some(windowing) if is_kept => {
                let row = WindowRow { window: &mut series.window, buffered, alert: Some(alert) };
                has_joined = self.add_to_window(input_series, scope, nanos, windowing, row)?;
                if has_joined {
                    self.emitter.trace.note(StepKind::Window, || "the point joins a window".into());
                }
            }
            // A repeated point can meet other values of `latest`, and has no `previous`, so that says nothing.
            _ if program.filter_has_context => {}
            _ => {
                if let Some((windows, settings)) = buffered.as_mut().zip(program.buffering.as_ref()) {
                    windows.remove(member_name(input_series, settings), (nanos, clock), settings);
                }
            }
        }
        let reading = (is_in_order && program.needs.earlier_points && !scope.value.is_some_and(is_nan))
            .then(|| scope.reading());
        let shared = group.unwrap_or(series);
        shared.precision = precision;
        if has_joined {
            shared.idle = program.windowing.as_ref().and_then(|windowing| windowing.idle);
            shared.added_at = clock;
        }
        if is_in_order {
            series.latest = Some(if alerts_on_points { arrival.at_most_now(nanos) } else { nanos });
            series.precision = precision;
            if !program.needs_order() {
                series.added_at = clock;
            }
            if let Some(reading) = reading {
                let earlier = series.earlier.get_or_insert_default();
                if is_kept {
                    earlier.kept.clone_from(&reading);
                }
                earlier.previous = reading;
            }
        }
        Ok(is_kept)
    }

    /// Returns whether `where` keeps the point, and counts the point as skipped if not.
    #[inline]
    fn filter(&mut self, scope: &Scope<'_>) -> Result<bool, Fault> {
        let Some(filter) = &self.program.filter else { return Ok(true) };
        let truth = filter.truth(scope).map_err(|mismatch| ("where", mismatch))?;
        if truth.is_none() {
            self.explain_null(scope);
        }
        if truth != Some(true) {
            self.emitter.skip(Skip::Where);
        }
        Ok(truth == Some(true))
    }

    /// Warns if an expression is NULL for a point because a reading is NaN, did not come with the point, or has
    /// never come.
    pub(super) fn explain_null(&self, scope: &Scope<'_>) {
        if scope.value.is_some_and(is_nan) {
            self.warn(Warning::NotANumber, scope);
            return;
        }
        for (name, column) in self.program.needs.columns.iter().zip(scope.columns) {
            let warning = match column.and_then(|column| column.get(scope.row)) {
                None => Warning::MissingSibling,
                Some(value) if is_nan(&value) => Warning::NotANumber,
                Some(_) => continue,
            };
            let example = || format!("{}.{name} at {}", scope.device, scope.timestamp);
            self.emitter.report(warning, example);
            return;
        }
        let mut followed = self.program.needs.followed.iter().zip(scope.latest);
        if let Some((unknown, _)) = followed.find(|(_, latest)| latest.is_none()) {
            self.emitter.report(Warning::MissingLatest, || match unknown {
                Followed::Sibling(name) => format!("{}.{name}", scope.device),
                Followed::Series(series) => series.clone(),
            });
        }
    }

    pub(super) fn warn(&self, warning: Warning, scope: &Scope<'_>) {
        if let Some(point) = scope.point() {
            self.emitter.warn(warning, &point);
        }
    }

    /// Evaluates `select` for a point or window that was kept, and then updates the alert or emits the value.
    /// If `alert` is `None`, the alert's condition is not evaluated.
    #[inline]
    pub(super) fn emit_result(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        alert: Option<AlertRow<'_>>,
    ) -> Result<(), Fault> {
        let program = self.program;
        if program.alert_rule.is_some() {
            let value = self.judge(input_series, scope, alert)?;
            if let Some(point) = (Scope { value: value.as_ref(), ..*scope }).point() {
                self.emitter.pass_on(&point, self.arrival.precision);
            }
            return Ok(());
        }
        if program.select.is_empty() && self.emits {
            self.emit_value(input_series, scope, 0, scope.value.map(Value::borrowed));
        }
        // One result that fails does not cost the others.
        let mut outcome = Ok(());
        for (index, select) in program.select.iter().enumerate() {
            match select.value(scope) {
                Ok(value) => self.emit_value(input_series, scope, index, value),
                Err(mismatch) => outcome = Err(("select", mismatch)),
            }
        }
        outcome
    }

    /// Sends the result with this index to the sinks, unless it is NULL.
    #[inline]
    fn emit_value(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        index: usize,
        value: Option<Value<'_>>,
    ) {
        let Some(value) = value else {
            self.explain_null(scope);
            self.emitter.skip(Skip::Null);
            return;
        };
        // A backfill reads earlier points only for the values that hold from them.
        if self.program.windows_from.is_some_and(|from| self.arrival.precision.nanos(scope.timestamp) < from)
        {
            return;
        }
        let (device, measurement) = input_series.destination(self.program, index);
        let point = Point { device, measurement, timestamp: scope.timestamp, value };
        self.emitter.point(&point, self.arrival.precision, None, self.output);
    }

    /// Works out the value that an alert is about, updates the alert by it if one is given, and returns the value.
    #[inline]
    pub(super) fn judge<'a>(
        &mut self,
        input_series: &InputSeries<'_>,
        scope: &Scope<'a>,
        alert: Option<AlertRow<'_>>,
    ) -> Result<Option<Value<'a>>, Fault>
    where
        'e: 'a,
    {
        let program = self.program;
        let value = match (program.select.first(), &program.alert_rule) {
            (Some(select), _) => select.value(scope).map_err(|mismatch| ("select", mismatch))?,
            (None, Some(AlertRule { cause: AlertCause::Condition { reading, .. }, .. }))
                if scope.value.is_none() =>
            {
                scope.aggregates.get(*reading).cloned().flatten()
            }
            (None, _) => scope.value.map(Value::borrowed),
        };
        if let Some((alert_rule, alert)) = program.alert_rule.as_ref().zip(alert) {
            self.update_alert(alert_rule, input_series, &Scope { value: value.as_ref(), ..*scope }, alert)?;
        }
        Ok(value)
    }

    /// Closes the series' idle windows and fires its pending alert, if they are due. A series whose partition
    /// has gone to another process (`is_foreign`) raises no alert.
    pub fn run_timers(
        &mut self,
        input_series: &InputSeries<'_>,
        series: &mut SeriesState,
        watermark: Watermark,
        is_foreign: bool,
    ) {
        if is_foreign && matches!(series.alert.as_deref(), Some(AlertState::Pending { .. })) {
            series.alert = None;
        }
        self.run_window_timers(input_series, series, watermark, !is_foreign);
        if series.alert_due(watermark.since).is_some_and(|due| due <= watermark.until) {
            let timestamp = match series.alert.as_deref() {
                Some(AlertState::Pending { since: Some(_), last: Some(last), .. }) => last.timestamp,
                _ => self.arrival.precision.of_clock(self.arrival.clock),
            };
            self.about(input_series, Some(timestamp), |evaluation| {
                evaluation.fire(input_series, &mut series.alert, timestamp);
            });
        }
    }

    /// Warns if the series has had an output, and `into` gave another series the same output series.
    pub fn check_destination(&mut self, input_series: &InputSeries<'_>) {
        if let Some(output) = input_series.renamed.get().and_then(|outputs| outputs.first())
            && self.merges.is_shared(input_series.origin(), output)
        {
            self.emitter.metrics.warnings.report(Warning::Merged, 1, || {
                format!("{}.{} into {}.{}", input_series.device, input_series.measurement, output.0, output.1)
            });
        }
    }

    /// Handles a type mismatch. A BEFORE trigger dead-letters the point, which would otherwise be lost before
    /// it is stored. Any other mismatch is counted and reported.
    pub(super) fn mismatch(&mut self, (key, Mismatch(expected)): Fault, scope: &Scope<'_>) {
        if self.emitter.onward.is_some()
            && let Some(point) = scope.point()
        {
            let reason = format!("{key}: expected {expected}");
            self.emitter.dead_letter(reason, self.arrival.precision, &[point], self.output);
            return;
        }
        self.emitter.skip(Skip::Mismatch);
        let Scope { device, measurement, timestamp, .. } = scope;
        self.emitter.report(Warning::Mismatch, || {
            format!("{device}.{measurement} at {timestamp}, where `{key}` expected {expected}")
        });
    }
}

/// Whether a condition is true or absent. NULL counts as false.
#[inline]
pub fn holds(
    key: &'static str,
    condition: &Option<CompiledExpression>,
    scope: &Scope<'_>,
) -> Result<bool, Fault> {
    let Some(condition) = condition else { return Ok(true) };
    condition.truth(scope).map(|truth| truth == Some(true)).map_err(|mismatch| (key, mismatch))
}
