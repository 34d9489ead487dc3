//! Stores definitions, progress, state, alerts and dead letters in one redb file, beside the journal in
//! `data_dir`.
//!
//! The table `meta` holds the format version, which covers every table and record here.

mod alerts;
mod dead_letters;
mod leased_letters;
mod progress;
mod records;
mod stages;
mod state_rows;
mod write_budget;

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use tracing::{info, warn};

pub use dead_letters::{DeadLetter, DeadLetters, Origin, StoredLetter};
pub use progress::{Position, RouteName, RouteProgress, Span};
pub use records::Record;
pub use stages::{SavedStage, StageChange};
pub use state_rows::{StateRows, chunks};
pub use write_budget::WriteBudget;

/// The name of the thread that verifies the file. A panic on that thread is turned into an error.
pub const VERIFYING_THREAD: &str = "verify-store";

const FORMAT: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const CACHE_BYTES: usize = 1 << 20;
/// The fewest freed bytes for which the file is compacted.
const MIN_SHRINK_LEN: u64 = 4 << 20;

/// The state file, and the lock on `data_dir`.
pub struct Store {
    path: PathBuf,
    /// The open database, or `None` after a failed write. After an I/O error redb refuses all work until it
    /// is opened again.
    database: Mutex<Option<Database>>,
    /// A random number drawn when the `data_dir` was made, so that replicas get different, stable client ids.
    pub instance: u32,
    _lock: File,
}

impl Store {
    /// Locks `data_dir` for this process, and opens or creates the state file.
    pub fn open(data_dir: &Path) -> anyhow::Result<Self> {
        let lock = lock(data_dir)?;
        let path = data_dir.join("state.redb");
        if !path.exists() {
            if data_dir.join("journal").exists() {
                warn!(
                    data_dir = %data_dir.display(),
                    "state.redb is missing beside the journal, so afterwrite starts without its state and its MQTT sessions; if this is a copy, restore the whole data_dir"
                );
            } else {
                info!(data_dir = %data_dir.display(), "the data_dir is new, so afterwrite starts without a past");
            }
            create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        }
        let database = open_verified(&path).with_context(|| {
            format!("cannot use {}; restore it, or remove it to start without its progress", path.display())
        })?;
        let mut store = Self { path, database: Mutex::new(Some(database)), instance: 0, _lock: lock };
        let (format, instance) = store.write(|transaction| {
            let meta = transaction.open_table(META)?;
            let get = |key| anyhow::Ok(meta.get(key)?.context("it is not afterwrite's")?.value());
            Ok((get("format")?, get("instance")?))
        })?;
        ensure!(
            format == FORMAT,
            "{} has format {format}, which a newer afterwrite wrote; this one reads format {FORMAT}, so run the newer one on this data_dir",
            store.path.display()
        );
        store.instance = instance as u32;
        store.recover_stages()?;
        Ok(store)
    }

    /// Runs one read transaction. Other threads can write meanwhile. A table must have been written before it
    /// can be read.
    fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let begin = || {
            let mut slot = self.database.lock();
            let database = self.reopened(slot.take())?;
            anyhow::Ok(slot.insert(database).begin_read()?)
        };
        let result = begin().and_then(|transaction| work(&transaction));
        result.with_context(|| format!("cannot use {}", self.path.display()))
    }

    /// Runs one write transaction, which is synced when this returns.
    fn write<T>(&self, work: impl FnOnce(&WriteTransaction) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let mut slot = self.database.lock();
        let attempt = || {
            let database = self.reopened(slot.take())?;
            let transaction = database.begin_write()?;
            let result = work(&transaction)?;
            transaction.commit()?;
            *slot = Some(database);
            anyhow::Ok(result)
        };
        let result = attempt();
        // A fair unlock lets a waiting thread go before this thread's next transaction.
        MutexGuard::unlock_fair(slot);
        result.with_context(|| format!("cannot use {}", self.path.display()))
    }

    /// Gives the file's free space back to the disk, if the `freed` bytes are a good part of the file.
    /// Returns whether the file was compacted, which is impossible while a read is under way.
    fn shrink_after(&self, freed: u64) -> bool {
        let is_worthwhile =
            freed >= MIN_SHRINK_LEN && fs::metadata(&self.path).is_ok_and(|file| freed >= file.len() / 8);
        if !is_worthwhile {
            return false;
        }
        let mut slot = self.database.lock();
        slot.as_mut().is_some_and(|database| database.compact(redb::CompactionMode::Balanced).is_ok())
    }

    /// Returns the given database, or opens the file again if there is none.
    fn reopened(&self, database: Option<Database>) -> anyhow::Result<Database> {
        match database {
            Some(database) => Ok(database),
            None => Ok(Database::builder().set_cache_size(CACHE_BYTES).open(&self.path)?),
        }
    }
}

