//! Runs one AFTER trigger, or a source's BEFORE triggers one after another.

use super::output::{Emitter, SPILL_LEN};
use super::rules::{Program, Rules};
use super::script::Script;
use super::{Arrival, Definition, Outlet, Pause, StageDefinition, Surroundings};
use crate::metrics::TriggerMetrics;
use crate::model::{Assignment, Audience, Batch, Batches, Heard, Kind, Micros, Precision, Selection, Tick};
use crate::store::StateRows;

enum Logic {
    Rules(Box<Rules>),
    Script(Box<Script>),
}

/// Calls the same method, whichever logic it is.
macro_rules! either {
    ($logic:expr, $inner:ident => $call:expr) => {
        match $logic {
            Logic::Rules($inner) => $call,
            Logic::Script($inner) => $call,
        }
    };
}

struct Link {
    logic: Logic,
    selection: Selection,
    gauges: Gauges,
    pause: Pause,
    is_started: bool,
}

impl Link {
    fn stop(&mut self, clock: Micros, outlet: &mut dyn Outlet) {
        if let (true, Logic::Script(script)) = (std::mem::take(&mut self.is_started), &mut self.logic) {
            script.stop(clock, outlet);
        }
    }
}

/// This link's part of its trigger's gauges, since a BEFORE trigger runs once for each source.
struct Gauges {
    metrics: TriggerMetrics,
    shown: [usize; 3],
}

impl Gauges {
    fn show(&mut self, now: [usize; 3]) {
        let gauges = [&self.metrics.state_entries, &self.metrics.state_size, &self.metrics.alerts_firing];
        for ((gauge, shown), now) in
            gauges.into_iter().zip(self.shown).zip(now).filter(|((_, shown), now)| shown != now)
        {
            gauge.add(now as i64 - shown as i64);
        }
        self.shown = now;
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.show([0; 3]);
    }
}

/// What has passed all BEFORE triggers.
#[derive(Default)]
struct Passed {
    precision: Precision,
    batches: Batches,
}

impl Passed {
    fn push(&mut self, batch: &Batch<'_>, precision: Precision, outlet: &mut dyn Outlet) {
        if precision != self.precision || self.batches.as_bytes().len() >= SPILL_LEN {
            self.flush(outlet);
            self.precision = precision;
        }
        self.batches.push(batch);
    }

    fn flush(&mut self, outlet: &mut dyn Outlet) {
        if !self.batches.is_empty() {
            outlet.output(&Audience::Triggers, self.precision, &self.batches);
            self.batches.clear();
        }
    }
}

/// Outputs may wait within a stage until [`Self::flush`].
pub struct Stage {
    pub definition: StageDefinition,
    links: Vec<Link>,
    passed: Option<Passed>,
    /// As of the last tick, for those of its sources that have partitions.
    assignments: Option<Vec<Assignment>>,
}

impl Stage {
    pub fn new(definition: StageDefinition, surroundings: &Surroundings) -> Result<Self, String> {
        let before = if let StageDefinition::Before { source, .. } = &definition {
            Some(source.as_str())
        } else {
            None
        };
        let link = |trigger: &Definition| {
            let emitter = Emitter::new(trigger, before, surroundings);
            let gauges = Gauges { metrics: emitter.metrics.clone(), shown: [0; 3] };
            let logic = match &trigger.script {
                Some(file) => Script::load(trigger, file, emitter, surroundings)
                    .map(|script| Logic::Script(script.into())),
                None => Program::compile(trigger)
                    .map(|program| Logic::Rules(Rules::new(program, trigger, emitter).into()))
                    .map_err(|invalid| invalid.to_string()),
            };
            let logic = logic.map_err(|problem| format!("trigger {}: {problem}", trigger.name))?;
            Ok(Link {
                logic,
                selection: Selection::of_kinds([(&trigger.path, trigger.kinds)]),
                gauges,
                pause: trigger.pause,
                is_started: false,
            })
        };
        let links = definition.triggers().iter().map(link).collect::<Result<_, String>>()?;
        Ok(Self { links, passed: before.map(|_| Passed::default()), assignments: None, definition })
    }

    /// Drops what loading a script has put in its `state`, ahead of restoring what was saved.
    pub fn begin_restore(&mut self) {
        for link in &mut self.links {
            if let Logic::Script(script) = &mut link.logic {
                script.clear_state();
            }
        }
    }

