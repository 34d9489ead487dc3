//! The on-disk queue between sources and triggers.
//!
//! The journal is one sequence of [`Frame`]s, addressed by byte offset and cut into segment files,
//! each named for the offset at which it starts. These hold at all times:
//!
//! - Only synced frames lie below [`Journal::head`], and only those are read or acknowledged.
//! - A segment starts with a frame that holds all [`Checkpoints`], so older segments can be removed.
//! - A segment is written by one run of the process only, and the newest is never removed.
//! - A segment that is [compacted](Compaction) keeps the positions of all that stays in it.

mod compacted;
mod frame;
mod frame_kind;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod reader;
mod recent;
mod recovery;
mod segment;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

pub use compacted::{Compaction, RECORD_OVERHEAD, compacted_len};
pub use frame::{Checkpoints, Frame, PendingFrame};
pub use frame_kind::{FrameKind, SourceSnapshot, Tick};
pub use reader::{JournalReader, ReadResult};
pub use segment::Segment;

use crate::metrics::JournalMetrics;
use recent::RecentFrames;
use writer::{Append, Writer, WriterRequest};

/// A notification from the writer thread to the rest of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JournalEvent {
    /// The head has moved.
    Synced,
    /// The journal has no room, so appends wait until segments are removed.
    Full,
}

/// A sync acknowledgement. It resolves once its frame is synced, and fails if the journal closes first.
pub type SyncAck = oneshot::Receiver<()>;

/// A handle to the journal. All clones use the same files and the same writer thread.
#[derive(Clone)]
pub struct Journal {
    shared: Arc<SharedJournal>,
    requests: mpsc::Sender<WriterRequest>,
}

/// The data that the handles, the readers and the writer thread share.
struct SharedJournal {
    dir: PathBuf,
    max_size: AtomicU64,
    /// The sources' checkpoints as of the head.
    checkpoints: Mutex<Checkpoints>,
    metrics: JournalMetrics,
    state: Mutex<JournalState>,
    recent: Mutex<RecentFrames>,
    /// The bytes that the syncs have written since the journal was opened, counted in whole pages.
    disk_writes: AtomicU64,
    /// Signalled when a segment is removed and when the journal closes.
    changed: Condvar,
}

/// The journal's segments, its use of space and the condition of its writer, under one lock.
struct JournalState {
    /// All segments, oldest first.
    segments: VecDeque<Segment>,
    /// The offset after the last synced frame.
    head: u64,
    /// The bytes of all segment files.
    size: u64,
    /// The bytes that were undelivered when they were last counted, and the head at that time.
    backlog: (u64, u64),
    /// The bytes that the writer is waiting to append.
    wanted: u64,
    /// The bytes of `max_size` that only triggers' outputs may use.
    reserved: u64,
    /// The number of [`SizeWaiver`] guards that are alive.
    size_waivers: usize,
    /// Whether the last append failed for lack of space on the disk.
    disk_full: bool,
    /// Whether the writer is retrying a write that failed.
    is_failing: bool,
    closing: bool,
    writer: Option<JoinHandle<()>>,
}

impl SharedJournal {
    fn max_size(&self) -> u64 {
        self.max_size.load(Relaxed)
    }

    /// The size at which the writer starts a new segment. Space is given back a segment at a time, so a small
    /// journal has small segments.
    fn segment_size(&self) -> u64 {
        (self.max_size() / 16).min(32 << 20)
    }
}

/// A guard that lets triggers' outputs exceed `max_size`. While one is alive, they do not wait for room.
pub struct SizeWaiver(Journal);

impl Drop for SizeWaiver {
    fn drop(&mut self) {
        self.0.shared.state.lock().size_waivers -= 1;
    }
}

/// How far a reader of the journal is behind.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lag {
    /// The age of the oldest point that the reader has not finished with.
    pub age: std::time::Duration,
    pub bytes: u64,
}

