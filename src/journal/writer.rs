//! The thread that appends frames and syncs them in groups.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tracing::{error, info};

use super::segment::{self, Segment};
use super::{JournalEvent, PendingFrame, SharedJournal};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// The least that a sync writes to the disk.
const PAGE_LEN: u64 = 4096;

/// A frame to write, and the sender of its sync acknowledgement.
pub(super) struct Append {
    pub pending: PendingFrame,
    pub synced: oneshot::Sender<()>,
}

/// A message to the writer thread.
pub(super) enum WriterRequest {
    /// Appends a source's frame.
    Append(Append),
    /// Appends a frame that triggers have derived from other frames.
    AppendDerived(Append),
    /// Wakes the writer, because there may be more room.
    TryAgain,
    Close,
}

/// The error for a write that was still waiting when the journal closed.
struct WriteAborted;

/// The frames that wait to be written, each with its number in the order of arrival.
#[derive(Default)]
struct AppendQueue {
    from_sources: VecDeque<(u64, Append)>,
    derived: VecDeque<(u64, Append)>,
    /// How many frames have arrived so far.
    arrivals: u64,
}

impl AppendQueue {
    fn push(&mut self, append: Append, is_derived: bool) {
        self.arrivals += 1;
        let queue = if is_derived { &mut self.derived } else { &mut self.from_sources };
        queue.push_back((self.arrivals, append));
    }

    /// Takes the next frame that has room. Frames go in their order of arrival, but a derived frame overtakes
    /// a source's frame that has no room.
    ///
    /// `has_room` takes a frame's length, and whether the frame is derived.
    fn pop(&mut self, has_room: impl Fn(u64, bool) -> bool) -> Option<Append> {
        let first_derived = self.derived.front().map_or(u64::MAX, |(number, _)| *number);
        let from_a_source = self.from_sources.pop_front_if(|(number, append)| {
            *number < first_derived && has_room(append.pending.len(), false)
        });
        let next = from_a_source
            .or_else(|| self.derived.pop_front_if(|(_, append)| has_room(append.pending.len(), true)));
        next.map(|(_, append)| append)
    }
}

/// The state of the writer thread.
pub(super) struct Writer {
    shared: Arc<SharedJournal>,
    notify: Box<dyn Fn(JournalEvent) + Send>,
    /// The segment being written, and its length as of the last sync.
    active: Option<(File, u64)>,
    /// The length of the frame of checkpoints with which that segment starts.
    checkpoints_len: u64,
}

impl Writer {
    pub fn new(shared: Arc<SharedJournal>, notify: Box<dyn Fn(JournalEvent) + Send>) -> Self {
        Self { shared, notify, active: None, checkpoints_len: 0 }
    }

    /// Serves requests until the journal closes.
    pub fn run(mut self, requests: &mpsc::Receiver<WriterRequest>) {
        let mut waiting = AppendQueue::default();
        let mut open = true;
        let mut is_idle = true;
        while open || !is_idle {
            // The thread blocks for a request only if the last round had nothing to write.
            let first = is_idle.then(|| requests.recv().unwrap_or(WriterRequest::Close));
            for request in first.into_iter().chain(requests.try_iter()) {
                match request {
                    WriterRequest::Append(append) => waiting.push(append, false),
                    WriterRequest::AppendDerived(append) => waiting.push(append, true),
                    WriterRequest::TryAgain => {}
                    WriterRequest::Close => open = false,
                }
            }
            let (mut group, sync_acks) = self.take_group(&mut waiting);
            is_idle = group.is_empty();
            if !is_idle && self.commit(&mut group).is_err() {
                return;
            }
            for synced in sync_acks {
                // The source may have gone meanwhile.
                let _ = synced.send(());
            }
        }
    }

    /// Takes the frames for one sync, and the senders of their acknowledgements. The group ends when it
    /// reaches the size of a segment, or when no waiting frame has room.
    fn take_group(&self, waiting: &mut AppendQueue) -> (Vec<PendingFrame>, Vec<oneshot::Sender<()>>) {
        let mut group = Vec::new();
        let mut sync_acks = Vec::new();
        let mut bytes = 0;
        while bytes < self.shared.segment_size()
            && let Some(append) = waiting.pop(|len, is_derived| self.has_room(bytes + len, is_derived))
        {
            bytes += append.pending.len();
            group.push(append.pending);
            sync_acks.push(append.synced);
        }
        (group, sync_acks)
    }

    /// Whether a segment of this length is full. One that starts with many checkpoints may grow to twice
    /// their length, or each write would start a segment and repeat them all.
    fn is_full(&self, len: u64) -> bool {
        len >= self.shared.segment_size().max(2 * self.checkpoints_len)
    }

    /// Closes the active segment if it is full or its file was deleted, so that the next write starts a new
    /// one.
    fn close_segment_if_needed(&mut self) {
        let Some((file, len)) = &self.active else { return };
        if self.is_full(*len) {
            self.active = None;
        } else if file.metadata().is_ok_and(|metadata| metadata.nlink() == 0) {
            self.active = None;
            error!(
                dir = %self.shared.dir.display(),
                "the journal's newest file was deleted, and its undelivered points with it; if data_dir is gone, start afterwrite again"
            );
        }
    }

