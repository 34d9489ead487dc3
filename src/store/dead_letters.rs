//! Records that could not be read or were refused for good.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use jiff::Timestamp;
use redb::{ReadableTable, ReadableTableMetadata, Table, TableDefinition};
use serde::{Deserialize, Serialize};

use super::{META, Store};
use crate::metrics::DeadLetterMetrics;
use crate::model::Precision;

/// From id to a JSON description and the payload as it was.
const LETTERS: TableDefinition<u64, (&str, &[u8])> = TableDefinition::new("dead_letters");
const NEXT_ID: &str = "next_dead_letter";
const SIZE: &str = "dead_letters_size";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Origin {
    /// The payload is the message, or only its start if it `is_cut`.
    Source { source: String, topic: String, is_cut: bool },
    /// The payload is a message in the sink's format.
    Route { trigger: String, sink: String },
    /// The payload is a message whose points have their `type`. `before` is a BEFORE trigger's source.
    Trigger { trigger: String, precision: Precision, before: Option<String> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    #[serde(flatten)]
    pub origin: Origin,
    pub reason: String,
    #[serde(skip)]
    pub payload: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredLetter {
    #[serde(skip)]
    pub id: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub letter: DeadLetter,
}

#[derive(Clone)]
pub struct DeadLetters {
    store: Arc<Store>,
    max_size: Arc<AtomicU64>,
    metrics: DeadLetterMetrics,
}

struct Tally {
    next_id: u64,
    size: u64,
}

type Letters<'a> = Table<'a, u64, (&'static str, &'static [u8])>;

impl DeadLetters {
    pub fn open(store: Arc<Store>, max_size: u64, metrics: DeadLetterMetrics) -> anyhow::Result<Self> {
        let letters = Self { store, max_size: Arc::new(max_size.into()), metrics };
        letters.change(|_, _| Ok(()))?;
        Ok(letters)
    }

    pub fn set_max_size(&self, bytes: u64) {
        self.max_size.store(bytes, Relaxed);
    }

    /// Stores the letters durably. Returns each one's id, or `None` if it did not fit under the cap.
    pub async fn add(&self, letters: Vec<DeadLetter>) -> anyhow::Result<Vec<Option<u64>>> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.add_now(&letters)).await?
    }

    /// The same, on this thread.
    pub fn add_now(&self, letters: &[DeadLetter]) -> anyhow::Result<Vec<Option<u64>>> {
        self.change(|table, tally| {
            let add = |letter: &DeadLetter| {
                let stored =
                    StoredLetter { id: tally.next_id, time: Timestamp::now(), letter: letter.clone() };
                let description = serde_json::to_string(&stored)?;
                let size = tally.size + (description.len() + letter.payload.len()) as u64;
                if size > self.max_size.load(Relaxed) {
                    return Ok(None);
                }
                table.insert(stored.id, (description.as_str(), &*letter.payload))?;
                *tally = Tally { next_id: stored.id + 1, size };
                Ok(Some(stored.id))
            };
            letters.iter().map(add).collect()
        })
    }

    /// The id that the next letter will get.
    pub fn next_id(&self) -> anyhow::Result<u64> {
        self.store
            .read(|transaction| Ok(transaction.open_table(META)?.get(NEXT_ID)?.map_or(1, |id| id.value())))
    }

    /// Gives each letter with an id in the range, oldest first, for as long as `take` returns true.
    pub fn read(&self, ids: Range<u64>, mut take: impl FnMut(StoredLetter) -> bool) -> anyhow::Result<()> {
        self.store.read(|transaction| {
            for row in transaction.open_table(LETTERS)?.range(ids.start..ids.end.max(ids.start))? {
                let (id, row) = row?;
                let (description, payload) = row.value();
                let mut stored: StoredLetter = serde_json::from_str(description)?;
                (stored.id, stored.letter.payload) = (id.value(), Bytes::copy_from_slice(payload));
                if !take(stored) {
                    break;
                }
            }
            Ok(())
        })
    }

    pub fn remove(&self, ids: &[u64]) -> anyhow::Result<()> {
        self.change(|table, tally| {
            for id in ids {
                let size = table.remove(*id)?.map_or(0, |row| row.value().0.len() + row.value().1.len());
                tally.size = tally.size.saturating_sub(size as u64);
            }
            Ok(())
        })
    }

    fn change<T>(
        &self,
        work: impl FnOnce(&mut Letters<'_>, &mut Tally) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.store.write(|transaction| {
            let (mut table, mut meta) = (transaction.open_table(LETTERS)?, transaction.open_table(META)?);
            let mut tally = Tally {
                next_id: meta.get(NEXT_ID)?.map_or(1, |id| id.value()),
                size: meta.get(SIZE)?.map_or(0, |size| size.value()),
            };
            let result = work(&mut table, &mut tally)?;
            meta.insert(NEXT_ID, tally.next_id)?;
            meta.insert(SIZE, tally.size)?;
            self.metrics.count.set(table.len()? as i64);
            self.metrics.size.set(tally.size as i64);
            Ok(result)
        })
    }
}
