//! Records what one trigger does with the points that are traced.

use super::alert::Firing;
use crate::metrics::Skip;
use crate::model::{Batch, Batches, Point, Precision};
use crate::trace::{Step, StepKind, Subject, Tracer};

/// Records one trigger's steps with the process's tracer.
pub struct TriggerTrace {
    trigger: String,
    pub tracer: Tracer,
    /// The point or window that is being evaluated, if it is traced. Without one, nothing is recorded.
    pub subject: Option<Box<Subject>>,
}

impl TriggerTrace {
    pub fn new(trigger: &str, tracer: Tracer) -> Self {
        Self { trigger: trigger.into(), tracer, subject: None }
    }

    /// Makes a subject the present one if a trace wants it, and returns the former.
    #[cold]
    pub fn begin(&mut self, subject: Subject) -> Option<Box<Subject>> {
        let wanted = self.tracer.wants(&self.trigger, &subject).then(|| subject.into());
        std::mem::replace(&mut self.subject, wanted)
    }

    /// Records a step of the present subject, which `finish` completes.
    #[inline]
    fn record(&self, kind: StepKind, finish: impl FnOnce(&mut Step)) {
        if let Some(subject) = &self.subject {
            let mut step = Step::new(kind, &self.trigger, (**subject).clone(), String::new());
            finish(&mut step);
            self.tracer.record(&step);
        }
    }

    /// Records a step with a text, which is made only if the subject is traced.
    #[inline]
    pub fn note(&self, kind: StepKind, text: impl FnOnce() -> String) {
        self.record(kind, |step| step.text = text());
    }

    /// Records a step that a setting has decided.
    #[inline]
    pub fn decided(&self, kind: StepKind, setting: &str, text: impl FnOnce() -> String) {
        self.record(kind, |step| {
            step.text = text();
            step.setting = Some(setting.into());
        });
    }

    #[inline]
    pub fn skipped(&self, reason: Skip) {
        self.record(StepKind::Skipped, |step| {
            let (text, setting) = reason.explanation();
            step.text = text.into();
            step.setting = setting.map(String::from);
        });
    }

    #[inline]
    pub fn output(&self, point: &Point<'_>) {
        self.record(StepKind::Output, |step| {
            let series = format!("{}.{}", point.device, point.measurement);
            step.text = format!("the result is {series} = {}", Subject::shown(&point.value));
            step.output = Some(series);
        });
    }

    /// Records the changes of a row as outputs.
    pub fn changes(&self, row: &Batch<'_>, chosen: &[u32]) {
        if self.subject.is_some() {
            for subject in Subject::each(row, chosen, Precision::default()) {
                self.record(StepKind::Output, |step| {
                    step.text = format!("the result is a change of {}", subject.series());
                    step.output = Some(subject.series());
                });
            }
        }
    }

    pub fn alert(&self, firing: &Firing, text: &str) {
        self.record(StepKind::Alert, |step| {
            step.text = text.into();
            step.output = Some(format!("{}.{}", firing.device, firing.measurement));
        });
    }

    /// Records that the traced ones among these points become a dead letter.
    pub fn failed(&self, points: &Batches, precision: Precision, reason: &str) {
        for batch in points.iter() {
            for subject in Subject::each(&batch, &self.tracer.columns(&batch, None), precision) {
                let text = "the logic has failed on the point, which becomes a dead letter".into();
                let step = Step::new(StepKind::Refused, &self.trigger, subject, text);
                self.tracer.record(&Step { cause: Some(format!("{reason:.500}")), ..step });
            }
        }
    }
}
