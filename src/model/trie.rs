//! Matches a batch against many patterns in one walk.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;

use super::pattern::{Glob, Step};
use super::{Batch, Pattern, path};

/// The columns of a batch that one pattern matches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Match {
    /// The pattern's place in the list that the trie was built from.
    pub pattern: usize,
    /// Ascending.
    pub columns: Box<[u32]>,
}

#[derive(Debug)]
pub struct PatternTrie {
    /// The first is `root`.
    nodes: Vec<Node>,
    depths: Vec<usize>,
}

#[derive(Debug, Default)]
struct Node {
    names: HashMap<String, usize>,
    globs: Vec<(Glob, usize)>,
    any_depth: Option<usize>,
    /// Reached by `**`, and so takes further nodes.
    repeats: bool,
    ends: Vec<usize>,
}

impl Node {
    fn takes_anything_below(&self) -> bool {
        self.repeats && self.names.is_empty() && self.globs.is_empty() && self.any_depth.is_none()
    }
}

/// Room for a walk through a trie, which can be kept to save allocations.
#[derive(Debug, Default)]
pub(super) struct Walk {
    at: Vec<usize>,
    next: Vec<usize>,
}

#[expect(clippy::indexing_slicing, reason = "the trie makes every index that it uses")]
impl PatternTrie {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let mut trie = Self { nodes: vec![Node::default()], depths: Vec::new() };
        for (index, pattern) in patterns.into_iter().enumerate() {
            let end = pattern.steps.iter().fold(0, |node, step| trie.child(node, step));
            trie.nodes[end].ends.push(index);
            if pattern.is_prefix() {
                let below = trie.child(end, &Step::AnyDepth);
                trie.nodes[below].ends.push(index);
            }
            trie.depths.push(pattern.depth());
        }
        trie
    }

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
            self.nodes.push(Node { repeats: *step == Step::AnyDepth, ..Node::default() });
        }
        child
    }

    /// The patterns that match any column, the longest first.
    pub fn matches(&self, batch: &Batch<'_>) -> Vec<Match> {
        let (mut walk, mut next) = (Walk::default(), Vec::new());
        let at_device = self.walk(batch.device(), &mut walk);
        let mut found = BTreeMap::<_, Vec<u32>>::new();
        for (index, column) in (0..).zip(batch.columns()) {
            self.step(at_device, column.name(), &mut next);
            for &pattern in next.iter().flat_map(|&node| &self.nodes[node].ends) {
                found.entry((Reverse(self.depths[pattern]), pattern)).or_default().push(index);
            }
        }
        found.into_iter().map(|((_, pattern), columns)| Match { pattern, columns: columns.into() }).collect()
    }

    /// The places of the patterns that match one series, the longest first.
    pub fn matches_series(&self, device: &str, measurement: &str) -> Vec<usize> {
        let mut ends = Vec::new();
        self.step(self.walk(device, &mut Walk::default()), measurement, &mut ends);
        let mut patterns: Vec<_> = ends.iter().flat_map(|&node| self.nodes[node].ends.clone()).collect();
        patterns.sort_unstable_by_key(|&pattern| (Reverse(self.depths[pattern]), pattern));
        patterns
    }

    /// The trie's nodes that a device leads to.
    pub(super) fn walk<'a>(&self, device: &str, Walk { at, next }: &'a mut Walk) -> &'a [usize] {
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

    fn step(&self, from: &[usize], node: &str, to: &mut Vec<usize>) {
        let text = path::unquote(node);
        to.clear();
        for &index in from {
            let node = &self.nodes[index];
            to.extend(node.names.get(&*text));
            to.extend(node.globs.iter().filter(|(glob, _)| glob.matches(&text)).map(|(_, child)| child));
            to.extend(node.any_depth);
            to.extend(node.repeats.then_some(index));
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
    fn each_pattern_gets_its_columns_once_and_the_longest_comes_first() {
        let found = matches(&["root.**.**", "root.a.b.y", "root", "root"], "root.a.b", &["x", "y"]);
        assert_eq!(found, [(1, vec![1]), (0, vec![0, 1]), (2, vec![0, 1]), (3, vec![0, 1])]);
    }
}
