//! The data model: paths, values, batches and their JSON forms. Nothing here does I/O.

mod alert;
mod assignment;
mod batch;
mod batch_writer;
mod change;
mod clock;
pub mod decimal;
pub mod json;
mod layout;
pub mod packed;
pub mod path;
mod point_writer;
mod reader;
mod value;

pub use alert::Alert;
pub use assignment::{Assignment, PartitionId};
pub use batch::{Batch, Column, batches};
pub use batch_writer::{BatchWriter, Batches, put_names};
pub use change::{ALL_BELOW, Change, DeleteDetails, Kind, Kinds, WHOLE_ROW, put_detail, put_range};
pub use clock::{Micros, Watermark, clock_at, micros};
pub use json::{Members, Text, put_text, put_value, without_bom};
pub use layout::{Layout, Tag, put_tag};
pub use point_writer::{Point, PointWriter, Slot};
pub use reader::{Reader, Short, put_prefixed};
pub use value::{DataType, Precision, Value};
