//! Finding out what became of a point: traces, a trigger's outputs, firing alerts and the verdict.

use serde_json::{Value, json};

use crate::support::*;

/// A trace that runs. Each of its lines is `STEP SERIES TIMESTAMP TRIGGER: TEXT`, or a warning.
struct Tracing(Watching);

impl Tracing {
    fn start(sidecar: &Sidecar, path: &str, token: Option<&str>) -> Self {
        let mut command = sidecar.command(&["trace", path, "--json"]);
        let tracing = Self(Watching::of_json(command.envs(token.map(|token| ("AFTERWRITE_TOKEN", token)))));
        tracing.0.wait_for(1);
        tracing
    }

    fn lines(&self) -> Vec<String> {
        self.0.wait_for(0).iter().map(spelt).collect()
    }

    #[track_caller]
    fn wait_for(&self, text: &str) {
        wait_until(&format!("a line with {text}"), || self.lines().iter().any(|line| line.contains(text)));
    }

    /// The kinds of the steps that a point or a window has taken so far.
    fn steps_of(&self, point: &str) -> String {
        steps_of(&self.lines(), point)
    }
}

fn spelt(line: &Value) -> String {
    let Some(step) = line.get("step") else { return line.to_string() };
    let [kind, series, trigger, text] =
        ["step", "series", "trigger", "text"].map(|key| step[key].as_str().unwrap_or_default());
    format!("{kind} {series} {} {trigger}: {text}", step["timestamp"])
}

fn steps_of(lines: &[String], point: &str) -> String {
    let steps = lines
        .iter()
        .filter_map(|line| line.split_once(&format!(" {point} ")).filter(|(kind, _)| !kind.contains(' ')));
    Vec::from_iter(steps.map(|(kind, _)| kind)).join(" ")
}

fn past(sidecar: &Sidecar, path: &str) -> Vec<String> {
    let printed = sidecar.succeeds(&["trace", path, "--from", "1h", "--json"]);
    printed.lines().map(|line| spelt(&serde_json::from_str(line).unwrap())).collect()
}

#[test]
fn a_forwarded_point_is_followed_to_its_end_live_and_in_the_past() {
    let receiver = Receiver::start();
    let mut sidecar =
        Sidecar::forwarding(&receiver.sink(), "exclude = 'root.test'\nbatch_size = 1").started();
    let (trace, mut wal) = (Tracing::start(&sidecar, "root", None), sidecar.wal("root.sg-1"));
    receiver.answer(|request| if request.has(":2}") { "400" } else { "200" });
    wal.write("root.test.d", 0..1);
    wal.write("root.d", 1..4);
    trace.wait_for("delivered root.d.s 3");
    assert_eq!(trace.steps_of("root.d.s 1"), "read matched queued delivered");
    assert_eq!(trace.steps_of("root.d.s 2"), "read matched queued refused");
    trace.wait_for("is now the dead letter 1: http://127.0.0.1");
    trace.wait_for("unmatched root.test.d.s 0 all: the trigger's `exclude`");

    receiver.answer(|_| "503");
    wal.write("root.d", 4..5);
    trace.wait_for("The sink out is down");
    let lines = past(&sidecar, "root.d");
    let ends = [1, 2, 4].map(|time| steps_of(&lines, &format!("root.d.s {time}")));
    assert_eq!(ends, ["read matched delivered", "read matched refused", "read matched waiting"]);
    receiver.answer(|_| "200");
    trace.wait_for("delivered root.d.s 4");
    assert_eq!(trace.steps_of("root.d.s 4"), "read matched queued failed delivered");

    // The journal keeps the point, but the stopped trigger must not seem to have delivered it.
    sidecar.sql("STOP TRIGGER all");
    wal.write("root.d", 5..6);
    trace.wait_for("unmatched root.d.s 5 all: the trigger is stopped");
    sidecar.sql("START TRIGGER all");
    wal.write("root.d", 6..7);
    trace.wait_for("delivered root.d.s 6");
    sidecar.restart();
    let lines = past(&sidecar, "root.d");
    assert_eq!(steps_of(&lines, "root.d.s 5"), "read matched unmatched");
    assert_eq!(steps_of(&lines, "root.d.s 6"), "read matched delivered");
}

