//! Reads the entries of one WAL file, open or closed, and keeps "not written yet" apart from "damaged".
//!
//! A position is an offset in the stream of entries, always at an entry's end. Unlike a file offset,
//! it survives IoTDB's repair after a crash.

use std::io::{self, Read, Seek};
use std::ops::ControlFlow;

use super::entry::{self, DatabaseOf, EntryError, MAX_ENTRY_LEN, WalEntry};
use super::segments::{END_MARKER, EntryStream, Framing, SegmentStart, StreamStop};
use super::trailer::Trailer;
use crate::model::Batches;

/// After this many bytes a pass ends between two segments, so that other nodes get their turn.
const TURN_LEN: u64 = 4 << 20;
/// An unfinished entry above this size is tried again only when the file has grown by half of it.
const LARGE_ENTRY_LEN: u64 = 1 << 20;

/// How likely a file is to change. This decides whether odd bytes are waited out or reported as damage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileState {
    /// The file was written to a moment ago. Its trailer may be half written, or be a text value that
    /// looks like one.
    Growing,
    /// The file is the newest, but is not being written to now.
    Quiet,
    /// A later file exists, so this one is final.
    Rolled,
}

/// Why a call of [`LogReader::read`] has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadOutcome {
    /// There is more to read now.
    Paused,
    /// There is nothing more until the file or its state changes.
    Waiting,
    /// The file is read to its end.
    Ended,
}

/// An entry or a damaged stretch, as the reader passes it to its callback.
pub enum LogItem<'a> {
    /// A decoded entry. `position` is the stream offset of its end.
    Entry { entry: WalEntry, bytes: &'a [u8], batches: &'a Batches, position: u64 },
    /// Bytes that cannot be read. `offset` is in the file: the start of the entry in V1, and otherwise the
    /// start of its segment.
    Damage { offset: u64, cause: String },
}

/// Reads one WAL file in passes, each of which resumes where the last one ended.
#[derive(Debug, Default)]
pub struct LogReader {
    /// The stream offset of the next entry.
    position: u64,
    /// The file's framing, and the segment at which the next pass starts. `None` until the head is read.
    resume_at: Option<(Framing, SegmentStart)>,
    /// Set from damage to the next good entry, so that one stretch is reported once.
    in_damage: bool,
    /// The length that a growing file must reach before a large unfinished entry is tried again.
    retry_at_len: u64,
}

