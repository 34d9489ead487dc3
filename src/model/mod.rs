//! Paths, patterns, values and batches. Nothing here does I/O.

mod batch;
mod batch_writer;
mod delete;
pub mod path;
mod pattern;
mod reader;
mod shape_cache;
mod template;
mod trie;
mod value;

pub use batch::{Batch, Column, batches};
pub use batch_writer::{BatchWriter, Batches};
pub use delete::{Delete, DeleteTarget, TagFilter};
pub use pattern::Pattern;
pub use reader::{Reader, Short, put_prefixed};
pub use shape_cache::ShapeCache;
pub use template::Template;
pub use trie::{Match, PatternTrie};
pub use value::{DataType, Precision, Value};
