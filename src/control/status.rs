//! Builds the status: all sources, triggers and sinks, and what needs attention.
//!
//! Any user is told what `/metrics` tells everyone. Errors can quote data: a trigger's is shown
//! with the trigger, and the others need READ_DATA on root.

use jiff::Timestamp;

use super::backfill::progress_of;
use super::findings::{self, counted};
use super::trigger_status::{TriggerState, TriggerStatus};
use super::wire::{DataWarning, Finding, Level, Part, PartError, Status};
use super::{Caller, Control};
use crate::config::Privilege;
use crate::matching::Pattern;
use crate::metrics::{Health, LastError, Totals};
use crate::store::Record;

/// The most alerts that the status lists.
const MAX_ALERTS: usize = 100;
/// A trigger's error that has not come again for so many seconds has passed.
const PASSED_SECONDS: i64 = 60;

impl Control {
    /// Returns the status, as far as the caller may see it.
    pub fn status(&self, caller: &Caller) -> Status {
        let view = self.view();
        let config = &view.config;
        let reads_all = caller.may(&[Privilege::ReadData], &Pattern::everything());
        // The verdict is about all triggers, also those that the caller may not see.
        let statuses = self.trigger_statuses(&view);
        let [of_sources, of_triggers, of_sinks] =
            ["source", "trigger", "sink"].map(|kind| self.metrics.totals(kind));
        let none = Totals::default();
        let mut found = Vec::new();

        let mut sources = Vec::new();
        for (name, source) in &config.sources {
            let totals = of_sources.get(name).unwrap_or(&none);
            let part =
                Part { points: totals.read, ..connection(name, source.source_type.name, totals, reads_all) };
            found.extend(findings::of_part("source", &part, totals, true));
            sources.push(part);
        }
        let mut sinks = Vec::new();
        for (name, sink) in &config.sinks {
            let totals = of_sinks.get(name).unwrap_or(&none);
            let part = connection(name, sink.sink_type.name, totals, reads_all);
            let part = Part { points: totals.delivered, lag_seconds: Some(totals.lag_seconds), ..part };
            found.extend(findings::of_part("sink", &part, totals, true));
            sinks.push(part);
        }
        let mut triggers = Vec::new();
        let mut hidden_triggers = 0;
        for status in statuses {
            let totals = of_triggers.get(&status.name).unwrap_or(&none);
            let may_see = status.is_visible_to(caller);
            let mut its_sinks = status.trigger.iter().flat_map(|trigger| &trigger.sinks);
            let has_sinks_up =
                its_sinks.all(|sink| of_sinks.get(sink).is_some_and(|totals| totals.health == Health::Up));
            let mut part = trigger_part(status, totals, caller, has_sinks_up);
            let jobs = self.backfills.status(&part.name);
            part.backfill = jobs.iter().any(|job| !job.state.has_ended()).then(|| progress_of(&jobs));
            found.extend(findings::of_part("trigger", &part, totals, may_see));
            if may_see {
                triggers.push(part);
            } else {
                hidden_triggers += 1;
            }
        }
        let may_name = |name: &str| reads_all || triggers.iter().any(|trigger| trigger.name == name);
        for (key, loss) in self.note_losses(&of_sources, &of_triggers) {
            found.push(Finding::of_loss(key, &loss, may_name));
        }
        found.extend(self.process_findings(reads_all));
        for definition in view.set_aside.iter().filter(|definition| definition.kind == Record::Stream) {
            let finding = Finding::new(
                Level::Bad,
                format!("the stream {} is invalid", definition.name),
                "It does not run. SHOW STREAMS says why.",
            );
            found.push(finding);
        }

        let journal = self.metrics.journal();
        let reloads = self.metrics.reloads();
        let reload_error = if reads_all { reloads.last_error.get() } else { None };
        let has_stored_gaps = of_sources.values().any(|totals| totals.open_gaps.is_some());
        Status {
            version: env!("CARGO_PKG_VERSION"),
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            user: caller.name().map(String::from),
            verdict: findings::verdict(&mut found),
            findings: found,
            backlog_bytes: journal.backlog.get(),
            journal_max_bytes: journal.max_size.get(),
            journal_error: journal.write_error.get(),
            dead_letters: self.metrics.dead_letters().count.get(),
            reload_error: (!reloads.is_current.get())
                .then(|| reload_error.unwrap_or_else(|| "the log says why".into())),
            alerts: self.alerts(config, caller, MAX_ALERTS).0,
            alerts_firing: of_triggers.values().map(|totals| totals.alerts_firing).sum(),
            gaps: has_stored_gaps
                .then(|| self.gaps(caller).ok())
                .flatten()
                .map(|list| list.gaps)
                .unwrap_or_default(),
            readable_paths: caller.readable_paths().iter().map(ToString::to_string).collect(),
            has_dead_letters_privilege: caller.may(&[Privilege::DeadLetters], &Pattern::everything()),
            hidden_triggers,
            sources,
            triggers,
            sinks,
        }
    }

