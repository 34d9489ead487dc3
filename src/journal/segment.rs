//! The journal's files.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Debug, Clone, Copy)]
pub struct Segment {
    pub base: u64,
    pub len: u64,
    pub last_written: SystemTime,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.base + self.len
    }
}

pub(super) fn path(dir: &Path, base: u64) -> PathBuf {
    dir.join(format!("{base:019}.frames"))
}

/// The segments in `dir`, oldest first.
pub(super) fn list(dir: &Path) -> io::Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let base =
            entry.file_name().to_str().and_then(|name| name.strip_suffix(".frames")?.parse::<i64>().ok());
        if let Some(base) = base.map(i64::unsigned_abs).filter(|base| path(dir, *base) == entry.path()) {
            let metadata = entry.metadata()?;
            segments.push(Segment { base, len: metadata.len(), last_written: metadata.modified()? });
        }
    }
    segments.sort_by_key(|segment| segment.base);
    Ok(segments)
}

/// Makes the names in a folder durable.
pub(super) fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}
