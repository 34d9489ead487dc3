//! What the README and the docs print is true.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::support::*;

pub fn page(path: &str) -> String {
    fs::read_to_string(project(path)).unwrap()
}

/// The README and the manual's pages.
fn page_paths() -> Vec<PathBuf> {
    let folders = ["docs/guides", "docs/reference", "docs/explanations"].map(project);
    let paths = folders.iter().flat_map(|folder| listed(folder)).chain([project("README.md")]);
    paths.filter(|path| path.extension().unwrap() == "md").collect()
}

fn pages() -> Vec<String> {
    page_paths().iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    let (readme, mut broken) = (page("README.md"), Vec::new());
    for path in page_paths().into_iter().chain([project("CONTRIBUTING.md")]) {
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let linked = fs::read_to_string(&target).unwrap_or_default();
            let mut headings = linked.lines().filter(|line| line.starts_with('#'));
            let has_heading = headings.any(|line| anchor(line.trim_start_matches('#')) == wanted);
            if !target.exists() || !(wanted.is_empty() || has_heading) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
        let name = path.strip_prefix(project("")).unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("({name})")), "{name}");
    }
    assert_eq!(broken, [""; 0]);
}

pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The environment variables that the examples name.
const VARIABLES: [(&str, &str); 9] = [
    ("HOOK_TOKEN", "t"),
    ("IOTDB_PASSWORD", "p"),
    ("MIRROR_PASSWORD", "p"),
    ("HALL_TOKEN", "0123456789abcdefghij"),
    ("STATUS_TOKEN", "0123456789abcdefghij"),
    ("KAFKA_PASSWORD", "p"),
    ("CLIENT_SECRET", "p"),
    ("WEBHOOK_SECRET", "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0"),
    ("HOSTNAME", "worker-0"),
];

