//! `afterwrite run`

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, ensure};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{info, warn};

use super::{BadUsage, ConfigFile, logging};
use crate::admin::Admin;
use crate::config::{Config, WhenFull};
use crate::metrics::Metrics;
use crate::runtime::{Plan, Runtime};
use crate::setting::Invalid;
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
    let signals = StopSignals::listen()?;
    let config = arguments.file.load()?;
    logging::start(config.general.log);
    config.warnings().iter().for_each(|warning| warn!("{warning}"));
    if arguments.once { once(config, signals).await } else { serve(config, signals).await }
}

async fn serve(config: Config, mut signals: StopSignals) -> anyhow::Result<()> {
    let missing = || {
        config
            .places
            .locate(&Invalid::new("data_dir", "is missing; name a folder on a disk that outlasts restarts"))
    };
    let data_dir = config.general.data_dir.clone().ok_or_else(missing)?;
    let listen = config.general.admin.listen;
    let metrics = Metrics::default();
    metrics.add_process();
    let mut runtime = Runtime::open(Plan::new(config)?, &data_dir, metrics.clone())?;

    let ready = Arc::new(AtomicBool::new(false));
    let admin = Admin { ready: ready.clone(), metrics, delivery: runtime.delivery_state() };
    let running = async {
        let listener = TcpListener::bind(listen)
            .await
            .with_context(|| format!("cannot listen on {listen}, which is admin.listen"))?;
        info!(address = %listener.local_addr()?, version = env!("CARGO_PKG_VERSION"), "serving /metrics, /healthz and /readyz");
        tokio::spawn(admin.serve(listener));
        runtime.start_sources(Until::Stopped).await?;
        ready.store(true, Relaxed);
        info!("ready");
        std::future::pending().await
    };
    let outcome: anyhow::Result<()> = signals.interrupt(running).await.unwrap_or(Ok(()));
    ready.store(false, Relaxed);
    info!("stopping");
    runtime.stop(signals.next()).await?;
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
    config.general.journal.when_full = WhenFull::Block;
    let scratch;
    let data_dir = match &config.general.data_dir {
        Some(data_dir) => data_dir.to_path_buf(),
        None => {
            scratch = tempfile::tempdir().context("cannot make a temporary data_dir")?;
            scratch.path().into()
        }
    };
    let mut runtime = Runtime::open(Plan::new(config)?, &data_dir, Metrics::default())?;
    let running = async {
        runtime.start_sources(Until::CaughtUp).await?;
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
