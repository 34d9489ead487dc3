//! Turns a trace's steps into lines for one caller, and adds which triggers match each point that is read.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;

use crate::config::{Config, Privilege, Trigger};
use crate::control::triggers::PRIVILEGES_TO_SEE;
use crate::control::wire::{Line, TraceStep};
use crate::control::{Caller, Lines};
use crate::matching::{Pattern, PatternTrie};
use crate::model::Kind;
use crate::trace::{Step, StepKind};

/// The most triggers whose paths are listed as a hint.
const MAX_HINTS: usize = 5;

/// Turns the steps of one trace into lines, and leaves out those that its caller may not see.
pub(super) struct Explainer {
    pub config: Arc<Config>,
    pub caller: Caller,
    pub path: Pattern,
    /// Whether the steps are taken now, so that the triggers' present states apply to them.
    is_live: bool,
    /// The triggers that can match points of the path, or would but for their `exclude`.
    candidates: Vec<Candidate>,
    /// Has the candidates' patterns without their exclusions, and gives indexes into `candidate_of`.
    trie: PatternTrie,
    candidate_of: Vec<usize>,
    /// Has the patterns of the triggers that the caller may see, in lower case, and gives indexes into `trigger_of`.
    lower_case_trie: PatternTrie,
    trigger_of: Vec<String>,
}

/// A trigger whose included paths overlap the traced path.
struct Candidate {
    trigger: Trigger,
    /// Has the trigger's path with its exclusions.
    trie: PatternTrie,
}

impl Explainer {
    pub fn new(config: Arc<Config>, caller: Caller, path: Pattern, is_live: bool) -> Self {
        let may_match =
            |trigger: &&Trigger| trigger.selector.path.included.iter().any(|own| own.overlaps(&path));
        let triggers = Vec::from_iter(config.triggers.values().filter(may_match));
        let patterns = triggers.iter().enumerate().flat_map(|(index, trigger)| {
            trigger.selector.path.included.iter().map(move |pattern| (index, pattern))
        });
        let (candidate_of, patterns): (Vec<_>, Vec<_>) = patterns.unzip();
        let candidate = |trigger: &Trigger| Candidate {
            trie: PatternTrie::new([&trigger.selector.path]),
            trigger: trigger.clone(),
        };
        let visible = config
            .triggers
            .iter()
            .filter(|(_, trigger)| caller.may(&PRIVILEGES_TO_SEE, &trigger.selector.path));
        let in_lower_case = visible.flat_map(|(name, trigger)| {
            let patterns = trigger.selector.path.included.iter();
            patterns
                .filter_map(|pattern| Some((name.clone(), pattern.to_string().to_lowercase().parse().ok()?)))
        });
        let (trigger_of, in_lower_case): (Vec<_>, Vec<Pattern>) = in_lower_case.unzip();
        Self {
            lower_case_trie: PatternTrie::new(&in_lower_case),
            trigger_of,
            trie: PatternTrie::new(patterns),
            candidates: triggers.into_iter().map(candidate).collect(),
            candidate_of,
            config,
            caller,
            path,
            is_live,
        }
    }

    /// Takes up a changed configuration. Fails if the caller may no longer read the path under it.
    pub fn follow(&mut self, config: Arc<Config>) -> anyhow::Result<()> {
        if !Arc::ptr_eq(&config, &self.config) {
            let caller =
                self.caller.under(&config).filter(|caller| caller.may(&[Privilege::ReadData], &self.path));
            *self = Self::new(
                config,
                caller.context("the login or its privilege has ended")?,
                self.path.clone(),
                self.is_live,
            );
        }
        Ok(())
    }

    /// Whether a source, a trigger or a sink can have to do with the path's points or outputs.
    pub fn is_on_the_way(&self, kind: &str, name: &str) -> bool {
        let writes =
            |trigger: &&Trigger| trigger.analysis.writes.iter().any(|written| written.overlaps(&self.path));
        let mut triggers = self
            .candidates
            .iter()
            .map(|one| &one.trigger)
            .chain(self.config.triggers.values().filter(writes));
        match kind {
            "source" => self.config.sources.get(name).is_some_and(|source| source.may_have(&self.path)),
            "trigger" => triggers.any(|trigger| trigger.logic.name == name),
            _ => triggers.any(|trigger| trigger.sinks.iter().any(|sink| sink == name)),
        }
    }

    /// Sends the first line, and warns of what the configuration alone shows.
    pub fn introduce(&self, lines: &mut Lines) {
        let path = &self.path;
        lines.push(&Line::Tracing(path.to_string()));
        let has_trigger = self.config.triggers.keys().any(|name| self.is_on_the_way("trigger", name));
        if !has_trigger {
            lines.push(&Line::Warning(format!("no trigger's path overlaps {path}{}", self.hint())));
        }
        if !self.config.sources.values().any(|source| source.may_have(path)) && !has_trigger {
            lines.push(&Line::Warning(format!(
                "no source can have {path}; a stream's points begin with root and the stream's name"
            )));
        }
        for Candidate { trigger, .. } in
            self.candidates.iter().filter(|one| !self.may_see_verdicts(&one.trigger))
        {
            let name = &trigger.logic.name;
            lines.push(&Line::Warning(format!(
                "the steps of the trigger {name} are left out, since they need READ_DATA on all that it reads"
            )));
        }
    }

