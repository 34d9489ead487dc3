//! The form in which a frame stores its batches: each device and each list of measurements only once.
//!
//! Most devices write one row at a time, and the names of such a batch are longer than its values.
//! [`unpack`] gives back the very bytes that were packed, so a batch's offset is the same for every reader.

use std::hash::Hash;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::batch::LAYOUT_SHIFT;
use super::{Batches, Layout, Reader, Short, put_prefixed};

/// The batches of one frame. They are stored as postcard.
#[derive(Default, Serialize, Deserialize)]
struct PackedBatches<'a> {
    /// The length of the batches before they were packed.
    len: usize,
    #[serde(borrow)]
    devices: Vec<PackedDevice<'a>>,
    heads: Vec<Head<'a>>,
    batches: Vec<PackedBatch<'a>>,
}

/// A device, without the start that it shares with the device before it.
#[derive(Serialize, Deserialize)]
struct PackedDevice<'a> {
    shared_len: usize,
    #[serde(with = "serde_bytes")]
    rest: &'a [u8],
}

/// All that a batch has before its timestamps, except for its device.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Head<'a> {
    tag: u8,
    #[serde(with = "serde_bytes")]
    names: &'a [u8],
    #[serde(with = "serde_bytes")]
    layout: &'a [u8],
    rows: u32,
}

#[derive(Serialize, Deserialize)]
struct PackedBatch<'a> {
    /// The index in `devices`.
    device: usize,
    /// The index in `heads`.
    head: usize,
    /// The first timestamp, less that of the batch before.
    time_step: i64,
    /// The other timestamps, and the columns.
    #[serde(with = "serde_bytes")]
    rest: &'a [u8],
}

/// Appends the packed form of the batches to `out`.
pub fn pack(batches: &Batches, out: &mut Vec<u8>) {
    let mut packed = PackedBatches { len: batches.as_bytes().len(), ..PackedBatches::default() };
    let mut device_indexes = HashMap::default();
    let mut head_indexes = HashMap::default();
    let mut last_device: &[u8] = &[];
    let mut last_time = 0i64;
    let mut reader = Reader::new(batches.as_bytes());
    while let Ok((device, head, mut rest)) = split_batch(&mut reader) {
        let time = if head.rows > 0 { rest.i64().unwrap_or_default() } else { last_time };
        let device = index_of(device, &mut device_indexes, || {
            let shared_len = device.iter().zip(last_device).take_while(|(one, other)| one == other).count();
            packed.devices.push(PackedDevice { shared_len, rest: device.split_at(shared_len).1 });
            last_device = device;
        });
        let head = index_of(head, &mut head_indexes, || packed.heads.push(head));
        packed.batches.push(PackedBatch {
            device,
            head,
            time_step: time.wrapping_sub(last_time),
            rest: rest.rest(),
        });
        last_time = time;
    }
    // Writing to a vector cannot fail.
    let _ = postcard::to_io(&packed, out);
}

/// Returns an item's number in the order of first appearance, and calls `add` if the item is new.
fn index_of<T: Hash + Eq>(item: T, indexes: &mut HashMap<T, usize>, add: impl FnOnce()) -> usize {
    let next = indexes.len();
    *indexes.entry(item).or_insert_with(|| {
        add();
        next
    })
}

/// Reads the next batch. Returns its device, its head, and a reader at its timestamps.
fn split_batch<'a>(batches: &mut Reader<'a>) -> Result<(&'a [u8], Head<'a>, Reader<'a>), Short> {
    let mut batch = Reader::new(batches.prefixed()?);
    let tag = batch.u8()?;
    let mut shape = Reader::new(batch.prefixed()?);
    let device = shape.prefixed()?;
    let before_layout = batch;
    Layout::read(tag >> LAYOUT_SHIFT, &mut batch)?;
    let head = Head { tag, names: shape.rest(), layout: batch.since(before_layout), rows: batch.u32()? };
    Ok((device, head, batch))
}

