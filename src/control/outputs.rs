//! `SELECT … FROM TRIGGER`: shows a trigger's outputs as they come.
//!
//! The query reads the journal behind the trigger, at its own pace, and so asks nothing of the pipeline.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;

use super::query::send_row;
use super::triggers::PRIVILEGES_TO_SEE;
use super::wire::Line;
use super::{Caller, Control, Job, Lines, Refusal};
use crate::config::{Config, Privilege, Trigger};
use crate::journal::{Frame, FrameKind};
use crate::matching::Selection;
use crate::model::{Batches, batches};
use crate::sql::Select;
use crate::trigger::PointQuery;

/// How often the journal is checked for new frames.
const POLL: Duration = Duration::from_millis(50);

/// A query of outputs that is running.
struct OutputQuery {
    query: PointQuery,
    rows_left: u64,
    trigger: Trigger,
    /// Picks the points of a trigger that only forwards.
    selection: Selection,
}

/// Returns the trigger of this name, if the caller may watch it.
fn find<'a>(config: &'a Config, caller: &Caller, name: &str) -> Result<&'a Trigger, Refusal> {
    caller.require_anywhere(&[Privilege::ReadData])?;
    let visible =
        config.triggers.iter().filter(|(_, trigger)| caller.may(&PRIVILEGES_TO_SEE, &trigger.selector.path));
    let trigger = config
        .triggers
        .get(name)
        .ok_or_else(|| Refusal::missing("trigger", name, visible.map(|(name, _)| name)))?;
    if !caller.may_read_inputs(trigger) {
        return Err(Refusal::forbidden("this needs READ_DATA on all that the trigger reads"));
    }
    Ok(trigger)
}

impl Control {
    /// Checks a query of a trigger's outputs, and returns the job that streams its rows.
    pub(super) fn select_outputs(
        &self,
        caller: &Caller,
        name: &str,
        select: &Select,
    ) -> Result<Job, Refusal> {
        let mut config = self.config();
        let trigger = find(&config, caller, name)?;
        let mut warnings = Vec::new();
        if trigger.logic.is_stopped() {
            warnings.push("the trigger is stopped, so it has no outputs until START TRIGGER");
        }
        if trigger.is_before {
            warnings.push("a BEFORE trigger shows only what it sends to sinks; FROM TRIGGER `store:SOURCE` shows what it passes on");
        }
        let mut running = OutputQuery {
            query: PointQuery::of_outputs(select)?,
            rows_left: select.limit.unwrap_or(u64::MAX),
            selection: Selection::of_kinds([trigger.selector.wanted()]),
            trigger: trigger.clone(),
        };
        let permit = self.permit_to_follow()?;
        let control = self.clone();
        let caller = caller.clone();
        let name = name.to_owned();
        let mut position = self.storage.journal.head();
        Ok(Box::new(move |lines| {
            let _permit = permit;
            lines.push(&Line::Columns(running.query.headings()));
            for warning in warnings {
                lines.push(&Line::Warning(warning.into()));
            }
            while running.rows_left > 0 && !lines.cancelled.is_cancelled() {
                lines.flush();
                std::thread::sleep(POLL);
                let now = control.config();
                if !Arc::ptr_eq(&now, &config) {
                    config = now;
                    let caller = caller.under(&config).ok_or_else(|| anyhow!("the login has ended"))?;
                    running.trigger = find(&config, &caller, &name)?.clone();
                    running.selection = Selection::of_kinds([running.trigger.selector.wanted()]);
                }
                let head = control.storage.journal.head();
                let mut unread = head - position;
                for frame in control.storage.journal.reader().frames(position..head) {
                    let frame = frame?;
                    unread =
                        unread.saturating_sub(if frame.is_whole() { frame.end() - frame.offset } else { 0 });
                    running.show(&frame, lines);
                    if running.rows_left == 0 || lines.cancelled.is_cancelled() {
                        unread = 0;
                        break;
                    }
                }
                if unread > 0 {
                    lines.push(&Line::Warning(
                        "the query is too slow, and outputs have left the journal before it came to them"
                            .into(),
                    ));
                }
                position = head;
            }
            lines.push(&Line::Done("The limit is reached.".into()));
            Ok(())
        }))
    }
}

impl OutputQuery {
    /// Sends the rows for the trigger's outputs in one frame, up to the limit.
    fn show(&mut self, frame: &Frame, lines: &mut Lines) {
        let Self { query, rows_left, trigger, selection } = self;
        let mut chosen = Batches::default();
        let outputs = match &frame.kind {
            FrameKind::Output { trigger: name, sinks, .. } if *name == trigger.logic.name => {
                query.set_sinks(sinks);
                frame.batch_bytes()
            }
            FrameKind::Input
                if trigger.only_forwards()
                    && !trigger.logic.is_stopped()
                    && trigger.selector.sees(&frame.source) =>
            {
                query.set_sinks(&trigger.sinks);
                for batch in batches(frame.batch_bytes()) {
                    let columns = selection.columns(&batch);
                    if !columns.is_empty() {
                        chosen.push_columns(&batch, &columns);
                    }
                }
                chosen.as_bytes()
            }
            _ => return,
        };
        for batch in batches(outputs) {
            if !query.take(&batch, &mut |row| send_row(row, rows_left, lines)) {
                return;
            }
        }
    }
}
