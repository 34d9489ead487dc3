//! Reads a trigger's past from the journal, to send it again or only to show it.
//!
//! Logic that has not changed since has its outputs in the journal, and those are taken as they are.
//! Otherwise it runs anew over the sources' frames, from an empty state.

mod narrowing;
mod out;
mod sender;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::rerun::Rerun;
use crate::config::{Config, Trigger};
use crate::delivery::routes::configured_settings;
use crate::engine::AllVersions;
use crate::journal::{Frame, FrameKind, Journal};
use crate::matching::{Pattern, Selection};
use crate::metrics::Metrics;
use crate::model::{Batch, Batches, Kind, Micros, Precision, batches, clock_at};
use crate::store::RouteName;
use crate::topology::Topology;
use crate::trigger::{Arrival, Definition, Pause, Stage, StageContext, StageDefinition};
use narrowing::Narrowing;
use out::ReplayOutput;
use sender::ReplaySender;

/// How often a replay that has read everything checks whether its points are settled.
const SETTLE_POLL: Duration = Duration::from_millis(10);

/// How far a replay has come.
#[derive(Debug, Clone, Default)]
pub struct Replayed {
    /// How many of `bytes` the replay has passed.
    pub bytes_read: u64,
    /// The length of the part of the journal that is replayed.
    pub bytes: u64,
    /// The points that were delivered, or shown in a dry run.
    pub points: u64,
    /// The points that a sink refused, or that the logic failed on.
    pub failed: u64,
    pub last_error: Option<String>,
}

/// An event that a running replay shows to its caller. Only a dry run shows points.
pub enum ReplayEvent<'a> {
    /// Some columns of a batch, for a sink. With `alerts`, each value is an alert.
    Points {
        sink: &'a str,
        batch: &'a Batch<'a>,
        columns: &'a [u32],
        precision: Precision,
        alerts: bool,
    },
    /// Points that the logic failed on.
    Failed {
        reason: &'a str,
        precision: Precision,
        points: &'a Batches,
    },
    Progress(&'a Replayed),
}

/// A replay that is prepared, and ready to run.
pub struct Replay {
    /// The ways in which the replay may differ from what the operator expects.
    pub warnings: Vec<String>,
    trigger: Trigger,
    /// The stage to run anew.
    /// `None` if the trigger only forwards, or if its outputs are taken from the journal.
    stage: Option<StageDefinition>,
    /// The sink that a BEFORE trigger's points go on to.
    store: String,
    /// The times at which the points to replay were read from their source.
    times: Range<SystemTime>,
    /// The series to replay, if those are not all of the trigger's.
    path: Option<Pattern>,
    /// The part of the journal to read.
    offsets: Range<u64>,
    /// The senders by sink, or `None` in a dry run.
    senders: Option<BTreeMap<String, ReplaySender>>,
    context: StageContext,
    journal: Journal,
    metrics: Metrics,
}

