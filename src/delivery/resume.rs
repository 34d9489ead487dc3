//! Fits the saved progress to the triggers and sinks that are configured now.

use std::collections::BTreeMap;

use tracing::{info, warn};

use crate::journal::Journal;
use crate::matching::Selector;
use crate::store::{Position, RouteName, RouteProgress, Span};

/// The journal's first and last offsets.
#[derive(Debug, Clone, Copy)]
pub struct JournalExtent {
    /// The offset of the oldest frame that is kept.
    pub floor: u64,
    /// The offset from which no segment is compacted.
    /// Before it, the journal has only the batches that were needed.
    pub whole_from: u64,
    /// The offset after the last synced frame.
    pub head: u64,
}

impl JournalExtent {
    pub fn of(journal: &Journal) -> Self {
        Self { floor: journal.floor(), whole_from: journal.whole_from(), head: journal.head() }
    }
}

/// Returns the highest offset that the saved progress shows the journal to have reached.
/// A torn tail must not make the journal hand out earlier offsets again.
pub fn known_end(saved: &BTreeMap<RouteName, RouteProgress>) -> u64 {
    let positions =
        saved.values().flat_map(|progress| progress.earlier_queues.iter().flatten().chain(&progress.queues));
    let frames = positions.map(|position| {
        let is_inside_frame = *position != Position::at_frame(position.frame);
        if is_inside_frame { position.frame + 1 } else { position.frame }
    });
    let spans =
        saved.values().flat_map(|progress| &progress.spans).map(|span| span.until.unwrap_or(span.from));
    frames.chain(spans).max().unwrap_or(0)
}

/// Returns the progress with which a configured route runs.
///
/// A new route starts at the head. A changed path applies from the head, and the backlog keeps the old one.
///
/// A route without a `selector` is stopped, or takes only the outputs of its trigger's logic.
pub fn configured(
    name: &RouteName,
    saved: Option<RouteProgress>,
    selector: Option<&Selector>,
    queues: usize,
    journal: JournalExtent,
) -> RouteProgress {
    let mut progress = saved.unwrap_or_default();
    let open = progress.spans.last().filter(|span| span.until.is_none()).map(|span| &span.selector);
    // Any route without an open span may have been an orphan, since release 0.1.0 did not set `is_orphan`.
    let may_be_orphan = open.is_none();
    if open != selector {
        if open.is_some() && selector.is_some() {
            info!(
                trigger = name.trigger,
                sink = name.sink,
                "the trigger takes its new path and sources from here on"
            );
        }
        close_span(&mut progress, journal.head);
        if let Some(selector) = selector {
            progress.spans.push(Span { from: journal.head, until: None, selector: selector.clone() });
        }
    }
    if progress.queues.len() != queues {
        let slowest = progress.queues.iter().copied().min().unwrap_or(Position::at_frame(journal.head));
        let earlier = std::mem::replace(&mut progress.queues, vec![slowest; queues]);
        if !earlier.is_empty() {
            progress.earlier_queues.push(earlier);
        }
    }
    let kept_from = if progress.is_orphan { journal.whole_from } else { journal.floor };
    progress.is_orphan = false;
    if may_be_orphan && progress.queues.iter().any(|position| position.frame < kept_from) {
        warn!(
            trigger = name.trigger,
            sink = name.sink,
            "part of this backlog is no longer in the journal, and is not delivered; that happens while its trigger or sink is not configured"
        );
        for position in &mut progress.queues {
            *position = Position::at_frame(journal.floor).max(*position);
        }
    }
    progress
}

/// Returns the progress to keep for an orphan: a route that is no longer configured. Returns `None` if the
/// route has no backlog, or if that has left the journal.
///
/// An orphan's backlog holds no frame in the journal. It is remembered while the frames last, in case the
/// name comes back.
pub fn orphaned(
    name: &RouteName,
    mut progress: RouteProgress,
    journal: JournalExtent,
) -> Option<RouteProgress> {
    close_span(&mut progress, journal.head);
    let until = if progress.takes_outputs {
        progress.outputs_until.unwrap_or(journal.head)
    } else {
        progress.spans.last()?.until?
    };
    let slowest = progress.queues.iter().min()?.frame;
    if slowest >= until {
        return None;
    }
    if until <= journal.floor || (progress.takes_outputs && slowest < journal.floor) {
        warn!(
            trigger = name.trigger,
            sink = name.sink,
            "the backlog of a removed trigger or sink has left the journal, and can no longer be delivered"
        );
        return None;
    }
    Some(RouteProgress { is_orphan: true, ..progress })
}

/// Ends the route's last span at `head`, if that span is still open.
fn close_span(progress: &mut RouteProgress, head: u64) {
    if let Some(span) = progress.spans.last_mut() {
        span.until.get_or_insert(head);
    }
}
