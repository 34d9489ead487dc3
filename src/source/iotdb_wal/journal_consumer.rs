//! Writes a tailer's points to the journal, and resumes the tailer from the journal's checkpoints.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use tracing::{Span, info, warn};

use super::heal::{GapTracker, Healer, Ledger};
use super::metrics::WalMetrics;
use super::position::WalPosition;
use super::replicas::Replicas;
use super::{Closed, TailOptions, Until, WalConsumer, WalTailer, WatchedFiles};
use crate::journal::Checkpoints;
use crate::metrics::SourceMetrics;
use crate::model::{Batch, PartitionId};
use crate::source::log::{BlockingWriter, run_blocking};
use crate::source::{HISTORY_WANTED_KEY, SourceContext, SourceWriter};

/// The key of the checkpoint that holds the format of the positions. Its presence also shows that the first
/// run is over.
const FORMAT_KEY: &str = "/format";
const FORMAT: &[u8] = b"1";

/// Tails the WAL into the journal. Returns when all that was read is synced, or the journal has closed.
///
/// `held` has the WAL files, if they are being watched already.
pub async fn run(
    options: TailOptions,
    held: Option<WatchedFiles>,
    context: SourceContext,
) -> anyhow::Result<()> {
    let SourceContext { writer, checkpoints, metrics, first_attempt, query_lock, until, stop, .. } = context;
    let metrics = metrics.wal_source(&writer.source);
    for advice in &options.advice {
        warn!("{advice}");
    }
    let dirs = Vec::from_iter(options.dirs.iter().map(|dir| dir.display().to_string())).join(", ");
    info!(dirs, precision = %options.precision, "reading IoTDB's WAL");
    let span = Span::current();
    let stop_watching = stop.clone();
    let open = move || {
        let _entered = span.enter();
        let files = match held {
            Some(files) => files,
            None => WatchedFiles::start(&options, until, &metrics.source, &stop_watching)?,
        };
        let mut writer = writer;
        writer.set_origin(options.precision, PartitionId::default());
        let ledger =
            Ledger::load(&writer, &checkpoints, metrics.open_gaps.clone(), files.data_ready.clone())?;
        let mut healer = Healer::new(
            &ledger,
            (options.heal.clone(), options.precision),
            (writer.fork(), &checkpoints),
            query_lock.clone(),
            metrics.clone(),
            stop_watching,
        )?;
        healer.start(saved_positions(&writer, &checkpoints)?.is_none());
        let replicas = Replicas::new(options.replication.clone());
        let tracker = GapTracker::new(&ledger, &options.heal, (&writer, &checkpoints), replicas);
        let (mut tailer, consumer) = prepare(options, files, until, writer, &checkpoints, metrics)?;
        tailer.track_gaps(tracker, query_lock);
        anyhow::Ok((tailer, consumer, healer, ledger))
    };
    let (tailer, mut consumer, healer, ledger) = tokio::task::spawn_blocking(open).await??;
    if until == Until::CaughtUp
        && let Some(problem) = tailer.problem()
    {
        bail!("{problem}");
    }
    first_attempt.done();
    let healing = run_blocking(ledger.wake_healer.clone(), &stop, move || healer.run());
    let tailer_stop = stop.clone();
    let tailing = run_blocking(tailer.notifier(), &stop, move || {
        // If the journal has closed, the next run resumes from the last sync.
        let _ = tailer.run(&mut consumer, &tailer_stop).and_then(|()| consumer.writer.sync());
        ledger.end();
    });
    let (healed, tailed) = tokio::join!(healing, tailing);
    healed.and(tailed)
}

/// Opens a tailer at the saved positions. On a first run, waits until the starting positions are in the
/// journal.
fn prepare(
    options: TailOptions,
    watched: WatchedFiles,
    until: Until,
    writer: SourceWriter,
    checkpoints: &Checkpoints,
    metrics: WalMetrics,
) -> anyhow::Result<(WalTailer, JournalConsumer)> {
    let saved = saved_positions(&writer, checkpoints)?;
    let is_first_run = saved.is_none();

    let wants_history = options.wants_history;
    let sizes = watched.sizes.clone();
    let lag = metrics.lag.clone();
    let writer = BlockingWriter::new(writer, move || lag.set(sizes.unread() as i64));
    let mut consumer = JournalConsumer { writer, metrics: metrics.source.clone() };
    let tailer = WalTailer::open(options, watched, until, saved, metrics);
    if is_first_run {
        consumer.writer.set_checkpoint(FORMAT_KEY, FORMAT.into());
        if wants_history {
            consumer.writer.set_checkpoint(HISTORY_WANTED_KEY, b"1".into());
        }
        for (node, position) in tailer.positions() {
            consumer.set_checkpoint(node, position);
        }
        consumer.writer.sync()?;
    }
    Ok((tailer, consumer))
}

/// Reads each node's position from the checkpoints. Returns `None` on a first run.
fn saved_positions(
    writer: &SourceWriter,
    checkpoints: &Checkpoints,
) -> anyhow::Result<Option<BTreeMap<String, WalPosition>>> {
    let own: BTreeMap<_, _> = writer.own_checkpoints(checkpoints).collect();
    let Some(format) = own.get(FORMAT_KEY) else { return Ok(None) };
    ensure!(
        *format == FORMAT,
        "a newer afterwrite saved this source's positions; run that version on this data_dir"
    );
    let mut positions = BTreeMap::new();
    // Keys that begin with a slash are not nodes.
    for (node, checkpoint) in own.into_iter().filter(|(key, _)| !key.starts_with('/')) {
        let position = serde_json::from_slice(checkpoint)
            .with_context(|| format!("cannot read the saved position of {node}"))?;
        positions.insert(node.to_owned(), position);
    }
    Ok(Some(positions))
}

/// The [`WalConsumer`] that writes to the journal.
struct JournalConsumer {
    writer: BlockingWriter,
    metrics: SourceMetrics,
}

impl WalConsumer for JournalConsumer {
    fn take(&mut self, batch: &Batch<'_>) {
        self.writer.take(batch, &self.metrics);
    }

    fn wants(&mut self, batch: &Batch<'_>) -> bool {
        self.writer.wants(batch)
    }

    fn is_full(&self) -> bool {
        self.writer.is_full()
    }

    fn gather_time(&self) -> Duration {
        self.writer.gather_time()
    }

    fn set_checkpoint(&mut self, node: &str, position: &WalPosition) {
        if let Ok(checkpoint) = serde_json::to_vec(position) {
            self.writer.set_checkpoint(node, checkpoint);
        }
    }

    fn caught_up_to(&mut self, time: Option<SystemTime>) {
        match time {
            Some(time) => self.writer.watermark.caught_up_to(time),
            None => self.writer.watermark.down(),
        }
    }

    fn commit(&mut self) -> Result<(), Closed> {
        self.writer.commit()
    }
}
