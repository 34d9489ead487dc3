//! Decodes a `.resource` file, which lists a sealed TsFile's devices and times. Pure: bytes in, facts out.
//!
//! ```text
//! u8 format, u8 index type, i32 n, n × (i64 start, i64 end), n × (device, i32 number of its range),
//! two plan indexes, the name of a file of deletes, and then blocks, one of which is the progress index
//! ```

use crate::source::iotdb_wal::entry::{EntryError, FieldReader};

/// The index types. IoTDB 1.3 names a device by its path, and IoTDB 2.0 by segments.
const BY_PATH: u8 = 1;
const BY_SEGMENTS: u8 = 3;
/// The kinds of blocks.
const EMPTY_BLOCK: u8 = 0;
const PROGRESS_BLOCK: u8 = 1;
/// The kinds of progress indexes.
const MINIMUM: i16 = 1;
const IOT: i16 = 2;
const SIMPLE: i16 = 3;
const RECOVER: i16 = 4;
const HYBRID: i16 = 5;
const MAX_DEPTH: usize = 4;

/// How often a DataNode had started, and a counter within that run.
pub type Counter = (i32, i64);

/// The parts of a device's id, each of which may be null.
pub type Segments = Vec<Option<String>>;

/// How far the writes in a file reach. Compaction keeps the highest of each part.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProgressIndex {
    /// Under IoTConsensus: each DataNode's id, with the search index of the last write that it accepted.
    pub iot: Vec<(i32, i64)>,
    /// Under SimpleConsensus: the last write.
    pub simple: Option<Counter>,
    /// For a file that was loaded, or recovered after a crash: the DataNode that did so, and when.
    pub recover: Vec<(i32, Counter)>,
}

impl ProgressIndex {
    /// Whether nothing is known about the file's writes.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds the parts of the index that comes next.
    fn read(&mut self, fields: &mut FieldReader<'_>, depth: usize) -> Result<(), EntryError> {
        match fields.i16()? {
            MINIMUM => {}
            IOT => {
                for _ in 0..fields.count()? {
                    self.iot.push((fields.i32()?, fields.i64()?));
                }
            }
            SIMPLE => self.simple = self.simple.max(Some((fields.i32()?, fields.i64()?))),
            RECOVER => {
                for _ in 0..fields.count()? {
                    let node = fields.i32()?;
                    // Skips the kind of the inner index.
                    fields.i16()?;
                    self.recover.push((node, (fields.i32()?, fields.i64()?)));
                }
            }
            HYBRID if depth < MAX_DEPTH => {
                for _ in 0..fields.count()? {
                    // Skips the kind of the inner index, which that index states again.
                    fields.i16()?;
                    self.read(fields, depth + 1)?;
                }
            }
            kind => return Err(EntryError::unknown("kind of progress index", kind)),
        }
        Ok(())
    }
}

/// The facts in a `.resource` file.
#[derive(Debug, PartialEq, Eq)]
pub struct Resource {
    /// Each device's segments, with the first and last time of its points.
    pub devices: Vec<(Segments, (i64, i64))>,
    /// The progress index, which is empty if the file has none, or one that cannot be read.
    pub progress: ProgressIndex,
}

pub fn decode(bytes: &[u8]) -> Result<Resource, EntryError> {
    let mut fields = FieldReader::new(bytes);
    let [format, index_type] = fields.array()?;
    if format != 1 || !matches!(index_type, BY_PATH | BY_SEGMENTS) {
        return Err(EntryError::unknown("format and index type", format!("{format} and {index_type}")));
    }
    let count = fields.count()?;
    let spans = fields.list(count, |fields| Ok((fields.i64()?, fields.i64()?)))?;
    let devices = fields.list(count, |fields| {
        let segments =
            if index_type == BY_PATH { vec![Some(fields.name()?.into())] } else { fields.device_id()? };
        let span =
            spans.get(fields.count()?).ok_or_else(|| EntryError::Invalid("a device has no range".into()))?;
        Ok((segments, *span))
    })?;
    Ok(Resource { devices, progress: read_progress(&mut fields).unwrap_or_default() })
}

/// Reads on from the devices to the progress index.
fn read_progress(fields: &mut FieldReader<'_>) -> Result<ProgressIndex, EntryError> {
    // Skips the two plan indexes.
    fields.take(16)?;
    if fields.name()?.ends_with(".mods2") {
        // Skips the offset in the file of deletes.
        fields.i64()?;
    }
    let mut progress = ProgressIndex::default();
    loop {
        match fields.u8()? {
            EMPTY_BLOCK => {}
            PROGRESS_BLOCK => {
                progress.read(fields, 0)?;
                return Ok(progress);
            }
            _ => return Ok(progress),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::fixture;

    fn decoded(name: &str) -> Resource {
        decode(&std::fs::read(fixture(&format!("iotdb-2.0.12-history/resources/{name}.resource"))).unwrap())
            .unwrap()
    }

    fn segments(texts: &[&str]) -> Segments {
        texts.iter().map(|text| (!text.is_empty()).then(|| text.to_string())).collect()
    }

    #[test]
    fn files_that_iotdb_wrote_give_their_devices_times_and_indexes() {
        let tree = [(segments(&["root.sg", "d1"]), (1, 2)), (segments(&["root.sg.`d-2`", "x", "y"]), (1, 1))];
        let written = ProgressIndex { iot: vec![(1, 2)], ..ProgressIndex::default() };
        assert_eq!(decoded("tree"), Resource { devices: tree.to_vec(), progress: written });
        assert!(decoded("table").devices.contains(&(segments(&["t", "", "y"]), (2, 2))));
        let loaded = decoded("loaded").progress;
        assert!(loaded.iot.is_empty() && matches!(loaded.recover[..], [(1, (0, 1))]), "{loaded:?}");
    }
}
