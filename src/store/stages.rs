//! Stores the checkpoints of triggers that have logic: definitions, cursor and state, committed together.
//!
//! The store has one writer at a time, so a large checkpoint is saved in many short transactions:
//!
//! 1. Its rows are added to `PENDING_ROWS` in chunks. After a crash here, they are thrown away.
//! 2. One transaction saves the cursor and the definitions, and marks the rows in `COMMITTED`.
//! 3. The chunks are moved into `STATE`. After a crash here, that is completed before the state is read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use redb::{ReadableTable, TableDefinition, WriteTransaction};

use super::Store;
use super::state_rows::{CHUNK_LEN, StateRows, chunks};

/// How many rows of a forgotten stage are removed in one transaction.
const ROWS_REMOVED_AT_ONCE: usize = 10_000;

/// Maps a stage's name to its definitions, as JSON.
const DEFINITIONS: TableDefinition<&str, &str> = TableDefinition::new("stage_definitions");
/// Maps a stage's name to the offset of the first frame that its state does not include.
const CURSORS: TableDefinition<&str, u64> = TableDefinition::new("stage_cursors");
/// Maps a stage, a trigger and a key to a row of state.
const STATE: TableDefinition<(&str, &str, &str), &[u8]> = TableDefinition::new("stage_state");

/// Maps a stage and a chunk's number to a chunk of [`StateRows`]. The table's name ends in the version of its
/// format, as does the name of [`COMMITTED`].
const PENDING_ROWS: TableDefinition<(&str, u64), &[u8]> = TableDefinition::new("stage_pending_rows_1");
/// Lists the stages whose pending rows are committed, each with whether its former rows are yet to be
/// removed.
const COMMITTED: TableDefinition<&str, bool> = TableDefinition::new("stage_committed_1");

/// A stage's stored definitions and cursor.
pub struct SavedStage {
    pub definitions: String,
    /// The offset of the first frame that the state does not include, or `None` before the first checkpoint.
    pub cursor: Option<u64>,
}

/// An update to one stage's stored data. A field that is `None` or empty changes nothing.
#[derive(Debug, Default)]
pub struct StageChange {
    pub stage: String,
    /// Whether to remove all that is stored about the stage, before the other fields apply.
    pub forgets: bool,
    pub definitions: Option<String>,
    pub cursor: Option<u64>,
    pub rows: StateRows,
}

impl Store {
    /// Returns every stored stage, by name.
    pub fn stages(&self) -> anyhow::Result<BTreeMap<String, SavedStage>> {
        self.write(|transaction| {
            let definitions = transaction.open_table(DEFINITIONS)?;
            let cursors = transaction.open_table(CURSORS)?;
            let stages = definitions.iter()?.map(|row| {
                let (name, definitions) = row?;
                let cursor = cursors.get(name.value())?.map(|cursor| cursor.value());
                Ok((name.value().into(), SavedStage { definitions: definitions.value().into(), cursor }))
            });
            stages.collect()
        })
    }

    /// Returns the cursor that is saved under a name. Rows that no stage owns have one, but no definitions.
    pub fn cursor_of(&self, name: &str) -> anyhow::Result<Option<u64>> {
        self.read(|transaction| Ok(transaction.open_table(CURSORS)?.get(name)?.map(|cursor| cursor.value())))
    }

    /// Passes a stage's rows to `take`, in chunks.
    pub fn read_state(
        &self,
        stage: &str,
        mut take: impl FnMut(StateRows) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.settle_pending(stage)?;
        self.read(|transaction| {
            let after = format!("{stage}\0");
            let mut chunk = StateRows::default();
            for row in transaction.open_table(STATE)?.range((stage, "", "")..(after.as_str(), "", ""))? {
                let (key, value) = row?;
                chunk.push((key.value().1, key.value().2, Some(value.value())));
                if chunk.size() >= CHUNK_LEN {
                    take(std::mem::take(&mut chunk))?;
                }
            }
            take(chunk)
        })
    }

