//! Lets a quick run of small messages gather, since a wake and a sync cost more than any one of them.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const SHORT_PAUSE: Duration = Duration::from_millis(3);
/// The pause where the triggers' `linger` leaves time for it. It is shorter than what counts as the broker's silence.
const LONG_PAUSE: Duration = Duration::from_millis(10);
/// The smallest window at which reads pause. A broker that allows fewer unacknowledged messages would spend
/// the pause waiting for us.
const MIN_WINDOW: usize = 100;

/// Decides whether to pause before the next read.
#[derive(Default)]
pub struct ReadPace {
    /// The most messages that one group has had, and so a window that the broker is known to allow.
    window: usize,
    /// When the pause ends, if there is one.
    next_read: Option<Instant>,
}

impl ReadPace {
    /// Records a read that took all available messages or else filled its group, and plans the next pause.
    /// `in_group` counts these messages and those that the group had before. Returns whether there is a pause.
    pub fn took(&mut self, messages: usize, in_group: usize, is_full: bool, gather_time: Duration) -> bool {
        self.window = self.window.max(in_group);
        let has_room = !is_full && self.window >= MIN_WINDOW && (1..self.window / 2).contains(&messages);
        self.next_read = has_room.then(|| Instant::now() + gather_time.clamp(SHORT_PAUSE, LONG_PAUSE));
        has_room
    }

    /// Waits until the pause is over.
    pub async fn wait(&self) {
        if let Some(time) = self.next_read {
            sleep_until(time).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_pauses_only_well_within_a_wide_window() {
        let mut pace = ReadPace::default();
        let reads =
            [(20, false), (1, false), (400, false), (30, false), (300, false), (30, true), (0, false)];
        let pauses = reads.map(|(messages, is_full)| pace.took(messages, messages, is_full, Duration::ZERO));
        assert_eq!(pauses, [false, false, false, true, false, false, false]);
    }
}
