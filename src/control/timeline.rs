//! Remembers the last hour for the status page's plots. The samples are only in memory.

use std::collections::{BTreeMap, VecDeque};

use super::triggers::PRIVILEGES_TO_SEE;
use super::wire::{History, Samples};
use super::{Caller, Control};

/// The time between two samples, in seconds.
const INTERVAL: f64 = 15.0;
/// The samples of an hour.
const MAX_SAMPLES: usize = 240;

/// The samples of one source, trigger or sink. They begin with its first that is not zero.
#[derive(Default)]
struct PartSamples {
    /// The counter of points at the last sample.
    points: u64,
    /// The rate and the lag.
    samples: VecDeque<[f32; 2]>,
}

/// The samples of the last hour.
#[derive(Default)]
pub(super) struct Timeline {
    /// The uptime and the backlog at each sample.
    samples: VecDeque<(f64, i64)>,
    /// The sources, triggers and sinks, each by name.
    parts: [BTreeMap<String, PartSamples>; 3],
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

        // A loss gets the time at which it was first seen, also while nobody asks for the status.
        self.note_losses(&sources, &triggers);
        let mut timeline = self.timeline.lock();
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
}
