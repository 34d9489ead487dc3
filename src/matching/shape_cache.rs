//! Caches a result that is computed from a trie's matches, for all batches of the same shape.
//!
//! Devices that lead to the same place in the trie share an entry, so their number costs nothing.

use std::sync::Arc;

use super::PatternTrie;
use super::trie::WalkBuffers;
use crate::bounded_cache::BoundedCache;
use crate::model::Batch;

/// The size past which the cache is emptied.
const MAX_BYTES: usize = 8 << 20;

/// A cache whose key is a batch's measurement names and the trie nodes that its device leads to. Use each
/// cache with one trie only.
#[derive(Debug)]
pub struct ShapeCache<T: ?Sized> {
    entries: BoundedCache<Arc<T>, MAX_BYTES>,
    walk: WalkBuffers,
    /// A buffer for the key, kept to save allocations.
    key: Vec<u8>,
}

impl<T: ?Sized> Default for ShapeCache<T> {
    fn default() -> Self {
        Self { entries: BoundedCache::default(), walk: WalkBuffers::default(), key: Vec::new() }
    }
}

impl<T: ?Sized> ShapeCache<T> {
    /// Returns the cached result for the batch's shape, and calls `compute` if there is none.
    pub fn get(&mut self, trie: &PatternTrie, batch: &Batch<'_>, compute: impl Fn() -> Arc<T>) -> Arc<T> {
        // Other changes bypass the cache, because the key tells neither kinds nor wildcards apart.
        if !batch.has_only_values() {
            return compute();
        }
        let places = trie.walk(batch.device(), &mut self.walk);
        self.key.clear();
        for number in [places.len()].iter().chain(places) {
            self.key.extend_from_slice(&number.to_ne_bytes());
        }
        self.key.extend_from_slice(batch.encoded_names());
        // A result is taken to be as large as its key.
        self.entries.get(&self.key, || Some((compute(), self.key.len()))).cloned().unwrap_or_else(compute)
    }
}
