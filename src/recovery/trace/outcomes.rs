//! Says what the sinks did with past points, from the routes' progress and the dead letters.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::config::{Config, Trigger};
use crate::delivery::route::{device_hash, queue_of};
use crate::engine::AllVersions;
use crate::journal::{Frame, FrameKind};
use crate::lease::Leases;
use crate::matching::{Selection, Selector};
use crate::model::{Batch, Micros, Precision, clock_at};
use crate::store::{DeadLetters, Origin, Position, RouteName, RouteProgress};
use crate::topology::Topology;
use crate::trace::{Step, StepKind, Subject, Tracer};

/// The members by which a dead letter's object names its point.
#[derive(Deserialize)]
struct RefusedPoint {
    device: String,
    measurement: String,
    timestamp: i64,
}

/// One route as it was when the trace began.
struct RouteRecord {
    progress: RouteProgress,
    /// Since when the trigger's logic has had its present definition.
    unchanged_since: Option<Micros>,
    /// The unit that the sink gets timestamps in, if that is not their own.
    precision: Option<Precision>,
    /// For a trigger that only forwards, the points that it takes now.
    forwards: Option<(Selector, Selection)>,
    /// The id and the reason of each dead letter, by its point's series and timestamp, or by its alert's JSON.
    refusals: HashMap<(String, i64), (u64, String)>,
}

/// All routes, and what else decides a past point's end.
pub(super) struct Outcomes {
    routes: BTreeMap<RouteName, RouteRecord>,
    sources_with_before: BTreeSet<String>,
    dead_letters: DeadLetters,
    leases: Leases,
}

impl Outcomes {
    pub fn new(topology: &Topology, config: &Config, versions: &AllVersions) -> Self {
        let mut routes = BTreeMap::new();
        for (resumed, progress) in topology.delivery.dispatcher.lock().progress() {
            let forwarding =
                config.triggers.get(&resumed.route.name.trigger).filter(|trigger| trigger.only_forwards());
            let forwards = |Trigger { selector, .. }: &Trigger| {
                (selector.clone(), Selection::of_kinds([selector.wanted()]))
            };
            let record = RouteRecord {
                progress,
                unchanged_since: versions.unchanged_since(&resumed.route.name.trigger),
                precision: resumed.route.settings.precision,
                forwards: forwarding.map(forwards),
                refusals: HashMap::new(),
            };
            routes.insert(resumed.route.name.clone(), record);
        }
        let before = config.triggers.values().filter(|trigger| trigger.is_before);
        Self {
            routes,
            sources_with_before: before
                .flat_map(|trigger| trigger.selector.sources.clone())
                .flatten()
                .collect(),
            dead_letters: topology.storage.dead_letters.clone(),
            leases: topology.storage.leases.clone(),
        }
    }

    pub fn has_before_triggers(&self, source: &str) -> bool {
        self.sources_with_before.contains(source)
    }

    /// Reads the sinks' dead letters since a time.
    pub fn load_refusals(&mut self, since: SystemTime) -> anyhow::Result<()> {
        let since = Timestamp::try_from(since)?;
        self.dead_letters.read(0..u64::MAX, |stored| {
            if let Origin::Route { trigger, sink } = stored.letter.origin
                && stored.time >= since
                && let Some(route) = self.routes.get_mut(&RouteName { trigger, sink })
            {
                for object in
                    serde_json::from_slice::<Vec<&RawValue>>(&stored.letter.payload).unwrap_or_default()
                {
                    let key = match RefusedPoint::deserialize(object) {
                        Ok(point) => (format!("{}.{}", point.device, point.measurement), point.timestamp),
                        Err(_) => (object.get().into(), 0),
                    };
                    route.refusals.insert(key, (stored.id, format!("{:.500}", stored.letter.reason)));
                }
            }
            true
        })
    }

