//! A trigger's state by key, with its timers, its cap and its expiry.
//!
//! Both heaps are lazy: an item may be earlier than the truth, and is corrected when it comes to the
//! top. What leaves them therefore follows from the rows alone, and is the same after a restart.
//!
//! A row is stored as postcard, so the types in it change only with the store's format. What an entry has beyond
//! those is stored in parts, each under `~<name> <the row's key>`, with its version in its name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::output::Emitter;
use super::{Arrival, Changed, StateLimits};
use crate::metrics::Warning;
use crate::model::{Assignment, Micros, PartitionId, Watermark, micros};

/// The bytes that are counted for a row's items in the index and the heaps, and for the allocator's overhead.
const ROW_OVERHEAD: usize = 160;

/// Starts the stored key of a part. It sorts after every row's key, so a part is restored after its row.
const PART_PREFIX: char = '~';

/// After an outage, a series has at least this long to report before it expires.
const EXPIRY_GRACE: Duration = Duration::from_secs(3600);

/// Returns the end of a wait. The wait counts only while the source is up, so it begins no earlier than
/// `up_since`.
pub fn due_after(start: Micros, wait: Duration, up_since: Micros) -> Micros {
    start.max(up_since).saturating_add(micros(wait))
}

/// The state that a [`StateTable`] keeps for one key.
pub trait StateEntry: Default + Serialize + DeserializeOwned {
    /// Returns the entry's bytes on the heap. Count lengths and not capacities, which a restart would change.
    fn size(&self) -> usize;

    /// Returns when the entry's next timer fires, given that no wait begins before `up_since`.
    fn due(&self, up_since: Micros) -> Option<Micros>;

    /// Whether the entry has an alert that fires. Such an entry does not expire.
    fn is_firing(&self) -> bool;

    /// Whether the entry has points that no window's result has covered yet.
    fn has_open_window(&self) -> bool;

    /// Whether the entry is exempt from eviction and expiry.
    fn is_pinned(&self) -> bool {
        false
    }

