//! Manages a running sidecar, through its commands and through its API.

use std::process::{Command, Output};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;

use super::{Process, Sidecar, afterwrite, http_client, wait_until};

/// All that a command printed.
pub fn said(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

/// A query that runs.
pub struct Watching {
    pub process: Process,
    rows: Arc<Mutex<Vec<Value>>>,
}

impl Watching {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut watching = Self::of_json(command);
        watching.process.wait_for_log("Watching");
        watching
    }

    /// Collects the lines of JSON that any command prints.
    pub fn of_json(command: &mut Command) -> Self {
        let rows = Arc::new(Mutex::new(Vec::new()));
        let shared = rows.clone();
        let process = Process::start_reading(command, move |line| {
            shared.lock().push(serde_json::from_str(line).unwrap());
        });
        Self { process, rows }
    }

    #[track_caller]
    pub fn wait_for(&self, count: usize) -> Vec<Value> {
        wait_until(&format!("{count} rows"), || self.rows.lock().len() >= count);
        self.rows.lock().clone()
    }
}

impl Sidecar {
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = afterwrite();
        command.args(arguments).env("AFTERWRITE_URL", format!("http://{}", self.address));
        command
    }

    #[track_caller]
    pub fn succeeds(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", said(&output));
        said(&output)
    }

    #[track_caller]
    pub fn fails(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{arguments:?}: {}", said(&output));
        said(&output)
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.succeeds(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn sql(&self, statement: &str) -> String {
        self.succeeds(&["sql", statement])
    }

    /// The row of a SHOW or EXPLAIN that has this name, or null.
    #[track_caller]
    pub fn row(&self, statement: &str, name: &str) -> Value {
        let reply = self.json(&["sql", statement]);
        reply["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn trigger(&self, name: &str) -> Value {
        self.row("SHOW TRIGGERS", name)
    }

    #[track_caller]
    pub fn watch(&self, statement: &str) -> Watching {
        Watching::start(&mut self.command(&["query", statement]))
    }

    /// A GET if the body is null. It does not wait for the end of an answer in lines.
    pub fn api(&self, route: &str, headers: &[(&str, &str)], body: &Value) -> (u16, String) {
        let request = ureq::http::Request::builder().uri(format!("http://{}/api/v1/{route}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let reply = match body {
            Value::Null => http_client().run(request.body(()).unwrap()),
            _ if headers.iter().any(|(name, _)| *name == "content-type") => {
                http_client().run(request.method("POST").body(body.to_string()).unwrap())
            }
            _ => http_client().run(
                request
                    .method("POST")
                    .header("content-type", "application/json")
                    .body(body.to_string())
                    .unwrap(),
            ),
        };
        let mut reply = reply.unwrap();
        let is_endless = reply.headers()["content-type"] == "application/x-ndjson";
        (
            reply.status().as_u16(),
            if is_endless { String::new() } else { reply.body_mut().read_to_string().unwrap() },
        )
    }

    /// Returns whether the configuration was taken.
    #[track_caller]
    pub fn try_reload(&mut self, config: &str) -> bool {
        let before = self.metric("reloads_total");
        self.configure(config);
        self.process().signal(Signal::HUP);
        wait_until("a reload", || self.metric("reloads_total") > before);
        self.metric("config_last_reload_successful") == 1.0
    }

    #[track_caller]
    pub fn reload(&mut self, config: &str) {
        assert!(self.try_reload(config));
    }
}
