//! `afterwrite run`: runs the pipeline until a signal stops it, or with `--once` until the logs are read.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tracing::info;

use super::reload::Reloader;
use super::signals::StopSignals;
use super::{BadUsage, ConfigFile, logging};
use crate::admin::Server;
use crate::config::Config;
use crate::control::Control;
use crate::metrics::Metrics;
use crate::setting::Invalid;
use crate::sink::stdout;
use crate::source::Until;
use crate::topology::Topology;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: ConfigFile,
    /// Forward what is in the WAL now and exit. It needs no data_dir, and serves no metrics
    #[arg(long)]
    once: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let signals = StopSignals::listen()?;
    let hangup = if arguments.once { None } else { Some(signal(SignalKind::hangup())?) };
    let config = arguments.file.load()?;
    signals.set_timeout(config.general.shutdown_timeout.0);
    logging::start(config.general.log);
    logging::write_in_background()?;
    match hangup {
        Some(hangup) => serve(arguments.file.config, config, signals, hangup).await,
        None => once(config, signals).await,
    }
}

/// Runs a configuration until a signal stops it.
pub async fn run_file(config: PathBuf) -> anyhow::Result<()> {
    run(Arguments { file: ConfigFile { config }, once: false }).await
}

async fn open(config: Config, data_dir: PathBuf, metrics: Metrics, until: Until) -> anyhow::Result<Control> {
    spawn_blocking(move || Control::open(config, &data_dir, metrics, until)).await?
}

/// Stops the topology, and returns whether all points were delivered. This runs on a thread of its own, since
/// it waits for the disk and probes must be answered meanwhile.
async fn stop(topology: Topology, signals: &StopSignals) -> anyhow::Result<bool> {
    let deadline = signals.deadline();
    let hurry = signals.hurry();
    spawn_blocking(move || topology.stop(deadline, &hurry)).await?
}

/// Runs the pipeline, the admin server and the reloader until a stop signal comes.
async fn serve(path: PathBuf, config: Config, signals: StopSignals, hangup: Signal) -> anyhow::Result<()> {
    let missing = Invalid::new("data_dir", "is missing; name a folder on a disk that outlasts restarts");
    let data_dir = config.general.data_dir.clone().ok_or_else(|| config.places.locate(&missing))?;
    let metrics = Metrics::default();
    metrics.add_process();
    let control = open(config, data_dir.to_path_buf(), metrics, Until::Stopped).await?;
    let mut server = Server::new(&control);
    let ready = server.readiness();
    let running = async {
        server.listen(&control.config()).await?;
        let starting = control.clone();
        spawn_blocking(move || starting.start_sources()).await?.made().await?;
        control.start_backfills()?;
        ready.set(true);
        info!("ready");
        Reloader { path, control: control.clone(), server, signals: signals.clone(), is_unfinished: false }
            .run(hangup)
            .await
    };
    let outcome: anyhow::Result<()> = signals.interrupt(running).await.unwrap_or(Ok(()));
    ready.set(false);
    info!("stopping");
    control.backfills.stop();
    stop(control.into_topology().await?, &signals).await?;
    info!("stopped");
    outcome
}

/// Reads the logs to their current end, delivers the points, and stops.
async fn once(mut config: Config, signals: StopSignals) -> anyhow::Result<()> {
    // With a data_dir, a run without sources can still deliver a backlog.
    if config.sources.is_empty() && config.general.data_dir.is_none() {
        return Err(
            BadUsage("--once reads logs to their end, and the configuration has no source".into()).into()
        );
    }
    if let Some((name, _)) = config.sources.iter().find(|(_, source)| !source.capabilities().has_an_end) {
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
    let mut topology = control.clone().into_topology().await?;
    let running = async {
        first_attempts.made().await?;
        let finishing = async {
            control.finish_backfills().await?;
            topology.caught_up().await;
            Ok(())
        };
        match stdout::closed().run_until_cancelled(finishing).await {
            Some(outcome) => outcome,
            None => Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
        }
    };
    let outcome: Option<anyhow::Result<()>> = signals.interrupt(running).await;
    control.backfills.stop();
    let all_delivered = stop(topology, &signals).await?;
    outcome.context("interrupted")??;
    ensure!(all_delivered, "not all points were delivered");
    Ok(())
}
