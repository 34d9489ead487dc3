//! `afterwrite run`

use std::path::PathBuf;

use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tracing::info;

use super::reload::Reloader;
use super::{BadUsage, ConfigFile, logging};
use crate::admin::Server;
use crate::config::Config;
use crate::control::Control;
use crate::metrics::Metrics;
use crate::setting::{Invalid, ReadFiles};
use crate::source::SourceSettings;
use crate::source::iotdb_wal::Until;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: ConfigFile,
    /// Forward what is in the WAL now and exit. It needs no data_dir, and serves no metrics
    #[arg(long)]
    once: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let (signals, hangup) =
        (StopSignals::listen()?, (!arguments.once).then(|| signal(SignalKind::hangup())).transpose()?);
    let config = arguments.file.load()?;
    logging::start(config.general.log);
    match hangup {
        Some(hangup) => serve(arguments.file.config, config, signals, hangup).await,
        None => once(config, signals).await,
    }
}

async fn open(config: Config, data_dir: PathBuf, metrics: Metrics, until: Until) -> anyhow::Result<Control> {
    let files = ReadFiles::take();
    spawn_blocking(move || Control::open(config, files, &data_dir, metrics, until)).await?
}

async fn serve(
    path: PathBuf,
    config: Config,
    mut signals: StopSignals,
    hangup: Signal,
) -> anyhow::Result<()> {
    let missing = Invalid::new("data_dir", "is missing; name a folder on a disk that outlasts restarts");
    let data_dir = config.general.data_dir.clone().ok_or_else(|| config.places.locate(&missing))?;
    let metrics = Metrics::default();
    metrics.add_process();
    let control = open(config, data_dir.to_path_buf(), metrics, Until::Stopped).await?;
    let mut server = Server::new(&control);
    let ready = server.readiness();
    let running = async {
        server.listen(&control.config()).await?;
        control.start_sources().made().await?;
        ready.set(true);
        info!("ready");
        Reloader { path, control: control.clone(), server }.run(hangup).await
    };
    let outcome: anyhow::Result<()> = signals.interrupt(running).await.unwrap_or(Ok(()));
    ready.set(false);
    info!("stopping");
    control.into_runtime().await?.stop(signals.next()).await?;
    info!("stopped");
    outcome
}

async fn once(mut config: Config, mut signals: StopSignals) -> anyhow::Result<()> {
    if let Some((name, _)) =
        config.sources.iter().find(|(_, source)| !matches!(source, SourceSettings::IotdbWal(_)))
    {
        return Err(
            BadUsage(format!("--once reads logs to their end, and the source {name} has no end")).into()
        );
    }
    // Files that are held open can wait, so nothing needs to be dropped.
    config.general.journal.block_when_full();
    let scratch;
    let data_dir = match &config.general.data_dir {
        Some(data_dir) => data_dir.to_path_buf(),
        None => {
            scratch = tempfile::tempdir().context("cannot make a temporary data_dir")?;
            scratch.path().into()
        }
    };
    let control = open(config, data_dir, Metrics::default(), Until::CaughtUp).await?;
    let first_attempts = control.start_sources();
    let mut runtime = control.into_runtime().await?;
    let running = async {
        first_attempts.made().await?;
        runtime.caught_up().await;
        Ok(())
    };
    let outcome: Option<anyhow::Result<()>> = signals.interrupt(running).await;
    let all_delivered = runtime.stop(signals.next()).await?;
    outcome.context("interrupted")??;
    ensure!(all_delivered, "not all points were delivered");
    Ok(())
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// `None` if a signal comes before the work ends.
    async fn interrupt<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            () = self.next() => None,
        }
    }
}
