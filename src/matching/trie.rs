//! Matches a batch against many patterns in one walk.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::pattern::{Glob, Step};
use super::{Paths, Pattern};
use crate::model::{Batch, Kind, Kinds, path};

/// The columns of a batch that one pattern matches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Match {
    /// The pattern's index in the list that the trie was built from.
    pub pattern: usize,
    /// The numbers of the columns, ascending.
    pub columns: Box<[u32]>,
}

/// A list of patterns, merged into a tree by their common first steps.
///
/// An item of the list can also be a set of patterns with exclusions, which counts as one pattern here.
#[derive(Debug)]
pub struct PatternTrie {
    /// All nodes of the trie. The first is `root`.
    nodes: Vec<TrieNode>,
    /// The depth of each pattern.
    depths: Vec<usize>,
    /// The kinds of changes that each pattern takes.
    kinds: Vec<Kinds>,
    /// The exclusions of each pattern, against which a change with wildcards is checked.
    excluded: Vec<Vec<Pattern>>,
}

/// A node of the trie. It refers to its children by their index in [`PatternTrie::nodes`].
#[derive(Debug, Default)]
struct TrieNode {
    names: HashMap<String, usize>,
    globs: Vec<(Glob, usize)>,
    /// The child for `**`.
    any_depth: Option<usize>,
    /// Whether this node is reached by `**`, and so takes further nodes of a path.
    repeats: bool,
    /// The indexes of the patterns that end here.
    ends: Vec<usize>,
    /// The indexes of the patterns that have an exclusion which ends here.
    exclusions: Vec<usize>,
}

impl TrieNode {
    /// Whether every further node of a path leads back to this node, and nowhere else.
    fn takes_anything_below(&self) -> bool {
        self.repeats && self.names.is_empty() && self.globs.is_empty() && self.any_depth.is_none()
    }
}

/// The buffers for a walk through a trie, which can be kept to save allocations.
#[derive(Debug, Default)]
pub(super) struct WalkBuffers {
    at: Vec<usize>,
    next: Vec<usize>,
}

#[expect(clippy::indexing_slicing, reason = "the trie makes every index that it uses")]
impl PatternTrie {
    /// Builds a trie that matches only plain values.
    pub fn new<'a, P: Paths + 'a>(patterns: impl IntoIterator<Item = &'a P>) -> Self {
        Self::of_kinds(patterns.into_iter().map(|pattern| (pattern, Kinds::VALUES)))
    }

