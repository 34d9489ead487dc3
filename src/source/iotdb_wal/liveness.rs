//! Tells whether IoTDB has stopped, by the lock that it holds in each WAL root.
//!
//! A lock does not show through every kind of mount, so only one that was seen can be missed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::{FlockType, fcntl_getlk};

const INTERVAL: Duration = Duration::from_millis(200);

pub struct Database {
    locks: Vec<PathBuf>,
    was_seen: bool,
    is_seen: bool,
    next_look: Instant,
}

impl Database {
    pub fn new(roots: &[PathBuf]) -> Self {
        let locks = roots.iter().map(|root| root.join(".iotdb-lock")).collect();
        Self { locks, was_seen: false, is_seen: false, next_look: Instant::now() }
    }

    pub fn has_stopped(&mut self) -> bool {
        if Instant::now() >= self.next_look {
            self.is_seen = self.locks.iter().any(|lock| is_held(lock));
            (self.was_seen, self.next_look) = (self.was_seen || self.is_seen, Instant::now() + INTERVAL);
        }
        self.was_seen && !self.is_seen
    }
}

/// Only asks. Taking the lock, even for a moment, could keep IoTDB from starting.
fn is_held(lock: &Path) -> bool {
    File::open(lock).is_ok_and(|file| matches!(fcntl_getlk(file, &FlockType::ReadLock.into()), Ok(Some(_))))
}
