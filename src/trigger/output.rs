//! Buffers one trigger's outputs, counts the points that it skips, and records the steps of those that are traced.

use tracing::warn;

use super::alert::Firing;
use super::trace::TriggerTrace;
use super::{Channel, Cql, Definition, Recipient, StageContext, Texts};
use crate::journal::FrameKind;
use crate::metrics::{AlertChanges, AlertKey, Skip, TriggerMetrics, Warning};
use crate::model::{Batch, Batches, Layout, Micros, Point, PointWriter, Precision, Value};
use crate::throttle::Throttle;
use crate::trace::StepKind;

/// A buffer that holds this many bytes is written out without waiting for a flush.
pub(super) const SPILL_LEN: usize = 256 << 10;

/// Receives a stage's outputs. An implementation may block, which slows the stage.
pub trait Output {
    /// Receives batches for the recipients that `frame_kind` names.
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches);

    /// Receives points that a trigger's logic failed on.
    fn dead_letter(&mut self, trigger: &str, reason: String, precision: Precision, points: &Batches);
}

/// An [`Output`] that discards everything, for commands that have no outputs.
pub struct DiscardingOutput;

impl Output for DiscardingOutput {
    fn output(&mut self, _: &FrameKind, _: Precision, _: &Batches) {}

    fn dead_letter(&mut self, _: &str, _: String, _: Precision, _: &Batches) {}
}

/// The buffered points for one frame kind, in order.
struct OutputBuffer {
    frame_kind: FrameKind,
    precision: Precision,
    writer: PointWriter,
    /// Whether the sink takes nothing but a script's statements, which address it by name.
    only_by_name: bool,
}

impl OutputBuffer {
    fn new<'a>(trigger: &str, sinks: impl IntoIterator<Item = &'a String>, alerts: bool) -> Self {
        let frame_kind = FrameKind::Output {
            trigger: trigger.into(),
            sinks: sinks.into_iter().cloned().collect(),
            alerts,
        };
        Self {
            frame_kind,
            precision: Precision::default(),
            writer: PointWriter::default(),
            only_by_name: false,
        }
    }

    fn sinks(&self) -> &[String] {
        if let FrameKind::Output { sinks, .. } = &self.frame_kind { sinks } else { &[] }
    }

    fn takes_alerts(&self) -> bool {
        matches!(self.frame_kind, FrameKind::Output { alerts: true, .. })
    }

    #[inline]
    fn push(&mut self, point: &Point<'_>, precision: Precision, output: &mut dyn Output) {
        self.writer_for(precision, output).push(point);
    }

    /// Returns the writer, after flushing it if it is full or holds another precision.
    #[inline]
    fn writer_for(&mut self, precision: Precision, output: &mut dyn Output) -> &mut PointWriter {
        if precision != self.precision || self.writer.len() >= SPILL_LEN {
            self.flush(output);
            self.precision = precision;
        }
        &mut self.writer
    }

    fn flush(&mut self, output: &mut dyn Output) {
        let batches = self.writer.take();
        if !batches.is_empty() {
            output.output(&self.frame_kind, self.precision, &batches);
        }
    }
}

/// The points that a BEFORE trigger lets through, buffered for the next trigger.
pub struct Onward {
    pub channel: Channel,
    /// One writer for each run of points with the same precision.
    writers: Vec<(Precision, PointWriter)>,
}

impl Onward {
    pub fn push(&mut self, point: &Point<'_>, precision: Precision) {
        if self.writers.last().is_none_or(|(last, _)| *last != precision) {
            self.writers.push((precision, PointWriter::default()));
        }
        if let Some((_, writer)) = self.writers.last_mut() {
            writer.push(point);
        }
    }

    pub fn take(&mut self) -> Vec<(Precision, Batches)> {
        self.writers.drain(..).map(|(precision, mut writer)| (precision, writer.take())).collect()
    }
}

/// Counts since the last flush. They are kept apart from the metrics, which are shared between threads.
#[derive(Default)]
pub struct Counters {
    pub points_in: u64,
    pub points_out: u64,
    pub windows: u64,
    skipped: [u64; Skip::ALL.len()],
}

/// Sends one trigger's points, alerts and dead letters on their way, and counts them.
pub struct Emitter {
    pub trigger: String,
    /// The buffers for the trigger's sinks.
    streams: Vec<OutputBuffer>,
    /// The buffer for the sinks that take out-of-order points.
    late: OutputBuffer,
    /// The buffer for the next trigger. Only a BEFORE trigger has one.
    pub onward: Option<Onward>,
    /// The number of alerts that are firing.
    pub firing: usize,
    /// The changes to those alerts that the list of firing alerts has yet to get.
    pub alert_changes: AlertChanges,
    pub trace: TriggerTrace,
    mutes_alerts: bool,
    pub counters: Counters,
    pub metrics: TriggerMetrics,
    /// Limits how often failures are logged.
    pub failure_logs: Throttle,
}

