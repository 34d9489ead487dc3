//! Says which points are wanted, and picks the columns that any of several patterns matches.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{PathSet, Paths, PatternTrie, ShapeCache};
use crate::model::{Batch, Kinds};

/// Describes the points that a trigger takes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    pub path: PathSet,
    /// The names of the sources to take points from, or `None` for every source.
    pub sources: Option<Vec<String>>,
    #[serde(default)]
    pub kinds: Kinds,
}

impl Selector {
    /// Returns the path and the kinds of changes, as [`Selection::of_kinds`] takes them.
    pub fn wanted(&self) -> (&PathSet, Kinds) {
        (&self.path, self.kinds)
    }

    /// Whether the selector takes points from this source.
    pub fn sees(&self, source: &str) -> bool {
        self.sources.as_ref().is_none_or(|sources| sources.iter().any(|name| name == source))
    }
}

/// Picks the columns of a batch that match any of several patterns, and caches the answers.
pub struct Selection {
    trie: PatternTrie,
    cache: ShapeCache<[u32]>,
}

impl Selection {
    /// Makes a selection that takes only plain values.
    pub fn new<'a, P: Paths + 'a>(patterns: impl IntoIterator<Item = &'a P>) -> Self {
        Self::of_kinds(patterns.into_iter().map(|pattern| (pattern, Kinds::VALUES)))
    }

    /// Makes a selection in which each pattern takes the given kinds of changes.
    pub fn of_kinds<'a, P: Paths + 'a>(patterns: impl IntoIterator<Item = (&'a P, Kinds)>) -> Self {
        Self { trie: PatternTrie::of_kinds(patterns), cache: ShapeCache::default() }
    }

    /// Returns the numbers of the matching columns, ascending.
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
