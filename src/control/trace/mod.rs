//! Follows the points of a path, live or through the journal's past, and sends their steps as lines.

mod explain;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::replay::{parse_path, past_times};
use super::wire::{Line, TraceRequest, TraceStep};
use super::{Caller, Control, Job, Lines, Refusal};
use crate::config::Privilege;
use crate::matching::Pattern;
use crate::store::Origin;
use crate::trace::StepKind;
use explain::Explainer;

/// How often a live trace takes its steps.
const POLL: Duration = Duration::from_millis(100);
/// The most steps that a live trace takes at once, which limits what recording them can cost.
const MAX_STEPS: usize = 2000;
/// How often a live trace looks at the parts on the points' way.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The most unreadable messages that are shown at once.
const MAX_LETTERS: usize = 100;

impl Control {
    /// Checks a request for a trace, and returns the job that runs it.
    pub fn trace(
        &self,
        caller: &Caller,
        TraceRequest { path, from, to }: TraceRequest,
    ) -> Result<Job, Refusal> {
        let path = parse_path(&path)?;
        caller.require(Privilege::ReadData, [&path])?;
        let explainer = Explainer::new(self.config(), caller.clone(), path, from.is_none());
        match (from, to) {
            (Some(from), to) => self.trace_past(explainer, past_times(from, to)?),
            (None, Some(_)) => Err(Refusal::bad("`to` needs `from`")),
            (None, None) => self.trace_live(explainer),
        }
    }

    fn trace_live(&self, mut explainer: Explainer) -> Result<Job, Refusal> {
        let permit = self.permit_to_follow()?;
        let mut next_letter = self.storage.dead_letters.next_id()?;
        let trace = self.metrics.tracer.start(explainer.path.clone().into(), MAX_STEPS);
        let control = self.clone();
        Ok(Box::new(move |lines| {
            let _permit = permit;
            explainer.introduce(lines);
            let mut told = BTreeSet::new();
            let mut check_due = Instant::now();
            while !lines.cancelled.is_cancelled() {
                let (steps, has_missed) = trace.take();
                explainer.follow(control.config())?;
                explainer.show(steps, lines);
                if has_missed {
                    lines.push(&Line::Warning(
                        "steps are missing here, since they came too fast; trace a narrower path".into(),
                    ));
                }
                if Instant::now() >= check_due {
                    check_due = Instant::now() + CHECK_INTERVAL;
                    control.tell_findings(&explainer, &mut told, lines);
                    let letters = next_letter..control.storage.dead_letters.next_id()?;
                    next_letter = letters.end;
                    control.tell_unreadable(&explainer, letters, |_| true, lines)?;
                }
                lines.flush();
                std::thread::sleep(POLL);
            }
            Ok(())
        }))
    }

    fn trace_past(&self, mut explainer: Explainer, times: Range<SystemTime>) -> Result<Job, Refusal> {
        let permit = self.permit_to_replay()?;
        let trace = self.lock()?.topology.past_trace(&explainer.config, &explainer.path, times.clone())?;
        let control = self.clone();
        Ok(Box::new(move |lines| {
            let _permit = permit;
            explainer.introduce(lines);
            for warning in &trace.warnings {
                lines.push(&Line::Warning(warning.clone()));
            }
            control.tell_findings(&explainer, &mut BTreeSet::new(), lines);
            let mut points = 0;
            trace.run(&lines.cancelled.clone(), &mut |steps| {
                explainer.follow(control.config())?;
                points += steps.iter().filter(|step| step.kind == StepKind::Read).count();
                explainer.show(steps, lines);
                lines.flush();
                Ok(())
            })?;
            let is_within = |time| SystemTime::try_from(time).is_ok_and(|time| times.contains(&time));
            control.tell_unreadable(&explainer, 0..u64::MAX, is_within, lines)?;
            lines.push(&Line::Done(format!(
                "Points of {} that sources read in that time, as far as the journal has them: {points}.",
                explainer.path
            )));
            Ok(())
        }))
    }

    /// Warns of what is wrong with the parts on the points' way. `told` has what was so at the last call.
    fn tell_findings(&self, explainer: &Explainer, told: &mut BTreeSet<String>, lines: &mut Lines) {
        let mut findings = self.status(&explainer.caller).findings;
        findings.retain(|finding| {
            finding.part.as_ref().is_none_or(|(kind, name)| explainer.is_on_the_way(kind, name))
        });
        // A firing alert keeps no point from arriving.
        findings.retain(|finding| finding.is_loss || !finding.key.ends_with("/alerts"));
        for finding in findings.iter().filter(|finding| !told.contains(&finding.key)) {
            lines.push(&Line::Warning(finding.text.clone()));
        }
        *told = findings.into_iter().map(|finding| finding.key).collect();
    }

    /// Shows the messages that a source could not read, and which may have had points of the path.
    fn tell_unreadable(
        &self,
        explainer: &Explainer,
        ids: Range<u64>,
        is_within: impl Fn(Timestamp) -> bool,
        lines: &mut Lines,
    ) -> anyhow::Result<()> {
        let mut steps = Vec::new();
        self.storage.dead_letters.read(ids, |stored| {
            if let Origin::Source { source, topic, .. } = &stored.letter.origin
                && is_within(stored.time)
                && let Some(settings) = explainer.config.sources.get(source)
                && settings.may_have(&explainer.path)
                && explainer.caller.may(&[Privilege::ReadData], &settings.only().unwrap_or_else(Pattern::everything))
            {
                let (id, reason) = (stored.id, &stored.letter.reason);
                let text = format!("the source {source} cannot read a message on {topic:.200}, which is now the dead letter {id}: {reason:.500}");
                steps.push(TraceStep { time: stored.time, step: StepKind::Refused.name(), text, ..TraceStep::default() });
            }
            steps.len() <= MAX_LETTERS
        })?;
        let has_more = steps.len() > MAX_LETTERS;
        for step in steps.into_iter().take(MAX_LETTERS) {
            lines.push(&Line::Step(step));
        }
        if has_more {
            lines.push(&Line::Warning(
                "further messages cannot be read; `afterwrite dead-letters` lists them".into(),
            ));
        }
        Ok(())
    }
}
