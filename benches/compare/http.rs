//! A WAL backlog to HTTP, beside a bare client that posts the same bodies to the same receiver.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::backlog::{Backlog, forward};
use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};
use crate::support::Sidecar;

/// As many as a trigger has queues by default.
const CONNECTIONS: usize = 8;

pub fn run(report: &mut Report) {
    let counter = Counter::start();
    let before = |backlog: Backlog, batch_size: usize| {
        (backlog.before(&counter.receiver.sink(), &format!("batch_size = {batch_size}")), backlog.points())
    };
    let run = |(sidecar, points): &mut (Sidecar, usize)| forward(sidecar, &counter, *points);
    let beside_bare = |case, ours: Run, least| {
        Row::rate(case, ours, post_bare(&counter, ours.points), Target::AtLeast(least))
    };

    let mut small_batches = before(Backlog::usual(100), 50);
    report.rounds(|| [beside_bare("WAL to HTTP, batches of 50", run(&mut small_batches), 0.5)]);
    let [mut tablets, mut rows] = [100, 1].map(|rows| before(Backlog::usual(rows), 5000));
    report.rounds(|| {
        let tablets = run(&mut tablets);
        [
            beside_bare("WAL to HTTP, batches of 5,000", tablets, 0.3),
            Row::cpu("One row a write, beside tablets", [run(&mut rows), tablets], Target::AtMost(1.5)),
        ]
    });
    for (case, rows, batch_size) in [
        ("WAL to HTTP, batches of 50", 100, 50),
        ("WAL to HTTP, batches of 5,000", 100, 5000),
        ("One row a write", 1, 5000),
    ] {
        report.growth(case, Backlog::WAYS, |factors| {
            run(&mut before(Backlog::small(rows, factors), batch_size))
        });
    }
}

/// Writes finished requests to a plain socket, so that the receiver is all that it waits for.
pub struct BareClient(TcpStream);

impl BareClient {
    pub fn connect(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub fn request(body: &[u8]) -> Vec<u8> {
        let head = "POST /in HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length";
        [format!("{head}: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
    }

    pub fn post(&mut self, request: &[u8]) {
        self.0.write_all(request).unwrap();
        let mut reply = [0; 256];
        let len = self.0.read(&mut reply).unwrap();
        assert!(reply[..len].starts_with(b"HTTP/1.1 200") && reply[..len].ends_with(b"\r\n\r\n"));
    }
}

fn post_bare(counter: &Counter, points: usize) -> Duration {
    let requests = Vec::from_iter(counter.sample().iter().map(|body| BareClient::request(body)));
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS {
            scope.spawn(|| {
                let mut client = BareClient::connect(counter.receiver.port);
                let due = requests.iter().cycle().take_while(|_| counter.points() < points);
                for request in due {
                    client.post(request);
                }
            });
        }
    });
    start.elapsed().mul_f64(points as f64 / counter.reset() as f64)
}
