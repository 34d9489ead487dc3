//! Starts the process that a thread's scripts run in, and passes requests to it.

use std::cell::RefCell;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::logs::LogLine;
use super::protocol::{self, ChildEvent, ChildRequest, MessageHeader, OutputRecord, StepReport};
use crate::trace::Tracer;
use crate::trigger::StageContext;
use crate::trigger::feedback::Graph;
use crate::trigger::script::Fatal;

/// The hidden command that makes the program a scripts' process.
pub const SCRIPT_PROCESS_COMMAND: &str = "script-process";
#[cfg(not(test))]
const ARGUMENTS: &[&str] = &[SCRIPT_PROCESS_COMMAND];
#[cfg(test)]
const ARGUMENTS: &[&str] = &["--ignored", "--exact", "trigger::process::server::script_process"];
/// The path of the running program. Unlike the path that it was started by, this one still leads to the
/// running version after an upgrade.
const OWN_PROGRAM: &str = "/proc/self/exe";
/// The environment variables that the child gets. Others are withheld, since they can hold secrets.
const INHERITED_VARIABLES: [&str; 3] = ["TZ", "TZDIR", "LD_LIBRARY_PATH"];
/// How soon an abort is noticed.
const ABORT_POLL: Duration = Duration::from_millis(50);

thread_local! {
    /// The process that this thread's stages share.
    static OF_THIS_THREAD: RefCell<Weak<RefCell<ScriptProcess>>> = RefCell::default();
}

/// The child process that runs one thread's scripts. The child starts with the first request, and again after
/// it has ended. Dropping this value kills it.
#[derive(Default)]
pub struct ScriptProcess {
    running: Option<RunningChild>,
    /// How often the child has ended. A stage that was loaded before then is gone.
    pub(super) ends: u64,
    /// The number that was given to the newest stage.
    last_stage: u64,
    /// The stages that the child is told to drop with the next request.
    unloaded: Vec<u64>,
}

/// A child that has been started, with the socket to it.
struct RunningChild {
    child: Child,
    socket: BufReader<ChildSocket>,
    /// The feedback graph that was last sent to the child.
    graph: Option<Arc<Graph>>,
}

impl Drop for RunningChild {
    fn drop(&mut self) {
        // Killing fails only if the child has ended already.
        let _ = self.child.kill();
        // Reap the child.
        let _ = self.child.wait();
    }
}

/// A request for one stage, with the calls that have ended a process so far.
pub(super) struct ChildStep {
    pub request: ChildRequest,
    pub failed_calls: Vec<(u64, Fatal)>,
}

impl From<ChildRequest> for ChildStep {
    fn from(request: ChildRequest) -> Self {
        Self { request, failed_calls: Vec::new() }
    }
}

/// An output or a log line that a request produces before its report.
pub(super) enum ChildEffect {
    /// An output, with the length of its message in bytes.
    Output(OutputRecord, usize),
    Log(LogLine),
    /// The JSON that a stream's script has made of a message.
    Rows(Vec<u8>),
}

/// Why the child ended before it had finished a request.
pub(super) enum ChildEnded {
    /// The call that was to blame is now among the step's `failed_calls`.
    ByACall,
    /// No call is known to be to blame. The text says how the child ended.
    Unexplained(String),
}

impl ScriptProcess {
    /// Returns the process that all stages of this thread share, which lives for as long as any of them holds
    /// it.
    pub fn for_this_thread() -> Rc<RefCell<Self>> {
        OF_THIS_THREAD.with_borrow_mut(|shared| {
            let process = shared.upgrade().unwrap_or_default();
            *shared = Rc::downgrade(&process);
            process
        })
    }

    /// Returns the number for a new stage.
    pub(super) fn add_stage(&mut self) -> u64 {
        self.last_stage += 1;
        self.last_stage
    }

    /// Has the child drop a stage with the next request.
    pub(super) fn remove_stage(&mut self, stage: u64) {
        self.unloaded.push(stage);
    }