impl Journal {
    /// Opens or creates the journal.
    ///
    /// Offsets below `known_end` were handed out before, and are not used again even if the frames
    /// there are gone.
    pub fn open(
        dir: &Path,
        max_size: u64,
        known_end: u64,
        metrics: JournalMetrics,
        notify: impl Fn(JournalEvent) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let mut recovered = recovery::recover(dir, known_end)?;
        recovered.checkpoints.retain(|_, value| !value.is_empty());
        let size = recovered.segments.iter().map(|segment| segment.size).sum();
        let state = JournalState {
            head: recovered.segments.back().map_or(0, Segment::end).max(known_end),
            segments: recovered.segments,
            size,
            wanted: 0,
            backlog: (0, 0),
            reserved: 0,
            size_waivers: 0,
            disk_full: false,
            is_failing: false,
            closing: false,
            writer: None,
        };
        metrics.size.set(size as i64);
        metrics.max_size.set(max_size as i64);
        let shared = Arc::new(SharedJournal {
            dir: dir.into(),
            max_size: max_size.into(),
            checkpoints: recovered.checkpoints.into(),
            metrics,
            state: Mutex::new(state),
            recent: Mutex::default(),
            disk_writes: AtomicU64::new(0),
            changed: Condvar::new(),
        });
        let (requests, incoming) = mpsc::channel();
        let writer = Writer::new(shared.clone(), Box::new(notify));
        let thread =
            std::thread::Builder::new().name("journal".into()).spawn(move || writer.run(&incoming))?;
        shared.state.lock().writer = Some(thread);
        let journal = Self { shared, requests };
        if recovered.checkpoints_at_risk {
            // The first append starts a new segment, and so writes all checkpoints again.
            drop(journal.settled());
        }
        Ok(journal)
    }

    /// Queues a source's frame for the writer. Callers bound memory by limiting how many sync
    /// acknowledgements they have outstanding.
    pub fn append(&self, pending: PendingFrame) -> SyncAck {
        self.request(WriterRequest::Append, pending)
    }

    /// Queues a frame that triggers have derived from frames in the journal. The frame may use the reserved
    /// space, and no later frame overtakes it.
    pub fn append_derived(&self, pending: PendingFrame) -> SyncAck {
        self.request(WriterRequest::AppendDerived, pending)
    }

    /// Lets triggers' outputs exceed `max_size` until the guard is dropped. Use this when waiting could make
    /// no room, or would hold up a reload or a stop.
    pub fn waive_size_for_outputs(&self) -> SizeWaiver {
        self.shared.state.lock().size_waivers += 1;
        self.send_to_writer(WriterRequest::TryAgain);
        SizeWaiver(self.clone())
    }

    fn send_to_writer(&self, request: WriterRequest) {
        // Sending fails only once the journal has closed.
        let _ = self.requests.send(request);
    }

    fn request(&self, kind: fn(Append) -> WriterRequest, pending: PendingFrame) -> SyncAck {
        let (synced, sync_ack) = oneshot::channel();
        self.send_to_writer(kind(Append { pending, synced }));
        sync_ack
    }

    /// Sets the size limit. The sources leave `reserved` bytes of `max_size` to [`Self::append_derived`].
    pub fn set_size(&self, max_size: u64, reserved: u64) {
        self.shared.max_size.store(max_size, Relaxed);
        self.shared.metrics.max_size.set(max_size as i64);
        self.shared.state.lock().reserved = reserved;
        self.send_to_writer(WriterRequest::TryAgain);
    }

    /// Returns an acknowledgement that resolves once all frames queued so far are synced.
    pub fn settled(&self) -> SyncAck {
        self.append(PendingFrame::only_checkpoints(Checkpoints::new()))
    }

    /// Returns the sources' checkpoints as of the head.
    pub fn checkpoints(&self) -> Checkpoints {
        self.shared.checkpoints.lock().clone()
    }

    /// Returns an offset such that all frames before it were written before `time`. The result is never below
    /// [`Self::whole_from`].
    pub fn offset_before(&self, time: SystemTime) -> u64 {
        let state = self.shared.state.lock();
        // A file's time can be rounded down.
        let is_late_enough = |segment: &&Segment| segment.last_written + Duration::from_secs(2) >= time;
        let offset = state.segments.iter().find(is_late_enough).map_or(state.head, |segment| segment.base);
        drop(state);
        offset.max(self.whole_from())
    }

    /// The offset from which on nothing has been removed.
    pub fn whole_from(&self) -> u64 {
        let state = self.shared.state.lock();
        let whole = state.segments.iter().rev().take_while(|segment| !segment.is_compacted);
        whole.last().map_or(state.head, |segment| segment.base)
    }

    /// Returns the disk space that the frames from `offset` on take.
    pub fn size_from(&self, offset: u64) -> u64 {
        let state = self.shared.state.lock();
        let later = state.segments.iter().rev().take_while(|segment| segment.end() > offset);
        later.map(|segment| segment.size.min(segment.end() - offset)).sum()
    }

    /// The offset after the last synced frame.
    pub fn head(&self) -> u64 {
        self.shared.state.lock().head
    }

    /// The offset of the oldest frame that is still kept.
    pub fn floor(&self) -> u64 {
        let state = self.shared.state.lock();
        state.segments.front().map_or(state.head, |segment| segment.base)
    }

    pub fn reader(&self) -> JournalReader {
        JournalReader::new(self.shared.clone())
    }

