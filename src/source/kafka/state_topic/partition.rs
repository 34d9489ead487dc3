//! One partition that this worker owns: its lease, and what its next commit must write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_bytes::Bytes;
use tracing::{info, warn};

use super::cache::Cache;
use super::records::{ChangeSet, Changes, DECODER, LETTERS, Records, each_row};
use super::repeats::RecordId;
use super::transaction::PartitionCommit;
use crate::journal::Checkpoints;
use crate::lease::{Lease, StageSnapshot};
use crate::store::{DeadLetters, StateRows, StoredLetter};

/// The longest key of a stage's state that fits into a record, beside a chunk of its value.
const MAX_KEY_LEN: usize = 256 << 10;

/// A partition's committed rows, sorted into those of the stages, the decoder and the dead letters.
#[derive(Default)]
pub struct SavedRows {
    pub by_stage: BTreeMap<String, StateRows>,
    pub decoder: Checkpoints,
    /// Each dead letter with the name of its row.
    pub letters: Vec<(String, StoredLetter)>,
}

impl SavedRows {
    pub fn read(records: &Records) -> anyhow::Result<Self> {
        let mut saved = Self::default();
        let mut unreadable = 0;
        each_row(records, |section, name, value| match section {
            DECODER => {
                saved.decoder.insert(name.into(), value.into());
            }
            LETTERS => match decode_letter(value) {
                Some(letter) => saved.letters.push((name.into(), letter)),
                None => unreadable += 1,
            },
            stage if let Some((trigger, key)) = name.split_once('\0') => {
                if !saved.by_stage.contains_key(stage) {
                    saved.by_stage.insert(stage.into(), StateRows::default());
                }
                if let Some(rows) = saved.by_stage.get_mut(stage) {
                    rows.push((trigger, key, Some(value)));
                }
            }
            _ => {}
        })?;
        if unreadable > 0 {
            warn!(
                letters = unreadable,
                "some dead letters in the state topic cannot be read, and stay there unlisted"
            );
        }
        Ok(saved)
    }
}

/// Encodes a letter's row as postcard: its description as JSON, and its payload.
fn encode_letter(stored: &StoredLetter) -> anyhow::Result<Vec<u8>> {
    Ok(postcard::to_stdvec(&(serde_json::to_string(stored)?, Bytes::new(&stored.letter.payload)))?)
}

fn decode_letter(row: &[u8]) -> Option<StoredLetter> {
    let (description, payload): (&str, &[u8]) = postcard::from_bytes(row).ok()?;
    let mut stored: StoredLetter = serde_json::from_str(description).ok()?;
    stored.letter.payload = bytes::Bytes::copy_from_slice(payload);
    Some(stored)
}

/// The update that a partition's cache needs besides the next commit's changes.
pub struct CacheBacklog {
    pub cache: Cache,
    /// Whether the cache must be emptied first.
    pub replaces: bool,
    pub changes: Changes,
}

/// One partition that this worker owns.
pub struct OwnedPartition {
    pub lease: Arc<Lease>,
    pub topic: String,
    pub partition: i32,
    /// The start of its records' keys.
    pub prefix: String,
    /// The number that all of the partition's commit records carry, which tells a state topic that was made
    /// anew.
    pub lineage: u64,
    /// The offset after the last record that was taken.
    pub next: i64,
    /// The last record that this lease has taken.
    pub last_record: Option<RecordId>,
    /// The offset as of the barrier of the round that is under way, if the partition is part of that.
    pub at_barrier: Option<i64>,
    /// The offset that the group has.
    pub committed: i64,
    /// Whether this lease has made a commit. Its first one is made even without changes, to fill the cache.
    pub has_committed: bool,
    pub rows: ChangeSet,
    /// The update that the cache still needs. This is `None` while a transaction has it, and once the cache
    /// could not be written, which then stays at an earlier commit.
    pub cache_backlog: Option<CacheBacklog>,
    /// The name of each dead letter's row, by the letter's id in this `data_dir`.
    pub letters: BTreeMap<u64, String>,
}