    /// Runs one step in the child, which is started if necessary, and passes the step's effects to `take`.
    ///
    /// With `announces_calls` the step is slower, but a crash can be blamed on a call.
    pub(super) fn run(
        &mut self,
        stage: u64,
        step: &mut ChildStep,
        announces_calls: bool,
        context: &StageContext,
        take: &mut dyn FnMut(ChildEffect),
    ) -> Result<StepReport, ChildEnded> {
        let mut running = match self.running.take() {
            Some(running) => running,
            None => RunningChild::start().map_err(|cause| {
                ChildEnded::Unexplained(format!("the process cannot be started: {cause}"))
            })?,
        };
        let graph = context.feedback.graph();
        let is_known = running.graph.as_ref().is_some_and(|known| Arc::ptr_eq(known, &graph));
        running.graph = Some(graph.clone());
        let header = MessageHeader {
            stage,
            unloaded: std::mem::take(&mut self.unloaded),
            topology: (!is_known).then(|| graph.topology()),
            failed_calls: step.failed_calls.clone(),
            announces_calls,
            traced: context.tracer().and_then(Tracer::paths),
        };
        running.socket.get_mut().abort = context.abort.clone();
        let mut suspect = None;
        if let Ok(report) = running.exchange(&(header, &step.request), &graph, &mut suspect, take) {
            self.running = Some(running);
            return Ok(report);
        }
        self.ends += 1;
        // A call that is already known to fail was not run, and so cannot be to blame.
        if let Some((call, fatal)) = suspect
            && step.failed_calls.iter().all(|(failed, _)| *failed != call)
        {
            step.failed_calls.push((call, fatal));
            return Err(ChildEnded::ByACall);
        }
        Err(ChildEnded::Unexplained(running.end()))
    }
}

impl RunningChild {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ABORT_POLL))?;
        ours.set_write_timeout(Some(ABORT_POLL))?;
        let name = std::env::args_os().next().unwrap_or_default();
        // A chroot may have no /proc.
        let program =
            if Path::new(OWN_PROGRAM).exists() { PathBuf::from(OWN_PROGRAM) } else { name.clone().into() };
        let variables =
            INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let child = Command::new(program)
            .arg0(name)
            .args(ARGUMENTS)
            .env_clear()
            .envs(variables)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C is for the main process, which still needs its scripts to stop in order.
            .process_group(0)
            .spawn()?;
        let socket = BufReader::new(ChildSocket { stream: ours, abort: CancellationToken::new() });
        Ok(Self { child, socket, graph: None })
    }

    /// Sends a request, and handles the child's events until its report comes. After an error, `suspect` is
    /// the call that was running, if that is known.
    fn exchange(
        &mut self,
        message: &(MessageHeader, &ChildRequest),
        graph: &Graph,
        suspect: &mut Option<(u64, Fatal)>,
        take: &mut dyn FnMut(ChildEffect),
    ) -> io::Result<StepReport> {
        protocol::write(self.socket.get_mut(), message)?;
        loop {
            match protocol::read(&mut self.socket)? {
                (ChildEvent::Output(output), len) => take(ChildEffect::Output(output, len)),
                (ChildEvent::Log(line), _) => take(ChildEffect::Log(line)),
                (ChildEvent::Rows(json), _) => take(ChildEffect::Rows(json.into_vec())),
                (ChildEvent::Link(trigger, readers), _) => {
                    let answer = graph.link_all(&trigger, readers.into_iter());
                    protocol::write(self.socket.get_mut(), &answer)?;
                }
                (ChildEvent::Calling(call), _) => *suspect = Some((call, Fatal::Crashed)),
                (ChildEvent::Overran(call), _) => {
                    *suspect = Some((call, Fatal::Overran));
                    return Err(io::ErrorKind::TimedOut.into());
                }
                (ChildEvent::Done(report), _) => return Ok(report),
            }
        }
    }

    /// Kills the child if it still runs, and describes how it has ended.
    fn end(mut self) -> String {
        // Killing fails only if the child has ended already.
        let _ = self.child.kill();
        match self.child.wait() {
            Ok(status) => format!("the process has ended with {status}"),
            Err(cause) => cause.to_string(),
        }
    }
}

/// The socket to the child. Reads and writes wait for as long as it takes, but fail after an abort.
struct ChildSocket {
    stream: UnixStream,
    abort: CancellationToken,
}

impl ChildSocket {
    /// Repeats an operation each time it times out, until it is done or the abort comes.
    fn retry_until_aborted<T>(
        &mut self,
        mut attempt: impl FnMut(&mut UnixStream) -> io::Result<T>,
    ) -> io::Result<T> {
        while !self.abort.is_cancelled() {
            match attempt(&mut self.stream) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        Err(io::ErrorKind::ConnectionAborted.into())
    }
}

impl Read for ChildSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_until_aborted(|stream| stream.read(buffer))
    }
}

impl Write for ChildSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_until_aborted(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
