//! Parses and compares the path patterns by which triggers choose their series.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::path::{self, PathError};

/// Without wildcards a pattern covers its path and everything below it. With one, it must match a
/// whole series.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    /// The nodes below `root`.
    pub(super) steps: Vec<Step>,
}

/// One node of a pattern.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Step {
    Name(String),
    Glob(Glob),
    /// `**`: one or more nodes.
    AnyDepth,
}

/// One node with a star before its text, after it, or both.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Glob {
    /// Whether a star stands before the text.
    open_start: bool,
    text: String,
    /// Whether a star stands after the text.
    open_end: bool,
}

impl Glob {
    pub(super) fn matches(&self, node: &str) -> bool {
        match (self.open_start, self.open_end) {
            (true, true) => node.contains(&self.text),
            (true, false) => node.ends_with(&self.text),
            (false, _) => node.starts_with(&self.text),
        }
    }
}

impl Step {
    pub(super) fn parse(node: &str) -> Result<Self, PathError> {
        if node.is_empty() {
            return Err(PathError::EmptyNode);
        }
        if node == "**" {
            return Ok(Self::AnyDepth);
        }
        if node.contains('`') {
            return Ok(Self::Name(path::checked_unquote(node)?.into()));
        }
        let text = node.strip_prefix('*').unwrap_or(node);
        let open_start = text != node;
        let open_end = text.ends_with('*');
        let text = text.strip_suffix('*').unwrap_or(text);
        if text.contains('*') {
            Err(PathError::Star(node.into()))
        } else if !path::is_bare(text) {
            Err(PathError::NeedsBackquotes(text.into()))
        } else if open_start || open_end {
            Ok(Self::Glob(Glob { open_start, text: text.into(), open_end }))
        } else {
            Ok(Self::Name(text.into()))
        }
    }

    /// Whether every node that fits the other step fits this one.
    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::AnyDepth, _) => true,
            (Self::Glob(glob), _) if glob.text.is_empty() => true,
            (Self::Name(a), Self::Name(b)) => a == b,
            (Self::Glob(glob), Self::Name(name)) => glob.matches(name),
            (Self::Glob(a), Self::Glob(b)) => {
                a.open_start >= b.open_start && a.open_end >= b.open_end && a.matches(&b.text)
            }
            _ => false,
        }
    }

    /// Whether some node fits both steps.
    pub(super) fn meets(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::AnyDepth, _) | (_, Self::AnyDepth) => true,
            (Self::Name(a), Self::Name(b)) => a == b,
            (Self::Name(name), Self::Glob(glob)) | (Self::Glob(glob), Self::Name(name)) => glob.matches(name),
            (Self::Glob(a), Self::Glob(b)) => {
                let same_side = (a.open_start, a.open_end) == (b.open_start, b.open_end);
                let anchored = !(a.open_start && a.open_end);
                !(same_side && anchored) || a.matches(&b.text) || b.matches(&a.text)
            }
        }
    }
}

impl Pattern {
    /// Returns the pattern `root`, which covers every series.
    pub fn everything() -> Self {
        Self { steps: Vec::new() }
    }

    /// Returns the names of the nodes below `root`, up to the first wildcard.
    pub fn fixed_nodes(&self) -> Vec<&str> {
        self.steps
            .iter()
            .map_while(|step| if let Step::Name(name) = step { Some(name.as_str()) } else { None })
            .collect()
    }

    /// The number of nodes below `root`.
    pub fn depth(&self) -> usize {
        self.steps.len()
    }

    /// Whether the pattern has no wildcard, and so covers its path and everything below.
    pub fn is_prefix(&self) -> bool {
        self.wildcards().next().is_none()
    }

    /// Returns the number of each node that has a wildcard, with `root` as 0, and whether that node is `**`.
    pub fn wildcards(&self) -> impl Iterator<Item = (usize, bool)> {
        let numbered = (1..).zip(&self.steps);
        numbered
            .filter(|(_, step)| !matches!(step, Step::Name(_)))
            .map(|(number, step)| (number, *step == Step::AnyDepth))
    }

    /// Whether all series that the pattern matches end at its last node.
    pub fn has_fixed_depth(&self) -> bool {
        !self.is_prefix() && !self.steps.contains(&Step::AnyDepth)
    }

    pub fn ends_with_wildcard(&self) -> bool {
        self.steps.last().is_some_and(|step| !matches!(step, Step::Name(_)))
    }

