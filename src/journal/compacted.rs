//! Writes and reads compacted segments, which hold only the batches that are still needed. Each batch keeps
//! the position that it had. Frames are compressed together in blocks, since small ones repeat each other's
//! names.
//!
//! ```text
//! file     blocks, then an index entry for each, then u64 count. Without blocks the file is empty
//! block    a frame's header, with the offset of the block's last frame, and then the payload:
//!   u8   format version
//!   zstd of one `Record` after the other, as postcard
//! entry    u64 the offset of the block's last frame, u32 the block's place in the file, u32 CRC-32 of these two
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::frame::{Checkpoints, Frame, HEADER_LEN, Header, PendingFrame, header};
use super::segment::{self, Segment};
use crate::model::{Batch, Batches, Reader, Short};

const VERSION: u8 = 2;
/// A block is closed once its records have this many bytes. A reader holds whole blocks in memory.
const BLOCK_LEN: usize = 64 << 10;
/// The quickest of zstd's usual levels, since the sources may be waiting for room.
const ZSTD_LEVEL: i32 = 1;
/// About how many bytes a frame takes in a compacted segment, besides its batches.
pub const RECORD_OVERHEAD: u64 = 16;
const ENTRY_LEN: u64 = 16;
const COUNT_LEN: u64 = 8;
/// The name of the file while it is being written. The file gets its segment's name once it is complete and
/// synced.
const TEMPORARY_NAME: &str = "compacting";

/// What is kept of one frame.
#[derive(Serialize, Deserialize)]
struct Record<'a> {
    /// The distance from the end of the frame before it in the block. For a block's first frame, this is its
    /// offset.
    gap: u64,
    /// The length that the frame had.
    len: u64,
    /// The offset that each batch had among the frame's batches.
    batch_offsets: Vec<u32>,
    /// The payload of a frame that has these batches and no checkpoints.
    #[serde(with = "serde_bytes")]
    payload: &'a [u8],
}

/// Estimates the bytes that a batch takes in a compacted segment, where its names take next to nothing.
pub fn compacted_len(batch: &Batch<'_>) -> u64 {
    (batch.encoded_len() - batch.shape().len()) as u64
}

/// A compacted segment that is being written.
pub struct Compaction {
    /// The segment that this one will replace.
    pub(super) segment: Segment,
    dir: PathBuf,
    file: BufWriter<File>,
    /// The records of the open block.
    records: Vec<u8>,
    /// The offsets that the last frame of the open block had.
    last_frame: Range<u64>,
    /// The bytes of the blocks written so far.
    len: u64,
    /// The index entries so far. They are written after the last block.
    index: Vec<u8>,
}

impl Compaction {
    pub(super) fn begin(dir: &Path, segment: Segment) -> io::Result<Self> {
        let file = BufWriter::new(File::create(dir.join(TEMPORARY_NAME))?);
        Ok(Self {
            segment,
            dir: dir.into(),
            file,
            records: Vec::new(),
            last_frame: 0..0,
            len: 0,
            index: Vec::new(),
        })
    }

