//! Moves the running parts to a new configuration: a diff, and then four phases.

use std::collections::BTreeSet;

use tokio::runtime::Handle;
use tokio::time::timeout;

use super::diff::{Diff, RunningParts};
use super::{FirstAttempts, Plan, Topology};
use crate::config::{Config, GRACE, Intent, WhenFull, before_name};
use crate::delivery::Backlog;
use crate::engine::{AllVersions, Stages};
use crate::lease::Readers;
use crate::metrics::Labels;
use crate::sink::Sinks;
use crate::store::RouteName;

/// The work that is left to the caller after a change.
pub struct Applied {
    /// The undelivered points of a dropped trigger, which are yet to be counted.
    pub discarded: Backlog,
    pub first_attempts: FirstAttempts,
}

impl Topology {
    /// Applies a change at one position of the journal, which is saved when this returns.
    ///
    /// After an error, parts of the change may be in effect. The next plan that is applied puts that right.
    pub fn apply(&mut self, plan: Plan, intent: Intent<'_>) -> anyhow::Result<Applied> {
        let Plan { config, set_aside, sources, sinks } = plan;
        let is_first = self.sinks.is_none();
        let stages = self.wanted_stages(&config, set_aside)?;
        let diff = Diff::between(&self.running_parts(), &config, &stages, intent);

        // 1. Prepare. Sources journal the paths that are now needed, before any trigger asks for them.
        self.sources.end_gathering();
        self.set_limits(&config);
        self.update_sinks(&config, sinks, &diff)?;
        let sources_ended = self.sources.change(&config, &diff.sources_to_stop, sources, intent);
        let widened = self.journalled.update(&config, &self.storage.store)?;

        // 2. Pause what the change touches.
        self.wait_for_ends(&diff, sources_ended, is_first);
        self.engine.pause_for(diff.changed_stages, &stages, &config);

        self.declare_readers(&config, &stages);

        // 3. Switch. Some workers may be loading their stages even if the switch fails, so wait for them first.
        let switched = self.switch(&config, &stages, intent, &widened);
        let loaded = self.engine.loaded();
        let discarded = switched?;
        loaded?;

        // 4. Resume.
        self.sources.address_before_stages(&stages);
        self.metrics.forget(|labels| self.is_gone(labels, &config));
        Ok(Applied { discarded, first_attempts: self.sources.start() })
    }

    /// Returns the stages that are to run. A `set_aside` trigger's stage stays as last defined, but stopped.
    fn wanted_stages(&mut self, config: &Config, set_aside: Vec<String>) -> anyhow::Result<Stages> {
        let mut stages = config.stages(false);
        self.sources.keep_before_stages(config, &mut stages);
        if !set_aside.is_empty() {
            let all_versions = AllVersions::load(&self.storage)?;
            for name in set_aside {
                if let Some(stage) = all_versions.latest_stopped(&name) {
                    stages.insert(name, stage);
                }
            }
        }
        Ok(stages)
    }

    /// Tells the leases which stages and triggers the commits of each source with a `state_topic` must wait for.
    fn declare_readers(&self, config: &Config, stages: &Stages) {
        let readers_of = |source: &String| {
            let stages = stages.iter().filter(|(_, stage)| stage.sees(source)).map(|(name, _)| name.clone());
            let stages = BTreeSet::from_iter(stages);
            let triggers = config.triggers.iter().filter(|(_, trigger)| trigger.selector.sees(source));
            let triggers = triggers.map(|(name, _)| name.clone()).collect();
            let before_stage = stages.get(&before_name(source)).cloned();
            (source.clone(), Readers { before_stage, stages, triggers })
        };
        let leased = config.sources.iter().filter(|(_, source)| source.has_leases()).map(|(name, _)| name);
        let repeating =
            config.sinks.iter().filter(|(_, sink)| sink.repeats_alerts()).map(|(name, _)| name.clone());
        self.storage.leases.configure(leased.map(readers_of).collect(), repeating.collect());
    }

