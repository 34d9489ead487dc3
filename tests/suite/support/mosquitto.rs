//! Runs a real Mosquitto broker, with clients that publish and subscribe.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Certificates, Process, Received, free_port, wait_until};

/// A broker, which the tests reach with Mosquitto's own clients.
pub struct Mosquitto {
    pub port: u16,
    pub process: Process,
    subscribers: Vec<Process>,
    dir: TempDir,
}

/// The messages that a subscriber has received.
#[derive(Clone, Default)]
pub struct Subscription {
    pub received: Received,
    /// Each message's QoS, retain flag and topic, such as `2 0 a/b`.
    pub envelopes: Arc<Mutex<Vec<String>>>,
}

impl Mosquitto {
    pub const PASSWORD: &str = "hunter2";

    pub fn start() -> Self {
        Self::with("")
    }

    pub fn with(settings: &str) -> Self {
        Self::in_dir(tempfile::tempdir().unwrap(), settings)
    }

    /// Also returns a second port, which demands TLS, a client's certificate, and the login of `app`.
    pub fn guarded(certificates: &Certificates) -> (Self, u16) {
        let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
        let passwords = dir.path().join("passwords");
        let made = Command::new("mosquitto_passwd")
            .args(["-c", "-b"])
            .arg(&passwords)
            .args(["app", Self::PASSWORD])
            .status();
        assert!(made.expect("mosquitto_passwd; run scripts/install-servers").success());
        let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(|name| certificates.path(name));
        let settings = format!(
            "listener {port} 127.0.0.1\nallow_anonymous false\npassword_file {}\n\
             cafile {ca}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true",
            passwords.display()
        );
        (Self::in_dir(dir, &settings), port)
    }

    fn in_dir(dir: TempDir, settings: &str) -> Self {
        let port = free_port();
        let logs = ["error", "warning", "notice", "information", "subscribe"]
            .map(|kind| format!("log_type {kind}\n"));
        // As root it would change to a user who cannot read our files. By default it drops messages
        // for a subscriber that is 1,000 behind.
        let config = format!(
            "per_listener_settings true\nuser root\nmax_queued_messages 0\nset_tcp_nodelay true\nlog_dest stderr\n{}\
             listener {port} 127.0.0.1\nallow_anonymous true\n{settings}\n",
            logs.concat()
        );
        std::fs::write(dir.path().join("mosquitto.conf"), config).unwrap();
        Self { port, process: Self::launch(&dir), subscribers: Vec::new(), dir }
    }

    fn launch(dir: &TempDir) -> Process {
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new("mosquitto");
        let mut process =
            Process::start(command.env("PATH", path).current_dir(dir).args(["-c", "mosquitto.conf"]));
        process.wait_for_log(" running");
        process
    }

    pub fn stop(&mut self) {
        self.process.end(Signal::TERM);
    }

    pub fn start_again(&mut self) {
        self.process = Self::launch(&self.dir);
    }

    pub fn url(&self) -> String {
        format!("url = 'mqtt://127.0.0.1:{}'\n", self.port)
    }

    /// The table of the source `in`.
    pub fn source(&self, topic: &str, more: &str) -> String {
        format!("[sources.in]\ntype = 'mqtt'\n{}topics = ['{topic}']\n{more}\n", self.url())
    }

    /// The body of a sink's table.
    pub fn sink(&self, topic: &str) -> String {
        format!("type = 'mqtt'\n{}topic = '{topic}'\n", self.url())
    }

    fn client(&self, program: &str, topic: &str, qos: &str) -> Command {
        let mut command = Command::new(program);
        command.args(["-h", "127.0.0.1", "-p", &self.port.to_string(), "-t", topic, "-q", qos]);
        command
    }

    /// Returns once the broker has acknowledged it.
    pub fn publish(&self, topic: &str, payload: &str) {
        self.publish_with(topic, if payload.is_empty() { &["-n"] } else { &["-s"] }, payload);
    }

    pub fn publish_with(&self, topic: &str, options: &[&str], input: &str) {
        let mut client =
            self.client("mosquitto_pub", topic, "1").args(options).stdin(Stdio::piped()).spawn().unwrap();
        client.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        assert!(client.wait().unwrap().success());
    }

    pub fn subscribe(&mut self, filter: &str) -> Subscription {
        let subscription = Subscription::default();
        let (shared, id) = (subscription.clone(), format!("subscriber-{}", self.subscribers.len()));
        let mut command = self.client("mosquitto_sub", filter, "2");
        self.subscribers.push(Process::start_reading(
            command.args(["-i", &id, "-F", "%q %r %t\t%p"]),
            move |line| {
                let (envelope, payload) = line.split_once('\t').unwrap();
                shared.envelopes.lock().push(envelope.into());
                shared.received.push(payload.as_bytes());
            },
        ));
        self.process.wait_for_log(&format!("{id} 2 {filter}"));
        subscription
    }

    /// The payload of a topic's retained message, in any shape.
    pub fn retained(&self, topic: &str) -> String {
        super::printed(self.client("mosquitto_sub", topic, "1").args(["-N", "-C", "1", "-W", "60"]))
    }

    pub fn count_in_log(&self, text: &str) -> usize {
        self.process.log().matches(text).count()
    }

    #[track_caller]
    pub fn wait_for_count_in_log(&self, text: &str, count: usize) {
        wait_until(&format!("{count} times {text:?}"), || self.count_in_log(text) >= count);
    }
}
