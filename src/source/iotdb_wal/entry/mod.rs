//! Decodes one WAL entry. Pure: bytes in, batches out.
//!
//! Entries have no length and no checksum, so each kind is walked to its end, even those that yield
//! nothing, and every count is checked before it is used.

mod delete;
mod fields;
mod row;
mod snapshot;
mod table;
mod tablet;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use fields::FieldReader;
pub use row::KnownLists;

use super::segments::Framing;
use crate::model::{Batches, Short};

/// The longest entry that is read. IoTDB limits a request to 64 MiB by default, and older releases to
/// 512 MiB, but an entry can be longer than its request.
pub const MAX_ENTRY_LEN: usize = 1 << 30;

/// Why an entry cannot be decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryError {
    /// The bytes end before the entry does. More may come.
    Short,
    /// The entry is damaged, or has a format that we do not know.
    Invalid(String),
}

impl From<Short> for EntryError {
    fn from(_: Short) -> Self {
        Self::Short
    }
}

impl EntryError {
    pub fn unknown(what: &str, code: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("unknown {what} {code}, which is damage or comes from a newer IoTDB"))
    }
}

/// Names the database of a memtable, which table-model entries leave out. `None` is "not known yet".
pub type DatabaseOf<'a> = dyn FnMut(i64) -> Option<Arc<str>> + 'a;

/// The facts about a decoded entry, apart from its batches.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct WalEntry {
    /// The entry's length in bytes.
    pub len: usize,
    /// The number of the entry's request. IoTConsensus numbers the requests that this node accepted, and
    /// copies from a replica have none.
    pub search_index: Option<i64>,
    /// Whether this is the last entry of its request.
    pub ends_request: bool,
}

/// Decodes the entry at the start of `bytes`. After a fault, what was added to `out` is meaningless.
pub fn decode(
    bytes: &[u8],
    framing: Framing,
    database_of: &mut DatabaseOf<'_>,
    known: &mut KnownLists,
    out: &mut Batches,
) -> Result<WalEntry, EntryError> {
    let mut fields = FieldReader::new(bytes);
    let mut entry = WalEntry::default();
    let entry_type = fields.u8()?;
    if !matches!(entry_type, 3..=6 | 8..=12) {
        return Err(EntryError::unknown("entry type", entry_type));
    }
    let memtable = fields.i64()?;
    if matches!(entry_type, 3 | 10) {
        snapshot::skip(&mut fields, entry_type == 10)?;
    } else {
        let node_type = fields.i16()?;
        let raw_index = fields.i64()?;
        // The top bit of the index flags the end of a request, and -1 stands for no index.
        entry.search_index = (!matches!(raw_index, -1 | i64::MIN)).then_some(raw_index & i64::MAX);
        entry.ends_request = raw_index < -1;
        let mut database = || database_of(memtable).ok_or(EntryError::Short);
        match (entry_type, node_type) {
            (4, 14) => row::read(&mut fields, 1, None, known, out)?,
            (4, 2001) => row::read(&mut fields, 1, Some(&database()?), known, out)?,
            (8, 15) => {
                let rows = fields.count()?;
                row::read(&mut fields, rows, None, known, out)?;
            }
            (8, 2002) => {
                let rows = fields.count()?;
                row::read(&mut fields, rows, Some(&database()?), known, out)?;
            }
            (5, 13) => tablet::read(&mut fields, None, out)?,
            (5, 2000) => tablet::read(&mut fields, Some(&database()?), out)?,
            (6, 44) => delete::of_paths(&mut fields, out)?,
            (11, 2003) => delete::of_tables(&mut fields, framing, &database()?, out)?,
            (9, 97) => entry.ends_request = true,
            (12, 2004) => skip_object_piece(&mut fields)?,
            _ => {
                return Err(EntryError::unknown(
                    &format!("node type, for entry type {entry_type},"),
                    node_type,
                ));
            }
        }
    }
    entry.len = bytes.len() - fields.rest().len();
    Ok(entry)
}

/// Skips an entry that describes a piece of an OBJECT value. Such an entry has no points.
fn skip_object_piece(fields: &mut FieldReader<'_>) -> Result<(), EntryError> {
    let _is_last = fields.bool()?;
    let _offset = fields.i64()?;
    // Nothing marks which form the path has, but a length starts with a zero byte and a count does not.
    if fields.rest().first() == Some(&0) {
        fields.name()?;
    } else {
        fields.device_id()?;
    }
    fields.count()?;
    Ok(())
}
