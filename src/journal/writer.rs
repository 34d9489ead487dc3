//! The thread that appends frames and syncs them in groups.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tracing::{error, info};

use super::segment::{self, Segment};
use super::{Draft, Event, Shared};

const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(super) type Append = (Draft, oneshot::Sender<()>);

pub(super) enum Request {
    Append(Append),
    AppendDerived(Append),
    /// There may be more room.
    TryAgain,
    Close,
}

/// The journal closed while a write was waiting.
struct Closed;

pub(super) struct Writer {
    shared: Arc<Shared>,
    notify: Box<dyn Fn(Event) + Send>,
    /// The segment being written, and its length as of the last sync.
    active: Option<(File, u64)>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, notify: Box<dyn Fn(Event) + Send>) -> Self {
        Self { shared, notify, active: None }
    }

    pub fn run(mut self, requests: &mpsc::Receiver<Request>) {
        let (mut waiting, mut derived) = (VecDeque::new(), VecDeque::new());
        let (mut open, mut is_idle) = (true, true);
        while open || !is_idle {
            let first = is_idle.then(|| requests.recv().unwrap_or(Request::Close));
            for request in first.into_iter().chain(requests.try_iter()) {
                match request {
                    Request::Append(append) => waiting.push_back(append),
                    Request::AppendDerived(append) => derived.push_back(append),
                    Request::TryAgain => {}
                    Request::Close => open = false,
                }
            }
            let mut bytes = 0;
            let (mut group, receipts): (Vec<_>, Vec<_>) = std::iter::from_fn(|| {
                let fits = |(draft, _): &mut Append| self.has_room(bytes + draft.len());
                let next = (bytes < self.shared.segment_size())
                    .then(|| derived.pop_front().or_else(|| waiting.pop_front_if(fits)))??;
                bytes += next.0.len();
                Some(next)
            })
            .unzip();
            is_idle = group.is_empty();
            if !is_idle && self.commit(&mut group).is_err() {
                return;
            }
            for synced in receipts {
                let _source_gone = synced.send(());
            }
        }
    }

    fn commit(&mut self, group: &mut Vec<Draft>) -> Result<(), Closed> {
        self.active.take_if(|(_, len)| *len >= self.shared.segment_size());
        let starts_segment = self.active.is_none();
        if starts_segment {
            group.insert(0, Draft::only_marks(self.shared.marks.lock().clone()));
        }
        let bytes: u64 = group.iter().map(Draft::len).sum();
        let head = self.shared.state.lock().head;
        self.write_until_synced(group, head)?;
        for draft in group {
            let mut marks = self.shared.marks.lock();
            for (key, value) in std::mem::take(&mut draft.marks) {
                if value.is_empty() {
                    marks.remove(&key)
                } else {
                    marks.insert(key, value)
                };
            }
        }

        let mut state = self.shared.state.lock();
        let now = SystemTime::now();
        if starts_segment {
            state.segments.push_back(Segment { base: head, len: 0, last_written: now });
        }
        if let Some(segment) = state.segments.back_mut() {
            segment.len += bytes;
            segment.last_written = now;
        }
        state.head += bytes;
        state.size += bytes;
        (state.disk_full, state.is_failing) = (false, false);
        self.shared.metrics.size.set(state.size as i64);
        drop(state);
        (self.notify)(Event::Synced);
        Ok(())
    }

    /// With nothing left to remove, one oversized frame may pass `max_size`.
    fn has_room(&self, bytes: u64) -> bool {
        let starts_segment = self.active.as_ref().is_none_or(|(_, len)| *len >= self.shared.segment_size());
        let bytes = bytes
            + if starts_segment { Draft::only_marks(self.shared.marks.lock().clone()).len() } else { 0 };
        let mut state = self.shared.state.lock();
        let has_room =
            state.size + state.reserved + bytes <= self.shared.max_size() || state.segments.len() <= 1;
        state.wanted = if has_room { 0 } else { bytes };
        drop(state);
        if !has_room {
            (self.notify)(Event::Full);
        }
        has_room
    }

    /// A failed sync leaves the pages in doubt, so each attempt writes the whole group again.
    fn write_until_synced(&mut self, group: &mut [Draft], head: u64) -> Result<(), Closed> {
        let starts_segment = self.active.is_none();
        let mut failed = false;
        while let Err(cause) = self.write(group, head, starts_segment) {
            // After a crash, frames that are only in the page cache would pass for synced.
            let _written_again_anyway = self.active.as_ref().map(|(file, len)| file.set_len(*len));
            self.shared.metrics.write_errors.inc();
            self.shared.metrics.write_error.set(&cause.to_string());
            if !std::mem::replace(&mut failed, true) {
                error!(dir = %self.shared.dir.display(), %cause, "cannot write the journal; sources wait until it works again");
            }
            let mut state = self.shared.state.lock();
            state.is_failing = true;
            if state.closing {
                return Err(Closed);
            }
            if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                state.disk_full = true;
                (self.notify)(Event::Full);
            }
            self.shared.changed.wait_for(&mut state, RETRY_DELAY);
        }
        if failed {
            self.shared.metrics.write_error.clear();
            info!("the journal can be written again");
        }
        Ok(())
    }

    fn write(&mut self, group: &mut [Draft], head: u64, starts_segment: bool) -> io::Result<()> {
        let (file, len) = match &mut self.active {
            Some(active) => active,
            None => self.active.insert((File::create(segment::path(&self.shared.dir, head))?, 0)),
        };
        let mut written = 0;
        for draft in group {
            file.write_all_at(draft.placed_at(head + written, written > 0), *len + written)?;
            written += draft.len();
        }
        file.sync_data()?;
        if starts_segment {
            segment::sync_dir(&self.shared.dir)?;
        }
        *len += written;
        Ok(())
    }
}