impl Topology {
    /// Prepares a replay of a trigger, for the points that were read from their source within `times`. A path
    /// narrows it to some series.
    pub fn replay(
        &self,
        config: &Config,
        trigger: &Trigger,
        (times, path): (Range<SystemTime>, Option<&Pattern>),
        is_dry: bool,
    ) -> anyhow::Result<Replay> {
        let name = &trigger.logic.name;
        let journal = &self.storage.journal;
        let from = clock_at(times.start);
        let is_edited = config
            .triggers
            .get(name)
            .is_none_or(|running| running.logic != trigger.logic || running.selector != trigger.selector);
        let is_recorded = !is_edited
            && !trigger.logic.is_stopped()
            && (path.is_none() || trigger.logic.script.is_none())
            && AllVersions::load(&self.storage)?.unchanged_since(name).is_some_and(|since| since <= from);
        let logic = Definition { pause: Pause::Never, ..trigger.logic.clone() };
        let source = trigger.selector.sources.iter().flatten().next();
        let stage = match source {
            Some(source) if trigger.is_before => {
                Some(StageDefinition::Before { source: source.clone(), triggers: vec![logic] })
            }
            _ if trigger.only_forwards() || is_recorded => None,
            _ => Some(StageDefinition::After {
                sources: trigger.selector.sources.clone(),
                trigger: logic.into(),
            }),
        };
        let mut warnings = Vec::from_iter(self.short_journal_warning(times.start));
        if !is_recorded {
            for source in config.sources.keys().filter(|source| trigger.selector.sees(source)) {
                warnings.extend(
                    trigger.reads().filter_map(|path| self.left_out_warning(config, source, path, from)),
                );
            }
        }
        if let Some(path) = path.filter(|_| trigger.selector.kinds.has(Kind::Delete)) {
            warnings.push(format!(
                "a delete that reaches beyond {path} is left out, so points that it has deleted are sent again"
            ));
        }
        if stage.is_some() {
            warnings.push("the logic runs anew from an empty state".into());
        }
        let senders =
            if is_dry { None } else { Some(self.start_replay_senders(config, trigger, &mut warnings)) };
        Ok(Replay {
            warnings,
            trigger: trigger.clone(),
            stage,
            store: source.and_then(|source| config.sources.get(source)?.store().cloned()).unwrap_or_default(),
            offsets: journal.offset_before(times.start)..journal.head(),
            times,
            path: path.cloned(),
            senders,
            context: StageContext { feedback: config.feedback.clone(), ..StageContext::default() },
            journal: journal.clone(),
            metrics: self.metrics.clone(),
        })
    }

    /// Starts a sender for each of the trigger's sinks. A sink that takes alerts gets a warning instead.
    fn start_replay_senders(
        &self,
        config: &Config,
        trigger: &Trigger,
        warnings: &mut Vec<String>,
    ) -> BTreeMap<String, ReplaySender> {
        let sink_handles = self.delivery.routes.sink_handles();
        let mut senders = BTreeMap::new();
        for sink in &trigger.sinks {
            let route = RouteName { trigger: trigger.logic.name.clone(), sink: sink.clone() };
            if config.takes_alerts(sink) {
                warnings.push(format!(
                    "{sink} is left out: an alert of the past would page anew, and might never end"
                ));
            } else if let Some(settings) = configured_settings(config, &route)
                && let Some(sink_handle) = sink_handles.get(sink)
            {
                let sender = ReplaySender::start(route, settings, sink_handle, &self.storage.dead_letters);
                senders.insert(sink.clone(), sender);
            }
        }
        senders
    }

    /// Returns a warning if a source's series of a path have not been journalled in full since `from`.
    pub(super) fn left_out_warning(
        &self,
        config: &Config,
        source: &str,
        path: &Pattern,
        from: Micros,
    ) -> Option<String> {
        config.sources.get(source).filter(|settings| settings.may_have(path))?;
        let when = match self.journalled.since(source, path) {
            Some(since) if since <= from => return None,
            Some(since) => format!("until {:.0}", Timestamp::from_microsecond(since).ok()?),
            None => "so far".into(),
        };
        Some(format!(
            "{when}, the source {source} has journalled only those series of {path} that a trigger needed; journal.keep keeps any others"
        ))
    }

    /// Returns a warning if the journal's oldest whole frame was read after `from`.
    pub(super) fn short_journal_warning(&self, from: SystemTime) -> Option<String> {
        let journal = &self.storage.journal;
        let begins = match journal.reader().frames(journal.whole_from()..journal.head()).next() {
            Some(Ok(oldest)) => oldest.received,
            _ => SystemTime::now(),
        };
        let time = Timestamp::try_from(begins).ok().filter(|_| begins > from)?;
        Some(format!("the journal begins at {time:.0}; journal.retention and max_size say how much it keeps"))
    }
}

