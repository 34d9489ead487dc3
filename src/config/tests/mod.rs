//! Tests of reading the file and the environment, with helpers for the other configuration tests.

mod connections;
mod definitions;
mod warnings;

use std::time::Duration;

use super::*;

const BASE: &str = r#"data_dir = "state"

[sources.db]
type = "iotdb_wal"
dirs = ["wal"]

[sinks.my-Hook]
type = "http"
endpoint = "http://127.0.0.1:8080/in"

[triggers.all]
path = "root.sg"
sinks = ["my-Hook"]
"#;

fn parse_with(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let environment = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Config::parse(Path::new("/etc/a.toml"), text, &environment).map_err(|error| error.to_string())
}

fn parse(text: &str) -> Result<Config, String> {
    parse_with(text, &[])
}

#[track_caller]
fn assert_refused(text: &str, expected: &str) {
    let error = parse(text).map(drop).unwrap_err();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn the_defaults_are_forward_triggers_and_paths_start_at_the_file() {
    let config = parse(BASE).unwrap();
    assert_eq!(config.general.data_dir.as_deref(), Some(Path::new("/etc/state")));
    let linger = Duration::from_millis(5);
    let expected = QueueSettings {
        number: 8,
        size: 2000,
        batch_size: 50,
        max_batch_size: 50,
        batch_bytes: 1 << 20,
        linger,
    };
    assert_eq!(config.triggers["all"].queues, expected);
    assert!(config.warnings().is_empty());
}

#[test]
fn a_large_batch_makes_room_for_itself_unless_the_queue_size_is_set_beside_it() {
    for (forward, own, expected) in [
        ("", "batch_size = 5000", (10_000, 5000)),
        ("queue_size = 100", "batch_size = 5000", (10_000, 5000)),
        ("", "batch_size = 5000\nqueue_size = 100", (100, 100)),
        ("queue_size = 10", "", (10, 10)),
    ] {
        let queues = parse(&format!("{BASE}{own}\n[forward]\n{forward}")).unwrap().triggers["all"].queues;
        assert_eq!((queues.size, queues.batch_size), expected, "{forward} {own}");
    }
}

#[test]
fn a_file_is_read_as_people_save_it() {
    let saved = BASE.replace("type = \"http\"", "Type = \"HTTP\"").replace("[triggers", "\n\n[Triggers");
    let config = parse(&format!("\u{feff}{}", saved.replace('\n', "\r\n"))).unwrap();
    assert_eq!(config.triggers["all"].sinks, ["my-Hook"]);
}

#[test]
fn an_error_names_file_line_key_and_cause() {
    for (from, to, expected) in [
        ("data_dir", "datadir", "/etc/a.toml:1: datadir: unknown key; did you mean `data_dir`?"),
        ("[sinks.", "[sink.", "/etc/a.toml:7: sink: unknown key; did you mean `sinks`?"),
        ("dirs =", "dir =", "/etc/a.toml:5: sources.db.dir: unknown key; did you mean `dirs`?"),
        (
            "[sinks.",
            "[streams.s]\ndata_source = 't'\n[sinks.",
            ":8: streams.s.data_source: unknown key; did you mean `datasource`?",
        ),
        ("iotdb_wal", "iotdb", "/etc/a.toml:4: sources.db.type: unknown value; did you mean `iotdb_wal`?"),
        ("endpoint =", "#", "/etc/a.toml:7: sinks.my-Hook: `endpoint` is missing"),
        ("http://", "ftp://", "/etc/a.toml:9: sinks.my-Hook.endpoint: must start with http://"),
        ("root.sg", "root.line-1", "/etc/a.toml:12: triggers.all.path: this node needs backquotes"),
        ("[\"my-Hook\"]", "[\"my-hook\"]", ":13: triggers.all.sinks: there is no [sinks.my-hook]; did you"),
        ("path =", "batch_size = 0\npath =", ":12: triggers.all.batch_size: expected a whole number from 1"),
        ("path =", "linger = 5\npath =", ":12: triggers.all.linger: expected a duration such as"),
        (
            "path =",
            "endpiont = \"x\"\npath =",
            ":12: triggers.all.endpiont: unknown key; did you mean `endpoint`?",
        ),
        (
            "path =",
            "PATH = \"root\"\npath =",
            ":13: triggers.all.path: is set twice, in different letter case",
        ),
        ("\"state\"", "\"${UNSET}\"", ":1: data_dir: the environment variable UNSET is not set"),
        ("\"state\"", "state", "/etc/a.toml:1: not valid TOML"),
        ("[triggers.all]", "[[triggers]]", ":11: triggers: expected tables with names"),
    ] {
        assert_refused(&BASE.replace(from, to), expected);
    }
}

#[test]
fn no_error_quotes_a_secret() {
    for line in [
        "password = hunter2",
        "password = \"hunter2",
        "password = \"hunter2\"",
        "password = [\"hunter2\"]",
        "pasword = \"hunter2\"",
        "bearer_token = \"hunter2\\n\"",
        "headers = \"hunter2\"",
        "headers = { a = \"hunter2\\r\" }",
        "tls = \"hunter2\"",
        "timeout = { a = \"hunter2\" }",
    ] {
        let error = parse(&BASE.replace("endpoint =", &format!("{line}\nendpoint ="))).map(drop).unwrap_err();
        assert!(error.contains("/etc/a.toml:") && !error.contains("hunter2"), "{error}");
    }
    let config = parse(&BASE.replace("127.0.0.1:8080/in", "a:hunter2@h/hunter2?hunter2")).unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn the_environment_overrides_a_key_whatever_the_case_of_its_table() {
    let text = BASE.replace("\"state\"", "\"${ROOT}/$${kept}\"");
    let variables = [
        ("ROOT", "/var"),
        ("AFTERWRITE__SINKS__MY_HOOK__USERNAME", "007"),
        ("AFTERWRITE__TRIGGERS__ALL__BATCH_SIZE", "7"),
        ("AFTERWRITE__TRIGGERS__ALL__STOP_IF_EXCEPTION", "true"),
        ("AFTERWRITE__JOURNAL__KEEP", "root.a, root.b"),
    ];
    let config = parse_with(&text, &variables).unwrap();
    assert_eq!(config.general.data_dir.as_deref(), Some(Path::new("/var/${kept}")));
    assert_eq!((config.sinks.len(), config.general.journal.keep.len()), (1, 2));
    assert!(format!("{:?}", config.sinks["my-Hook"]).contains("\"007\""));
    assert!(config.triggers["all"].stop_if_exception);
    assert_eq!(config.triggers["all"].queues.batch_size, 7);

    let error = parse_with(BASE, &[("AFTERWRITE__FORWARD__LINGR", "1s")]).map(drop).unwrap_err();
    assert_eq!(error, "AFTERWRITE__FORWARD__LINGR: forward.lingr: unknown key; did you mean `linger`?");
}

#[test]
fn forward_trigger_attributes_make_a_sink_named_after_the_trigger() {
    let text = r#"
        [triggers.a]
        path = "root.http"
        endpoint = "http://127.0.0.1:8080/forward_receive"
        pool_size = 2
        [triggers.b]
        path = "root.mqtt"
        protocol = "MQTT"
        host = "127.0.0.1"
        port = "1883"
        username = "root"
        password = "root"
        topic = "mqtt-test"
        qos = "AT_LEAST_ONCE"
        retain = "true"
        pool_size = 2
        reconnect_delay = 10
        connect_attempts_max = 3
        queue_number = 2
        queue_size = 100
        batch_size = 10
        stop_if_exception = true
    "#;
    let config = parse(text).unwrap();
    assert_eq!(["a", "b"].map(|name| config.sinks[name].sink_type.name), ["http", "mqtt"]);
    assert_eq!(config.triggers["b"].sinks, ["b"]);
    assert_refused(&text.replace("protocol = \"MQTT\"", ""), "triggers.b.host: needs protocol = \"mqtt\"");
}

#[test]
fn output_that_comes_back_through_a_broker_is_refused() {
    let hop = |name: &str, reads: &str, writes: &str, path: &str| {
        format!(
            "[sources.{name}]\ntype = 'mqtt'\nurl = 'mqtt://localhost'\ntopics = ['{reads}']\n\
             [sinks.{name}]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:1883'\ntopic = '{writes}'\n\
             [triggers.{name}]\npath = '{path}'\nsources = ['{name}']\nsinks = ['{name}']\n"
        )
    };
    assert_refused(&hop("a", "$share/g/t/#", "t/{{.device}}", "root"), "(a → a)");
    assert_refused(&(hop("a", "1", "2", "root") + &hop("b", "2", "1", "root.x")), "(b → a → b)");
    parse(&(hop("a", "1", "2", "root") + &hop("b", "2", "3", "root"))).unwrap();
    parse(&(hop("a", "1", "2", "root.y") + &hop("b", "2", "1", "root.x"))).unwrap();
}

#[test]
fn deep_nesting_is_refused_without_a_crash() {
    for text in [format!("a = {}", "[".repeat(100_000)), format!("[{}a]", "a.".repeat(100_000))] {
        assert_refused(&text, "/etc/a.toml:1");
    }
}
