//! A thread that runs one worker after another, and the engine's handle to it.
//!
//! A change of configuration pauses the worker and starts a new one. The thread keeps the stage instances
//! in between, because a stage cannot move between threads.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::command::{SharedCommand, WorkerCommand};
use super::cursor::Cursor;
use super::worker::{RunOutcome, Worker, WorkerSetup};
use crate::journal::{Checkpoints, Journal, PendingFrame};
use crate::notifier::Notifier;
use crate::storage::Storage;

/// The stack size of a thread that compiles or evaluates expressions. It is large because expressions nest.
pub const STACK_LEN: usize = 8 << 20;

/// Says which stages a thread takes. A thread keeps its kind for life.
///
/// A BEFORE stage is never light: its name, `before:<source>`, is one that no trigger may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThreadKind {
    /// Runs the BEFORE triggers of one source.
    Before,
    /// Runs any number of light AFTER triggers.
    Shared,
    /// Runs one AFTER trigger that can be slow, or several once the limit on such threads is reached.
    Dedicated,
}

/// The state of a thread, as the engine sees it.
///
/// A thread starts `Paused`. [`WorkerThread::resume`] sends it a setup, which makes it `Loading`.
/// [`WorkerThread::wait_until_loaded`] makes it `Running`. [`WorkerThread::wait_for_pause`] makes it `Paused`
/// again if the worker reports a pause in time, and otherwise `Abandoned`, which is final.
///
/// Only these calls change the state. A thread that exits by itself keeps its last state, and
/// [`WorkerThread::has_ended`] tells of the exit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    /// The thread has no worker, and waits for a setup.
    Paused,
    /// The thread was sent a setup, and the engine has yet to receive the report that it is loaded.
    Loading,
    /// The worker is loaded, or has failed to load, and the engine has received no report of a pause.
    Running,
    /// The worker did not pause, and is gone. Its stages must go on from their last checkpoint.
    Abandoned,
}

/// A message from a thread to the engine.
///
/// For each setup, the thread sends `Loaded`, and later `Paused` if the worker pauses. When a worker ends in
/// any other way, the thread exits without a report, which closes the channel.
enum Report {
    /// The worker has loaded its stages, and begins to read the journal.
    Loaded,
    /// The worker has saved all its state, and the thread waits for the next setup.
    Paused,
}

/// The engine's handle to a thread that runs workers.
pub struct WorkerThread {
    /// The names of the stages that the thread runs.
    pub stages: BTreeSet<String>,
    pub kind: ThreadKind,
    state: ThreadState,
    /// The cursor of the latest worker. `None` before the first.
    pub cursor: Option<Arc<Cursor>>,
    /// Wakes the worker for a new frame or a new command.
    pub notifier: Notifier,
    /// Ends the worker and its scripts at once, without a checkpoint.
    pub abort: CancellationToken,
    command: SharedCommand,
    /// Sends the thread the setup of its next worker. `None` once the thread is to start no further worker.
    setups: Option<mpsc::Sender<WorkerSetup>>,
    reports: mpsc::Receiver<Report>,
    /// Cancelled when the thread exits, even by a panic. Unlike `reports`, async code can wait for it.
    exited: CancellationToken,
}

impl WorkerThread {
    /// Starts a thread, which is paused until [`Self::resume`] gives it a setup.
    pub fn spawn(kind: ThreadKind, storage: &Storage) -> anyhow::Result<Self> {
        let (setup_sender, setup_receiver) = mpsc::channel();
        let (report_sender, report_receiver) = mpsc::channel();
        let command = SharedCommand::default();
        let exited = CancellationToken::new();
        std::thread::Builder::new().name("triggers".into()).stack_size(STACK_LEN).spawn({
            let command = command.clone();
            let exit_guard = exited.clone().drop_guard();
            move || {
                let _exit_guard = exit_guard;
                run_workers(setup_receiver, report_sender, &command);
            }
        })?;
        Ok(Self {
            stages: BTreeSet::new(),
            kind,
            state: ThreadState::Paused,
            cursor: None,
            notifier: storage.notifier_for_new_frames(),
            abort: CancellationToken::new(),
            command,
            setups: Some(setup_sender),
            reports: report_receiver,
            exited,
        })
    }

    pub fn is_paused(&self) -> bool {
        self.state == ThreadState::Paused
    }

