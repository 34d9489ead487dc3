//! Reloads the configuration on SIGHUP, and when a file that it was read from has changed.

use std::path::PathBuf;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::logging;
use super::signals::StopSignals;
use crate::admin::Server;
use crate::config::Config;
use crate::control::{Control, Unfinished};
use crate::setting::{FileRecorder, ReadFiles};

/// How often the files are checked. Polling by path follows a swapped link, which a watch on a file would
/// not.
const POLL: Duration = Duration::from_secs(1);

/// Watches the configuration's files, and applies their changes.
pub struct Reloader {
    pub path: PathBuf,
    pub control: Control,
    pub server: Server,
    pub signals: StopSignals,
    /// The last reload was cut short, and [`Control::reconcile`] will complete it.
    pub is_unfinished: bool,
}

impl Reloader {
    /// Reloads when needed, reconciles and samples, once per poll or SIGHUP. Returns only with an error.
    pub async fn run(mut self, mut hangup: Signal) -> anyhow::Result<()> {
        let mut last_seen = ReadFiles::default();
        loop {
            let is_asked = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            (self, last_seen) = spawn_blocking(move || {
                let known = self.control.files.lock().clone();
                let seen = known.as_they_are_now();
                // A change counts once two polls agree, so that a file is not read while it is being written.
                let mut has_changed = seen != known && seen == last_seen;
                // Kubernetes swaps a ConfigMap's files also when they have not changed. After a failed reload, a
                // touched file asks for another try.
                if has_changed
                    && seen.has_same_content(&known)
                    && self.control.metrics.reloads().is_current.get()
                {
                    self.control.files.lock().replace(&known, seen.clone());
                    has_changed = false;
                }
                if self.control.take_reload_request() || is_asked || has_changed {
                    self.reload(seen.clone());
                }
                if self.control.reconcile() && self.is_unfinished {
                    self.is_unfinished = false;
                    self.control.metrics.reloads().is_current.set(true);
                    info!("the configuration is reloaded");
                }
                self.control.sample();
                (self, seen)
            })
            .await?;
        }
    }

    /// Reloads, reports the outcome, and updates the list of watched files. `seen` has their stamps from
    /// before the reload.
    fn reload(&mut self, seen: ReadFiles) {
        let files = FileRecorder::default();
        let outcome = self.try_reload(&files);
        let mut read = files.take();
        let metrics = self.control.metrics.reloads();
        metrics.is_current.set(outcome.is_ok());
        self.is_unfinished = outcome.as_ref().is_err_and(|cause| cause.is::<Unfinished>());
        match outcome {
            Ok(()) => info!("the configuration is reloaded"),
            Err(ref cause) => {
                read.add(seen.clone());
                metrics.last_error.set(&format!("{cause:#}"));
                let outcome = if self.is_unfinished {
                    "the reload is only partly in effect; the rest is tried again until it works"
                } else {
                    "the reload has failed; the configuration from before goes on"
                };
                error!(cause = format!("{cause:#}"), "{outcome}");
            }
        }
        self.control.files.lock().replace(&seen, read);
        let counter = if outcome.is_ok() { metrics.succeeded } else { metrics.failed };
        counter.inc();
    }

    fn try_reload(&mut self, files: &FileRecorder) -> anyhow::Result<()> {
        let known_warnings = self.control.config().warnings();
        let checked = self.control.check_reload(Config::load(&self.path, files)?)?;
        Handle::current().block_on(self.server.listen(checked.config()))?;
        logging::start(checked.config().general.log);
        self.signals.set_timeout(checked.config().general.shutdown_timeout.0);
        for warning in checked.config().warnings() {
            if !known_warnings.contains(&warning) {
                warn!("{warning}");
            }
        }
        self.control.reload(checked)
    }
}
