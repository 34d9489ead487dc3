//! Encodes and decodes frames, the checksummed units of the journal.
//!
//! ```text
//! u64  the frame's own offset in the journal, by which a reader finds frames again after damage.
//!      The top bit is set if the frame before it had yet to be synced
//! u32  length of the payload
//! u32  CRC-32 of the payload
//! payload:
//!   u8   format version
//!   i64  when the source read the first point, in microseconds since the epoch
//!   u8   timestamp precision. The top bit is set if the frame belongs to a lease
//!   u32  the partition that it came from, or 0. For a lease, its id as a u64
//!   prefixed  the source's name
//!   prefixed  the `FrameKind`, as postcard
//!   u32 count, count × (prefixed key, prefixed value): checkpoints
//!   the packed batches, to the end. Nothing if there are none
//! ```

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{FrameKind, Tick};
use crate::model::packed::{pack, unpack};
use crate::model::{Batch, Batches, PartitionId, Precision, Reader, Short, batches, clock_at, put_prefixed};

pub const VERSION: u8 = 4;
/// The first format whose batches are packed.
const PACKED_FROM: u8 = 4;
/// The formats that can be read. In format 2 no batch has a layout, and no frame a lease.
pub const READABLE_VERSIONS: RangeInclusive<u8> = 2..=VERSION;
pub const HEADER_LEN: usize = 16;
/// The bit of a header's offset that is set if the frame before it had yet to be synced.
const FOLLOWS_UNSYNCED: u64 = 1 << 63;

/// The bit of a payload's precision that is set if the frame belongs to a lease.
const LEASED: u8 = 0x80;

/// The positions from which sources resume, under keys of their choosing. A later value replaces an earlier
/// one, and an empty value removes the key.
pub type Checkpoints = BTreeMap<String, Vec<u8>>;

/// An encoded frame that has no offset in the journal yet.
#[derive(Debug)]
pub struct PendingFrame {
    bytes: Vec<u8>,
    pub(super) checkpoints: Checkpoints,
    /// Whether the frame is a tick, or has points that a stage could take.
    pub(super) is_for_stages: bool,
}

impl PendingFrame {
    pub fn new(
        source: &str,
        kind: &FrameKind,
        (precision, partition_id): (Precision, PartitionId),
        received: SystemTime,
        checkpoints: Checkpoints,
        batches: &Batches,
    ) -> Self {
        let mut bytes = Vec::with_capacity(256 + batches.as_bytes().len());
        bytes.resize(HEADER_LEN, 0);
        bytes.push(VERSION);
        bytes.extend(clock_at(received).to_be_bytes());
        if partition_id.is_leased() {
            bytes.push(precision as u8 | LEASED);
            bytes.extend(partition_id.0.to_be_bytes());
        } else {
            bytes.push(precision as u8);
            bytes.extend((partition_id.0 as u32).to_be_bytes());
        }
        put_prefixed(&mut bytes, source.as_bytes());
        put_prefixed(&mut bytes, &postcard::to_stdvec(kind).unwrap_or_default());
        bytes.extend((checkpoints.len() as u32).to_be_bytes());
        for (key, value) in &checkpoints {
            put_prefixed(&mut bytes, key.as_bytes());
            put_prefixed(&mut bytes, value);
        }
        if !batches.is_empty() {
            pack(batches, &mut bytes);
        }
        if let Some((place, payload)) = bytes.split_first_chunk_mut::<HEADER_LEN>() {
            *place = header(0, payload);
        }
        let is_for_stages = match kind {
            FrameKind::Tick(_) => true,
            FrameKind::Output { .. } => false,
            FrameKind::Input | FrameKind::BeforeInput | FrameKind::Resent { .. } => {
                !batches.as_bytes().is_empty()
            }
        };
        Self { bytes, checkpoints, is_for_stages }
    }

    /// Makes a frame that carries checkpoints and no points.
    pub fn only_checkpoints(checkpoints: Checkpoints) -> Self {
        Self::without_points(&FrameKind::default(), checkpoints)
    }

    /// Makes a frame that lets time pass for triggers.
    pub fn tick(tick: Tick) -> Self {
        Self::without_points(&FrameKind::Tick(tick), Checkpoints::new())
    }

    fn without_points(kind: &FrameKind, checkpoints: Checkpoints) -> Self {
        let origin = (Precision::default(), PartitionId::default());
        Self::new("", kind, origin, SystemTime::now(), checkpoints, &Batches::default())
    }

    pub(super) fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn payload(&self) -> &[u8] {
        self.bytes.get(HEADER_LEN..).unwrap_or_default()
    }

    /// Puts `offset` into the header, and returns the bytes to write there.
    pub(super) fn placed_at(&mut self, offset: u64, follows_unsynced: bool) -> &[u8] {
        if let Some(place) = self.bytes.first_chunk_mut() {
            let flag = if follows_unsynced { FOLLOWS_UNSYNCED } else { 0 };
            *place = (offset | flag).to_be_bytes();
        }
        &self.bytes
    }
}

/// Encodes the header for a payload at `offset`.
pub(super) fn header(offset: u64, payload: &[u8]) -> [u8; HEADER_LEN] {
    (u128::from(offset) << 64 | (payload.len() as u128) << 32 | u128::from(crc32fast::hash(payload)))
        .to_be_bytes()
}