    /// Returns the segments that can be removed or compacted: all but the newest, oldest first.
    pub fn sealed(&self) -> Vec<Segment> {
        let state = self.shared.state.lock();
        state.segments.iter().take(state.segments.len().saturating_sub(1)).copied().collect()
    }

    /// The most bytes that input which can wait should append at once.
    pub fn max_bulk_len(&self) -> usize {
        (self.shared.max_size() / 16).min(4 << 20) as usize
    }

    /// Whether a checkpoint has this key, as of the head.
    pub fn has_checkpoint(&self, key: &str) -> bool {
        self.shared.checkpoints.lock().contains_key(key)
    }

    /// The bytes that the journal has written to the disk since it was opened.
    pub fn disk_writes(&self) -> u64 {
        self.shared.disk_writes.load(Relaxed)
    }

    /// The offset at which the newest segment begins. Only frames before it can be removed.
    pub fn sealed_end(&self) -> u64 {
        self.shared.state.lock().segments.back().map_or(0, |newest| newest.base)
    }

    /// Records how many bytes were undelivered when the journal ended at `head`.
    pub fn set_backlog(&self, bytes: u64, head: u64) {
        self.shared.state.lock().backlog = (bytes, head);
    }

    /// Whether undelivered points may fill more than half of `max_size`. Input that can wait should do so
    /// then.
    pub fn is_backlog_over_half(&self) -> bool {
        let state = self.shared.state.lock();
        let (bytes, counted_at) = state.backlog;
        bytes + state.head.saturating_sub(counted_at) > self.shared.max_size() / 2
    }

    /// Whether the next appends would not fit within `max_size`.
    pub fn is_full(&self) -> bool {
        let state = self.shared.state.lock();
        state.size + state.reserved + state.wanted.max(self.shared.segment_size()) > self.shared.max_size()
    }

    /// Whether appends wait for a disk that fails.
    pub fn is_failing(&self) -> bool {
        self.shared.state.lock().is_failing
    }

    /// Whether the last append failed for lack of space on the disk.
    pub fn is_disk_full(&self) -> bool {
        self.shared.state.lock().disk_full
    }

    /// Removes the oldest of the sealed segments.
    pub fn remove(&self, segment: Segment) -> io::Result<()> {
        remove_file(&segment.path(&self.shared.dir))?;
        self.change_segments(|segments| segments.retain(|kept| kept.base != segment.base));
        Ok(())
    }

    /// Begins a smaller copy of a sealed segment. Only one compaction can be under way at a time.
    pub fn begin_compaction(&self, segment: Segment) -> io::Result<Compaction> {
        Compaction::begin(&self.shared.dir, segment)
    }

    /// Replaces a segment with its compacted copy, and returns that.
    pub fn finish_compaction(&self, mut compaction: Compaction) -> io::Result<Segment> {
        let former = compaction.segment;
        let compacted = compaction.finish()?;
        let mut is_absorbed = false;
        self.change_segments(|segments| {
            let place = segments.partition_point(|segment| segment.base < former.base);
            let before = place.checked_sub(1).and_then(|before| segments.get_mut(before));
            // An empty file only records that nothing is missing. A compacted segment before it can record
            // that too, by covering its offsets.
            if let Some(before) = before
                && before.is_compacted
                && compacted.size == 0
            {
                before.len = compacted.end() - before.base;
                segments.remove(place);
                is_absorbed = true;
            } else if let Some(segment) = segments.get_mut(place) {
                *segment = compacted;
            }
        });
        if !former.is_compacted {
            remove_file(&former.path(&self.shared.dir))?;
        }
        if is_absorbed {
            remove_file(&compacted.path(&self.shared.dir))?;
        }
        Ok(compacted)
    }

    /// Applies a change that makes room, updates the size, and wakes the writer.
    fn change_segments(&self, change: impl FnOnce(&mut VecDeque<Segment>)) {
        let mut state = self.shared.state.lock();
        change(&mut state.segments);
        state.size = state.segments.iter().map(|segment| segment.size).sum();
        state.disk_full = false;
        self.shared.metrics.size.set(state.size as i64);
        self.shared.changed.notify_all();
        self.send_to_writer(WriterRequest::TryAgain);
    }

    /// Stops the writer, after it has written the queued frames for which it need not wait for room.
    pub fn close(&self) {
        let writer = {
            let mut state = self.shared.state.lock();
            state.closing = true;
            state.writer.take()
        };
        self.shared.changed.notify_all();
        self.send_to_writer(WriterRequest::Close);
        if let Some(writer) = writer {
            // A panic of the writer is not passed on.
            let _ = writer.join();
        }
    }
}

/// Removes a file. A file that is already gone is no error.
fn remove_file(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