impl LogReader {
    /// Creates a reader that resumes at a stream offset.
    pub fn at(position: u64) -> Self {
        Self { position, ..Self::default() }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Returns roughly how many bytes of the file are read.
    pub fn file_offset(&self) -> u64 {
        self.resume_at.map_or(0, |(_, segment)| segment.file)
    }

    /// Reads on from the position, within the file's first `len` bytes. Passes each entry and each damaged
    /// stretch to `on_item`, which can pause the reading after either.
    pub fn read(
        &mut self,
        mut file: impl Read + Seek,
        len: u64,
        state: FileState,
        database_of: &mut DatabaseOf<'_>,
        on_item: &mut dyn FnMut(LogItem<'_>) -> ControlFlow<()>,
    ) -> io::Result<ReadOutcome> {
        if state == FileState::Growing && len < self.retry_at_len {
            return Ok(ReadOutcome::Waiting);
        }
        let (framing, segment) = match self.resume_at {
            Some(resume_at) => resume_at,
            None => match read_framing(&mut file, len, state, on_item)? {
                ControlFlow::Continue(framing) => *self.resume_at.insert((framing, framing.start())),
                ControlFlow::Break(outcome) => return Ok(outcome),
            },
        };
        let stream = EntryStream::new(file, len, framing, segment);
        let mut pass = FilePass { reader: self, stream, state, trailer: None, on_item, wants_pause: false };
        let outcome = pass.run(database_of);
        let FilePass { stream, .. } = pass;
        let unfinished = stream.from(self.position).len() as u64;
        let is_large = matches!(outcome, Ok(ReadOutcome::Waiting)) && unfinished > LARGE_ENTRY_LEN;
        self.retry_at_len = if is_large { len + unfinished / 2 } else { 0 };
        match outcome {
            Ok(_) => self.resume_at = Some((framing, stream.segment_start_of(self.position))),
            // Repair has just cut the file.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(ReadOutcome::Waiting),
            Err(_) => {}
        }
        outcome
    }
}

/// Reads a file's head, and returns its framing. Breaks with the outcome of the pass if the head is
/// incomplete or damaged.
fn read_framing(
    file: &mut (impl Read + Seek),
    len: u64,
    state: FileState,
    on_item: &mut dyn FnMut(LogItem<'_>) -> ControlFlow<()>,
) -> io::Result<ControlFlow<ReadOutcome, Framing>> {
    let mut head = Vec::new();
    file.rewind()?;
    file.by_ref().take(len.min(6)).read_to_end(&mut head)?;
    let cause = match Framing::of(&head) {
        Ok(Some(framing)) => return Ok(ControlFlow::Continue(framing)),
        // After a power loss a new file may hold zeros until IoTDB repairs it.
        _ if state != FileState::Rolled && head.iter().all(|byte| *byte == 0) => {
            return Ok(ControlFlow::Break(ReadOutcome::Waiting));
        }
        Ok(None) if state != FileState::Rolled => return Ok(ControlFlow::Break(ReadOutcome::Waiting)),
        Ok(None) if len == 0 => return Ok(ControlFlow::Break(ReadOutcome::Ended)),
        Ok(None) => "the file ends within its head".into(),
        Err(cause) => cause,
    };
    // The file ends here, whether or not the callback asks for a pause.
    let _ = on_item(LogItem::Damage { offset: 0, cause });
    Ok(ControlFlow::Break(ReadOutcome::Ended))
}

/// The state of one call of [`LogReader::read`]. Its methods return an outcome to end the pass, or `None` to
/// go on.
struct FilePass<'a, R> {
    reader: &'a mut LogReader,
    stream: EntryStream<R>,
    state: FileState,
    /// Caches the file's trailer, or that it has none. It is looked for only when something is amiss.
    trailer: Option<Option<Trailer>>,
    on_item: &'a mut dyn FnMut(LogItem<'_>) -> ControlFlow<()>,
    /// Whether `on_item` has asked for a pause after damage.
    wants_pause: bool,
}

impl<R: Read + Seek> FilePass<'_, R> {
    /// Decodes entries until the pass has an outcome.
    fn run(&mut self, database_of: &mut DatabaseOf<'_>) -> io::Result<ReadOutcome> {
        let turn_end = self.reader.position + TURN_LEN;
        let mut batches = Batches::default();
        let mut known = entry::KnownLists::default();
        loop {
            let bytes = self.stream.from(self.reader.position);
            if self.wants_pause || (bytes.is_empty() && self.reader.position >= turn_end) {
                return Ok(ReadOutcome::Paused);
            }
            batches.clear();
            let outcome =
                match entry::decode(bytes, self.stream.framing, database_of, &mut known, &mut batches) {
                    Ok(entry) => {
                        self.reader.position += entry.len as u64;
                        self.reader.in_damage = false;
                        let bytes = bytes.get(..entry.len).unwrap_or_default();
                        let position = self.reader.position;
                        let flow =
                            (self.on_item)(LogItem::Entry { entry, bytes, batches: &batches, position });
                        // A turn that meets no segment boundary ends between two entries.
                        let is_overdue = position >= turn_end + 7 * TURN_LEN;
                        if flow.is_break() || is_overdue { Some(ReadOutcome::Paused) } else { None }
                    }
                    Err(_) if self.stream.framing == Framing::V1 && bytes.starts_with(&[END_MARKER]) => {
                        self.at_v1_marker()?
                    }
                    Err(EntryError::Short) if bytes.len() <= MAX_ENTRY_LEN => self.read_more()?,
                    Err(EntryError::Short) => {
                        self.skip_entry(format!("an entry is longer than {MAX_ENTRY_LEN} bytes"))?
                    }
                    Err(EntryError::Invalid(cause)) => self.skip_entry(cause)?,
                };
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
        }
    }

    /// Reads segments until the buffered bytes have doubled, so that a long entry is not decoded once for
    /// each of its segments.
    fn read_more(&mut self) -> io::Result<Option<ReadOutcome>> {
        let position = self.reader.position;
        let had = self.stream.from(position).len();
        while self.stream.from(position).len() <= 2 * had {
            match self.stream.extend(position, false)? {
                None => {}
                Some(_) if self.stream.from(position).len() > had => break,
                Some(stop) => return self.at_stop(stop, had > 0),
            }
        }
        Ok(None)
    }

