//! Picks the columns that any of several patterns matches.

use std::sync::Arc;

use super::{Batch, Kinds, Pattern, PatternTrie, ShapeCache};

pub struct Selection {
    trie: PatternTrie,
    cache: ShapeCache<[u32]>,
}

impl Selection {
    /// Takes only plain values.
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        Self::of_kinds(patterns.into_iter().map(|pattern| (pattern, Kinds::VALUES)))
    }

    pub fn of_kinds<'a>(patterns: impl IntoIterator<Item = (&'a Pattern, Kinds)>) -> Self {
        Self { trie: PatternTrie::of_kinds(patterns), cache: ShapeCache::default() }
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