    /// Records the end of each traced point of a frame, for each route that it is for.
    pub fn record(&mut self, frame: &Frame, tracer: &Tracer) {
        let (outputs_of, sinks) = match &frame.kind {
            FrameKind::Input => (None, &[][..]),
            FrameKind::Output { trigger, sinks, .. } => (Some(trigger.as_str()), sinks.as_slice()),
            _ => return,
        };
        let has_moved = frame.partition_id.is_leased() && self.leases.live(frame.partition_id).is_none();
        for (offset, batch) in frame.batches_from(0) {
            let traced = tracer.columns(&batch, outputs_of);
            if traced.is_empty() {
                continue;
            }
            for (name, route) in &mut self.routes {
                let mut columns = traced.clone();
                match (outputs_of, &mut route.forwards) {
                    (Some(trigger), _) if name.trigger == trigger && sinks.contains(&name.sink) => {}
                    (None, Some((selector, selection))) if selector.sees(&frame.source) => {
                        let taken = selection.columns(&batch);
                        columns.retain(|column| taken.binary_search(column).is_ok());
                    }
                    _ => continue,
                }
                let place = Place { frame, offset, batch: &batch, has_moved };
                route.record(name, &place, &columns, tracer);
            }
        }
    }
}

/// A batch, and where in the journal it is.
struct Place<'a> {
    frame: &'a Frame,
    /// The batch's offset in its frame.
    offset: u32,
    batch: &'a Batch<'a>,
    /// Whether the batch's partition has gone to another worker since.
    has_moved: bool,
}

impl RouteRecord {
    /// Records the end of the points in some columns of a batch.
    fn record(
        &self,
        RouteName { trigger, sink }: &RouteName,
        place: &Place<'_>,
        columns: &[u32],
        tracer: &Tracer,
    ) {
        let Place { frame, offset, batch, has_moved } = *place;
        // A route forgets the paths that its trigger had before, once it has delivered their points.
        let was_taken = frame.kind != FrameKind::Input
            || self.progress.spans.iter().any(|span| {
                (span.from..span.until.unwrap_or(u64::MAX)).contains(&frame.offset)
                    && self.forwards.as_ref().is_some_and(|(selector, _)| span.selector == *selector)
            });
        // A trigger that was dropped and made again has a new route, which begins after the outputs of the old one.
        let is_of_a_former_trigger = frame.kind != FrameKind::Input
            && self.unchanged_since.is_none_or(|since| clock_at(frame.received) < since);
        let caveat = if is_of_a_former_trigger {
            ", unless the trigger was dropped while the point waited"
        } else {
            ""
        };
        let queues = &self.progress.queues;
        let settled = queues.get(queue_of(device_hash(batch), queues.len())).copied().unwrap_or_default();
        let columns = Vec::from_iter(batch.flagged_columns(columns));
        let cells = (0..batch.rows()).flat_map(|row| columns.iter().map(move |column| (row, column)));
        for (cell, (row, (column, is_chosen))) in (0..).zip(cells) {
            let Some(subject) = is_chosen.then(|| Subject::at(batch, column, row, frame.precision)).flatten()
            else {
                continue;
            };
            let key = match (&frame.kind, column.get(row)) {
                (FrameKind::Output { alerts: true, .. }, Some(alert)) => (alert.text().into_owned(), 0),
                _ => {
                    let timestamp = subject.timestamp.unwrap_or_default();
                    (
                        subject.series(),
                        self.precision
                            .map_or(timestamp, |unit| unit.of_nanos(frame.precision.nanos(timestamp))),
                    )
                }
            };
            let refusal = self.refusals.get(&key);
            let (kind, text) = if let Some((id, _)) = refusal {
                (
                    StepKind::Refused,
                    format!("the sink {sink} has refused the point, which is now the dead letter {id}"),
                )
            } else if !was_taken {
                (
                    StepKind::Unmatched,
                    format!(
                        "the trigger was stopped then, or was made or changed later, so nothing shows that the sink {sink} got the point"
                    ),
                )
            } else if has_moved {
                (
                    StepKind::Waiting,
                    format!(
                        "the point's partition has moved, and its next owner sends the sink {sink} whatever that lacked"
                    ),
                )
            } else if (Position { frame: frame.offset, batch: offset, cell }) < settled {
                (
                    StepKind::Delivered,
                    format!("the sink {sink} has answered for the point, and no dead letter has it{caveat}"),
                )
            } else {
                (StepKind::Waiting, format!("the point is still waiting for the sink {sink}"))
            };
            tracer.record(&Step {
                cause: refusal.map(|(_, reason)| reason.clone()),
                ..Step::at_sink(kind, trigger, subject, text)
            });
        }
    }
}