impl Replay {
    /// Runs the replay, and blocks until its points are settled.
    /// Fails if the replay is aborted, or if frames left the journal before it came to them.
    pub fn run(
        mut self,
        abort: &CancellationToken,
        show: &mut dyn FnMut(ReplayEvent<'_>),
    ) -> anyhow::Result<Replayed> {
        let progress = Replayed { bytes: self.offsets.end - self.offsets.start, ..Replayed::default() };
        let mut out = ReplayOutput {
            senders: self.senders.take(),
            store: &self.store,
            narrowing: self.path.as_ref().map(|path| Narrowing::new(path, &self.trigger.logic)),
            progress,
            logic_failed: 0,
            abort,
            show,
        };
        let context = StageContext { abort: abort.clone(), ..self.context.clone() };
        let mut rerun = None;
        if let Some(definition) = self.stage.take() {
            let stage = Stage::new(definition, &context).map_err(|problem| anyhow!(problem))?;
            rerun = Some(Rerun::new(stage, abort));
        }
        let mut selection = Selection::of_kinds([self.trigger.selector.wanted()]);
        let mut found_bytes = 0;
        for frame in self.journal.reader().frames(self.offsets.clone()) {
            if abort.is_cancelled() {
                break;
            }
            let frame = frame?;
            if !frame.is_whole() {
                continue;
            }
            if self.times.contains(&frame.received) {
                self.replay_frame(&frame, rerun.as_mut(), &mut selection, &mut out);
            }
            if let Some(rerun) = &rerun {
                rerun.check()?;
            }
            found_bytes += frame.end() - frame.offset;
            out.progress.bytes_read = frame.end() - self.offsets.start;
            out.report();
        }
        if let Some(rerun) = &mut rerun {
            rerun.wait_until(clock_at(self.times.end.min(SystemTime::now())), &mut out);
            rerun.check()?;
        }
        while !abort.is_cancelled() && !out.flush() {
            std::thread::sleep(SETTLE_POLL);
            out.report();
        }
        out.report();
        let delivered = if out.senders.is_some() { out.progress.points } else { 0 };
        drop(out.senders);
        self.metrics.replayed().inc_by(delivered);
        if abort.is_cancelled() {
            bail!("the replay was cancelled after {} points", out.progress.points);
        }
        if found_bytes < out.progress.bytes {
            let lost = out.progress.bytes - found_bytes;
            let points = out.progress.points;
            bail!(
                "the replay is incomplete, with {points} points: {lost} bytes left the journal before it came to them; a larger journal.max_size or journal.retention keeps them longer"
            );
        }
        Ok(out.progress)
    }

    /// Replays one frame. The trigger's input goes to `rerun` if there is one, or to the sinks if the trigger
    /// only forwards. Otherwise the trigger's recorded outputs are sent.
    fn replay_frame(
        &self,
        frame: &Frame,
        rerun: Option<&mut Rerun>,
        selection: &mut Selection,
        out: &mut ReplayOutput<'_>,
    ) {
        let input = if self.trigger.is_before { FrameKind::BeforeInput } else { FrameKind::Input };
        let is_input = frame.kind == input && self.trigger.selector.sees(&frame.source);
        let narrowing = out.narrowing.as_mut().filter(|_| is_input);
        let narrowed = narrowing.and_then(|narrowing| narrowing.take_input(frame.batch_bytes()));
        match (rerun, &frame.kind) {
            (Some(rerun), _) if is_input && !frame.batch_bytes().is_empty() => {
                rerun.take(
                    Arrival::of(frame),
                    narrowed.as_ref().map_or(frame.batch_bytes(), Batches::as_bytes),
                    out,
                );
            }
            (None, _) if is_input && self.trigger.only_forwards() => {
                for batch in batches(frame.batch_bytes()) {
                    out.send(&self.trigger.sinks, &batch, &selection.columns(&batch), frame.precision, false);
                }
            }
            (None, FrameKind::Output { trigger, .. })
                if *trigger == self.trigger.logic.name && !self.trigger.only_forwards() =>
            {
                out.send_all(&frame.kind, frame.precision, frame.batch_bytes());
            }
            _ => {}
        }
    }
}
