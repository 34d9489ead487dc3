//! Lets steady messages share a sync, where the triggers' `linger` leaves time for that.
//!
//! Messages are acknowledged only after their sync, and a broker sends only so many that are unacknowledged. It
//! does not say how many, but falls silent and queues the rest, or drops them. So silence ends a group too, and
//! for a while no further group waits to grow beyond that size.

use std::time::Duration;

use tokio::time::Instant;

/// A group ends after this time without a message.
const SILENCE: Duration = Duration::from_millis(20);
/// How long the size at which the broker fell silent is taken for its limit.
const LIMIT_HOLDS_FOR: Duration = Duration::from_secs(1);

/// Decides when a group of messages is closed and synced.
#[derive(Default)]
pub struct Gathering {
    /// When the open group's first messages and its last ones were read.
    reads: Option<(Instant, Instant)>,
    /// The size of the last group that ended in silence, and until when that counts.
    limit: Option<(usize, Instant)>,
}

impl Gathering {
    /// Records a read that has left so many messages in the open group. Returns whether the group may wait for
    /// more. `longest` is the time for which a group may stay open.
    pub fn may_wait(&mut self, messages: usize, longest: Duration, now: Instant) -> bool {
        let first = self.reads.map_or(now, |(first, _)| first);
        self.reads = Some((first, now));
        let is_at_limit = self.limit.is_some_and(|(limit, until)| now < until && messages >= limit);
        messages > 0 && now < first + longest && !is_at_limit
    }

    /// Returns when the open group must be closed if no further message comes.
    pub fn silent_at(&self) -> Option<Instant> {
        self.reads.map(|(_, last)| last + SILENCE)
    }

    /// Records that the open group is closed with so many messages.
    pub fn closed(&mut self, messages: usize, now: Instant) {
        if self.silent_at().is_some_and(|silent_at| now >= silent_at) {
            self.limit = Some((messages, now + LIMIT_HOLDS_FOR));
        }
        self.reads = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates ten seconds of a broker that allows `window` unacknowledged messages, and gets one each
    /// `spacing`. Returns the number of syncs, and the most messages that the broker had to queue.
    fn simulate(window: usize, spacing: u64) -> (usize, usize) {
        let start = Instant::now();
        let mut gathering = Gathering::default();
        let [mut queued, mut open, mut syncs, mut most_queued] = [0; 4];
        for micros in (0..10_000_000).step_by(100) {
            let now = start + Duration::from_micros(micros);
            queued += usize::from(micros % spacing == 0);
            let sent = queued.min(window - open);
            queued -= sent;
            open += sent;
            most_queued = most_queued.max(queued);
            let closes = match sent {
                0 => gathering.silent_at().is_some_and(|silent_at| now >= silent_at),
                _ => !gathering.may_wait(open, Duration::from_millis(250), now),
            };
            if closes {
                gathering.closed(std::mem::take(&mut open), now);
                syncs += 1;
            }
        }
        (syncs, most_queued)
    }

    #[test]
    fn steady_messages_share_a_sync() {
        assert_eq!(simulate(1000, 10_000), (38, 0));
        assert_eq!(simulate(10_000, 100), (39, 0));
    }

    #[test]
    fn a_narrow_window_makes_the_broker_queue_only_one_silence_of_messages() {
        for window in [1, 20, 100] {
            assert_eq!(simulate(window, 200).1, 100, "{window}");
        }
    }
}
