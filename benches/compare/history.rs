//! A backfill beside a bare client's query, and the native sink beside a bare client's inserts and the REST sink.

use std::time::{Duration, Instant};

use crate::backlog::{self, Backlog};
use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};
use crate::support::{DataNode, Iotdb, Sidecar};

const USUAL_WAL: &str = "wal_mode=ASYNC\nwal_async_mode_fsync_delay_in_ms=3
wal_buffer_size_in_byte=33554432\nwal_file_size_threshold_in_byte=31457280";
/// The sink and the bare client have this many requests in flight, each with this many tablets of 1,000 points.
const SESSIONS: usize = 2;
const TABLETS_A_REQUEST: usize = 10;
const ROWS: usize = 100;
const MAX_MEBIBYTES: f64 = 128.0;

pub fn run(report: &mut Report) {
    let iotdb = Iotdb::start(1, USUAL_WAL);
    report.growth("Backfill to HTTP", Backlog::WAYS, |factors| {
        let (history, counter) = (Backlog::small(ROWS, factors), Counter::start());
        backlog::forward(&mut with_history(&iotdb.nodes[0], history, &counter), &counter, history.points())
    });
    backfill(report, &iotdb.nodes[0]);
    let (usual, node) = (Backlog::usual(ROWS), &iotdb.nodes[0]);
    let native = DataNode::native_sink_at(node.rpc_port);
    // These runs also warm the JVM up.
    report.growth("IoTDB sink, native", Backlog::WAYS, |factors| {
        write(node, &native, Backlog::small(ROWS, factors))
    });
    report.rounds(|| {
        let bare = insert_bare(node, usual);
        [Row::rate("IoTDB sink, native", write(node, &native, usual), bare, Target::AtLeast(0.7))]
    });
    drop(iotdb);

    let quarter = Backlog { length: usual.length / 4, ..usual };

    let iotdb = Iotdb::with_rest(USUAL_WAL);
    let node = &iotdb.nodes[0];
    let native = DataNode::native_sink_at(node.rpc_port);
    report.rounds(|| {
        let by_rest = write(node, &node.sink(), quarter).time;
        [Row::rate("The same, beside the REST sink", write(node, &native, quarter), by_rest, Target::None)]
    });
}

/// Fills the database, and returns a sidecar that will backfill from it. The journal has a tenth of the bytes that
/// the history takes in it.
fn with_history(node: &DataNode, history: Backlog, counter: &Counter) -> Sidecar {
    insert_bare(node, history);
    node.sql("flush");
    let source = node.healing_source() + "start = 'history'";
    let route = Sidecar::route(&source, &counter.receiver.sink(), "batch_size = 5000");
    Sidecar::new(&format!("journal.max_size = '{}B'\n{route}", history.points() * 8 / 10))
}

fn backfill(report: &mut Report, node: &DataNode) {
    let (history, counter) = (Backlog::usual(ROWS), Counter::start());
    let mut sidecar = with_history(node, history, &counter);
    let query_bare = || {
        let (start, mut session) = (Instant::now(), node.session().unwrap());
        for device in 0..history.devices {
            let len = session.fetch_all(&format!("select * from root.plant.d{device}")).unwrap();
            assert!(len > 8 * history.measurements * history.length);
        }
        start.elapsed()
    };
    // The first run warms the JVM up.
    query_bare();
    report.rounds(|| {
        let bare = query_bare();
        let run = backlog::forward(&mut sidecar, &counter, history.points());
        let memory = [run.mebibytes(), MAX_MEBIBYTES];
        [
            Row::rate("Backfill to HTTP", run, bare, Target::AtLeast(0.5)),
            Row::new("Backfill: memory, beside its limit", "MiB", memory, Target::AtMost(1.0)),
        ]
    });
}

/// Makes the database anew, with its regions and series and one row for each device.
fn empty(node: &DataNode, backlog: Backlog) {
    // At first there is no such database.
    let _ = node.session().unwrap().execute("delete database root.plant");
    for device in 0..backlog.devices {
        let names = Vec::from_iter((0..backlog.measurements).map(|number| format!("s{number}"))).join(",");
        let values = vec!["0.5"; backlog.measurements].join(",");
        node.sql(&format!("insert into root.plant.d{device}(time,{names}) values (1767225600000,{values})"));
    }
}

/// Has a sink write a backlog into an empty database.
fn write(node: &DataNode, sink: &str, backlog: Backlog) -> Run {
    empty(node, backlog);
    let batch_size = TABLETS_A_REQUEST * ROWS * backlog.measurements;
    let settings = format!("queue_number = {SESSIONS}\nbatch_size = {batch_size}");
    let mut sidecar = backlog.before(&format!("{sink}feeds = []"), &settings);
    backlog::run_until(&mut sidecar, "points_delivered_total", backlog.points())
}

/// Sends finished tablets of the same shape into an empty database.
fn insert_bare(node: &DataNode, backlog: Backlog) -> Duration {
    empty(node, backlog);
    let names = Vec::from_iter((0..backlog.measurements).map(|number| format!("s{number}")));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tablets: [Vec<_>; SESSIONS] = std::array::from_fn(|_| Vec::new());
    for write in 0..backlog.devices * backlog.length / ROWS {
        let first_time = 1_767_225_600_000 + (write / backlog.devices * ROWS) as i64;
        let times = (first_time..).take(ROWS).flat_map(i64::to_be_bytes).collect();
        let values = (0..ROWS * names.len()).flat_map(|_| (f64::from(rng.u16(..)) / 100.0).to_be_bytes());
        tablets[write % SESSIONS].push((
            format!("root.plant.d{}", write % backlog.devices),
            times,
            values.collect(),
        ));
    }
    let start = Instant::now();
    std::thread::scope(|scope| {
        for own in &tablets {
            scope.spawn(|| {
                let mut session = node.session().unwrap();
                for request in own.chunks(TABLETS_A_REQUEST) {
                    session.insert_doubles(&names, request).unwrap();
                }
            });
        }
    });
    start.elapsed()
}
