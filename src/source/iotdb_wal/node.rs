//! Follows one WAL node: its files in order, across restarts of either side.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tracing::{error, info};

use super::databases::Databases;
use super::file_watcher::FolderEvent;
use super::held_file::HeldFile;
use super::log_reader::{FileState, LogItem, LogReader, ReadOutcome};
use super::position::WalPosition;
use super::tailer::EntryHandler;

/// How long a file's length must stay the same for it to count as quiet. IoTDB writes a trailer, or repairs
/// a file, in far less than this.
const QUIET_AFTER: Duration = Duration::from_secs(1);

/// The most bytes that a file without entries has.
const MAX_EMPTY_FILE_LEN: u64 = 64;

/// The files of a folder, for as long as it only gains later ones. Any other change begins a new
/// `FolderVersion`, whose files may be the same log or a new one.
#[derive(Debug)]
struct FolderVersion {
    /// When the folder was created, if the file system tells.
    born: Option<SystemTime>,
    /// The WAL files that are still needed, by their version.
    files: BTreeMap<u64, Arc<HeldFile>>,
    databases: Databases,
    /// Whether the node's position has been checked against these files.
    is_aligned: bool,
    /// Whether the folder was deleted or replaced, so that no more files will come.
    is_closed: bool,
}

/// Reads the files of one WAL folder in order, and reports gaps between them.
#[derive(Debug)]
pub struct WalNode {
    key: String,
    pub position: WalPosition,
    /// Whether `position` is meaningful: it was saved by an earlier run, or files of the node were seen.
    has_position: bool,
    /// The versions of the node's folder, oldest first. The first is being read.
    folder_versions: VecDeque<FolderVersion>,
    reader: LogReader,
    /// The length of the current file at the last read.
    file_len: u64,
    len_changed_at: Instant,
    /// The file's length and state at which the last read had to wait. Reading resumes when either changes.
    waiting_at: Option<(u64, FileState)>,
    /// Whether the last read failed. Only the first of a series of failures is logged.
    is_failing: bool,
}

impl WalNode {
    pub fn new(key: &str, saved: Option<WalPosition>) -> Self {
        Self {
            key: key.into(),
            position: saved.unwrap_or_default(),
            has_position: saved.is_some(),
            folder_versions: VecDeque::new(),
            reader: LogReader::default(),
            file_len: 0,
            len_changed_at: Instant::now(),
            waiting_at: None,
            is_failing: false,
        }
    }

    /// Applies a change that the file watcher has reported.
    pub fn apply_event(&mut self, event: FolderEvent) {
        let latest = self.folder_versions.back_mut();
        match (event, latest) {
            (FolderEvent::Folder { name, born }, latest) => {
                if let Some(latest) = latest {
                    latest.is_closed = true;
                }
                let databases = Databases::new(&name);
                self.folder_versions.push_back(FolderVersion {
                    born,
                    files: BTreeMap::new(),
                    databases,
                    is_aligned: false,
                    is_closed: false,
                });
            }
            (FolderEvent::File(file), Some(latest)) => {
                latest.files.insert(file.version, file);
            }
            (FolderEvent::CheckpointFile(file), Some(latest)) => latest.databases.add_checkpoint_file(file),
            (FolderEvent::Gone, Some(latest)) => latest.is_closed = true,
            (_, None) => {}
        }
    }

    /// Sets the starting position of a first run: after the newest entry if `at_end`, and otherwise before
    /// the oldest. Holes among the files that exist now do not count as gaps.
    pub fn start_first_run(&mut self, at_end: bool) {
        let Some(folder) = self.folder_versions.front_mut() else { return };
        let Some(newest) = folder.files.values().next_back().cloned() else { return };
        self.position.no_gaps_below = newest.version;
        self.position.folder_born = folder.born;
        self.has_position = true;
        folder.is_aligned = true;
        if at_end && let Some(handle) = newest.handle() {
            self.position.enter(&newest);
            let mut outcome = ReadOutcome::Paused;
            while outcome == ReadOutcome::Paused {
                outcome = skim(&mut self.reader, &handle, &mut |item| {
                    if let LogItem::Entry { entry, bytes, position, .. } = item {
                        self.position.advance(&entry, bytes, position);
                    }
                    ControlFlow::Continue(())
                });
            }
        }
    }

    /// Reports a gap if the node is known from an earlier run and has no folder, which then went while we
    /// were not running. Call it after the first scan.
    pub(super) fn check_presence(&mut self, handler: &mut EntryHandler<'_>) {
        if self.folder_versions.is_empty() && !self.position.retired {
            self.position.retired = true;
            handler.vanished(
                &self.key,
                self.position.version,
                self.position.last_index,
                "its folder went while afterwrite was not running",
            );
        }
    }

