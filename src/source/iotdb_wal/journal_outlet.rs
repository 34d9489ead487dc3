//! Leads a tailer into the journal, and resumes it from the journal's marks.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use tokio_util::sync::CancellationToken;

use super::position::Position;
use super::{Closed, Outlet, Plan, Tailer, Until};
use crate::bell::Bell;
use crate::journal::Marks;
use crate::metrics::{LogMetrics, SourceMetrics};
use crate::model::Batch;
use crate::source::Intake;
use crate::source::log::LogIntake;

/// Holds the format of the positions. That it is there also tells that the first run is over.
const FORMAT_KEY: &str = "/format";
const FORMAT: &[u8] = b"1";

/// A source that holds its files and knows where to start.
pub struct Prepared {
    tailer: Tailer,
    outlet: JournalOutlet,
}

/// On a first run this waits until the starting positions are in the journal.
pub fn prepare(
    plan: Plan,
    until: Until,
    mut intake: Intake,
    marks: &Marks,
    metrics: LogMetrics,
) -> anyhow::Result<Prepared> {
    let mut own: BTreeMap<_, _> = intake.own_marks(marks).collect();
    let format = own.remove(FORMAT_KEY);
    ensure!(format.is_none_or(|format| format == FORMAT), "a newer afterwrite saved this source's positions");
    let positions = own.into_iter().filter(|(key, _)| !key.starts_with('/')).map(|(node, mark)| {
        let position = serde_json::from_slice(mark)
            .with_context(|| format!("cannot read the saved position of {node}"))?;
        anyhow::Ok((node.to_owned(), position))
    });
    let saved = format.map(|_| positions.collect()).transpose()?;

    intake.set_origin(plan.precision, Default::default());
    let mut outlet = JournalOutlet { intake: LogIntake::new(intake), metrics: metrics.source.clone() };
    let tailer = Tailer::open(plan, until, saved, metrics);
    if format.is_none() {
        outlet.intake.mark(FORMAT_KEY, FORMAT.into());
        tailer.positions().for_each(|(node, position)| outlet.mark(node, position));
        outlet.intake.sync()?;
    }
    Ok(Prepared { tailer, outlet })
}

impl Prepared {
    pub fn problem(&self) -> Option<&str> {
        self.tailer.problem()
    }

    pub fn bell(&self) -> Bell {
        self.tailer.bell()
    }

    /// Returns when all that was read is synced, or the journal has closed.
    pub fn run(mut self, stop: &CancellationToken) {
        let _resumes_from_the_last_sync =
            self.tailer.run(&mut self.outlet, stop).and_then(|()| self.outlet.intake.sync());
    }
}

struct JournalOutlet {
    intake: LogIntake,
    metrics: SourceMetrics,
}

impl Outlet for JournalOutlet {
    fn take(&mut self, batch: &Batch<'_>) {
        self.intake.take(batch, &self.metrics);
    }

    fn is_full(&self) -> bool {
        self.intake.is_full()
    }

    fn mark(&mut self, node: &str, position: &Position) {
        if let Ok(mark) = serde_json::to_vec(position) {
            self.intake.mark(node, mark);
        }
    }

    fn caught_up_to(&mut self, time: Option<SystemTime>) {
        time.map_or_else(|| self.intake.hearing.down(), |time| self.intake.hearing.caught_up_to(time));
    }

    fn commit(&mut self) -> Result<(), Closed> {
        self.intake.commit()
    }
}