    /// Builds a trie in which each pattern matches the given kinds of changes.
    pub fn of_kinds<'a, P: Paths + 'a>(patterns: impl IntoIterator<Item = (&'a P, Kinds)>) -> Self {
        let nodes = vec![TrieNode::default()];
        let mut trie = Self { nodes, depths: Vec::new(), kinds: Vec::new(), excluded: Vec::new() };
        for (index, (paths, kinds)) in patterns.into_iter().enumerate() {
            for end in trie.add(paths.included()) {
                trie.nodes[end].ends.push(index);
            }
            for end in trie.add(paths.excluded()) {
                trie.nodes[end].exclusions.push(index);
            }
            trie.depths.push(paths.included().iter().map(Pattern::depth).max().unwrap_or(0));
            trie.kinds.push(kinds);
            trie.excluded.push(paths.excluded().into());
        }
        trie
    }

    /// Adds the nodes for some patterns, and returns those at which a matching series ends.
    fn add(&mut self, patterns: &[Pattern]) -> Vec<usize> {
        let mut ends = Vec::new();
        for pattern in patterns {
            let end = pattern.steps.iter().fold(0, |node, step| self.child(node, step));
            ends.push(end);
            if pattern.is_prefix() {
                ends.push(self.child(end, &Step::AnyDepth));
            }
        }
        ends
    }

    /// Whether a pattern excludes the series that leads to these nodes.
    fn excludes(&self, pattern: usize, reached: &[usize]) -> bool {
        !self.excluded[pattern].is_empty()
            && reached.iter().any(|&node| self.nodes[node].exclusions.contains(&pattern))
    }

    /// Whether a pattern excludes all series of a change, whose path may have wildcards.
    fn excludes_all(&self, pattern: usize, device: &str, measurement: &str) -> bool {
        let excluded = &self.excluded[pattern];
        !excluded.is_empty()
            && format!("{device}.{measurement}").parse().is_ok_and(|changed: Pattern| {
                if changed.is_prefix() {
                    self.matches_series(device, measurement).iter().all(|found| *found != pattern)
                } else {
                    changed.is_within(excluded)
                }
            })
    }

    /// Returns the child of `parent` for a step, and adds that child if it is missing.
    fn child(&mut self, parent: usize, step: &Step) -> usize {
        let new = self.nodes.len();
        let node = &mut self.nodes[parent];
        let child = match step {
            Step::Name(name) => *node.names.entry(name.clone()).or_insert(new),
            Step::AnyDepth => *node.any_depth.get_or_insert(new),
            Step::Glob(glob) => match node.globs.iter().find(|(known, _)| known == glob) {
                Some((_, child)) => *child,
                None => {
                    node.globs.push((glob.clone(), new));
                    new
                }
            },
        };
        if child == new {
            self.nodes.push(TrieNode { repeats: *step == Step::AnyDepth, ..TrieNode::default() });
        }
        child
    }

    /// Returns the patterns that match any column of the batch, the longest first.
    pub fn matches(&self, batch: &Batch<'_>) -> Vec<Match> {
        let mut walk = WalkBuffers::default();
        let mut next = Vec::new();
        let at_device = self.walk(batch.device(), &mut walk);
        let mut found = BTreeMap::<_, Vec<u32>>::new();
        for (index, column) in (0..).zip(batch.columns()) {
            if column.kind == Kind::Value {
                self.step(at_device, column.name(), &mut next);
            } else {
                let nodes = path::split(batch.device()).skip(1).chain([column.name()]);
                next = nodes.fold(vec![0], |at, node| self.step_wild(&at, node));
            }
            let patterns = next.iter().flat_map(|&node| &self.nodes[node].ends);
            for &pattern in patterns.filter(|&&pattern| self.kinds[pattern].has(column.kind)) {
                let is_excluded = match column.kind {
                    Kind::Value => self.excludes(pattern, &next),
                    _ => self.excludes_all(pattern, batch.device(), column.name()),
                };
                if is_excluded {
                    continue;
                }
                let columns = found.entry((Reverse(self.depths[pattern]), pattern)).or_default();
                if columns.last() != Some(&index) {
                    columns.push(index);
                }
            }
        }
        found.into_iter().map(|((_, pattern), columns)| Match { pattern, columns: columns.into() }).collect()
    }

    /// Returns the indexes of the patterns that match one series, the longest first.
    pub fn matches_series(&self, device: &str, measurement: &str) -> Vec<usize> {
        let mut ends = Vec::new();
        self.step(self.walk(device, &mut WalkBuffers::default()), measurement, &mut ends);
        let mut patterns: Vec<_> = ends.iter().flat_map(|&node| self.nodes[node].ends.clone()).collect();
        patterns.retain(|&pattern| !self.excludes(pattern, &ends));
        patterns.sort_unstable_by_key(|&pattern| (Reverse(self.depths[pattern]), pattern));
        patterns.dedup();
        patterns
    }

    /// Returns the trie's nodes that a device leads to.
    pub(super) fn walk<'a>(
        &self,
        device: &str,
        WalkBuffers { at, next }: &'a mut WalkBuffers,
    ) -> &'a [usize] {
        at.clear();
        at.push(0);
        for node in path::split(device).skip(1) {
            self.step(at, node, next);
            std::mem::swap(at, next);
            if at.iter().all(|index| self.nodes[*index].takes_anything_below()) {
                break;
            }
        }
        at
    }

    /// Advances like [`Self::step`], but `node` may hold wildcards. Returns every trie node that some name
    /// which fits `node` leads to.
    fn step_wild(&self, from: &[usize], node: &str) -> Vec<usize> {
        if !node.contains('*') || node.starts_with('`') {
            let mut to = Vec::new();
            self.step(from, node, &mut to);
            return to;
        }
        // A wildcard that cannot be parsed counts as `**`, so that no trigger misses a delete.
        let step = Step::parse(node).unwrap_or(Step::AnyDepth);
        let mut reached = BTreeSet::new();
        let mut open = from.to_vec();
        while let Some(index) = open.pop() {
            let node = &self.nodes[index];
            let fits = |name: &str| if let Step::Glob(glob) = &step { glob.matches(name) } else { true };
            let names = node.names.iter().filter(|(name, _)| fits(name)).map(|(_, child)| *child);
            let globs = node.globs.iter().filter(|(glob, _)| step.meets(&Step::Glob(glob.clone())));
            let children = names.chain(globs.map(|(_, child)| *child)).chain(node.any_depth);
            for child in children.chain(node.repeats.then_some(index)) {
                let is_new = reached.insert(child);
                if is_new && step == Step::AnyDepth {
                    open.push(child);
                }
            }
        }
        reached.into_iter().collect()
    }

    /// Advances from the trie nodes `from` by one node of a path, and puts the nodes reached into `to`.
    fn step(&self, from: &[usize], node: &str, to: &mut Vec<usize>) {
        let text = path::unquote(node);
        to.clear();
        for &index in from {
            let node = &self.nodes[index];
            to.extend(node.names.get(&*text));
            to.extend(node.globs.iter().filter(|(glob, _)| glob.matches(&text)).map(|(_, child)| child));
            to.extend(node.any_depth);
            if node.repeats {
                to.push(index);
            }
        }
        to.sort_unstable();
        to.dedup();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::row;

    fn matches(patterns: &[&str], device: &str, names: &[&str]) -> Vec<(usize, Vec<u32>)> {
        let patterns: Vec<Pattern> = patterns.iter().map(|text| text.parse().unwrap()).collect();
        let batches = row(device, names, 0);
        let found = PatternTrie::new(&patterns).matches(&batches.iter().next().unwrap());
        found.into_iter().map(|found| (found.pattern, found.columns.into())).collect()
    }

    #[test]
    fn prefixes_cover_what_is_below_and_wildcards_match_whole_series() {
        for (pattern, device, name, expected) in [
            ("root", "root.a", "s", true),
            ("root.a", "root.a.b.c", "s", true),
            ("root.a", "root.ab", "s", false),
            ("root.A", "root.a", "s", false),
            ("root.a.s", "root.a", "s", true),
            ("root.a.*", "root.a", "s", true),
            ("root.a.*", "root.a.b", "s", false),
            ("root.*.b", "root.a.b", "s", false),
            ("root.**.t", "root.a", "t", true),
            ("root.**.t", "root.a.t.b", "t", true),
            ("root.a.**.t", "root.a", "t", false),
            ("root.d*.*p.*em*", "root.d.top", "temp", true),
            ("root.d*.s", "root.xd", "s", false),
            ("root.`a.b`", "root.`a.b`", "s", true),
            ("root.a.b", "root.`a.b`", "s", false),
            ("root.*.`*`", "root.a", "s", false),
            ("root.*.42", "root.`a.b`", "`42`", true),
        ] {
            let found = matches(&[pattern], device, &[name]);
            assert_eq!(!found.is_empty(), expected, "{pattern} on {device}.{name}");
        }
    }

    #[test]
    fn a_delete_reaches_the_patterns_that_share_a_series_with_it_and_take_deletes() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut path = |steps| {
            let nodes =
                (0..rng.usize(steps)).map(|_| rng.choice([".a", ".ab", ".*", ".**", ".a*", ".*a"]).unwrap());
            format!("root{}", String::from_iter(nodes))
        };
        for _ in 0..2000 {
            let pattern = path(0..4).parse::<Pattern>().unwrap();
            let deleted = path(2..5);
            let (device, measurement) = path::split_last(&deleted);
            let mut batches = crate::model::Batches::default();
            let delete = crate::model::Change {
                measurement,
                value: crate::model::Value::NONE,
                kind: Kind::Delete,
                details: b"",
            };
            batches.push_changes(device, 0, b"", [delete].into_iter());
            let trie = PatternTrie::of_kinds([(&pattern, Kinds::VALUES), (&pattern, Kinds::LOGGED)]);
            let expected = if deleted.contains('*') {
                pattern.overlaps(&deleted.parse().unwrap())
            } else {
                !trie.matches_series(device, measurement).is_empty()
            };
            let expected = Vec::from_iter(expected.then(|| Match { pattern: 1, columns: [0].into() }));
            assert_eq!(trie.matches(&batches.iter().next().unwrap()), expected, "{pattern} {deleted}");
        }
    }

    #[test]
    fn each_pattern_gets_its_columns_once_and_the_longest_comes_first() {
        let found = matches(&["root.**.**", "root.a.b.y", "root", "root"], "root.a.b", &["x", "y"]);
        assert_eq!(found, [(1, vec![1]), (0, vec![0, 1]), (2, vec![0, 1]), (3, vec![0, 1])]);
    }
}
