//! The series that share a set of windows, and the rule for how long a group waits for each of them.

use std::time::Duration;

use foldhash::HashMap;

use super::points::SeriesPoints;
use crate::model::{Micros, micros};

/// The longest that a window waits for a member that has fallen silent.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The bytes that are counted for a member besides its name and its points.
const MEMBER_OVERHEAD: usize = 128;

/// The series of a group by their paths, or the only series under an empty name.
#[derive(Default)]
pub struct Members {
    all: Vec<(String, SeriesPoints)>,
    /// Each member's index in `all`. The map is empty while there is at most one member.
    index: HashMap<String, usize>,
    is_sorted: bool,
    /// The estimated bytes, without the points.
    pub size: usize,
}

impl Members {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    fn position(&self, name: &str) -> Option<usize> {
        match self.all.as_slice() {
            // The C library compares two empty strings slowly, because their addresses are not mapped.
            [(only, _)] if only.is_empty() => name.is_empty().then_some(0),
            [(only, _)] => (only == name).then_some(0),
            _ => self.index.get(name).copied(),
        }
    }

    #[inline]
    pub fn get(&mut self, name: &str) -> Option<&mut SeriesPoints> {
        let position = self.position(name)?;
        self.all.get_mut(position).map(|(_, points)| points)
    }

    /// Returns a member, after adding it if it is new.
    #[inline]
    pub fn join(&mut self, name: &str) -> Option<&mut SeriesPoints> {
        let position = self.position(name).unwrap_or_else(|| self.add(name));
        self.all.get_mut(position).map(|(_, points)| points)
    }

    fn add(&mut self, name: &str) -> usize {
        let position = self.all.len();
        self.all.reserve_exact(usize::from(position == 0));
        self.all.push((name.into(), SeriesPoints::default()));
        self.size += MEMBER_OVERHEAD + 2 * name.len();
        self.is_sorted = false;
        if position == 1 {
            self.rebuild_index();
        } else if position > 1 {
            self.index.insert(name.into(), position);
        }
        position
    }

    fn rebuild_index(&mut self) {
        let named = self.all.iter().map(|(name, _)| name.clone()).zip(0..);
        self.index = if self.all.len() > 1 { named.collect() } else { HashMap::default() };
    }

    /// Returns the members in the order of their names, so that no result depends on which came first.
    pub fn sorted(&mut self) -> &mut [(String, SeriesPoints)] {
        if !self.is_sorted {
            self.all.sort_by(|(a, _), (b, _)| a.cmp(b));
            self.rebuild_index();
            self.is_sorted = true;
        }
        &mut self.all
    }

    /// Removes the members that have no points.
    pub fn remove_empty(&mut self) {
        let len = self.all.len();
        self.all.retain(|(_, points)| points.newest().is_some());
        if self.all.len() < len {
            self.size = self.all.iter().map(|(name, _)| MEMBER_OVERHEAD + 2 * name.len()).sum();
            self.rebuild_index();
        }
    }

    /// Returns the name of a member for which `holds` is true. The search begins at `from`, so that the members that
    /// a window no longer waits for are not looked at for each point.
    pub fn find(&mut self, from: &str, holds: impl Fn(&SeriesPoints) -> bool) -> Option<&str> {
        let mut position = self.position(from);
        if !position.and_then(|position| self.all.get(position)).is_some_and(|(_, points)| holds(points)) {
            let start = self.sorted().partition_point(|(name, _)| name.as_str() < from);
            let mut around = (start..self.all.len()).chain(0..start);
            position =
                around.find(|position| self.all.get(*position).is_some_and(|(_, points)| holds(points)));
        }
        self.all.get(position?).map(|(name, _)| name.as_str())
    }
}

/// Returns until when a group waits for a member to reach a time, or `None` if it has. The member's clock is taken to
/// have run on since its newest point arrived, or since the source is up.
pub fn waits_until(member: &SeriesPoints, nanos: i128, up_since: Micros) -> Option<Micros> {
    let (newest, arrived_at) = member.newest().filter(|(newest, _)| *newest < nanos)?;
    let wait = ((nanos - newest) / 1000).min(micros(MAX_WAIT).into());
    Some(arrived_at.max(up_since).saturating_add(wait as Micros))
}

/// Whether a member is silent, and further behind than `nanos`. A backlog does not wait for such a member.
pub fn is_left_behind(member: &SeriesPoints, nanos: i128, clock: Micros) -> bool {
    member.newest().is_none_or(|(newest, arrived_at)| {
        newest < nanos && clock.saturating_sub(arrived_at) >= micros(MAX_WAIT)
    })
}