    /// Passes `changed` each part that has changed or gone since the last call or, with `all`, every part.
    fn take_changed_parts(&mut self, _all: bool, _changed: Changed<'_>) {}

    /// Returns the names of all parts that may be stored. A name has no space.
    fn part_names(&mut self) -> Vec<String> {
        Vec::new()
    }

    fn restore_part(&mut self, name: &str, _bytes: &[u8]) -> Result<(), String> {
        Err(format!("this release does not know its part {name}; run the release that saved it"))
    }
}

fn part_key(name: &str, key: &str) -> String {
    format!("{PART_PREFIX}{name} {key}")
}

/// An entry with the bookkeeping that is saved with it.
#[derive(Serialize, Deserialize)]
struct Row<E> {
    /// The table's `touches` at the row's last use, which orders the rows by use.
    touched: u64,
    /// The time of the row's last use.
    seen: Micros,
    /// The partition that the row's last point came from.
    partition_id: PartitionId,
    entry: E,
}

/// A row with the bookkeeping that exists only in memory.
struct TrackedRow<E> {
    key: Arc<str>,
    row: Row<E>,
    /// The bytes that are counted for this row in the table's size.
    size: usize,
    /// The time of this slot's item in `timers`. Other items that name this slot are stale.
    timer: Option<Micros>,
    /// Whether the key is already in the table's `changed`.
    changed: bool,
}

/// The index of a row in a [`StateTable`]. It is valid until a row is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(usize);

/// A map from keys to entries that tracks their timers, their total size, and which of them must be saved.
pub struct StateTable<E> {
    limits: StateLimits,
    slots: Vec<Option<Box<TrackedRow<E>>>>,
    /// The empty slots.
    free: Vec<Place>,
    index: HashMap<Arc<str>, Place>,
    /// The rows by their `touched`, least recently used first.
    by_use: BinaryHeap<Reverse<(u64, Place)>>,
    /// The rows by their timer, earliest first.
    timers: BinaryHeap<Reverse<(Micros, Place)>>,
    /// The rows that a tick has found due, each with its `touched`. The last is the first to go.
    overdue: Vec<(u64, Place)>,
    /// The time since which the sources have been up, as of the last tick.
    up_since: Micros,
    /// The keys that were changed or removed since the last save.
    changed: HashSet<Arc<str>>,
    /// The stored keys of the removed rows' parts.
    removed_parts: Vec<String>,
    /// Whether the next save must have all parts of the changed rows.
    saves_all_parts: bool,
    /// The partitions that are not ours, as of the last tick.
    foreign: HashSet<PartitionId>,
    /// Counts the uses of all rows.
    touches: u64,
    /// The estimated bytes of all rows.
    size: usize,
}

impl<E: StateEntry> StateTable<E> {
    pub fn new(limits: StateLimits) -> Self {
        Self {
            limits,
            slots: Vec::new(),
            free: Vec::new(),
            index: HashMap::default(),
            by_use: BinaryHeap::new(),
            timers: BinaryHeap::new(),
            overdue: Vec::new(),
            up_since: 0,
            changed: HashSet::default(),
            removed_parts: Vec::new(),
            saves_all_parts: false,
            foreign: HashSet::default(),
            touches: 0,
            size: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn find(&self, key: &str) -> Option<Place> {
        self.index.get(key).copied()
    }

    pub fn places(&self) -> Vec<Place> {
        (0..).zip(&self.slots).filter(|(_, slot)| slot.is_some()).map(|(number, _)| Place(number)).collect()
    }

    /// Finds or makes the row, and notes that its key was seen. Call [`Self::settle`] after changing it.
    pub fn touch(&mut self, key: &str, Arrival { clock, partition_id, .. }: Arrival) -> Place {
        let new = || Row { touched: 0, seen: clock, partition_id, entry: E::default() };
        let place = self.find(key).unwrap_or_else(|| self.insert(key, new()));
        self.mark_used(place, clock);
        if partition_id != PartitionId::UNKNOWN
            && let Some(slot) = self.slot(place)
        {
            slot.row.partition_id = partition_id;
        }
        place
    }

    /// Records which partitions are not ours, and returns all rows in an order that a restart keeps.
    pub fn reassign(&mut self, assignments: &[Assignment]) -> Vec<Place> {
        self.foreign = assignments.iter().flat_map(|assignment| &assignment.foreign).copied().collect();
        let mut places = self.places();
        places.sort_by_cached_key(|place| self.slot(*place).map(|slot| slot.row.touched));
        places
    }

    /// Whether the row's last point came from a partition that is no longer ours. `None` if it came from no
    /// partition.
    pub fn is_foreign(&self, place: Place) -> Option<bool> {
        let partition_id = self.partition_id(place);
        if partition_id == PartitionId::default() {
            return None;
        }
        Some(self.is_foreign_partition(partition_id))
    }

    pub fn is_foreign_partition(&self, partition_id: PartitionId) -> bool {
        self.foreign.contains(&partition_id)
    }

    pub fn partition_id(&self, place: Place) -> PartitionId {
        self.slots.get(place.0).and_then(Option::as_ref).map(|slot| slot.row.partition_id).unwrap_or_default()
    }

    #[inline]
    fn mark_used(&mut self, place: Place, clock: Micros) {
        self.touches += 1;
        if let Some(Some(slot)) = self.slots.get_mut(place.0) {
            slot.row.touched = self.touches;
            slot.row.seen = clock;
        }
    }

    #[inline]
    pub fn get(&mut self, place: Place) -> Option<(&str, &mut E)> {
        self.slot(place).map(|slot| (&*slot.key, &mut slot.row.entry))
    }

    /// Returns a row's entry, and that of another row if one is named.
    #[inline]
    pub fn get_both(&mut self, place: Place, other: Option<Place>) -> Option<(&mut E, Option<&mut E>)> {
        let Some(other) = other else { return Some((&mut self.slot(place)?.row.entry, None)) };
        let [one, other] = self.slots.get_disjoint_mut([place.0, other.0]).ok()?;
        Some((&mut one.as_mut()?.row.entry, Some(&mut other.as_mut()?.row.entry)))
    }

    /// Records a changed row's new size and timer, and that the row must be saved.
    pub fn settle(&mut self, place: Place) {
        self.account(place);
        if let Some(Some(slot)) = self.slots.get_mut(place.0)
            && !slot.changed
        {
            slot.changed = true;
            self.changed.insert(slot.key.clone());
        }
    }

    pub fn remove(&mut self, place: Place) -> Option<E> {
        let mut slot = self.slots.get_mut(place.0)?.take()?;
        self.removed_parts.extend(slot.row.entry.part_names().iter().map(|name| part_key(name, &slot.key)));
        self.index.remove(&slot.key);
        self.free.push(place);
        self.size -= slot.size;
        self.changed.insert(slot.key);
        Some(slot.row.entry)
    }

    /// Removes a row, after passing it and all its parts to `take`.
    pub fn extract(&mut self, place: Place, take: Changed<'_>) -> Option<E> {
        let TrackedRow { key, row, .. } = self.slot(place)?;
        take(key, postcard::to_stdvec(row).ok().as_deref());
        // Parts that are gone are no longer named after this, but must still leave the store.
        let stored = Vec::from_iter(row.entry.part_names().iter().map(|name| part_key(name, key)));
        row.entry.take_changed_parts(true, &mut |name, bytes| take(&part_key(name, key), bytes));
        self.removed_parts.extend(stored);
        self.remove(place)
    }

    /// Removes the row that was used least recently, if the table is over its cap or that row has expired by `watermark`.
    pub fn evict(&mut self, watermark: Option<Watermark>, emitter: &Emitter) -> Option<E> {
        let is_over = self.size as u64 > self.limits.max_size.0;
        let place = if is_over { self.least_used()?.0 } else { self.next_expired(watermark?.until)? };
        let (key, entry) = self.get(place)?;
        if is_over {
            emitter.metrics.evicted_for_room.inc();
            emitter.metrics.warnings.report(Warning::Evicted, 1, || key.into());
        } else {
            emitter.metrics.expired.inc();
            if entry.has_open_window() {
                emitter.metrics.warnings.report(Warning::Expired, 1, || key.into());
            }
        }
        self.remove(place)
    }

    /// Returns a row that has expired by `until`. Rows with a firing alert are renewed instead.
    fn next_expired(&mut self, until: Micros) -> Option<Place> {
        loop {
            self.next_expiry_by(until)?;
            let (place, _) = self.least_used()?;
            if !self.slot(place)?.row.entry.is_firing() || until == Micros::MAX {
                return Some(place);
            }
            self.mark_used(place, until);
            self.settle(place);
        }
    }

    /// Returns the earliest time at which a tick can have an effect.
    pub fn next_due(&mut self) -> Option<Micros> {
        let timer = self.first_timer().map(|(due, _)| due);
        timer.into_iter().chain(self.next_expiry_by(Micros::MAX)).min()
    }

    /// Returns a row whose timer is due, and counts that as a use. Call [`Self::settle`] afterwards.
    ///
    /// Rows come in the order of their last use, since the heap's order would differ after a restart.
    pub fn pop_due(&mut self, watermark: Watermark) -> Option<Place> {
        self.up_since = watermark.since;
        loop {
            if self.overdue.is_empty() {
                self.find_overdue(watermark);
            }
            let (touched, place) = self.overdue.pop()?;
            if self.slot(place).is_some_and(|slot| slot.row.touched == touched) {
                self.mark_used(place, watermark.until);
                return Some(place);
            }
        }
    }

    /// Moves the rows that are due from `timers` to `overdue`, and postpones the timers that an outage has
    /// delayed.
    fn find_overdue(&mut self, watermark: Watermark) {
        while let Some((_, place)) = self.first_timer().filter(|(due, _)| *due <= watermark.until) {
            self.timers.pop();
            let Some(Some(slot)) = self.slots.get_mut(place.0) else { continue };
            slot.timer = slot.row.entry.due(watermark.since).filter(|due| *due > watermark.until);
            match slot.timer {
                Some(later) => self.timers.push(Reverse((later, place))),
                None => self.overdue.push((slot.row.touched, place)),
            }
        }
        self.overdue.sort_unstable_by_key(|item| Reverse(*item));
    }

    /// Adds a saved part to its row, and returns the row's place. Returns `None` if the key is not that of a part.
    pub fn restore_part(&mut self, key: &str, bytes: &[u8]) -> Option<Result<Place, String>> {
        let (name, key) = key.strip_prefix(PART_PREFIX)?.split_once(' ')?;
        let Some(place) = self.find(key) else {
            return Some(Err(format!("the state of {key} has a part, but no row")));
        };
        let restored = self.slot(place)?.row.entry.restore_part(name, bytes);
        self.account(place);
        Some(restored.map(|()| place).map_err(|cause| format!("cannot read the state of {key}: {cause}")))
    }

    /// Inserts a saved row, and returns its place.
    pub fn restore(&mut self, key: &str, bytes: &[u8]) -> Result<Place, String> {
        let row: Row<E> = postcard::from_bytes(bytes)
            .map_err(|cause| format!("cannot read the state of {key}: {cause}"))?;
        self.touches = self.touches.max(row.touched);
        let place = self.insert(key, row);
        self.account(place);
        Ok(place)
    }

    /// Calls `changed` for each key that was changed or removed since the last call.
    pub fn take_changes(&mut self, changed: Changed<'_>) {
        let mut keys = Vec::from_iter(std::mem::take(&mut self.changed));
        // With sorted keys, the store writes each of its pages only once.
        keys.sort_unstable();
        let mut parts = BTreeMap::from_iter(self.removed_parts.drain(..).map(|key| (key, None)));
        let all = std::mem::take(&mut self.saves_all_parts);
        for key in keys {
            let mut bytes = None;
            if let Some(place) = self.find(&key)
                && let Some(slot) = self.slot(place)
            {
                slot.changed = false;
                bytes = postcard::to_stdvec(&slot.row).ok();
                slot.row.entry.take_changed_parts(all, &mut |name, bytes| {
                    parts.insert(part_key(name, &key), bytes.map(Vec::from));
                });
            }
            changed(&key, bytes.as_deref());
        }
        for (key, bytes) in parts {
            changed(&key, bytes.as_deref());
        }
    }

    pub fn mark_all_changed(&mut self) {
        self.saves_all_parts = true;
        for place in self.places() {
            self.settle(place);
        }
    }

    #[inline]
    fn slot(&mut self, place: Place) -> Option<&mut TrackedRow<E>> {
        self.slots.get_mut(place.0)?.as_deref_mut()
    }

    fn insert(&mut self, key: &str, row: Row<E>) -> Place {
        let place = self.free.pop().unwrap_or(Place(self.slots.len()));
        self.slots.resize_with(self.slots.len().max(place.0 + 1), || None);
        self.by_use.push(Reverse((row.touched, place)));
        let key = Arc::<str>::from(key);
        self.index.insert(key.clone(), place);
        if let Some(slot) = self.slots.get_mut(place.0) {
            *slot = Some(Box::new(TrackedRow { key, row, size: 0, timer: None, changed: false }));
        }
        self.drop_stale_items();
        place
    }

    /// Updates the table's size for a row, and schedules the row's timer if that is now earlier.
    fn account(&mut self, place: Place) {
        let Some(Some(slot)) = self.slots.get_mut(place.0) else { return };
        let size = ROW_OVERHEAD + size_of::<TrackedRow<E>>() + slot.key.len() + slot.row.entry.size();
        self.size = self.size + size - slot.size;
        slot.size = size;
        if let Some(due) = slot.row.entry.due(0)
            && slot.timer.is_none_or(|timer| due < timer)
        {
            slot.timer = Some(due);
            self.timers.push(Reverse((due, place)));
            self.drop_stale_items();
        }
    }

    /// Rebuilds the heaps once most of their items are stale. Rows that come and go, or whose timers move
    /// earlier, would otherwise fill them.
    fn drop_stale_items(&mut self) {
        if self.by_use.len().max(self.timers.len()) > 2 * self.slots.len() + 64 {
            let slots =
                (0..).zip(&self.slots).filter_map(|(number, slot)| Some((Place(number), slot.as_ref()?)));
            self.by_use = slots.clone().map(|(place, slot)| Reverse((slot.row.touched, place))).collect();
            self.timers = slots.filter_map(|(place, slot)| Some(Reverse((slot.timer?, place)))).collect();
        }
    }

    /// Returns the earliest timer, after dropping or correcting the stale items at the top of the heap.
    fn first_timer(&mut self) -> Option<(Micros, Place)> {
        loop {
            let Reverse((due, place)) = *self.timers.peek()?;
            let slot =
                self.slots.get_mut(place.0).and_then(Option::as_mut).filter(|slot| slot.timer == Some(due));
            let Some(slot) = slot else {
                self.timers.pop();
                continue;
            };
            slot.timer = slot.row.entry.due(0).map(|true_due| true_due.max(due));
            if slot.timer == Some(due) {
                return Some((due, place));
            }
            self.timers.pop();
            if let Some(later) = slot.timer {
                self.timers.push(Reverse((later, place)));
            }
        }
    }

    /// Returns when the least recently used row expires, unless that is after `until`. A row does not expire
    /// before its timer is due.
    fn next_expiry_by(&mut self, until: Micros) -> Option<Micros> {
        let (place, seen) = self.least_used()?;
        let after = self.limits.expire_after.0;
        let since = self.up_since;
        let expiry = due_after(seen, after, 0).max(due_after(since, after.min(EXPIRY_GRACE), 0));
        let timer = self.slot(place)?.row.entry.due(since);
        let expiry = expiry.max(timer.unwrap_or(0));
        (expiry <= until).then_some(expiry)
    }

    /// Returns the least recently used row that is not pinned, and the time of its last use.
    fn least_used(&mut self) -> Option<(Place, Micros)> {
        loop {
            let Reverse((touched, place)) = *self.by_use.peek()?;
            let row = self.slot(place).map(|slot| &slot.row).filter(|row| !row.entry.is_pinned());
            let Some(&Row { touched: last_touched, seen, .. }) = row else {
                self.by_use.pop();
                continue;
            };
            if last_touched == touched {
                return Some((place, seen));
            }
            self.by_use.pop();
            self.by_use.push(Reverse((last_touched, place)));
        }
    }
}
