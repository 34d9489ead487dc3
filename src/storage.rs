//! Everything in `data_dir`: the journal, the store and the dead letters.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::General;
use crate::journal::{Journal, JournalEvent};
use crate::lease::Leases;
use crate::metrics::{JournalMetrics, Metrics};
use crate::notifier::Notifier;
use crate::store::{DeadLetters, Store, WriteBudget};

/// Handles to the open files. Clones share them.
#[derive(Clone)]
pub struct Storage {
    pub store: Arc<Store>,
    pub dead_letters: DeadLetters,
    pub journal: Journal,
    /// The leases that the journal's frames can belong to. None outlasts the process.
    pub leases: Leases,
    /// The budget that the checkpoints of all stages share.
    pub checkpoint_budget: WriteBudget,
    pub metrics: JournalMetrics,
    /// Notified whenever the journal has no room for a frame.
    pub journal_full: Notifier,
    /// Notified whenever the journal has synced new frames.
    readers: Arc<Mutex<Vec<Notifier>>>,
}

impl Storage {
    /// Opens the files. `known_end` reads from the store an offset that the journal once reached.
    pub fn open(
        data_dir: &Path,
        settings: &General,
        metrics: &Metrics,
        known_end: impl FnOnce(&Store) -> anyhow::Result<u64>,
    ) -> anyhow::Result<Self> {
        let store = Arc::new(Store::open(data_dir)?);
        let dead_letters =
            DeadLetters::open(store.clone(), settings.dead_letters.max_size.0, metrics.dead_letters())?;
        let readers = Arc::new(Mutex::new(Vec::<Notifier>::new()));
        let journal_full = Notifier::default();
        let wake_readers = {
            let readers = readers.clone();
            move || {
                for reader in readers.lock().iter() {
                    reader.notify();
                }
            }
        };
        let leases = Leases::new(wake_readers.clone());
        let on_event = {
            let journal_full = journal_full.clone();
            move |event| match event {
                JournalEvent::Synced => wake_readers(),
                JournalEvent::Full => journal_full.notify(),
            }
        };
        let max_size = settings.journal.max_size.0;
        let journal = Journal::open(
            &data_dir.join("journal"),
            max_size,
            known_end(&store)?,
            metrics.journal(),
            on_event,
        )?;
        Ok(Self {
            store,
            dead_letters,
            journal,
            leases,
            checkpoint_budget: WriteBudget::default(),
            metrics: metrics.journal(),
            journal_full,
            readers,
        })
    }

    /// Returns a notifier that wakes its holder after each sync of the journal.
    pub fn notifier_for_new_frames(&self) -> Notifier {
        let notifier = Notifier::default();
        let mut readers = self.readers.lock();
        readers.retain(Notifier::is_shared);
        readers.push(notifier.clone());
        notifier
    }
}