/// Creates `data_dir` if need be, and locks it for as long as the returned file is open.
fn lock(data_dir: &Path) -> anyhow::Result<File> {
    let cannot_use = || format!("cannot use {} as data_dir", data_dir.display());
    fs::create_dir_all(data_dir).with_context(cannot_use)?;
    let file = File::create(data_dir.join("lock")).with_context(cannot_use)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "the data_dir {} is in use by another afterwrite; wait until that has stopped, or give each its own",
                data_dir.display()
            )
        }
        Err(TryLockError::Error(cause)) => Err(cause).with_context(cannot_use),
    }
}

/// Opens the database and verifies its checksums. That runs on a thread of its own, because redb trusts a
/// file that was closed cleanly, and can panic on one that was damaged since.
fn open_verified(path: &Path) -> anyhow::Result<Database> {
    let verify = || {
        let mut database = Database::builder().set_cache_size(CACHE_BYTES).open(path)?;
        database.check_integrity()?;
        Ok(database)
    };
    std::thread::scope(|scope| {
        let verifying =
            std::thread::Builder::new().name(VERIFYING_THREAD.into()).spawn_scoped(scope, verify)?;
        verifying.join().ok().context("it is damaged")?
    })
}

/// Creates an empty state file. The file gets its name only when it is complete, so a crash here leaves
/// nothing unreadable.
fn create(path: &Path) -> anyhow::Result<()> {
    let pending = path.with_extension("new");
    // Definitions can hold passwords.
    File::create(&pending)?.set_permissions(Permissions::from_mode(0o600))?;
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(&pending)?;
    let transaction = database.begin_write()?;
    let mut meta = transaction.open_table(META)?;
    meta.insert("format", FORMAT)?;
    meta.insert("instance", getrandom::u64()?)?;
    drop(meta);
    transaction.commit()?;
    drop(database);
    fs::rename(&pending, path)?;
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

    #[test]
    fn the_store_can_be_read_after_a_failed_write() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        store.write::<()>(|_| bail!("no space")).unwrap_err();
        let format =
            store.read(|transaction| Ok(transaction.open_table(META)?.get("format")?.unwrap().value()));
        assert_eq!(format.unwrap(), FORMAT);
    }

    #[test]
    fn a_flipped_bit_is_refused_or_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let name = RouteName { trigger: "t".into(), sink: "s".into() };
        let progress =
            RouteProgress { queues: vec![Position::at_frame(123_456_789); 8], ..RouteProgress::default() };
        Store::open(dir.path()).unwrap().save_progress([(&name, Some(&progress))]).unwrap();
        let path = dir.path().join("state.redb");
        let mut rng = fastrand::Rng::with_seed(1);
        let whole = fs::read(&path).unwrap();
        let in_use: Vec<_> = (0..whole.len()).filter(|at| whole[*at] != 0).collect();
        let digit = whole.windows(9).position(|bytes| bytes == b"123456789").unwrap();
        for at in std::iter::repeat_with(|| in_use[rng.usize(..in_use.len())]).take(300).chain([digit]) {
            let mut damaged = whole.clone();
            *damaged.get_mut(at).unwrap() ^= 1;
            fs::write(&path, damaged).unwrap();
            if let Ok(store) = Store::open(dir.path()) {
                assert_eq!(store.progress().unwrap().get(&name), Some(&progress), "at {at}");
            }
        }
    }
}
