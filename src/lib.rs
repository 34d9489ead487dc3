//! afterwrite gives a database triggers that run after the write, outside the database.
//!
//! The product is the `afterwrite` command, and this library only its inside. A `source` reads a point, the
//! `journal` makes it durable, the `engine` runs any `trigger` logic on it, `delivery` matches and queues it,
//! and a `sink` sends it. `topology` starts and stops these parts, and `control` changes them while they run.
//! docs/explanations/architecture.md has the whole map.

#![deny(clippy::indexing_slicing)]
// A build that lacks a feature has no use for the common parts that only this feature needs.
#![cfg_attr(not(feature = "full"), allow(dead_code, unused_imports))]

mod admin;
mod bounded_cache;
mod cli;
mod codec;
mod config;
mod control;
mod delivery;
mod engine;
mod expression;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzz;
mod journal;
mod lease;
mod matching;
mod metrics;
mod model;
mod net;
mod notifier;
mod recovery;
mod retention;
mod setting;
mod sink;
mod source;
mod sql;
mod storage;
mod store;
#[cfg(test)]
mod testing;
mod throttle;
mod topology;
mod trace;
mod trigger;

pub use cli::main;