#[test]
fn filters_windows_groups_alerts_and_scripts_give_their_verdicts() {
    let triggers = "[triggers]
        odd = { path = 'root.a', where = 'value % 2 = 1', sinks = ['out'] }
        sums = { path = 'root.b', window.size = 2, select = 'sum(value)', into = 'root.sums.b', sinks = ['out'] }
        hot = { path = 'root.c', alert.when = 'value = 1', sinks = ['out'] }
        js = { path = 'root.e', script = 's.js', sinks = ['out'] }
        [triggers.line]
        path = 'root.g'\ngroup_by = 'node(1)'\nselect = 'count(value)'\ninto = 'root.line.n'\nsinks = ['out']
        window = { time = '2ms', align = true, timestamp = 'start' }";
    let sidecar = Sidecar::new(&format!("{}[sinks.out]\ntype = 'stdout'\n{triggers}", Sidecar::WAL_SOURCE));
    let script = "function fire(p) { if (p.value == 1) emit({ ...p, device: 'root.js' }); if (p.value == 2) throw 'no' }";
    sidecar.add_script("s.js", script);
    let sidecar = sidecar.started();
    let paths = ["root.a", "root.b", "root.c", "root.e", "root.g.one", "root.f"];
    let traces = paths.map(|path| Tracing::start(&sidecar, path, None));
    let mut wal = sidecar.wal("root.sg-1");
    for device in ["root.a", "root.b", "root.c", "root.e", "root.f", "root.g.one", "root.g.two"] {
        wal.write(device, 0..3);
    }
    let expected: [&[&str]; 6] = [
        &[
            "skipped root.a.s 0 odd: `where` is not true for the point (where = value % 2 = 1)",
            "delivered root.a.s 1",
        ],
        &["window root.b.s 0 sums: the window closes, and its aggregates give 1", "delivered root.sums.b 0"],
        &[
            "alert root.c.s 1 hot: the alert fires",
            "alert root.c.s 2 hot: the alert resolves",
            "delivered root.c.s_hot 2",
        ],
        &["script root.e.s 0 js: the call emits nothing", "delivered root.js.s 1", "refused root.e.s 2 js"],
        &["window root.g.one.s 1 line: the point joins a window", "delivered root.line.n 0"],
        &["no trigger's path overlaps root.f"],
    ];
    for ((trace, path), expected) in traces.iter().zip(paths).zip(expected) {
        for text in expected {
            trace.wait_for(text);
        }
        let lines = past(&sidecar, path);
        for text in expected {
            assert!(lines.iter().any(|line| line.contains(text)), "{text}: {lines:#?}");
        }
    }
    traces[5].wait_for("unmatched root.f.s 2 : no trigger's path matches");
    assert!(!traces[0].lines().concat().contains("root.b"));
}

#[test]
fn a_message_that_cannot_be_read_shows_in_the_trace_of_its_stream() {
    let broker = Mosquitto::start();
    let stream = format!("[streams.tele]\n{}datasource = 'tele'\n", broker.url());
    let sidecar = Sidecar::new(&Sidecar::route(&stream, "type = 'stdout'", "")).started();
    let trace = Tracing::start(&sidecar, "root.tele", None);
    broker.publish("tele", "{'level': 1}");
    trace.wait_for("the source tele cannot read a message on tele, which is now the dead letter 1");
    assert!(past(&sidecar, "root.tele").concat().contains("dead letter 1"));
}

#[test]
fn a_trace_of_a_flood_misses_steps_and_says_so_while_all_is_delivered() {
    let (receiver, ledger) = Receiver::with_ledger();
    let sidecar = Sidecar::forwarding(&receiver.sink(), "batch_size = 1000\nwhere = 'value >= 0'").started();
    let [trace, frozen] = [0; 2].map(|_| Tracing::start(&sidecar, "root", None));
    frozen.0.process.signal(rustix::process::Signal::STOP);
    sidecar.wal("root.sg-1").write("root.d", 0..200_000);
    ledger.wait_for(200_000);
    trace.wait_for("steps are missing here");
}

