//! Keeps what a backfill needs to know of devices other than the one that is being read.
//!
//! History comes one device after another. So each series of a group has windows of its own, whose totals are added
//! up here until all series have been read. A series that `latest` names by its path is read first, and kept whole.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::input::InputSeries;
use crate::expression::Latest;
use crate::model::Precision;
use crate::trigger::buffered::{Buffering, Closed};
use crate::trigger::window::Stamp;

/// The windows of one group so far.
pub struct GroupWindows {
    /// The path of one of the group's series.
    pub member: String,
    pub precision: Precision,
    /// The windows, by their numbers.
    pub windows: BTreeMap<i128, Closed>,
}

/// The state of a backfill that outlasts its devices.
#[derive(Default)]
pub struct History {
    /// The groups, by their keys.
    pub groups: BTreeMap<String, GroupWindows>,
    /// The points of each followed series in time order, by its index in [`Needs::followed`].
    ///
    /// [`Needs::followed`]: crate::expression::Needs::followed
    followed: BTreeMap<usize, Vec<Latest>>,
    /// The estimated bytes of the groups and the followed series.
    pub size: usize,
}

impl History {
    /// Keeps a point of a followed series, unless that has been read before.
    pub fn add_followed(&mut self, index: usize, point: Latest) {
        let points = self.followed.entry(index).or_default();
        if points.last().is_none_or(|last| last.nanos < point.nanos) {
            self.size += size_of::<Latest>() + point.value.heap_len();
            points.push(point);
        }
    }

    /// Sets each series that `latest` names by its path to its last point at or before a time.
    pub fn look_up(&self, nanos: i128, values: &mut [Option<Latest>]) {
        for (index, points) in &self.followed {
            let known = points.partition_point(|point| point.nanos <= nanos).checked_sub(1);
            if let Some(value) = values.get_mut(*index) {
                *value = known.and_then(|known| points.get(known)).cloned();
            }
        }
    }

    /// Adds a window of one series to that of its group.
    pub fn add(
        &mut self,
        input_series: &InputSeries<'_>,
        closed: Closed,
        precision: Precision,
        settings: &Buffering,
    ) {
        let new = || GroupWindows { member: input_series.path().into(), precision, windows: BTreeMap::new() };
        let group = self.groups.entry(input_series.origin().0.into()).or_insert_with(new);
        match group.windows.entry(closed.number) {
            Entry::Vacant(entry) => self.size += size_of::<Closed>() + entry.insert(closed).totals.size(),
            Entry::Occupied(mut entry) => {
                let known = entry.get_mut();
                self.size -= known.totals.size();
                known.totals.merge(closed.totals, settings);
                self.size += known.totals.size();
                if let Some(first) = known.totals.first.filter(|_| settings.stamp == Stamp::First) {
                    known.nanos = first;
                }
            }
        }
    }
}
