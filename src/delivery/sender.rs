//! Empties one queue into its sink, with one message in flight.

use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use backon::ExponentialBackoff;
use foldhash::quality::FixedState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::buffer::Oldest;
use super::retry::{Action, RetryState};
use super::route::Queue;
use super::sink_handle::SinkHandle;
use crate::metrics::{Mirrored, Warning};
use crate::model::PartitionId;
use crate::net;
use crate::sink::{Failure, Message, PartId, RateLimiter, Turn};
use crate::store::{DeadLetter, DeadLetters, Origin, Position};
use crate::trace::StepKind;

/// A queue that has been empty for this long gives its memory back.
const IDLE_AFTER: Duration = Duration::from_millis(10);

/// An answer is slow if it takes more than this part of the sink's timeout.
const SLOW_PART: u32 = 4;
/// Messages with fewer points count as small.
const SMALL_BATCH: usize = 1000;
/// How long a queue must stay behind with full messages, before their size is blamed.
const HELD_BACK_AFTER: Duration = Duration::from_secs(10);

/// How far a stop has come, as a sender sees it. The phase only moves forward.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// The sources have ended, so batches do not linger.
    Flushing,
    /// A failed send is not tried again.
    Draining,
    /// No send begins.
    Closing,
}

/// Halts all senders of a trigger at the first failure of one, for `stop_if_exception`.
#[derive(Clone)]
pub struct Halt {
    pub halted: CancellationToken,
    pub status: Mirrored<bool>,
}

impl Halt {
    pub fn new(status: Mirrored<bool>) -> Self {
        status.set(false);
        Self { halted: CancellationToken::new(), status }
    }
}

/// The result of one send.
enum Attempt {
    /// This number of points was delivered or dead-lettered. They leave the queue.
    Settled(usize),
    /// The points are sent again at once, in smaller messages.
    Halved,
    /// The points are sent again after a wait.
    Failed(Failure),
}

/// What a sender remembers from one send to the next.
struct SendHistory {
    retry: RetryState,
    backoff: ExponentialBackoff,
    /// The parts of the last message that the sink has accepted, if others are yet to be sent.
    accepted_parts: Option<Vec<PartId>>,
    /// Since when the queue has been behind although its messages are full.
    behind_since: Option<Instant>,
}

/// The step that a sender takes next.
enum Next {
    Send(Box<Message>, Oldest),
    /// Points are due, but the sink's rate limit must allow a request first.
    AwaitTurn(RateLimiter),
    /// Wait for more points, but no longer than this if it is set.
    Wait(Option<Instant>),
    End,
}

/// The task that empties one queue.
pub struct Sender {
    pub queue: Arc<Queue>,
    pub sink_handle: Arc<SinkHandle>,
    pub dead_letters: DeadLetters,
    pub halt: Halt,
    pub phase: watch::Receiver<Phase>,
}

impl Sender {
    /// Empties the queue until the sender is to end. The work is boxed, and begins with the first point, since there
    /// can be thousands of queues and many never get one.
    pub async fn run(mut self) {
        tokio::select! {
            () = self.queue.filled.notified() => {}
            _ = self.phase.changed() => {}
        }
        Box::pin(self.send_all()).await;
        self.queue.give_up();
    }

    async fn send_all(&mut self) {
        let queues = self.queue.route.settings.queues;
        let mut history = SendHistory {
            retry: RetryState::new(queues.batch_size, queues.max_batch_size),
            backoff: net::backoff(),
            accepted_parts: None,
            behind_since: None,
        };
        while let Some((message, oldest)) = self.next_message(history.retry).await {
            if self.send(message, oldest, &mut history).await.is_break() {
                break;
            }
        }
    }

