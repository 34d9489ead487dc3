//! A script's timers, which are stored with its state and go off by the journal's ticks.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::model::{Micros, PartitionId, micros};
use crate::trigger::{Arrival, Changed, Definition};

/// Starts the stored key of a timer, before its name. The number is the version of the value.
pub const TIMER_PREFIX: &str = "@1 ";
/// The most bytes in a timer's name.
const MAX_NAME_LEN: usize = 4096;
/// The shortest delay, so that a timer which sets itself lets time pass.
const MIN_DELAY: Duration = Duration::from_millis(100);
/// The bytes that are counted for a timer besides its name.
const TIMER_OVERHEAD: usize = 128;

/// One timer, which is stored as postcard: the arrival during which it was set, with the time that it is due.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Timer(Arrival);

/// The timers of one script.
#[derive(Default)]
pub struct Timers {
    by_name: HashMap<String, Timer>,
    by_time: BTreeSet<(Micros, String)>,
    /// The names that were set or cleared since the last save.
    changed: BTreeSet<String>,
    /// The estimated bytes of all timers, and the limit on them.
    size: usize,
    max_size: u64,
    /// Whether the script runs over history, in which no time passes.
    is_backfill: bool,
    /// Whether that history has ended. Each timer then goes off, and none is set any more.
    has_ended: bool,
}

impl Timers {
    pub fn new(definition: &Definition) -> Self {
        Self {
            max_size: definition.state.max_size.0,
            is_backfill: definition.mutes_alerts,
            ..Self::default()
        }
    }

    /// Fails if a timer of this name cannot be set.
    pub fn check(&self, name: &str) -> Result<(), String> {
        if name.len() > MAX_NAME_LEN {
            return Err(format!("a timer's name has at most {MAX_NAME_LEN} bytes"));
        }
        if self.size as u64 > self.max_size && !self.by_name.contains_key(name) {
            return Err("the script's timers take more than state.max_size; raise that, or clear some".into());
        }
        Ok(())
    }

    /// Sets a timer, in place of any of the same name.
    pub fn set(&mut self, name: &str, delay: Duration, arrival: Arrival) {
        self.clear(name);
        if !self.has_ended {
            let due = arrival.clock.saturating_add(micros(delay));
            self.insert(name, Timer(Arrival { clock: due, ..arrival }));
            self.changed.insert(name.into());
        }
    }

    fn insert(&mut self, name: &str, timer: Timer) {
        self.by_name.insert(name.into(), timer);
        self.by_time.insert((timer.0.clock, name.into()));
        self.size += TIMER_OVERHEAD + 2 * name.len();
    }

    /// Removes a timer, and returns the arrival that its call would have.
    pub fn clear(&mut self, name: &str) -> Option<Arrival> {
        let (name, Timer(arrival)) = self.by_name.remove_entry(name)?;
        self.size -= TIMER_OVERHEAD + 2 * name.len();
        self.by_time.remove(&(arrival.clock, name.clone()));
        self.changed.insert(name);
        Some(arrival)
    }

    pub fn clear_all(&mut self) {
        while let Some((_, name)) = self.by_time.first().cloned() {
            self.clear(&name);
        }
    }

    /// Removes the earliest timer if it is due at a tick, and returns its name with the arrival for its call.
    /// A backfill's only ticks come after its history, so there every timer is due.
    pub fn pop_due(&mut self, until: Micros) -> Option<(String, Arrival)> {
        self.has_ended = self.is_backfill;
        let (_, name) = self.by_time.first().filter(|(due, _)| *due <= until || self.has_ended)?.clone();
        let arrival = self.clear(&name)?;
        Some((name, arrival))
    }

    pub fn next_due(&self) -> Option<Micros> {
        self.by_time.first().map(|(due, _)| *due)
    }

    pub fn restore(&mut self, name: &str, bytes: &[u8]) -> Result<(), String> {
        let timer =
            postcard::from_bytes(bytes).map_err(|cause| format!("cannot read the timer {name}: {cause}"))?;
        self.clear(name);
        self.insert(name, timer);
        Ok(())
    }

    pub fn take_changes(&mut self, changed: Changed<'_>) {
        for name in std::mem::take(&mut self.changed) {
            let stored = self.by_name.get(&name).and_then(|timer| postcard::to_stdvec(timer).ok());
            changed(&[TIMER_PREFIX, &name].concat(), stored.as_deref());
        }
    }

    /// Passes the timers that one partition's points have set to `take`, and removes them. Those that no point has
    /// set go with the first partition that asks.
    pub fn extract(&mut self, partition_id: PartitionId, take: Changed<'_>) {
        let belongs = |timer: &Timer| [partition_id, PartitionId::default()].contains(&timer.0.partition_id);
        let timers = self.by_name.iter().filter(|(_, timer)| belongs(timer));
        let names = Vec::from_iter(timers.map(|(name, _)| name.clone()));
        for name in names {
            let stored = self.clear(&name).and_then(|arrival| postcard::to_stdvec(&Timer(arrival)).ok());
            take(&[TIMER_PREFIX, &name].concat(), stored.as_deref());
        }
    }

    pub fn mark_all_changed(&mut self) {
        self.changed.extend(self.by_name.keys().cloned());
    }

    /// Returns the number of timers, and their estimated bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.by_name.len(), self.size)
    }
}

/// Reads a delay: milliseconds, or a duration such as `5m`.
pub fn parse_delay(text: &str) -> Result<Duration, String> {
    let delay = match text.parse::<f64>() {
        Ok(millis) => Duration::try_from_secs_f64(millis.max(0.0) / 1000.0).ok().filter(|_| !millis.is_nan()),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let delay = delay
        .ok_or_else(|| format!("setTimer takes milliseconds or a duration such as \"5m\", not {text:.40}"))?;
    Ok(delay.max(MIN_DELAY))
}
