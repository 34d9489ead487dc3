//! Keeps the saving of progress and state in proportion to what the journal writes, which spares flash disks.
//!
//! The journal has every point, so a save that is put off loses nothing. The delay only lengthens what a
//! crash repeats.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The bytes that may be written before the journal has written any.
const GRANT: u64 = 1 << 20;
/// The journal writes this many bytes for each byte of the budget.
const JOURNAL_BYTES_PER_BYTE: u64 = 5;
/// The bytes that the store writes for a transaction, however little it holds.
const TRANSACTION_COST: u64 = 32 << 10;
/// The bytes that the store writes for each byte of its rows.
const ROW_FACTOR: u64 = 2;

/// Counts what one kind of save has written since the process started. Clones share the count.
#[derive(Debug, Clone, Default)]
pub struct WriteBudget(Arc<AtomicU64>);

impl WriteBudget {
    /// Whether another save may be made, once the journal has written so many bytes to the disk.
    pub fn allows(&self, journal_writes: u64) -> bool {
        self.0.load(Relaxed) <= GRANT + journal_writes / JOURNAL_BYTES_PER_BYTE
    }

    /// Counts a save whose rows have this many bytes.
    pub fn spend(&self, row_bytes: usize) {
        self.0.fetch_add(TRANSACTION_COST + ROW_FACTOR * row_bytes as u64, Relaxed);
    }
}
