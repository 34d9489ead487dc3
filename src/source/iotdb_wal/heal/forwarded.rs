//! Looks up in the journal which points have been forwarded, so that a heal does not send them again.
//!
//! A data file tells only the span of a device's points, and most of those have usually come through the WAL.
//! Each of them is remembered by a checksum. Where they are too many, neighbours share one, and are sent again
//! together if the database's points do not add up to it. So a doubt costs a duplicate, and never a point.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::{Spans, is_within, join_spans};
use crate::model::{Batch, Batches, Column, Kind, Value};

/// The number of runs at which neighbours are joined. A run takes 24 bytes.
const MAX_RUNS: usize = 1 << 19;

/// Consecutive points of a series, with the sum of their checksums. A run of one time has one point.
#[derive(Debug, Clone, Copy)]
struct Run {
    from: i64,
    to: i64,
    checksum: u64,
}

/// The forwarded points of one device, within the spans that are to be queried.
struct DeviceRuns {
    spans: Spans,
    /// Each measurement's runs.
    series: HashMap<String, Vec<Run>>,
}

/// The forwarded points of the devices that are to be healed.
pub struct Forwarded {
    devices: HashMap<String, DeviceRuns>,
    runs: usize,
    max_runs: usize,
}

impl Forwarded {
    /// Creates an empty set from the path of each device, and the spans in which its points matter.
    pub fn new(spans: impl Iterator<Item = (String, Spans)>) -> Self {
        let runs = |(path, spans)| (path, DeviceRuns { spans, series: HashMap::default() });
        Self { devices: spans.map(runs).collect(), runs: 0, max_runs: MAX_RUNS }
    }

    /// Adds a batch from the journal. Batches must come in the journal's order, and [`Self::sort`] after them.
    pub fn add(&mut self, batch: &Batch<'_>) {
        if batch.details.is_some() {
            // A point that was deleted and then written again must be sent again.
            if self.runs > 0 && batch.columns().any(|column| column.kind == Kind::Delete) {
                for device in self.devices.values_mut() {
                    device.series.clear();
                }
                self.runs = 0;
            }
            return;
        }
        let Some(device) = self.devices.get_mut(batch.device()) else { return };
        if !batch.times().any(|time| is_within(&device.spans, time)) {
            return;
        }
        let mut scratch = Vec::new();
        for column in batch.columns() {
            let runs = device.series.entry(column.name().into()).or_default();
            for (row, time) in batch.times().enumerate() {
                if let Some(value) = column.get(row)
                    && is_within(&device.spans, time)
                {
                    runs.push(Run { from: time, to: time, checksum: checksum(time, &value, &mut scratch) });
                    self.runs += 1;
                }
            }
        }
        if self.runs > self.max_runs {
            self.shrink();
        }
    }

    /// Puts each series' runs in order, and joins those that overlap. Of two points at one time, the later stays.
    pub fn sort(&mut self) {
        self.each_series(|runs| {
            runs.sort_by_key(|run| run.from);
            runs.dedup_by(|run, earlier| {
                if run.from > earlier.to {
                    return false;
                }
                let is_one_time = earlier.from == earlier.to && run.from == run.to;
                *earlier = if is_one_time { *run } else { joined(*earlier, *run) };
                true
            });
        });
    }

    /// Joins each series' runs in pairs.
    fn shrink(&mut self) {
        self.sort();
        self.each_series(|runs| {
            *runs = runs.chunks(2).filter_map(|pair| pair.iter().copied().reduce(joined)).collect();
        });
        // Each series keeps at least one run.
        self.max_runs = self.max_runs.max(self.runs + self.runs / 2);
    }

    fn each_series(&mut self, change: impl Fn(&mut Vec<Run>)) {
        self.runs = 0;
        for runs in self.devices.values_mut().flat_map(|device| device.series.values_mut()) {
            change(runs);
            self.runs += runs.len();
        }
    }

    /// Adds to `out` the points of a queried batch that are surely not forwarded.
    /// Those within a run of several times are left out, and are counted against its checksum.
    pub fn keep_new(&mut self, batch: &Batch<'_>, out: &mut Batches) {
        let mut scratch = Vec::new();
        self.filter(batch, out, |run, time, value| match run {
            None => true,
            Some(run) if run.from == run.to => run.checksum != checksum(time, value, &mut scratch),
            Some(run) => {
                run.checksum = run.checksum.wrapping_sub(checksum(time, value, &mut scratch));
                false
            }
        });
    }

    /// Returns the spans of a device whose points did not add up. All of them must have been through
    /// [`Self::keep_new`].
    pub fn doubtful_spans(&self, device: &str) -> Spans {
        let series = self.devices.get(device).into_iter().flat_map(|device| device.series.values());
        let mut spans =
            Vec::from_iter(series.flatten().filter(|run| is_doubtful(run)).map(|run| (run.from, run.to)));
        join_spans(&mut spans);
        spans
    }

