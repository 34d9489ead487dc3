//! Keeps a copy of a partition's committed records in `data_dir`, so that only later ones are read from
//! Kafka.
//!
//! The copy is stored like a stage's state, under a name that no stage can have. Its cursor is the offset of
//! its last record in the state topic.

use super::records::{Changes, Records};
use crate::store::{StageChange, StateRows, Store};

/// The copy of one partition's records.
#[derive(Clone)]
pub struct Cache {
    name: String,
}

impl Cache {
    /// Names the copy of a partition. `prefix` is the start of the records' keys.
    pub fn new(state_topic: &str, prefix: &str, partition: i32) -> Self {
        Self { name: format!("\u{1}state-topic-1/{state_topic}/{}{partition}", prefix.replace('\0', "/")) }
    }

    /// Returns the records, and the offset of the last.
    pub fn load(&self, store: &Store) -> anyhow::Result<Option<(Records, i64)>> {
        let Some(offset) = store.cursor_of(&self.name)? else { return Ok(None) };
        let mut records = Vec::new();
        store.read_state(&self.name, |rows| {
            records.extend(rows.iter().filter_map(|(_, key, value)| Some((key.to_owned(), value?.to_vec()))));
            Ok(())
        })?;
        Ok(Some((records.into_iter().collect(), offset as i64)))
    }

    /// Returns the update that applies `changes` in their order, after emptying the copy if `replaces`.
    pub fn update(&self, replaces: bool, changes: [&Changes; 2], offset: i64) -> StageChange {
        let mut rows = StateRows::default();
        for (key, value) in changes.into_iter().flatten() {
            rows.push(("", key, value.as_deref()));
        }
        StageChange {
            stage: self.name.clone(),
            forgets: replaces,
            definitions: None,
            cursor: Some(offset as u64),
            rows,
        }
    }
}
