//! Fits the saved stages to those that are configured now.
//!
//! A change takes effect at the journal's head as of the start that finds it. Frames before that
//! are read under the definition that they came under, which is kept until then. The exception
//! is a script that was changed or removed, since it may be what made the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::SystemTime;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::outlet::emitted_until;
use crate::config::Config;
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

    /// Whether the frames from `offset` on would be read by a script that `next` does not have.
    fn has_other_script_from(&self, offset: u64, next: Option<&StageDefinition>) -> bool {
        let scripts = |stage: &StageDefinition| {
            Vec::from_iter(stage.triggers().iter().filter_map(|one| one.script.clone()))
        };
        let (kept, ends) =
            (next.map(scripts).unwrap_or_default(), self.generations.iter().skip(1).map(|next| next.from));
        let current = self.generations.iter().zip(ends.chain([u64::MAX])).filter(|(_, end)| *end > offset);
        current
            .flat_map(|(generation, _)| &generation.definition)
            .flat_map(scripts)
            .any(|script| !kept.contains(&script))
    }

    /// Puts a generation in the place of all that would begin with it or later. The first has the state.
    fn replace_from(&mut self, generation: Generation) {
        let earlier = self.generations.iter().take_while(|one| one.from < generation.from).count();
        self.generations.truncate(earlier.max(1));
        self.generations.push_back(generation);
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

/// What BEFORE triggers have left unread must still reach the store.
fn passing_on(history: &History) -> Option<StageDefinition> {
    let StageDefinition::Before { source, .. } = history.definitions().next()? else { return None };
    Some(StageDefinition::Before { source: source.clone(), triggers: Vec::new() })
}

pub struct Histories(pub(super) Vec<History>);

impl Histories {
    /// Saves each change before it returns.
    pub fn resume(config: &Config, storage: &Storage) -> anyhow::Result<Self> {
        let (configured, with_plain) = (config.stages(false), config.stages(true));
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
                let unread = history.start().max(emitted_until(&storage.marks, &history.name));
                if unread < from && history.has_other_script_from(unread, definition) {
                    let heir = with_plain.get(&history.name).cloned().or_else(|| passing_on(history));
                    if heir.is_none() {
                        warn!(
                            trigger = history.name,
                            journal_bytes = from - unread,
                            "any backlog of the removed script is discarded"
                        );
                    }
                    history.replace_from(Generation { from: unread, clock, definition: heir });
                }
                if history.generations.back().is_none_or(|latest| latest.definition.as_ref() != definition) {
                    history.generations.push_back(Generation {
                        from,
                        clock,
                        definition: definition.cloned(),
                    });
                }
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