/// A frame's decoded header.
#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub payload_len: usize,
    /// Whether the frame was written in the same sync as the frame before it.
    pub follows_unsynced: bool,
    checksum: u32,
}

impl Header {
    /// Reads the header at the start of `bytes`, if one was written for this `offset`.
    pub fn read(bytes: &[u8], offset: u64) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let place = reader.u64().ok()?;
        if place & !FOLLOWS_UNSYNCED != offset {
            return None;
        }
        let header = Self {
            payload_len: reader.u32().ok()? as usize,
            follows_unsynced: place != offset,
            checksum: reader.u32().ok()?,
        };
        (header.payload_len > 0).then_some(header)
    }

    /// Whether the payload matches the header's checksum.
    pub fn verifies(&self, payload: &[u8]) -> bool {
        crc32fast::hash(payload) == self.checksum
    }
}

/// Returns the payload of the frame at the start of `bytes`, if the frame is intact and belongs at `offset`.
pub(super) fn intact_payload(bytes: &[u8], offset: u64) -> Option<&[u8]> {
    let header = Header::read(bytes, offset)?;
    let payload = bytes.get(HEADER_LEN..)?.get(..header.payload_len)?;
    header.verifies(payload).then_some(payload)
}

/// Returns the index of the first intact frame in `bytes`, which start at the journal's `offset`.
pub(super) fn find_intact(bytes: &[u8], offset: u64) -> Option<usize> {
    (0..bytes.len()).find(|&at| {
        let rest = bytes.get(at..).unwrap_or_default();
        intact_payload(rest, offset + at as u64).is_some()
    })
}

/// A frame's decoded payload, borrowed from its bytes.
#[derive(Debug)]
pub(super) struct Payload<'a> {
    pub received: SystemTime,
    pub precision: Precision,
    pub partition_id: PartitionId,
    pub source: &'a str,
    pub kind: FrameKind,
    pub checkpoints: Vec<(&'a [u8], &'a [u8])>,
    batches: &'a [u8],
    is_packed: bool,
}

impl<'a> Payload<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, Short> {
        let mut reader = Reader::new(bytes);
        let version = reader.u8()?;
        if !READABLE_VERSIONS.contains(&version) {
            return Err(Short);
        }
        let since_epoch = Duration::from_micros(reader.i64()?.unsigned_abs());
        let precision = reader.u8()?;
        Ok(Self {
            received: UNIX_EPOCH.checked_add(since_epoch).ok_or(Short)?,
            precision: Precision::from_code(precision & !LEASED).ok_or(Short)?,
            partition_id: PartitionId(if precision & LEASED == 0 {
                reader.u32()?.into()
            } else {
                reader.u64()?
            }),
            source: str::from_utf8(reader.prefixed()?).map_err(|_| Short)?,
            kind: postcard::from_bytes(reader.prefixed()?).map_err(|_| Short)?,
            checkpoints: (0..reader.u32()?)
                .map(|_| Ok((reader.prefixed()?, reader.prefixed()?)))
                .collect::<Result<_, _>>()?,
            batches: reader.rest(),
            is_packed: version >= PACKED_FROM && !reader.rest().is_empty(),
        })
    }
}

/// A frame that was read from the journal.
#[derive(Debug)]
pub struct Frame {
    pub offset: u64,
    /// When the source read the frame's first point.
    pub received: SystemTime,
    pub precision: Precision,
    pub partition_id: PartitionId,
    pub source: String,
    pub kind: FrameKind,
    batches: Vec<u8>,
    end: u64,
    /// The original offset of each batch, if the frame is from a compacted segment and so may lack some
    /// batches.
    batch_offsets: Option<Vec<u32>>,
}

impl Frame {
    pub(super) fn new(offset: u64, payload: &[u8]) -> Result<Self, Short> {
        let Payload { received, precision, partition_id, source, kind, batches, is_packed, .. } =
            Payload::read(payload)?;
        Ok(Self {
            offset,
            received,
            precision,
            partition_id,
            source: source.into(),
            kind,
            batches: if is_packed { unpack(batches)? } else { batches.into() },
            end: offset + (HEADER_LEN + payload.len()) as u64,
            batch_offsets: None,
        })
    }

    /// Gives a frame from a compacted segment its original place and batch offsets.
    pub(super) fn compacted(self, place: Range<u64>, batch_offsets: Vec<u32>) -> Self {
        Self { offset: place.start, end: place.end, batch_offsets: Some(batch_offsets), ..self }
    }

    /// The offset of the next frame.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether the frame is sure to have all of its batches. Compaction takes out the batches that nothing
    /// needs.
    pub fn is_whole(&self) -> bool {
        self.batch_offsets.is_none()
    }

    /// Returns the batches from the offset `first` on, each with the offset that it had when the frame was
    /// written.
    pub fn batches_from(&self, first: u32) -> impl Iterator<Item = (u32, Batch<'_>)> {
        let mut next = if self.is_whole() { first } else { 0 };
        let mut listed = self.batch_offsets.iter().flatten();
        let all = batches(self.batch_bytes().get(next as usize..).unwrap_or_default()).map(move |batch| {
            let offset = listed.next().copied().unwrap_or(next);
            next += batch.encoded_len() as u32;
            (offset, batch)
        });
        all.skip_while(move |(offset, _)| *offset < first)
    }

    pub fn batch_bytes(&self) -> &[u8] {
        &self.batches
    }
}
