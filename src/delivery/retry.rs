//! The retry policy: a pure function from a send's result to what the sender does next.

use super::batch_limit::Ceiling;
use crate::sink::Failure;

/// How often a message is sent again after an unsure failure. With the back-off, that is about half a minute.
const MAX_UNSURE_SENDS: usize = 12;
/// How often a lone point is sent again, once an unsure failure has lasted and its cause is searched for.
const MAX_UNSURE_SENDS_IN_SEARCH: usize = 2;
/// How many messages must be accepted after hang-ups, before a longer one is tried.
const SENDS_BEFORE_GROWING: usize = 1000;

/// How often a message above `batch_size` may fail, before its length is suspected.
const MAX_FAILURES_WHEN_GROWN: usize = 3;

/// The action that a sender takes on the message that it has just sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Count its points as delivered, and go on.
    Continue,
    /// Wait, and send the queue's first points again.
    Wait,
    /// Send half as many of them at once, to find the point that is refused.
    Halve,
    /// Dead-letter the message, as it is one point that is refused for good.
    /// [`RetryState::settled`] must follow.
    DeadLetter,
}

/// The policy's memory of one queue's earlier sends.
#[derive(Debug, Clone, Copy)]
pub struct RetryState {
    /// The most points in the next message. It halves on a refusal, and doubles again with each success.
    limit: usize,
    ceiling: Ceiling,
    /// The number of points in a message that has failed. That message is sent again as it was, so that a
    /// receiver can recognise it.
    repeat: Option<usize>,
    /// Whether the limit has been halved since a point was last settled.
    has_halved: bool,
    /// Failures that may pass, since a point was last settled.
    failures: usize,
    /// Unsure failures since a point was last settled.
    unsure_sends: usize,
    /// How many of the queue's first points were in a message whose unsure failure has lasted.
    suspects: usize,
    /// Whether the receiver has hung up since a point was last settled.
    has_hung_up: bool,
    sends_before_growing: usize,
}

impl RetryState {
    pub fn new(batch_size: usize, max_batch_size: usize) -> Self {
        Self {
            limit: batch_size,
            ceiling: Ceiling::new(batch_size, max_batch_size),
            repeat: None,
            has_halved: false,
            failures: 0,
            unsure_sends: 0,
            suspects: 0,
            has_hung_up: false,
            sends_before_growing: 0,
        }
    }

    /// Returns the most points for the next message.
    pub fn limit(self) -> usize {
        self.repeat.unwrap_or(self.limit)
    }

    /// Whether the next message must keep to the limit even if that cuts its first row.
    pub fn may_cut_row(self) -> bool {
        self.has_halved || self.limit() < self.ceiling.batch_size
    }

    /// Decides on the result of sending `points` points, and returns the state after it. `is_slow` says that the
    /// answer took much of the sink's timeout.
    pub fn decide(self, result: Result<(), &Failure>, points: usize, is_slow: bool) -> (Action, Self) {
        let (action, next) = Self { repeat: None, ..self }.decide_on_limit(result, points, is_slow);
        // Half of a row that went whole can be just the limit that there was before.
        let is_cut = next.has_halved && next.limit < points;
        let is_repeated = action == Action::Wait && next.limit == self.limit && !is_cut;
        let has_halved =
            next.has_halved || action == Action::Halve || (action == Action::Wait && !is_repeated);
        (action, Self { repeat: is_repeated.then_some(points), has_halved, ..next })
    }