impl Emitter {
    /// Creates a trigger's emitter. For a BEFORE trigger, `before` names the source whose points it sees
    /// before they are stored.
    pub fn new(definition: &Definition, before: Option<&str>, context: &StageContext) -> Self {
        let name = &definition.name;
        let sinks = definition.sinks.iter();
        // A script can address a single sink, so each sink needs its own buffer to keep its points in order.
        let streams = if definition.script.is_some() {
            let stream = |sink: &Recipient| OutputBuffer {
                only_by_name: sink.cql == Some(Cql::NoPoints),
                ..OutputBuffer::new(name, [&sink.name], sink.takes_alerts)
            };
            sinks.map(stream).collect()
        } else {
            let of_kind = |alerts| {
                OutputBuffer::new(
                    name,
                    sinks.clone().filter(|sink| sink.takes_alerts == alerts).map(|sink| &sink.name),
                    alerts,
                )
            };
            [false, true].map(of_kind).into_iter().filter(|stream| !stream.sinks().is_empty()).collect()
        };
        let metrics = context.metrics.get(name).cloned().unwrap_or_default();
        Self {
            trace: TriggerTrace::new(name, metrics.tracer.clone()),
            alert_changes: AlertChanges::new(),
            trigger: name.clone(),
            streams,
            late: OutputBuffer::new(name, &definition.late, false),
            onward: before
                .map(|source| Onward { channel: Channel::Onward(source.into()), writers: Vec::new() }),
            firing: 0,
            mutes_alerts: definition.mutes_alerts,
            counters: Counters::default(),
            metrics,
            failure_logs: Throttle::default(),
        }
    }

    /// Sends a point to the sink `only`, or else to all sinks that take points and to the next BEFORE
    /// trigger.
    #[inline]
    pub fn point(
        &mut self,
        point: &Point<'_>,
        precision: Precision,
        only: Option<&str>,
        output: &mut dyn Output,
    ) {
        self.counters.points_out += 1;
        self.trace.output(point);
        for stream in addressed(&mut self.streams, only).filter(|stream| !stream.takes_alerts()) {
            stream.push(point, precision, output);
        }
        if only.is_none() {
            self.pass_on(point, precision);
        }
    }

    /// Sends the `chosen` changes of a row unaltered to the sink `only`, or else to all sinks that take
    /// points.
    pub fn copy(
        &mut self,
        row: &Batch<'_>,
        chosen: &[u32],
        precision: Precision,
        only: Option<&str>,
        output: &mut dyn Output,
    ) {
        self.counters.points_out += chosen.len() as u64;
        self.trace.changes(row, chosen);
        for stream in addressed(&mut self.streams, only).filter(|stream| !stream.takes_alerts()) {
            stream.writer_for(precision, output).batches().push_columns(row, chosen);
        }
    }

    /// Sets the layout of the devices whose points the sinks get next.
    pub fn set_layout(&mut self, layout: Layout<'_>) {
        for stream in &mut self.streams {
            stream.writer.set_layout(layout);
        }
    }

    /// Lets a point through to the next trigger. Does nothing unless this is a BEFORE trigger.
    #[inline]
    pub fn pass_on(&mut self, point: &Point<'_>, precision: Precision) {
        if let Some(onward) = &mut self.onward {
            onward.push(point, precision);
        }
    }

    /// Whether any sink gets the trigger's alerts as points.
    pub fn has_point_sinks(&self) -> bool {
        self.streams.iter().any(|stream| !stream.takes_alerts() && !stream.sinks().is_empty())
    }

    /// Announces that an alert has begun to fire.
    pub fn fire(&mut self, firing: &Firing, timestamp: i64, output: &mut dyn Output) {
        self.add_firing(firing);
        self.trace.alert(firing, "the alert fires");
        self.announce(firing, timestamp, output);
    }

    /// Counts and lists a firing alert, without announcing it.
    pub fn add_firing(&mut self, firing: &Firing) {
        self.firing += 1;
        self.annotate(firing, firing.alert.annotations.clone());
    }

    /// Sets the annotations with which a firing alert is listed, and repeated to Alertmanager.
    pub fn annotate(&mut self, firing: &Firing, annotations: Texts) {
        self.alert_changes.insert(AlertKey::new(&self.trigger, &firing.alert), Some(annotations));
    }

    /// Stops counting and listing an alert, without announcing that.
    pub fn remove_firing(&mut self, firing: &Firing) {
        self.firing = self.firing.saturating_sub(1);
        self.alert_changes.insert(AlertKey::new(&self.trigger, &firing.alert), None);
    }