    /// Saves the changes, each whole or not at all. After an error, all of them can be given again.
    pub fn save_stages(&self, changes: &[StageChange]) -> anyhow::Result<()> {
        let mut small = Vec::new();
        let mut small_len = 0;
        for change in changes {
            // Only the stage's own worker, which gives a cursor or forgets, may touch its pending rows.
            if change.cursor.is_some() || change.forgets {
                self.settle_pending(&change.stage)?;
            }
            if change.rows.size() > CHUNK_LEN || (change.forgets && self.has_many_rows(&change.stage)?) {
                self.commit_pending(change)?;
                self.settle_pending(&change.stage)?;
                continue;
            }
            if small_len > CHUNK_LEN {
                self.save_together(&small)?;
                small.clear();
                small_len = 0;
            }
            small.push(change);
            small_len += change.rows.size();
        }
        self.save_together(&small)
    }

    /// Saves small changes in one transaction.
    fn save_together(&self, changes: &[&StageChange]) -> anyhow::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.write(|transaction| {
            for change in changes {
                save_at_once(transaction, change)?;
            }
            Ok(())
        })
    }

    /// Completes or undoes the checkpoints that a crash interrupted. This must run before any read of the
    /// state.
    pub(super) fn recover_stages(&self) -> anyhow::Result<()> {
        let stages = self.write(|transaction| {
            // Opening a table creates it, so that it can be read later.
            transaction.open_table(CURSORS)?;
            transaction.open_table(STATE)?;
            let pending = transaction.open_table(PENDING_ROWS)?;
            let committed = transaction.open_table(COMMITTED)?;
            let mut stages = BTreeSet::new();
            for row in pending.iter()? {
                stages.insert(row?.0.value().0.to_owned());
            }
            for row in committed.iter()? {
                stages.insert(row?.0.value().to_owned());
            }
            Ok(stages)
        })?;
        for stage in &stages {
            self.settle_pending(stage)?;
        }
        Ok(())
    }

    /// Whether a stage has more rows than one transaction should remove.
    fn has_many_rows(&self, stage: &str) -> anyhow::Result<bool> {
        self.read(|transaction| {
            let after = format!("{stage}\0");
            let state = transaction.open_table(STATE)?;
            let mut rows = state.range((stage, "", "")..(after.as_str(), "", ""))?;
            Ok(rows.nth(ROWS_REMOVED_AT_ONCE).is_some())
        })
    }

    /// Takes the first two steps of a large checkpoint: writes its pending rows, and commits them with the
    /// cursor.
    fn commit_pending(&self, change: &StageChange) -> anyhow::Result<()> {
        let stage = change.stage.as_str();
        for (number, chunk) in (0..).zip(chunks(change.rows.iter())) {
            self.write(|transaction| {
                transaction.open_table(PENDING_ROWS)?.insert((stage, number), &*chunk.0)?;
                Ok(())
            })?;
        }
        self.write(|transaction| {
            transaction.open_table(COMMITTED)?.insert(stage, change.forgets)?;
            save_position(transaction, change)
        })
    }

    /// Moves a stage's pending rows into its state if they are committed, and throws them away otherwise.
    fn settle_pending(&self, stage: &str) -> anyhow::Result<()> {
        let mut has_work = self.read(|transaction| {
            let has_rows = transaction.open_table(PENDING_ROWS)?.range(pending_of(stage))?.next().is_some();
            Ok(has_rows || transaction.open_table(COMMITTED)?.get(stage)?.is_some())
        })?;
        while has_work {
            has_work = self.write(|transaction| settle_one_chunk(transaction, stage))?;
        }
        Ok(())
    }
}

/// Returns the range of a stage's keys in [`PENDING_ROWS`].
fn pending_of(stage: &str) -> RangeInclusive<(&str, u64)> {
    (stage, 0)..=(stage, u64::MAX)
}

/// Takes one step of settling a stage: removes some former rows, or moves or discards one pending chunk.
/// Returns whether more is left.
fn settle_one_chunk(transaction: &WriteTransaction, stage: &str) -> anyhow::Result<bool> {
    let mut pending = transaction.open_table(PENDING_ROWS)?;
    let mut committed = transaction.open_table(COMMITTED)?;
    let must_forget = committed.get(stage)?.map(|must_forget| must_forget.value());
    if must_forget == Some(true) {
        let is_done = remove_rows(transaction, stage)?;
        committed.insert(stage, !is_done)?;
        return Ok(true);
    }
    let first = pending
        .range(pending_of(stage))?
        .next()
        .transpose()?
        .map(|(key, chunk)| (key.value().1, StateRows(chunk.value().into())));
    let Some((number, chunk)) = first else {
        committed.remove(stage)?;
        return Ok(false);
    };
    pending.remove((stage, number))?;
    let is_committed = must_forget.is_some();
    if is_committed {
        save_rows(transaction, stage, &chunk)?;
    }
    Ok(true)
}

