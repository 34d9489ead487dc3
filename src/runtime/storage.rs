//! Opens everything in `data_dir`.

use std::path::Path;
use std::sync::Arc;

use super::resume;
use crate::bell::Bell;
use crate::config::General;
use crate::journal::{Event, Journal, Marks};
use crate::metrics::{JournalMetrics, Metrics};
use crate::store::{DeadLetters, Store};

pub struct Storage {
    pub store: Arc<Store>,
    pub dead_letters: DeadLetters,
    pub journal: Journal,
    /// As they were when the journal was opened.
    pub marks: Marks,
    pub metrics: JournalMetrics,
    /// Rung by the journal when it has new frames.
    pub dispatcher_bell: Bell,
    /// Rung by the journal when it is full.
    pub keeper_bell: Bell,
}

impl Storage {
    pub fn open(data_dir: &Path, settings: &General, all_metrics: &Metrics) -> anyhow::Result<Self> {
        let store = Arc::new(Store::open(data_dir)?);
        let dead_letters =
            DeadLetters::open(store.clone(), settings.dead_letters.max_size.0, all_metrics.dead_letters())?;
        let (dispatcher_bell, keeper_bell, metrics) =
            (Bell::default(), Bell::default(), all_metrics.journal());
        let (synced, full) = (dispatcher_bell.clone(), keeper_bell.clone());
        let notify = move |event| match event {
            Event::Synced => synced.ring(),
            Event::Full => full.ring(),
        };
        let known_end = resume::known_end(&store.progress()?);
        let (journal, marks) = Journal::open(
            &data_dir.join("journal"),
            settings.journal.max_size.0,
            known_end,
            metrics.clone(),
            notify,
        )?;
        Ok(Self { store, dead_letters, journal, marks, metrics, dispatcher_bell, keeper_bell })
    }
}