    /// Returns the findings about the journal, the last reload and the dead letters.
    fn process_findings(&self, reads_all: bool) -> Vec<Finding> {
        let with_cause = |finding: Finding, error: &LastError| {
            finding.because(error.dated().as_ref().map(|(time, cause)| (*time, cause.as_str())))
        };
        let (journal, reloads) = (self.metrics.journal(), self.metrics.reloads());
        let mut found = Vec::new();
        if journal.write_error.get().is_some() {
            let finding = Finding::new(
                Level::Bad,
                "the journal cannot be written".into(),
                "The sources wait until its disk works.",
            );
            found.push(with_cause(finding, &journal.write_error));
        }
        let percent = 100 * journal.backlog.get() / journal.max_size.get().max(1);
        if percent > 50 {
            let advice =
                format!("They take {percent}% of it. Fix the sink that lags, or raise journal.max_size.");
            found.push(Finding::new(
                Level::Warn,
                "undelivered points are filling the journal".into(),
                &advice,
            ));
        }
        if !reloads.is_current.get() {
            let finding = Finding::new(
                Level::Warn,
                "the last reload failed".into(),
                "An older configuration runs until the file is fixed.",
            );
            found.push(if reads_all { with_cause(finding, &reloads.last_error) } else { finding });
        }
        if let Ok(count @ 1..) = u64::try_from(self.metrics.dead_letters().count.get()) {
            let summary = format!(
                "{} waiting",
                counted(count, "dead letter") + if count == 1 { " is" } else { " are" }
            );
            let finding = Finding::new(
                Level::Warn,
                summary,
                "`afterwrite dead-letters` gives the reasons, and can resend or drop the letters.",
            );
            found.push(Finding { key: "dead letters".into(), ..finding });
        }
        found
    }
}

/// Builds what the entries of a source and of a sink have in common.
fn connection(name: &str, kind: &str, totals: &Totals, reads_all: bool) -> Part {
    let error = totals.last_error.clone().filter(|_| reads_all);
    let has_passed = totals.health == Health::Up && totals.unanswered_seconds <= findings::UNANSWERED_SECONDS;
    Part {
        name: name.into(),
        summary: kind.into(),
        state: totals.health.name().into(),
        gaps: totals.open_gaps.unwrap_or(totals.gaps.values().sum()),
        dropped: totals.dropped,
        unanswered_seconds: totals.unanswered_seconds,
        last_error: error.as_ref().map(|(time, cause)| format!("{time:.0} {cause}")),
        error: error.map(|(time, cause)| PartError { time, cause, has_passed }),
        warnings: warnings(totals, reads_all),
        ..Part::default()
    }
}

/// Converts a part's data warnings to their API form.
fn warnings(totals: &Totals, shows_examples: bool) -> Vec<DataWarning> {
    let warnings = totals.warnings.iter().map(|seen| {
        let explanation = seen.warning.explanation();
        DataWarning {
            reason: explanation.reason,
            message: explanation.message,
            advice: explanation.advice,
            count: seen.count,
            example: shows_examples.then(|| seen.example.clone()),
            age_seconds: Timestamp::now().duration_since(seen.last_seen).as_secs_f64(),
        }
    });
    warnings.collect()
}

/// Builds a trigger's entry in the status.
fn trigger_part(status: TriggerStatus<'_>, totals: &Totals, caller: &Caller, has_sinks_up: bool) -> Part {
    let now = Timestamp::now();
    let error = match (&status.last_error, status.state) {
        (Some(problem), TriggerState::Invalid) => Some((now, problem.clone())),
        _ => totals.last_error.clone(),
    };
    let error = error.map(|(time, cause)| {
        let is_running = matches!(status.state, TriggerState::Started | TriggerState::Stopped);
        // An error of a sink, which begins with its name, passes with that. One of the logic can come with any point.
        let is_of_a_sink = status
            .trigger
            .iter()
            .flat_map(|trigger| &trigger.sinks)
            .any(|sink| cause.starts_with(&format!("{sink}: ")));
        let is_over =
            if is_of_a_sink { has_sinks_up } else { now.duration_since(time).as_secs() > PASSED_SECONDS };
        PartError { time, cause, has_passed: is_running && is_over }
    });
    let part = Part {
        summary: status.path.map(ToString::to_string).unwrap_or_default(),
        points: totals.matched,
        lag_seconds: status.lag_seconds().and_then(|seconds| seconds.as_f64()),
        dropped: totals.dropped,
        skipped: totals.skipped.clone(),
        last_error: status.last_error,
        error,
        warnings: warnings(totals, true),
        name: status.name,
        state: status.state.name().into(),
        ..Part::default()
    };
    let Some(trigger) = status.trigger else { return part };
    let privilege =
        if status.state == TriggerState::Started { Privilege::StopTrigger } else { Privilege::StartTrigger };
    let sinks =
        if trigger.sinks.is_empty() { String::new() } else { format!(" → {}", trigger.sinks.join(", ")) };
    Part {
        summary: format!("{} · {}{sinks}", part.summary, trigger.logic.summary()),
        points: if trigger.only_forwards() { totals.matched } else { totals.taken },
        can_switch: caller.may(&[privilege], &trigger.selector.path),
        ..part
    }
}