    /// Writes and syncs a group of frames, and then publishes their checkpoints and the new head.
    fn commit(&mut self, group: &mut Vec<PendingFrame>) -> Result<(), WriteAborted> {
        self.close_segment_if_needed();
        let starts_segment = self.active.is_none();
        if starts_segment {
            let checkpoints = PendingFrame::only_checkpoints(self.shared.checkpoints.lock().clone());
            self.checkpoints_len = checkpoints.len();
            group.insert(0, checkpoints);
        }
        let bytes: u64 = group.iter().map(PendingFrame::len).sum();
        let head = self.shared.state.lock().head;
        self.write_until_synced(group, head)?;
        self.shared.disk_writes.fetch_add(bytes.next_multiple_of(PAGE_LEN), Relaxed);
        for pending in group.iter_mut() {
            let mut checkpoints = self.shared.checkpoints.lock();
            for (key, value) in std::mem::take(&mut pending.checkpoints) {
                if value.is_empty() {
                    checkpoints.remove(&key);
                } else {
                    checkpoints.insert(key, value);
                }
            }
        }

        let mut state = self.shared.state.lock();
        let now = SystemTime::now();
        if starts_segment {
            state.segments.push_back(Segment {
                base: head,
                len: 0,
                size: 0,
                is_compacted: false,
                last_written: now,
            });
        }
        if let Some(segment) = state.segments.back_mut() {
            segment.len += bytes;
            segment.size += bytes;
            segment.last_written = now;
        }
        state.head += bytes;
        state.size += bytes;
        state.disk_full = false;
        state.is_failing = false;
        self.shared.metrics.size.set(state.size as i64);
        // A reader that skips a run must not come past the head, nor find the head moved and the run missing.
        let mut recent = self.shared.recent.lock();
        let mut offset = head;
        for pending in group {
            if !pending.is_for_stages {
                recent.add_without_input(offset..offset + pending.len());
            }
            offset += pending.len();
        }
        drop(state);
        drop(recent);
        (self.notify)(JournalEvent::Synced);
        Ok(())
    }

    /// Whether `bytes` more may be written. If not, reports that the journal is full.
    ///
    /// The journal may exceed `max_size` for a frame that is longer than half of it, when no segment is left
    /// to remove, and for derived frames while the size is waived.
    fn has_room(&self, mut bytes: u64, is_derived: bool) -> bool {
        let starts_segment = self.active.as_ref().is_none_or(|(_, len)| self.is_full(*len));
        if starts_segment {
            // A segment starts with a frame that holds all checkpoints.
            bytes += PendingFrame::only_checkpoints(self.shared.checkpoints.lock().clone()).len();
        }
        let mut state = self.shared.state.lock();
        let bytes = bytes.min(self.shared.max_size() / 2);
        let reserved = if is_derived { 0 } else { state.reserved };
        let has_room = state.size + reserved + bytes <= self.shared.max_size()
            || state.segments.back().is_none_or(|newest| newest.size == state.size)
            || (is_derived && state.size_waivers > 0);
        state.wanted = if has_room { 0 } else { bytes };
        drop(state);
        if !has_room {
            (self.notify)(JournalEvent::Full);
        }
        has_room
    }

    /// Writes and syncs a group, and retries until that works or the journal closes. A failed sync leaves the
    /// pages in doubt, so each attempt writes the whole group again.
    fn write_until_synced(&mut self, group: &mut [PendingFrame], head: u64) -> Result<(), WriteAborted> {
        let starts_segment = self.active.is_none();
        let mut failed = false;
        while let Err(cause) = self.write(group, head, starts_segment) {
            // Cuts the failed write off: after a crash, frames that are only in the page cache would pass for
            // synced. If that fails too, the group is written again anyway.
            if let Some((file, len)) = &self.active {
                let _ = file.set_len(*len);
            }
            self.shared.metrics.write_errors.inc();
            self.shared.metrics.write_error.set(&cause.to_string());
            if !failed {
                failed = true;
                let advice = (cause.kind() == io::ErrorKind::NotFound)
                    .then_some("its folder was deleted or moved; put it back, or start afterwrite again");
                error!(dir = %self.shared.dir.display(), %cause, advice, "cannot write the journal; sources wait until it works again");
            }
            let mut state = self.shared.state.lock();
            state.is_failing = true;
            if state.closing {
                return Err(WriteAborted);
            }
            if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                state.disk_full = true;
                (self.notify)(JournalEvent::Full);
            }
            self.shared.changed.wait_for(&mut state, RETRY_DELAY);
        }
        if failed {
            self.shared.metrics.write_error.clear();
            info!("the journal can be written again");
        }
        Ok(())
    }

    /// Makes one attempt to write and sync a group at `head`.
    fn write(&mut self, group: &mut [PendingFrame], head: u64, starts_segment: bool) -> io::Result<()> {
        let (file, len) = match &mut self.active {
            Some(active) => active,
            None => self.active.insert((File::create(segment::path(&self.shared.dir, head))?, 0)),
        };
        let mut written = 0;
        for pending in group {
            file.write_all_at(pending.placed_at(head + written, written > 0), *len + written)?;
            written += pending.len();
        }
        file.sync_data()?;
        if starts_segment {
            segment::sync_dir(&self.shared.dir)?;
        }
        *len += written;
        Ok(())
    }
}
