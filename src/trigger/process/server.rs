//! The process that scripts run in. It serves the main process on the socket that is its stdin.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Thread};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::layer::SubscriberExt;

use super::StreamScript;
use super::logs::Relay;
use super::protocol::{
    self, ChildEvent, ChildRequest, MessageHeader, OutputRecord, StepReport, TriggerCounts,
};
use super::watchdog::wait_for_overrun;
use crate::codec::stream::Message;
use crate::journal::FrameKind;
use crate::metrics::TriggerMetrics;
use crate::model::{Batches, Precision};
use crate::store::StateRows;
use crate::trace::Tracer;
use crate::trigger::chain::Chain;
use crate::trigger::script::{Calls, Decoder, SAVE_RESTORE_FACTOR, THREAD_STACK_LEN};
use crate::trigger::{Feedback, Output, StageContext, StageDefinition};

/// What the process may allocate besides its scripts' own limits: its stack, and messages and outputs on their way.
const BASE_MEMORY: u64 = 512 << 20;
const NOT_LOADED: &str = "the script is not loaded";

/// Runs this process as a scripts' process, until the main process closes the socket.
pub fn serve_scripts() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().map_err(|_| io::Error::other("this command is for afterwrite's own use"))?;
    ignore_sigterm()?;
    // Where memory runs out, the kernel should end this process and not the main one.
    // Scripts also run without this setting.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    let parent =
        ParentSocket { writer: Arc::new(BufWriter::new(socket.try_clone()?).into()), reader: socket.into() };
    let calls = Calls::default();
    let is_busy = Arc::new(AtomicBool::new(false));
    // The scripts get a thread with a large stack, and this thread becomes their watchdog.
    thread::Builder::new().name("scripts".into()).stack_size(THREAD_STACK_LEN).spawn({
        let parent = parent.clone();
        let calls = calls.clone();
        let is_busy = is_busy.clone();
        let watchdog = thread::current();
        move || {
            // The error only says that the socket has closed.
            let _ = ChildServer::new(parent, calls).run(&is_busy, &watchdog);
            std::process::exit(0);
        }
    })?;
    if let Some(call) = wait_for_overrun(&calls, || is_busy.load(Relaxed)) {
        parent.send_now(&ChildEvent::Overran(call))?;
    }
    std::process::exit(1)
}

/// Makes this process ignore SIGTERM. A service manager may signal all of our processes, and the main one
/// still needs this one to stop in order.
fn ignore_sigterm() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    // The handler stays when its stream is dropped.
    runtime.block_on(async { signal(SignalKind::terminate()).map(drop) })
}

/// The socket to the main process.
#[derive(Clone)]
struct ParentSocket {
    reader: Arc<UnixStream>,
    writer: Arc<Mutex<BufWriter<UnixStream>>>,
}

impl ParentSocket {
    /// Buffers an event for the main process. Exits if that process is gone, since nothing is then left to
    /// do.
    fn send(&self, event: &ChildEvent) {
        if protocol::write(&mut *self.writer.lock(), event).is_err() {
            std::process::exit(1);
        }
    }

    /// Sends an event and flushes the buffer.
    fn send_now(&self, event: &ChildEvent) -> io::Result<()> {
        self.send(event);
        self.writer.lock().flush()
    }

    /// Asks the main process to add links from a trigger to these readers to the feedback graph, and waits
    /// for its answer.
    fn add_links(&self, trigger: &str, readers: Vec<usize>) -> Result<(), String> {
        let answer = self
            .send_now(&ChildEvent::Link(trigger.into(), readers))
            .and_then(|()| protocol::read(&mut &*self.reader));
        answer.map_err(|cause| cause.to_string())?.0
    }
}

