//! The files that a configuration names.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use config::{Value, ValueKind};
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::table::{SECRETS, Table};

/// The keys of a `tls` table that name a file.
const PEM_KEYS: [&str; 3] = ["ca_file", "cert_file", "key_file"];
/// The longest script or schema, in bytes.
const MAX_LEN_WITHIN: u64 = 4 << 20;

/// The longest file whose content is compared with what it was.
const MAX_DIGESTED_LEN: u64 = 16 << 20;

thread_local! {
    /// The folder of the configuration file that is being read. It is kept here because serde passes no
    /// context to a value.
    static BASE: RefCell<PathBuf> = RefCell::default();
}

/// A path that, if written relative, starts at the configuration file.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct FilePath(PathBuf);

impl FilePath {
    /// Sets the folder at which relative paths start, for all paths that this thread reads from now on.
    pub fn start_at(folder: &Path) {
        BASE.set(folder.into());
    }

    /// Resolves a path against the folder of the configuration file.
    pub fn beside_the_file(path: &str) -> Self {
        Self(BASE.with_borrow(|base| base.join(path)))
    }

    /// Reads the file's text, without any byte order mark.
    pub fn read_text(&self) -> Result<String, String> {
        let text = std::fs::read_to_string(&self.0)
            .map_err(|cause| format!("cannot read {}: {cause}", self.display()))?;
        Ok(text.trim_start_matches('\u{feff}').into())
    }

    /// Reads a file in this folder, which is `trigger_root_dir`. Links are resolved first, so that none leads
    /// out of the folder.
    pub fn read_within(&self, name: &str, files: &FileRecorder) -> Result<String, String> {
        let outside = || {
            format!(
                "lies outside trigger_root_dir, which is {}; move the file into that folder",
                self.display()
            )
        };
        // The name alone is checked first, so that the error reveals nothing about files outside the folder.
        if Path::new(name).components().any(|part| part == Component::ParentDir)
            || !self.join(name).starts_with(&**self)
        {
            return Err(outside());
        }
        let resolved = |path: &Path| {
            path.canonicalize().map_err(|cause| format!("cannot read {}: {cause}", path.display()))
        };
        files.note(&self.join(name));
        let path = resolved(&self.join(name))?;
        if !path.starts_with(resolved(self)?) {
            return Err(outside());
        }
        if !path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_LEN_WITHIN) {
            return Err(format!("{} is not a file of at most {} MiB", path.display(), MAX_LEN_WITHIN >> 20));
        }
        Self::from(self.join(name)).read_text()
    }
}

impl TryFrom<String> for FilePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() {
            return Err("the path is empty");
        }
        Ok(Self::beside_the_file(&text))
    }
}

impl From<PathBuf> for FilePath {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl Deref for FilePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// Identifies a version of a file by its device, inode, size and change time, after following links. `None`
/// if there is no such file.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

/// A hash of a file's content.
type Digest = u64;

/// A set of files, each with its stamp and its digest from just before it was read. Missing files are included.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReadFiles(BTreeMap<PathBuf, (Stamp, Digest)>);

/// Collects the files that a configuration reads, also if it turns out invalid. Clones share one list.
#[derive(Debug, Clone, Default)]
pub struct FileRecorder(Arc<Mutex<ReadFiles>>);

impl FileRecorder {
    /// Notes a file that is about to be read.
    pub fn note(&self, path: &Path) {
        self.0.lock().0.entry(path.into()).or_insert_with(|| version_of(path, None));
    }

    /// Notes the files of secrets and certificates that a table names at any depth, which reading the table will read.
    pub fn note_named_in(&self, table: &Table) {
        for (key, value) in table {
            let is_secret = key.strip_suffix("_file").is_some_and(|secret| SECRETS.contains(&secret));
            if is_secret || PEM_KEYS.contains(&key.as_str()) {
                self.note_paths(value);
            }
            if let ValueKind::Table(inner) = &value.kind {
                self.note_named_in(inner);
            }
        }
    }

    /// Notes a path, or each of a table of paths.
    fn note_paths(&self, value: &Value) {
        match &value.kind {
            ValueKind::String(path) => self.note(&FilePath::beside_the_file(path)),
            ValueKind::Table(paths) => {
                for path in paths.values() {
                    self.note_paths(path);
                }
            }
            _ => {}
        }
    }

    /// Returns the files that were noted since the last call.
    pub fn take(&self) -> ReadFiles {
        std::mem::take(&mut self.0.lock())
    }
}

impl ReadFiles {
    /// Adds other files. A file that is already known keeps its stamp, so that no change is overlooked.
    pub fn add(&mut self, others: Self) {
        for (path, stamp) in others.0 {
            self.0.entry(path).or_insert(stamp);
        }
    }

    /// Replaces the files that were `known` when a reload began with those that it has `read`.
    pub fn replace(&mut self, known: &Self, read: Self) {
        self.0.retain(|path, _| !known.0.contains_key(path));
        self.add(read);
    }

    /// Returns the same files with fresh stamps and digests.
    pub fn as_they_are_now(&self) -> Self {
        Self(self.0.iter().map(|(path, known)| (path.clone(), version_of(path, Some(*known)))).collect())
    }

    /// Whether both have the same files with the same bytes, whatever their stamps.
    pub fn has_same_content(&self, other: &Self) -> bool {
        let digests =
            |files: &Self| Vec::from_iter(files.0.iter().map(|(path, (_, digest))| (path.clone(), *digest)));
        digests(self) == digests(other)
    }
}

/// Returns a file's stamp and digest. The file is read only if its stamp is not the `known` one.
fn version_of(path: &Path, known: Option<(Stamp, Digest)>) -> (Stamp, Digest) {
    let stamp = stamp(path);
    if let Some((known_stamp, digest)) = known
        && known_stamp == stamp
    {
        return (stamp, digest);
    }
    let is_small = stamp.is_some_and(|(_, _, len, ..)| len <= MAX_DIGESTED_LEN);
    let content = if is_small { std::fs::read(path).ok() } else { None };
    let hasher = FixedState::default();
    let digest = match content {
        Some(bytes) => hasher.hash_one(bytes),
        // A file that is not read differs whenever its stamp does.
        None => hasher.hash_one(stamp),
    };
    (stamp, digest)
}

fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
