//! Keeps a recurring warning from flooding the log. The metrics count every occurrence.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Throttle {
    last: Mutex<Option<Instant>>,
}

impl Throttle {
    pub fn allows(&self) -> bool {
        let mut last = self.last.lock();
        last.take_if(|last| last.elapsed() >= INTERVAL);
        let allowed = last.is_none();
        last.get_or_insert_with(Instant::now);
        allowed
    }
}
