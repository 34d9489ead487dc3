//! Keeps the traced points of one queue, so that what becomes of each can be recorded.

use std::collections::VecDeque;

use super::route::Route;
use crate::model::{Batch, Precision};
use crate::trace::{Step, StepKind, Subject};

/// A traced point in a queue.
#[derive(Debug)]
struct TracedPoint {
    /// How many points the queue had taken before this one.
    number: u64,
    subject: Subject,
    /// Whether a failed send has been recorded for the point. Only the first failure is recorded.
    has_failed: bool,
}

/// The traced points of one queue, in their order.
#[derive(Debug, Default)]
pub struct TracedPoints {
    points: VecDeque<TracedPoint>,
    /// How many points, traced or not, have left the queue.
    pub popped: u64,
}

impl TracedPoints {
    /// Records that a batch's traced points are queued. `cells` has each new point's place in the queue and its cell.
    #[inline]
    pub fn add(
        &mut self,
        route: &Route,
        (batch, precision): (&Batch<'_>, Precision),
        cells: impl Iterator<Item = (usize, u32)>,
    ) {
        let traced = route.metrics.tracer.columns(batch, Some(&route.name.trigger));
        if traced.is_empty() {
            return;
        }
        let columns = Vec::from_iter(batch.flagged_columns(&traced));
        for (place, cell) in cells {
            let row = cell as usize / columns.len();
            let column = cell as usize % columns.len();
            if let Some((column, true)) = columns.get(column)
                && let Some(subject) = Subject::at(batch, column, row, precision)
            {
                let text = format!("the point is queued for the sink {}", route.name.sink);
                let step = Step::at_sink(StepKind::Queued, &route.name.trigger, subject.clone(), text);
                if !route.metrics.tracer.record(&step) {
                    return;
                }
                self.points.push_back(TracedPoint {
                    number: self.popped + place as u64,
                    subject,
                    has_failed: false,
                });
            }
        }
    }

    /// Records the end of the traced ones among the queue's first `count` points. With a count of zero, those are the
    /// points that have left the queue unsettled.
    pub fn settle(
        &mut self,
        route: &Route,
        count: usize,
        kind: StepKind,
        text: impl Fn() -> String,
        cause: Option<&str>,
    ) {
        while let Some(point) = self.points.pop_front_if(|point| point.number < self.popped + count as u64) {
            let step = Step::at_sink(kind, &route.name.trigger, point.subject, text());
            route.metrics.tracer.record(&Step { cause: cause.map(String::from), ..step });
        }
    }

    /// Records that a send of the queue's first `count` points has failed.
    pub fn fail(&mut self, route: &Route, count: usize, cause: &str) {
        for point in self.points.iter_mut().take_while(|point| point.number < self.popped + count as u64) {
            if !point.has_failed {
                point.has_failed = true;
                let text =
                    format!("a send to the sink {} has failed, and the point is kept", route.name.sink);
                let step = Step::at_sink(StepKind::Failed, &route.name.trigger, point.subject.clone(), text);
                route.metrics.tracer.record(&Step { cause: Some(cause.into()), ..step });
            }
        }
    }
}
