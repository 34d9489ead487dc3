//! The real binary, real servers, and what stands between them. Everything stops when it is dropped.

mod alertmanager;
mod api;
mod cassandra;
mod certificates;
mod gate;
mod iotdb;
mod iotdb_client;
mod iotdb_rows;
mod jvm;
mod kafka;
mod mosquitto;
mod points;
mod process;
mod publisher;
mod receiver;
mod sidecar;
mod wal_writer;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use alertmanager::Alertmanager;
pub use api::{Watching, said};
pub use cassandra::Cassandra;
pub use certificates::Certificates;
pub use gate::{Gate, Valve};
pub use iotdb::{DataNode, Iotdb};
pub use iotdb_client::IotdbSession;
pub use jvm::block_on;
pub use kafka::Kafka;
pub use mosquitto::Mosquitto;
pub use points::{Ledger, Point, Received, assert_same_points, point, wait_for_same_points};
#[allow(unused_imports, reason = "for the benchmarks")]
pub use process::io_of;
pub use process::{Process, printed};
pub use publisher::Publisher;
pub use receiver::{Receiver, Request};
pub use sidecar::{Sidecar, afterwrite};
pub use wal_writer::WalWriter;

pub const RELEASES: [&str; 5] = ["1.3.2-pre", "1.3.4-pre", "2.0.10", "2.0.11-pre", "2.0.12-repair"];
const DEADLINE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

/// From below the ephemeral range, so that no outgoing connection takes it before its server starts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let first = std::process::id() % 12 * 1000;
    let mut ports =
        std::iter::repeat_with(|| (20_000 + (first + TAKEN.fetch_add(1, Relaxed)) % 12_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// A number from the environment.
pub fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |number| number.parse().expect(variable))
}

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folder that `variable` names, or else the one that `scripts/install-servers` has filled.
pub fn installed(variable: &str, name: &str) -> PathBuf {
    let read = |name| std::env::var_os(name).map(PathBuf::from);
    let caches = read("XDG_CACHE_HOME").unwrap_or_else(|| read("HOME").unwrap().join(".cache"));
    let cache = read("AFTERWRITE_TEST_CACHE").unwrap_or(caches.join("afterwrite-tests"));
    let dir = read(variable).unwrap_or(cache.join(name));
    assert!(dir.is_dir(), "{name} is not in {}; run scripts/install-servers", dir.display());
    dir
}

/// Returns the command that runs Python code with the outside clients, and with `PORT` set.
pub fn python(port: u16, code: &str) -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.env("PYTHONPATH", installed("PYTHON_CLIENTS", "python-clients-2"));
    command.args(["-u", "-c", &format!("PORT = {port}\n{code}")]);
    command
}

pub fn fixture(release: &str, path: &str) -> PathBuf {
    project(&format!("tests/fixtures/iotdb-{release}/{path}"))
}

/// The points that the client wrote into a fixture's server.
pub fn written(release: &str) -> Vec<Point> {
    let file = std::fs::File::open(fixture(release, "written.jsonl.gz")).unwrap();
    Point::from_lines(&std::io::read_to_string(flate2::read::GzDecoder::new(file)).unwrap())
}

pub fn listed(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Takes any status as an answer, and no proxy from the environment.
pub fn http_client() -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(DEADLINE)).build().into()
}