    /// Returns this pattern with `name` as its last node. The result covers that measurement of the devices
    /// that this pattern matches, which this pattern may not do itself. Returns `None` if the last node is
    /// `**`, or if there are fewer than two nodes below `root`.
    pub fn sibling(&self, name: &str) -> Option<Self> {
        let (last, device) = self.steps.split_last()?;
        if *last == Step::AnyDepth || device.is_empty() {
            return None;
        }
        Some(Self { steps: [device, &[Step::Name(path::unquote(name).into())]].concat() })
    }

    /// Returns the forms that a matching series can have: its device as a pattern, and its measurement if
    /// that is fixed.
    pub fn devices_and_measurements(&self) -> Vec<(String, Option<String>)> {
        let mut forms = Vec::new();
        if let Some((last, device)) = self.steps.split_last()
            && !device.is_empty()
        {
            let measurement = if let Step::Name(name) = last { Some(name.clone()) } else { None };
            forms.push((Self { steps: device.into() }.to_string(), measurement));
        }
        if self.is_prefix() || self.steps.last() == Some(&Step::AnyDepth) {
            forms.extend([self.to_string(), format!("{self}.**")].map(|device| (device, None)));
        }
        forms
    }

    /// Whether some series matches both patterns.
    pub fn overlaps(&self, other: &Self) -> bool {
        let mut seen = foldhash::HashSet::default();
        let mut open = vec![(0, 0)];
        while let Some((mine, theirs)) = open.pop() {
            if (mine, theirs) == (self.depth(), other.depth()) {
                return true;
            }
            for (my_step, my_next) in self.moves(mine) {
                for (their_step, their_next) in other.moves(theirs) {
                    if my_step.meets(their_step) && seen.insert((my_next, their_next)) {
                        open.push((my_next, their_next));
                    }
                }
            }
        }
        false
    }

    /// Whether the pattern could match a series of a device. A path that cannot be read might.
    pub fn may_match_device(&self, device: &str) -> bool {
        format!("{device}.*").parse().ok().is_none_or(|series| self.overlaps(&series))
    }

    /// Returns the name that every matching series has at this node, with `root` as 0 and the measurement as -1.
    pub fn name_at(&self, number: i64) -> Option<&str> {
        let steps = match usize::try_from(number) {
            Ok(0) => return Some("root"),
            Ok(number) => self.steps.get(..number)?,
            Err(_) if self.is_prefix() => return None,
            Err(_) => self.steps.get(self.depth().checked_add_signed(number as isize)?..)?,
        };
        let step = if number < 0 { steps.first()? } else { steps.last()? };
        match step {
            Step::Name(name) if !steps.contains(&Step::AnyDepth) => Some(name),
            _ => None,
        }
    }

    /// Whether this pattern matches every series that the other does.
    pub fn covers(&self, other: &Self) -> bool {
        other.is_covered_by(&[self])
    }

    /// Whether each series that this pattern matches is matched by one of `outer`.
    pub(super) fn is_covered_by(&self, outer: &[&Self]) -> bool {
        const SHORTEST_SERIES: u8 = 2;
        let mut seen = foldhash::HashSet::default();
        // Each search state holds the numbers of steps that each outer pattern may have done, the number that
        // this one has done, and the length of the series so far.
        let mut open = vec![(BTreeSet::from_iter((0..outer.len()).map(|number| (number, 0))), 0, 0)];
        while let Some((theirs, mine, nodes)) = open.pop() {
            let has_ended =
                |(number, done): &(usize, usize)| outer.get(*number).is_some_and(|one| one.depth() == *done);
            if mine == self.depth() && nodes == SHORTEST_SERIES && !theirs.iter().any(has_ended) {
                return false;
            }
            for (my_step, my_next) in self.moves(mine) {
                let mut their_next = BTreeSet::new();
                for (number, done) in &theirs {
                    let moves = outer.get(*number).into_iter().flat_map(|pattern| pattern.moves(*done));
                    their_next.extend(
                        moves.filter(|(step, _)| step.includes(my_step)).map(|(_, next)| (*number, next)),
                    );
                }
                let state = (their_next, my_next, SHORTEST_SERIES.min(nodes + 1));
                if seen.insert(state.clone()) {
                    open.push(state);
                }
            }
            // Only a contrived pair has so many states, and for a privilege the safe answer is no.
            if seen.len() > 100_000 {
                return false;
            }
        }
        true
    }