/// Returns the bytes of the batches that [`pack`] was given.
pub fn unpack(bytes: &[u8]) -> Result<Vec<u8>, Short> {
    let packed: PackedBatches<'_> = postcard::from_bytes(bytes).map_err(|_| Short)?;
    let mut devices = Vec::<Vec<u8>>::with_capacity(packed.devices.len());
    for PackedDevice { shared_len, rest } in packed.devices {
        let last = devices.last().map(Vec::as_slice).unwrap_or_default();
        devices.push([last.get(..shared_len).ok_or(Short)?, rest].concat());
    }
    // A length that is far beyond the input's is not believed until the batches show it.
    let mut out = Vec::with_capacity(packed.len.min(bytes.len().saturating_mul(16)));
    let mut time = 0i64;
    for PackedBatch { device, head, time_step, rest } in packed.batches {
        let device = devices.get(device).ok_or(Short)?;
        let Head { tag, names, layout, rows } = *packed.heads.get(head).ok_or(Short)?;
        let shape_len = 4 + device.len() + names.len();
        let time_len = if rows > 0 { 8 } else { 0 };
        let len = 1 + 4 + shape_len + layout.len() + 4 + time_len + rest.len();
        out.extend_from_slice(&(len as u32).to_be_bytes());
        out.push(tag);
        out.extend_from_slice(&(shape_len as u32).to_be_bytes());
        put_prefixed(&mut out, device);
        out.extend_from_slice(names);
        out.extend_from_slice(layout);
        out.extend_from_slice(&rows.to_be_bytes());
        time = time.wrapping_add(time_step);
        if rows > 0 {
            out.extend_from_slice(&time.to_be_bytes());
        }
        out.extend_from_slice(rest);
    }
    if out.len() == packed.len { Ok(out) } else { Err(Short) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Change, Kind, Value};
    use crate::testing::seeded;

    fn packed(batches: &Batches) -> Vec<u8> {
        let mut out = Vec::new();
        pack(batches, &mut out);
        out
    }

    #[test]
    fn rows_of_three_doubles_take_under_12_bytes_a_point() {
        let mut batches = Batches::default();
        for row in 0..2000 {
            let device = format!("root.plant.line{}.pump{}", row % 200 / 10, row % 10);
            let names = ["temperature", "pressure", "flow"];
            let mut writer = batches.begin(&device, names, [1_767_225_600_000 + 5 * row].into_iter());
            for _ in names {
                writer.values([Some(&Value::Double(0.1))].into_iter());
            }
        }
        assert!(batches.as_bytes().len() > 35 * 6000);
        assert!(packed(&batches).len() < 12 * 6000);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn unpacking_gives_the_same_bytes(
            written in prop::collection::vec(
                ("root\\.[a温]{0,3}", prop::collection::vec("[st]{0,2}", 0..3), prop::collection::vec(any::<i64>(), 0..3), 0..4usize),
                0..30,
            ),
        ) {
            let mut batches = Batches::default();
            for (device, names, times, kind) in written {
                let Some(layout) = [Layout::Unknown, Layout::Aligned, Layout::Table(b"\0\0\0\0\x01t")].get(kind).copied() else {
                    let delete = Change { measurement: "**", value: Value::NONE, kind: Kind::Delete, details: b"" };
                    batches.push_changes(&device, times.first().copied().unwrap_or(0), b",\"ttl\":1", [delete].into_iter());
                    continue;
                };
                let values = Vec::from_iter(times.iter().map(|time| (time % 3 != 0).then_some(Value::Int64(*time))));
                let mut writer = batches.begin_in(layout, &device, &names, times.into_iter());
                for _ in &names {
                    writer.values(values.iter().map(Option::as_ref));
                }
            }
            prop_assert_eq!(unpack(&packed(&batches)), Ok(batches.as_bytes().to_vec()));
        }
    }
}
