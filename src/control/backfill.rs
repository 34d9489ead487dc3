//! Begins, shows and cancels a trigger's backfill.

use std::time::Duration;

use tracing::info;

use super::replay::{check_path, parse_path, push_failed, push_points, require_privileges};
use super::wire::{BackfillProgress, BackfillRequest, Line};
use super::{Caller, Control, Job, Lines, Refusal, triggers};
use crate::config::{Config, Privilege, Trigger};
use crate::journal::FrameKind;
use crate::recovery::{BackfillRun, Extent, JobState, JobStatus, backfill_caveat, why_no_backfill};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

impl Control {
    /// Checks a request, and returns the job that carries it out and reports on it.
    pub fn backfill(&self, caller: &Caller, request: BackfillRequest) -> Result<Job, Refusal> {
        let BackfillRequest { trigger: name, from, to, path, dry_run, cancel } = request;
        let config = self.config();
        let trigger = triggers::find(&config, caller, Privilege::Backfill, &name)?;
        require_privileges(caller, trigger, Privilege::Backfill, dry_run)?;
        let extent = Extent { from, to, path: path.as_deref().map(parse_path).transpose()? };
        let running = self.backfills.status(&name).into_iter().find(|status| !status.state.has_ended());
        if cancel {
            if dry_run || extent != Extent::default() {
                return Err(Refusal::bad("`cancel` takes nothing but the trigger"));
            }
            running.ok_or_else(|| Refusal::conflict("the trigger has no backfill"))?;
            info!(trigger = name, user = caller.name(), "a backfill is to be cancelled");
            self.backfills.cancel(&name);
            return Ok(self.watch(caller, name, Vec::new(), true));
        }
        check_extent(trigger, &extent)?;
        if let Some(running) = running.filter(|_| !dry_run) {
            if extent != Extent::default() && extent != running.record.extent {
                return Err(Refusal::conflict(
                    "the trigger has a backfill already; without options this shows it, and --cancel ends it",
                ));
            }
            let warning = "the trigger has a backfill already, and this shows its progress".into();
            return Ok(self.watch(caller, name, vec![warning], false));
        }
        let (sources, mut warnings) = self.sources_with_history(&config, trigger, &extent)?;
        if extent.to.is_none() {
            warnings.extend(backfill_caveat(trigger).map(String::from));
        }
        if dry_run {
            return self.dry_run(caller, name, sources, extent, warnings);
        }
        if trigger.logic.is_stopped() {
            return Err(Refusal::conflict("the trigger is stopped; START TRIGGER comes first"));
        }
        self.backfills
            .begin(&name, &sources, &extent)
            .map_err(|cause| Refusal::conflict(cause.to_string()))?;
        info!(trigger = name, user = caller.name(), "a backfill begins");
        Ok(self.watch(caller, name, warnings, false))
    }

    /// Returns the trigger's sources whose history can be read, and a warning for each other database.
    /// Each is asked once, so that a wrong login is an error here.
    fn sources_with_history(
        &self,
        config: &Config,
        trigger: &Trigger,
        extent: &Extent,
    ) -> Result<(Vec<String>, Vec<String>), Refusal> {
        let mut sources = Vec::new();
        let mut warnings = Vec::new();
        let databases = config.sources.iter().filter(|(_, source)| source.capabilities().database.is_some());
        for (name, _) in databases.filter(|(name, _)| trigger.selector.sees(name)) {
            match BackfillRun::new(
                &self.backfills,
                config,
                (trigger, name),
                (extent, None),
                &self.backfills.token(),
            ) {
                Ok(mut run) => {
                    run.prepare()
                        .map_err(|error| Refusal::busy(format!("cannot read the source {name}: {error}")))?;
                    sources.push(name.clone());
                }
                Err(why) => warnings.push(format!("the source {name} has no history to give: {why}")),
            }
        }
        if sources.is_empty() {
            return Err(Refusal::bad(warnings.pop().unwrap_or("the trigger reads no database".into())));
        }
        Ok((sources, warnings))
    }

    /// Whether the caller still has the privilege on the trigger.
    fn may_still_backfill(&self, caller: &Caller, trigger: &str, dry_run: bool) -> bool {
        let config = self.config();
        caller.under(&config).is_some_and(|caller| {
            triggers::find(&config, &caller, Privilege::Backfill, trigger).is_ok_and(|trigger| {
                require_privileges(&caller, trigger, Privilege::Backfill, dry_run).is_ok()
            })
        })
    }

