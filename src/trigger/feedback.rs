//! Which triggers feed which, through a database or a broker. A link that would close a loop is refused.
//!
//! Most links are known at load. A script's are added as it emits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::model::{Pattern, PatternTrie};

/// Where a trigger's output goes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Sink(String),
    /// From a BEFORE trigger on to the store of this source.
    Onward(String),
    /// Into this stream, whose series do not follow from those that were published.
    Stream(String),
}

#[derive(Debug)]
pub struct Feedback(RwLock<Arc<Graph>>);

#[derive(Debug)]
struct Graph {
    /// Triggers are numbered by their place here.
    triggers: Vec<(String, Pattern)>,
    trie: PatternTrie,
    /// The triggers that see what goes each way, if their path matches it.
    readers: BTreeMap<Way, BTreeSet<usize>>,
    links: Mutex<BTreeSet<(usize, usize)>>,
}

impl Default for Feedback {
    fn default() -> Self {
        Self::new(Vec::new(), BTreeMap::new())
    }
}

impl Feedback {
    pub fn new(triggers: Vec<(String, Pattern)>, mut readers: BTreeMap<Way, BTreeSet<usize>>) -> Self {
        readers.retain(|_, readers| !readers.is_empty());
        let trie = PatternTrie::new(triggers.iter().map(|(_, path)| path));
        Self(Arc::new(Graph { trie, triggers, readers, links: Mutex::default() }).into())
    }

    /// Running scripts go on with the links of a new configuration.
    pub fn adopt(&self, newer: &Self) {
        let graph = newer.0.read().clone();
        *self.0.write() = graph;
    }

    /// Notes that the trigger sends such series this way. The error names the loop's triggers.
    pub fn add_pattern(&self, trigger: &str, way: &Way, output: &Pattern) -> Result<(), String> {
        let graph = self.0.read();
        let overlaps =
            |reader: &usize| graph.triggers.get(*reader).is_some_and(|(_, path)| path.overlaps(output));
        let readers = graph.readers.get(way).into_iter().flatten().copied();
        readers.filter(overlaps).try_for_each(|reader| graph.link(trigger, reader))
    }

    /// The same for one series.
    pub fn add_series(
        &self,
        trigger: &str,
        way: &Way,
        device: &str,
        measurement: &str,
    ) -> Result<(), String> {
        let graph = self.0.read();
        let Some(readers) = graph.readers.get(way) else { return Ok(()) };
        let matching = graph.trie.matches_series(device, measurement).into_iter();
        matching.filter(|reader| readers.contains(reader)).try_for_each(|reader| graph.link(trigger, reader))
    }
}

impl Graph {
    fn link(&self, trigger: &str, reader: usize) -> Result<(), String> {
        let Some(writer) = self.triggers.iter().position(|(name, _)| name == trigger) else { return Ok(()) };
        let mut links = self.links.lock();
        let (mut reached_from, mut open) = (BTreeMap::from([(reader, writer)]), vec![reader]);
        while let Some(at) = open.pop() {
            for &(_, next) in links.range((at, 0)..(at + 1, 0)) {
                reached_from.entry(next).or_insert_with(|| {
                    open.push(next);
                    at
                });
            }
        }
        if !reached_from.contains_key(&writer) {
            links.insert((writer, reader));
            return Ok(());
        }
        let backwards =
            std::iter::successors(Some(writer), |at| reached_from.get(at).copied().filter(|_| *at != reader));
        let mut names: Vec<_> =
            backwards.filter_map(|at| Some(self.triggers.get(at)?.0.as_str())).chain([trigger]).collect();
        names.reverse();
        Err(names.join(" → "))
    }
}
