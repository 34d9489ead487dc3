//! The alert rules and the dashboard, with a real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::manual::{page, with_all_metrics};
use crate::support::*;

const RULES: &str = "charts/afterwrite/files/alerts.yaml";
const DASHBOARD: &str = "charts/afterwrite/files/dashboard.json";

#[test]
fn each_rule_passes_its_cases_and_has_its_place_in_the_manual() {
    printed(
        Command::new("promtool").args(["test", "rules"]).arg(project("tests/monitoring/alerts.test.yaml")),
    );
    let (rules, cases, manual) =
        (page(RULES), page("tests/monitoring/alerts.test.yaml"), page("docs/reference/operations.md"));
    let names = Vec::from_iter(rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")));
    assert!(names.len() >= 5);
    for name in names {
        assert!(cases.contains(name) && manual.contains(&format!("| `{name}` |")), "{name}");
    }
}

#[test]
fn the_dashboard_counts_what_happened_before_a_first_scrape() {
    let dashboard: Value = serde_json::from_str(&page(DASHBOARD)).unwrap();
    let mut cases = page("tests/monitoring/dashboard.test.yaml");
    for panel in dashboard["panels"].as_array().unwrap() {
        let query = panel["targets"][0]["expr"].as_str().unwrap_or_default();
        let query = query.replace("$instance", ".*").replace("$__range", "1h");
        cases = cases.replace(&format!("<{}>", panel["title"].as_str().unwrap()), &query);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("cases.yaml"), cases).unwrap();
    printed(Command::new("promtool").args(["test", "rules"]).arg(dir.path().join("cases.yaml")));
}

#[test]
fn the_compose_example_s_prometheus_and_alertmanager_take_their_files() {
    let mut promtool = Command::new("promtool");
    printed(
        promtool.args(["check", "config", "--syntax-only"]).arg(project("config/compose/prometheus.yaml")),
    );
    printed(Command::new("amtool").arg("check-config").arg(project("config/compose/alertmanager.yaml")));
}

#[test]
fn every_query_names_series_and_labels_that_a_scrape_brings() {
    let (sidecar, dir, port) = (with_all_metrics(), tempfile::tempdir().unwrap(), free_port());
    let job =
        format!("{{ job_name: j, scrape_interval: 1s, static_configs: [targets: ['{}']] }}", sidecar.address);
    let config = format!("rule_files: ['{}']\nscrape_configs: [{job}]", project(RULES).display());
    fs::write(dir.path().join("prometheus.yml"), config).unwrap();
    let mut command = Command::new("prometheus");
    command.current_dir(&dir).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    let mut prometheus = Process::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
    prometheus.wait_for_log("ready to receive");
    let ask = |route: &str, query: &str| {
        let request =
            http_client().get(format!("http://127.0.0.1:{port}/api/v1/{route}")).query("query", query);
        let reply: Value = serde_json::from_reader(request.call().unwrap().body_mut().as_reader()).unwrap();
        assert_eq!(reply["status"], "success", "{query}: {reply}");
        reply["data"].clone()
    };
    let series = |query: &str| ask("query", query)["result"].as_array().unwrap().clone();
    wait_until("two scrapes", || !series("rate(afterwrite_points_in_total[1m])").is_empty());

    let dashboard: Value = serde_json::from_str(&page(DASHBOARD)).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = Vec::from_iter(panels.filter_map(|panel| panel["targets"].as_array()).flatten());
    let rules = ask("rules", "")["groups"][0]["rules"].as_array().unwrap().clone();
    assert!(targets.len() >= 10 && rules.len() >= 5);
    for target in &targets {
        let query = target["expr"].as_str().unwrap().replace("$instance", ".*");
        let found = series(&query.replace("$__rate_interval", "1m").replace("$__range", "1h"));
        // These series appear with their first warning, and a limit that is not known is not drawn.
        if query.contains("_warnings_total") || query.contains("_cdc_max_size_bytes") {
            continue;
        }
        let first = found.first().expect(&query);
        for label in target["legendFormat"].as_str().unwrap_or_default().split("{{").skip(1) {
            assert!(first["metric"][label.split('}').next().unwrap()].is_string(), "{query} lacks {label}");
        }
    }
    // A rule that does not fire gives nothing, so its names are asked for one by one.
    let texts = rules.iter().map(|rule| &rule["query"]).chain(targets.iter().map(|target| &target["expr"]));
    let texts = texts.chain([&dashboard["templating"]["list"][1]["query"]]);
    let words =
        texts.flat_map(|text| text.as_str().unwrap().split(|c: char| !c.is_alphanumeric() && c != '_'));
    for name in BTreeSet::from_iter(words.filter(|word| word.starts_with("afterwrite_"))) {
        if name.ends_with("_warnings_total") {
            let listed = format!("`{}`", name.trim_start_matches("afterwrite_"));
            assert!(page("docs/reference/metrics.md").contains(&listed), "{name}");
        } else {
            assert!(!series(name).is_empty(), "{name}");
        }
    }
}
