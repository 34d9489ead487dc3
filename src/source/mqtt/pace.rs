//! Lets a quick run of small messages gather, since a wake and a sync cost more than any one of them.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const SHORT_PAUSE: Duration = Duration::from_millis(3);
/// The pause where the triggers' `linger` leaves time for it. It is shorter than what counts as the broker's silence.
const LONG_PAUSE: Duration = Duration::from_millis(10);
/// The smallest window at which reads pause. A broker that allows fewer unacknowledged messages would spend
/// the pause waiting for us.
const MIN_WINDOW: usize = 100;
/// A probe is a pause in which about this many messages should come.
const PROBE_MESSAGES: usize = MIN_WINDOW * 3 / 2;
/// The longest probe. Messages that are too slow for it would gain little from pauses.
const MAX_PROBE: Duration = Duration::from_millis(100);

/// Decides whether to pause before the next read.
#[derive(Default)]
pub struct ReadPace {
    /// The most messages that one group has had, and so a window that the broker is known to allow.
    window: usize,
    /// When the pause ends, if there is one.
    next_read: Option<Instant>,
    probe: WindowProbe,
}

impl ReadPace {
    /// Records a read that took all available messages or else filled its group, and plans the next pause.
    /// `in_group` counts these messages and those that the group had before. Returns whether there is a pause.
    pub fn took(&mut self, messages: usize, in_group: usize, is_full: bool, gather_time: Duration) -> bool {
        self.window = self.window.max(in_group);
        let has_room = !is_full && self.window >= MIN_WINDOW && (1..self.window / 2).contains(&messages);
        let now = Instant::now();
        let pause = if has_room {
            Some(gather_time.clamp(SHORT_PAUSE, LONG_PAUSE))
        } else if !is_full && self.window < MIN_WINDOW && gather_time.is_zero() {
            self.probe.took(messages, now)
        } else {
            None
        };
        self.next_read = pause.map(|pause| now + pause);
        pause.is_some()
    }

    /// Waits until the pause is over.
    pub async fn wait(&self) {
        if let Some(time) = self.next_read {
            sleep_until(time).await;
        }
    }
}

/// Finds out whether the broker's window is wide. A broker does not state its window, and a source that keeps
/// up never has enough unacknowledged messages to see it.
#[derive(Default)]
struct WindowProbe {
    /// When the count of `messages` began.
    counting_since: Option<Instant>,
    messages: usize,
    /// When the last probe began, and the least time from then to the next.
    last: Option<(Instant, Duration)>,
}

impl WindowProbe {
    /// Records a read, and returns the length of a probe if one should follow. The time between probes
    /// doubles, so that a broker with a narrow window is seldom kept waiting.
    fn took(&mut self, messages: usize, now: Instant) -> Option<Duration> {
        let Some(since) = self.counting_since.filter(|since| now - *since <= MAX_PROBE) else {
            self.counting_since = Some(now);
            self.messages = 0;
            return None;
        };
        self.messages += messages;
        if self.messages < PROBE_MESSAGES {
            return None;
        }
        self.counting_since = None;
        let interval = match self.last {
            Some((began, interval)) if now - began < interval => return None,
            Some((_, interval)) => interval.saturating_mul(2),
            None => Duration::from_secs(1),
        };
        self.last = Some((now, interval));
        Some(now - since)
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

    /// Reads a steady run for a minute, at most once a millisecond, from a broker with this window. Returns
    /// the number of reads, and the time spent in pauses.
    async fn read_steadily(messages_a_second: u64, window: u64) -> (u64, Duration) {
        let mut pace = ReadPace::default();
        let start = Instant::now();
        let (mut taken, mut reads, mut paused) = (0, 0, Duration::ZERO);
        while start.elapsed() < Duration::from_secs(60) {
            let published = start.elapsed().as_millis() as u64 * messages_a_second / 1000;
            let messages = (published - taken).min(window);
            taken += messages;
            reads += 1;
            if pace.took(messages as usize, messages as usize, false, Duration::ZERO) {
                let began = Instant::now();
                pace.wait().await;
                paused += began.elapsed();
            } else {
                tokio::time::advance(Duration::from_millis(1)).await;
            }
        }
        (reads, paused)
    }

    #[tokio::test(start_paused = true)]
    async fn a_steady_run_gets_pauses_without_a_backlog_to_show_the_window() {
        let (reads, _) = read_steadily(10_000, 20_000).await;
        assert!(reads <= 20_100, "{reads}");
    }

    #[tokio::test(start_paused = true)]
    async fn probes_seldom_hold_up_a_narrow_window_and_never_a_slow_run() {
        let (_, paused) = read_steadily(10_000, 20).await;
        assert_eq!(paused, 6 * Duration::from_millis(15));
        assert_eq!(read_steadily(1_000, 20_000).await.1, Duration::ZERO);
    }
}
