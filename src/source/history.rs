//! Reads what a source's database holds now, as opposed to what its log shows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{FairMutex, FairMutexGuard, Mutex};
use tokio_util::sync::CancellationToken;

use crate::matching::PathSet;
use crate::model::{Batches, Precision};

/// The key of the checkpoint by which a source's first run asks for its history. The backfills remove it.
pub const HISTORY_WANTED_KEY: &str = "/history-wanted";

/// After a failed query, the next one is put off by this multiple of the time that the failed one took.
const FAILURE_DELAY_FACTOR: u32 = 4;
/// How often a thread that waits for a [`QueryLock`] looks whether it is stopped.
const STOP_POLL: Duration = Duration::from_millis(100);

/// The right to hand a source's points to the journal. See [`QueryLock`].
pub type Turn<'a> = FairMutexGuard<'a, ()>;

/// The part of a database that is to be read.
#[derive(Debug, Clone)]
pub struct HistoryQuery {
    /// The wanted paths. A device is read if each set could match one of its series. Further series may come
    /// too.
    pub paths: Vec<PathSet>,
    /// The points' own times, in nanoseconds since the epoch.
    pub nanos: Range<i128>,
    /// The [`Slice::cursor`] after which to go on, if this resumes an earlier read.
    pub cursor: Option<String>,
    /// The bytes that a slice should have at most.
    pub max_slice_len: usize,
    /// Cancelling this token ends any call at once, with an error.
    pub stop: CancellationToken,
}

/// Reads a database's points in slices. Its methods block, and need a thread of their own within the runtime.
///
/// # Contract
///
/// - **Order.** One device comes after another, and each series in time order.
/// - **Size.** A slice has about `max_slice_len` bytes, or fewer.
/// - **Errors.** A call that fails can be made again, and then goes on from the same place.
/// - **Privileges.** What the login may not read is an error, and is never left out.
pub trait History: Send {
    /// Connects and lists what is to be read, unless that is done. Call this before each [`Self::read`].
    fn prepare(&mut self) -> Result<(), HistoryError>;

    /// Queries the next slice into `out`. Call this within [`QueryLock::query`].
    fn read(&mut self, out: &mut Batches) -> Result<Slice, HistoryError>;
}

/// Says how far one [`History::read`] has come.
#[derive(Debug, Clone)]
pub struct Slice {
    /// Where reading resumes after this slice, or `None` once all is read. The cursor is stored, and so must
    /// carry a version.
    pub cursor: Option<String>,
    /// Whether the slice's devices have no further points.
    pub ends_devices: bool,
    /// The share of the work that is done, from 0 to 1.
    pub progress: f64,
    pub precision: Precision,
}

/// Why a database's points cannot be read.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct HistoryError {
    pub message: String,
    /// Whether the trouble may pass by itself. Otherwise an operator must mend it.
    pub may_pass: bool,
}

impl HistoryError {
    pub fn passing(message: impl ToString) -> Self {
        Self { message: message.to_string(), may_pass: true }
    }

    pub fn lasting(message: impl ToString) -> Self {
        Self { message: message.to_string(), may_pass: false }
    }
}

/// Orders the queries to one source's database, among themselves and with its log.
///
/// A reader has the turn from the start of a query until the result is handed to the journal, and the log's
/// tailer has it while it reads. So a write that follows a query also follows its result in the journal.
#[derive(Debug, Clone, Default)]
pub struct QueryLock {
    turn: Arc<FairMutex<()>>,
    /// Held during each query, whether that has the turn or not.
    one_query: Arc<FairMutex<()>>,
    /// The time before which no further query is made.
    next_query: Arc<Mutex<Option<Instant>>>,
}

impl QueryLock {
    /// Waits for the turn. Returns `None` if a stop comes first.
    pub fn take_turn(&self, stop: &CancellationToken) -> Option<Turn<'_>> {
        lock_unless_stopped(&self.turn, stop)
    }

    /// Runs a query once no other runs. With `needs_turn`, the log waits until the returned turn is dropped.
    ///
    /// A query that fails slowly puts off the next one, so that the log has most of the time meanwhile. The
    /// caller must wait for [`Self::delay`] itself.
    pub fn query<T>(
        &self,
        needs_turn: bool,
        stop: &CancellationToken,
        query: impl FnOnce() -> Result<T, HistoryError>,
    ) -> Result<(T, Option<Turn<'_>>), HistoryError> {
        let stopped = || HistoryError::passing("the query was stopped");
        let _one_query = lock_unless_stopped(&self.one_query, stop).ok_or_else(stopped)?;
        let turn = if needs_turn { Some(self.take_turn(stop).ok_or_else(stopped)?) } else { None };
        let began = Instant::now();
        let result = query();
        if result.is_err() && !stop.is_cancelled() {
            self.put_off(FAILURE_DELAY_FACTOR * began.elapsed());
        }
        Ok((result?, turn))
    }

    /// Puts off the next query by the time that these points take at `max_rate` points a second.
    pub fn charge(&self, points: u64, max_rate: Option<u64>) {
        if let Some(rate) = max_rate {
            self.put_off(Duration::try_from_secs_f64(points as f64 / rate as f64).unwrap_or_default());
        }
    }

    fn put_off(&self, wait: Duration) {
        let now = Instant::now();
        let mut next_query = self.next_query.lock();
        *next_query = next_query.unwrap_or(now).max(now).checked_add(wait);
    }

    /// Returns how long the next query must wait.
    pub fn delay(&self) -> Duration {
        self.next_query.lock().map_or(Duration::ZERO, |next| next.saturating_duration_since(Instant::now()))
    }
}

fn lock_unless_stopped<'a>(mutex: &'a FairMutex<()>, stop: &CancellationToken) -> Option<Turn<'a>> {
    loop {
        let guard = mutex.try_lock_for(STOP_POLL);
        if guard.is_some() || stop.is_cancelled() {
            return guard;
        }
    }
}

/// The [`QueryLock`] of each source, by its name.
#[derive(Debug, Clone, Default)]
pub struct QueryLocks(Arc<Mutex<BTreeMap<String, QueryLock>>>);

impl QueryLocks {
    pub fn of(&self, source: &str) -> QueryLock {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| Arc::strong_count(&lock.turn) > 1);
        locks.entry(source.into()).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_waits_only_for_a_query_that_needs_the_turn_and_not_past_a_stop() {
        let lock = QueryLock::default();
        let stopped = CancellationToken::new();
        stopped.cancel();
        for needs_turn in [false, true] {
            let log_waits = || Ok(lock.take_turn(&stopped).is_none());
            assert_eq!(lock.query(needs_turn, &CancellationToken::new(), log_waits).unwrap().0, needs_turn);
        }
    }

    #[test]
    fn only_a_failed_query_puts_off_the_next() {
        let lock = QueryLock::default();
        let stop = CancellationToken::new();
        lock.query(true, &stop, || Ok(())).unwrap();
        assert!(lock.next_query.lock().is_none());
        lock.query(true, &stop, || Err::<(), _>(HistoryError::passing("timed out"))).unwrap_err();
        assert!(lock.next_query.lock().is_some());
    }
}
