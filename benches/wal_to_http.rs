//! Forwards a WAL backlog to HTTP, beside a bare client that posts the same bodies to the same receiver.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

mod backlog;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use backlog::support::Sidecar;
use backlog::{Backlog, Comparison, Counter};

/// As many as a trigger has queues by default.
const CONNECTIONS: usize = 8;

fn main() {
    Comparison::heading("Bare client");
    for (rows, batch_size) in [(100, 1000), (1, 1000), (100, 50)] {
        compare(Backlog::usual(rows), batch_size);
    }
}

fn compare(backlog: Backlog, batch_size: usize) {
    let ((counter, receiver), points) = (Counter::with_receiver(), backlog.points());
    let mut sidecar = Sidecar::forwarding(&receiver.sink(), &format!("batch_size = {batch_size}"));
    backlog.write(&sidecar);
    let run = backlog::run(&mut sidecar, &counter, points);
    let bare = post_bare(receiver.port, &counter, points);
    let case = format!("Rows a write: {}, `batch_size`: {batch_size}", backlog.rows_a_write);
    Comparison { case, points, run, bare }.print();
}

/// Writes finished requests to plain sockets, so that the receiver is all that it waits for.
fn post_bare(port: u16, counter: &Counter, points: usize) -> Duration {
    let request = |body: &Vec<u8>| {
        [format!("POST /in HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
    };
    let requests: Vec<_> = counter.sample.lock().iter().map(request).collect();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS {
            scope.spawn(|| {
                let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 256]);
                stream.set_nodelay(true).unwrap();
                for request in requests.iter().cycle().take_while(|_| counter.points.load(SeqCst) < points) {
                    stream.write_all(request).unwrap();
                    let len = stream.read(&mut reply).unwrap();
                    assert!(reply[..len].starts_with(b"HTTP/1.1 200") && reply[..len].ends_with(b"\r\n\r\n"));
                }
            });
        }
    });
    start.elapsed()
}