    /// Adds to `out` the points of a queried batch that lie in a run which did not add up.
    pub fn keep_doubtful(&mut self, batch: &Batch<'_>, out: &mut Batches) {
        self.filter(batch, out, |run, _, _| run.is_some_and(|run| is_doubtful(run)));
    }

    /// Adds to `out` the points that `keeps` accepts. `keeps` is given the run in which a point lies, if any.
    fn filter(
        &mut self,
        batch: &Batch<'_>,
        out: &mut Batches,
        mut keeps: impl FnMut(Option<&mut Run>, i64, &Value<'_>) -> bool,
    ) {
        let mut series = self.devices.get_mut(batch.device()).map(|device| &mut device.series);
        let mut kept_columns: Vec<(Column<'_>, Vec<Option<Value<'_>>>)> = Vec::new();
        for column in batch.columns() {
            let runs = series.as_mut().and_then(|series| series.get_mut(column.name()));
            let runs = runs.map(Vec::as_mut_slice).unwrap_or_default();
            let cells = batch.times().enumerate().map(|(row, time)| {
                let place = runs.partition_point(|run| run.to < time);
                let run = runs.get_mut(place).filter(|run| run.from <= time);
                column.get(row).filter(|value| keeps(run, time, value))
            });
            let cells = Vec::from_iter(cells);
            if cells.iter().any(Option::is_some) {
                kept_columns.push((column, cells));
            }
        }
        let is_kept =
            |row: &usize| kept_columns.iter().any(|(_, cells)| matches!(cells.get(*row), Some(Some(_))));
        let rows = Vec::from_iter(batch.times().enumerate().filter(|(row, _)| is_kept(row)));
        if rows.is_empty() {
            return;
        }
        let names = kept_columns.iter().map(|(column, _)| column.name());
        let mut writer =
            out.begin_in(batch.layout, batch.device(), names, rows.iter().map(|(_, time)| *time));
        for (_, cells) in &kept_columns {
            writer.values(rows.iter().map(|(row, _)| cells.get(*row)?.as_ref()));
        }
    }
}

fn is_doubtful(run: &Run) -> bool {
    run.from != run.to && run.checksum != 0
}

fn joined(one: Run, later: Run) -> Run {
    Run { from: one.from, to: one.to.max(later.to), checksum: one.checksum.wrapping_add(later.checksum) }
}

fn checksum(time: i64, value: &Value<'_>, scratch: &mut Vec<u8>) -> u64 {
    scratch.clear();
    value.encode(scratch);
    FixedState::default().hash_one((time, value.data_type() as u8, &*scratch))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn batch_of(points: &[(i64, i32)]) -> Batches {
        let values = Vec::from_iter(points.iter().map(|(_, value)| Value::Int32(*value)));
        let mut batches = Batches::default();
        batches.begin("root.d", ["s"], points.iter().map(|(time, _)| *time)).values(values.iter().map(Some));
        batches
    }

    /// Returns the points that a heal sends, if the first writes came through the WAL and the others were missed.
    fn healed(seen: &[(i64, i32)], missed: &[(i64, i32)], max_runs: usize) -> Vec<(i64, i32)> {
        let mut forwarded = Forwarded::new([("root.d".to_owned(), vec![(0, 99)])].into_iter());
        forwarded.max_runs = max_runs;
        for point in seen {
            forwarded.add(&batch_of(&[*point]).iter().next().unwrap());
        }
        forwarded.sort();
        let stored = BTreeMap::from_iter(seen.iter().chain(missed).copied());
        let stored = batch_of(&Vec::from_iter(stored));
        let mut out = Batches::default();
        forwarded.keep_new(&stored.iter().next().unwrap(), &mut out);
        if !forwarded.doubtful_spans("root.d").is_empty() {
            forwarded.keep_doubtful(&stored.iter().next().unwrap(), &mut out);
        }
        let points = out.iter().flat_map(Batch::each_point);
        points.map(|point| (point.timestamp, point.value.text().parse().unwrap())).collect()
    }

    #[test]
    fn points_in_order_are_not_sent_twice_however_few_checksums_there_are() {
        let points = Vec::from_iter((0..100).map(|time| (time, 1)));
        assert_eq!(healed(&points[..70], &points[70..], 4), points[70..]);
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_receiver_ends_with_the_stored_values(
            seen in proptest::collection::vec((0..60i64, 0..3), 0..80),
            missed in proptest::collection::vec((0..100i64, 0..3), 1..8),
            max_runs in prop_oneof![2..40usize, Just(MAX_RUNS)],
        ) {
            let sent = healed(&seen, &missed, max_runs);
            let received = BTreeMap::from_iter(seen.iter().chain(&sent).copied());
            prop_assert_eq!(received, BTreeMap::from_iter(seen.iter().chain(&missed).copied()));
            if max_runs == MAX_RUNS {
                let before = BTreeMap::from_iter(seen);
                prop_assert!(sent.iter().all(|(time, value)| before.get(time) != Some(value)));
            }
        }
    }
}
