//! The way of one point through the rules: `where`, `window`, `having`, `select`, then `alert` or `into`.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::time::Duration;

use tracing::warn;

use super::program::{Alarm, Cause, Program};
use super::series::{AlertState, Series};
use crate::metrics::Skip;
use crate::model::{Heard, Micros, Point, Value};
use crate::trigger::alert::{Firing, Subject};
use crate::trigger::attributes::Attribute;
use crate::trigger::expression::{Expression, Mismatch, Reading, Scope};
use crate::trigger::output::Emitter;
use crate::trigger::summary::{Arguments, Summary};
use crate::trigger::window::disorder;
use crate::trigger::{Arrival, Outlet};

/// The key whose expression met the wrong kind of value.
type Fault = (&'static str, Mismatch);
type AlertSlot = Option<Box<AlertState>>;

/// A series that points come from.
pub struct Origin<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    attributes: Cow<'a, [Attribute]>,
    /// What `into` makes of it, once that was needed.
    renamed: OnceCell<(String, String)>,
}

pub struct Step<'a> {
    pub program: &'a Program,
    pub emitter: &'a mut Emitter,
    pub outlet: &'a mut dyn Outlet,
    pub arrival: Arrival,
    /// False where the caller passes on the points that were kept.
    pub emits: bool,
}

