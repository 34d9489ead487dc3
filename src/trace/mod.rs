//! Records the steps that points take, for the operators who are tracing their paths.
//!
//! Sources, triggers and queues each have the process's [`Tracer`]. While nobody traces, that costs them one atomic
//! load. A trace holds a limited number of steps until its reader takes them, and while it is full nothing is
//! recorded for it. So a wide path or a slow reader misses steps, and slows no delivery.

mod step;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

pub use step::{Step, StepKind, Subject};

use crate::matching::{PathSet, PatternTrie, Selection};
use crate::model::{Batch, Kinds};

/// The most outputs and groups that one trace follows. Past that, the trace forgets all and begins anew.
const MAX_FOLLOWED: usize = 10_000;

/// One path that is traced, with the steps that its reader has yet to take.
struct TraceState {
    path: PathSet,
    trie: PatternTrie,
    selection: Selection,
    /// By trigger, the groups that traced points have joined and the series of the outputs that they have caused.
    followed: HashMap<String, HashSet<String>>,
    followed_len: usize,
    steps: Vec<Step>,
    max_steps: usize,
    has_missed: bool,
}

impl TraceState {
    /// Whether a step about this subject belongs to the trace. `trigger` is empty for a source's step.
    ///
    /// A followed output counts only at a sink. An input of the same name is another series, which the trace's reader
    /// may have no right to see.
    fn wants(&self, trigger: &str, subject: &Subject, is_at_sink: bool) -> bool {
        let Subject { device, measurement, group, .. } = subject;
        let is_on_path = if measurement.is_empty() {
            self.path.may_match_device(device)
        } else {
            !self.trie.matches_series(device, measurement).is_empty()
        };
        is_on_path
            || self.followed.get(trigger).is_some_and(|followed| {
                (is_at_sink && followed.contains(&subject.series()))
                    || group.as_ref().is_some_and(|key| followed.contains(key))
            })
    }

    /// Whether another step fits. If not, the trace has missed one.
    fn has_room(&mut self) -> bool {
        let has_room = self.steps.len() < self.max_steps;
        self.has_missed |= !has_room;
        has_room
    }

    /// Adds a group's key or an output's series to those that are followed in the trigger.
    fn follow(&mut self, trigger: &str, name: &str) {
        if self.followed_len == MAX_FOLLOWED {
            self.followed.clear();
            self.followed_len = 0;
        }
        let is_new = self.followed.entry(trigger.into()).or_default().insert(name.into());
        if is_new {
            self.followed_len += 1;
        }
    }

    /// Returns the columns of a batch that are on the path, or are followed outputs of the trigger.
    fn columns(&mut self, trigger: &str, batch: &Batch<'_>) -> Vec<u32> {
        let mut columns = self.selection.columns(batch).to_vec();
        if let Some(followed) = self.followed.get(trigger) {
            let mut series = format!("{}.", batch.device());
            let device_len = series.len();
            for (number, column) in (0..).zip(batch.columns()) {
                series.replace_range(device_len.., column.name());
                if followed.contains(&series) {
                    columns.push(number);
                }
            }
        }
        columns
    }
}

/// The traces that are running. Clones share them.
#[derive(Clone, Default)]
pub struct Tracer(Arc<Traces>);

#[derive(Default)]
struct Traces {
    /// Whether `all` has any.
    is_active: AtomicBool,
    all: RwLock<Vec<Arc<Mutex<TraceState>>>>,
}

impl Tracer {
    /// Starts a trace, which holds up to `max_steps` until they are taken.
    pub fn start(&self, path: PathSet, max_steps: usize) -> Trace {
        let state = Arc::new(Mutex::new(TraceState {
            trie: PatternTrie::new([&path]),
            selection: Selection::of_kinds([(&path, Kinds::LOGGED)]),
            path,
            followed: HashMap::default(),
            followed_len: 0,
            steps: Vec::new(),
            max_steps,
            has_missed: false,
        }));
        let mut all = self.0.all.write();
        all.push(state.clone());
        self.0.is_active.store(true, Relaxed);
        Trace { state, tracer: self.clone() }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.0.is_active.load(Relaxed)
    }

    /// Returns the paths of all traces, if there are any, and the most steps that one has room for. With those, a
    /// script's process traces the same points.
    pub fn paths(&self) -> Option<(PathSet, usize)> {
        let mut paths = PathSet { included: Vec::new(), excluded: Vec::new() };
        let mut room = None;
        for trace in self.0.all.read().iter() {
            let state = trace.lock();
            paths.included.extend_from_slice(&state.path.included);
            room = room.max(Some(state.max_steps.saturating_sub(state.steps.len())));
        }
        Some((paths, room?))
    }

