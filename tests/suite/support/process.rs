//! Runs a child process, and reads its output and its use of resources.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use super::wait_until;

/// A child whose stderr is collected, and shown if the test fails.
pub struct Process {
    child: Child,
    name: String,
    log: Arc<Mutex<String>>,
    readers: Vec<JoinHandle<()>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::start_reading(command, |_| {})
    }

    /// `on_line` gets each whole line of stdout.
    pub fn start_reading(command: &mut Command, on_line: impl FnMut(&str) + Send + 'static) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            child.unwrap_or_else(|cause| panic!("cannot run {name} ({cause}); run scripts/install-servers"));
        let log = Arc::new(Mutex::new(String::new()));
        let shared = log.clone();
        let readers = vec![
            read_lines(child.stdout.take().unwrap(), on_line),
            read_lines(child.stderr.take().unwrap(), move |line| shared.lock().extend([line, "\n"])),
        ];
        Self { child, name, log, readers }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// In bytes: `VmRSS` for now, or `VmHWM` for the peak.
    pub fn memory(&self, key: &str) -> u64 {
        memory_of(&self.id().to_string(), key)
    }

    /// Returns a counter of its input and output, such as `write_bytes` for the disk or `syscr` for calls to read.
    pub fn io(&self, key: &str) -> u64 {
        io_of(&self.id().to_string(), key)
    }

    /// Their process ids.
    pub fn children(&self) -> Vec<String> {
        let threads = super::listed(format!("/proc/{}/task", self.id()).as_ref());
        let lists = threads.iter().filter_map(|thread| std::fs::read_to_string(thread.join("children")).ok());
        lists.collect::<String>().split_whitespace().map(String::from).collect()
    }

    /// The sum of the peaks, in bytes.
    pub fn peak_memory_with_children(&self) -> u64 {
        self.memory("VmHWM") + self.children().iter().map(|id| memory_of(id, "VmHWM")).sum::<u64>()
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu_time_with_children(&self) -> Duration {
        self.children().iter().chain([&self.id().to_string()]).map(|id| cpu_time_of(id)).sum()
    }

    pub fn log(&self) -> String {
        self.log.lock().clone()
    }

    /// Returns the first line that has `text`.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> String {
        wait_until(&format!("{} to log {text:?}", self.name), || {
            self.assert_running();
            self.log.lock().contains(text)
        });
        self.log.lock().lines().find(|line| line.contains(text)).unwrap().into()
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.status(), None, "{} has ended", self.name);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Does not wait for the output to be read.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.assert_running();
        self.signal(signal);
        wait_until(&format!("{} to end", self.name), || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn finish_reading(&mut self) {
        for reader in self.readers.drain(..) {
            reader.join().unwrap();
        }
    }
}

/// The process's own count has ticks of 10 ms. Its threads count nanoseconds, but are forgotten once they end.
fn cpu_time_of(process: &str) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let user_and_system = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    let by_ticks =
        Duration::from_millis(user_and_system.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum());
    let of_threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().filter_map(|thread| {
        let times = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse::<u64>().ok()
    });
    by_ticks.max(Duration::from_nanos(of_threads.sum()))
}

pub fn io_of(process: &str, key: &str) -> u64 {
    let counters = std::fs::read_to_string(format!("/proc/{process}/io")).unwrap();
    counters.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": ")).unwrap().parse().unwrap()
}

fn memory_of(process: &str, key: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// Runs it to its end, which must be a success, and returns its stdout.
#[track_caller]
pub fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", super::said(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn read_lines(
    pipe: impl Read + Send + 'static,
    mut on_line: impl FnMut(&str) + Send + 'static,
) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
        while pipe.read_line(&mut line).is_ok() && line.pop() == Some('\n') {
            on_line(&line);
            line.clear();
        }
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