    /// Sends a message, takes what is settled out of the queue, and waits after a failure. Breaks if the sender is
    /// to end.
    async fn send(
        &mut self,
        mut message: Box<Message>,
        oldest: Oldest,
        history: &mut SendHistory,
    ) -> ControlFlow<()> {
        let points = message.points();
        message.notes.get_mut().accepted = history.accepted_parts.take();
        let attempt = self.attempt(&mut message, oldest, &mut history.retry).await;
        if !matches!(attempt, Attempt::Settled(_)) {
            history.accepted_parts = message.notes.get_mut().accepted.take();
        }
        drop(message);
        self.watch_batch_size(&attempt, history.retry.limit(), &mut history.behind_since);
        let settled = if let Attempt::Settled(points) = attempt { points } else { 0 };
        let route = &self.queue.route;
        route.metrics.retried.inc_by((points - settled) as u64);
        self.queue.release(|buffer| {
            match &attempt {
                Attempt::Failed(failure) => buffer.traced.fail(route, points, failure.cause()),
                _ => {
                    let text = || format!("the sink {} has acknowledged the point", route.name.sink);
                    buffer.traced.settle(route, settled, StepKind::Delivered, text, None);
                }
            }
            buffer.end_send(settled)
        });
        match attempt {
            Attempt::Settled(_) => history.backoff = net::backoff(),
            Attempt::Halved => {}
            Attempt::Failed(failure) => {
                self.sink_handle.queue_failed(&self.queue, &failure);
                if self.queue.route.settings.stop_if_exception {
                    // A reload that has changed the sink's encoder is about to replace this queue.
                    if self.sink_handle.encoder().can_read(self.queue.route.settings.encoder) {
                        self.halt_trigger(&failure);
                    }
                    return ControlFlow::Break(());
                }
                if !self.wait_to_retry(&failure, history.backoff.next().unwrap_or_default()).await {
                    return ControlFlow::Break(());
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Tells the operator if the queue has long been behind, though the sink takes each of its small, full
    /// messages.
    fn watch_batch_size(&self, attempt: &Attempt, limit: usize, behind_since: &mut Option<Instant>) {
        let points = match attempt {
            Attempt::Settled(points) if *points < SMALL_BATCH => *points,
            _ => 0,
        };
        let is_behind = points > 0
            && 2 * points > limit.min(self.sink_handle.current().max_points())
            && self.queue.buffer.lock().len() >= 2 * points;
        if !is_behind {
            *behind_since = None;
        } else if behind_since.get_or_insert_with(Instant::now).elapsed() > HELD_BACK_AFTER {
            let route = &self.queue.route;
            let example = || format!("the trigger {} sends {points} at a time", route.name.trigger);
            route.metrics.sink_warnings.report(Warning::SmallBatches, points as u64, example);
        }
    }

    /// Sends a message, and does what the retry policy says short of waiting.
    async fn attempt(&self, message: &mut Message, oldest: Oldest, retry: &mut RetryState) -> Attempt {
        let points = message.points();
        let began = Instant::now();
        let result = self.sink_handle.send(&self.queue.route.name.trigger, message).await;
        let notes = message.notes.get_mut();
        // A turn that the sink has not used must not keep other queues waiting.
        notes.turn = None;
        let took = notes.longest_answer.unwrap_or_else(|| began.elapsed());
        let is_slow = took > self.sink_handle.current().timeout() / SLOW_PART;
        let (action, next_state) = retry.decide(result.as_ref().copied(), points, is_slow);
        *retry = next_state;
        let Err(failure) = result else {
            self.queue.route.metrics.delivered.inc_by(points as u64);
            self.sink_handle.accepted(&self.queue, oldest.received);
            return Attempt::Settled(points);
        };
        // A message that has grown is refused by our own doing, which must not halt the trigger.
        let queues = self.queue.route.settings.queues;
        let has_grown = queues.max_batch_size > queues.batch_size && points > queues.batch_size;
        if self.queue.route.settings.stop_if_exception && !(has_grown && action == Action::Halve) {
            return Attempt::Failed(failure);
        }
        match action {
            Action::Halve => Attempt::Halved,
            Action::DeadLetter => match self.dead_letter(message, oldest.lease, &failure).await {
                Ok(()) => {
                    *retry = retry.settled(points);
                    Attempt::Settled(points)
                }
                Err(failure) => Attempt::Failed(failure),
            },
            // An unsure failure is logged as one that may pass, until it has lasted.
            _ if failure.is_about_the_message() => Attempt::Failed(Failure::retry(failure.cause())),
            _ => Attempt::Failed(failure),
        }
    }

    /// Waits for a full batch, or until the oldest point has lingered. `None` ends the sender.
    async fn next_message(&mut self, retry: RetryState) -> Option<(Box<Message>, Oldest)> {
        let mut turn = None;
        loop {
            let deadline = match self.look_at_queue(retry, turn.take()) {
                Next::Send(message, oldest) => return Some((message, oldest)),
                Next::AwaitTurn(limiter) => {
                    tokio::select! {
                        given = limiter.turn() => turn = Some(given),
                        () = self.sink_handle.settings_changed.notified() => {}
                        changed = self.phase.changed() => changed.ok()?,
                    }
                    continue;
                }
                Next::Wait(deadline) => deadline,
                Next::End => return None,
            };
            let is_due = async {
                sleep_until(deadline?).await;
                Some(())
            };
            tokio::select! {
                () = self.queue.filled.notified() => {}
                Some(()) = is_due => self.queue.shrink_if_idle(),
                changed = self.phase.changed() => changed.ok()?,
            }
        }
    }

    /// Decides whether to send, wait or end, and begins the send if one is due.
    fn look_at_queue(&mut self, retry: RetryState, turn: Option<Turn>) -> Next {
        let phase = *self.phase.borrow_and_update();
        if phase == Phase::Closing || self.halt.halted.is_cancelled() {
            return Next::End;
        }
        let mut buffer = self.queue.buffer.lock();
        while buffer.starts_with_revoked() {
            drop(buffer);
            self.queue.release(|buffer| {
                self.queue.route.metrics.handed_over.inc_by(buffer.drop_revoked() as u64);
                0
            });
            buffer = self.queue.buffer.lock();
            // A failure to send points that are no longer ours says nothing more.
            if buffer.len() == 0 {
                self.sink_handle.clear_failure(&self.queue);
            }
        }
        let Some(oldest) = buffer.oldest() else {
            return Next::Wait(buffer.has_costly_memory().then(|| Instant::now() + IDLE_AFTER));
        };
        let due = Instant::from_std(oldest.queued) + self.queue.route.settings.queues.linger;
        if !buffer.is_due() && phase == Phase::Running && due > Instant::now() {
            return Next::Wait(Some(due));
        }
        let sink = self.sink_handle.current();
        if let (None, Some(limiter)) = (&turn, sink.rate_limiter()) {
            return Next::AwaitTurn(limiter);
        }
        let max_points = retry.limit().min(sink.max_points());
        let may_cut_row = retry.may_cut_row() || max_points < retry.limit();
        let Some(mut message) = buffer.begin_send(max_points, sink.max_message_len(), may_cut_row) else {
            return Next::End;
        };
        // All of these are in the journal, so a message that is the same after a restart has the same origin.
        let Position { frame, batch, cell } = oldest.position;
        let name = &self.queue.route.name;
        message.origin =
            FixedState::default().hash_one((&name.trigger, &name.sink, frame, batch, cell, oldest.received));
        message.notes.get_mut().turn = turn;
        Next::Send(message.into(), oldest)
    }

    /// Stores a refused point. The error says why the point must be held instead.
    async fn dead_letter(
        &self,
        message: &Message,
        lease: Option<PartitionId>,
        failure: &Failure,
    ) -> Result<(), Failure> {
        let cause = failure.cause();
        let hold = |why: &str| Failure::Hold { cause: format!("{cause}, and {why}") };
        if !self.sink_handle.may_dead_letter() {
            return Err(hold(
                "the sink has refused dead_letters.max_in_a_row points and accepted none; `afterwrite dead-letters` has the receiver's reasons",
            ));
        }
        let name = &self.queue.route.name;
        let letter = DeadLetter {
            origin: Origin::Route { trigger: name.trigger.clone(), sink: name.sink.clone() },
            reason: failure.in_full(),
            payload: self.sink_handle.dead_letter(message),
            lease,
        };
        let ids = self.dead_letters.add(vec![letter]).await.map_err(|cause| hold(&format!("{cause:#}")))?;
        let id = ids
            .into_iter()
            .flatten()
            .next()
            .ok_or_else(|| hold("the sink has used up its share of dead_letters.max_size; resend or drop its letters with `afterwrite dead-letters`, or raise that limit"))?;
        self.queue.route.metrics.dead_lettered.inc();
        self.queue
            .route
            .metrics
            .last_error
            .set(&format!("{}: {cause}; see `afterwrite dead-letters show {id}`", name.sink));
        self.sink_handle.dead_lettered(&self.queue, id, cause);
        let text =
            || format!("the sink {} has refused the point, which is now the dead letter {id}", name.sink);
        let reason = format!("{:.500}", failure.in_full());
        self.queue.buffer.lock().traced.settle(
            &self.queue.route,
            message.points(),
            StepKind::Refused,
            text,
            Some(&reason),
        );
        Ok(())
    }

    /// Halts all senders of the trigger, and logs the failure if it is the first.
    fn halt_trigger(&self, failure: &Failure) {
        if !self.halt.halted.is_cancelled() {
            let name = &self.queue.route.name;
            error!(
                trigger = name.trigger,
                sink = name.sink,
                cause = failure.cause(),
                "a trigger is halted by stop_if_exception; it keeps its place, and START TRIGGER goes on from there"
            );
        }
        self.halt.halted.cancel();
        self.halt.status.set(true);
    }

    /// Waits out the back-off, or longer if the receiver has asked for that. Returns whether to try again.
    async fn wait_to_retry(&mut self, failure: &Failure, wait: Duration) -> bool {
        let asked = if let Failure::Retry { after, .. } = failure { *after } else { None };
        tokio::select! {
            () = sleep(wait.max(asked.unwrap_or_default())) => true,
            () = self.sink_handle.settings_changed.notified() => true,
            _ = self.phase.wait_for(|phase| *phase >= Phase::Draining) => false,
        }
    }
}