    /// Returns the ascending numbers of a batch's columns whose steps are to be recorded. `outputs_of` names a trigger
    /// whose followed outputs count too.
    #[inline]
    pub fn columns(&self, batch: &Batch<'_>, outputs_of: Option<&str>) -> Vec<u32> {
        if self.is_active() { self.traced_columns(batch, outputs_of.unwrap_or_default()) } else { Vec::new() }
    }

    #[cold]
    fn traced_columns(&self, batch: &Batch<'_>, trigger: &str) -> Vec<u32> {
        let mut columns = Vec::new();
        for trace in self.0.all.read().iter() {
            let mut state = trace.lock();
            if state.has_missed {
                continue;
            }
            let own = state.columns(trigger, batch);
            if !own.is_empty() && state.has_room() {
                columns.extend(own);
            }
        }
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// Whether any trace wants the steps of this trigger's logic about the subject, and has room for them.
    pub fn wants(&self, trigger: &str, subject: &Subject) -> bool {
        self.0.all.read().iter().any(|trace| {
            let mut state = trace.lock();
            state.wants(trigger, subject, false) && state.has_room()
        })
    }

    /// Gives a step to each trace that wants it. Returns whether any had room.
    #[cold]
    pub fn record(&self, step: &Step) -> bool {
        let mut is_taken = false;
        for trace in self.0.all.read().iter() {
            let mut state = trace.lock();
            if state.wants(&step.trigger, &step.subject, step.is_at_sink) && state.has_room() {
                for name in step.output.iter().chain(&step.subject.group) {
                    state.follow(&step.trigger, name);
                }
                state.steps.push(step.clone());
                is_taken = true;
            }
        }
        is_taken
    }

    /// Tells every trace that a script's process has missed steps.
    pub fn report_missed(&self) {
        for trace in self.0.all.read().iter() {
            trace.lock().has_missed = true;
        }
    }
}

/// One running trace. It ends when it is dropped.
pub struct Trace {
    state: Arc<Mutex<TraceState>>,
    tracer: Tracer,
}

impl Trace {
    /// Returns the steps since the last call, and whether further ones were missed.
    pub fn take(&self) -> (Vec<Step>, bool) {
        let mut state = self.state.lock();
        (std::mem::take(&mut state.steps), std::mem::take(&mut state.has_missed))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let mut all = self.tracer.0.all.write();
        all.retain(|trace| !Arc::ptr_eq(trace, &self.state));
        self.tracer.0.is_active.store(!all.is_empty(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Precision;
    use crate::testing::row;

    #[test]
    fn a_full_trace_asks_for_nothing_until_its_steps_are_taken_and_says_that_it_missed_some() {
        let tracer = Tracer::default();
        let batches = row("root.d", &["a", "b", "c"], 1);
        let batch = batches.iter().next().unwrap();
        let read = || {
            for subject in Subject::each(&batch, &tracer.columns(&batch, None), Precision::default()) {
                tracer.record(&Step::new(StepKind::Read, "", subject, String::new()));
            }
        };
        let trace = tracer.start(String::from("root.d.b").try_into().unwrap(), 2);
        for _ in 0..3 {
            read();
        }
        assert!(tracer.columns(&batch, None).is_empty());
        let (steps, has_missed) = trace.take();
        assert_eq!(Vec::from_iter(steps.iter().map(|step| step.subject.series())), ["root.d.b"; 2]);
        assert!(has_missed);
        assert_eq!(tracer.columns(&batch, None), [1]);
        drop(trace);
        assert!(!tracer.is_active());
    }

    #[test]
    fn an_input_that_has_the_name_of_a_followed_output_is_not_traced() {
        let tracer = Tracer::default();
        let trace = tracer.start(String::from("root.open").try_into().unwrap(), 10);
        let of =
            |device: &str| Subject { device: device.into(), measurement: "s".into(), ..Subject::default() };
        let output = Step::new(StepKind::Output, "t", of("root.open"), String::new());
        tracer.record(&Step { output: Some("root.secret.s".into()), ..output });
        tracer.record(&Step::new(StepKind::Skipped, "t", of("root.secret"), String::new()));
        tracer.record(&Step::at_sink(StepKind::Queued, "t", of("root.secret"), String::new()));
        let kinds = Vec::from_iter(trace.take().0.iter().map(|step| step.kind));
        assert_eq!(kinds, [StepKind::Output, StepKind::Queued]);
    }
}
