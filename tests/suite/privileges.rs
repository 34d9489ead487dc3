//! Logins, privileges, and who may call when there are no users.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

const PRIVILEGES: [&str; 10] = [
    "CREATE_TRIGGER",
    "DROP_TRIGGER",
    "START_TRIGGER",
    "STOP_TRIGGER",
    "CREATE_STREAM",
    "DROP_STREAM",
    "READ_DATA",
    "REPLAY",
    "BACKFILL",
    "DEAD_LETTERS",
];

fn token(name: &str) -> String {
    format!("{name:-<20}.{name}")
}

fn user(name: &str, path: &str, privileges: &[&str]) -> String {
    format!("[users.{name}]\ntoken = '{}'\ngrants.'{path}' = {privileges:?}\n", token(name))
}

/// Returns a configuration with the trigger `all` on `root`, and the user `admin`.
fn config(users: &str) -> String {
    let local = format!("[sinks.local]\n{}", DataNode::sink_at(free_port()));
    Sidecar::route(
        Sidecar::WAL_SOURCE,
        "type = 'stdout'",
        &[&local, &user("admin", "root", &["ALL"]), users].concat(),
    )
}

fn guarded(users: &str) -> Sidecar {
    let sidecar =
        Sidecar::new(&config(users).replace("[sinks.local]", "where = 'true'\n[sinks.local]\nfeeds = []"));
    std::fs::write(sidecar.path("mqtt_source.yaml"), format!("server: tcp://127.0.0.1:{}", free_port()))
        .unwrap();
    sidecar.add_script("s.js", "function fire() {}");
    sidecar.started()
}

fn call(sidecar: &Sidecar, name: &str, (route, body): &(&str, Value)) -> (u16, String) {
    sidecar.api(route, &[("authorization", &format!("Bearer {}", token(name)))], body)
}

fn sql(statement: &str) -> (&'static str, Value) {
    ("sql", json!({ "sql": statement }))
}

#[test]
fn a_trigger_needs_its_privilege_on_each_path_and_on_what_latest_reads_and_a_replacement_on_the_former_too() {
    let both = ["CREATE_TRIGGER", "DROP_TRIGGER"];
    let users = [
        user("maker", "root.a", &both[..1]),
        user("owner", "root.a", &both) + "grants.'root.b' = ['READ_DATA']\n",
    ];
    let sidecar = guarded(&users.concat());
    for (name, trigger, path, condition, expected) in [
        ("maker", "t", "root.a.x, root.b", "true", 403),
        ("maker", "t", "root.a.*.s", "latest(root.b.d.on)", 403),
        ("maker", "t", "root.a.x.*, root.a.y.*", "latest.on AND latest(root.a.d.on)", 200),
        ("maker", "t", "root.a", "true", 403),
        ("owner", "t", "root.a.*.s", "latest(root.b.d.on)", 200),
        ("owner", "t", "root.a", "true", 200),
        ("admin", "wide", "root.b", "true", 200),
        ("owner", "wide", "root.a", "true", 403),
    ] {
        let statement = format!(
            "CREATE OR REPLACE TRIGGER {trigger} AFTER INSERT ON {path} WITH ('sinks' = 'out', 'where' = '{condition}')"
        );
        assert_eq!(call(&sidecar, name, &sql(&statement)).0, expected, "{name} {statement}");
    }
}