    /// Lists a few of the triggers' paths, among which a mistake may be.
    fn hint(&self) -> String {
        let visible = self
            .config
            .triggers
            .iter()
            .filter(|(_, trigger)| self.caller.may(&PRIVILEGES_TO_SEE, &trigger.selector.path));
        let mut paths =
            Vec::from_iter(visible.map(|(name, trigger)| (name, trigger.selector.path.to_string())));
        let traced = self.path.to_string().to_lowercase();
        paths.sort_by_cached_key(|(_, path)| strsim::levenshtein(&path.to_lowercase(), &traced));
        let nearest = paths.iter().take(MAX_HINTS).map(|(name, path)| format!("{name} has {path}"));
        if paths.is_empty() { String::new() } else { format!("; {}", Vec::from_iter(nearest).join(", ")) }
    }

    /// Whether the trigger's steps for a traced point tell the caller nothing of series that they may not read.
    fn may_see_verdicts(&self, trigger: &Trigger) -> bool {
        let mixes_series = trigger.logic.script.is_some()
            || !trigger.logic.group_by.is_empty()
            || trigger.also_reads().next().is_some();
        !mixes_series || self.caller.may_read_inputs(trigger)
    }

    /// Sends a line for each step that the caller may see.
    pub fn show(&self, steps: Vec<Step>, lines: &mut Lines) {
        for step in steps {
            if step.kind == StepKind::Read {
                self.show_read(step, lines);
            } else if let Some(trigger) =
                self.config.triggers.get(&step.trigger).filter(|one| self.may_see_verdicts(one))
            {
                let mut text = step.text.clone();
                if let Some((key, value)) =
                    step.setting.as_ref().and_then(|key| Some((key, trigger.setting(key)?)))
                    && self.caller.may(&PRIVILEGES_TO_SEE, &trigger.selector.path)
                {
                    text += &format!(" ({key} = {value:.200})");
                }
                if let Some(cause) = step.cause.as_ref().filter(|_| self.caller.may_read_inputs(trigger)) {
                    text += &format!(": {cause}");
                }
                lines.push(&line(&step, step.kind, &step.trigger, text));
            }
        }
    }

    /// Sends the line for a point that is read, and one for each trigger whose path has it.
    fn show_read(&self, step: Step, lines: &mut Lines) {
        let (source, subject) = (&step.text, &step.subject);
        let kind = Kind::from_code(subject.kind).unwrap_or(Kind::Value);
        let value = subject.value.as_deref().filter(|_| kind != Kind::Delete).unwrap_or("a delete");
        lines.push(&line(&step, StepKind::Read, "", format!("the source {source} reads {value}")));
        let found = self.trie.matches_series(&subject.device, &subject.measurement);
        let mut found =
            Vec::from_iter(found.into_iter().filter_map(|pattern| self.candidate_of.get(pattern)));
        found.sort_unstable();
        found.dedup();
        // A delete's path can have wildcards, and then reaches triggers that its text does not match.
        if found.is_empty() && kind != Kind::Delete {
            lines.push(&line(&step, StepKind::Unmatched, "", "no trigger's path matches the point".into()));
        }
        let found = Vec::from_iter(found.into_iter().filter_map(|index| self.candidates.get(*index)));
        let near = self
            .lower_case_trie
            .matches_series(&subject.device.to_lowercase(), &subject.measurement.to_lowercase());
        for name in BTreeSet::from_iter(near.into_iter().filter_map(|pattern| self.trigger_of.get(pattern))) {
            if !found.iter().any(|candidate| candidate.trigger.logic.name == *name) {
                let text =
                    "the trigger's path differs from the point's only in letter case, which counts".into();
                lines.push(&line(&step, StepKind::Unmatched, name, text));
            }
        }
        let has_before_triggers =
            found.iter().any(|Candidate { trigger, .. }| trigger.is_before && trigger.selector.sees(source));
        for Candidate { trigger, trie } in found {
            let obstacle = if trie.matches_series(&subject.device, &subject.measurement).is_empty() {
                Some("the trigger's `exclude` leaves the point out".into())
            } else if !trigger.selector.sees(source) {
                Some(format!("the trigger does not read the source {source}; see its `sources`"))
            } else if !trigger.selector.kinds.has(kind) {
                Some(format!(
                    "the trigger does not take this kind of {}; see its `on`, and its sinks' `format`",
                    kind.op()
                ))
            } else if trigger.logic.is_stopped() && self.is_live {
                Some("the trigger is stopped, and passes the point over; START TRIGGER starts it".into())
            } else {
                None
            };
            let (kind, text) = match obstacle {
                Some(text) => (StepKind::Unmatched, text),
                None if has_before_triggers && !trigger.is_before => (
                    StepKind::Matched,
                    "the trigger's path matches the point, if the source's BEFORE triggers pass it on".into(),
                ),
                None => (StepKind::Matched, "the trigger's path matches the point".into()),
            };
            lines.push(&line(&step, kind, &trigger.logic.name, text));
        }
    }
}

/// Makes a line about a step's subject.
fn line(Step { time, subject, .. }: &Step, kind: StepKind, trigger: &str, text: String) -> Line {
    let point_time = |timestamp| {
        Timestamp::from_nanosecond(
            subject
                .precision
                .nanos(timestamp)
                .clamp(Timestamp::MIN.as_nanosecond(), Timestamp::MAX.as_nanosecond()),
        )
        .ok()
    };
    Line::Step(TraceStep {
        time: Timestamp::try_from(*time).unwrap_or_default(),
        step: kind.name(),
        series: Some(subject.series()),
        timestamp: subject.timestamp,
        point_time: subject.timestamp.and_then(point_time),
        trigger: (!trigger.is_empty()).then(|| trigger.into()),
        text,
    })
}
