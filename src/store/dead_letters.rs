//! Stores dead letters: records that could not be read or were refused for good.
//!
//! Each source, trigger and sink may add a letter while it holds at most four times what would then be
//! free. So one that floods takes four fifths of `max_size`, and leaves room for the others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use redb::{ReadableTable, ReadableTableMetadata, Table, TableDefinition};
use serde::{Deserialize, Serialize};

use super::leased_letters::LetterChanges;
use super::{META, Store};
use crate::metrics::DeadLetterMetrics;
use crate::model::{PartitionId, Precision};

/// Maps a letter's id to its JSON description and its unchanged payload.
const LETTERS: TableDefinition<u64, (&str, &[u8])> = TableDefinition::new("dead_letters");
/// The key in `meta` of the id that the next letter will get.
const NEXT_ID: &str = "next_dead_letter";
/// The key in `meta` of the bytes of all letters.
const SIZE: &str = "dead_letters_size";
/// A source, trigger or sink may add a letter while it holds at most this many times the free space.
const OWNER_FACTOR: u64 = 4;
/// The factor for all sources together. Sources have a common limit because without room they only drop
/// messages, while a sink or a trigger must wait.
const SOURCES_FACTOR: u64 = 9;

/// Where a dead letter came from, which also says what its payload is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Origin {
    /// A source could not read a message. The payload is the message, or only its start if `is_cut` is set.
    Source {
        source: String,
        topic: String,
        is_cut: bool,
        /// The key of a Kafka record.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<Vec<u8>>,
        /// The time for rows without one, in microseconds. Without it, that is the letter's own.
        #[serde(default)]
        arrival: Option<i64>,
    },
    /// Delivery to a sink failed for good. The payload is a message in the sink's format.
    Route { trigger: String, sink: String },
    /// A trigger's logic failed. The payload is a message whose points have their `type`. `before` is a
    /// BEFORE trigger's source.
    Trigger { trigger: String, precision: Precision, before: Option<String> },
}

/// A holder of a quota of the space for dead letters.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    AllSources,
    Source(String),
    Trigger(String),
    Sink(String),
}

impl Origin {
    /// Returns the owners whose quotas a letter from this origin counts against, each with its factor.
    fn owners(&self) -> Vec<(Owner, u64)> {
        match self {
            Self::Source { source, .. } => {
                vec![(Owner::Source(source.clone()), OWNER_FACTOR), (Owner::AllSources, SOURCES_FACTOR)]
            }
            Self::Route { sink, .. } => vec![(Owner::Sink(sink.clone()), OWNER_FACTOR)],
            Self::Trigger { trigger, .. } => vec![(Owner::Trigger(trigger.clone()), OWNER_FACTOR)],
        }
    }
}

/// A record that could not be processed, with the reason.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    #[serde(flatten)]
    pub origin: Origin,
    pub reason: String,
    #[serde(skip)]
    pub payload: Bytes,
    /// The lease that the record came under, if any. The letter then goes where its partition goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<PartitionId>,
}

/// A dead letter with the id and the time that it got when it was stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredLetter {
    #[serde(skip)]
    pub id: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub letter: DeadLetter,
}

/// A handle to the stored dead letters, which keeps them within `max_size`.
#[derive(Clone)]
pub struct DeadLetters {
    store: Arc<Store>,
    max_size: Arc<AtomicU64>,
    /// The space in use as of the last transaction.
    pub(super) usage: Arc<Mutex<SpaceUsage>>,
    /// The changes that the commits have yet to take, for each lease that has had a letter.
    pub(super) lease_changes: Arc<Mutex<BTreeMap<PartitionId, LetterChanges>>>,
    /// A lock that lets only one task at a time occupy a thread to wait for the disk.
    turn: Arc<tokio::sync::Mutex<()>>,
    metrics: DeadLetterMetrics,
}

/// The bytes that the letters take, in total and by owner, and the next letter's id.
#[derive(Clone, Default)]
pub(super) struct SpaceUsage {
    next_id: u64,
    size: u64,
    by_owner: BTreeMap<Owner, u64>,
    /// The bytes that were removed since the file last shrank.
    freed: u64,
}

impl SpaceUsage {
    /// Whether a letter of `len` bytes fits within `max_size` and within its owners' quotas.
    fn has_room(&self, origin: &Origin, len: u64, max_size: u64) -> bool {
        let Some(free) = max_size.checked_sub(self.size + len) else { return false };
        origin.owners().iter().all(|(owner, factor)| {
            self.by_owner.get(owner).is_none_or(|held| *held <= free.saturating_mul(*factor))
        })
    }

