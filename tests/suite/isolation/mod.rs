//! No part takes down another.

mod cost;
mod journal;
mod memory;
mod scripts;
mod sinks;

use std::net::TcpStream;

use crate::support::*;

/// The table of a trigger with one sink.
fn trigger(name: &str, path: &str, sink: &str, more: &str) -> String {
    format!("[triggers.{name}]\npath = '{path}'\nsinks = ['{sink}']\n{more}\n")
}

fn sink(name: &str, receiver: &Receiver) -> String {
    format!("[sinks.{name}]\n{}", receiver.sink())
}

/// A sidecar that reads its own WAL folder, with these further tables.
fn with_wal(tables: &[String]) -> Sidecar {
    Sidecar::new(&format!("{}{}", Sidecar::WAL_SOURCE, tables.concat()))
}

#[test]
fn more_wal_files_than_descriptors_are_all_read() {
    let receiver = Receiver::start();
    let sidecar = Sidecar::forwarding(&receiver.sink(), "");
    let mut wal = sidecar.wal("root.sg-1");
    for time in 0..1100 {
        wal.write("root.d", time..time + 1);
        wal.roll();
    }
    let mut command = std::process::Command::new("sh");
    command.args([
        "-c",
        "ulimit -n 1024; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_afterwrite"),
        "run",
        "--config",
    ]);
    let _running = Process::start(command.arg(sidecar.path("afterwrite.toml")));
    assert_eq!(receiver.accepted.ledger(1100).duplicates(), 0);
}

#[test]
fn idle_connections_give_way_to_a_probe() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "").started();
    let idle = Vec::from_iter((0..256).map(|_| TcpStream::connect(&sidecar.address).unwrap()));
    for _ in 0..500 {
        assert_eq!(sidecar.get("/healthz").0, 200);
    }
    // No probe has waited for the idle ones to time out, since most of them are still open.
    for stream in &idle {
        stream.set_nonblocking(true).unwrap();
    }
    let is_open = |stream: &&TcpStream| {
        stream.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(idle.iter().filter(is_open).count() > 200);
}
