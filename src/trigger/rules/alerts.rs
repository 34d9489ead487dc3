//! Moves the alert of a series or a group between pending, firing and resolved.

use std::time::Duration;

use super::input::InputSeries;
use super::program::{AlertCause, AlertRule};
use super::series::{AlertState, Notes, SeriesState};
use super::step::{Evaluation, Fault, holds};
use crate::expression::{Reading, Scope};
use crate::metrics::Warning;
use crate::trace::StepKind;
use crate::trigger::alert::Firing;

/// An alert, if one is pending or firing.
type AlertSlot = Option<Box<AlertState>>;

/// The parts of a series' or a group's state that its alert needs.
pub struct AlertRow<'a> {
    pub alert: &'a mut AlertSlot,
    pub notes: &'a mut Option<Box<Notes>>,
}

impl Evaluation<'_> {
    /// Evaluates the alert's condition, and makes the alert pending, fires it or resolves it. A condition
    /// that is NULL changes nothing.
    pub(super) fn update_alert(
        &mut self,
        alert_rule: &AlertRule,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        AlertRow { alert, notes }: AlertRow<'_>,
    ) -> Result<(), Fault> {
        let AlertCause::Condition { when, clear, hold, .. } = &alert_rule.cause else { return Ok(()) };
        let nanos = self.arrival.precision.nanos(scope.timestamp);
        let truth = when.truth(scope).map_err(|mismatch| ("alert.when", mismatch))?;
        let Some(truth) = truth else {
            self.verdict("alert.when", "the condition is NULL, which changes nothing");
            self.explain_null(scope);
            return Ok(());
        };
        let is_firing = matches!(alert.as_deref(), Some(AlertState::Firing { .. }));
        // A group's alert on points lasts while its condition holds for any of the group's series.
        let is_of_members = input_series.group.is_some() && self.program.windowing.is_none();
        let mut group = notes.as_deref_mut().filter(|_| is_of_members);
        if !truth {
            self.verdict("alert.when", "the condition is false");
            if group.as_ref().is_some_and(|group| {
                !group.holding.is_empty() && !group.holding.contains(input_series.path())
            }) {
                return Ok(());
            }
            if is_firing && !holds("alert.clear", clear, scope)? {
                if clear.as_ref().is_some_and(|clear| clear.truth(scope) == Ok(None)) {
                    self.explain_null(scope);
                }
                self.verdict("alert.clear", "the alert keeps firing, since `clear` is not true");
                self.annotate(alert_rule, input_series, scope, alert);
                return Ok(());
            }
            if let Some(group) = &mut group {
                group.holding.remove(input_series.path());
            }
            if group.is_none_or(|group| group.holding.is_empty()) {
                self.resolve(alert, scope.timestamp);
            }
            return Ok(());
        }
        if let Some(group) = group {
            if !group.holding.contains(input_series.path()) {
                group.holding.insert(input_series.path().into());
            }
            if !is_firing {
                input_series.path().clone_into(&mut group.member);
            }
        }
        let since = match alert.as_deref() {
            Some(AlertState::Firing { .. }) => {
                self.verdict("alert.when", "the condition is true, and the alert is firing already");
                self.annotate(alert_rule, input_series, scope, alert);
                return Ok(());
            }
            Some(AlertState::Pending { since: Some(since), .. }) => nanos.min(*since),
            _ => nanos,
        };
        let held_for = Duration::from_nanos(u64::try_from(nanos - since).unwrap_or(u64::MAX));
        let wait = hold.saturating_sub(held_for);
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
            self.fire(input_series, alert, scope.timestamp);
        } else {
            self.emitter.trace.decided(StepKind::Alert, "alert.for", || {
                format!("the condition is true, and the alert fires if that lasts another {wait:.1?}")
            });
        }
        Ok(())
    }

    /// Tells a trace what a setting of the alert has decided.
    #[inline]
    fn verdict(&self, setting: &str, text: &str) {
        self.emitter.trace.decided(StepKind::Alert, setting, || text.into());
    }

    /// Keeps the present reading with a firing alert whose annotations show one, and fills those in anew.
    fn annotate(
        &mut self,
        alert_rule: &AlertRule,
        input_series: &InputSeries<'_>,
        scope: &Scope<'_>,
        alert: &mut AlertSlot,
    ) {
        if let Some(AlertState::Firing { last, .. }) = alert.as_deref_mut()
            && alert_rule.alert_text.shows_reading()
        {
            *last = scope.reading();
            self.list_with_last_reading(input_series, alert);
        }
    }

    /// Lists a firing alert with the annotations for its last reading. The stored alert stays as it was announced.
    pub(super) fn list_with_last_reading(&mut self, input_series: &InputSeries<'_>, alert: &AlertSlot) {
        if let Some((AlertState::Firing { firing, last }, rule)) =
            alert.as_deref().zip(self.program.alert_rule.as_ref())
        {
            let subject = input_series.subject(self.program, last.as_ref());
            self.emitter.annotate(firing, rule.alert_text.annotations(&firing.alert.labels, &subject));
        }
    }

    /// Records a point for `silent_for`: resolves a firing alert and restarts the wait.
    pub fn note_activity(&mut self, series: &mut SeriesState, after: Duration, last: Option<Reading>) {
        if let Some(last) = &last {
            self.resolve(&mut series.alert, last.timestamp);
        }
        self.verdict("alert.silent_for", "the point starts the wait for silence anew");
        series.precision = self.arrival.precision;
        series.alert = AlertState::waiting(self.arrival.clock, after, last);
    }

    /// Turns a pending alert into a firing one, and announces it.
    pub(super) fn fire(&mut self, input_series: &InputSeries<'_>, alert: &mut AlertSlot, timestamp: i64) {
        let Some(AlertState::Pending { last, .. }) = alert.take().map(|state| *state) else { return };
        let Some(alert_rule) = &self.program.alert_rule else { return };
        let subject = input_series.subject(self.program, last.as_ref());
        let labels = alert_rule.alert_text.labels(&self.emitter.trigger, &subject);
        let (device, measurement) = input_series.destination(self.program, 0);
        if self.emitter.has_point_sinks() {
            self.check_destination(input_series);
        }
        if self.merges.is_shared(input_series.origin(), &labels) {
            let example = || {
                format!("{}.{}", input_series.device, input_series.measurement).trim_end_matches('.').into()
            };
            self.emitter.metrics.warnings.report(Warning::MergedAlerts, 1, example);
        }
        let firing = Firing {
            alert: alert_rule.alert_text.alert(labels, &subject, self.arrival.clock),
            device: device.into(),
            measurement: measurement.into(),
            precision: self.arrival.precision,
            only: None,
        };
        self.emitter.fire(&firing, timestamp, self.output);
        *alert = Some(AlertState::Firing { firing: firing.into(), last }.into());
    }

    /// Clears the alert, and announces its end if it was firing.
    fn resolve(&mut self, alert: &mut AlertSlot, timestamp: i64) {
        if let Some(AlertState::Firing { firing, .. }) = alert.take().map(|state| *state) {
            self.emitter.resolve(*firing, Some(timestamp), self.arrival.clock, self.output);
        }
    }
}