    fn add(&mut self, origin: Option<&Origin>, len: u64) {
        self.size += len;
        for (owner, _) in origin.map(Origin::owners).unwrap_or_default() {
            *self.by_owner.entry(owner).or_default() += len;
        }
    }

    fn remove(&mut self, origin: Option<&Origin>, len: u64) {
        self.size = self.size.saturating_sub(len);
        self.freed += len;
        for (owner, _) in origin.map(Origin::owners).unwrap_or_default() {
            self.by_owner.entry(owner).and_modify(|held| *held = held.saturating_sub(len));
        }
    }
}

type LetterTable<'a> = Table<'a, u64, (&'static str, &'static [u8])>;

/// Returns a stored row's origin, and the bytes that it counts for. A row that cannot be read has no owner.
fn origin_and_len((description, payload): (&str, &[u8])) -> (Option<Origin>, u64) {
    (serde_json::from_str(description).ok(), (description.len() + payload.len()) as u64)
}

/// Returns the lease that a stored row's description names.
fn lease_of(description: &str) -> Option<PartitionId> {
    serde_json::from_str::<StoredLetter>(description).ok()?.letter.lease
}

impl DeadLetters {
    pub fn open(store: Arc<Store>, max_size: u64, metrics: DeadLetterMetrics) -> anyhow::Result<Self> {
        let letters = Self {
            store,
            max_size: Arc::new(max_size.into()),
            usage: Arc::default(),
            lease_changes: Arc::default(),
            turn: Arc::default(),
            metrics,
        };
        letters.change(|table, usage| {
            // No lease outlasts the process. Its letters come back from Kafka with their partition.
            table.retain(|_, (description, _)| lease_of(description).is_none())?;
            for row in table.iter()? {
                let (origin, len) = origin_and_len(row?.1.value());
                usage.add(origin.as_ref(), len);
            }
            Ok(())
        })?;
        Ok(letters)
    }

    pub fn set_max_size(&self, bytes: u64) {
        self.max_size.store(bytes, Relaxed);
    }

    /// Stores the letters durably. Returns each one's id, or `None` if its owner has no room for it.
    pub async fn add(&self, letters: Vec<DeadLetter>) -> anyhow::Result<Vec<Option<u64>>> {
        let this = self.clone();
        let turn = self.turn.clone().lock_owned().await;
        let add = move || {
            let _turn = turn;
            this.add_now(&letters)
        };
        tokio::task::spawn_blocking(add).await?
    }

    /// Stores the letters as [`Self::add`] does, but blocks this thread.
    pub fn add_now(&self, letters: &[DeadLetter]) -> anyhow::Result<Vec<Option<u64>>> {
        let max_size = self.max_size.load(Relaxed);
        let may_fit = |letter: &DeadLetter| {
            self.usage.lock().has_room(
                &letter.origin,
                (letter.reason.len() + letter.payload.len()) as u64,
                max_size,
            )
        };
        // A flood that has no room must not cost a sync for each message.
        if !letters.iter().any(may_fit) {
            return Ok(vec![None; letters.len()]);
        }
        let ids = self.insert(letters.iter().map(|letter| (Timestamp::now(), letter)))?;
        for (letter, id) in letters.iter().zip(&ids) {
            if let (Some(lease), Some(id)) = (letter.lease, id) {
                self.lease_changes.lock().entry(lease).or_default().added.insert(*id);
            }
        }
        Ok(ids)
    }

    /// Lists letters that Kafka has, each under a new id or with `None` if it has no room.
    pub fn import(&self, letters: &[StoredLetter]) -> anyhow::Result<Vec<Option<u64>>> {
        if letters.is_empty() {
            return Ok(Vec::new());
        }
        let ids = self.insert(letters.iter().map(|stored| (stored.time, &stored.letter)))?;
        // An empty entry tells `forget` that the lease has letters.
        for lease in letters.iter().filter_map(|stored| stored.letter.lease) {
            self.lease_changes.lock().entry(lease).or_default();
        }
        Ok(ids)
    }

