//! Handles sources with a `store`, which is a sink that writes all their points to a database, and the BEFORE
//! triggers that run ahead of that write.

use super::{Config, trigger};
use crate::matching::PathSet;
use crate::net::Database;
use crate::setting::{Invalid, suggest};
use crate::source;

/// Returns the name of the implicit trigger that writes a source's points to its store.
pub fn store_name(source: &str) -> String {
    format!("store:{source}")
}

/// Whether a name has the form of [`store_name`] or [`before_name`], which users cannot give to a trigger.
pub fn is_reserved(name: &str) -> bool {
    name.starts_with("store:") || name.starts_with("before:")
}

impl Config {
    /// Each source that has a `store`, with that sink's name.
    pub(super) fn stores(&self) -> impl Iterator<Item = (&String, &String)> {
        self.sources.iter().filter_map(|(name, source)| Some((name, source.store()?)))
    }

    /// Returns the sources that read the log of this kind of database, and in which the sink's writes appear.
    pub(super) fn logs_fed_by<'a>(
        &'a self,
        sink: &str,
        database: Database,
    ) -> impl Iterator<Item = &'a String> + use<'a> {
        let sink = self.sinks.get(sink).filter(|sink| sink.database() == Some(database));
        let logs =
            self.sources.iter().filter(move |(_, source)| source.capabilities().database == Some(database));
        logs.map(|(name, _)| name).filter(move |name| sink.is_some_and(|sink| sink.feeds_source(name)))
    }

    /// Checks that each `store` names a sink that takes points, and that each sink's `feeds` names logs of
    /// its kind of database.
    pub(super) fn check_stores(&self) -> Result<(), Invalid> {
        for (source, store) in self.stores() {
            let section = if self.streams.contains_key(source) { "streams" } else { "sources" };
            self.check_store(store)
                .map_err(|problem| Invalid::new(&format!("{section}.{source}.store"), problem))?;
        }
        for (name, sink) in &self.sinks {
            let Some(database) = sink.database() else { continue };
            let is_fed = |source: &String| self.logs_fed_by(name, database).any(|log| log == source);
            if let Some(other) = sink.feeds.iter().flatten().find(|source| !is_fed(source)) {
                let reader = source::TYPES.iter().find(|one| one.capabilities.database == Some(database));
                let problem =
                    format!("{other} is not a source of type {}", reader.map_or("", |one| one.name));
                return Err(Invalid::new(&format!("sinks.{name}.feeds"), problem));
            }
        }
        Ok(())
    }

    /// Checks that a `store` names a sink that takes points.
    pub(super) fn check_store(&self, store: &str) -> Result<(), String> {
        match self.sinks.get(store) {
            None => Err(format!(
                "there is no [sinks.{store}]{}",
                suggest(store, self.sinks.keys().map(String::as_str))
            )),
            Some(sink) if sink.takes_alerts() => Err(format!("{store} takes alerts, not points")),
            Some(sink) if sink.takes_only_statements() => {
                Err(format!("{store} needs a `statement` to take points"))
            }
            Some(_) => Ok(()),
        }
    }

    /// Returns the sources that a trigger sees, given those that it names. `None` stands for every source.
    pub fn sources_for(
        &self,
        is_before: bool,
        named: Option<Vec<String>>,
        path: &PathSet,
    ) -> Result<Option<Vec<String>>, Invalid> {
        if is_before {
            self.sources_for_before(named).map(Some)
        } else {
            Ok(self.sources_for_after(named, path))
        }
    }

    /// Leaves out each source whose store feeds a log that the trigger also reads. The points of such a source reach
    /// the trigger from the log, once they are stored.
    fn sources_for_after(&self, named: Option<Vec<String>>, path: &PathSet) -> Option<Vec<String>> {
        if self.stores().next().is_none() {
            return named;
        }
        let arrives_by_log = |source: &String| {
            let store = self.sources.get(source).and_then(|source| source.store());
            store.is_some_and(|store| {
                self.logs_fed_by(store, Database::Iotdb)
                    .any(|log| named.as_ref().is_none_or(|named| named.contains(log)))
            })
        };
        let relevant = self.sources.iter().filter(|(_, source)| source.may_have(path));
        let mut seen = named.clone().unwrap_or_else(|| relevant.map(|(name, _)| name.clone()).collect());
        if !seen.iter().any(arrives_by_log) {
            return named;
        }
        seen.retain(|source| !arrives_by_log(source));
        Some(seen)
    }

    /// Checks that each named source has a store. The default is all sources that have one.
    fn sources_for_before(&self, named: Option<Vec<String>>) -> Result<Vec<String>, Invalid> {
        let seen = named.unwrap_or_else(|| self.stores().map(|(name, _)| name.clone()).collect());
        let without_store = seen.iter().find(|name| self.stores().all(|(known, _)| known != *name));
        let why = match without_store.map(|name| (name, self.sources.get(name))) {
            Some((name, Some(source))) if source.capabilities().database.is_some() => {
                format!("{name} is a log, which shows a write only after the database has made it")
            }
            Some((name, _)) => format!("{name} has none, so give it a `store` or take it out of `sources`"),
            None if seen.is_empty() => "a log shows a write only after the database has made it".into(),
            None => return Ok(seen),
        };
        Err(Invalid::new("event", format!("a BEFORE trigger needs a broker source with `store`; {why}")))
    }

    /// Adds the implicit trigger of a source, if that has a store.
    pub(super) fn add_store_trigger(&mut self, source: &str) -> Result<(), Invalid> {
        if let Some(store) = self.sources.get(source).and_then(|settings| settings.store()) {
            let name = store_name(source);
            let trigger = trigger::for_store(&name, source.into(), store.clone(), self)?;
            self.triggers.insert(name, trigger);
        }
        Ok(())
    }
}

/// Returns the name of the stage that runs all BEFORE triggers of a source.
pub fn before_name(source: &str) -> String {
    format!("before:{source}")
}
