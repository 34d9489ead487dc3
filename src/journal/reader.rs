//! Reads frames by offset, and passes over damage.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tracing::error;

use super::compacted::{self, Lookup};
use super::frame::{self, Frame, HEADER_LEN, Header};
use super::{Segment, SharedJournal};

/// How many reads are cached, for readers that pause within a frame or follow each other closely.
const CACHED_READS: usize = 4;
/// The most bytes of batches in a cached frame. A read with a longer one is kept only until the next.
const MAX_CACHED_LEN: usize = 1 << 20;

/// The result of reading the journal at an offset.
#[derive(Debug)]
pub enum ReadResult {
    Frame(Arc<Frame>),
    /// Reading goes on at this offset. The bytes before it are either not needed, or damaged and already
    /// reported.
    SkipTo(u64),
    /// There is no frame yet, because the offset is the head.
    Nothing,
}

/// Reads synced frames at any offset.
pub struct JournalReader {
    shared: Arc<SharedJournal>,
    /// The segment that was read last, and its file.
    open: Option<(Segment, File)>,
    /// The latest reads, newest first. Each is one frame, or the frames of one block of a compacted segment.
    cached_reads: VecDeque<Vec<Arc<Frame>>>,
    /// Maps the start of each damaged range to its end, so that the range is searched and reported only once.
    damage: BTreeMap<u64, u64>,
    /// Whether retention keeps the frames that this reader has yet to read. If so, a missing segment is
    /// damage.
    is_retained: bool,
}

impl JournalReader {
    pub(super) fn new(shared: Arc<SharedJournal>) -> Self {
        Self { shared, open: None, cached_reads: VecDeque::new(), damage: BTreeMap::new(), is_retained: true }
    }

    /// Reads as [`Self::read`] does, but may skip frames that no stage takes.
    pub fn read_for_stages(&mut self, offset: u64) -> io::Result<ReadResult> {
        let end_of_run = self.shared.recent.lock().end_of_run(offset);
        end_of_run.map_or_else(|| self.read(offset), |end| Ok(ReadResult::SkipTo(end)))
    }

