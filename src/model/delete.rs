//! A deletion, as a database logged it.

use std::ops::RangeInclusive;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delete {
    pub target: DeleteTarget,
    pub times: RangeInclusive<i64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DeleteTarget {
    /// Every series that this path, which may hold wildcards, matches.
    Path(String),
    /// No columns means all of them.
    Table { table: String, devices: TagFilter, columns: Vec<String> },
}

/// Chooses a table's devices by their segments: the table's name, then the tag values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TagFilter {
    Any,
    OneOf(Vec<Vec<Option<String>>>),
    Equals { segment: usize, value: Option<String> },
    NotNull { segment: usize },
    AllOf(Vec<TagFilter>),
}
