//! One stage within a worker, through its generations.

use std::collections::VecDeque;

use anyhow::{Context, anyhow};
use tracing::error;

use super::history::{Generation, History};
use super::outlet::{self, JournalOutlet};
use crate::journal::{Frame, Marks};
use crate::model::{Micros, Precision};
use crate::runtime::Storage;
use crate::store::StageChange;
use crate::trigger::{Arrival, Stage, StageDefinition, Surroundings};

pub struct Seat {
    history: History,
    /// One for each generation. The first runs.
    stages: VecDeque<Option<Stage>>,
    /// The start that the first stage gets if any input is left for it.
    put_off_start: Option<Arrival>,
    emitted_until: u64,
    has_output: bool,
    has_switched: bool,
    pub has_started: bool,
}

impl Seat {
    pub fn load(
        history: History,
        storage: &Storage,
        marks: &Marks,
        surroundings: &Surroundings,
    ) -> anyhow::Result<Self> {
        let mut stages = load_stages(history.generations.iter(), surroundings)?;
        if let (Some(Some(stage)), Some(_)) = (stages.front_mut(), history.cursor) {
            stage.begin_restore();
            let restore = |trigger: &str, key: &str, bytes: &[u8]| {
                stage.restore(trigger, key, bytes).map_err(|problem| anyhow!(problem))
            };
            storage
                .store
                .read_state(&history.name, restore)
                .with_context(|| format!("cannot restore {}", history.name))?;
        }
        let emitted_until = outlet::emitted_until(marks, &history.name);
        Ok(Self {
            history,
            stages,
            put_off_start: None,
            emitted_until,
            has_output: false,
            has_switched: false,
            has_started: false,
        })
    }

    pub fn name(&self) -> &str {
        &self.history.name
    }

    /// Whether its running stage is the one with which that history begins.
    pub fn can_continue(&self, history: &History) -> bool {
        self.history.generations.front() == history.generations.front()
    }

    /// Takes other generations to follow the running one.
    pub fn continue_with(mut self, history: History, surroundings: &Surroundings) -> anyhow::Result<Self> {
        let same = self
            .history
            .generations
            .iter()
            .zip(&history.generations)
            .take_while(|(own, new)| own == new)
            .count();
        self.stages.truncate(same);
        self.stages.append(&mut load_stages(history.generations.iter().skip(same), surroundings)?);
        Ok(Self { history, ..self })
    }

    /// It was removed, and that is saved.
    pub fn is_over(&self) -> bool {
        !self.has_switched && self.stages.iter().all(Option::is_none) && self.stages.len() == 1
    }

    pub fn stage(&mut self) -> Option<&mut Stage> {
        self.stages.front_mut()?.as_mut()
    }

    /// Whether its state is yet to include this frame.
    pub fn awaits(&self, frame: &Frame) -> bool {
        frame.offset >= self.history.start()
    }

    /// Where the next generation begins.
    pub fn next_switch(&self) -> Option<u64> {
        self.history.generations.get(1).map(|next| next.from)
    }

    /// Runs work on the stage that belongs to a frame.
    pub fn read(
        &mut self,
        frame: &Frame,
        outlet: &mut JournalOutlet,
        work: impl FnOnce(&mut Stage, &mut JournalOutlet),
    ) {
        if let (Some(arrival), Some(stage)) = (self.put_off_start.take(), self.stage()) {
            stage.start(arrival, outlet);
        }
        outlet.is_muted = frame.end() <= self.emitted_until;
        if let Some(stage) = self.stage() {
            work(stage, outlet);
        }
        outlet.is_muted = false;
        self.has_output |= outlet.take_has_output();
    }

    pub fn end_frame(&mut self, frame: &Frame, outlet: &mut JournalOutlet) {
        self.read(frame, outlet, |stage, outlet| stage.flush(outlet));
        if std::mem::take(&mut self.has_output) {
            outlet.mark(&self.history.name, frame.end());
        }
    }

    /// A stage that is only there to be replaced is not started.
    pub fn start(
        &mut self,
        clock: Micros,
        precision_of: &dyn Fn(&StageDefinition) -> Precision,
        outlet: &mut JournalOutlet,
    ) {
        self.has_started = true;
        let arrival = self.stage().map(|stage| Arrival::new(clock, precision_of(&stage.definition)));
        self.put_off_start = arrival.filter(|_| self.next_switch().is_some());
        if let (None, Some(arrival), Some(stage)) = (self.put_off_start, arrival, self.stage()) {
            stage.start(arrival, outlet);
        }
    }

    /// Moves on to the generation that holds at `position`.
    pub fn switch(
        &mut self,
        position: u64,
        precision_of: &dyn Fn(&StageDefinition) -> Precision,
        outlet: &mut JournalOutlet,
    ) {
        while let Some(next) = self.history.generations.get(1).filter(|next| next.from <= position) {
            let clock = next.clock;
            outlet.is_muted = next.from < self.emitted_until;
            self.history.generations.pop_front();
            if let Some(Some(old)) = self.stages.pop_front()
                && let Err(cause) = old.hand_over(self.stage(), clock, outlet)
            {
                error!(
                    trigger = self.history.name,
                    cause, "part of the trigger's state is lost to its new definition"
                );
            }
            self.start(clock, precision_of, outlet);
            (self.has_switched, outlet.is_muted) = (true, false);
        }
    }

    /// What a checkpoint at `position` must save. `None` while the worker has not come to its start.
    pub fn checkpoint(&mut self, position: u64) -> Option<StageChange> {
        let has_switched = self.has_switched;
        let (stage, is_over) = (self.history.name.clone(), self.stages.len() == 1 && self.stage().is_none());
        if position < self.history.start() || (is_over && !has_switched) {
            return None;
        }
        self.has_switched = false;
        let rows = self.stage().map(Stage::take_changes).unwrap_or_default();
        let definitions = (has_switched && !is_over).then(|| self.history.to_json()).flatten();
        Some(StageChange {
            stage,
            forgets: has_switched,
            definitions,
            cursor: (!is_over).then_some(position),
            rows,
        })
    }
}

fn load_stages<'a>(
    generations: impl Iterator<Item = &'a Generation>,
    surroundings: &Surroundings,
) -> anyhow::Result<VecDeque<Option<Stage>>> {
    let stages = generations
        .map(|one| one.definition.clone().map(|definition| Stage::new(definition, surroundings)).transpose());
    stages.collect::<Result<_, _>>().map_err(|problem| anyhow!(problem))
}