    /// Decides whether a stop of the stream is the file's end, an unfinished write, or damage. `in_entry`
    /// says that a part of an entry is buffered.
    fn at_stop(&mut self, stop: StreamStop, in_entry: bool) -> io::Result<Option<ReadOutcome>> {
        let is_final = self.state == FileState::Rolled;
        let position = self.reader.position;
        match stop {
            StreamStop::Marker { is_segment: true, .. } if position == self.stream.next.stream => {
                return Ok(Some(ReadOutcome::Ended));
            }
            StreamStop::EndOfFile if self.state == FileState::Growing => {
                return Ok(Some(ReadOutcome::Waiting));
            }
            // Later releases close an empty file without a marker.
            StreamStop::EndOfFile if is_final && self.stream.file_len == self.stream.framing.start().file => {
                return Ok(Some(ReadOutcome::Ended));
            }
            _ => {}
        }
        // If the file has a trailer: where that starts, and whether it lists an entry past our position.
        let closed =
            self.trailer()?.map(|trailer| (trailer.start, trailer.entry_end_after(position).is_some()));
        match (stop, closed) {
            // Repair left the start of an entry, or cut the file before our position.
            (StreamStop::Marker { end, .. }, Some((start, false))) if end == start => {
                Ok(Some(ReadOutcome::Ended))
            }
            (_, Some(_)) if self.state == FileState::Growing => Ok(Some(ReadOutcome::Waiting)),
            (_, Some((_, false))) => Ok(Some(ReadOutcome::Ended)),
            (StreamStop::Marker { end, .. }, Some((start, true))) if end == start && !in_entry => {
                Ok(Some(ReadOutcome::Ended))
            }
            (StreamStop::Marker { end, .. }, Some((start, true))) if end == start => {
                self.skip_entry("an entry runs past the end marker".into())
            }
            (StreamStop::Marker { .. } | StreamStop::EndOfFile, None) if !is_final => {
                Ok(Some(ReadOutcome::Waiting))
            }
            // The bytes only look like an end marker, so they are read again as data.
            (StreamStop::Marker { .. }, _) => match self.stream.extend(position, true)? {
                Some(stop) => self.at_stop(stop, in_entry),
                None => Ok(None),
            },
            (StreamStop::EndOfFile, _) if self.stream.framing == Framing::V1 && in_entry => {
                self.skip_entry("the file ends within an entry".into())
            }
            (StreamStop::BadPayload { next }, _) => {
                Ok(self.skip_segment(Some(next), "a segment does not decompress"))
            }
            (StreamStop::EndOfFile | StreamStop::BadHeader, _) => {
                let next = self.stream.find_segment()?;
                if next.is_none() && closed.is_none() && !is_final {
                    return Ok(Some(ReadOutcome::Waiting));
                }
                let is_cut = stop == StreamStop::EndOfFile && closed.is_none();
                let cause = if is_cut { "the file is cut short" } else { "a segment's header is invalid" };
                Ok(self.skip_segment(next, cause))
            }
        }
    }

    /// Handles an end marker in a V1 file, where it stands in place of an entry.
    fn at_v1_marker(&mut self) -> io::Result<Option<ReadOutcome>> {
        let after_marker = self.reader.position + 1;
        match self.trailer()?.map(|trailer| trailer.start) {
            Some(start) if start != after_marker => self.skip_entry("an end marker comes too early".into()),
            None if self.state != FileState::Rolled => Ok(Some(ReadOutcome::Waiting)),
            _ => Ok(Some(ReadOutcome::Ended)),
        }
    }

    /// Reports a damaged entry, and goes on at the next place where an entry may start: one that the trailer
    /// names, or a segment's start.
    fn skip_entry(&mut self, cause: String) -> io::Result<Option<ReadOutcome>> {
        let position = self.reader.position;
        // If the file has a trailer: where this entry ends, unless the trailer lists no further entry.
        let closed = self.trailer()?.map(|trailer| trailer.entry_end_after(position));
        if closed.is_some() && self.state == FileState::Growing {
            return Ok(Some(ReadOutcome::Waiting));
        }
        let is_v1 = self.stream.framing == Framing::V1;
        if is_v1 && closed == Some(None) {
            return Ok(Some(ReadOutcome::Ended));
        }
        self.report(self.stream.segment_start_of(position).file, cause);
        let entry_end = closed.flatten();
        let next = if is_v1 {
            entry_end
        } else {
            let boundary = self.stream.boundary_after(position);
            Some(entry_end.map_or(boundary, |end| end.min(boundary)))
        };
        Ok(match next {
            Some(next) => {
                self.reader.position = next;
                None
            }
            None if self.state == FileState::Rolled => Some(ReadOutcome::Ended),
            None => Some(ReadOutcome::Waiting),
        })
    }

    /// Reports a damaged segment unless it lies before the position, and goes on at `next`. Without a next
    /// segment the file has ended.
    fn skip_segment(&mut self, next: Option<SegmentStart>, cause: &str) -> Option<ReadOutcome> {
        if next.is_none_or(|next| next.stream > self.reader.position) {
            self.report(self.stream.next.file, cause.into());
        }
        let Some(next) = next else { return Some(ReadOutcome::Ended) };
        self.reader.position = self.reader.position.max(next.stream);
        self.stream.jump(next);
        None
    }

    /// Reports damage, unless it continues a stretch that is reported already.
    fn report(&mut self, offset: u64, cause: String) {
        if self.reader.in_damage {
            return;
        }
        self.reader.in_damage = true;
        self.wants_pause = (self.on_item)(LogItem::Damage { offset, cause }).is_break();
    }

    /// Returns the file's trailer, which is read at most once in a pass.
    fn trailer(&mut self) -> io::Result<Option<&Trailer>> {
        if self.trailer.is_none() {
            self.trailer = Some(Trailer::read(&mut self.stream)?);
        }
        Ok(self.trailer.as_ref().and_then(Option::as_ref))
    }
}