impl OwnedPartition {
    pub fn is(&self, topic: &str, partition: i32) -> bool {
        self.partition == partition && self.topic == topic
    }

    /// Lists the partition's dead letters in this `data_dir`, for as long as the lease lasts.
    pub fn import_letters(
        &mut self,
        letters: Vec<(String, StoredLetter)>,
        dead_letters: &DeadLetters,
    ) -> anyhow::Result<()> {
        let (names, mut letters): (Vec<_>, Vec<_>) = letters.into_iter().unzip();
        for stored in &mut letters {
            stored.letter.lease = Some(self.lease.id);
        }
        let ids = dead_letters.import(&letters)?;
        self.letters = ids.into_iter().zip(names).filter_map(|(id, name)| Some((id?, name))).collect();
        if self.letters.len() < letters.len() {
            warn!(
                partition = self.lease.partition,
                letters = letters.len() - self.letters.len(),
                "some dead letters stay in the state topic unlisted; raise dead_letters.max_size and restart to see them"
            );
        }
        Ok(())
    }

    /// Notes the changes that must not be later than the barrier: the decoder's, and the letters that were
    /// resent or dropped.
    pub fn meet_barrier(&mut self, decoder: Checkpoints, dead_letters: &DeadLetters) {
        self.at_barrier = Some(self.next);
        for (key, value) in decoder {
            self.rows.set(DECODER, &key, Some(value.as_slice()).filter(|value| !value.is_empty()));
            let mut kept = self.lease.decoder.lock();
            if value.is_empty() {
                kept.remove(&key);
            } else {
                kept.insert(key, value);
            }
        }
        for id in dead_letters.take_removed(self.lease.id) {
            if let Some(name) = self.letters.remove(&id) {
                self.rows.set(LETTERS, &name, None);
            }
        }
    }

    /// Notes the stages' changes, and removes the state of any stage that has not answered, since it is gone.
    pub fn take_snapshots(&mut self, snapshots: &[&StageSnapshot]) {
        for StageSnapshot { stage, is_whole, rows, .. } in snapshots {
            let mut names = BTreeSet::new();
            for (trigger, key, value) in rows.iter() {
                if key.len() > MAX_KEY_LEN {
                    let key = format!("{key:.100}");
                    warn!(
                        trigger,
                        key,
                        "a key of the trigger's state is longer than 256 KiB, and will not move with its partition"
                    );
                    continue;
                }
                let name = format!("{trigger}\0{key}");
                self.rows.set(stage, &name, value);
                if *is_whole {
                    names.insert(name);
                }
            }
            if *is_whole {
                self.rows.remove_others(stage, &names);
            }
        }
        let answered = BTreeSet::from_iter(snapshots.iter().map(|snapshot| &snapshot.stage));
        for trigger in self.rows.stages().iter().filter(|stage| !answered.contains(stage)) {
            info!(
                trigger,
                partition = self.lease.partition,
                "this worker has no such trigger, so its state is removed"
            );
            self.rows.remove_others(trigger, &BTreeSet::new());
        }
    }

    /// Returns the partition's part of a commit, with the letters so far, or `None` if it has nothing to
    /// commit.
    pub fn begin_commit(&mut self, dead_letters: &DeadLetters) -> anyhow::Result<Option<PartitionCommit>> {
        let Some(next) = self.at_barrier else { return Ok(None) };
        for stored in dead_letters.take_added(self.lease.id)? {
            // Names sort by time, so that the letters are listed in their order again.
            let name =
                format!("{:020}-{:016x}{:016x}", stored.time.as_microsecond(), stored.id, fastrand::u64(..));
            self.rows.set(LETTERS, &name, Some(&encode_letter(&stored)?));
            self.letters.insert(stored.id, name);
        }
        if self.has_committed && next == self.committed && self.rows.unsent.is_empty() {
            return Ok(None);
        }
        Ok(Some(PartitionCommit {
            lease: self.lease.id,
            topic: self.topic.clone(),
            partition: self.partition,
            prefix: self.prefix.clone(),
            next,
            lineage: self.lineage,
            changes: std::mem::take(&mut self.rows.unsent),
        }))
    }
}
