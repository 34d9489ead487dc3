//! What devices really send: equal timestamps, wrong clocks, quoted numbers and NaN.

use super::alerts::paging;
use super::*;
use crate::metrics::Warning;

const SERIES: &str = "root.sg.d.s";
const NOW: i64 = START / 1000;

impl Rig {
    /// How often it was reported, and the example.
    pub(super) fn warned(&self, warning: Warning) -> (u64, String) {
        let seen = self.metrics.warnings.all().into_iter().find(|seen| seen.warning == warning);
        seen.map(|seen| (seen.count, seen.example)).unwrap_or_default()
    }

    fn write_texts(&mut self, texts: &[&str]) -> &mut Self {
        let points = (0..).zip(texts).map(|(time, text)| (SERIES, time, Value::Text((*text).into())));
        self.write_points(&Vec::from_iter(points))
    }
}

#[test]
fn an_alert_judges_a_point_that_repeats_a_timestamp() {
    let mut rig = paging("alert.when = 'value > 100'");
    assert_eq!(
        rig.write(SERIES, &[(NOW, 50.0)]).write(SERIES, &[(NOW, 500.0)]).statuses(),
        json!(["firing"])
    );
}

#[test]
fn a_point_from_the_future_does_not_hide_those_that_follow() {
    let mut rig = paging("alert.when = 'value > 100'");
    rig.write(SERIES, &[(NOW + 300_000, 50.0)]).wait("1s");
    assert_eq!(rig.write(SERIES, &[(NOW + 1000, 500.0)]).statuses(), json!(["firing"]));
}

#[test]
fn a_window_takes_the_points_after_a_clock_has_jumped_back() {
    let mut rig = Rig::new("window.size = 3\nselect = 'count(value)'");
    rig.write_times([NOW + 300_000, NOW - 2, NOW - 1, NOW]);
    assert_eq!(rig.values(), json!([3]));
    assert_eq!((rig.warned(Warning::ClockJump).0, rig.warned(Warning::Late).0), (1, 0));
}

#[test]
fn a_skipped_point_is_reported_with_its_series() {
    let mut rig = Rig::new("window.size = 10\nselect = 'sum(value)'");
    rig.write_times([NOW, NOW - 1, NOW + 86_400_000]);
    for warning in [Warning::Late, Warning::Future] {
        let (count, example) = rig.warned(warning);
        assert!(count == 1 && example.contains(SERIES), "{warning:?}: {count} {example}");
    }
}

#[test]
fn texts_that_read_as_numbers_are_ordered_as_numbers() {
    let loads = ["85", "110", "9"];
    assert_eq!(Rig::new("window.size = 3\nselect = 'max(value)'").write_texts(&loads).values(), json!([110]));
    assert_eq!(Rig::new("window.size = 3\nselect = 'min(value)'").write_texts(&loads).values(), json!([9]));
    let mut rig = paging("window.size = 3\nalert.when = 'max(value) > 100'");
    assert_eq!(rig.write_texts(&["96.5", "131.0", "97.0"]).statuses(), json!(["firing"]));

    let mut rig = Rig::new("path = 'root.sg.d.s'\nwhere = 'value > row.target'");
    for (time, actual) in [(1, "8.5"), (2, "105")] {
        let text = |text: &'static str| Value::Text(text.into());
        rig.write_points(&[(SERIES, time, text(actual)), ("root.sg.d.target", time, text("60"))]);
    }
    assert_eq!(rig.values(), json!(["105"]));
    assert_eq!(
        Rig::new("window.size = 2\nselect = 'max(value)'").write_texts(&["b", "a"]).values(),
        json!(["b"])
    );
}

#[test]
fn nan_is_a_missing_reading_that_is_counted_and_still_forwarded() {
    let mut rig = paging("alert.when = 'value > 900'");
    assert_eq!(rig.write(SERIES, &[(1, 950.0), (2, f64::NAN), (3, 955.0)]).statuses(), json!(["firing"]));
    assert_eq!(rig.warned(Warning::NotANumber).0, 1);

    let readings = [(1, 40.0), (2, f64::NAN), (3, 44.0)];
    let mut rig = Rig::new("window.size = 3\nselect = 'avg(value)'");
    assert_eq!(rig.write(SERIES, &readings).values(), json!([42.0]));
    assert_eq!(rig.warned(Warning::NotANumber).0, 1);
    assert_eq!(Rig::new("").write(SERIES, &readings).values(), json!([40.0, "NaN", 44.0]));
}

