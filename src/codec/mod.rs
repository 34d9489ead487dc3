//! Turns messages into batches, and batches into JSON. Nothing here does I/O.
//!
//! `payload` reads IoTDB's JSON and our own, `stream` reads a device's own formats, and `template` writes.

mod assembly;
mod names;
pub mod payload;
pub mod placeholders;
pub mod stream;
mod template;

pub use template::{Format, Style, Template};
