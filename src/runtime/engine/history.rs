//! Fits the saved stages to those that are configured now.
//!
//! A change takes effect at the journal's head as of the start that finds it. Frames before that
//! are read under the definition that they came under, which is kept until then.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::SystemTime;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::model::{Micros, clock_at};
use crate::runtime::Storage;
use crate::store::{RouteName, SavedStage, StageChange};
use crate::trigger::StageDefinition;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Generation {
    /// The offset of its first frame.
    pub from: u64,
    pub clock: Micros,
    /// `None` where the stage was removed.
    pub definition: Option<StageDefinition>,
}

pub struct History {
    pub name: String,
    /// The saved state is that of the first.
    pub generations: VecDeque<Generation>,
    /// `None` before the first checkpoint.
    pub cursor: Option<u64>,
}

impl History {
    pub fn start(&self) -> u64 {
        self.cursor.or(self.generations.front().map(|first| first.from)).unwrap_or(0)
    }

    pub fn definitions(&self) -> impl Iterator<Item = &StageDefinition> {
        self.generations.iter().flat_map(|generation| &generation.definition)
    }

    pub fn is_before(&self) -> bool {
        self.definitions().any(|definition| matches!(definition, StageDefinition::Before { .. }))
    }

    pub fn to_json(&self) -> Option<String> {
        serde_json::to_string(&self.generations).ok()
    }

    fn read((name, saved): (String, SavedStage)) -> anyhow::Result<Self> {
        let generations = serde_json::from_str(&saved.definitions)
            .with_context(|| format!("cannot read the saved definition of {name}"))?;
        Ok(Self { name, generations, cursor: saved.cursor })
    }
}

/// An offset that the journal once reached.
pub fn known_end(saved: BTreeMap<String, SavedStage>) -> anyhow::Result<u64> {
    saved.into_iter().map(History::read).try_fold(0, |end, history| {
        let history = history?;
        Ok(history
            .generations
            .iter()
            .map(|generation| generation.from)
            .fold(end.max(history.start()), u64::max))
    })
}

pub struct Histories(pub(super) Vec<History>);

impl Histories {
    /// Saves each change before it returns.
    pub fn resume(configured: &BTreeMap<String, StageDefinition>, storage: &Storage) -> anyhow::Result<Self> {
        let mut all: Vec<_> =
            storage.store.stages()?.into_iter().map(History::read).collect::<Result<_, _>>()?;
        let known: BTreeSet<_> = all.iter().map(|history| history.name.clone()).collect();
        let new = configured.keys().filter(|name| !known.contains(*name));
        all.extend(new.map(|name| History {
            name: name.clone(),
            generations: VecDeque::new(),
            cursor: None,
        }));

        let (from, clock, mut changes) = (storage.journal.head(), clock_at(SystemTime::now()), Vec::new());
        for history in &mut all {
            let (definition, latest) = (configured.get(&history.name), history.generations.back());
            if latest.is_none_or(|latest| latest.definition.as_ref() != definition) {
                match (latest, definition) {
                    (Some(_), Some(_)) => {
                        info!(trigger = history.name, "the trigger's new definition applies from here on")
                    }
                    (Some(_), None) => info!(
                        trigger = history.name,
                        "the trigger's logic was removed; its alerts are resolved and its state is dropped"
                    ),
                    (None, _) => {}
                }
                history.generations.push_back(Generation { from, clock, definition: definition.cloned() });
                changes.push(StageChange {
                    stage: history.name.clone(),
                    definitions: history.to_json(),
                    ..StageChange::default()
                });
            }
        }
        storage.store.save_stages(&changes)?;
        Ok(Self(all))
    }

    pub fn definitions(&self) -> impl Iterator<Item = &StageDefinition> {
        self.0.iter().flat_map(History::definitions)
    }

    /// The routes for which outputs may yet come.
    pub fn routes(&self) -> BTreeSet<RouteName> {
        let triggers = self.definitions().flat_map(StageDefinition::triggers);
        let routes = triggers.flat_map(|trigger| {
            let sinks = trigger.sinks.iter().map(|sink| &sink.name).chain(&trigger.late);
            sinks.map(|sink| RouteName { trigger: trigger.name.clone(), sink: sink.clone() })
        });
        routes.collect()
    }
}
