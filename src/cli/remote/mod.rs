//! The commands that talk to a running process.

mod client;
pub mod dead_letters;
mod print;
mod prompt;
pub mod replay;
pub mod sql;