    /// Stores letters with their times. Returns each one's id, or `None` if its owner has no room for it.
    fn insert<'a>(
        &self,
        letters: impl Iterator<Item = (Timestamp, &'a DeadLetter)>,
    ) -> anyhow::Result<Vec<Option<u64>>> {
        let max_size = self.max_size.load(Relaxed);
        self.change(|table, usage| {
            let add = |(time, letter): (Timestamp, &DeadLetter)| {
                let stored = StoredLetter { id: usage.next_id, time, letter: letter.clone() };
                let description = serde_json::to_string(&stored)?;
                let len = (description.len() + letter.payload.len()) as u64;
                if !usage.has_room(&letter.origin, len, max_size) {
                    return Ok(None);
                }
                table.insert(stored.id, (description.as_str(), &*letter.payload))?;
                usage.next_id += 1;
                usage.add(Some(&letter.origin), len);
                Ok(Some(stored.id))
            };
            letters.map(add).collect()
        })
    }

    /// Stops listing the letters of leases that have ended. They stay in Kafka.
    pub fn forget(&self, leases: &[PartitionId]) -> anyhow::Result<()> {
        let mut has_letters = false;
        for lease in leases {
            has_letters |= self.lease_changes.lock().remove(lease).is_some();
        }
        if !has_letters {
            return Ok(());
        }
        self.change(|table, usage| {
            let is_ended = |_, (description, _): (&str, &[u8])| {
                lease_of(description).is_some_and(|lease| leases.contains(&lease))
            };
            for row in table.extract_if(.., is_ended)? {
                let (origin, len) = origin_and_len(row?.1.value());
                usage.remove(origin.as_ref(), len);
            }
            Ok(())
        })
    }

    /// The id that the next letter will get.
    pub fn next_id(&self) -> anyhow::Result<u64> {
        self.store
            .read(|transaction| Ok(transaction.open_table(META)?.get(NEXT_ID)?.map_or(1, |id| id.value())))
    }

    /// Passes each letter with an id in the range to `take`, oldest first, for as long as `take` returns
    /// true.
    pub fn read(&self, ids: Range<u64>, mut take: impl FnMut(StoredLetter) -> bool) -> anyhow::Result<()> {
        self.store.read(|transaction| {
            for row in transaction.open_table(LETTERS)?.range(ids.start..ids.end.max(ids.start))? {
                let (id, row) = row?;
                let (description, payload) = row.value();
                let mut stored: StoredLetter = serde_json::from_str(description)?;
                stored.id = id.value();
                stored.letter.payload = Bytes::copy_from_slice(payload);
                if !take(stored) {
                    break;
                }
            }
            Ok(())
        })
    }

    pub fn remove(&self, ids: &[u64]) -> anyhow::Result<()> {
        self.change(|table, usage| {
            for id in ids {
                if let Some(row) = table.remove(*id)? {
                    let (origin, len) = origin_and_len(row.value());
                    usage.remove(origin.as_ref(), len);
                    let (description, payload) = row.value();
                    if let Ok(mut stored) = serde_json::from_str::<StoredLetter>(description)
                        && let Some(lease) = stored.letter.lease
                    {
                        stored.id = *id;
                        stored.letter.payload = Bytes::copy_from_slice(payload);
                        self.lease_changes.lock().entry(lease).or_default().removed.insert(*id, stored);
                    }
                }
            }
            Ok(())
        })
    }

    /// Gives the disk space of removed letters back, if there is enough of it.
    pub fn free_space(&self) {
        let mut usage = self.usage.lock();
        if self.store.shrink_after(usage.freed) {
            usage.freed = 0;
        }
    }

    /// Runs `work` in one transaction. The usage and the metrics change only if the transaction commits.
    fn change<T>(
        &self,
        work: impl FnOnce(&mut LetterTable<'_>, &mut SpaceUsage) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut saved = self.usage.lock();
        let mut usage = saved.clone();
        let (result, count) = self.store.write(|transaction| {
            let mut table = transaction.open_table(LETTERS)?;
            let mut meta = transaction.open_table(META)?;
            usage.next_id = meta.get(NEXT_ID)?.map_or(1, |id| id.value());
            let result = work(&mut table, &mut usage)?;
            meta.insert(NEXT_ID, usage.next_id)?;
            meta.insert(SIZE, usage.size)?;
            Ok((result, table.len()?))
        })?;
        self.metrics.count.set(count as i64);
        self.metrics.size.set(usage.size as i64);
        *saved = usage;
        Ok(result)
    }
}