#[test]
fn every_route_and_statement_needs_its_privilege_and_no_other() {
    let replay =
        |dry_run| ("replay", json!({ "trigger": "t", "from": "2020-01-01T00:00:00Z", "dry_run": dry_run }));
    let (seeing_triggers, seeing_streams) = (
        "CREATE_TRIGGER|DROP_TRIGGER|START_TRIGGER|STOP_TRIGGER|REPLAY|BACKFILL",
        "CREATE_STREAM|DROP_STREAM|READ_DATA",
    );
    let requests = [
        ("CREATE_TRIGGER", sql("CREATE TRIGGER t AFTER INSERT ON root.a WITH ('sinks' = 'out')")),
        ("CREATE_TRIGGER", sql("SHOW CREATE TRIGGER t")),
        ("STOP_TRIGGER", sql("STOP TRIGGER t")),
        ("START_TRIGGER", sql("START TRIGGER t")),
        (seeing_triggers, sql("SHOW TRIGGERS")),
        ("REPLAY", replay(false)),
        ("BACKFILL", ("backfill", json!({ "trigger": "t" }))),
        ("READ_DATA", ("gaps", Value::Null)),
        ("READ_DATA", sql("SHOW GAPS")),
        ("READ_DATA", sql("SHOW ALERTS")),
        ("READ_DATA", sql("SELECT * FROM TRIGGER t")),
        ("READ_DATA", ("trace", json!({ "path": "root.a" }))),
        ("DEAD_LETTERS", ("acknowledge", json!({ "key": "none" }))),
        ("DROP_TRIGGER", sql("DROP TRIGGER t")),
        ("DROP_TRIGGER", sql("DROP TRIGGER IF EXISTS t")),
        ("CREATE_STREAM", sql("CREATE STREAM s () WITH (DATASOURCE='x')")),
        (seeing_streams, sql("SHOW STREAMS")),
        (seeing_streams, sql("DESC STREAM s")),
        (seeing_streams, sql("EXPLAIN STREAM s")),
        ("READ_DATA", sql("SELECT * FROM s")),
        ("READ_DATA", sql("SELECT * FROM root.a")),
        ("DROP_STREAM", sql("DROP STREAM s")),
        ("DEAD_LETTERS", ("dead-letters", Value::Null)),
        ("DEAD_LETTERS", ("dead-letters/1", Value::Null)),
        ("DEAD_LETTERS", ("dead-letters/resend", json!({ "all": true }))),
        ("DEAD_LETTERS", ("dead-letters/drop", json!({ "all": true }))),
    ];
    let users = PRIVILEGES.map(|privilege| user(privilege, "root", &[privilege])).concat();
    let sidecar = guarded(&users);
    for (needed, request) in &requests {
        assert_eq!(
            (sidecar.api(request.0, &[], &request.1).0, call(&sidecar, "nobody", request).0),
            (401, 401)
        );
        let (with, without): (Vec<_>, Vec<_>) =
            PRIVILEGES.into_iter().partition(|privilege| needed.split('|').any(|one| one == *privilege));
        for name in &without {
            assert_eq!(call(&sidecar, name, request).0, 403, "{name} {request:?}");
        }
        let expected = match request.0 {
            "dead-letters/1" | "acknowledge" => 404,
            // The source has no login.
            "backfill" => 400,
            _ => 200,
        };
        for name in &with {
            assert_eq!(call(&sidecar, name, request).0, expected, "{name} {request:?}");
        }
    }
    call(&sidecar, "admin", &requests[0].1);
    assert_eq!(
        ["REPLAY", "READ_DATA", "admin"].map(|name| call(&sidecar, name, &replay(true)).0),
        [403, 403, 200]
    );

    assert_eq!(sidecar.api("openapi.json", &[], &Value::Null).0, 401);
    let description: Value =
        serde_json::from_str(&call(&sidecar, "REPLAY", &("openapi.json", Value::Null)).1).unwrap();
    let described =
        description["paths"].as_object().unwrap().keys().map(|path| path[1..].replace("{id}", "1"));
    let tried = requests
        .iter()
        .map(|(_, (route, _))| *route)
        .chain(["openapi.json", "status", "history"])
        .map(String::from);
    assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(tried));
    for reference in description.to_string().split("#/components/schemas/").skip(1) {
        assert!(
            description["components"]["schemas"][reference.split('"').next().unwrap()].is_object(),
            "{reference:.30}"
        );
    }
    assert_eq!(["/healthz", "/readyz", "/metrics"].map(|route| sidecar.get(route).0), [200; 3]);
}

#[test]
fn nothing_reaches_beyond_the_granted_path() {
    let sidecar = guarded(&(user("hall", "root.plant.a", &["ALL"]) + &user("heat", "root.**.t", &["ALL"])));
    let create = |path: &str, rest: &str| sql(&format!("CREATE TRIGGER n AFTER INSERT ON {path} {rest}"));
    let beyond = [
        "root",
        "root.plant",
        "root.**",
        "root.plant.*",
        "root.plant.a*.s",
        "root.*.a.s",
        "root.**.a.s",
        "root.plant.ab",
        "root.plant.`a.b`",
    ];
    for path in beyond {
        for request in [create(path, "WITH ('sinks' = 'out')"), sql(&format!("SELECT * FROM {path}"))] {
            assert_eq!(call(&sidecar, "hall", &request).0, 403, "{request:?}");
        }
    }
    assert_eq!(
        call(
            &sidecar,
            "hall",
            &create("root.plant.a.**", "WITH ('sinks' = 'local', 'into' = 'root.plant.a.x.y')")
        )
        .0,
        200
    );
    let edited = |keys: &str| {
        let edited = format!("[triggers.n]\nsinks = ['out']\n{keys}");
        (
            "replay",
            json!({ "trigger": "n", "from": "2020-01-01T00:00:00Z", "dry_run": true, "edited": edited }),
        )
    };
    assert_eq!(call(&sidecar, "hall", &edited("path = 'root.plant.a.b'")).0, 200);
    assert_eq!(call(&sidecar, "admin", &sql("CREATE STREAM ovens () WITH (DATASOURCE='ovens')")).0, 200);
    let yaml = std::fs::read_to_string(sidecar.path("mqtt_source.yaml")).unwrap();
    let port = yaml.rsplit(':').next().unwrap();
    let into_a_stream =
        format!("WITH ('protocol' = 'mqtt', 'host' = 'localhost', 'port' = '{port}', 'topic' = 'ovens')");
    let other = |path: &str, rest: &str| sql(&format!("CREATE TRIGGER m AFTER INSERT ON {path} {rest}"));
    for (name, request) in [
        ("hall", sql("STOP TRIGGER all")),
        ("hall", sql("START TRIGGER all")),
        ("hall", sql("DROP TRIGGER all")),
        ("hall", ("replay", json!({ "trigger": "all", "from": "2020-01-01T00:00:00Z" }))),
        ("hall", edited("path = 'root.plant'")),
        ("hall", ("dead-letters", Value::Null)),
        ("hall", other("root.plant.a", &into_a_stream)),
        ("hall", sql("CREATE STREAM plant () WITH (DATASOURCE='x')")),
        ("hall", other("root.plant.a", "WITH ('sinks' = 'local', 'into' = 'root.other.s')")),
        ("hall", other("root.plant.a", "AS 's.js' WITH ('sinks' = 'local')")),
        ("heat", other("root.plant.t", "WITH ('sinks' = 'out')")),
        ("heat", other("root.*.t", "WITH ('sinks' = 'out', 'select' = 'row.secret')")),
        ("heat", sql("SELECT row.secret FROM root.*.t")),
        ("heat", sql("SELECT * FROM root.*.t WHERE row.secret > 1")),
    ] {
        assert_eq!(call(&sidecar, name, &request).0, 403, "{name} {request:?}");
    }
    let shown: Value = serde_json::from_str(&call(&sidecar, "hall", &sql("SHOW TRIGGERS")).1).unwrap();
    assert_eq!(Vec::from_iter(shown["rows"].as_array().unwrap().iter().map(|row| &row["name"])), ["n"]);
}