    /// Announces once more an alert that was firing already.
    pub fn repeat(&mut self, firing: &Firing, output: &mut dyn Output) {
        self.announce(firing, firing.precision.of_clock(firing.alert.starts_at.as_microsecond()), output);
    }

    /// Announces that an alert has ended. Without a `timestamp`, the announcement is stamped with `clock`.
    pub fn resolve(
        &mut self,
        mut firing: Firing,
        timestamp: Option<i64>,
        clock: Micros,
        output: &mut dyn Output,
    ) {
        self.remove_firing(&firing);
        self.trace.alert(&firing, "the alert resolves");
        firing.alert.resolve(clock);
        self.announce(&firing, timestamp.unwrap_or(firing.precision.of_clock(clock)), output);
    }

    /// Sends an alert as JSON to the sinks that take alerts, and as a boolean point to the others.
    fn announce(&mut self, firing: &Firing, timestamp: i64, output: &mut dyn Output) {
        if self.mutes_alerts {
            return;
        }
        let Firing { alert, device, measurement, precision, only } = firing;
        for stream in addressed(&mut self.streams, only.as_deref()) {
            let value = if stream.takes_alerts() {
                Value::Text(alert.to_json().into())
            } else {
                Value::Boolean(alert.ends_at.is_none())
            };
            stream.push(&Point { device, measurement, timestamp, value }, *precision, output);
        }
    }

    /// Counts a skipped point or window.
    #[inline]
    pub fn skip(&mut self, reason: Skip) {
        if let Some(count) = self.counters.skipped.get_mut(reason as usize) {
            *count += 1;
        }
        self.trace.skipped(reason);
    }

    /// Counts and reports a point that is late or too far ahead, and sends it to the `late` sinks.
    pub fn out_of_order(
        &mut self,
        reason: Skip,
        point: &Point<'_>,
        precision: Precision,
        output: &mut dyn Output,
    ) {
        self.skip(reason);
        if !self.late.sinks().is_empty() {
            self.late.push(point, precision, output);
        }
        let warning = if reason == Skip::Future { Warning::Future } else { Warning::Late };
        self.warn(warning, point);
    }

    /// Reports a warning, with the point as its example.
    pub fn warn(&self, warning: Warning, Point { device, measurement, timestamp, .. }: &Point<'_>) {
        self.report(warning, || format!("{device}.{measurement} at {timestamp}"));
    }

    /// Reports a warning about the point or the window that is being evaluated.
    pub fn report(&self, warning: Warning, example: impl Fn() -> String) {
        self.trace.note(StepKind::Warning, || {
            let explanation = warning.explanation();
            format!("{} ({}); {}", explanation.message, example(), explanation.advice)
        });
        self.metrics.warnings.report(warning, 1, example);
    }

    pub fn dead_letter(
        &mut self,
        reason: String,
        precision: Precision,
        points: &[Point<'_>],
        output: &mut dyn Output,
    ) {
        let mut writer = PointWriter::default();
        for point in points {
            writer.push(point);
        }
        self.dead_letter_batches(reason, precision, &writer.take(), output);
    }

    pub fn dead_letter_batches(
        &mut self,
        reason: String,
        precision: Precision,
        points: &Batches,
        output: &mut dyn Output,
    ) {
        self.metrics.dead_lettered.inc_by(points.points() as u64);
        if self.failure_logs.allows() {
            warn!(
                trigger = self.trigger,
                reason = format!("{reason:.300}"),
                "a trigger failed on a point, which is dead-lettered; `afterwrite dead-letters` lists it"
            );
        }
        self.metrics.last_error.set(&reason);
        self.trace.failed(points, precision, &reason);
        output.dead_letter(&self.trigger, reason, precision, points);
    }

    /// Writes out all buffers for sinks, and adds the counts to the metrics.
    pub fn flush(&mut self, output: &mut dyn Output) {
        for stream in &mut self.streams {
            stream.flush(output);
        }
        self.late.flush(output);
        let Counters { points_in, points_out, windows, skipped } = std::mem::take(&mut self.counters);
        let metrics = &self.metrics;
        let counts =
            [(&metrics.points_in, points_in), (&metrics.points_out, points_out), (&metrics.windows, windows)];
        for (counter, count) in counts.into_iter().chain(metrics.skipped.iter().zip(skipped)) {
            if count > 0 {
                counter.inc_by(count);
            }
        }
    }
}

/// Returns the buffer of the sink `only`, or else all buffers that need not be addressed by name.
#[inline]
fn addressed<'a>(
    streams: &'a mut [OutputBuffer],
    only: Option<&'a str>,
) -> impl Iterator<Item = &'a mut OutputBuffer> {
    streams.iter_mut().filter(move |stream| match only {
        Some(sink) => stream.sinks() == [sink],
        None => !stream.only_by_name,
    })
}
