//! Writes WAL files in IoTDB's format, for tests that need no server.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

const END_SEGMENT: [u8; 6] = [0, 0, 0, 0, 1, 0x82];

/// Writes one node's files in the V2 framing, for loads and for moments that a live server cannot be
/// held to. The decoder itself is checked on logs that real servers wrote.
pub struct WalWriter {
    dir: PathBuf,
    file: File,
    version: u64,
    start_index: i64,
    index: i64,
    sizes: Vec<u32>,
}

impl WalWriter {
    pub fn create(dir: &Path) -> Self {
        fs::create_dir_all(dir).unwrap();
        let file = new_file(&dir.join("_0-0-1.wal"));
        Self { dir: dir.into(), file, version: 0, start_index: 0, index: 0, sizes: Vec::new() }
    }

    /// The open file.
    pub fn path(&self) -> PathBuf {
        self.dir.join(format!("_{}-{}-1.wal", self.version, self.start_index))
    }

    /// One INT64 measurement, `s`, whose values equal their times.
    pub fn write(&mut self, device: &str, times: Range<i64>) {
        let values = times.clone().flat_map(i64::to_be_bytes).collect();
        self.tablet(device, times, &[("s".into(), 2, values)]);
    }

    pub fn write_text(&mut self, device: &str, times: Range<i64>, text: &str) {
        let values = prefixed(text).repeat(times.clone().count());
        self.tablet(device, times, &[("s".into(), 5, values)]);
    }

    /// Each column is its name, IoTDB's code for its type, and its values.
    pub fn tablet(&mut self, device: &str, times: Range<i64>, columns: &[(String, u8, Vec<u8>)]) {
        self.index += 1;
        let mut entry =
            [&[5][..], &1i64.to_be_bytes(), &[0, 13], &self.index.to_be_bytes(), &prefixed(device)].concat();
        entry.extend((columns.len() as u32).to_be_bytes());
        for (name, type_code, _) in columns {
            entry.extend([&prefixed(name)[..], &[*type_code], &[0; 6]].concat());
        }
        entry.extend((times.clone().count() as u32).to_be_bytes());
        entry.extend(times.flat_map(i64::to_be_bytes));
        entry.push(0);
        for (_, _, values) in columns {
            entry.extend_from_slice(values);
        }
        entry.push(0);
        self.append(&[entry]);
    }

    /// Writes each row of doubles as a request of its own, as `insertRecord` does, and all in one segment.
    pub fn rows<'a, Cells>(&mut self, rows: impl IntoIterator<Item = (String, i64, Cells)>)
    where
        Cells: AsRef<[(&'a str, f64)]>,
    {
        let mut entries = Vec::new();
        for (device, time, cells) in rows {
            self.index += 1;
            let head =
                [&[4][..], &1i64.to_be_bytes(), &[0, 14], &self.index.to_be_bytes(), &time.to_be_bytes()];
            let mut entry = [head.concat(), prefixed(&device)].concat();
            entry.extend((cells.as_ref().len() as u32).to_be_bytes());
            for (name, _) in cells.as_ref() {
                entry.extend(prefixed(name));
                entry.extend([4, 0, 0, 0, 0, 0, 0]);
            }
            for (_, value) in cells.as_ref() {
                entry.push(4);
                entry.extend(value.to_be_bytes());
            }
            entry.push(0);
            entries.push(entry);
        }
        self.append(&entries);
    }

    /// Deletes all of a path. One that came by pipe uses up a search index, but is logged without it.
    pub fn delete(&mut self, path: &str, is_piped: bool) {
        self.index += 1;
        let index = if is_piped { -1 } else { self.index };
        let head = [&[6][..], &1i64.to_be_bytes(), &[0, 44], &index.to_be_bytes(), &1u32.to_be_bytes()];
        self.append(&[
            [&head.concat()[..], &prefixed(path), &0i64.to_be_bytes(), &i64::MAX.to_be_bytes()].concat()
        ]);
    }

    /// Writes one segment, in which each entry is a request.
    fn append(&mut self, entries: &[Vec<u8>]) {
        let separator = [&[9][..], &[0xff; 8], &[0, 97], &[0xff; 8]].concat();
        let mut payload = Vec::new();
        for part in entries.iter().flat_map(|entry| [entry, &separator]) {
            self.sizes.push(part.len() as u32);
            payload.extend_from_slice(part);
        }
        self.file.write_all(&[&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat()).unwrap();
    }

    /// Closes the file and opens the next. Returns the closed one.
    pub fn roll(&mut self) -> PathBuf {
        let mut metadata =
            [&(self.start_index + 1).to_be_bytes()[..], &(self.sizes.len() as u32).to_be_bytes()].concat();
        metadata.extend(self.sizes.drain(..).flat_map(u32::to_be_bytes));
        let len = (metadata.len() as u32).to_be_bytes();
        self.file.write_all(&[&END_SEGMENT[..], &metadata, &len, b"V2-WAL"].concat()).unwrap();
        let closed = self.path();
        (self.version, self.start_index) = (self.version + 1, self.index);
        self.file = new_file(&self.path());
        closed
    }
}

fn new_file(path: &Path) -> File {
    let mut file = File::create_new(path).unwrap();
    file.write_all(b"V2-WAL").unwrap();
    file
}

fn prefixed(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}