    /// Returns a job that reports on a trigger's backfill until that ends. Hanging up leaves the backfill running.
    fn watch(&self, caller: &Caller, trigger: String, warnings: Vec<String>, is_cancelling: bool) -> Job {
        let control = self.clone();
        let caller = caller.clone();
        Box::new(move |lines| {
            for warning in warnings {
                lines.push(&Line::Warning(warning));
            }
            while !lines.cancelled.is_cancelled() {
                anyhow::ensure!(
                    control.may_still_backfill(&caller, &trigger, false),
                    "the trigger is gone, or so is the privilege"
                );
                let statuses = control.backfills.status(&trigger);
                let progress = progress_of(&statuses);
                let summary = format!("Points sent: {}. Failed on: {}.", progress.points, progress.failed);
                let has_nothing = progress.points == 0 && progress.failed == 0;
                lines.push(&Line::Backfill(progress));
                if statuses.iter().all(|status| status.state.has_ended()) {
                    let is_cancelled = statuses.iter().any(|status| status.state == JobState::Cancelled);
                    anyhow::ensure!(is_cancelling || !is_cancelled, "the backfill was cancelled. {summary}");
                    if !is_cancelled && has_nothing {
                        lines.push(&Line::Warning(
                            "the backfill has sent nothing; check the times, and the spelling and letter case of the trigger's path".into(),
                        ));
                    }
                    lines.push(&Line::Done(if is_cancelled {
                        format!("Cancelled. {summary}")
                    } else {
                        summary
                    }));
                    break;
                }
                lines.flush();
                std::thread::sleep(PROGRESS_INTERVAL);
            }
            Ok(())
        })
    }

    /// Returns a job that shows what a backfill would send.
    fn dry_run(
        &self,
        caller: &Caller,
        trigger: String,
        sources: Vec<String>,
        extent: Extent,
        warnings: Vec<String>,
    ) -> Result<Job, Refusal> {
        let permit = self.permit_to_replay()?;
        let control = self.clone();
        let caller = caller.clone();
        Ok(Box::new(move |lines| {
            let _permit = permit;
            for warning in warnings {
                lines.push(&Line::Warning(warning));
            }
            let mut points = 0;
            let mut failed = 0;
            for source in &sources {
                let (shown, failed_on) = control.show_history(&caller, (&trigger, source), &extent, lines)?;
                points += shown;
                failed += failed_on;
            }
            lines.push(&Line::Done(format!("Points that would be sent: {points}. Failed on: {failed}.")));
            Ok(())
        }))
    }

    /// Sends as rows what a trigger makes of a source's history. Returns the points, and those that it failed on.
    fn show_history(
        &self,
        caller: &Caller,
        (name, source): (&str, &str),
        extent: &Extent,
        lines: &mut Lines,
    ) -> anyhow::Result<(u64, u64)> {
        let config = self.config();
        let trigger = triggers::find(&config, caller, Privilege::Backfill, name)?;
        let stop = lines.cancelled.clone();
        let run = BackfillRun::new(&self.backfills, &config, (trigger, source), (extent, None), &stop);
        let mut run = run.map_err(anyhow::Error::msg)?;
        let mut points = 0;
        let mut failed = 0;
        loop {
            anyhow::ensure!(
                !stop.is_cancelled() && self.may_still_backfill(caller, name, true),
                "the dry run was cancelled"
            );
            if !run.query_lock.delay().is_zero() {
                std::thread::sleep(run.query_lock.delay().min(PROGRESS_INTERVAL));
                continue;
            }
            let Some((outputs, slice)) = run.step(|_, outputs, slice| (outputs, slice))? else { continue };
            points += outputs.points();
            failed += outputs.failed_points();
            for (kind, precision, batches) in &outputs.frames {
                let FrameKind::Output { sinks, .. } = kind else { continue };
                for sink in sinks {
                    for batch in batches.iter() {
                        push_points(lines, sink, &batch, &batch.all_columns(), *precision, false);
                    }
                }
            }
            for (reason, precision, batches) in &outputs.failed {
                push_failed(lines, reason, *precision, batches);
            }
            lines.flush();
            if slice.cursor.is_none() {
                return Ok((points, failed));
            }
        }
    }
}

/// Refuses a backfill that could send nothing.
fn check_extent(trigger: &Trigger, extent: &Extent) -> Result<(), Refusal> {
    if let Some(why) = why_no_backfill(trigger) {
        return Err(Refusal::bad(why));
    }
    if extent.from.zip(extent.to).is_some_and(|(from, to)| from >= to) {
        return Err(Refusal::bad("`from` must lie before `to`"));
    }
    extent.path.as_ref().map_or(Ok(()), |path| check_path(trigger, path))
}

/// Sums up the jobs of one trigger.
pub(super) fn progress_of(statuses: &[JobStatus]) -> BackfillProgress {
    BackfillProgress {
        done: statuses.iter().map(|status| status.progress).sum::<f64>() / statuses.len().max(1) as f64,
        points: statuses.iter().map(|status| status.points).sum(),
        failed: statuses.iter().map(|status| status.record.failed).sum(),
        last_error: statuses.iter().find_map(|status| Some(status.problem.as_ref()?.message.clone())),
    }
}
