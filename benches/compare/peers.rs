//! Other forwarders, each set up to turn the same MQTT messages into the same requests.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use crate::support::{Process, free_port, listed, project};

pub struct Peer {
    pub name: &'static str,
    program: OsString,
    arguments: &'static str,
}

pub struct Job {
    pub broker: u16,
    pub receiver: u16,
    pub batch_messages: usize,
    /// The name of Telegraf's parser, where the configuration leaves that open.
    pub format: &'static str,
}

impl Peer {
    /// Returns the peers whose program an environment variable names.
    pub fn named() -> Vec<Self> {
        let all = [
            ("Telegraf", "TELEGRAF", "--non-strict-env-handling --config telegraf.conf"),
            ("Node-RED", "NODE_RED", "--userDir . --settings node-red.json --no-telemetry flows.json"),
            ("eKuiper", "EKUIPER", ""),
        ];
        let peer = |(name, variable, arguments)| {
            Some(Self { name, program: std::env::var_os(variable)?, arguments })
        };
        all.into_iter().filter_map(peer).collect()
    }

    /// Returns Telegraf, if it is named, set up to parse the payloads and to name devices by their topics.
    pub fn telegraf_with_parser() -> Option<Self> {
        let arguments = "--non-strict-env-handling --config telegraf-stream.conf";
        Some(Self { name: "Telegraf", program: std::env::var_os("TELEGRAF")?, arguments })
    }

    /// Returns Telegraf, if it is named, with its default batches.
    pub fn telegraf_at_defaults() -> Option<Self> {
        let arguments = "--non-strict-env-handling --config telegraf-defaults.conf";
        Some(Self { name: "Telegraf", program: std::env::var_os("TELEGRAF")?, arguments })
    }

    pub fn start(&self, dir: &Path, Job { broker, receiver, batch_messages, format }: Job) -> Process {
        let variables = [
            ("PORT", free_port().into()),
            ("BROKER", broker.into()),
            ("BATCH", batch_messages),
            ("UNDELIVERED", 10 * batch_messages),
            // Go trades memory for speed.
            ("GOGC", 400),
        ];
        let mut variables = Vec::from_iter(variables.map(|(name, value)| (name, value.to_string())));
        variables
            .extend([("FORMAT", format.into()), ("ENDPOINT", format!("http://127.0.0.1:{receiver}/in"))]);
        copy_filled_in(&project("benches/compare/peers"), dir, &variables);
        let mut command = Command::new(&self.program);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(variables).env("HOME", dir).env("KuiperBaseKey", dir);
        Process::start(command.current_dir(dir).args(self.arguments.split_whitespace()))
    }
}

/// Copies a folder of configurations, with each `${NAME}` replaced by its value.
fn copy_filled_in(from: &Path, to: &Path, variables: &[(&str, String)]) {
    std::fs::create_dir_all(to).unwrap();
    for path in listed(from) {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_filled_in(&path, &copy, variables);
            continue;
        }
        let mut text = std::fs::read_to_string(&path).unwrap();
        for (name, value) in variables {
            text = text.replace(&format!("${{{name}}}"), value);
        }
        std::fs::write(copy, text).unwrap();
    }
}