    pub fn restore(&mut self, trigger: &str, key: &str, bytes: &[u8]) -> Result<(), String> {
        self.logic(trigger).map_or(Ok(()), |logic| either!(logic, inner => inner.restore(key, bytes)))
    }

    /// `arrival` serves for what it emits before any point has come.
    pub fn start(&mut self, arrival: Arrival, outlet: &mut dyn Outlet) {
        self.each(arrival.clock, outlet, |link, outlet| {
            link.is_started = link.pause != Pause::Stopped;
            if link.is_started {
                either!(&mut link.logic, inner => inner.start(arrival, outlet));
            }
        });
    }

    pub fn stop(&mut self, clock: Micros, outlet: &mut dyn Outlet) {
        self.each(clock, outlet, |link, outlet| link.stop(clock, outlet));
    }

    pub fn take(&mut self, batch: &Batch<'_>, arrival: Arrival, outlet: &mut dyn Outlet) {
        // BEFORE triggers can hold points back until after the tick that tells of their partition's loss.
        self.assignments.take_if(|known| known.iter().any(|assignment| assignment.is_foreign(arrival.share)));
        if self.passed.is_none() || batch.has_only_values() {
            return run(&mut self.links, &mut self.passed, batch, arrival, outlet);
        }
        // BEFORE triggers see only values, and must not hold the rest back.
        let (values, others): (Vec<_>, Vec<_>) =
            (0..).zip(batch.columns()).partition(|(_, one)| one.kind == Kind::Value);
        let mut parts = Batches::default();
        for part in [others, values] {
            parts.push_columns(batch, &Vec::from_iter(part.into_iter().map(|(number, _)| number)));
        }
        parts.iter().for_each(|part| run(&mut self.links, &mut self.passed, &part, arrival, outlet));
    }

    /// The same for points that have passed the triggers ahead of this one.
    pub fn take_from(&mut self, trigger: &str, batch: &Batch<'_>, arrival: Arrival, outlet: &mut dyn Outlet) {
        let ahead = self.definition.triggers().iter().take_while(|one| one.name != trigger).count();
        run(self.links.get_mut(ahead..).unwrap_or_default(), &mut self.passed, batch, arrival, outlet);
    }

    /// The stretch in which all of its sources were heard. `None` holds its timers off.
    pub fn heard(&self, tick: &Tick) -> Option<Heard> {
        let own = tick
            .iter()
            .filter(|(source, witness)| self.definition.listens_to(source, witness))
            .map(|(_, witness)| witness.heard);
        own.reduce(|a, b| {
            a.zip(b).map(|(a, b)| Heard { since: a.since.max(b.since), until: a.until.min(b.until) })
        })?
    }

    /// Whether partitions have come or gone since its last tick, or may have before a restart.
    pub fn is_reassigned(&self, tick: &Tick) -> bool {
        let mut now = self.assignments_in(tick).peekable();
        now.peek().is_some() && self.assignments.as_ref().is_none_or(|known| !now.eq(known))
    }

    fn assignments_in<'a>(&'a self, tick: &'a Tick) -> impl Iterator<Item = &'a Assignment> {
        let own = tick.iter().filter(|(source, witness)| self.definition.listens_to(source, witness));
        own.map(|(_, witness)| &witness.assignment).filter(|assignment| !assignment.topics.is_empty())
    }

    pub fn tick(&mut self, tick: &Tick, outlet: &mut dyn Outlet) {
        if self.is_reassigned(tick) {
            let assignments = Vec::from_iter(self.assignments_in(tick).cloned());
            let clock = assignments.iter().map(|assignment| assignment.since).max().unwrap_or_default();
            self.each(
                clock,
                outlet,
                |link, outlet| either!(&mut link.logic, inner => inner.reassign(&assignments, clock, outlet)),
            );
            self.assignments = Some(assignments);
        }
        if let Some(heard) = self.heard(tick) {
            self.each(heard.until, outlet, |link, outlet| {
                let heard = match link.pause {
                    Pause::Never => heard,
                    Pause::Stopped => return,
                    Pause::EndedAt(start) => Heard { since: heard.since.max(start), ..heard },
                };
                either!(&mut link.logic, inner => inner.tick(heard, outlet));
            });
        }
    }

    /// No tick can have an effect before this time.
    pub fn next_due(&mut self) -> Option<Micros> {
        let running = self.links.iter_mut().filter(|link| link.pause != Pause::Stopped);
        running.filter_map(|link| either!(&mut link.logic, inner => inner.next_due())).min()
    }

