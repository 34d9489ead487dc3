//! Runs the afterwrite binary in a temporary folder.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Output};

use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Process, Received, Valve, WalWriter, http_client, wait_until};

pub fn afterwrite() -> Command {
    Command::new(env!("CARGO_BIN_EXE_afterwrite"))
}

/// The binary with a folder of its own, which holds its configuration, its `data_dir` and a WAL root.
pub struct Sidecar {
    process: Option<Process>,
    pub address: String,
    pub stdout: Received,
    /// While it is shut, stdout is not read.
    pub stdout_valve: Valve,
    /// For the environment of `run`.
    pub variables: Vec<(&'static str, OsString)>,
    dir: TempDir,
}

impl Sidecar {
    /// A source that reads what [`Self::wal`] writes.
    pub const WAL_SOURCE: &str = "[sources.db]\ntype = 'iotdb_wal'\ndirs = ['wal']\nstart = 'beginning'\n";

    pub fn new(config: &str) -> Self {
        let sidecar = Self {
            process: None,
            address: String::new(),
            stdout: Received::default(),
            stdout_valve: Valve::default(),
            variables: Vec::new(),
            dir: tempfile::tempdir().unwrap(),
        };
        std::fs::create_dir(sidecar.path("wal")).unwrap();
        sidecar.configure(config);
        sidecar
    }

    /// Forwards all of its WAL to the sink `out`. `more` starts within the table of the trigger `all`.
    pub fn forwarding(sink: &str, more: &str) -> Self {
        Self::new(&Self::route(Self::WAL_SOURCE, sink, more))
    }

    pub fn route(source: &str, sink: &str, more: &str) -> String {
        format!("{source}\n[sinks.out]\n{sink}\n[triggers.all]\npath = 'root'\nsinks = ['out']\n{more}")
    }

    pub fn configure(&self, config: &str) {
        let general = "data_dir = 'data'\nadmin.listen = '127.0.0.1:0'\nlog.format = 'json'";
        std::fs::write(self.path("temporary.toml"), format!("{general}\n{config}")).unwrap();
        std::fs::rename(self.path("temporary.toml"), self.path("afterwrite.toml")).unwrap();
    }

    pub fn add_script(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path("triggers")).unwrap();
        std::fs::write(self.path("triggers").join(name), text).unwrap();
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    pub fn keep_folder(&mut self) -> PathBuf {
        self.dir.disable_cleanup(true);
        self.path("")
    }

    pub fn wal(&self, node: &str) -> WalWriter {
        WalWriter::create(&self.path("wal").join(node))
    }

    /// Runs a command with this configuration to its end.
    pub fn output(&self, arguments: &[&str]) -> Output {
        afterwrite().args(arguments).arg("--config").arg(self.path("afterwrite.toml")).output().unwrap()
    }

    /// Does not wait until it is ready.
    pub fn launch(&mut self) {
        let (stdout, valve) = (self.stdout.clone(), self.stdout_valve.clone());
        let on_line = move |line: &str| {
            valve.wait_until_open();
            stdout.push(line.as_bytes());
        };
        let mut command = afterwrite();
        command.args(["run", "--config"]).arg(self.path("afterwrite.toml")).envs(self.variables.clone());
        self.process = Some(Process::start_reading(&mut command, on_line));
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.launch();
        self.wait_until_ready();
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.address = self.wait_for_log("serving /metrics")["address"].as_str().unwrap().into();
        self.wait_for_log("\"ready\"");
    }

    #[track_caller]
    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().unwrap()
    }

    #[track_caller]
    pub fn stop(&mut self) {
        assert!(self.process().end(Signal::TERM).success());
        self.process().finish_reading();
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.process().end(Signal::KILL);
        self.stdout_valve.open();
        self.process().finish_reading();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Of the latest run.
    pub fn log(&mut self) -> String {
        self.process().log()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> serde_json::Value {
        serde_json::from_str(&self.process().wait_for_log(text)).unwrap()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut reply = http_client().get(format!("http://{}{path}", self.address)).call().unwrap();
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    /// Sums the series that `selector` names: a metric less its prefix, then labels as `key=value`.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        sum(&self.get("/metrics").1, selector)
    }

    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, value: usize) {
        wait_until(&format!("{selector} to be {value}"), || self.metric(selector) == value as f64);
    }

    #[track_caller]
    pub fn wait_for_some(&self, selector: &str) {
        wait_until(&format!("{selector} to rise"), || self.metric(selector) > 0.0);
    }

    /// The two sums that the manual states. They hold whenever no point is moving.
    #[track_caller]
    pub fn assert_metrics_add_up(&self) {
        wait_until("the metrics to add up", || {
            let text = self.get("/metrics").1;
            let points = |name: &str| sum(&text, &format!("points_{name}_total"));
            let settled =
                points("delivered") + points("dead_lettered") + points("dropped") + points("handed_over");
            points("in") == points("journalled") + points("filtered")
                && points("matched") == settled + sum(&text, "queue_depth")
        });
    }

    /// Each one's id, description and payload. The process must have stopped.
    pub fn dead_letters(&self) -> Vec<(u64, serde_json::Value, String)> {
        let database = redb::Database::open(self.path("data/state.redb")).unwrap();
        let letters = TableDefinition::<u64, (&str, &[u8])>::new("dead_letters");
        let table = database.begin_read().unwrap().open_table(letters).unwrap();
        let rows = table.iter().unwrap().map(Result::unwrap).map(|(id, letter)| {
            let (description, payload) = letter.value();
            (id.value(), serde_json::from_str(description).unwrap(), String::from_utf8_lossy(payload).into())
        });
        rows.collect()
    }
}

#[track_caller]
fn sum(text: &str, selector: &str) -> f64 {
    let mut parts = selector.split(' ');
    let name = format!("afterwrite_{}", parts.next().unwrap());
    let labels: Vec<_> = parts.map(|label| label.replace('=', "=\"") + "\"").collect();
    let series = text.lines().filter(|line| {
        line.split(['{', ' ']).next() == Some(&name) && labels.iter().all(|label| line.contains(label))
    });
    let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|a, b| a + b).expect(selector)
}
