//! The threads on which sinks send, so that they can use several cores and delay no source and no probe.
//!
//! Each thread has a runtime of its own, and a queue stays on one thread with its connections. One runtime that
//! moves tasks between threads would take a third more CPU for small requests.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};

/// The most threads. The one dispatcher could not keep more of them busy.
pub const MAX_SENDER_THREADS: usize = 4;

thread_local! {
    static NUMBER: Cell<usize> = const { Cell::new(0) };
}

/// Returns the number of the calling thread among the senders' threads. Any other thread has 0.
pub fn sender_thread_number() -> usize {
    NUMBER.get()
}

/// The runtimes of the senders' threads.
#[derive(Clone)]
pub struct SenderThreads(Arc<[Handle]>);

impl SenderThreads {
    /// Starts a thread for each core. The threads last as long as the process.
    pub fn start() -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start_one = |number| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new().name("senders".into()).spawn(move || {
                NUMBER.set(number);
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok(handle)
        };
        (0..cores.min(MAX_SENDER_THREADS)).map(start_one).collect::<io::Result<_>>().map(Self)
    }

    /// Has senders run on the caller's runtime, whose clock a test can pause.
    #[cfg(test)]
    pub fn current() -> Self {
        Self([Handle::current()].into())
    }

    /// Goes round the threads without end, from the one that `start` picks.
    pub fn in_turn(&self, start: usize) -> impl Iterator<Item = &Handle> {
        self.0.iter().cycle().skip(start % MAX_SENDER_THREADS)
    }
}
