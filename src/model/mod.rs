//! Paths, patterns, values and batches. Nothing here does I/O.

mod alert;
mod audience;
mod batch;
mod batch_writer;
mod clock;
mod delete;
pub mod path;
mod pattern;
mod payload;
mod point_writer;
mod reader;
mod selection;
mod shape_cache;
mod template;
mod trie;
mod value;

pub use alert::Alert;
pub use audience::{Audience, Tick, Witness};
pub use batch::{Batch, Column, batches};
pub use batch_writer::{BatchWriter, Batches};
pub use clock::{Heard, Micros, clock_at, micros};
pub use delete::{Delete, DeleteTarget, TagFilter};
pub use pattern::Pattern;
pub use payload::{Text, Typed, without_bom};
pub use point_writer::{Point, PointWriter};
pub use reader::{Reader, Short, put_prefixed};
pub use selection::Selection;
pub use shape_cache::ShapeCache;
pub use template::{Format, Style, Template, put_text, put_value};
pub use trie::{Match, PatternTrie};
pub use value::{DataType, Precision, Value};