    pub fn has_files(&self) -> bool {
        self.folder_versions.iter().any(|folder| !folder.files.is_empty())
    }

    fn files(&self) -> impl Iterator<Item = &Arc<HeldFile>> {
        self.folder_versions.iter().flat_map(|folder| folder.files.values())
    }

    pub fn holds_deleted_files(&self) -> bool {
        self.files().filter_map(|file| file.handle()?.metadata().ok()).any(|file| file.nlink() == 0)
    }

    /// Whether a file after the current one has more than its head and trailer.
    fn has_later_entries(&self) -> bool {
        self.files().any(|file| file.version != self.position.version && file.len() > MAX_EMPTY_FILE_LEN)
    }

    /// Returns the newest file's version, and the offset at which its entries end now.
    pub fn end_of_log(&self) -> Option<(u64, u64)> {
        let newest = self.files().last().filter(|_| self.folder_versions.len() == 1)?;
        let handle = newest.handle()?;
        let mut reader = LogReader::default();
        while skim(&mut reader, &handle, &mut |_| ControlFlow::Continue(())) == ReadOutcome::Paused {}
        Some((newest.version, reader.position()))
    }

    /// Whether a file of which no entry has been read has any.
    pub fn has_unread_file(&self) -> bool {
        let has_begun = self.position.finished || self.reader.file_offset() > MAX_EMPTY_FILE_LEN;
        let is_current = |file: &&Arc<HeldFile>| file.version == self.position.version;
        self.has_later_entries()
            || (!has_begun
                && self.files().find(is_current).is_some_and(|file| file.len() > MAX_EMPTY_FILE_LEN))
    }

    pub fn unread_bytes(&self) -> u64 {
        let total: u64 = self.files().map(|file| file.len()).sum();
        total.saturating_sub(self.read_bytes())
    }

    /// Returns how many bytes of the current file are read.
    pub fn read_bytes(&self) -> u64 {
        if self.position.finished { 0 } else { self.reader.file_offset() }
    }

    /// Reads for one turn. Returns whether there is more to read right now.
    pub(super) fn read(&mut self, handler: &mut EntryHandler<'_>) -> bool {
        while !handler.is_stopping() {
            self.align(handler);
            let Some(folder) = self.folder_versions.front_mut() else { return false };
            let is_closed = folder.is_closed;
            let unread = self.position.unread_version();
            while let Some(read) = folder.files.first_entry().filter(|file| *file.key() < unread) {
                read.remove();
            }
            let is_last = folder.files.len() <= 1;
            let outcome = match folder.files.values().next().cloned() {
                Some(file) => self.read_file(&file, is_last, is_closed, handler),
                None => ReadOutcome::Waiting,
            };
            match outcome {
                ReadOutcome::Paused => return !handler.holds(&self.key),
                ReadOutcome::Ended => self.position.finished = true,
                ReadOutcome::Waiting if is_closed && is_last => {
                    self.folder_versions.pop_front();
                    self.position.retired = true;
                }
                ReadOutcome::Waiting => return false,
            }
        }
        false
    }

    /// Checks the position against a folder version that is about to be read. If its files are a new log,
    /// resets the position, and reports a gap unless the old log was retired.
    fn align(&mut self, handler: &mut EntryHandler<'_>) {
        let Some(folder) = self.folder_versions.front_mut() else { return };
        if folder.is_aligned {
            return;
        }
        let Some(&lowest) = folder.files.keys().next() else { return };
        let Some(&highest) = folder.files.keys().next_back() else { return };
        let old = self.position;
        let is_recreated = old.folder_born.zip(folder.born).is_some_and(|(then, now)| then != now);
        let fingerprint_agrees = old.fingerprint.and_then(|fingerprint| {
            let handle = folder.files.get(&fingerprint.version)?.open().ok()?.ok()?;
            Some(first_entry(&handle) == Some(fingerprint.first_entry))
        });
        let is_same_log = match fingerprint_agrees {
            // A shared node numbers its files anew at each start, and a client may send the same first row.
            Some(agrees) => agrees && !(is_recreated && folder.databases.is_shared()),
            None => lowest > old.version || (!is_recreated && highest >= old.version),
        };
        if !self.has_position {
            self.has_position = true;
            info!(node = self.key, "following a new WAL node");
        } else if !is_same_log {
            self.position = WalPosition::default();
            if !old.retired {
                handler.vanished(
                    &self.key,
                    old.version,
                    None,
                    "IoTDB began a new log while afterwrite was not running",
                );
                self.position.no_gaps_below = lowest;
            }
        }
        self.position.finished |= is_same_log && old.retired && lowest > old.version;
        self.position.retired = false;
        self.position.folder_born = folder.born;
        folder.is_aligned = true;
        self.reader = LogReader::at(self.position.offset);
        self.waiting_at = None;
    }

