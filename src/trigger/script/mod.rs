//! Runs a trigger's logic that is written in JavaScript.
//!
//! A script has three kinds of stored rows: one for each key of its `state` (the key follows a `=`, and the
//! value is JSON), one for each timer, and one for each [`ScriptEntry`], which is an open window or a firing alert.

mod caller;
mod calls;
mod decoder;
mod host;
mod json;
mod log;
mod memory;
mod point;
mod rows;
mod sandbox;
mod timers;
mod windows;

use std::cell::RefCell;
use std::rc::Rc;

use rquickjs::{Function, Object};
use tracing::error;

pub use calls::{Calls, Fatal, cpu_time};
pub use decoder::Decoder;
pub use sandbox::{SAVE_RESTORE_FACTOR, THREAD_STACK_LEN};

use super::output::Emitter;
use super::window::{Beginning, Window, Windowing};
use super::{Arrival, Changed, Definition, Output, ScriptFile, StageContext};
use crate::metrics::Warning;
use crate::model::{Assignment, Batch, Micros, PartitionId, Point, Watermark, path};
use crate::trace::{StepKind, Subject};
use caller::ScriptCaller;
use host::{CallEffect, Host, SharedHost};
use memory::{Readings, ScriptEntry};
use sandbox::{Environment, Sandbox, ScriptApi};
use timers::TIMER_PREFIX;

/// The functions that a trigger's script may define.
const HOOKS: [&str; 8] =
    ["onCreate", "onStart", "onStop", "onDrop", "onTimer", "fire", "fireBatch", "fireRow"];

/// Starts the key of each stored row that belongs to the script's `state`.
const STATE_PREFIX: &str = "=";
/// The most timers that go off at one tick. After an outage, those that set themselves catch up over several.
const MAX_TIMERS_PER_TICK: usize = 100_000;
/// The most points in one call of `fireBatch`.
const MAX_BATCH_LEN: usize = 1000;

/// One trigger's loaded script, with its engine and its state.
pub struct Script {
    sandbox: Sandbox,
    host: SharedHost,
    pub emitter: Emitter,
    /// Whether the script defines `fireRow`, and so takes whole rows and not points.
    pub takes_rows: bool,
}

