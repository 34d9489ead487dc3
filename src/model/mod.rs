//! Paths, patterns, values, batches and their JSON forms. Nothing here does I/O.

mod alert;
mod assembly;
mod assignment;
mod audience;
mod batch;
mod batch_writer;
mod change;
mod clock;
mod decimal;
mod json;
pub mod path;
mod pattern;
pub mod payload;
mod point_writer;
mod reader;
mod selection;
mod shape_cache;
mod template;
mod trie;
mod value;

pub use alert::Alert;
pub use assignment::{Assignment, Share};
pub use audience::{Audience, Tick, Witness};
pub use batch::{Batch, Column, batches};
pub use batch_writer::{BatchWriter, Batches};
pub use change::{ALL_BELOW, Change, Kind, Kinds, WHOLE_ROW, put_detail, put_range};
pub use clock::{Heard, Micros, clock_at, micros};
pub use json::{Members, Text, put_text, put_value, without_bom};
pub use pattern::Pattern;
pub use point_writer::{Point, PointWriter, Slot};
pub use reader::{Reader, Short, put_prefixed};
pub use selection::{Selection, Selector};
pub use shape_cache::ShapeCache;
pub use template::{Format, Style, Template};
pub use trie::{Match, PatternTrie};
pub use value::{DataType, Precision, Value};
