//! The checkpoints of triggers that have logic: definitions, cursor and state, committed together.

use std::collections::BTreeMap;

use redb::{ReadableTable, TableDefinition, WriteTransaction};

use super::Store;

/// From a stage's name to its definitions, as JSON.
const DEFINITIONS: TableDefinition<&str, &str> = TableDefinition::new("stage_definitions");
/// From a stage's name to the offset of the first frame that its state does not include.
const CURSORS: TableDefinition<&str, u64> = TableDefinition::new("stage_cursors");
/// From stage, trigger and key to a row of state.
const STATE: TableDefinition<(&str, &str, &str), &[u8]> = TableDefinition::new("stage_state");

/// A trigger, a key of its state, and the value or `None` if it was removed.
pub type StateRow<'a> = (&'a str, &'a str, Option<&'a [u8]>);

/// Packed, since a checkpoint can hold a row for every series.
#[derive(Debug, Default)]
pub struct StateRows(Vec<u8>);

impl StateRows {
    pub fn push(&mut self, row: StateRow<'_>) {
        let _infallible = postcard::to_io(&row, &mut self.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = StateRow<'_>> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (row, after) = postcard::take_from_bytes(rest).ok()?;
            rest = after;
            Some(row)
        })
    }
}

pub struct SavedStage {
    pub definitions: String,
    /// `None` before its first checkpoint.
    pub cursor: Option<u64>,
}

/// What is `None` or empty stays as it is.
#[derive(Debug, Default)]
pub struct StageChange {
    pub stage: String,
    /// Forgets all about the stage, before the rest applies.
    pub forgets: bool,
    pub definitions: Option<String>,
    pub cursor: Option<u64>,
    pub rows: StateRows,
}

impl Store {
    pub fn stages(&self) -> anyhow::Result<BTreeMap<String, SavedStage>> {
        self.write(|transaction| {
            let (definitions, cursors) =
                (transaction.open_table(DEFINITIONS)?, transaction.open_table(CURSORS)?);
            let stages = definitions.iter()?.map(|row| {
                let (name, definitions) = row?;
                let cursor = cursors.get(name.value())?.map(|cursor| cursor.value());
                Ok((name.value().into(), SavedStage { definitions: definitions.value().into(), cursor }))
            });
            stages.collect()
        })
    }

    /// Gives each row's trigger, key and value.
    pub fn read_state(
        &self,
        stage: &str,
        mut take: impl FnMut(&str, &str, &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.read(|transaction| {
            let after = format!("{stage}\0");
            transaction.open_table(STATE)?.range((stage, "", "")..(after.as_str(), "", ""))?.try_for_each(
                |row| {
                    let (key, value) = row?;
                    take(key.value().1, key.value().2, value.value())
                },
            )
        })
    }

    /// All in one transaction.
    pub fn save_stages(&self, changes: &[StageChange]) -> anyhow::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.write(|transaction| changes.iter().try_for_each(|change| apply(transaction, change)))
    }
}

fn apply(transaction: &WriteTransaction, change: &StageChange) -> anyhow::Result<()> {
    let (mut definitions, mut cursors) =
        (transaction.open_table(DEFINITIONS)?, transaction.open_table(CURSORS)?);
    let (mut state, stage) = (transaction.open_table(STATE)?, change.stage.as_str());
    if change.forgets {
        let after = format!("{stage}\0");
        state.retain_in((stage, "", "")..(after.as_str(), "", ""), |_, _| false)?;
        definitions.remove(stage)?;
        cursors.remove(stage)?;
    }
    if let Some(json) = &change.definitions {
        definitions.insert(stage, json.as_str())?;
    }
    if let Some(cursor) = change.cursor {
        cursors.insert(stage, cursor)?;
    }
    for (trigger, key, value) in change.rows.iter() {
        let key = (stage, trigger, key);
        match value {
            Some(value) => state.insert(key, value)?,
            None => state.remove(key)?,
        };
    }
    Ok(())
}