#[test]
fn a_trace_tells_a_user_nothing_of_series_that_they_may_not_read_and_ends_with_their_login() {
    let token = "hall-----------------";
    let config = |users: &str| {
        let logic = "select = 'value + latest(root.secret.s)'\ninto = 'root.out.s'\n[users.admin]\ntoken = 'admin----------------'";
        Sidecar::route(Sidecar::WAL_SOURCE, "type = 'stdout'", &format!("{logic}\n{users}"))
    };
    let mut sidecar =
        Sidecar::new(&config(&format!("[users.hall]\ntoken = '{token}'\ngrants.'root.hall' = 'READ_DATA'")))
            .started();
    for arguments in [["trace", "root"], ["sql", "SELECT * FROM TRIGGER all"]] {
        let output = sidecar.command(&arguments).env("AFTERWRITE_TOKEN", token).output().unwrap();
        assert!(said(&output).contains("needs READ_DATA"), "{arguments:?}");
    }
    let (mut trace, mut wal) = (Tracing::start(&sidecar, "root.hall", Some(token)), sidecar.wal("root.sg-1"));
    wal.write("root.secret", 7000..7001);
    wal.write("root.hall", 7001..7002);
    sidecar.stdout.wait_for(2);
    wal.write("root.hall", 7002..7003);
    trace.wait_for("read root.hall.s 7002");
    trace.wait_for("the steps of the trigger all are left out");
    assert_eq!(trace.steps_of("root.hall.s 7001"), "read matched");
    assert!(!trace.lines().concat().contains("root.out"));
    sidecar.reload(&config(""));
    wait_until("the trace to end", || trace.0.process.status().is_some());
}

#[test]
fn a_query_shows_the_outputs_of_a_trigger_with_or_without_logic() {
    let sums = "[triggers.sums]\npath = 'root.d'\nwindow.size = 2\nselect = 'sum(value)'\ninto = 'root.sums.s'\nsinks = ['out']";
    let sidecar = Sidecar::forwarding("type = 'stdout'", &format!("exclude = 'root.e'\n{sums}")).started();
    let [all, sums] =
        ["SELECT series FROM TRIGGER all LIMIT 1", "select * from trigger sums where value > 1"]
            .map(|query| sidecar.watch(query));
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.e", 0..4);
    wal.write("root.d", 0..4);
    assert_eq!(all.wait_for(1), [json!({ "series": "root.d.s" })]);
    assert_eq!(
        sums.wait_for(1),
        [json!({ "device": "root.sums", "measurement": "s", "timestamp": 2, "value": 5, "sinks": "out" })]
    );
    assert!(sidecar.fails(&["sql", "SELECT * FROM TRIGGER sum"]).contains("did you mean `sums`"));
    assert!(sidecar.fails(&["sql", "SELECT * FROM trigger LIMIT 1"]).contains("no stream trigger"));
}

