//! Records that could not be read or were refused for good.

use std::sync::Arc;

use redb::{ReadableTable, ReadableTableMetadata, TableDefinition};
use serde::Serialize;

use super::{META, Store};
use crate::metrics::DeadLetterMetrics;

/// From id to a JSON description and the payload as it was.
const LETTERS: TableDefinition<u64, (&str, &[u8])> = TableDefinition::new("dead_letters");
const NEXT_ID: &str = "next_dead_letter";
const SIZE: &str = "dead_letters_size";

#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Origin {
    Source { source: String, topic: String },
    Route { trigger: String, sink: String },
    Trigger { trigger: String },
}

#[derive(Debug, Clone, Serialize)]
pub struct DeadLetter {
    #[serde(flatten)]
    pub origin: Origin,
    pub reason: String,
    #[serde(skip)]
    pub payload: bytes::Bytes,
}

#[derive(Serialize)]
struct Description<'a> {
    time: String,
    #[serde(flatten)]
    letter: &'a DeadLetter,
}

#[derive(Clone)]
pub struct DeadLetters {
    store: Arc<Store>,
    max_size: u64,
    metrics: DeadLetterMetrics,
}

impl DeadLetters {
    pub fn open(store: Arc<Store>, max_size: u64, metrics: DeadLetterMetrics) -> anyhow::Result<Self> {
        let letters = Self { store, max_size, metrics };
        letters.add_now(&[])?;
        Ok(letters)
    }

    /// Stores the letters durably. Returns each one's id, or `None` if it did not fit under the cap.
    pub async fn add(&self, letters: Vec<DeadLetter>) -> anyhow::Result<Vec<Option<u64>>> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.add_now(&letters)).await?
    }

    /// The same, on this thread.
    pub fn add_now(&self, letters: &[DeadLetter]) -> anyhow::Result<Vec<Option<u64>>> {
        let (ids, count, size) = self.store.write(|transaction| {
            let (mut table, mut meta) = (transaction.open_table(LETTERS)?, transaction.open_table(META)?);
            let mut next_id = meta.get(NEXT_ID)?.map_or(1, |id| id.value());
            let mut size = meta.get(SIZE)?.map_or(0, |size| size.value());
            let mut ids = Vec::new();
            for letter in letters {
                let time = jiff::Timestamp::now().to_string();
                let description = serde_json::to_string(&Description { time, letter })?;
                let grown = size + (description.len() + letter.payload.len()) as u64;
                ids.push((grown <= self.max_size).then_some(next_id));
                if grown <= self.max_size {
                    table.insert(next_id, (description.as_str(), &*letter.payload))?;
                    (next_id, size) = (next_id + 1, grown);
                }
            }
            meta.insert(NEXT_ID, next_id)?;
            meta.insert(SIZE, size)?;
            Ok((ids, table.len()?, size))
        })?;
        self.metrics.count.set(count as i64);
        self.metrics.size.set(size as i64);
        Ok(ids)
    }
}
