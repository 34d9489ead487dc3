//! Fits the saved stages to those that are configured now.
//!
//! A change takes effect at the journal's head as of the moment that it is made. Frames before that
//! are read under the definition that they came under, which is kept until then. The exception
//! is a script that was changed or removed, since it may be what made the backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::SystemTime;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Stages;
use super::output::emitted_until;
use crate::config::{Config, Intent};
use crate::journal::Checkpoints;
use crate::model::{Micros, clock_at};
use crate::storage::Storage;
use crate::store::{RouteName, SavedStage, StageChange, Store};
use crate::trigger::{Pause, StageDefinition};

/// One definition of a stage, which holds from a journal offset until the next version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// The offset of the version's first frame.
    pub from: u64,
    /// The time of the change that made the version.
    pub clock: Micros,
    /// The stage's definition. `None` where the stage was removed.
    pub definition: Option<StageDefinition>,
}

/// The versions of one stage that are still needed, and how far the stage has read.
#[derive(Clone)]
pub struct StageVersions {
    pub name: String,
    /// The versions, oldest first. The saved state belongs to the first.
    pub versions: VecDeque<Version>,
    /// The journal offset of the stage's last checkpoint. `None` before the first.
    pub cursor: Option<u64>,
}

impl StageVersions {
    /// The offset of the first frame that the saved state does not include.
    pub fn start(&self) -> u64 {
        self.cursor.or(self.versions.front().map(|first| first.from)).unwrap_or(0)
    }

    pub fn definitions(&self) -> impl Iterator<Item = &StageDefinition> {
        self.versions.iter().flat_map(|version| &version.definition)
    }

    /// Whether the stage runs the BEFORE triggers of a source.
    pub fn is_before(&self) -> bool {
        self.definitions().any(|definition| matches!(definition, StageDefinition::Before { .. }))
    }

    /// Splits the frames from `start` to `end` into ranges, each with the definition that reads it.
    pub fn ranges_from(&self, start: u64, end: u64) -> impl Iterator<Item = (Range<u64>, &StageDefinition)> {
        let ends = self.versions.iter().skip(1).map(|next| next.from).chain([end]);
        self.versions.iter().zip(ends).filter_map(move |(version, end)| {
            let definition = version.definition.as_ref()?;
            let frames = version.from.max(start)..end;
            if frames.is_empty() { None } else { Some((frames, definition)) }
        })
    }

    /// Whether the latest version has this definition. `None` stands for a removed stage.
    fn ends_with(&self, definition: Option<&StageDefinition>) -> bool {
        self.versions.back().is_some_and(|latest| latest.definition.as_ref() == definition)
    }

    /// Whether the frames from `offset` on would be read by a script that `next` does not have.
    fn has_other_script_from(&self, offset: u64, next: Option<&StageDefinition>) -> bool {
        let scripts = |stage: &StageDefinition| {
            Vec::from_iter(stage.triggers().iter().filter_map(|trigger| trigger.script.clone()))
        };
        let kept = next.map(scripts).unwrap_or_default();
        self.ranges_from(offset, u64::MAX)
            .flat_map(|(_, stage)| scripts(stage))
            .any(|script| !kept.contains(&script))
    }

    /// Gives the frames from `start` on to the `successor`.
    /// Frames that came while their trigger was stopped or absent stay unread.
    fn migrate(&mut self, start: u64, clock: Micros, successor: Option<&StageDefinition>) {
        let begun = self.versions.iter().take_while(|version| version.from <= start).count();
        let mut migrated = Vec::new();
        for version in self.versions.iter().skip(begun.saturating_sub(1)) {
            let definition = match (successor, &version.definition) {
                (Some(successor), Some(former)) => Some(successor.paused_like(former)),
                _ => None,
            };
            migrated.push(Version { from: version.from.max(start), clock, definition });
        }
        // The first version stays in any case, since it has the state.
        let earlier = self.versions.iter().take_while(|version| version.from < start).count();
        self.versions.truncate(earlier.max(1));
        self.versions.extend(migrated);
    }

    /// Begins a version with `definition` at the change, unless a migration has made that the latest already.
    fn begin_version(&mut self, definition: Option<&StageDefinition>, change: &ConfigChange<'_>) {
        if !self.ends_with(definition) {
            self.versions.push_back(Version {
                from: change.from,
                clock: change.clock,
                definition: definition.cloned(),
            });
        }
    }