impl Output for ParentSocket {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        self.send(&ChildEvent::Output(OutputRecord::Points(frame_kind.clone(), precision, batches.clone())));
    }

    fn dead_letter(&mut self, trigger: &str, reason: String, precision: Precision, points: &Batches) {
        // A dead letter is sent at once, so that a script which keeps timing out shows before its frame is done.
        // If that fails, the next send fails too.
        let _ = self.send_now(&ChildEvent::Output(OutputRecord::DeadLetter {
            trigger: trigger.into(),
            reason,
            precision,
            points: points.clone(),
        }));
    }
}

/// A stage that the main process has asked this one to load.
#[derive(Default)]
struct LoadedStage {
    /// The stage's triggers. `None` if loading has failed.
    chain: Option<Chain>,
    /// A stream's script, which stands in the place of triggers.
    decoder: Option<Decoder>,
    /// The metrics of each trigger.
    metrics: Vec<TriggerMetrics>,
    /// The stage's part of the process's memory limit, in bytes.
    max_memory: u64,
}

/// Serves the requests of the main process, one at a time.
struct ChildServer {
    parent: ParentSocket,
    calls: Calls,
    feedback: Arc<Feedback>,
    /// The loaded stages, by their numbers.
    stages: BTreeMap<u64, LoadedStage>,
    tracer: Tracer,
}

impl ChildServer {
    fn new(parent: ParentSocket, calls: Calls) -> Self {
        Self { parent, calls, feedback: Arc::default(), stages: BTreeMap::new(), tracer: Tracer::default() }
    }

    /// Reads and answers requests until the socket fails. Wakes the watchdog for each request.
    fn run(mut self, is_busy: &AtomicBool, watchdog: &Thread) -> io::Result<()> {
        let parent = self.parent.clone();
        // A line is sent at once, since the call may hang after it.
        let relay = Relay(move |line| _ = parent.send_now(&ChildEvent::Log(line)));
        let _subscriber_guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(relay));
        loop {
            let ((header, request), _) = protocol::read(&mut &*self.parent.reader)?;
            is_busy.store(true, Relaxed);
            watchdog.unpark();
            let report = self.serve(header, request);
            is_busy.store(false, Relaxed);
            self.parent.send_now(&ChildEvent::Done(report))?;
        }
    }

    /// Applies a message's header, runs its request, and makes the report.
    fn serve(&mut self, header: MessageHeader, request: ChildRequest) -> StepReport {
        for stage in &header.unloaded {
            self.stages.remove(stage);
        }
        if let Some(topology) = header.topology {
            let parent = self.parent.clone();
            let add_links = move |trigger: &str, readers| parent.add_links(trigger, readers);
            self.feedback.adopt(&Feedback::of(topology, Some(Box::new(add_links))));
        }
        let parent = self.parent.clone();
        let announce = move |number| _ = parent.send_now(&ChildEvent::Calling(number));
        self.calls
            .begin_request(header.failed_calls, header.announces_calls.then(|| Box::new(announce) as _));

        let trace = header.traced.map(|(paths, max_steps)| self.tracer.start(paths, max_steps));
        let outcome = match request {
            ChildRequest::Load(definition) => {
                self.load(header.stage, &definition).map(|()| StateRows::default())
            }
            ChildRequest::Run(command) => {
                match self.stages.get_mut(&header.stage).and_then(|stage| stage.chain.as_mut()) {
                    Some(chain) => chain.execute(&command, &mut self.parent),
                    None => Err(NOT_LOADED.into()),
                }
            }
            ChildRequest::LoadDecoder(script) => {
                self.load_decoder(header.stage, &script).map(|()| StateRows::default())
            }
            ChildRequest::Decode { topic, key, arrival, payload } => {
                let message = Message {
                    topic: &topic,
                    key: key.as_ref().map(|key| key.as_slice()),
                    arrival,
                    payload: &payload,
                };
                self.decode(header.stage, &message).map(|()| StateRows::default())
            }
        };
        let stage = self.stages.get_mut(&header.stage);
        let counts = stage.iter().flat_map(|stage| &stage.metrics).map(take_counts).collect();
        let mut chain = stage.and_then(|stage| stage.chain.as_mut());
        StepReport {
            outcome,
            counts,
            takes_rows: chain.as_ref().is_some_and(|chain| chain.takes_rows()),
            alert_changes: chain.as_deref_mut().map(Chain::take_alert_changes).unwrap_or_default(),
            traced: trace.map(|trace| trace.take()).unwrap_or_default(),
            next_due: chain.and_then(Chain::next_due),
        }
    }

    fn load(&mut self, number: u64, definition: &str) -> Result<(), String> {
        let definition: StageDefinition =
            serde_json::from_str(definition).map_err(|cause| cause.to_string())?;
        let triggers = definition.triggers();
        let metrics = Vec::from_iter(
            triggers
                .iter()
                .map(|_| TriggerMetrics { tracer: self.tracer.clone(), ..TriggerMetrics::default() }),
        );
        let names = triggers.iter().map(|trigger| trigger.name.clone());
        let context = StageContext {
            feedback: self.feedback.clone(),
            metrics: Arc::new(names.zip(metrics.clone()).collect()),
            ..StageContext::default()
        };
        self.stages.insert(
            number,
            LoadedStage { metrics, max_memory: max_memory(&definition), ..LoadedStage::default() },
        );
        self.limit_memory();
        let chain = Chain::new(definition, &context, &self.calls)?;
        if let Some(stage) = self.stages.get_mut(&number) {
            stage.chain = Some(chain);
        }
        Ok(())
    }

    fn load_decoder(&mut self, number: u64, script: &StreamScript) -> Result<(), String> {
        let max_memory = script.file.max_memory.saturating_mul(4);
        self.stages.insert(number, LoadedStage { max_memory, ..LoadedStage::default() });
        self.limit_memory();
        let decoder = Decoder::load(&script.stream, &script.file, &self.calls)?;
        self.stages.entry(number).or_default().decoder = Some(decoder);
        Ok(())
    }

    fn decode(&self, number: u64, message: &Message<'_>) -> Result<(), String> {
        let decoder = self.stages.get(&number).and_then(|stage| stage.decoder.as_ref()).ok_or(NOT_LOADED)?;
        self.parent.send(&ChildEvent::Rows(decoder.decode(message)?.into()));
        Ok(())
    }

    /// Limits the process's memory to what its stages may need. The engine and the state have limits of their
    /// own, and this one catches whatever escapes them.
    fn limit_memory(&self) {
        let wanted =
            self.stages.values().fold(BASE_MEMORY, |sum, stage| sum.saturating_add(stage.max_memory));
        let maximum = getrlimit(Resource::Data).maximum;
        let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)));
        // After an error the limit stays as it was.
        let _ = setrlimit(Resource::Data, Rlimit { current, maximum });
    }
}