    /// Starts a new worker on a paused thread. [`Self::wait_until_loaded`] must follow.
    pub fn resume(&mut self, setup: WorkerSetup) {
        self.stages = setup.all_versions.iter().map(|stage_versions| stage_versions.name.clone()).collect();
        self.cursor = Some(setup.cursor.clone());
        self.state = ThreadState::Loading;
        if let Some(setups) = &self.setups {
            // The pause is withdrawn first, or the new worker could see it.
            self.command.withdraw_pause();
            // The send fails if the thread has exited, which `wait_until_loaded` reports.
            let _ = setups.send(setup);
        }
    }

    /// Waits until a worker that is loading has loaded its stages. Fails if the thread has exited instead.
    pub fn wait_until_loaded(&mut self) -> anyhow::Result<()> {
        if self.state != ThreadState::Loading {
            return Ok(());
        }
        // A failure is reported only once, so the thread leaves `Loading` in either case.
        self.state = ThreadState::Running;
        let report = self.reports.recv().context("a trigger's thread failed")?;
        self.apply_report(report);
        Ok(())
    }

    fn apply_report(&mut self, report: Report) {
        self.state = match report {
            Report::Loaded => ThreadState::Running,
            Report::Paused => ThreadState::Paused,
        };
    }

    /// Tells the worker to pause. [`Self::wait_for_pause`] must follow.
    pub fn ask_to_pause(&self) {
        self.send_command(WorkerCommand::Pause);
    }

    /// Waits until the worker has paused. Abandons the thread if it exits, or if the `deadline` passes first.
    pub fn wait_for_pause(&mut self, deadline: Instant, journal: &Journal) {
        while matches!(self.state, ThreadState::Loading | ThreadState::Running) {
            match self.reports.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(report) => self.apply_report(report),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    let triggers = Vec::from_iter(self.stages.iter().map(String::as_str)).join(", ");
                    warn!(
                        triggers,
                        "a trigger was too slow to pause, so it goes on from its last checkpoint and may repeat some outputs"
                    );
                    self.abandon(journal);
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => self.abandon(journal),
            }
        }
    }

    /// Aborts the worker, and waits until it is gone and its outputs are synced.
    fn abandon(&mut self, journal: &Journal) {
        self.abort.cancel();
        self.setups = None;
        // The channel closes once the thread has dropped its stages. A pause that is reported now is too
        // late.
        while self.reports.recv().is_ok() {}
        self.state = ThreadState::Abandoned;
        // The worker's successor must find the checkpoints of the outputs so far, so wait for an empty frame
        // behind them. The wait fails only if the journal is closed.
        let _ = journal.append_derived(PendingFrame::only_checkpoints(Checkpoints::new())).blocking_recv();
    }

    /// Whether the thread will never run a worker again, since it has exited or was abandoned.
    pub fn has_ended(&self) -> bool {
        self.state == ThreadState::Abandoned || self.exited.is_cancelled()
    }

    /// Tells the worker to end at the journal's head, and the thread to exit. A paused thread exits at once.
    pub fn finish(&mut self) {
        self.setups = None;
        self.send_command(WorkerCommand::Finish);
    }

    /// Tells the worker to end after its current frame.
    pub fn halt(&self) {
        self.send_command(WorkerCommand::Halt);
    }

    fn send_command(&self, command: WorkerCommand) {
        self.command.raise_to(command);
        self.notifier.notify();
    }

    pub async fn wait_for_exit(&self) {
        self.exited.cancelled().await;
    }
}

impl Drop for WorkerThread {
    /// Aborts a worker that still runs, which leaves its stages at their last checkpoint.
    fn drop(&mut self) {
        self.abort.cancel();
        self.notifier.notify();
    }
}

/// The body of a thread. Runs a worker for each setup, until one does not pause or the engine closes a
/// channel.
fn run_workers(setups: mpsc::Receiver<WorkerSetup>, reports: mpsc::Sender<Report>, command: &SharedCommand) {
    let mut instances = Vec::new();
    for setup in setups {
        let worker = Worker::load(setup, instances);
        if reports.send(Report::Loaded).is_err() {
            return;
        }
        instances = match worker.run(command) {
            RunOutcome::Paused(instances) => instances,
            RunOutcome::PauseFailed
            | RunOutcome::Finished
            | RunOutcome::Halted
            | RunOutcome::NoStagesLeft
            | RunOutcome::Aborted => return,
        };
        if reports.send(Report::Paused).is_err() {
            return;
        }
    }
}