/// Certificates that an example names lie beside it.
#[track_caller]
fn assert_valid(config: &str, certificates: &Certificates) {
    let path = certificates.path("example.toml");
    fs::write(&path, config).unwrap();
    let output = afterwrite().args(["check", "--config", &path]).envs(VARIABLES).output().unwrap();
    assert!(output.status.success(), "{}in:\n{config}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(against_schema(config), "", "{config}");
}

/// The errors that a validator finds with `afterwrite schema`.
pub fn against_schema(config: &str) -> String {
    const VALIDATE: &str = "
import json, jsonschema, sys
schema = json.load(sys.stdin)
jsonschema.Draft7Validator.check_schema(schema)
for error in jsonschema.Draft7Validator(schema).iter_errors(json.loads(sys.argv[1])):
    print(error.json_path, error.message)";
    let config = serde_json::to_string(&config.parse::<toml::Table>().unwrap()).unwrap();
    let mut schema = afterwrite().arg("schema").stdout(Stdio::piped()).spawn().unwrap();
    let mut python = Command::new("/usr/bin/python3");
    let errors = printed(python.args(["-c", VALIDATE, &config]).stdin(schema.stdout.take().unwrap()));
    assert!(schema.wait().unwrap().success());
    errors
}

#[test]
fn the_readme_s_demo_forwards_aggregates_alerts_and_outlasts_its_receiver_s_outage() {
    assert!(page("README.md").contains("\ncargo run --profile quick --no-default-features -- demo\n"));
    let address = format!("127.0.0.1:{}", free_port());
    let mut demo = Watching::of_json(afterwrite().args(["demo", "--listen", &address]));
    demo.process.wait_for_log("answered 503");
    let has = |text: &str| demo.wait_for(0).iter().any(|request| request.to_string().contains(text));
    assert!(["root.plant.pump", "root.averages.boiler", "firing", "resolved"].map(has) == [true; 4]);
    let status = || afterwrite().args(["status", "--url", &format!("http://{address}")]).output().unwrap();
    wait_until("the receiver to be back", || status().status.success());
    assert!(demo.process.end(rustix::process::Signal::INT).success());
}

#[test]
fn the_log_in_the_demo_folder_is_forwarded_as_the_manual_shows() {
    let output = printed(afterwrite().args(["run", "--once"]).current_dir(project("demo")));
    assert_eq!(Some(&*output), blocks(&page("docs/guides/iotdb.md"), "json").next());
}

#[test]
fn the_schema_describes_every_key() {
    fn undescribed(place: &str, schema: &serde_json::Value, found: &mut Vec<String>) {
        for (name, inner) in schema.as_object().into_iter().flatten().filter(|(name, _)| *name != "if") {
            if name != "properties" {
                undescribed(&format!("{place}/{name}"), inner, found);
                continue;
            }
            for (key, inner) in inner.as_object().unwrap() {
                found.extend(inner.get("description").is_none().then(|| format!("{place}/{key}")));
                undescribed(&format!("{place}/{key}"), inner, found);
            }
        }
        schema.as_array().into_iter().flatten().for_each(|item| undescribed(place, item, found));
    }
    let mut found = Vec::new();
    undescribed("", &serde_json::from_str(&printed(afterwrite().arg("schema"))).unwrap(), &mut found);
    assert_eq!(found, [""; 0]);
}

#[test]
fn the_shipped_configuration_is_valid_with_and_without_its_commented_settings() {
    let (config, certificates) = (page("config/afterwrite.toml"), Certificates::make());
    let uncommented = config
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
    assert_valid(&config, &certificates);
    assert_valid(&page("config/compose/afterwrite.toml"), &certificates);
    assert_valid(&uncommented.collect::<Vec<_>>().join("\n"), &certificates);
}

/// Adds the tables that an example takes for granted.
fn completed(example: &str) -> String {
    let tables = [
        ("[sources.", "[sources.db]\ntype = 'iotdb_wal'\ndirs = ['wal']\n".into()),
        ("[sinks.hook]", "[sinks.hook]\ntype = 'stdout'\n".into()),
        ("[sinks.pager]", "[sinks.pager]\ntype = 'stdout'\nformat = 'alerts'\n".into()),
        ("[sinks.local]", format!("[sinks.local]\n{}", DataNode::sink_at(18080))),
    ];
    let missing = tables.into_iter().filter(|(start, _)| !example.contains(start));
    missing.fold(example.into(), |config, (_, table): (_, String)| config + &table)
}

/// A script names its file in its first line. Cases are for the configuration before them.
#[test]
fn every_configuration_script_and_case_in_the_docs_is_valid() {
    let (pages, folder) = (pages(), Certificates::make());
    fs::create_dir(folder.path("triggers")).unwrap();
    for script in pages.iter().flat_map(|page| blocks(page, "js")) {
        fs::write(folder.path(script.lines().next().unwrap().trim_start_matches("// ")), script).unwrap();
    }
    let examples = Vec::from_iter(pages.iter().flat_map(|page| blocks(page, "toml")));
    assert!(examples.len() >= 10);
    for example in examples {
        if example.starts_with("[[case]]") {
            fs::write(folder.path("example.test.toml"), example).unwrap();
            let output = afterwrite()
                .args(["test", "--config", &folder.path("example.toml")])
                .envs(VARIABLES)
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
        } else {
            assert_valid(&completed(example), &folder);
        }
    }
}

/// Queries would not end, so they are only begun.
#[test]
fn every_statement_in_the_docs_runs() {
    let (broker, receiver) = (Mosquitto::start(), Receiver::start());
    let hub = format!("[sinks.hub]\n{}topic = 'points'", Kafka::at(free_port()));
    let printing = "[sinks.hook]\ntype = 'stdout'\n[sinks.out]\ntype = 'stdout'\n";
    let sidecar = Sidecar::new(&format!("{}{printing}{hub}", Sidecar::WAL_SOURCE));
    sidecar.add_script("audit.js", &page("config/examples/triggers/audit.js"));
    sidecar.add_script("alert_listener.js", &page("config/examples/triggers/alert_listener.js"));
    fs::write(sidecar.path("mqtt_source.yaml"), format!("server: tcp://127.0.0.1:{}", broker.port)).unwrap();
    let (sidecar, pages) = (sidecar.started(), pages());
    let in_blocks =
        pages.iter().flat_map(|page| blocks(page, "sql")).flat_map(|block| block.split_inclusive(';'));
    let in_commands = pages
        .iter()
        .flat_map(|page| page.lines())
        .filter(|line| line.starts_with("afterwrite sql ") || line.starts_with("afterwrite query "));
    let statements = Vec::from_iter(
        in_blocks
            .filter(|text| text.ends_with(';'))
            .chain(in_commands.filter_map(|line| line.split('"').nth(1))),
    );
    assert!(statements.len() >= 15);
    for statement in statements {
        let (status, body) = sidecar.api(
            "sql",
            &[],
            &serde_json::json!({ "sql": statement.replace(":8080", &format!(":{}", receiver.port)) }),
        );
        assert_eq!(status, 200, "{statement}: {body}");
    }
}

/// With every kind of source, and so with every metric.
pub fn with_all_metrics() -> Sidecar {
    let down = free_port();
    let sources = format!(
        "{}[sources.in]\ntype = 'mqtt'\nurl = 'mqtt://127.0.0.1:{down}'\ntopics = ['t']
        [sources.hub]\n{}topics = ['t']
        [sources.cdc]\ntype = 'cassandra'\ndir = 'wal'\nnodes = ['127.0.0.1:{down}']",
        Sidecar::WAL_SOURCE,
        Kafka::at(down)
    );
    let sink = format!("type = 'alertmanager'\nendpoints = ['http://127.0.0.1:{}']", Receiver::start().port);
    Sidecar::new(&Sidecar::route(&sources, &sink, "alert.when = 'true'")).started()
}

#[test]
fn the_docs_list_exactly_the_metrics_that_are_served() {
    let served = with_all_metrics().get("/metrics").1;
    let served = served.lines().filter_map(|line| line.strip_prefix("# TYPE afterwrite_")?.split(' ').next());
    let docs = page("docs/reference/metrics.md");
    let first_cells = docs.lines().filter_map(|line| line.split('|').nth(1));
    let listed = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    assert_eq!(
        // The counters of warnings appear with their first report.
        BTreeSet::from_iter(
            listed.filter(|name| !name.starts_with('/') && !name.ends_with("_warnings_total"))
        ),
        BTreeSet::from_iter(
            served.filter(|name| !name.starts_with("process_") && !name.ends_with("_warnings_total"))
        )
    );
}
