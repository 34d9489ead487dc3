//! The commands that talk to a running process.

pub mod backfill;
mod client;
pub mod dead_letters;
pub mod health;
pub mod print;
mod progress;
mod prompt;
pub mod replay;
pub mod sql;
pub mod status;
pub mod trace;
