//! An answer that goes on for a while, as lines of JSON.

use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::wire::Line;

const CHUNK_LEN: usize = 64 << 10;
/// A blank line keeps proxies from hanging up, and finds a caller who has vanished.
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// Runs on a thread of its own. An error is the last line.
pub type Job = Box<dyn FnOnce(&mut Lines) -> anyhow::Result<()> + Send>;

pub struct Lines {
    chunks: mpsc::Sender<Bytes>,
    chunk: Vec<u8>,
    sent: Instant,
    /// The caller has gone.
    pub cancelled: CancellationToken,
}

impl Lines {
    /// The job waits while the chunks are not taken.
    pub fn run(job: Job, chunks: mpsc::Sender<Bytes>, cancelled: CancellationToken) {
        let mut lines = Self { chunks, chunk: Vec::new(), sent: Instant::now(), cancelled };
        if let Err(cause) = job(&mut lines) {
            lines.push(&Line::Error(format!("{cause:#}")));
        }
        lines.flush();
    }

    pub(super) fn push(&mut self, line: &Line) {
        let _infallible = serde_json::to_writer(&mut self.chunk, line);
        self.end_line();
    }

    /// The same as a [`Line::Row`] of this object.
    pub(super) fn push_row(&mut self, object: &[u8]) {
        self.chunk.extend([b"{\"row\":", object, b"}"].into_iter().flatten());
        self.end_line();
    }

    fn end_line(&mut self) {
        self.chunk.push(b'\n');
        if self.chunk.len() >= CHUNK_LEN {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if self.chunk.is_empty() && self.sent.elapsed() > MAX_SILENCE {
            self.chunk.push(b'\n');
        }
        if !self.chunk.is_empty() {
            let _cancelled = self.chunks.blocking_send(std::mem::take(&mut self.chunk).into());
            self.sent = Instant::now();
        }
    }
}
