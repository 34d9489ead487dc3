//! What lives in `data_dir` beside the journal: progress and dead letters, in one redb file.
//!
//! The table `meta` holds the format version, which covers every table and record here.

mod dead_letters;
mod progress;

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use redb::{Database, ReadableTable, TableDefinition, WriteTransaction};

pub use dead_letters::{DeadLetter, DeadLetters, Origin};
pub use progress::{Position, Progress, RouteName, Selector, Span};

const FORMAT: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const CACHE_BYTES: usize = 1 << 20;

pub struct Store {
    path: PathBuf,
    /// After an I/O error redb refuses all work until it is opened again.
    database: Mutex<Option<Database>>,
    /// Drawn when the `data_dir` was made, so that replicas get different, stable client ids.
    pub instance: u32,
    _lock: File,
}

impl Store {
    /// Takes `data_dir` for this process alone.
    pub fn open(data_dir: &Path) -> anyhow::Result<Self> {
        let lock = lock(data_dir)?;
        let path = data_dir.join("state.redb");
        if !path.exists() {
            create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        }
        let mut store = Self { path, database: Mutex::new(None), instance: 0, _lock: lock };
        let (format, instance) = store.write(|transaction| {
            let meta = transaction.open_table(META)?;
            let get = |key| anyhow::Ok(meta.get(key)?.context("it is not afterwrite's")?.value());
            Ok((get("format")?, get("instance")?))
        })?;
        ensure!(
            format == FORMAT,
            "{} has format {format}, which a newer afterwrite wrote; this one reads format {FORMAT}",
            store.path.display()
        );
        store.instance = instance as u32;
        Ok(store)
    }

    /// Runs one transaction. It is synced when this returns.
    fn write<T>(&self, work: impl FnOnce(&WriteTransaction) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let mut slot = self.database.lock();
        let attempt = || {
            let database = match slot.take() {
                Some(database) => database,
                None => Database::builder().set_cache_size(CACHE_BYTES).open(&self.path)?,
            };
            let transaction = database.begin_write()?;
            let result = work(&transaction)?;
            transaction.commit()?;
            *slot = Some(database);
            anyhow::Ok(result)
        };
        attempt().with_context(|| format!("cannot use {}", self.path.display()))
    }
}

fn lock(data_dir: &Path) -> anyhow::Result<File> {
    let cannot_use = || format!("cannot use {} as data_dir", data_dir.display());
    fs::create_dir_all(data_dir).with_context(cannot_use)?;
    let file = File::create(data_dir.join("lock")).with_context(cannot_use)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!("the data_dir {} is in use by another afterwrite; give each its own", data_dir.display())
        }
        Err(TryLockError::Error(cause)) => Err(cause).with_context(cannot_use),
    }
}

/// The file gets its name only when it is complete, so a crash here leaves nothing unreadable.
fn create(path: &Path) -> anyhow::Result<()> {
    let draft = path.with_extension("new");
    File::create(&draft)?;
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(&draft)?;
    let transaction = database.begin_write()?;
    let mut meta = transaction.open_table(META)?;
    meta.insert("format", FORMAT)?;
    meta.insert("instance", RandomState::new().hash_one(path))?;
    drop(meta);
    transaction.commit()?;
    drop(database);
    fs::rename(&draft, path)?;
    Ok(File::open(path.with_file_name("."))?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        store.write(|transaction| Ok(transaction.open_table(META)?.insert("format", 2).map(drop)?)).unwrap();
        drop(store);
        let error = Store::open(dir.path()).err().unwrap().to_string();
        assert!(error.contains("format 2, which a newer afterwrite wrote"), "{error}");
    }
}