#[test]
fn a_sibling_that_comes_in_another_write_is_reported() {
    let mut rig = paging("path = 'root.sg.d.s'\nalert.when = 'row.running AND value > 1'");
    rig.write_points(&[("root.sg.d.running", 1, Value::Boolean(true))]).write(SERIES, &[(2, 5.0)]);
    let (count, example) = rig.warned(Warning::MissingSibling);
    assert!(count == 1 && example.contains("running"), "{count} {example}");
}

#[test]
fn series_that_get_one_output_series_are_reported() {
    let mut rig = Rig::new("into = 'root.lines.{{.node2}}.temp'");
    rig.write("root.sg.l1.a.t", &[(1, 4.0)]).write("root.sg.l2.a.t", &[(1, 4.0)]);
    assert_eq!(rig.warned(Warning::Merged).0, 0);
    rig.write("root.sg.l1.b.t", &[(1, 100.0)]);
    assert!(
        rig.warned(Warning::Merged).1.contains("root.lines.l1.temp"),
        "{:?}",
        rig.warned(Warning::Merged)
    );
}

#[test]
fn a_key_that_would_do_nothing_or_merge_series_is_a_warning_at_load() {
    let hook = "[sinks.hook]\ntype = 'http'\nendpoint = 'http://a/{{device}}'";
    let stream =
        "[streams.ovens]\nurl = 'mqtt://a'\ndatasource = 'x'\nfields = 'id STRING, heat FLOAT'\nkey = 'id'";
    for (keys, expected) in [
        (
            "where = 'value > limit'\nwith.limit = 50\noverrides.'root.sg.b2' = { limt = 60 }",
            "did you mean `limit`",
        ),
        ("path = 'root.sg.*.*.t'\ninto = 'root.lines.{{.node2}}.temp'", "`into`"),
        ("sinks = ['pager']\nalert = { when = 'true', per = 'series' }", "`alert.per` has no effect"),
        ("sinks = ['pager']\nalert.when = 'true'\ninto = 'root.x.y'", "`into` has no effect"),
        (
            "alert.when = 'value > limit'\noverrides.'root.sg.kiln' = { limit = 50 }",
            "`limit` is NULL for the series",
        ),
        ("where = 'value > 50'\nalert.when = 'value>50'", "`where` leaves out all that would resolve"),
        ("where = 'abs(value - kept.value) > 0.5'", "`kept` is NULL until"),
        ("alert = { silent_for = '1m', labels.device = 'plant' }", "do not tell series apart"),
        (
            "alert = { when = 'true', labels = { series = '', sensor = '{{.measurement}}' } }",
            "do not tell series apart",
        ),
        ("alert = { silent_for = '1m', annotations.a = '{{.measurement}}' }", "a silent device has none"),
        ("path = 'root.sg.*.t'\nalert.silent_for = '1m'\ninto = 'root.s.x.off'", "`into` leaves out"),
        ("path = 'root.sg.*.t'\ninto = 'root.o.{{.node2}}.{{.node7}}'", "{{.node7}} will be empty"),
        ("path = 'root.*'", "matches no series"),
        ("path = 'root.sg.*'", "a last `*` stands for a measurement"),
        ("where = 'value BETWEEN 10 AND -5'", "the lower bound comes first"),
        ("where = '\"measurement\" = \"t\"'", "a name takes no quotes"),
        ("where = '\"value\" > limit'\nwith.limit = 5", "a name takes no quotes"),
        ("where = 'device LIKE \"root.sg.*\"'", "the star is only a star"),
        ("path = 'root.sg.*.t'\nwhere = 'node(4) = \"a\"'", "node(4) will be NULL"),
        ("where = 'kept.value <> value AND device <> \"null or\"'", "`kept` is NULL until"),
        ("script_memory = '1GiB'", "`script_memory` has no effect"),
        ("where = 'value > 1'\nstate.expire_after = '1h'", "`state` has no effect"),
        ("[journal]\nkeep = ['root.*']", "journal.keep has root.*"),
        ("[streams.plugs]\nurl = 'mqtt://a'\ndatasource = 'tele/+/SENSOR'", "it has no KEY"),
        ("where = 'value > 1'\nmax_ahead = '1s'", "`max_ahead` has no effect"),
        ("batch_size = 1000\nqueue_size = 2", "`batch_size` is above"),
        (&format!("path = 'root.oven'\nsources = ['ovens']\n{stream}"), "no series of the streams"),
        (&format!("path = 'root.ovens.heat'\nsources = ['ovens']\n{stream}"), "lacks the node"),
        (&format!("{stream}\nfailover = ['mqtts://b']"), "only some of its brokers have TLS"),
        (&format!("sources = ['ovens', 'in']\n{stream}\nstore = 'local'"), "only from the log"),
        (&format!("sinks = ['hook']\n{hook}"), "`endpoint` has a {{…}} that is no placeholder"),
    ] {
        let warnings = load(&trigger(keys), "").unwrap().warnings();
        assert!(warnings.concat().contains(expected), "{keys}: {warnings:?}");
    }
    for sound in [
        "path = 'root.sg.*.t'\ninto = 'root.lines.{{.node2}}.temp'",
        "where = 'mode = \"on\" AND value BETWEEN 1 AND 2 AND 1 = 1 AND node(9) LIKE \"*%\"'\nwith.mode = 'on'",
        "where = 'value > previous'\nstate.expire_after = '1h'",
        "where = 'kept.value IS NULL OR abs(value - kept.value) > 0.5'",
        "alert = { silent_for = '1m', labels.device = '{{.device}}' }\ninto = '{{.device}}.off'",
        "path = 'root.sg.*.t'\nalert = { when = 'true', labels = { series = '', line = '{{.node2}}' } }",
        &format!("path = 'root.ovens.*.heat'\nsources = ['ovens']\n{stream}"),
    ] {
        let warnings = load(&trigger(sound), "").unwrap().warnings();
        assert!(!warnings.concat().contains("trigger t:"), "{sound}: {warnings:?}");
    }
}