#[test]
fn the_user_command_makes_logins_that_work_over_tls() {
    let certificates = Certificates::make();
    let mut making = afterwrite()
        .args(["user", "night shift"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    making.stdin.take().unwrap().write_all("hunter2:温\r\n".as_bytes()).unwrap();
    let (by_password, by_token) =
        (making.wait_with_output().unwrap(), afterwrite().args(["user", "ci", "--token"]).output().unwrap());
    let token = str::from_utf8(&by_token.stderr).unwrap().split_whitespace().last().unwrap();
    let tables = String::from_utf8([&by_password.stdout[..], &by_token.stdout].concat()).unwrap();
    assert!(tables.contains("$argon2id$") && !tables.contains(token));
    let tls = format!(
        "admin.tls = {{ cert_file = '{}', key_file = '{}' }}",
        certificates.path("server.pem"),
        certificates.path("server.key")
    );
    let mut sidecar = Sidecar::new(&format!("{tls}\n{tables}")).started();
    let (url, trusting) =
        (format!("https://{}", sidecar.address), ("AFTERWRITE_CA_FILE", &*certificates.path("ca.pem")));
    let login = |password| [trusting, ("AFTERWRITE_USER", "night shift"), ("AFTERWRITE_PASSWORD", password)];
    for (variables, expected) in [
        (&login("hunter2:温")[..], "last_error"),
        (&login("hunter2:温"), "last_error"),
        (&login("hunter2"), "the login is wrong"),
        (&[trusting, ("AFTERWRITE_USER", "ci"), ("AFTERWRITE_PASSWORD", "hunter2:温")], "the login is wrong"),
        (&[trusting, ("AFTERWRITE_TOKEN", token)], "last_error"),
        (&[trusting], "give --user, or set AFTERWRITE_TOKEN"),
        (&[("AFTERWRITE_TOKEN", token)], "certificate verify failed"),
    ] {
        let output = afterwrite()
            .args(["sql", "SHOW TRIGGERS", "--url", &url])
            .envs(variables.to_vec())
            .output()
            .unwrap();
        assert!(said(&output).contains(expected), "{variables:?}: {}", said(&output));
    }
    assert!(!sidecar.log().contains("hunter2"));
}

#[test]
fn a_query_ends_when_a_reload_takes_its_privilege() {
    let mut sidecar = guarded(&user("reader", "root", &["READ_DATA"]));
    let watching = Watching::start(
        sidecar.command(&["query", "SELECT * FROM root"]).env("AFTERWRITE_TOKEN", token("reader")),
    );
    sidecar.reload(&config(&user("reader", "root.a", &["READ_DATA"])));
    wait_until("the query to end", || watching.process.log().contains("its privilege has ended"));
}

#[test]
fn without_users_only_this_machine_may_call_and_no_web_page_of_another_origin() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "").started();
    let (own, stop) = (format!("http://{}", sidecar.address), json!({ "sql": "STOP TRIGGER all" }));
    for (headers, status) in [
        (&[("origin", "http://evil.example")][..], 403),
        (&[("origin", "http://127.0.0.1:1")], 403),
        (&[("origin", "null")], 403),
        (&[("sec-fetch-site", "same-site")], 403),
        (
            &[
                ("host", "evil.example:9667"),
                ("origin", "http://evil.example:9667"),
                ("sec-fetch-site", "same-origin"),
            ],
            403,
        ),
        (&[("x-forwarded-for", "192.0.2.1")], 403),
        (&[("content-type", "text/plain")], 415),
    ] {
        assert_eq!(sidecar.api("sql", headers, &stop).0, status, "{headers:?}");
    }
    assert_eq!(sidecar.trigger("all")["state"], "started");
    assert_eq!(sidecar.api("sql", &[("origin", &own)], &stop).0, 200);
}
