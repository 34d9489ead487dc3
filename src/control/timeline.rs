//! Remembers the last hour for the status page's plots, and each loss until somebody acknowledges it.
//!
//! Both are only in memory, like the counters that they come from.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use tracing::info;

use super::triggers::PRIVILEGES_TO_SEE;
use super::wire::{Acknowledgement, History, Reply, Samples};
use super::{Caller, Control, Refusal};
use crate::config::Privilege;
use crate::matching::Pattern;
use crate::metrics::Totals;

/// The time between two samples, in seconds.
const INTERVAL: f64 = 15.0;
/// The samples of an hour.
const MAX_SAMPLES: usize = 240;

/// The totals of all sources, triggers or sinks, by name.
pub(super) type AllTotals = BTreeMap<String, Totals>;

/// Gaps of one source for one reason, or the points that a full journal has cost one trigger.
#[derive(Clone)]
pub(super) struct Loss {
    /// The name of the source or the trigger.
    pub part: String,
    /// The reason of the gaps. `None` for dropped points.
    pub reason: Option<String>,
    /// The counter when it was last seen, and when the loss was last acknowledged.
    pub count: u64,
    pub acknowledged: u64,
    /// When the counter was last seen to have risen.
    pub time: Timestamp,
}

/// The samples of one source, trigger or sink. They begin with its first that is not zero.
#[derive(Default)]
struct PartSamples {
    /// The counter of points at the last sample.
    points: u64,
    /// The rate and the lag.
    samples: VecDeque<[f32; 2]>,
}

/// The samples of the last hour, and the losses since the start.
#[derive(Default)]
pub(super) struct Timeline {
    /// The uptime and the backlog at each sample.
    samples: VecDeque<(f64, i64)>,
    /// The sources, triggers and sinks, each by name.
    parts: [BTreeMap<String, PartSamples>; 3],
    losses: BTreeMap<String, Loss>,
}

impl Timeline {
    /// Notes the counters of losses, and returns the losses that are not acknowledged, each with its key.
    pub fn losses(&mut self, sources: &AllTotals, triggers: &AllTotals) -> Vec<(String, Loss)> {
        // A source that stores its gaps says itself when they are healed.
        let unstored = sources.iter().filter(|(_, totals)| totals.open_gaps.is_none());
        let gaps = unstored.flat_map(|(name, totals)| {
            totals.gaps.iter().map(move |(reason, count)| (name, Some(reason), *count))
        });
        let dropped = triggers.iter().map(|(name, totals)| (name, None, totals.dropped));
        for (part, reason, count) in gaps.chain(dropped).filter(|(.., count)| *count > 0) {
            let key = format!("{}/{part}", reason.map_or("dropped", String::as_str));
            let time = Timestamp::now();
            let loss = self.losses.entry(key).or_insert_with(|| Loss {
                part: part.clone(),
                reason: reason.cloned(),
                count,
                acknowledged: 0,
                time,
            });
            if count != loss.count {
                // The counters of a part that was removed and added again start anew.
                loss.acknowledged = if count < loss.count { 0 } else { loss.acknowledged };
                loss.count = count;
                loss.time = time;
            }
        }
        let open = self.losses.iter().filter(|(_, loss)| loss.count > loss.acknowledged);
        open.map(|(key, loss)| (key.clone(), loss.clone())).collect()
    }
}

/// Adds a value at the end, and forgets the one from an hour ago.
fn push<T>(samples: &mut VecDeque<T>, value: T) {
    if samples.len() == MAX_SAMPLES {
        samples.pop_front();
    }
    samples.push_back(value);
}

impl Control {
    /// Takes a sample, if one is due.
    pub fn sample(&self) {
        let uptime = self.started.elapsed().as_secs_f64();
        let elapsed = uptime - self.timeline.lock().samples.back().map_or(0.0, |(last, _)| *last);
        if elapsed < INTERVAL {
            return;
        }
        let config = self.config();
        let lags = self.lag_meter.measure();
        let [sources, triggers, sinks] = ["source", "trigger", "sink"].map(|kind| self.metrics.totals(kind));
        let of_triggers = triggers.iter().map(|(name, totals)| {
            let has_logic = config.triggers.get(name).is_some_and(|trigger| !trigger.only_forwards());
            let lag = lags.get(name).map_or(0.0, |lag| lag.age.as_secs_f64());
            (name, if has_logic { totals.taken } else { totals.matched }, lag)
        });
        let now = [
            Vec::from_iter(sources.iter().map(|(name, totals)| (name, totals.read, 0.0))),
            of_triggers.collect(),
            sinks.iter().map(|(name, totals)| (name, totals.delivered, totals.lag_seconds)).collect(),
        ];

        let mut timeline = self.timeline.lock();
        timeline.losses(&sources, &triggers);
        push(&mut timeline.samples, (uptime, self.metrics.journal().backlog.get()));
        for (parts, now) in timeline.parts.iter_mut().zip(now) {
            let mut former = std::mem::take(parts);
            for (name, points, lag) in now {
                let mut part = former.remove(name).unwrap_or_default();
                let sample = [(points.saturating_sub(part.points) as f64 / elapsed) as f32, lag as f32];
                part.points = points;
                if sample != [0.0; 2] || !part.samples.is_empty() {
                    push(&mut part.samples, sample);
                    parts.insert(name.clone(), part);
                }
            }
        }
    }

    /// Returns the samples of the last hour, for the parts that the status shows the caller.
    pub fn history(&self, caller: &Caller) -> History {
        let config = self.config();
        let timeline = self.timeline.lock();
        let [sources, mut triggers, sinks] = timeline.parts.each_ref().map(|parts| {
            let samples = |part: &PartSamples| {
                let (rates, lags) = part.samples.iter().map(|[rate, lag]| (*rate, *lag)).unzip();
                Samples { rates, lags }
            };
            BTreeMap::from_iter(parts.iter().map(|(name, part)| (name.clone(), samples(part))))
        });
        triggers.retain(|name, _| {
            config
                .triggers
                .get(name)
                .is_some_and(|trigger| caller.may(&PRIVILEGES_TO_SEE, &trigger.selector.path))
        });
        let (uptime_seconds, backlog_bytes) = timeline.samples.iter().copied().unzip();
        History { uptime_seconds, backlog_bytes, sources, triggers, sinks }
    }

    /// Takes a loss off the status, until its counter rises again.
    pub fn acknowledge(
        &self,
        caller: &Caller,
        Acknowledgement { key }: &Acknowledgement,
    ) -> Result<Reply, Refusal> {
        caller.require(Privilege::DeadLetters, [&Pattern::everything()])?;
        let mut timeline = self.timeline.lock();
        let loss = timeline
            .losses
            .get_mut(key)
            .ok_or_else(|| Refusal::missing("loss with the key", key, [].iter()))?;
        loss.acknowledged = loss.count;
        info!(user = caller.name(), key, "a loss is acknowledged");
        Ok(Reply::with_message("The loss is acknowledged.".into()))
    }
}