    pub fn flush(&mut self, outlet: &mut dyn Outlet) {
        for Link { logic, gauges, .. } in &mut self.links {
            let (entries, size) = either!(logic, inner => inner.state_size());
            let emitter = either!(logic, inner => &mut inner.emitter);
            emitter.flush(outlet);
            gauges.show([entries, size, emitter.firing]);
        }
        self.passed.iter_mut().for_each(|passed| passed.flush(outlet));
    }

    /// The rows that have changed since this was last asked.
    pub fn take_changes(&mut self) -> StateRows {
        let mut rows = StateRows::default();
        for (link, trigger) in self.links.iter_mut().zip(self.definition.triggers()) {
            either!(&mut link.logic, inner => inner.take_changes(&mut |key, value| rows.push((&trigger.name, key, value))));
        }
        rows
    }

    /// Ends this definition. The next one inherits the state that fits it, and alerts that do not are resolved.
    pub fn hand_over(
        mut self,
        mut next: Option<&mut Self>,
        clock: Micros,
        outlet: &mut dyn Outlet,
    ) -> Result<(), String> {
        let triggers = self.definition.triggers().to_vec();
        let mut remaining = triggers.iter();
        self.each(clock, outlet, |link, outlet| {
            link.stop(clock, outlet);
            let (logic, Some(own)) = (&mut link.logic, remaining.next()) else { return };
            let mut heirs = next.iter().flat_map(|next| next.definition.triggers().iter().zip(&next.links));
            let heir = heirs.find(|(heir, _)| heir.name == own.name).map(|(heir, link)| (heir, &link.logic));
            match (&mut *logic, heir) {
                (Logic::Rules(rules), Some((heir, Logic::Rules(next)))) => {
                    rules.hand_over(own, Some((heir, next)), clock, outlet)
                }
                (Logic::Rules(rules), _) => rules.hand_over(own, None, clock, outlet),
                (Logic::Script(script), Some((heir, Logic::Script(_)))) => {
                    script.hand_over(own, Some(heir), clock, outlet)
                }
                (Logic::Script(script), _) => script.hand_over(own, None, clock, outlet),
            }
            either!(logic, inner => inner.mark_all_changed());
        });
        let Some(next) = &mut next else { return Ok(()) };
        for (trigger, key, bytes) in self.take_changes().iter() {
            bytes.map_or(Ok(()), |bytes| next.restore(trigger, key, bytes))?;
        }
        next.links.iter_mut().for_each(|link| either!(&mut link.logic, inner => inner.mark_all_changed()));
        Ok(())
    }

    fn logic(&mut self, trigger: &str) -> Option<&mut Logic> {
        let mut links = self.definition.triggers().iter().zip(&mut self.links);
        links.find(|(definition, _)| definition.name == trigger).map(|(_, link)| &mut link.logic)
    }

    /// Acts on each trigger in turn, and runs what it lets through by the rest.
    fn each(
        &mut self,
        clock: Micros,
        outlet: &mut dyn Outlet,
        mut act: impl FnMut(&mut Link, &mut dyn Outlet),
    ) {
        let mut links = self.links.as_mut_slice();
        while let Some((link, rest)) = links.split_first_mut() {
            act(link, outlet);
            run_onward(link, rest, &mut self.passed, Arrival { clock, ..Arrival::default() }, outlet);
            links = rest;
        }
        self.flush(outlet);
    }
}

fn run(
    mut links: &mut [Link],
    passed: &mut Option<Passed>,
    batch: &Batch<'_>,
    arrival: Arrival,
    outlet: &mut dyn Outlet,
) {
    while let Some((link, rest)) = links.split_first_mut() {
        let chosen = link.selection.columns(batch);
        if !chosen.is_empty() && link.pause != Pause::Stopped {
            either!(&mut link.logic, inner => inner.take(batch, &chosen, arrival, outlet));
            return run_onward(link, rest, passed, arrival, outlet);
        }
        links = rest;
    }
    passed.iter_mut().for_each(|passed| passed.push(batch, arrival.precision, outlet));
}

fn run_onward(
    link: &mut Link,
    rest: &mut [Link],
    passed: &mut Option<Passed>,
    arrival: Arrival,
    outlet: &mut dyn Outlet,
) {
    let Some(onward) = either!(&mut link.logic, inner => &mut inner.emitter.onward) else { return };
    for (precision, batches) in onward.take() {
        batches.iter().for_each(|batch| run(rest, passed, &batch, Arrival { precision, ..arrival }, outlet));
    }
}