    /// Chooses the action and the next limit. [`Self::decide`] adds whether the message is repeated.
    fn decide_on_limit(self, result: Result<(), &Failure>, points: usize, is_slow: bool) -> (Action, Self) {
        let has_grown = points > self.ceiling.batch_size && self.limit > self.ceiling.batch_size;
        match result {
            Ok(()) if is_slow && has_grown => (Action::Continue, self.settled(points).shrunk(points)),
            Ok(()) => (Action::Continue, self.settled(points).grown(points, is_slow)),
            Err(Failure::Retry { after: None, .. })
                if has_grown && (is_slow || self.failures >= MAX_FAILURES_WHEN_GROWN) =>
            {
                (Action::Wait, self.shrunk(points))
            }
            Err(Failure::Retry { .. }) => (Action::Wait, Self { failures: self.failures + 1, ..self }),
            Err(Failure::Hold { .. }) => (Action::Wait, self),
            // One hang-up is most often a restart. A second suggests that the message is too long.
            Err(Failure::HungUp { .. }) if self.has_hung_up && points > 1 => {
                let sends_before_growing = SENDS_BEFORE_GROWING;
                (Action::Wait, Self { limit: points / 2, has_halved: true, sends_before_growing, ..self })
            }
            Err(Failure::HungUp { .. }) => (Action::Wait, Self { has_hung_up: true, ..self }),
            Err(Failure::Unsure { .. }) if self.unsure_sends < self.patience(points) => {
                (Action::Wait, Self { unsure_sends: self.unsure_sends + 1, ..self })
            }
            Err(Failure::Unsure { .. }) if self.suspects == 0 => {
                Self { suspects: points, ..self }.refused(points)
            }
            Err(Failure::Unsure { .. } | Failure::Refused { .. }) => self.refused(points),
        }
    }

    /// The state after the queue's first points were delivered or dead-lettered.
    pub fn settled(self, points: usize) -> Self {
        Self {
            suspects: self.suspects.saturating_sub(points),
            unsure_sends: 0,
            failures: 0,
            has_halved: false,
            has_hung_up: false,
            ..self
        }
    }

    /// The state after an accepted message, with the limit doubled unless hang-ups still hold it down. Above
    /// `batch_size` it doubles only after a message that was nearly full, and quickly answered.
    fn grown(self, points: usize, is_slow: bool) -> Self {
        let ceiling = self.ceiling.after_success();
        let is_behind = 2 * points > self.limit && !is_slow;
        let highest = if is_behind { ceiling.points() } else { ceiling.batch_size.max(self.limit) };
        let sends_before_growing = self.sends_before_growing.saturating_sub(1);
        let limit = if sends_before_growing == 0 { highest.min(2 * self.limit) } else { self.limit };
        Self { limit, ceiling, sends_before_growing, ..self }
    }

    /// The state after a message above `batch_size` that seems to have been too much for the receiver.
    fn shrunk(self, points: usize) -> Self {
        let ceiling = self.ceiling.lowered(points);
        Self { limit: ceiling.points(), ceiling, ..self }
    }

    /// How often a message of `points` points may fail unsurely before that counts as a refusal.
    fn patience(self, points: usize) -> usize {
        match (self.suspects, points) {
            (0, _) => MAX_UNSURE_SENDS,
            (_, 1) => MAX_UNSURE_SENDS_IN_SEARCH,
            _ => 0,
        }
    }