#[test]
fn firing_alerts_are_listed_and_repeated_with_the_present_reading_also_after_a_restart() {
    let manager = Alertmanager::start();
    let pager =
        format!("type = 'alertmanager'\nendpoints = ['http://127.0.0.1:{}']\nrepeat = '200ms'", manager.port);
    let logic = "alert = { when = 'value > 100', annotations.now = '{{.value}}' }\n[triggers.js]\npath = 'root'\nscript = 's.js'\nsinks = ['out']";
    let sidecar = Sidecar::forwarding(&pager, logic);
    sidecar.add_script(
        "s.js",
        "function fire(point) { point.value > 100 ? raise(point, {}) : resolve(point, {}) }",
    );
    let mut sidecar = sidecar.started();
    let firing = |sidecar: &Sidecar| {
        let rows = sidecar.json(&["sql", "SHOW ALERTS"])["rows"].take();
        let mut rows = Vec::from_iter(
            rows.as_array().unwrap().iter().map(|row| format!("{} {}", row["trigger"], row["annotations"])),
        );
        rows.sort();
        rows.join(", ")
    };
    assert_eq!(sidecar.succeeds(&["status"]), "All is well\n");
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 105..106);
    manager.wait_for(2);
    wal.write("root.d", 140..141);
    wait_until("the present reading", || {
        manager.alerts().iter().any(|alert| alert["annotations"]["now"] == "140")
    });
    assert_eq!(firing(&sidecar), r#""all" {"now":"140"}, "js" {}"#);
    assert!(sidecar.fails(&["status"]).starts_with("Needs attention: the trigger all has 1 alert firing"));
    sidecar.restart();
    assert_eq!(firing(&sidecar), r#""all" {"now":"140"}, "js" {}"#);
    wal.tablet("root.d", 141..142, &[("s".into(), 2, 0i64.to_be_bytes().into())]);
    wait_until("the alerts to end", || firing(&sidecar).is_empty());
}

#[test]
fn a_replay_of_a_path_sends_only_what_its_series_have_caused() {
    let triggers = "[triggers]
        plain = { path = 'root.p', sinks = ['out'] }
        sums = { path = 'root.p', window.size = 2, select = 'sum(value)', into = 'root.sums.{{.node2}}', sinks = ['out'] }
        js = { path = 'root.p', script = 's.js', sinks = ['out'] }";
    let sidecar = Sidecar::new(&format!("{}[sinks.out]\ntype = 'stdout'\n{triggers}", Sidecar::WAL_SOURCE));
    sidecar.add_script(
        "s.js",
        "function fire(p) { if (p.value == 1) emit({ ...p, device: p.device + '.js' }) }",
    );
    let sidecar = sidecar.started();
    let (from, mut wal) = (jiff::Timestamp::now().to_string(), sidecar.wal("root.sg-1"));
    for device in ["root.p.a", "root.p.b"] {
        wal.write(device, 0..2);
    }
    sidecar.stdout.wait_for(8);
    for (trigger, expected) in
        [("plain", "root.p.b.s root.p.b.s"), ("sums", "root.sums.b"), ("js", "root.p.b.js.s")]
    {
        let rows = printed(&mut sidecar.command(&[
            "replay",
            trigger,
            "--from",
            &from,
            "--path",
            "root.p.b",
            "--dry-run",
        ]));
        let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let series = rows
            .map(|row| ["device", "measurement"].map(|key| row[key].as_str().unwrap().to_owned()).join("."));
        assert_eq!(Vec::from_iter(series).join(" "), expected);
    }
    sidecar.succeeds(&["replay", "sums", "--from", &from, "--path", "root.p.a"]);
    assert_eq!(sidecar.stdout.wait_for(9)[8..], [point("root.sums", "a", 0, 1)]);
    assert!(sidecar.fails(&["replay", "sums", "--from", "1h", "--path", "root.q"]).contains("has no series"));
}

#[test]
fn a_replay_of_a_path_leaves_out_a_delete_that_reaches_other_series() {
    let receiver = Receiver::answering("503");
    let sink = receiver.sink() + "format = 'changes'";
    let sidecar = Sidecar::forwarding(&sink, "on = ['insert', 'delete']").started();
    let (from, mut wal) = (jiff::Timestamp::now().to_string(), sidecar.wal("root.sg-1"));
    wal.delete("root.sg.*.s", false);
    wal.delete("root.sg.a.s", false);
    sidecar.wait_for_metric("points_matched_total", 2);
    let rows = printed(&mut sidecar.command(&[
        "replay",
        "all",
        "--from",
        &from,
        "--path",
        "root.sg.a",
        "--dry-run",
    ]));
    let devices = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["device"].clone());
    assert_eq!(Vec::from_iter(devices), ["root.sg.a"]);
}

#[test]
fn a_path_that_differs_only_in_letter_case_is_pointed_out() {
    let other = "[triggers.other]\npath = 'root.Plant.*.s'\nsinks = ['out']";
    let sidecar = Sidecar::forwarding("type = 'stdout'", other).started();
    sidecar.wal("root.sg-1").write("root.plant.d", 0..1);
    sidecar.stdout.wait_for(1);
    let hints = past(&sidecar, "root.plant").into_iter().filter(|line| line.contains("only in letter case"));
    assert_eq!(Vec::from_iter(hints.map(|line| line.contains("other"))), [true]);
}

#[test]
fn a_timer_that_fails_needs_attention() {
    let sidecar = Sidecar::new(&Sidecar::route(Sidecar::WAL_SOURCE, "type = 'stdout'", "script = 's.js'"));
    sidecar.add_script("s.js", "function fire(p) { setTimer('t', '1ms') }\nfunction onTimer() { throw 1 }");
    let sidecar = sidecar.started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_metric("trigger_script_errors_total", 1);
    let status = sidecar.command(&["status"]).output().unwrap();
    let text = String::from_utf8(status.stdout).unwrap();
    assert!(text.contains("the script of the trigger all has failed 1 time"), "{text}");
    assert_eq!(status.status.code(), Some(1));
}
