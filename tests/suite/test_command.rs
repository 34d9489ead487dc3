//! `afterwrite test`

use crate::support::*;

/// Runs `afterwrite test`, and returns its exit code and all that it printed.
/// The trigger doubles values above 1, for a sink that nothing may reach.
fn run_cases(cases: &str) -> (i32, String) {
    let receiver = Receiver::start();
    let sidecar = Sidecar::forwarding(&receiver.sink(), "where = 'value > 1'\nselect = 'value * 2'");
    std::fs::write(sidecar.path("afterwrite.test.toml"), cases).unwrap();
    let output = sidecar.output(&["test"]);
    assert!(receiver.requests.lock().is_empty() && !sidecar.path("data").exists());
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed.replace(sidecar.path("").to_str().unwrap(), ""))
}

const CASE: &str = "[[case]]\nname = 'doubles'\n[[case.step]]\nwrite = { 'root.d.s' = [1, 2, 3] }\n";

#[test]
fn every_recipe_passes_its_cases() {
    let paths =
        ["config/examples", "config/examples/devices"].map(|folder| listed(&project(folder))).concat();
    let names = paths.iter().map(|path| path.display().to_string());
    let recipes: Vec<_> =
        names.filter(|name| name.ends_with(".toml") && !name.ends_with(".test.toml")).collect();
    assert!(recipes.len() >= 16);
    for recipe in recipes {
        let output = afterwrite().args(["test", "--config", &recipe]).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn a_file_passes_as_people_save_it() {
    let cases = format!("\u{feff}{CASE}\nexpect = [{{ value = 4 }}, {{ value = 6, sink = 'out' }}]\n")
        .replace('\n', "\r\n");
    assert_eq!(run_cases(&cases), (0, "ok     doubles\n1 of 1 cases passed\n".into()));
}

#[test]
fn a_warning_names_its_trigger() {
    let (_, printed) = run_cases(&(CASE.replace("[1, 2, 3]", "['text']") + "expect = []"));
    assert!(printed.contains("WARN") && printed.contains("trigger=\"all\""), "{printed}");
}

#[test]
fn a_failure_shows_its_step_and_the_difference() {
    let printed = "FAILED doubles
  afterwrite.test.toml:3: - is expected, + came instead
    { value = 4 }
  - { value = 7 }
  + { trigger = \"all\", sink = \"out\", series = \"root.d.s\", timestamp = 2000, value = 6 }
error: 1 of 1 cases failed
";
    assert_eq!(run_cases(&format!("{CASE}expect = [{{ value = 4 }}, {{ value = 7 }}]")), (1, printed.into()));
    for wrong in [
        "[]",
        "[{ value = 6 }, { value = 4 }]",
        "[{ times = 3 }]",
        "[{ times = 2 }]\n[[case.step]]\nwrite.'root.d.s' = 9",
    ] {
        assert_eq!(run_cases(&format!("{CASE}expect = {wrong}")).0, 1, "{wrong}");
    }
}

#[test]
fn a_mistake_in_the_cases_is_bad_usage_and_names_its_place() {
    for (cases, expected) in [
        (String::new(), "has no [[case]]"),
        (CASE.into(), "has no `expect`, and so would check nothing"),
        (
            format!("{CASE}expect = [{{ vaule = 1 }}]"),
            ":3: `expect` has the unknown key `vaule`; did you mean `value`?",
        ),
        (format!("{CASE}expect = []\nwiat = '1s'"), ":6: unknown field `wiat`"),
        (format!("{CASE}expect = []\ntimestamps = [1]"), ":3: there are 1 timestamps for 3 rows"),
        (CASE.replace("'root.d.s'", "root.d.s") + "expect = []", "write a series in quotes"),
    ] {
        let (code, printed) = run_cases(&cases);
        assert!(code == 2 && printed.contains(expected), "{printed}");
    }
}

#[test]
fn a_state_that_a_restart_would_lose_fails_its_case() {
    let sidecar = Sidecar::forwarding("type = 'stdout'", "script = 's.js'");
    sidecar.add_script("s.js", "function fire() { state.kept = { inner: new Float64Array(4) } }");
    std::fs::write(sidecar.path("afterwrite.test.toml"), format!("{CASE}expect = []")).unwrap();
    let output = sidecar.output(&["test"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("state holds only plain values"));
}
