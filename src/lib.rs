//! afterwrite gives a database triggers that run after the write, outside the database.
//!
//! The product is the `afterwrite` command, and this library only its inside. A point passes through
//! the modules in this order: a `source` reads it, the `journal` makes it durable, the `runtime`
//! matches and queues it, after any `trigger` logic, and a `sink` delivers it.
//! `model` has what they all speak of, `store`
//! what they must remember, and `control` changes it all while it runs.

#![deny(clippy::indexing_slicing)]

mod admin;
mod bell;
mod cli;
mod config;
mod control;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzz;
mod journal;
mod metrics;
mod model;
mod net;
mod runtime;
mod setting;
mod sink;
mod source;
mod sql;
mod store;
mod stream;
#[cfg(test)]
mod testing;
mod throttle;
mod trigger;

pub use cli::main;