impl Script {
    /// Runs the script's top level and then its `onCreate`.
    pub fn load(
        definition: &Definition,
        file: &ScriptFile,
        emitter: Emitter,
        context: &StageContext,
        calls: &Calls,
    ) -> Result<Self, String> {
        let onward = emitter.onward.as_ref().map(|onward| onward.channel.clone());
        let host = Host::new(definition, file, context.feedback.clone(), onward, calls);
        let budget = host.budget.clone();
        let secrets = host.log.secrets.clone();
        let host = Rc::new(RefCell::new(host));
        let environment = Environment {
            prelude: include_str!("prelude.js"),
            install: &|ctx| host::install(ctx, &host),
            hooks: &HOOKS,
            budget,
            secrets,
        };
        let sandbox = Sandbox::new(file, &environment)?;
        let mut takes_rows = false;
        let created = sandbox.enter(|api| {
            takes_rows = fire_hook_name(&api, &file.name)? == "fireRow";
            host.borrow_mut().has_on_timer = hook(&api, "onTimer").is_some();
            let Some(on_create) = hook(&api, "onCreate") else { return Ok(()) };
            sandbox.guarded(on_create.ctx(), || {
                sandbox::call(&on_create, (api.prelude.get::<_, Object<'_>>("attributes")?,))
            })
        });
        created.transpose()?;
        host.borrow_mut().is_loading = false;
        Ok(Self { sandbox, host, emitter, takes_rows })
    }

    /// Passes the `chosen` columns of a batch to the script.
    pub fn take(&mut self, batch: &Batch<'_>, chosen: &[u32], arrival: Arrival, output: &mut dyn Output) {
        self.set_arrival(arrival, (batch.shape(), batch.times().next()));
        batch.device().clone_into(&mut self.host.borrow_mut().device);
        if self.takes_rows {
            self.take_rows(batch, chosen, arrival, output);
        } else {
            self.take_points(batch, chosen, arrival, output);
        }
        self.host.borrow_mut().device.clear();
        self.evict(None, output);
    }

    /// Calls `fire` for each chosen point, or `fireBatch` for each group of them. The points of a call that
    /// fails become a dead letter.
    fn take_points(&mut self, batch: &Batch<'_>, chosen: &[u32], arrival: Arrival, output: &mut dyn Output) {
        let Self { sandbox, host, emitter, .. } = self;
        let columns: Vec<_> = batch
            .flagged_columns(chosen)
            .map(|(column, is_chosen)| (column, column.name(), is_chosen))
            .collect();
        let device = batch.device();
        let is_traced = !emitter.trace.tracer.columns(batch, None).is_empty();
        let cells = batch.times().enumerate().flat_map(|(row, timestamp)| {
            columns.iter().filter_map(move |(column, measurement, is_chosen)| {
                Some((Point { device, measurement, timestamp, value: column.get(row)? }, *is_chosen))
            })
        });
        let mut cells = cells.fuse();
        // Returns true if a call has failed. The engine must then be left and entered again, which discards
        // the call's promise jobs.
        let mut fire_until_failure = |api: ScriptApi<'_>| {
            let Some(mut caller) = ScriptCaller::new(&api, sandbox, host, arrival) else { return false };
            let max_len = if caller.is_batch { MAX_BATCH_LEN } else { 1 };
            let mut group = Vec::new();
            loop {
                group.clear();
                while group.len() < max_len
                    && let Some((point, is_chosen)) = cells.next()
                {
                    if is_chosen {
                        group.push(point);
                    } else {
                        emitter.pass_on(&point, arrival.precision);
                    }
                }
                if group.is_empty() {
                    return false;
                }
                if is_traced {
                    trace_call(group.iter().map(|point| Subject::of(point, arrival.precision)), emitter);
                }
                let called = caller.fire(&group, emitter, output);
                emitter.trace.subject = None;
                if let Err(reason) = called {
                    emitter.dead_letter(reason, arrival.precision, &group, output);
                    return true;
                }
            }
        };
        while sandbox.enter(&mut fire_until_failure) == Some(true) {}
    }

    /// Applies new partition assignments, and resolves the alerts about devices that another process now
    /// reads.
    pub fn reassign(&mut self, assignments: &[Assignment], clock: Micros, output: &mut dyn Output) {
        let table = &mut self.host.borrow_mut().table;
        for place in table.reassign(assignments) {
            let is_firing = table.get(place).is_some_and(|(_, entry)| entry.firing.is_some());
            if is_firing && table.is_foreign(place) == Some(true) {
                resolve(table.remove(place), None, clock, &mut self.emitter, output);
            }
        }
    }

    pub fn repeat_alerts(&mut self, output: &mut dyn Output) {
        let table = &mut self.host.borrow_mut().table;
        for place in table.places() {
            if let Some(firing) = table.get(place).and_then(|(_, entry)| entry.firing.as_deref()) {
                self.emitter.repeat(firing, output);
            }
        }
    }

    /// Passes the windows, alerts and timers of one partition to `take`, and removes them. `state` does not say which
    /// partition a key is about, so all of it is copied.
    pub fn extract(&mut self, partition_id: PartitionId, take: Changed<'_>) {
        {
            let host = &mut *self.host.borrow_mut();
            for place in host.table.places() {
                if host.table.partition_id(place) == partition_id
                    && let Some(firing) = host.table.extract(place, take).and_then(|entry| entry.firing)
                {
                    self.emitter.remove_firing(&firing);
                }
            }
            host.timers.extract(partition_id, take);
        }
        self.call_prelude("touchAll");
        self.take_state_changes(take);
        // The next checkpoint must still get the changes that the copy has taken.
        self.call_prelude("touchAll");
    }

    /// Calls `onTimer` for each timer that is due. During a call, the script's clock shows the timer's time.
    fn run_timers(&mut self, watermark: Watermark, output: &mut dyn Output) {
        for _ in 0..MAX_TIMERS_PER_TICK {
            let Some((name, arrival)) = self.host.borrow_mut().timers.pop_due(watermark.until) else {
                return;
            };
            self.set_arrival(arrival, (name.as_bytes(), None));
            let called = self.sandbox.enter(|api| {
                let function = hook(&api, "onTimer")?;
                Some(self.sandbox.guarded(function.ctx(), || sandbox::call(&function, (name.as_str(),))))
            });
            self.host.borrow_mut().withhold_foreign_alerts();
            let called = called.flatten().unwrap_or(Ok(()));
            if let Err(reason) = apply_effects(called, &self.host, &mut self.emitter, output) {
                self.report_failure("onTimer", &reason);
            }
        }
    }

    /// Runs the timers, closes the windows that are idle at the watermark, and evicts the entries that have expired.
    pub fn tick(&mut self, watermark: Watermark, output: &mut dyn Output) {
        self.run_timers(watermark, output);
        while let Some(mut idle) = self.close_idle(watermark) {
            let mut before = std::mem::take(&mut idle.before);
            before.close_idle(&idle.windowing, &(), &mut |readings: &Readings, beginning: Beginning| {
                self.call_back(&idle, readings, beginning.first, output);
            });
        }
        self.evict(Some(watermark), output);
    }

    /// Passes a window that a timer has closed to its callback. `first` is the window's first timestamp.
    fn call_back(&mut self, idle: &IdleWindow, readings: &Readings, first: i64, output: &mut dyn Output) {
        let series = path::split_last(&idle.series);
        let arrival = idle.arrival;
        self.set_arrival(arrival, (idle.series.as_bytes(), Some(first)));
        self.emitter.counters.windows += 1;
        let called = self.sandbox.enter(|api| {
            self.sandbox.guarded(api.prelude.ctx(), || {
                let callback: Function<'_> =
                    api.prelude.get::<_, Object<'_>>("callbacks")?.get(idle.number as u32)?;
                let points = windows::to_js(&api.prelude.get("pointClass")?, series, readings, arrival)?;
                sandbox::call(&callback, (points,))
            })
        });
        self.host.borrow_mut().withhold_foreign_alerts();
        if let Err(reason) = apply_effects(called.unwrap_or(Ok(())), &self.host, &mut self.emitter, output) {
            let points = Vec::from_iter(windows::points(series, readings));
            self.emitter.dead_letter(reason, arrival.precision, &points, output);
        }
    }

    /// Closes the stored windows of the next series whose idle timer is due. Returns a copy from before, for
    /// the callbacks, or `None` if no timer is due.
    fn close_idle(&self, watermark: Watermark) -> Option<IdleWindow> {
        let host = &mut *self.host.borrow_mut();
        let place = host.table.pop_due(watermark)?;
        let partition_id = host.table.partition_id(place);
        let (key, entry) = host.table.get(place)?;
        let open = entry.window.as_mut()?;
        let (number, series, windowing) = window_of(&host.windows, key)?;
        let before = open.window.clone();
        open.window.close_idle(&windowing, &(), &mut |_: &Readings, _| {});
        let idle = IdleWindow {
            number,
            series: series.into(),
            windowing,
            before,
            arrival: Arrival { clock: watermark.until, precision: open.precision, partition_id },
        };
        host.table.settle(place);
        Some(idle)
    }

    /// Calls the script's `onStart`.
    pub fn start(&mut self, arrival: Arrival, output: &mut dyn Output) {
        self.host.borrow_mut().arrival = arrival;
        self.call_lifecycle_hook("onStart", arrival.clock, output);
    }

    /// Calls the script's `onStop`.
    pub fn stop(&mut self, clock: Micros, output: &mut dyn Output) {
        self.call_lifecycle_hook("onStop", clock, output);
    }

    /// Prepares the state for the `next` definition, resolving the alerts that cannot be kept. Without a next
    /// definition the trigger is dropped: `onDrop` runs, and all state is removed.
    pub fn migrate(
        &mut self,
        own: &Definition,
        next: Option<&Definition>,
        clock: Micros,
        output: &mut dyn Output,
    ) {
        if next.is_none() {
            self.call_lifecycle_hook("onDrop", clock, output);
            self.clear_state();
            self.host.borrow_mut().timers.clear_all();
        }
        // Another script, or other attributes, might never resolve an alert by its present labels.
        let keeps_alerts = next.is_some_and(|next| {
            (&next.script, &next.with, &next.overrides) == (&own.script, &own.with, &own.overrides)
                && (&next.sinks, &next.path) == (&own.sinks, &own.path)
        });
        let table = &mut self.host.borrow_mut().table;
        for place in table.places() {
            let is_firing = table.get(place).is_some_and(|(_, entry)| entry.firing.is_some());
            if next.is_none() || (is_firing && !keeps_alerts) {
                resolve(table.remove(place), None, clock, &mut self.emitter, output);
            }
        }
    }

    /// Empties the script's `state`. Windows and alerts stay.
    pub fn clear_state(&mut self) {
        self.call_prelude("clear");
    }

    /// Loads one stored row: a key of `state`, a timer, an open window or a firing alert.
    pub fn restore(&mut self, key: &str, bytes: &[u8]) -> Result<(), String> {
        if let Some(key) = key.strip_prefix(STATE_PREFIX) {
            let restored = self.sandbox.restore(key, &String::from_utf8_lossy(bytes));
            return restored.map_err(|problem| format!("state[{key:?}]: {problem}"));
        }
        let host = &mut *self.host.borrow_mut();
        if let Some(name) = key.strip_prefix(TIMER_PREFIX) {
            return host.timers.restore(name, bytes);
        }
        let place = host.table.restore(key, bytes)?;
        let Some((_, entry)) = host.table.get(place) else { return Ok(()) };
        if let Some(firing) = &entry.firing {
            self.emitter.add_firing(firing);
        }
        let Some(open) = &mut entry.window else { return Ok(()) };
        match window_of(&host.windows, key) {
            Some((.., windowing)) => {
                if open.idle != windowing.idle {
                    open.idle = windowing.idle;
                    host.table.settle(place);
                }
            }
            // The script no longer creates this window.
            None => {
                host.table.remove(place);
            }
        }
        Ok(())
    }

    /// Passes each row that has changed since the last call to `changed`.
    pub fn take_changes(&mut self, changed: Changed<'_>) {
        self.host.borrow_mut().table.take_changes(&mut *changed);
        self.host.borrow_mut().timers.take_changes(&mut *changed);
        self.take_state_changes(changed);
    }

    /// Passes each key of `state` that was touched since the last call to `changed`.
    fn take_state_changes(&mut self, changed: Changed<'_>) {
        let touched = self.sandbox.housekeeping(|prelude| {
            prelude.get::<_, Function<'_>>("takeTouched")?.call::<_, Vec<String>>(())
        });
        let touched = match touched {
            Ok(keys) => keys,
            Err(reason) => {
                self.report_failure("state", &reason);
                return;
            }
        };
        for key in touched {
            let saved = self.sandbox.housekeeping(|prelude| {
                prelude.get::<_, Function<'_>>("save")?.call::<_, Option<String>>((&key,))
            });
            match saved {
                Ok(saved) => changed(&format!("{STATE_PREFIX}{key}"), saved.as_deref().map(str::as_bytes)),
                Err(reason) => self.report_failure(&format!("saving state[{key:?}]"), &reason),
            }
        }
    }

    /// Makes the next [`Self::take_changes`] report every row.
    pub fn mark_all_changed(&mut self) {
        self.host.borrow_mut().table.mark_all_changed();
        self.host.borrow_mut().timers.mark_all_changed();
        self.call_prelude("touchAll");
    }

    /// Returns the earliest time at which a tick can have an effect.
    pub fn next_due(&mut self) -> Option<Micros> {
        let host = &mut *self.host.borrow_mut();
        host.table.next_due().into_iter().chain(host.timers.next_due()).min()
    }

    /// Returns the number of windows, alerts and timers, and their size in bytes. `state` is not counted.
    pub fn state_size(&self) -> (usize, usize) {
        let host = self.host.borrow();
        let (timers, size) = host.timers.size();
        (host.table.len() + timers, host.table.size() + size)
    }

    /// Sets the time that the next calls see, and seeds `Math.random` from the input, so that a replay draws
    /// the same numbers.
    fn set_arrival(&self, arrival: Arrival, (name, timestamp): (&[u8], Option<i64>)) {
        let mut host = self.host.borrow_mut();
        host.arrival = arrival;
        let timestamp_bits = (timestamp.unwrap_or(0) as u64).rotate_left(24);
        let name_bits = u64::from(crc32fast::hash(name)) << 32;
        host.random.seed(arrival.clock as u64 ^ timestamp_bits ^ name_bits);
    }

    /// Calls `onStart`, `onStop` or `onDrop`, if the script has it. A failure is only reported, since there
    /// is no point to dead-letter.
    fn call_lifecycle_hook(&mut self, name: &str, clock: Micros, output: &mut dyn Output) {
        let precision = self.host.borrow().arrival.precision;
        self.set_arrival(Arrival::new(clock, precision), (name.as_bytes(), None));
        let called = self.sandbox.enter(|api| {
            hook(&api, name)
                .map(|function| self.sandbox.guarded(function.ctx(), || sandbox::call(&function, ())))
        });
        let called = called.flatten().unwrap_or(Ok(()));
        if let Err(reason) = apply_effects(called, &self.host, &mut self.emitter, output) {
            self.report_failure(name, &reason);
        }
    }

    /// Calls a function of the prelude that has no arguments and no result.
    fn call_prelude(&self, function: &str) {
        let called =
            self.sandbox.housekeeping(|prelude| prelude.get::<_, Function<'_>>(function)?.call::<_, ()>(()));
        if let Err(reason) = called {
            self.report_failure("state", &reason);
        }
    }

    /// Counts and logs a failure that makes no dead letter.
    fn report_failure(&self, during: &str, reason: &str) {
        self.emitter.metrics.script_errors.inc();
        self.emitter.metrics.last_error.set(reason);
        if self.emitter.failure_logs.allows() {
            error!(trigger = self.emitter.trigger, during, reason, "a script failed");
        }
    }

    /// Removes the entries that exceed the state's cap or have expired by `watermark`, and resolves their
    /// alerts.
    fn evict(&mut self, watermark: Option<Watermark>, output: &mut dyn Output) {
        let host = &mut *self.host.borrow_mut();
        while let Some(entry) = host.table.evict(watermark, &self.emitter) {
            let clock = watermark.map_or(host.arrival.clock, |watermark| watermark.until);
            resolve(Some(entry), None, clock, &mut self.emitter, output);
        }
    }
}

/// The windows of a series that has gone quiet, on their way to the script's callback.
struct IdleWindow {
    /// The index of the window's definition, in the order of the script's `createWindow` calls.
    number: usize,
    series: String,
    windowing: Windowing,
    /// A copy of the windows from before they were closed.
    before: Window<Readings>,
    arrival: Arrival,
}

/// Returns the name of the hook that takes the script's input. Fails unless the script has exactly one.
fn fire_hook_name(api: &ScriptApi<'_>, file_name: &str) -> Result<&'static str, String> {
    let mut defined = ["fire", "fireBatch", "fireRow"].into_iter().filter(|name| hook(api, name).is_some());
    let Some(one) = defined.next() else {
        return Err(format!(
            "{file_name} has neither a function fire(point) nor fireBatch(points) nor fireRow(row)"
        ));
    };
    if let Some(other) = defined.next() {
        return Err(format!("{file_name} has both {one} and {other}; keep one"));
    }
    Ok(one)
}

/// Returns the script's function of this name, if it has one.
fn hook<'js>(api: &ScriptApi<'js>, name: &str) -> Option<Function<'js>> {
    api.hooks.get::<_, Option<Function<'js>>>(name).ok()?
}

/// Finds the window definition that a table key belongs to. Returns its index, the series that the key names,
/// and its settings.
fn window_of<'a>(windows: &[(String, Windowing)], key: &'a str) -> Option<(usize, &'a str, Windowing)> {
    windows
        .iter()
        .enumerate()
        .find_map(|(number, (prefix, windowing))| Some((number, key.strip_prefix(prefix)?, *windowing)))
}

