//! Other forwarders, each set up to turn the same MQTT messages into the same requests.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use crate::support::{Process, free_port, project};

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
        for file in crate::support::listed(&project("benches/compare/peers")) {
            std::fs::copy(&file, dir.join(file.file_name().unwrap())).unwrap();
        }
        let mut command = Command::new(&self.program);
        let variables = [
            ("PORT", free_port().into()),
            ("BROKER", broker.into()),
            ("BATCH", batch_messages),
            ("UNDELIVERED", 10 * batch_messages),
            // Go trades memory for speed.
            ("GOGC", 400),
        ];
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", dir);
        command.envs(variables.map(|(name, value)| (name, value.to_string())));
        command.env("FORMAT", format).env("ENDPOINT", format!("http://127.0.0.1:{receiver}/in"));
        Process::start(command.current_dir(dir).args(self.arguments.split(' ')))
    }
}
