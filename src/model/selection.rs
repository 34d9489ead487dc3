//! Picks the columns that any of several patterns matches.

use std::sync::Arc;

use super::{Batch, Pattern, PatternTrie, ShapeCache};

pub struct Selection {
    trie: PatternTrie,
    cache: ShapeCache<[u32]>,
}

impl Selection {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        Self { trie: PatternTrie::new(patterns), cache: ShapeCache::default() }
    }

    /// The numbers of the matching columns, ascending.
    pub fn columns(&mut self, batch: &Batch<'_>) -> Arc<[u32]> {
        self.cache.get(&self.trie, batch, || {
            let mut columns: Vec<u32> =
                self.trie.matches(batch).into_iter().flat_map(|found| found.columns).collect();
            columns.sort_unstable();
            columns.dedup();
            columns.into()
        })
    }
}