    /// Returns the steps that can take one more node after `done` steps, each with how many steps are done
    /// then.
    fn moves(&self, done: usize) -> impl Iterator<Item = (&Step, usize)> {
        let after_any_depth =
            done.checked_sub(1).and_then(|last| self.steps.get(last)) == Some(&Step::AnyDepth);
        let stays = after_any_depth || (done == self.depth() && self.is_prefix());
        let advance = self.steps.get(done).map(|step| (step, done + 1));
        advance.into_iter().chain(stays.then_some((&Step::AnyDepth, done)))
    }
}

impl FromStr for Pattern {
    type Err = PathError;

    fn from_str(text: &str) -> Result<Self, PathError> {
        let steps = path::nodes_below_root(text.trim())?.map(Step::parse).collect::<Result<_, _>>()?;
        Ok(Self { steps })
    }
}

impl TryFrom<String> for Pattern {
    type Error = PathError;

    fn try_from(text: String) -> Result<Self, PathError> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let star = |open| if open { "*" } else { "" };
        f.write_str("root")?;
        for step in &self.steps {
            match step {
                Step::Name(name) => write!(f, ".{}", path::quote(name))?,
                Step::Glob(glob) => {
                    write!(f, ".{}{}{}", star(glob.open_start), glob.text, star(glob.open_end))?;
                }
                Step::AnyDepth => f.write_str(".**")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.parse().unwrap()
    }

    #[test]
    fn a_pattern_prints_as_it_parses() {
        for text in ["root", "root.a.*.**.d*.*d.*d*", "root.`a.b`.`*`.`42`"] {
            assert_eq!(pattern(text).to_string(), text);
        }
    }

    #[test]
    fn a_malformed_pattern_says_what_to_change() {
        for (text, advice) in [
            ("sg.d1", "starts with `root`"),
            ("root.line-1", "write `line-1`"),
            ("root.a*b", "a star stands"),
            ("root.***", "a star stands"),
            ("root.a.", "empty nodes"),
            ("root.`a", "backquotes enclose"),
        ] {
            let error = text.parse::<Pattern>().unwrap_err().to_string();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }

    #[test]
    fn a_pattern_covers_another_only_if_no_series_reaches_beyond_it() {
        for (outer, inner, expected) in [
            ("root.**", "root", true),
            ("root.a", "root.a.**.t", true),
            ("root.a.**", "root.a", true),
            ("root.a.b.**", "root.a.b", false),
            ("root.a", "root.a*.**", false),
            ("root.a", "root.**.a", false),
            ("root.a.*", "root.a.b", false),
            ("root.a*.**", "root.ab*.*", true),
            ("root.a*.**", "root.*a*.*", false),
        ] {
            assert_eq!(pattern(outer).covers(&pattern(inner)), expected, "{outer} {inner}");
        }
    }

    #[test]
    fn covering_agrees_with_matching_for_random_patterns() {
        let mut rng = fastrand::Rng::with_seed(4);
        let nodes = ["a", "ab", "ba", "xax", "x"];
        let mut devices = vec![vec!["root".to_owned()]];
        for depth in 0..4 {
            let longer = devices[depth].iter().flat_map(|start| nodes.map(|node| format!("{start}.{node}")));
            devices.push(longer.collect());
        }
        let series =
            Vec::from_iter(devices[1..].iter().flatten().flat_map(|device| nodes.map(|node| (device, node))));
        for _ in 0..300 {
            let [outer, inner] = [0; 2].map(|_| {
                let steps = (0..rng.usize(..4))
                    .map(|_| rng.choice([".a", ".ab", ".*", ".**", ".a*", ".*a", ".*a*"]).unwrap());
                pattern(&format!("root{}", String::from_iter(steps)))
            });
            let trie = crate::matching::PatternTrie::new([&outer, &inner]);
            let beyond = series.iter().find(|(device, name)| trie.matches_series(device, name) == [1]);
            assert_eq!(outer.covers(&inner), beyond.is_none(), "{outer} {inner} {beyond:?}");
        }
    }

    #[test]
    fn patterns_overlap_when_a_series_fits_both() {
        for (a, b, expected) in [
            ("root", "root.a.*", true),
            ("root.a", "root.a.b.c", true),
            ("root.a", "root.ab", false),
            ("root.**.t", "root.a", true),
            ("root.**.t", "root.**.u", false),
            ("root.*.*", "root.a.b.c", false),
            ("root.a*.s", "root.*b.s", true),
            ("root.a*.s", "root.b*.s", false),
            ("root.a*.s", "root.ab*.s", true),
        ] {
            assert_eq!(pattern(a).overlaps(&pattern(b)), expected, "{a} {b}");
            assert_eq!(pattern(b).overlaps(&pattern(a)), expected, "{b} {a}");
        }
    }
}
