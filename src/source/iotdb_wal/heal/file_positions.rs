//! Remembers which data files are known to be forwarded, where the WAL's search index cannot tell.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::data_files::SealedFile;
use super::resource::Counter;

/// How long a load is remembered on its own. Loads that run at once can finish out of order within this time.
const LOADS_OVERLAP: Duration = Duration::from_secs(3600);
/// The most loads that are remembered on their own.
const MAX_LOADS: usize = 500;

/// The highest progress indexes whose writes have all been forwarded. It is stored as a JSON checkpoint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilePositions {
    /// The last forwarded write under SimpleConsensus.
    simple: Option<Counter>,
    /// When the latest file without an index was written.
    unindexed: Option<SystemTime>,
    /// By DataNode: all loads up to this one are forwarded.
    loaded: BTreeMap<i32, Counter>,
    /// The later loads that are forwarded, sorted, each with the time at which that was recorded.
    recent_loads: Vec<(Load, SystemTime)>,
}

/// The part of a load, or of a recovery after a crash, that has gone into one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Load {
    node: i32,
    counter: Counter,
    region: u64,
    partition: i64,
}

impl FilePositions {
    /// Takes all of these files as forwarded.
    pub fn after(files: &[Arc<SealedFile>]) -> Self {
        let mut positions = Self::default();
        positions.pass_writes(files);
        for (node, counter) in files.iter().flat_map(|file| &file.progress.recover) {
            positions.raise_loaded(*node, *counter);
        }
        positions
    }

    /// Whether a file may have writes that came after these positions.
    pub fn has_later_writes(&self, file: &SealedFile) -> bool {
        file.progress.simple > self.simple
            || (file.progress.is_empty() && Some(file.modified) > self.unindexed)
    }

    /// Whether a file has a load that is not forwarded.
    pub fn has_new_load(&self, file: &SealedFile) -> bool {
        self.new_loads(file).next().is_some()
    }

    fn new_loads(&self, file: &SealedFile) -> impl Iterator<Item = Load> {
        let loads = file.progress.recover.iter().map(|&(node, counter)| Load {
            node,
            counter,
            region: file.partition.region,
            partition: file.partition.number,
        });
        loads.filter(|load| {
            self.loaded.get(&load.node).is_none_or(|loaded| load.counter > *loaded)
                && self.recent_loads.binary_search_by_key(load, |(known, _)| *known).is_err()
        })
    }

    /// Records that the writes in these files have been forwarded.
    pub fn pass_writes(&mut self, files: &[Arc<SealedFile>]) {
        for file in files {
            self.simple = self.simple.max(file.progress.simple);
            if file.progress.is_empty() {
                self.unindexed = self.unindexed.max(Some(file.modified));
            }
        }
    }

    /// Records that the loads in these files have been forwarded.
    pub fn pass_loads(&mut self, files: &[Arc<SealedFile>]) {
        let loads = BTreeSet::from_iter(files.iter().flat_map(|file| self.new_loads(file)));
        self.recent_loads.extend(loads.into_iter().map(|load| (load, SystemTime::now())));
        self.recent_loads.sort_unstable();
    }

    /// Folds the older loads into one position for each DataNode, which stays below the new loads in `all_files`.
    pub fn fold_loads(&mut self, all_files: &[Arc<SealedFile>]) {
        let mut lowest_new = BTreeMap::new();
        for load in all_files.iter().flat_map(|file| self.new_loads(file)) {
            let lowest = lowest_new.entry(load.node).or_insert(load.counter);
            *lowest = load.counter.min(*lowest);
        }
        let mut excess = self.recent_loads.len().saturating_sub(MAX_LOADS);
        for (load, time) in std::mem::take(&mut self.recent_loads) {
            let is_due = excess > 0 || time.elapsed().is_ok_and(|age| age > LOADS_OVERLAP);
            if is_due && lowest_new.get(&load.node).is_none_or(|lowest| load.counter < *lowest) {
                self.raise_loaded(load.node, load.counter);
                excess = excess.saturating_sub(1);
            } else {
                self.recent_loads.push((load, time));
            }
        }
    }

    fn raise_loaded(&mut self, node: i32, counter: Counter) {
        let loaded = self.loaded.entry(node).or_insert(counter);
        *loaded = counter.max(*loaded);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_are_folded_while_new_ones_keep_coming_and_none_is_passed_over() {
        let files = Vec::from_iter((0..2000).map(|number| Arc::new(SealedFile::of_load((1, number)))));
        let mut positions = FilePositions::default();
        positions.pass_loads(&files[..1990]);
        positions.fold_loads(&files);
        assert_eq!(positions.recent_loads.len(), MAX_LOADS);
        assert_eq!(files.iter().filter(|file| positions.has_new_load(file)).count(), 10);

        let mut positions = FilePositions::default();
        positions.pass_loads(&files[1..]);
        positions.fold_loads(&files);
        assert!(positions.has_new_load(&files[0]));
    }
}
