//! Works out from the journal what became of the past points of a path.
//!
//! The journal has the points and the triggers' outputs, but not the triggers' verdicts. For those, the logic runs
//! anew with its outputs discarded. `outcomes` says what the sinks did.

mod outcomes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::anyhow;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::rerun::Rerun;
use crate::config::Config;
use crate::engine::AllVersions;
use crate::journal::{Frame, FrameKind, Journal};
use crate::matching::Pattern;
use crate::metrics::Metrics;
use crate::model::{batches, clock_at};
use crate::source::trace_read;
use crate::topology::Topology;
use crate::trace::Step;
use crate::trigger::{Arrival, DiscardingOutput, Pause, Stage, StageContext, StageDefinition};
use outcomes::Outcomes;

/// A trace of the past that is prepared, and ready to run.
pub struct PastTrace {
    /// The ways in which the trace may differ from what happened.
    pub warnings: Vec<String>,
    path: Pattern,
    /// The times at which the points to trace were read from their source.
    times: Range<SystemTime>,
    /// The part of the journal to read.
    offsets: Range<u64>,
    /// The logic that can take the path's points.
    stages: Vec<StageDefinition>,
    /// The context of those stages. Their metrics are their own, and so is the tracer in them.
    context: StageContext,
    metrics: Metrics,
    outcomes: Outcomes,
    journal: Journal,
}

impl Topology {
    /// Prepares a trace of the path's points that were read from their source within `times`.
    pub fn past_trace(
        &self,
        config: &Config,
        path: &Pattern,
        times: Range<SystemTime>,
    ) -> anyhow::Result<PastTrace> {
        let journal = &self.storage.journal;
        let from = clock_at(times.start);
        let mut warnings = Vec::from_iter(self.short_journal_warning(times.start));
        warnings.extend(
            config.sources.keys().filter_map(|source| self.left_out_warning(config, source, path, from)),
        );

        let versions = AllVersions::load(&self.storage)?;
        let metrics = Metrics::default();
        let mut of_triggers = BTreeMap::new();
        let mut stages = Vec::new();
        for (name, mut stage) in config.stages(false) {
            if !stage.triggers().iter().any(|trigger| trigger.path.overlaps(path)) {
                continue;
            }
            let changed = versions.unchanged_since(&name).filter(|since| *since > from);
            if let Some(time) = changed.and_then(|since| Timestamp::from_microsecond(since).ok()) {
                warnings.push(format!(
                    "the trigger {name} was made, changed, stopped or started at {time:.0}; its verdicts on earlier points are those that it would give now"
                ));
            }
            for trigger in stage.triggers_mut() {
                trigger.pause = Pause::Never;
                of_triggers.insert(trigger.name.clone(), metrics.trigger(&trigger.name));
            }
            stages.push(stage);
        }
        if !stages.is_empty() {
            warnings.push("the triggers' logic runs anew from an empty state, so the first windows and alerts can differ from the real ones".into());
        }
        let context = StageContext {
            feedback: config.feedback.clone(),
            metrics: Arc::new(of_triggers),
            ..StageContext::default()
        };
        Ok(PastTrace {
            warnings,
            path: path.clone(),
            offsets: journal.offset_before(times.start)..journal.head(),
            outcomes: Outcomes::new(self, config, &versions),
            times,
            stages,
            context,
            metrics,
            journal: journal.clone(),
        })
    }
}

impl PastTrace {
    /// Gives `show` the steps of each frame in turn, each with the time at which its frame was read.
    pub fn run(
        mut self,
        abort: &CancellationToken,
        show: &mut dyn FnMut(Vec<Step>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.outcomes.load_refusals(self.times.start)?;
        let tracer = &self.metrics.tracer;
        let trace = tracer.start(self.path.clone().into(), usize::MAX);
        let context = StageContext { abort: abort.clone(), ..self.context.clone() };
        let mut reruns = Vec::new();
        for definition in &self.stages {
            let stage = Stage::new(definition.clone(), &context).map_err(|problem| anyhow!(problem))?;
            reruns.push((definition, Rerun::new(stage, abort)));
        }
        for frame in self.journal.reader().frames(self.offsets.clone()) {
            let frame = frame?;
            if abort.is_cancelled() {
                break;
            }
            if !frame.is_whole() || !self.times.contains(&frame.received) {
                continue;
            }
            if self.is_from_a_source(&frame) {
                for batch in batches(frame.batch_bytes()) {
                    trace_read(&batch, &frame.source, frame.precision, tracer);
                }
            }
            for (definition, rerun) in &mut reruns {
                let is_before = matches!(definition, StageDefinition::Before { .. });
                let input = if is_before { FrameKind::BeforeInput } else { FrameKind::Input };
                if frame.kind == input && definition.sees(&frame.source) && !frame.batch_bytes().is_empty() {
                    rerun.take(Arrival::of(&frame), frame.batch_bytes(), &mut DiscardingOutput);
                } else {
                    rerun.wait_until(clock_at(frame.received), &mut DiscardingOutput);
                }
                rerun.check()?;
            }
            self.outcomes.record(&frame, tracer);
            let (steps, _) = trace.take();
            show(steps.into_iter().map(|step| Step { time: frame.received, ..step }).collect())?;
        }
        Ok(())
    }

    /// Whether a frame has points as their source read them, and not as BEFORE triggers passed them on.
    fn is_from_a_source(&self, frame: &Frame) -> bool {
        match frame.kind {
            FrameKind::Input => !self.outcomes.has_before_triggers(&frame.source),
            _ => frame.kind == FrameKind::BeforeInput,
        }
    }
}
