//! Lists a DataNode's TsFiles, which lie in `<root>/sequence|unsequence/<database>/<region>/<partition>`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use super::resource::{self, ProgressIndex};
use super::{DeviceSpans, join_spans};
use crate::source::HistoryError;
use crate::source::iotdb_wal::entry::EntryError;
use crate::source::iotdb_wal::history::DeviceId;

const SPACES: [&str; 2] = ["sequence", "unsequence"];
/// The length of a TsFile's header, which is all that the file has until points are flushed to it.
const HEADER_LEN: u64 = 7;
/// The most times that the folders are listed in search of two listings that agree.
const MAX_LISTINGS: usize = 20;

/// The folder of one time partition of one region.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub path: PathBuf,
    pub database: String,
    pub region: u64,
    pub number: i64,
}

/// A TsFile with a `.resource` file, which will not grow any more.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SealedFile {
    pub partition: Arc<Partition>,
    /// The name of the `.resource` file.
    name: String,
    pub modified: SystemTime,
    pub progress: ProgressIndex,
}

impl SealedFile {
    /// Makes up a file that DataNode 1 has loaded.
    #[cfg(test)]
    pub fn of_load(counter: resource::Counter) -> Self {
        let partition = Partition { path: PathBuf::new(), database: "root.a".into(), region: 1, number: 0 };
        let progress = ProgressIndex { recover: vec![(1, counter)], ..ProgressIndex::default() };
        Self { partition: partition.into(), name: String::new(), modified: SystemTime::UNIX_EPOCH, progress }
    }

    /// Whether IoTDB has deleted any of the file's data, which it notes in a file beside it.
    pub fn has_deletes(&self) -> bool {
        let resource = self.partition.path.join(&self.name);
        ["mods2", "mods"].iter().any(|ending| resource.with_extension(ending).exists())
    }
}

/// A TsFile without a `.resource` file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpenFile {
    pub partition: Arc<Partition>,
    pub path: PathBuf,
}

impl OpenFile {
    /// Whether IoTDB has begun to flush points to the file, after which it may release their WAL.
    pub fn has_points(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.len() > HEADER_LEN)
    }

    /// Returns when the file was created, in milliseconds since the epoch, as its name has it.
    pub fn created(&self) -> Option<u128> {
        self.path.file_name()?.to_str()?.split('-').next()?.parse().ok()
    }
}

/// The TsFiles of some partitions.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Listing {
    pub sealed: Vec<Arc<SealedFile>>,
    pub open: Vec<OpenFile>,
}

/// What a partition's folder had when it was last listed.
#[derive(Default)]
struct ListedPartition {
    listing: Listing,
    /// The folder's time of modification at the last listing.
    modified: Option<SystemTime>,
    /// Whether the listing before found the same time. Until then, a change within that tick of the clock
    /// could have been missed.
    is_settled: bool,
}

/// Lists the data folders, and remembers what it has read of them.
pub struct DataFiles {
    roots: Vec<PathBuf>,
    partitions: BTreeMap<PathBuf, ListedPartition>,
}

impl DataFiles {
    pub fn new(roots: &[PathBuf]) -> Self {
        Self { roots: roots.into(), partitions: BTreeMap::new() }
    }

    /// Lists the files of the wanted regions until two listings agree, since compaction moves data between files.
    pub fn list_steadily(&mut self, is_wanted: impl Fn(u64) -> bool) -> Result<Listing, HistoryError> {
        let mut earlier = None;
        for _ in 0..MAX_LISTINGS {
            let listing = self.list(&is_wanted, false)?;
            if earlier.as_ref() == Some(&listing.sealed) {
                return Ok(listing);
            }
            earlier = Some(listing.sealed);
        }
        Err(HistoryError::passing("IoTDB's data files keep changing while they are listed"))
    }

    /// Lists all files cheaply, by trusting that a folder with an unchanged time has the same files.
    pub fn list_quickly(&mut self) -> Result<Listing, HistoryError> {
        self.list(&|_| true, true)
    }

    fn list(&mut self, is_wanted: &dyn Fn(u64) -> bool, trusts_times: bool) -> Result<Listing, HistoryError> {
        let partitions = partitions(&self.roots)?;
        let paths = BTreeSet::from_iter(partitions.iter().map(|partition| &partition.path));
        self.partitions.retain(|path, _| paths.contains(path));
        let mut all = Listing::default();
        for partition in partitions.into_iter().filter(|partition| is_wanted(partition.region)) {
            let listed = self.partitions.entry(partition.path.clone()).or_default();
            let modified = fs::metadata(&partition.path).and_then(|folder| folder.modified()).ok();
            let is_unchanged = modified.is_some() && modified == listed.modified;
            if !(trusts_times && is_unchanged && listed.is_settled) {
                let listing = list_partition(&Arc::new(partition), &listed.listing)?;
                *listed = ListedPartition { listing, modified, is_settled: is_unchanged && trusts_times };
            }
            all.sealed.extend(listed.listing.sealed.iter().cloned());
            all.open.extend(listed.listing.open.iter().cloned());
        }
        Ok(all)
    }
}