/// Records that the script is called with the traced ones among these points. The last of them stays the
/// subject, so that the call's effects are recorded as its steps.
fn trace_call(points: impl Iterator<Item = Subject>, emitter: &mut Emitter) {
    let mut last = None;
    for point in points {
        emitter.trace.begin(point);
        emitter.trace.note(StepKind::Script, || "the script is called with the point".into());
        last = emitter.trace.subject.take().or(last);
    }
    emitter.trace.subject = last;
}

/// Carries out the effects that a call has queued. If the call failed, discards them and returns its error.
fn apply_effects(
    called: Result<(), String>,
    host: &SharedHost,
    emitter: &mut Emitter,
    output: &mut dyn Output,
) -> Result<(), String> {
    let host = &mut *host.borrow_mut();
    let effects = host.take_effects();
    let arrival = host.arrival;
    let Arrival { clock, precision, .. } = arrival;
    called?;
    if effects.is_empty() && emitter.onward.is_none() {
        emitter.trace.note(StepKind::Script, || "the call emits nothing, and changes no alert".into());
    }
    for effect in effects {
        match effect {
            CallEffect::Emit(point, only) => {
                emitter.point(&point.borrowed(), precision, only.as_deref(), output);
            }
            CallEffect::Changes(mut changes, only) => {
                for (row, precision) in changes.each(precision) {
                    emitter.copy(&row, &row.all_columns(), precision, only.as_deref(), output);
                }
            }
            CallEffect::OutOfOrder(reason, point) => {
                emitter.out_of_order(reason, &point.borrowed(), precision, output);
            }
            CallEffect::Timer(name, Some(delay)) => host.timers.set(&name, delay, arrival),
            CallEffect::Timer(name, None) => {
                host.timers.clear(&name);
            }
            CallEffect::ClockJump(point) => emitter.warn(Warning::ClockJump, &point.borrowed()),
            CallEffect::WindowsClosed(count) => emitter.counters.windows += count,
            CallEffect::Raise { key, firing, timestamp } => {
                let place = host.table.touch(&key, arrival);
                if let Some((_, entry @ ScriptEntry { firing: None, .. })) = host.table.get(place) {
                    emitter.fire(&firing, timestamp, output);
                    entry.firing = Some(firing.into());
                }
                host.table.settle(place);
            }
            CallEffect::Resolve { key, timestamp } => {
                let removed = host.table.find(&key).and_then(|place| host.table.remove(place));
                resolve(removed, Some(timestamp), clock, emitter, output);
            }
        }
    }
    Ok(())
}

/// Resolves the alert of an entry that was removed from the table, if it had one.
fn resolve(
    removed: Option<ScriptEntry>,
    timestamp: Option<i64>,
    clock: Micros,
    emitter: &mut Emitter,
    output: &mut dyn Output,
) {
    if let Some(firing) = removed.and_then(|entry| entry.firing) {
        emitter.resolve(*firing, timestamp, clock, output);
    }
}