    /// Discards the backlog of a dropped trigger, which begins at `unread`.
    /// Returns the discarded frames, with the definition that they came under.
    fn discard_backlog(
        &mut self,
        unread: u64,
        change: &ConfigChange<'_>,
    ) -> Vec<(Range<u64>, StageDefinition)> {
        let ranges = self.ranges_from(unread, change.from);
        let discarded = ranges.map(|(frames, definition)| (frames, definition.clone())).collect();
        self.migrate(unread.min(change.from), change.clock, None);
        discarded
    }

    /// Takes the backlog, which begins at `unread`, from a script that was changed or removed.
    ///
    /// The successor is the stage's new `definition`, or else the trigger as one that only forwards, or else
    /// a BEFORE stage without triggers. If there is none of these, the backlog is discarded.
    fn migrate_script_backlog(
        &mut self,
        unread: u64,
        definition: Option<&StageDefinition>,
        change: &ConfigChange<'_>,
    ) {
        let trigger = &self.name;
        let successor = definition
            .cloned()
            .or_else(|| change.config.stages(true).remove(trigger))
            .or_else(|| pass_through_definition(self));
        if successor.is_none() {
            warn!(
                trigger,
                journal_bytes = change.from - unread,
                "any backlog of the removed script is discarded"
            );
        } else if change.widened.contains(trigger) {
            warn!(
                trigger,
                "the changed script takes over a backlog that lacks the series which its path did not match before; it gets those from now on"
            );
        }
        self.migrate(unread, change.clock, successor.as_ref());
    }

    /// Gives all that is unread to the latest definition, or leaves it unread if the stage was removed.
    /// With `keeps_first`, the first version stays, so that its state can be migrated.
    pub fn skip_to_latest(&mut self, keeps_first: bool) {
        let from = self.start();
        let latest = self.versions.pop_back();
        self.versions.truncate(if keeps_first { 1 } else { 0 });
        if let Some(latest) = latest {
            self.versions.push_back(Version { from, ..latest });
        }
    }

    /// Returns the versions in the form in which they are saved.
    pub fn to_json(&self) -> Option<String> {
        serde_json::to_string(&self.versions).ok()
    }

    fn from_saved((name, saved): (String, SavedStage)) -> anyhow::Result<Self> {
        let versions = serde_json::from_str(&saved.definitions)
            .with_context(|| format!("cannot read the saved definition of {name}"))?;
        Ok(Self { name, versions, cursor: saved.cursor })
    }
}

/// Returns the highest offset that the saved stages refer to. The journal must once have reached it.
pub fn known_end(saved: BTreeMap<String, SavedStage>) -> anyhow::Result<u64> {
    let mut end = 0;
    for stage in saved {
        let stage_versions = StageVersions::from_saved(stage)?;
        end = end.max(stage_versions.start());
        for version in &stage_versions.versions {
            end = end.max(version.from);
        }
    }
    Ok(end)
}

/// Returns a definition without triggers for a BEFORE stage, and `None` for any other stage. That definition
/// passes all points on, since those that BEFORE triggers left unread must still reach the store.
fn pass_through_definition(stage_versions: &StageVersions) -> Option<StageDefinition> {
    let StageDefinition::Before { source, .. } = stage_versions.definitions().next()? else { return None };
    Some(StageDefinition::Before { source: source.clone(), triggers: Vec::new() })
}

/// Logs that a stage which existed before has a new definition, or was removed.
fn log_change(trigger: &str, definition: Option<&StageDefinition>) {
    if definition.is_some() {
        info!(trigger, "the trigger's new definition applies from here on");
    } else {
        info!(trigger, "the trigger's logic was removed; its alerts are resolved and its state is dropped");
    }
}

/// The change of configuration that [`AllVersions::fit`] applies to each stage.
struct ConfigChange<'a> {
    config: &'a Config,
    /// The journal offset at which the change takes effect.
    from: u64,
    /// The time of the change.
    clock: Micros,
    /// The triggers of which some series were not journalled until now.
    widened: &'a BTreeSet<String>,
}

