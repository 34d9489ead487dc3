//! Starts a replay, and reports its progress.

use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use tracing::info;

use super::wire::{Line, ReplayProgress, ReplayRequest};
use super::{Caller, Control, Job, Lines, Refusal, triggers};
use crate::codec::{Format, Style, Template};
use crate::config::{Privilege, Trigger};
use crate::matching::Pattern;
use crate::model::{Batch, Batches, Kind, Precision, put_text};
use crate::recovery::{ReplayEvent, Replayed};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

impl Control {
    /// Checks a request and prepares the replay. Returns the job that runs it.
    pub fn replay(&self, caller: &Caller, request: ReplayRequest) -> Result<Job, Refusal> {
        let ReplayRequest { trigger: name, from, to, path, dry_run, edited } = request;
        let config = self.config();
        let running = triggers::find(&config, caller, Privilege::Replay, &name)?;
        require_privileges(caller, running, Privilege::Replay, dry_run)?;
        if edited.is_some() && !dry_run {
            return Err(Refusal::bad(
                "an edited trigger is for a dry run; to send its results, put it in place first",
            ));
        }
        if running.is_before && !dry_run {
            return Err(Refusal::bad(
                "a BEFORE trigger has only a dry run; replaying store:SOURCE writes again what passed it",
            ));
        }
        let times = past_times(from, to)?;
        let edited = edited.map(|text| config.edited_trigger(&name, &text)).transpose();
        let edited = edited.map_err(|error| Refusal::bad(format!("{:.2000}", error.to_string())))?;
        let trigger = edited.as_ref().unwrap_or(running);
        require_privileges(caller, trigger, Privilege::Replay, dry_run)?;
        let path = path.as_deref().map(parse_path).transpose()?;
        if let Some(path) = &path {
            check_path(trigger, path)?;
        }
        let permit = self.permit_to_replay()?;
        let replay = self.lock()?.topology.replay(&config, trigger, (times, path.as_ref()), dry_run)?;
        info!(trigger = name, user = caller.name(), %from, dry_run, "a replay begins");
        let control = self.clone();
        let caller = caller.clone();
        Ok(Box::new(move |lines| {
            for warning in &replay.warnings {
                lines.push(&Line::Warning(warning.clone()));
            }
            let abort = lines.cancelled.child_token();
            let mut last_progress = Instant::now();
            let may_go_on = || {
                let config = control.config();
                caller
                    .under(&config)
                    .is_some_and(|caller| triggers::find(&config, &caller, Privilege::Replay, &name).is_ok())
            };
            let done = replay.run(&abort, &mut |output| match output {
                ReplayEvent::Points { sink, batch, columns, precision, alerts } => {
                    push_points(lines, sink, batch, columns, precision, alerts);
                }
                ReplayEvent::Failed { reason, precision, points } => {
                    push_failed(lines, reason, precision, points);
                }
                ReplayEvent::Progress(_) if last_progress.elapsed() < PROGRESS_INTERVAL => {}
                ReplayEvent::Progress(_) if !may_go_on() => abort.cancel(),
                ReplayEvent::Progress(progress) => {
                    send_progress(lines, progress);
                    last_progress = Instant::now();
                }
            })?;
            drop(permit);
            send_progress(lines, &done);
            let Replayed { points, failed, .. } = done;
            let verb = if dry_run { "that would be sent" } else { "sent again" };
            lines.push(&Line::Done(format!("Points {verb}: {points}. Refused or failed on: {failed}.")));
            Ok(())
        }))
    }
}

/// Checks the times of a request for the journal's past. Without `to`, they end now.
pub(super) fn past_times(from: Timestamp, to: Option<Timestamp>) -> Result<Range<SystemTime>, Refusal> {
    let to = to.unwrap_or_else(Timestamp::now);
    if from >= to {
        return Err(Refusal::bad("`from` must lie in the past, and before `to`"));
    }
    let system =
        |time: Timestamp| SystemTime::try_from(time).map_err(|cause| Refusal::bad(cause.to_string()));
    Ok(system(from)?..system(to)?)
}

pub(super) fn parse_path(text: &str) -> Result<Pattern, Refusal> {
    text.trim().parse().map_err(|cause| Refusal::bad(format!("`path`: {:.300}", format!("{cause}"))))
}

/// Refuses a path by which the trigger cannot be narrowed.
pub(super) fn check_path(trigger: &Trigger, path: &Pattern) -> Result<(), Refusal> {
    if !trigger.logic.group_by.is_empty() {
        return Err(Refusal::bad(
            "a group's result needs all of its series, so a trigger with `group_by` takes no `path`",
        ));
    }
    if !trigger.selector.path.overlaps(path) {
        let own = &trigger.selector.path;
        return Err(Refusal::bad(format!("`path` has no series of the trigger's, which is {own}")));
    }
    Ok(())
}

/// Requires a privilege on all that the trigger reads. A dry run shows the data, and so also requires READ_DATA.
pub(super) fn require_privileges(
    caller: &Caller,
    trigger: &Trigger,
    privilege: Privilege,
    dry_run: bool,
) -> Result<(), Refusal> {
    caller.require(privilege, trigger.also_reads())?;
    caller.require(privilege, [&trigger.selector.path])?;
    if dry_run {
        caller.require(Privilege::ReadData, [&trigger.selector.path])?;
        caller.require(Privilege::ReadData, trigger.also_reads())?;
    }
    Ok(())
}

fn send_progress(lines: &mut Lines, progress: &Replayed) {
    let Replayed { bytes_read, bytes, points, failed, last_error } = progress.clone();
    lines.push(&Line::Progress(ReplayProgress { bytes_read, bytes, points, failed, last_error }));
    lines.flush();
}

/// Sends a dry run's outputs for one sink as rows.
pub(super) fn push_points(
    lines: &mut Lines,
    sink: &str,
    batch: &Batch<'_>,
    columns: &[u32],
    precision: Precision,
    alerts: bool,
) {
    push_rows(lines, ("sink", sink), batch, columns, style(batch, precision, alerts));
}

/// Sends the points that a dry run's logic has failed on as rows.
pub(super) fn push_failed(lines: &mut Lines, reason: &str, precision: Precision, points: &Batches) {
    for batch in points.iter() {
        let style = style(&batch, precision, false);
        push_rows(lines, ("dead_letter", reason), &batch, &batch.all_columns(), style);
    }
}

/// Returns the simplest output style that shows all of the batch.
fn style(batch: &Batch<'_>, precision: Precision, alerts: bool) -> Style {
    let format = match batch.columns().map(|column| column.kind).find(|kind| *kind != Kind::Value) {
        _ if alerts => Format::Alerts,
        None => Format::Points,
        Some(Kind::Statement) => Format::Full,
        Some(_) => Format::Changes,
    };
    Style { format, precision, rescale: None }
}

/// Sends each point or alert of a batch as a row, with `key` and `value` ahead of its own members.
fn push_rows(
    lines: &mut Lines,
    (key, value): (&str, &str),
    batch: &Batch<'_>,
    columns: &[u32],
    style: Style,
) {
    let mut template = Template::default();
    let mut objects = Vec::new();
    let mut opening = format!("{{\"{key}\":").into_bytes();
    put_text(&mut opening, value);
    template.style = style;
    // The callback never breaks, so the whole batch is rendered.
    let _ = template.render(batch, columns, 0, b'\n', &mut objects, |_, _| ControlFlow::Continue(()));
    for members in objects.split(|byte| *byte == b'\n').filter_map(|object| object.strip_prefix(b"{")) {
        lines.push_row(&[&opening, &b","[..], members].concat());
    }
}