#[test]
fn a_series_that_is_expected_as_a_device_is_reported() {
    let mut rig = paging("alert = { silent_for = '1m', expected = ['root.sg.d.s'] }");
    assert_eq!(rig.write(SERIES, &[(1, 1.0)]).warned(Warning::ExpectedSeries), (1, SERIES.into()));
}

#[test]
fn an_expected_device_whose_points_all_come_below_it_is_reported_once_it_fires() {
    let nested = "root.sg.d.energy.power";
    for (has_own_series, count) in [(false, 1), (true, 0)] {
        let mut rig = paging("alert = { silent_for = '1m', expected = ['root.sg.d'] }");
        rig.write(nested, &[(1, 1.0)]);
        if has_own_series {
            rig.write(SERIES, &[(1, 1.0)]);
        }
        assert_eq!(rig.wait("2m").write(nested, &[(2, 1.0)]).warned(Warning::ExpectedParent).0, count);
    }
}

#[test]
fn a_correction_of_a_window_that_began_before_the_first_point_is_reported() {
    let mut rig =
        Rig::new("window = { time = '10ms', align = true, correct_for = '1s' }\nselect = 'sum(value)'");
    assert_eq!(rig.write_times([15, 25, 35, 22]).warned(Warning::PartialWindow).0, 0);
    assert_eq!(rig.write_times([17, 3]).warned(Warning::PartialWindow).0, 2);
}

#[test]
fn alerts_that_merge_under_a_path_without_wildcards_are_reported() {
    let fire = |keys: &str| {
        let mut rig = Rig::new(&format!("path = 'root.sg.line'\n{keys}"));
        rig.write("root.sg.line.a.t", &[(NOW, 1.0)]).write("root.sg.line.b.t", &[(NOW, 1.0)]).wait("2m");
        [Warning::MergedAlerts, Warning::Merged].map(|warning| rig.warned(warning).0)
    };
    assert_eq!(fire("sinks = ['pager']\nalert = { when = 'true', labels.series = 'line' }"), [1, 0]);
    assert_eq!(fire("alert.silent_for = '1m'\ninto = 'root.s.line.off'"), [0, 1]);
    assert_eq!(fire("alert.when = 'true'\ninto = 'root.s.line.hot'"), [0, 1]);
    assert_eq!(fire("sinks = ['pager']\nalert.silent_for = '1m'\ninto = 'root.s.line.off'"), [0, 0]);
    assert_eq!(fire("alert.when = 'true'"), [0, 0]);
}
