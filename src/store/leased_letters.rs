//! The dead letters of leased partitions. Kafka keeps those, and the store lists them only while their lease
//! lasts.

use std::collections::{BTreeMap, BTreeSet};

use super::{DeadLetters, StoredLetter};
use crate::model::PartitionId;

/// The changes to one lease's letters that its commits have yet to take.
#[derive(Default)]
pub(super) struct LetterChanges {
    /// The ids of the new letters.
    pub added: BTreeSet<u64>,
    /// The letters that were resent or dropped. One that is also in `added` may yet be needed for a commit
    /// whose barrier came before its removal.
    pub removed: BTreeMap<u64, StoredLetter>,
}

impl DeadLetters {
    /// Returns the ids of a lease's letters that were removed since the last call.
    pub fn take_removed(&self, lease: PartitionId) -> Vec<u64> {
        let mut all = self.lease_changes.lock();
        let Some(changes) = all.get_mut(&lease) else { return Vec::new() };
        let removed = std::mem::take(&mut changes.removed);
        changes.added.retain(|id| !removed.contains_key(id));
        removed.into_keys().collect()
    }

    /// Returns a lease's letters that were added since the last call.
    pub fn take_added(&self, lease: PartitionId) -> anyhow::Result<Vec<StoredLetter>> {
        // This lock keeps a letter from being removed between the two places that it is looked for in.
        let _usage = self.usage.lock();
        let mut all = self.lease_changes.lock();
        let Some(changes) = all.get_mut(&lease) else { return Ok(Vec::new()) };
        let mut letters = Vec::new();
        for id in &changes.added {
            letters.extend(changes.removed.get(id).cloned());
            self.read(*id..id + 1, |stored| {
                letters.push(stored);
                true
            })?;
        }
        changes.added.clear();
        Ok(letters)
    }
}