/// The versions of all stages. A change loads them from the store, fits them to the configuration, and saves
/// them.
pub struct AllVersions {
    pub(super) all: Vec<StageVersions>,
    /// The journal's checkpoints, which tell how far each stage's outputs have come.
    checkpoints: Checkpoints,
    /// The changes that [`Self::fit`] has made, for [`Self::save`] to write.
    changes: Vec<StageChange>,
    /// The frames that a dropped trigger's logic had yet to read, with the definition that they came under.
    pub discarded: Vec<(Range<u64>, StageDefinition)>,
}

impl AllVersions {
    pub fn load(storage: &Storage) -> anyhow::Result<Self> {
        let all =
            storage.store.stages()?.into_iter().map(StageVersions::from_saved).collect::<Result<_, _>>()?;
        Ok(Self {
            all,
            checkpoints: storage.journal.checkpoints(),
            changes: Vec::new(),
            discarded: Vec::new(),
        })
    }

    fn latest_version(&self, stage: &str) -> Option<&Version> {
        self.all.iter().find(|stage_versions| stage_versions.name == stage)?.versions.back()
    }

    /// Returns the time since which a stage has had its current definition.
    pub fn unchanged_since(&self, stage: &str) -> Option<Micros> {
        Some(self.latest_version(stage)?.clock)
    }

    /// Returns a stage's latest definition, with all its triggers stopped.
    pub fn latest_stopped(&self, stage: &str) -> Option<StageDefinition> {
        let mut definition = self.latest_version(stage)?.definition.clone()?;
        for trigger in definition.triggers_mut() {
            trigger.pause = Pause::Stopped;
        }
        Some(definition)
    }

    /// Begins a version at `from` for each stage that has changed. Returns the routes for which outputs may
    /// yet come.
    ///
    /// `widened` are the triggers of which some series were not journalled until now.
    pub fn fit(
        &mut self,
        config: &Config,
        stages: &Stages,
        from: u64,
        intent: Intent<'_>,
        widened: &BTreeSet<String>,
    ) -> BTreeSet<RouteName> {
        let known: BTreeSet<_> = self.all.iter().map(|stage_versions| stage_versions.name.clone()).collect();
        self.add_new_stages(stages, &known);
        let change = ConfigChange { config, from, clock: clock_at(SystemTime::now()), widened };
        for stage_versions in &mut self.all {
            let name = stage_versions.name.clone();
            let definition = stages.get(&name);
            let is_dropped = intent == Intent::DropTrigger(&name);
            if stage_versions.ends_with(definition) && !is_dropped {
                continue;
            }
            let unread = stage_versions.start().max(emitted_until(&self.checkpoints, &name));
            if is_dropped {
                self.discarded.extend(stage_versions.discard_backlog(unread, &change));
            } else if unread < from && stage_versions.has_other_script_from(unread, definition) {
                stage_versions.migrate_script_backlog(unread, definition, &change);
            }
            if known.contains(&name) {
                log_change(&name, definition);
            }
            stage_versions.begin_version(definition, &change);
            self.changes.push(StageChange {
                stage: name,
                definitions: stage_versions.to_json(),
                ..StageChange::default()
            });
        }
        self.routes()
    }

    /// Adds an entry without versions for each of the `stages` that is not yet `known`.
    fn add_new_stages(&mut self, stages: &Stages, known: &BTreeSet<String>) {
        for name in stages.keys() {
            if !known.contains(name) {
                self.all.push(StageVersions { name: name.clone(), versions: VecDeque::new(), cursor: None });
            }
        }
    }

    pub fn save(&self, store: &Store) -> anyhow::Result<()> {
        store.save_stages(&self.changes)
    }

    /// Returns the routes to which any version of any stage can send outputs.
    fn routes(&self) -> BTreeSet<RouteName> {
        let mut routes = BTreeSet::new();
        let definitions = self.all.iter().flat_map(StageVersions::definitions);
        for trigger in definitions.flat_map(StageDefinition::triggers) {
            for sink in trigger.sinks.iter().map(|sink| &sink.name).chain(&trigger.late) {
                routes.insert(RouteName { trigger: trigger.name.clone(), sink: sink.clone() });
            }
        }
        routes
    }
}