    /// Decides on a refusal: a lone point is dead-lettered, and a longer message is halved.
    fn refused(self, points: usize) -> (Action, Self) {
        if points == 1 {
            (Action::DeadLetter, Self { ceiling: self.ceiling.lifted(), ..self })
        } else {
            (Action::Halve, Self { limit: points / 2, ceiling: self.ceiling.lowered(points), ..self })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 50 points. Returns how often it waited, and the points that it gave up.
    fn run(answer: impl Fn(std::ops::Range<usize>) -> Option<Failure>) -> (usize, Vec<usize>) {
        let mut state = RetryState::new(50, 50);
        let (mut next, mut waits, mut letters) = (0, 0, Vec::new());
        while next < 50 {
            let points = state.limit().min(50 - next);
            let failure = answer(next..next + points);
            let action;
            (action, state) = state.decide(failure.as_ref().map_or(Ok(()), Err), points, false);
            match action {
                Action::Continue => next += points,
                Action::Wait => waits += 1,
                Action::Halve => {}
                Action::DeadLetter => {
                    state = state.settled(1);
                    letters.push(next);
                    next += 1;
                }
            }
        }
        (waits, letters)
    }

    #[test]
    fn an_unsure_failure_is_waited_for_once_however_many_points_cause_it() {
        let (bad, unsure) = ([3, 17, 30, 49], Failure::refused(String::new(), "").unsure());
        let (waits, letters) =
            run(|sent| bad.iter().any(|point| sent.contains(point)).then(|| unsure.clone()));
        assert_eq!(letters, bad);
        assert!(waits <= MAX_UNSURE_SENDS + bad.len() * MAX_UNSURE_SENDS_IN_SEARCH, "{waits}");
    }

    /// Returns the sizes of 300 messages from a queue with so many points at hand, which may grow to 1,000.
    fn sizes(at_hand: usize, answer: impl Fn(usize) -> (Option<Failure>, bool)) -> Vec<usize> {
        let mut state = RetryState::new(50, 1000);
        let send = |_| {
            let points = state.limit().min(at_hand);
            let (failure, is_slow) = answer(points);
            state = state.decide(failure.as_ref().map_or(Ok(()), Err), points, is_slow).1;
            points
        };
        (0..300).map(send).collect()
    }

    #[test]
    fn messages_double_up_to_the_maximum_while_the_queue_is_behind() {
        assert_eq!(sizes(usize::MAX, |_| (None, false))[..7], [50, 100, 200, 400, 800, 1000, 1000]);
        let after_trickle =
            (0..9).fold(RetryState::new(50, 1000), |state, _| state.decide(Ok(()), 3, false).1);
        assert_eq!(after_trickle.limit(), 50);
    }

    #[test]
    fn growth_backs_off_from_a_size_that_is_refused_slow_or_failing() {
        let troubles = [
            (Some(Failure::refused(String::new(), "")), false, 10),
            (None, true, 10),
            (Some(Failure::retry("no answer in time")), true, 10),
            (Some(Failure::retry("500")), false, 40),
        ];
        for (failure, is_slow, most) in troubles {
            let sent =
                sizes(
                    usize::MAX,
                    |points| if points > 300 { (failure.clone(), is_slow) } else { (None, false) },
                );
            assert!(sent.iter().filter(|points| **points > 300).count() <= most, "{sent:?}");
            assert!(sent[2..].iter().all(|points| *points >= 200), "{sent:?}");
        }
    }

    #[test]
    fn a_refused_row_that_is_wider_than_two_batches_is_cut() {
        let state = RetryState::new(50, 50);
        let (_, halved) = state.decide(Err(&Failure::refused(String::new(), "")), 120, false);
        assert_eq!((state.may_cut_row(), halved.may_cut_row(), halved.limit()), (false, true, 60));
    }

    #[test]
    fn hang_ups_cut_a_row_of_any_width() {
        let hung_up = Failure::HungUp { cause: String::new() };
        for width in 2..300 {
            let hang_up = |state: RetryState| state.decide(Err(&hung_up), width, false).1;
            let state = hang_up(hang_up(RetryState::new(50, 50)));
            assert_eq!((state.may_cut_row(), state.limit()), (true, width / 2), "{width}");
        }
    }

    #[test]
    fn a_failed_message_is_sent_again_with_the_same_points() {
        let (_, state) = RetryState::new(50, 1000).decide(Err(&Failure::retry("503")), 7, false);
        assert_eq!(state.limit(), 7);
        assert_eq!(state.decide(Ok(()), 7, false).1.limit(), 50);
    }

    #[test]
    fn hang_ups_make_messages_shorter_and_cost_no_point() {
        let (waits, letters) =
            run(|sent| (sent.len() > 10).then(|| Failure::HungUp { cause: String::new() }));
        assert_eq!((waits, letters), (4, Vec::new()));
    }
}