/// Saves a whole change within one transaction.
fn save_at_once(transaction: &WriteTransaction, change: &StageChange) -> anyhow::Result<()> {
    if change.forgets {
        let mut is_done = false;
        while !is_done {
            is_done = remove_rows(transaction, &change.stage)?;
        }
    }
    save_position(transaction, change)?;
    save_rows(transaction, &change.stage, &change.rows)
}

/// Removes some of a stage's rows, and returns whether that was all.
fn remove_rows(transaction: &WriteTransaction, stage: &str) -> anyhow::Result<bool> {
    let mut state = transaction.open_table(STATE)?;
    let after = format!("{stage}\0");
    let mut count = 0;
    for removed in
        state.extract_if((stage, "", "")..(after.as_str(), "", ""), |_, _| true)?.take(ROWS_REMOVED_AT_ONCE)
    {
        removed?;
        count += 1;
    }
    Ok(count < ROWS_REMOVED_AT_ONCE)
}

/// Saves the definitions and the cursor.
fn save_position(transaction: &WriteTransaction, change: &StageChange) -> anyhow::Result<()> {
    let mut definitions = transaction.open_table(DEFINITIONS)?;
    let mut cursors = transaction.open_table(CURSORS)?;
    let stage = change.stage.as_str();
    if change.forgets {
        definitions.remove(stage)?;
        cursors.remove(stage)?;
    }
    if let Some(json) = &change.definitions {
        definitions.insert(stage, json.as_str())?;
    }
    if let Some(cursor) = change.cursor {
        cursors.insert(stage, cursor)?;
    }
    Ok(())
}

fn save_rows(transaction: &WriteTransaction, stage: &str, rows: &StateRows) -> anyhow::Result<()> {
    let mut state = transaction.open_table(STATE)?;
    for (trigger, key, value) in rows.iter() {
        let key = (stage, trigger, key);
        match value {
            Some(value) => state.insert(key, value)?,
            None => state.remove(key)?,
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a checkpoint of 30,000 rows, and so of several chunks. Each row's value repeats the cursor.
    fn checkpoint(cursor: u64, forgets: bool, prefix: &str) -> StageChange {
        let mut rows = StateRows::default();
        for number in 0..30_000 {
            rows.push(("t", &format!("{prefix}{number}"), Some(&[cursor as u8; 100])));
        }
        StageChange { stage: "t".into(), forgets, definitions: Some("[]".into()), cursor: Some(cursor), rows }
    }

    /// Returns the saved cursor, and how many rows have each value.
    fn saved(store: &Store) -> (Option<u64>, Vec<(u8, usize)>) {
        let mut counts = BTreeMap::new();
        let count = |rows: StateRows| {
            for (_, _, value) in rows.iter() {
                *counts.entry(value.unwrap()[0]).or_default() += 1;
            }
            Ok(())
        };
        store.read_state("t", count).unwrap();
        (store.stages().unwrap()["t"].cursor, counts.into_iter().collect())
    }

    #[test]
    fn a_large_checkpoint_is_whole_or_absent_after_a_crash_at_any_step() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = Store::open(dir.path()).unwrap();
        store.save_stages(&[checkpoint(1, false, "a")]).unwrap();
        let uncommitted = chunks(checkpoint(2, false, "a").rows.iter()).next().unwrap();
        store
            .write(|transaction| {
                Ok(transaction.open_table(PENDING_ROWS)?.insert(("t", 9), &*uncommitted.0).map(drop)?)
            })
            .unwrap();
        drop(store);
        store = Store::open(dir.path()).unwrap();
        assert_eq!(saved(&store), (Some(1), vec![(1, 30_000)]));

        for (cursor, steps) in (3..).zip([0, 1, 5, 6]) {
            store.commit_pending(&checkpoint(cursor, true, &cursor.to_string())).unwrap();
            for _ in 0..steps {
                assert!(store.write(|transaction| settle_one_chunk(transaction, "t")).unwrap());
            }
            drop(store);
            store = Store::open(dir.path()).unwrap();
            assert_eq!(saved(&store), (Some(cursor), vec![(cursor as u8, 30_000)]));
        }
    }
}