/// Returns the most memory that a stage may need. This is a multiple of its limits, because saving the state
/// takes a multiple of the state's size.
fn max_memory(definition: &StageDefinition) -> u64 {
    let of_triggers = definition.triggers().iter().map(|trigger| {
        let of_script = trigger.script.as_ref().map_or(0, |script| script.max_memory);
        of_script * (u64::from(SAVE_RESTORE_FACTOR) + 4) + 4 * trigger.state.max_size.0
    });
    of_triggers.fold(0, u64::saturating_add)
}

/// Returns a trigger's metrics for a report, and resets all but the gauges.
fn take_counts(metrics: &TriggerMetrics) -> TriggerCounts {
    // The main process counts dead letters as they come.
    metrics.dead_lettered.reset();
    let counters = metrics.counters().map(|counter| {
        let count = counter.get();
        counter.reset();
        count
    });
    TriggerCounts {
        counters: counters.collect(),
        gauges: metrics.gauges().map(|gauge| gauge.get() as usize),
        warnings: metrics.warnings.take(),
        last_error: metrics.last_error.take(),
    }
}

/// The entry point of the scripts' process in tests. A test binary cannot be given our command, so its child
/// is asked to run this test.
#[test]
#[ignore = "it is the scripts' process of the other tests"]
fn script_process() {
    serve_scripts().unwrap();
}