    /// Reads on in a file, and reports a gap if this file or earlier ones were lost. `is_last` says that
    /// the folder has no later file, and `is_closed` that it will get none.
    fn read_file(
        &mut self,
        file: &HeldFile,
        is_last: bool,
        is_closed: bool,
        handler: &mut EntryHandler<'_>,
    ) -> ReadOutcome {
        if file.version != self.position.version {
            if self.position.may_miss_entries_before(file) {
                let cause = format!("IoTDB deleted the files before {}", file.path.display());
                handler.vanished(&self.key, self.position.unread_version(), self.position.last_index, &cause);
            }
            self.position.enter(file);
            self.reader = LogReader::default();
            self.waiting_at = None;
        }
        if handler.holds(&self.key) {
            return ReadOutcome::Paused;
        }
        let outcome = file.open().and_then(|opened| match opened {
            Ok(handle) => self.read_entries(file, &handle, is_last, is_closed, handler),
            Err(why) => {
                handler.vanished(&self.key, file.version, self.position.last_index, why);
                Ok(ReadOutcome::Ended)
            }
        });
        let was_failing = self.is_failing;
        self.is_failing = outcome.is_err();
        match outcome {
            Ok(outcome) => outcome,
            Err(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                handler.vanished(
                    &self.key,
                    file.version,
                    self.position.last_index,
                    "it was deleted on a network file system",
                );
                ReadOutcome::Ended
            }
            Err(cause) => {
                if !was_failing {
                    error!(file = %file.path.display(), %cause, "cannot read a WAL file; the later entries of its folder wait until that works");
                }
                ReadOutcome::Waiting
            }
        }
    }

    /// Passes an open file's new entries to the handler, and advances the position.
    fn read_entries(
        &mut self,
        file: &HeldFile,
        handle: &File,
        is_last: bool,
        is_closed: bool,
        handler: &mut EntryHandler<'_>,
    ) -> io::Result<ReadOutcome> {
        let len = handle.metadata()?.len();
        if len != self.file_len {
            self.file_len = len;
            self.len_changed_at = Instant::now();
        }
        let state = if !is_last {
            FileState::Rolled
        } else if is_closed || handler.is_at_rest() || self.len_changed_at.elapsed() > QUIET_AFTER {
            FileState::Quiet
        } else {
            FileState::Growing
        };
        if self.waiting_at == Some((len, state)) {
            return Ok(ReadOutcome::Waiting);
        }
        let Some(folder) = self.folder_versions.front_mut() else { return Ok(ReadOutcome::Waiting) };
        let mut database_of = |memtable| folder.databases.of(memtable, state == FileState::Growing);
        let outcome = self.reader.read(handle, len, state, &mut database_of, &mut |item| match item {
            LogItem::Entry { entry, bytes, batches, position } => {
                let before = self.position;
                self.position.advance(&entry, bytes, position);
                handler.entry(&self.key, &before, &entry, batches)
            }
            LogItem::Damage { offset, cause } => {
                handler.damaged(&self.key, &file.path, offset, self.position.last_index, &cause);
                if handler.holds(&self.key) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            }
        })?;
        self.position.offset = self.reader.position();
        if outcome == ReadOutcome::Waiting {
            self.waiting_at = Some((len, state));
            folder.databases.forget_old_checkpoints();
        } else {
            self.waiting_at = None;
        }
        Ok(outcome)
    }
}

/// Reads entries whose points are not wanted.
fn skim(
    reader: &mut LogReader,
    file: &File,
    on_item: &mut dyn FnMut(LogItem<'_>) -> ControlFlow<()>,
) -> ReadOutcome {
    let any_database = Arc::<str>::from("");
    let len = file.metadata().map_or(0, |metadata| metadata.len());
    reader
        .read(file, len, FileState::Quiet, &mut |_| Some(any_database.clone()), on_item)
        .unwrap_or(ReadOutcome::Waiting)
}

/// Returns the checksum of a file's first entry, to compare with a fingerprint.
fn first_entry(file: &File) -> Option<u32> {
    let mut checksum = None;
    skim(&mut LogReader::default(), file, &mut |item| {
        if let LogItem::Entry { bytes, .. } = item {
            checksum = Some(crc32fast::hash(bytes));
        }
        ControlFlow::Break(())
    });
    checksum
}