impl Step<'_> {
    /// `scope` has the point. Returns whether `where` kept it.
    #[inline]
    pub fn point(&mut self, origin: &Origin<'_>, scope: &Scope<'_>, series: Option<&mut Series>) -> bool {
        let outcome = match series {
            Some(series) => self.with_state(origin, scope, series),
            None => self.filter(scope).and_then(|kept| {
                if kept { self.result(origin, scope, None).map(|()| true) } else { Ok(false) }
            }),
        };
        outcome.unwrap_or_else(|fault| {
            self.mismatch(fault, scope);
            false
        })
    }

    fn with_state(
        &mut self,
        origin: &Origin<'_>,
        scope: &Scope<'_>,
        series: &mut Series,
    ) -> Result<bool, Fault> {
        let (program, Arrival { clock, precision, .. }) = (self.program, self.arrival);
        let nanos = precision.nanos(scope.timestamp);
        let disorder = disorder(nanos, series.latest, clock, program.max_ahead);
        if let Some((reason, point)) =
            disorder.filter(|_| program.needs_order()).and_then(|reason| Some((reason, scope.point()?)))
        {
            self.emitter.out_of_order(reason, &point, precision, self.outlet);
            if program.windowing.is_none() && self.emitter.onward.is_some() && self.filter(scope)? {
                self.result(origin, scope, None)?;
            }
            return Ok(false);
        }
        let earlier = series.earlier.as_deref().filter(|_| disorder.is_none());
        let scope = &Scope {
            previous: earlier.and_then(|one| one.previous.as_ref()),
            kept: earlier.and_then(|one| one.kept.as_ref()),
            ..*scope
        };
        let is_kept = self.filter(scope)?;
        match &program.windowing {
            _ if !is_kept => {}
            None => self.result(origin, scope, Some(&mut series.alert))?,
            Some(windowing) => {
                let each;
                let arguments = match scope.value.filter(|_| !program.needs.computed_arguments) {
                    Some(value) => Arguments::Same(value),
                    None => {
                        each = computed_arguments(program, scope)?;
                        Arguments::Each(&each)
                    }
                };
                let arguments =
                    arguments.check(&program.needs.aggregates).map_err(|mismatch| ("window", mismatch))?;
                let mut closed = |summary: &Summary, first: i64| {
                    self.window(origin, summary, first, Some(&mut series.alert))
                };
                let window = series.window.get_or_insert_default();
                window.add(
                    windowing,
                    &program.needs.aggregates,
                    (scope.timestamp, nanos),
                    arguments,
                    &mut closed,
                );
                (series.idle, series.added_at) = (windowing.idle, clock);
            }
        }
        if disorder.is_none() {
            let reading = program.needs.earlier_points.then(|| scope.reading());
            (series.latest, series.precision) = (Some(nanos), precision);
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

    #[inline]
    fn filter(&mut self, scope: &Scope<'_>) -> Result<bool, Fault> {
        let is_kept = holds("where", &self.program.filter, scope)?;
        if !is_kept {
            self.emitter.skip(Skip::Where);
        }
        Ok(is_kept)
    }

    fn window(&mut self, origin: &Origin<'_>, summary: &Summary, first: i64, alert: Option<&mut AlertSlot>) {
        self.emitter.tally.windows += 1;
        let aggregates = summary.results(&self.program.needs.aggregates);
        let scope = Scope { timestamp: first, aggregates: &aggregates, ..origin.scope() };
        let outcome = holds("having", &self.program.having, &scope).and_then(|holds| {
            if !holds {
                self.emitter.skip(Skip::Having);
                return Ok(());
            }
            self.result(origin, &scope, alert)
        });
        outcome.unwrap_or_else(|fault| self.mismatch(fault, &scope));
    }

    /// For a point that was kept, or a window that was. Without `alert` it is not judged.
    #[inline]
    fn result(
        &mut self,
        origin: &Origin<'_>,
        scope: &Scope<'_>,
        alert: Option<&mut AlertSlot>,
    ) -> Result<(), Fault> {
        let (program, precision) = (self.program, self.arrival.precision);
        let value = match (&program.select, &program.alarm) {
            (Some(select), _) => select.value(scope).map_err(|mismatch| ("select", mismatch))?,
            (None, Some(Alarm { cause: Cause::Condition { reading, .. }, .. })) if scope.value.is_none() => {
                scope.aggregates.get(*reading).cloned().flatten()
            }
            (None, _) => scope.value.map(Value::borrowed),
        };
        if let Some(alarm) = &program.alarm {
            let scope = &Scope { value: value.as_ref(), ..*scope };
            alert.map_or(Ok(()), |alert| self.judge(alarm, origin, scope, alert))?;
            scope.point().into_iter().for_each(|point| self.emitter.pass_on(&point, precision));
        } else if !self.emits {
            return Ok(());
        } else if let Some(value) = value {
            let (device, measurement) = origin.destination(program);
            self.emitter.point(
                &Point { device, measurement, timestamp: scope.timestamp, value },
                precision,
                None,
                self.outlet,
            );
        } else {
            self.emitter.skip(Skip::Null);
        }
        Ok(())
    }

    /// A condition that is NULL changes nothing.
    fn judge(
        &mut self,
        alarm: &Alarm,
        origin: &Origin<'_>,
        scope: &Scope<'_>,
        alert: &mut AlertSlot,
    ) -> Result<(), Fault> {
        let Cause::Condition { when, clear, hold, .. } = &alarm.cause else { return Ok(()) };
        let nanos = self.arrival.precision.nanos(scope.timestamp);
        let since = match (alert.as_deref(), when.truth(scope).map_err(|mismatch| ("alert.when", mismatch))?)
        {
            (Some(AlertState::Firing { .. }), Some(true)) | (_, None) => return Ok(()),
            (Some(AlertState::Firing { .. }), Some(false)) if !holds("alert.clear", clear, scope)? => {
                return Ok(());
            }
            (_, Some(false)) => {
                self.resolve(alert, scope.timestamp);
                return Ok(());
            }
            (Some(AlertState::Pending { since: Some(since), .. }), Some(true)) => *since,
            (_, Some(true)) => nanos,
        };
        let wait =
            hold.saturating_sub(Duration::from_nanos(u64::try_from(nanos - since).unwrap_or(u64::MAX)));
        *alert = Some(
            AlertState::Pending {
                since: Some(since),
                judged_at: self.arrival.clock,
                wait,
                last: scope.reading(),
            }
            .into(),
        );
        if wait.is_zero() {
            self.fire(origin, alert, scope.timestamp);
        }
        Ok(())
    }

    /// Notes a sign of life, for `silent_for`.
    pub fn heard_from(&mut self, series: &mut Series, after: Duration, last: Option<Reading>) {
        if let Some(last) = &last {
            self.resolve(&mut series.alert, last.timestamp);
        }
        series.precision = self.arrival.precision;
        series.alert = AlertState::waiting(self.arrival.clock, after, last);
    }

    /// Does what its timers call for. A series that another process now hears raises no alert.
    pub fn quiet(&mut self, origin: &Origin<'_>, series: &mut Series, heard: Heard, is_foreign: bool) {
        series.alert.take_if(|alert| is_foreign && matches!(**alert, AlertState::Pending { .. }));
        let is_due = |due: Option<Micros>| due.is_some_and(|due| due <= heard.until);
        if is_due(series.window_due(heard.since))
            && let Some((window, windowing)) = series.window.as_mut().zip(self.program.windowing.as_ref())
        {
            let aggregates = &self.program.needs.aggregates;
            window.close_idle(windowing, aggregates, &mut |summary: &Summary, first| {
                self.window(origin, summary, first, (!is_foreign).then_some(&mut series.alert))
            });
        }
        if is_due(series.alert_due(heard.since)) {
            let timestamp = match series.alert.as_deref() {
                Some(AlertState::Pending { since: Some(_), last: Some(last), .. }) => last.timestamp,
                _ => self.arrival.precision.of_clock(self.arrival.clock),
            };
            self.fire(origin, &mut series.alert, timestamp);
        }
    }

    fn fire(&mut self, origin: &Origin<'_>, alert: &mut AlertSlot, timestamp: i64) {
        let (Some(AlertState::Pending { last, .. }), Some(alarm)) =
            (alert.take().map(|state| *state), &self.program.alarm)
        else {
            return;
        };
        let subject = origin.subject(self.program, last.as_ref());
        let (labels, (device, measurement)) =
            (alarm.wording.labels(&self.emitter.trigger, &subject), origin.destination(self.program));
        let firing = Firing {
            alert: alarm.wording.alert(labels, &subject, self.arrival.clock),
            device: device.into(),
            measurement: measurement.into(),
            precision: self.arrival.precision,
            only: None,
        };
        self.emitter.fire(&firing, timestamp, self.outlet);
        *alert = Some(AlertState::Firing { firing: firing.into(), last }.into());
    }

    fn resolve(&mut self, alert: &mut AlertSlot, timestamp: i64) {
        if let Some(AlertState::Firing { firing, .. }) = alert.take().map(|state| *state) {
            self.emitter.resolve(*firing, Some(timestamp), self.arrival.clock, self.outlet);
        }
    }

    /// Only ahead of a store is the point itself at stake, and so dead-lettered.
    fn mismatch(&mut self, (key, Mismatch(expected)): Fault, scope: &Scope<'_>) {
        if let Some(point) = scope.point().filter(|_| self.emitter.onward.is_some()) {
            return self.emitter.dead_letter(
                format!("{key}: expected {expected}"),
                self.arrival.precision,
                &[point],
                self.outlet,
            );
        }
        self.emitter.skip(Skip::Mismatch);
        if self.emitter.warnings.allows() {
            let Scope { device, measurement, timestamp, .. } = scope;
            warn!(
                trigger = self.emitter.trigger,
                device, measurement, timestamp, "`{key}` expected {expected}, so this is skipped"
            );
        }
    }
}

impl<'a> Origin<'a> {
    #[inline]
    pub fn new(device: &'a str, measurement: &'a str, program: &'a Program) -> Self {
        Self {
            device,
            measurement,
            attributes: program.attributes.of(device, measurement),
            renamed: OnceCell::new(),
        }
    }

    #[inline]
    pub fn scope(&self) -> Scope<'_> {
        Scope {
            device: self.device,
            measurement: self.measurement,
            attributes: &self.attributes,
            ..Scope::default()
        }
    }

    pub fn subject<'b>(&'b self, program: &'b Program, reading: Option<&'b Reading>) -> Subject<'b> {
        Subject {
            device: self.device,
            measurement: self.measurement,
            timestamp: reading.map(|reading| reading.timestamp),
            value: reading.map(|reading| &reading.value),
            attribute_names: &program.attributes.names,
            attributes: &self.attributes,
        }
    }

    #[inline]
    fn destination(&self, program: &Program) -> (&str, &str) {
        let Some(into) = &program.into else { return (self.device, self.measurement) };
        let (device, measurement) = self.renamed.get_or_init(|| into.of(self.device, self.measurement));
        (device, measurement)
    }
}

#[inline]
fn holds(key: &'static str, condition: &Option<Expression>, scope: &Scope<'_>) -> Result<bool, Fault> {
    let Some(condition) = condition else { return Ok(true) };
    condition.truth(scope).map(|truth| truth == Some(true)).map_err(|mismatch| (key, mismatch))
}

fn computed_arguments<'a>(program: &'a Program, scope: &Scope<'a>) -> Result<Vec<Option<Value<'a>>>, Fault> {
    let values = program.needs.aggregates.iter().map(|aggregate| aggregate.argument.value(scope));
    values.collect::<Result<_, _>>().map_err(|mismatch| ("window", mismatch))
}