/// Returns the devices of these files, each with the spans of its points.
pub fn spans_of<'a>(files: impl Iterator<Item = &'a SealedFile>) -> Result<DeviceSpans, HistoryError> {
    let mut devices = DeviceSpans::new();
    for file in files {
        let path = file.partition.path.join(&file.name);
        let bytes = fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                HistoryError::passing("a compaction has replaced one of IoTDB's data files")
            }
            _ => cannot_read(&path, &cause),
        })?;
        let resource = resource::decode(&bytes).map_err(|error| {
            let cause = if let EntryError::Invalid(cause) = &error { cause } else { "it ends too early" };
            HistoryError::lasting(format!("cannot read {}: {cause}", path.display()))
        })?;
        for (segments, (from, to)) in resource.devices {
            if from <= to {
                devices.entry(device_id(&file.partition.database, segments)).or_default().push((from, to));
            }
        }
    }
    for spans in devices.values_mut() {
        join_spans(spans);
    }
    Ok(devices)
}

/// Builds a device's id from its segments. A tree device's segments are parts of its path. Those of a table's
/// device are the table's name and the tags.
fn device_id(database: &str, segments: Vec<Option<String>>) -> DeviceId {
    let mut segments = segments.into_iter();
    let first = segments.next().flatten().unwrap_or_default();
    if first == "root" || first.starts_with("root.") {
        return DeviceId::of_tree(&segments.flatten().fold(first, |path, segment| path + "." + &segment));
    }
    // IoTDB 2.0.1 puts `root.` before the names of table databases, too.
    DeviceId::of_table(database.strip_prefix("root.").unwrap_or(database), &first, segments.collect())
}

/// Returns the databases of the table model that have a data folder, as far as the roots can be read.
pub fn table_databases(roots: &[PathBuf]) -> BTreeSet<String> {
    let databases = partitions(roots).unwrap_or_default().into_iter().map(|partition| partition.database);
    databases.filter(|name| !name.starts_with("root.")).collect()
}

fn partitions(roots: &[PathBuf]) -> Result<Vec<Partition>, HistoryError> {
    if roots.is_empty() {
        return Err(HistoryError::lasting("IoTDB's data folders are not known; set `home` or `data_dirs`"));
    }
    let mut partitions = Vec::new();
    for root in roots {
        // IoTDB makes this folder at its start. Without it, an empty listing would pass for an empty database.
        let sequence = root.join("sequence");
        fs::read_dir(&sequence).map_err(|cause| cannot_read(&sequence, &cause))?;
        for space in SPACES.map(|space| root.join(space)) {
            for database in names_in(&space)? {
                for region in names_in(&space.join(&database))? {
                    let folder = space.join(&database).join(&region);
                    let Ok(region) = region.parse() else { continue };
                    for name in names_in(&folder)? {
                        if let Ok(number) = name.parse() {
                            let path = folder.join(name);
                            partitions.push(Partition { path, database: database.clone(), region, number });
                        }
                    }
                }
            }
        }
    }
    Ok(partitions)
}

/// Lists a partition's files, and reads the `.resource` files that are not as in the `earlier` listing.
fn list_partition(partition: &Arc<Partition>, earlier: &Listing) -> Result<Listing, HistoryError> {
    let known = BTreeMap::from_iter(earlier.sealed.iter().map(|file| (&file.name, file)));
    let names = names_in(&partition.path)?;
    let mut listing = Listing::default();
    for tsfile in names.iter().filter(|name| name.ends_with(".tsfile")) {
        let name = format!("{tsfile}.resource");
        let path = partition.path.join(&name);
        let sealed = fs::metadata(&path).and_then(|file| file.modified()).and_then(|modified| {
            if let Some(file) = known.get(&name).filter(|file| file.modified == modified) {
                return Ok(Arc::clone(file));
            }
            // A file that cannot be decoded has no index, so any gap chooses it, and then reports it.
            let progress =
                resource::decode(&fs::read(&path)?).map(|resource| resource.progress).unwrap_or_default();
            Ok(Arc::new(SealedFile { partition: partition.clone(), name, modified, progress }))
        });
        match sealed {
            Ok(file) => listing.sealed.push(file),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                listing
                    .open
                    .push(OpenFile { partition: partition.clone(), path: partition.path.join(tsfile) });
            }
            Err(cause) => return Err(cannot_read(&path, &cause)),
        }
    }
    Ok(listing)
}

/// Returns the names in a folder. One that is gone, or is a file, has none.
fn names_in(folder: &Path) -> Result<BTreeSet<String>, HistoryError> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    match names {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(BTreeSet::new())
        }
        names => names.map_err(|cause| cannot_read(folder, &cause)),
    }
}

fn cannot_read(path: &Path, cause: &io::Error) -> HistoryError {
    HistoryError::lasting(format!(
        "cannot read {}: {cause}; mount IoTDB's data folders, or set `data_dirs`",
        path.display()
    ))
}