    /// Reads the frame at `offset`, or says where to go on if there is none.
    pub fn read(&mut self, offset: u64) -> io::Result<ReadResult> {
        if let Some(found) = self.find_cached(offset) {
            return Ok(found);
        }
        if let Some(end) = self.damage.get(&offset) {
            return Ok(ReadResult::SkipTo(*end));
        }
        self.cached_reads
            .retain(|frames| frames.iter().all(|frame| frame.batch_bytes().len() <= MAX_CACHED_LEN));
        let (head, segment) = self.locate(offset);
        if offset >= head {
            return Ok(ReadResult::Nothing);
        }
        let Some(segment) = segment.filter(|segment| segment.base <= offset) else {
            return Ok(self.skip(offset, segment.map_or(head, |segment| segment.base), None));
        };
        if !segment.is_compacted
            && let Some(frame) = self.shared.recent.lock().get(offset)
        {
            return Ok(ReadResult::Frame(frame));
        }
        let next_intact = match self.look_up(&segment, offset) {
            Ok(Lookup::Frames(frames)) => {
                let frames = Vec::from_iter(frames.into_iter().map(Arc::new));
                if !segment.is_compacted
                    && let [frame] = frames.as_slice()
                {
                    self.shared.recent.lock().keep(frame, head);
                }
                let found = find_among(&frames, offset).unwrap_or(ReadResult::SkipTo(segment.end()));
                self.cached_reads.truncate(CACHED_READS - 1);
                self.cached_reads.push_front(frames);
                return Ok(found);
            }
            Ok(Lookup::End) => return Ok(ReadResult::SkipTo(segment.end())),
            Ok(Lookup::Damaged(next)) => next,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                if !self.locate(offset).1.is_some_and(|now| is_same_file(&now, &segment)) {
                    // The segment was compacted or removed just now.
                    return self.read(offset);
                }
                None
            }
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            Err(error) => return Err(error),
        };
        Ok(self.skip(offset, next_intact.unwrap_or(segment.end()), Some(&segment)))
    }

    /// Answers from a cached read that covers `offset`, and makes that read the newest.
    fn find_cached(&mut self, offset: u64) -> Option<ReadResult> {
        let covers = |frames: &Vec<Arc<Frame>>| {
            frames
                .first()
                .zip(frames.last())
                .is_some_and(|(first, last)| (first.offset..=last.offset).contains(&offset))
        };
        let frames = self.cached_reads.remove(self.cached_reads.iter().position(covers)?)?;
        let found = find_among(&frames, offset);
        self.cached_reads.push_front(frames);
        found
    }

    /// Returns the head, and the first segment that ends after `offset`.
    fn locate(&self, offset: u64) -> (u64, Option<Segment>) {
        let state = self.shared.state.lock();
        let index = state.segments.partition_point(|segment| segment.end() <= offset);
        (state.head, state.segments.get(index).copied())
    }

    /// Looks for the frame at `offset` in a segment of either format.
    fn look_up(&mut self, segment: &Segment, offset: u64) -> io::Result<Lookup> {
        if segment.is_compacted {
            return compacted::look_up(self.file(segment)?, offset);
        }
        match self.read_frame(segment, offset) {
            Ok(Some(frame)) => Ok(Lookup::Frames(vec![frame])),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            Ok(None) | Err(_) => self.find_intact(segment, offset + 1).map(Lookup::Damaged),
        }
    }

    /// Returns the frames that start in a range, for a reader that retention does not wait for. Frames that
    /// are removed meanwhile are passed over.
    pub fn frames(mut self, mut range: Range<u64>) -> impl Iterator<Item = io::Result<Arc<Frame>>> {
        self.is_retained = false;
        std::iter::from_fn(move || {
            while range.start < range.end {
                match self.read(range.start) {
                    Ok(ReadResult::Frame(frame)) => {
                        range.start = frame.end();
                        return Some(Ok(frame));
                    }
                    Ok(ReadResult::SkipTo(next)) => range.start = next,
                    Ok(ReadResult::Nothing) => range.start = range.end,
                    Err(cause) => {
                        range.start = range.end;
                        return Some(Err(cause));
                    }
                }
            }
            None
        })
    }

    /// Reads a frame of a segment that is not compacted. Returns `None` if the frame is damaged.
    fn read_frame(&mut self, segment: &Segment, offset: u64) -> io::Result<Option<Frame>> {
        let file = self.file(segment)?;
        let mut header = [0; HEADER_LEN];
        file.read_exact_at(&mut header, offset - segment.base)?;
        let start = offset + HEADER_LEN as u64;
        let fits = |header: &Header| start + header.payload_len as u64 <= segment.end();
        let Some(header) = Header::read(&header, offset).filter(fits) else {
            return Ok(None);
        };
        let mut payload = vec![0; header.payload_len];
        file.read_exact_at(&mut payload, start - segment.base)?;
        if !header.verifies(&payload) {
            return Ok(None);
        }
        Ok(Frame::new(offset, &payload).ok())
    }

    /// Returns the offset of the segment's first intact frame at or after `from`.
    fn find_intact(&mut self, segment: &Segment, from: u64) -> io::Result<Option<u64>> {
        let mut file = self.file(segment)?;
        let mut rest = Vec::new();
        file.seek(SeekFrom::Start(from - segment.base))?;
        file.take(segment.end() - from).read_to_end(&mut rest)?;
        Ok(frame::find_intact(&rest, from).map(|distance| from + distance as u64))
    }

    /// Returns the segment's file, and opens it unless it is open already.
    fn file(&mut self, segment: &Segment) -> io::Result<&File> {
        let open = match self.open.take() {
            Some(open) if is_same_file(&open.0, segment) => open,
            _ => (*segment, File::open(segment.path(&self.shared.dir))?),
        };
        Ok(&self.open.insert(open).1)
    }

    /// Passes over a damaged or missing range. Reports the range, unless retention was free to remove it.
    fn skip(&mut self, from: u64, to: u64, segment: Option<&Segment>) -> ReadResult {
        let dir = &self.shared.dir;
        let file = segment.map_or(dir.clone(), |segment| segment.path(dir));
        if !self.is_retained && (segment.is_none() || !file.exists()) {
            return ReadResult::SkipTo(to);
        }
        let offset = from - segment.map_or(0, |segment| segment.base);
        error!(file = %file.display(), offset, bytes = to - from, "part of the journal is damaged or missing, and is passed over; its undelivered points are lost, so check the disk, or that the whole data_dir was restored");
        self.shared.metrics.damaged_bytes.inc_by(to - from);
        self.damage.insert(from, to);
        ReadResult::SkipTo(to)
    }
}

/// Finds the frame at `offset` among frames in their order, or else the offset of the next one.
fn find_among(frames: &[Arc<Frame>], offset: u64) -> Option<ReadResult> {
    let frame = frames.get(frames.partition_point(|frame| frame.offset < offset))?;
    Some(if frame.offset == offset {
        ReadResult::Frame(frame.clone())
    } else {
        ReadResult::SkipTo(frame.offset)
    })
}

/// Whether two descriptions of a segment refer to the same file. The size counts only for compacted segments:
/// the newest segment grows in its file, while compacting a segment again replaces the file.
fn is_same_file(a: &Segment, b: &Segment) -> bool {
    (a.base, a.is_compacted) == (b.base, b.is_compacted) && (!a.is_compacted || a.size == b.size)
}
