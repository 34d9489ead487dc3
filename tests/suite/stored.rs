//! A `data_dir` that a release has written must open whole in every later one.

use std::path::Path;
use std::process::Command;

use crate::support::*;

const SCRIPT: &str = "function fire(point) {
  state.seen = (state.seen ?? 0) + 1;
  if (point.timestamp % 10 == 9) emit({ ...point, device: 'root.seen', value: state.seen });
}";

struct Around {
    receiver: Receiver,
    broker: Mosquitto,
    pager: Alertmanager,
    sidecar: Sidecar,
}

impl Around {
    fn new() -> Self {
        let (receiver, broker, pager) = (Receiver::start(), Mosquitto::start(), Alertmanager::start());
        let on_d = "path = 'root.d', state.expire_after = '99y'";
        let sidecar = Sidecar::new(&format!(
            "shutdown_timeout = '1s'
             sinks.pager = {{ type = 'alertmanager', endpoints = ['http://127.0.0.1:{}'] }}
             triggers.all = {{ path = 'root.d', sinks = ['out'] }}
             triggers.sums = {{ {on_d}, window.size = 15, select = 'sum(value)', into = 'root.sums.s', sinks = ['out'] }}
             triggers.seen = {{ {on_d}, script = 'seen.js', sinks = ['out'] }}
             triggers.high = {{ {on_d}, alert.when = 'value > 15', sinks = ['pager'] }}
             {}{}[sinks.out]\n{}",
            pager.port,
            Sidecar::WAL_SOURCE,
            broker.source("in", ""),
            receiver.sink()
        ));
        sidecar.add_script("seen.js", SCRIPT);
        Self { receiver, broker, pager, sidecar }
    }

    fn tar(&self, action: &str, archive: &Path) -> Command {
        let mut tar = Command::new("tar");
        tar.current_dir(self.sidecar.path("")).arg(action).arg(archive);
        tar
    }
}

#[test]
#[ignore = "adds this release's fixture"]
fn write_fixture() {
    let mut around = Around::new();
    let Around { receiver, broker, pager, sidecar } = &mut around;
    receiver.answer(|request| if request.has(":7}") { "400" } else { "200" });
    sidecar.start();
    sidecar.sql("CREATE TRIGGER by_sql AFTER INSERT ON root.d WITH ('where' = 'value % 10 = 8', 'into' = 'root.by_sql.s', 'sinks' = 'out')");
    broker.publish("in", "no JSON");
    sidecar.wait_for_metric("dead_letters", 1);
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..10);
    sidecar.wait_for_metric("points_delivered_total", 11);
    receiver.answer(|_| "503");
    wal.write("root.d", 10..20);
    pager.wait_for(1);
    sidecar.wait_for_metric("queue_depth sink=out", 13);
    sidecar.stop();
    let archive = project(concat!("tests/fixtures/stored/", env!("CARGO_PKG_VERSION"), ".tar.gz"));
    assert!(!archive.exists(), "a release's fixture is never written again");
    printed(around.tar("-czf", &archive).args(["data", "wal"]));
}

#[test]
fn each_release_s_backlog_positions_state_alerts_definitions_and_dead_letters_come_back() {
    let archives = listed(&project("tests/fixtures/stored"));
    assert!(!archives.is_empty());
    for archive in archives {
        let mut around = Around::new();
        printed(&mut around.tar("-xzf", &archive));
        let Around { receiver, pager, sidecar, .. } = &mut around;
        sidecar.start();
        assert_eq!(pager.wait_for(1)[0]["labels"]["alertname"], "high");
        assert_eq!(sidecar.metric("trigger_alerts_firing"), 1.0);
        assert_eq!(sidecar.metric("gaps_total reason=session_lost"), 1.0, "this broker is another");
        assert!(sidecar.succeeds(&["dead-letters", "show", "1"]).contains("payload: no JSON"));
        assert!(sidecar.succeeds(&["dead-letters", "show", "2"]).contains(r#""timestamp":7,"#));

        sidecar.wal("root.sg-2").write("root.d", 20..30);
        let mut expected = Vec::from_iter((10..30).map(|time| point("root.d", "s", time, time)));
        expected.extend([(0, 105), (15, 330)].map(|(time, sum)| point("root.sums", "s", time, sum)));
        expected.extend([(19, 20.0), (29, 30.0)].map(|(time, seen)| point("root.seen", "s", time, seen)));
        expected.extend([18, 28].map(|time| point("root.by_sql", "s", time, time)));
        receiver.accepted.wait_for(expected.len());
        assert_eq!(sidecar.metric("points_in_total"), 10.0, "the old log is not read again");
        sidecar.stop();
        assert_same_points(&receiver.accepted.points(), &expected);
    }
}