    /// Writes a frame with only the `kept` batches, each given with its offset. Call this in the frames'
    /// order.
    pub fn keep(&mut self, frame: &Frame, kept: &[(u32, Batch<'_>)]) -> io::Result<()> {
        let mut batches = Batches::default();
        for (_, batch) in kept {
            batches.push(batch);
        }
        let origin = (frame.precision, frame.partition_id);
        let smaller = PendingFrame::new(
            &frame.source,
            &frame.kind,
            origin,
            frame.received,
            Checkpoints::new(),
            &batches,
        );
        let record = Record {
            gap: frame.offset - self.last_frame.end,
            len: frame.end() - frame.offset,
            batch_offsets: kept.iter().map(|(offset, _)| *offset).collect(),
            payload: smaller.payload(),
        };
        postcard::to_io(&record, &mut self.records).map_err(io::Error::other)?;
        self.last_frame = frame.offset..frame.end();
        if self.records.len() >= BLOCK_LEN {
            self.close_block()?;
        }
        Ok(())
    }

    /// Compresses and writes the open block, if it has any records.
    fn close_block(&mut self) -> io::Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        let offset = std::mem::take(&mut self.last_frame).start;
        let payload = [&[VERSION][..], &zstd::bulk::compress(&self.records, ZSTD_LEVEL)?].concat();
        self.records.clear();
        self.file.write_all(&header(offset, &payload))?;
        self.file.write_all(&payload)?;

        let place = u32::try_from(self.len).map_err(io::Error::other)?;
        let entry = [&offset.to_be_bytes()[..], &place.to_be_bytes()].concat();
        self.index.extend(&entry);
        self.index.extend(crc32fast::hash(&entry).to_be_bytes());
        self.len += (HEADER_LEN + payload.len()) as u64;
        Ok(())
    }

    /// Writes the index, syncs the file and gives it its final name. Returns the compacted segment.
    pub(super) fn finish(&mut self) -> io::Result<Segment> {
        self.close_block()?;
        if !self.index.is_empty() {
            self.file.write_all(&self.index)?;
            self.file.write_all(&(self.index.len() as u64 / ENTRY_LEN).to_be_bytes())?;
        }
        self.file.flush()?;
        let file = self.file.get_ref();
        file.set_modified(self.segment.last_written)?;
        file.sync_all()?;
        let compacted = Segment { size: file.metadata()?.len(), is_compacted: true, ..self.segment };
        fs::rename(self.dir.join(TEMPORARY_NAME), compacted.path(&self.dir))?;
        segment::sync_dir(&self.dir)?;
        Ok(compacted)
    }
}

impl Drop for Compaction {
    fn drop(&mut self) {
        // Removes an unfinished file. This fails harmlessly if `finish` has renamed the file.
        let _ = fs::remove_file(self.dir.join(TEMPORARY_NAME));
    }
}

/// The result of looking for a frame in one segment.
pub(super) enum Lookup {
    /// Frames in their order, of which the last starts at the offset or after it.
    Frames(Vec<Frame>),
    /// No frame was kept at the offset or after it.
    End,
    /// The file is damaged here. Holds an offset after the damage, if one is known.
    Damaged(Option<u64>),
}

/// Reads the block that has the first frame at `offset` or after it.
pub(super) fn look_up(file: &File, offset: u64) -> io::Result<Lookup> {
    let size = file.metadata()?.len();
    if size == 0 {
        return Ok(Lookup::End);
    }
    let Some((index, count)) = find_index(file, size)? else { return Ok(Lookup::Damaged(None)) };
    let entry = |number: u64| read_entry(file, index + number * ENTRY_LEN);
    let mut low = 0;
    let mut high = count;
    while low < high {
        let middle = low.midpoint(high);
        match entry(middle)? {
            Some((kept, _)) if kept < offset => low = middle + 1,
            Some(_) => high = middle,
            None => return Ok(Lookup::Damaged(None)),
        }
    }
    if low == count {
        return Ok(Lookup::End);
    }
    let Some((last, place)) = entry(low)? else { return Ok(Lookup::Damaged(None)) };
    Ok(read_block(file, place..index, last)?.map_or(Lookup::Damaged(Some(last + 1)), Lookup::Frames))
}

/// Returns where the index begins and how many entries it has, or `None` if the index is damaged.
fn find_index(file: &File, size: u64) -> io::Result<Option<(u64, u64)>> {
    let Some(end) = size.checked_sub(COUNT_LEN) else { return Ok(None) };
    let mut count = [0; COUNT_LEN as usize];
    file.read_exact_at(&mut count, end)?;
    let count = u64::from_be_bytes(count);
    if count == 0 {
        return Ok(None);
    }
    let Some(index) = end.checked_sub(count.saturating_mul(ENTRY_LEN)) else { return Ok(None) };
    // A wrong count would not lead to the entry of the first block.
    match read_entry(file, index)? {
        Some((_, 0)) => Ok(Some((index, count))),
        _ => Ok(None),
    }
}

/// Returns the offset of a block's last frame and the block's place, unless the entry is damaged.
fn read_entry(file: &File, place: u64) -> io::Result<Option<(u64, u64)>> {
    let mut entry = [0; ENTRY_LEN as usize];
    file.read_exact_at(&mut entry, place)?;
    let (fields, checksum) = entry.split_at(12);
    if crc32fast::hash(fields).to_be_bytes() != checksum {
        return Ok(None);
    }
    let mut reader = Reader::new(fields);
    let offset = reader.u64().ok();
    let block_place = reader.u32().ok().map(u64::from);
    Ok(offset.zip(block_place))
}

/// Reads the block at the start of `room`, which is a range of the file. `offset` is that of its last frame.
/// Returns `None` if the block is damaged.
fn read_block(file: &File, room: Range<u64>, offset: u64) -> io::Result<Option<Vec<Frame>>> {
    let mut header = [0; HEADER_LEN];
    let start = room.start + HEADER_LEN as u64;
    file.read_exact_at(&mut header, room.start)?;
    let Some(header) =
        Header::read(&header, offset).filter(|header| start + header.payload_len as u64 <= room.end)
    else {
        return Ok(None);
    };
    let mut payload = vec![0; header.payload_len];
    file.read_exact_at(&mut payload, start)?;
    if !header.verifies(&payload) {
        return Ok(None);
    }
    let Some((version, compressed)) = payload.split_first() else { return Ok(None) };
    if *version != VERSION {
        return Err(io::Error::other(format!(
            "a compacted segment has format {version}, which another version of afterwrite wrote; run that version on this data_dir"
        )));
    }
    let frames = zstd::decode_all(compressed).ok().and_then(|records| parse_records(&records).ok());
    Ok(frames.filter(|frames| frames.last().is_some_and(|last| last.offset == offset)))
}

/// Decodes the records of one block.
pub(super) fn parse_records(mut records: &[u8]) -> Result<Vec<Frame>, Short> {
    let mut frames = Vec::new();
    let mut end = 0u64;
    while !records.is_empty() {
        let record: Record<'_>;
        (record, records) = postcard::take_from_bytes(records).map_err(|_| Short)?;
        let offset = end.checked_add(record.gap).ok_or(Short)?;
        end = offset.checked_add(record.len).ok_or(Short)?;
        frames.push(Frame::new(0, record.payload)?.compacted(offset..end, record.batch_offsets));
    }
    Ok(frames)
}
