//! Rows of triggers' state on their way to or from the store.

use serde::{Deserialize, Serialize};

/// Rows are written and restored in chunks of about this size.
pub(super) const CHUNK_LEN: usize = 1 << 20;

/// A trigger, a key of its state, and the value or `None` if it was removed.
pub type StateRow<'a> = (&'a str, &'a str, Option<&'a [u8]>);

/// A list of rows of state. The rows are packed as postcard, since a checkpoint can hold a row for every
/// series.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct StateRows(#[serde(with = "serde_bytes")] pub(super) Vec<u8>);

impl StateRows {
    /// The size of the packed rows, in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, row: StateRow<'_>) {
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&row, &mut self.0);
    }

    pub fn append(&mut self, others: &Self) {
        self.0.extend_from_slice(&others.0);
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

/// Packs rows into chunks of about [`CHUNK_LEN`] bytes.
pub fn chunks<'a>(mut rows: impl Iterator<Item = StateRow<'a>>) -> impl Iterator<Item = StateRows> {
    std::iter::from_fn(move || {
        let mut chunk = StateRows::default();
        while chunk.size() < CHUNK_LEN
            && let Some(row) = rows.next()
        {
            chunk.push(row);
        }
        (chunk.size() > 0).then_some(chunk)
    })
}