    fn running_parts(&self) -> RunningParts {
        RunningParts {
            sources: self.sources.settings(),
            sinks: self.delivery.routes.sink_settings(),
            routes: self.delivery.routes.summaries(),
            stages: self.engine.stages().clone(),
        }
    }

    fn set_limits(&mut self, config: &Config) {
        let journal = &config.general.journal;
        // This comes first, or a smaller journal would be trimmed under the former rule.
        let mut trimmer = self.retention.pause();
        trimmer.settings = journal.clone();
        trimmer.has_healing_source = config.sources.values().any(|source| source.heals_gaps());
        drop(trimmer);
        // Where sources wait for room, some is kept for the triggers' outputs, so that those can still advance.
        let has_logic = config.triggers.values().any(|trigger| !trigger.only_forwards());
        let keeps_room = journal.when_full == WhenFull::Block && (has_logic || self.engine.is_at_work());
        self.storage
            .journal
            .set_size(journal.max_size.0, if keeps_room { journal.max_size.0 / 4 } else { 0 });
        self.storage.dead_letters.set_max_size(config.general.dead_letters.max_size.0);
    }

    fn update_sinks(&mut self, config: &Config, mut sinks: Sinks, diff: &Diff) -> anyhow::Result<()> {
        sinks.release_former();
        self.delivery.routes.update_sinks(config, &sinks, &diff.changed_sinks)?;
        self.sinks = Some(sinks);
        Ok(())
    }

    /// Waits for the stopped sources and the retired routes, and then until the sources' frames are synced.
    /// Each wait has a grace period, after which the change goes on regardless.
    fn wait_for_ends(&mut self, diff: &Diff, sources_ended: impl Future, is_first: bool) {
        Handle::current().block_on(async {
            let routes_ended = self.delivery.routes.retire(&diff.routes_to_retire);
            let _ = tokio::join!(routes_ended, timeout(GRACE, sources_ended));
            if !is_first {
                let _ = timeout(GRACE, self.storage.journal.settled()).await;
            }
        });
    }

    /// Switches routes and stages at the journal's head, saves that, and lets the workers go on.
    ///
    /// Retention is paused meanwhile, so that it neither saves older progress nor removes what is now needed.
    fn switch(
        &mut self,
        config: &Config,
        stages: &Stages,
        intent: Intent<'_>,
        widened: &BTreeSet<String>,
    ) -> anyhow::Result<Backlog> {
        let mut trimmer = self.retention.pause();
        let mut all_versions = AllVersions::load(&self.storage)?;
        let mut discarded = Backlog::new(&self.storage.journal);
        let switch_stages = |head| all_versions.fit(config, stages, head, intent, widened);
        let orphans = self.delivery.switch_routes(config, intent, &mut discarded, switch_stages)?;
        for (frames, stage) in &all_versions.discarded {
            discarded.add_input(frames.clone(), stage);
        }
        all_versions.save(&self.storage.store)?;
        trimmer.hold(discarded.hold());
        trimmer.checkpointer.save_with(&orphans)?;
        self.engine.switch_to(all_versions, stages, config)?;
        Ok(discarded)
    }

    /// Whether a series of metrics belongs to a part that no longer exists.
    fn is_gone(&self, labels: &Labels, config: &Config) -> bool {
        match ["source", "trigger", "sink"].map(|label| labels.get(label)) {
            [Some(source), ..] => !config.sources.contains_key(source),
            [_, Some(trigger), Some(sink)] => {
                !self.delivery.routes.has(&RouteName { trigger: trigger.clone(), sink: sink.clone() })
            }
            [_, Some(trigger), None] => !config.triggers.contains_key(trigger) && !self.engine.runs(trigger),
            [_, _, Some(sink)] => !config.sinks.contains_key(sink),
            [None, None, None] => false,
        }
    }
}
