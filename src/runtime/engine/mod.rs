//! Runs the triggers that have logic. They read the journal, and append their outputs to it.
//!
//! A `worker` is a thread with one `cursor`. Each stage that it runs has a `seat`, which knows the
//! stage's `history` of definitions. Its outputs leave through a `JournalOutlet`.

mod cursor;
mod history;
mod outlet;
mod seat;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

pub use cursor::Cursor;
pub use history::{Histories, known_end};

use super::{Sources, Storage};
use crate::bell::Bell;
use crate::config::{Config, WhenFull};
use crate::metrics::Metrics;
use crate::trigger::{StageDefinition, Surroundings};
use history::History;
use worker::{Orders, Setup, Worker};

/// Well above what the JavaScript engine may use of it.
const STACK_LEN: usize = 8 << 20;

/// Workers that can end together.
#[derive(Default)]
struct Wave {
    finish: CancellationToken,
    /// Each is dropped when its worker has ended.
    endings: Vec<oneshot::Receiver<()>>,
}

impl Wave {
    async fn ended(&mut self) {
        while let Some(ending) = self.endings.last_mut() {
            let _dropped = ending.await;
            self.endings.pop();
        }
    }
}

#[derive(Default)]
pub struct Engine {
    pub cursors: Vec<Arc<Cursor>>,
    /// BEFORE triggers, and then the AFTER triggers that read their output.
    waves: [Wave; 2],
    halt: CancellationToken,
    abort: CancellationToken,
    bells: Vec<Bell>,
}

impl Engine {
    /// The routes must have their starting points, since outputs may come at once.
    pub fn start(&mut self, workers: Vec<Prepared>) -> anyhow::Result<()> {
        let mut loading = Vec::new();
        for Prepared { setup, is_before } in workers {
            let [before, after] = &mut self.waves;
            let wave = if is_before { before } else { after };
            let ((ends, ending), (loaded, is_loaded)) =
                (oneshot::channel::<()>(), std::sync::mpsc::channel());
            let orders = Orders { finish: wave.finish.clone(), halt: self.halt.clone() };
            wave.endings.push(ending);
            loading.push(is_loaded);
            // A script's engine cannot move between threads, so each worker loads its own.
            std::thread::Builder::new().name("triggers".into()).stack_size(STACK_LEN).spawn(move || {
                let _ends = ends;
                match Worker::load(setup) {
                    Ok(worker) => loaded.send(Ok(())).map(|()| worker.run(&orders)),
                    Err(cause) => loaded.send(Err(cause)),
                }
            })?;
        }
        loading.into_iter().try_for_each(|is_loaded| is_loaded.recv().context("a trigger's thread failed")?)
    }

    /// Shares the stages out among workers. One that can be slow gets its own, and so slows no other.
    pub fn prepare(
        &mut self,
        histories: Histories,
        config: &Config,
        sources: &Sources,
        storage: &Storage,
        metrics: &Metrics,
    ) -> Vec<Prepared> {
        let names: BTreeSet<_> = histories
            .definitions()
            .flat_map(StageDefinition::triggers)
            .map(|trigger| &trigger.name)
            .collect();
        let surroundings = Surroundings {
            feedback: config.feedback.clone(),
            metrics: Arc::new(names.into_iter().map(|name| (name.clone(), metrics.trigger(name))).collect()),
            abort: self.abort.clone(),
        };
        let journal = &config.general.journal;
        if !surroundings.metrics.is_empty() && journal.when_full == WhenFull::Block {
            storage.journal.reserve(journal.max_size.0 / 4);
        }
        let is_light = |history: &History| {
            config.triggers.get(&history.name).is_some_and(|trigger| !trigger.findings.is_heavy)
        };
        let (light, heavy): (Vec<_>, Vec<_>) = histories.0.into_iter().partition(is_light);
        let groups =
            heavy.into_iter().map(|history| vec![history]).chain([light]).filter(|group| !group.is_empty());
        let prepare = |histories: Vec<History>| {
            let (cursor, bell) = (Arc::new(Cursor::new(&histories, metrics)), storage.bell_for_new_frames());
            self.cursors.push(cursor.clone());
            self.bells.push(bell.clone());
            Prepared {
                is_before: histories.iter().any(History::is_before),
                setup: Setup {
                    histories,
                    cursor,
                    bell,
                    storage: storage.clone(),
                    surroundings: surroundings.clone(),
                    hearings: sources.hearings.clone(),
                    precisions: sources.precisions.clone(),
                    max_unsaved: journal.max_size.0 / 8,
                },
            }
        };
        groups.map(prepare).collect()
    }

    /// Waits until each stage has read the journal to its end and saved its state. The sources must have ended.
    pub async fn catch_up(&mut self) {
        for wave in &mut self.waves {
            wave.finish.cancel();
            self.bells.iter().for_each(Bell::ring);
            wave.ended().await;
        }
    }

    /// Waits until each stage has finished the frame that it is at, and saved its state.
    pub async fn halt(&mut self) {
        self.halt.cancel();
        self.catch_up().await;
    }
}

impl Drop for Engine {
    /// Whatever still runs is left at its last checkpoint.
    fn drop(&mut self) {
        self.abort.cancel();
        self.bells.iter().for_each(Bell::ring);
    }
}

/// A worker that has not started.
pub struct Prepared {
    setup: Setup,
    is_before: bool,
}
