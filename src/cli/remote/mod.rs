//! The commands that talk to a running process.

mod client;
pub mod dead_letters;
pub mod health;
mod print;
mod prompt;
pub mod replay;
pub mod sql;
