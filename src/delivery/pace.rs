//! Keeps the dispatcher from running far ahead of the sinks in a backlog.
//!
//! Queues that have used up their memory must read the journal again, which is costly.
//! A pause is short, so that slow sinks cannot hold up quick ones for long.

use std::time::{Duration, Instant};

/// The dispatcher pauses while the queues of working sinks together hold more than this.
const AMPLE_BYTES: usize = 8 << 20;
/// How many bytes are queued between two pauses.
const STRIDE: usize = 2 << 20;
const MAX_PAUSE: Duration = Duration::from_millis(40);
/// How often the queued bytes are added up during a pause.
const RECHECK: Duration = Duration::from_millis(2);

/// Decides when the dispatcher pauses.
#[derive(Debug, Default)]
pub struct Pace {
    /// The bytes queued since the last pause.
    added: usize,
    /// When the current pause ends at the latest.
    pause_ends: Option<Instant>,
    /// When the queued bytes are next added up.
    next_check: Option<Instant>,
}

impl Pace {
    /// Notes that the dispatcher has queued so many bytes.
    pub fn add(&mut self, bytes: usize) {
        self.added += bytes;
    }

    /// Returns when to ask again if the dispatcher is to pause, and `None` if it may go on.
    pub fn pause(&mut self, now: Instant, queued_bytes: impl FnOnce() -> usize) -> Option<Instant> {
        if self.added < STRIDE {
            return None;
        }
        if self.next_check > Some(now) {
            return self.next_check;
        }
        let end = *self.pause_ends.get_or_insert(now + MAX_PAUSE);
        if now < end && queued_bytes() > AMPLE_BYTES {
            self.next_check = Some(end.min(now + RECHECK));
        } else {
            *self = Self::default();
        }
        self.next_check
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_ends_when_the_queues_have_drained_or_its_time_is_up() {
        let mut pace = Pace::default();
        let start = Instant::now();
        for (later, queued) in [(RECHECK, AMPLE_BYTES), (MAX_PAUSE, usize::MAX)] {
            pace.add(STRIDE - 1);
            assert_eq!(pace.pause(start, || usize::MAX), None);
            pace.add(1);
            assert_eq!(pace.pause(start, || AMPLE_BYTES + 1), Some(start + RECHECK));
            assert_eq!(pace.pause(start + RECHECK / 2, || 0), Some(start + RECHECK));
            assert_eq!(pace.pause(start + later, || queued), None);
        }
    }
}
