//! Conditions over several series: `latest`, and the alerts of groups.

use super::*;
use crate::metrics::Warning;

const PUMP: &str = "path = 'root.sg.*.flow'\nsinks = ['pager']";

impl Rig {
    fn set(&mut self, series: &str, time: i64, truth: bool) -> &mut Self {
        self.write_points(&[(series, time, Value::Boolean(truth))])
    }

    /// Takes the alerts so far, each as a label and whether it fires.
    fn alerts_by(&mut self, label: &str) -> Json {
        let pair = |alert: Simulated| json!([alert["labels"][label], alert["status"] == "firing"]);
        self.simulation.take_outputs().into_iter().map(pair).collect()
    }
}

#[test]
fn latest_is_the_newest_value_of_a_sibling_or_of_any_series() {
    let mut rig =
        Rig::new("path = 'root.sg.*.t'\nselect = 'value * latest.gain - latest(root.site.`air 1`.t)'");
    assert_eq!(rig.write("root.sg.d.t", &[(1, 5.0)]).values(), json!([]));
    assert_eq!(rig.warned(Warning::MissingLatest).0, 1);
    rig.write("root.site.`air 1`.t", &[(2, 1.0), (1, 100.0)])
        .write("root.sg.d.gain", &[(2, 2.0), (3, f64::NAN)]);
    rig.write("root.sg.other.gain", &[(2, 100.0)]);
    assert_eq!(rig.write("root.sg.d.t", &[(4, 5.0)]).values(), json!([9.0]));
    let mut batches = Batches::default();
    let mut batch = batches.begin("root.sg.d", ["t", "gain"], [5, 6].into_iter());
    for column in [[1, 1], [3, 4]] {
        batch.values(column.map(Value::Int32).iter().map(Some));
    }
    drop(batch);
    rig.simulation.write("in", Precision::Ms, &batches);
    assert_eq!(rig.values(), json!([2.0, 3.0]), "each row has the value that came with it");
}

#[test]
fn age_counts_the_seconds_to_the_point_and_an_exclusion_hides_nothing() {
    let mut rig = Rig::new("exclude = 'root.**.on'\nselect = 'age(latest.on)'");
    assert_eq!(rig.set("root.sg.d.on", 500, true).write_times([2000]).values(), json!([1.5]));
    assert_refused(&trigger("select = 'age(value)'"), "", "age takes what `latest` names");
    assert_refused(&trigger("select = 'latest(running)'"), "", "a sibling is latest.name");
}

#[test]
fn a_value_that_is_in_use_does_not_expire() {
    let mut rig = Rig::new("path = 'root.sg.*.s'\nwhere = 'latest.on'\nstate.expire_after = '2h'");
    rig.set("root.sg.d.on", 0, true);
    for time in 1..5 {
        assert_eq!(rig.wait("90m").write_times([time]).values(), json!([time]));
    }
}

#[test]
fn a_change_of_a_sibling_has_the_alert_judged_anew() {
    let mut rig =
        Rig::new(&format!("{PUMP}\nalert = {{ when = 'value = 0 AND latest.running', for = '2m' }}"));
    rig.write("root.sg.p1.flow", &[(0, 0.0)]).write("root.sg.p2.flow", &[(0, 0.0)]).wait("1h");
    assert_eq!(rig.set("root.sg.p1.running", 3_600_000, true).wait("119s").alerts_by("series"), json!([]));
    assert_eq!(rig.wait("1s").alerts_by("series"), json!([["root.sg.p1.flow", true]]));
    assert_eq!(
        rig.set("root.sg.p1.running", 3_800_000, false).alerts_by("series"),
        json!([["root.sg.p1.flow", false]])
    );
}

#[test]
fn a_change_of_any_series_has_all_alerts_judged_anew_also_those_on_windows() {
    for (window, value) in [("", "value"), ("window.time = '5ms'\n", "max(value)")] {
        let mut rig =
            Rig::new(&format!("{PUMP}\n{window}alert.when = '{value} > latest(root.site.d.limit)'"));
        rig.write("root.site.d.limit", &[(0, 9.0)]);
        rig.write("root.sg.a.flow", &[(0, 5.0), (5, 5.0)]).write("root.sg.b.flow", &[(0, 1.0), (5, 1.0)]);
        assert_eq!(
            rig.write("root.site.d.limit", &[(6, 2.0)]).alerts_by("series"),
            json!([["root.sg.a.flow", true]])
        );
    }
}

#[test]
fn a_sibling_has_the_window_alert_of_its_devices_group_judged_anew() {
    let keys = "group_by = 'device'\nwindow = { time = '1ms', align = true }\nalert.when = 'avg(value) = 0 AND latest.running'";
    let mut rig = Rig::new(&format!("{PUMP}\n{keys}"));
    rig.set("root.sg.p.running", 0, true).write("root.sg.p.flow", &[(0, 0.0), (1, 0.0)]).wait("1m");
    let alerts = rig.set("root.sg.p.running", 2, false).alerts_by("group");
    assert_eq!(alerts, json!([["root.sg.p", true], ["root.sg.p", false]]));
}

#[test]
fn judging_anew_has_the_earlier_points_and_is_not_hurried_by_a_fast_clock() {
    let now = START / 1000;
    let mut rig = Rig::new(&format!(
        "{PUMP}\nalert = {{ when = 'value < previous AND latest(root.site.d.t) > 30', for = '2m' }}"
    ));
    rig.write("root.sg.p.flow", &[(now - 1, 1.0), (now, 0.0)]).write("root.site.d.t", &[(now, 31.0)]);
    assert_eq!(rig.write("root.site.d.t", &[(now + 300_000, 32.0)]).alerts_by("series"), json!([]));
    assert_eq!(rig.wait("2m").alerts_by("series"), json!([["root.sg.p.flow", true]]));
    assert_refused(&trigger("alert.when = 'row.a AND latest.b'"), "", "write `latest.` in place of `row.`");
}

#[test]
fn a_repeated_point_stays_as_it_was_counted_though_latest_has_changed() {
    let window = "path = 'root.sg.*.s'\nwindow = { time = '10ms', align = true, correct_for = '1s' }";
    for (keys, late) in
        [("where = 'latest.k > 0'\nselect = 'sum(value)'", 0), ("select = 'sum(value * latest.k)'", 1)]
    {
        let mut rig = Rig::new(&format!("{window}\n{keys}"));
        assert_eq!(
            rig.write_points(&[("root.sg.d.k", 0, Value::Int64(1))]).write_times([5, 10]).values(),
            json!([5])
        );
        assert_eq!(rig.write("root.sg.d.k", &[(11, 0.0)]).write_times([5]).values(), json!([]));
        assert_eq!(rig.write_times([6]).warned(Warning::NewerLatest).0, late);
    }
}

#[test]
fn a_timer_that_sets_itself_goes_off_alike_with_an_outage_and_without() {
    let script = "function fire() { setTimer('t', '7s') }
        function onTimer(name) { emit({ device: 'root.x.d', measurement: 's', timestamp: Date.now(), value: Math.random() }); setTimer(name, '7s') }";
    let [unbroken, broken] = [false, true].map(|is_down| {
        let mut rig = Rig::script("", script);
        rig.write_times([0]).simulation.wait(60_000_000, is_down);
        rig.wait("10s").readings()
    });
    assert_eq!(unbroken.as_array().unwrap().len(), 10);
    assert_eq!(broken, unbroken);
}

#[test]
fn a_groups_alert_lasts_while_its_condition_holds_for_any_series() {
    let keys = "path = 'root.sg.*.*.t'\nsinks = ['pager']\ngroup_by = 'node(2)'";
    let mut rig = Rig::new(&format!("{keys}\nalert = {{ when = 'value > 8', clear = 'value < 5' }}"));
    rig.write("root.sg.l1.a.t", &[(5, 9.0)])
        .write("root.sg.l1.b.t", &[(1, 9.0)])
        .write("root.sg.l1.c.t", &[(1, 0.0)]);
    assert_eq!(rig.alerts_by("group"), json!([["l1", true]]));
    rig.write("root.sg.l1.a.t", &[(6, 0.0)]).write("root.sg.l1.b.t", &[(2, 6.0)]);
    assert_eq!(rig.alerts_by("group"), json!([]));
    assert_eq!(rig.write("root.sg.l1.b.t", &[(3, 4.0)]).alerts_by("group"), json!([["l1", false]]));

    let mut rig = Rig::new(&format!("{keys}\nalert.silent_for = '1m'"));
    rig.write("root.sg.l1.a.t", &[(0, 0.0)]).write("root.sg.l2.a.t", &[(0, 0.0)]).wait("50s");
    assert_eq!(
        rig.write("root.sg.l1.b.t", &[(0, 0.0)]).wait("50s").alerts_by("group"),
        json!([["l2", true]])
    );
}

#[test]
fn a_scripts_timers_go_off_in_the_order_of_their_times() {
    let script = "
        const say = (value) => emit({ device: 'root.x.d', measurement: 's', timestamp: Date.now() % 1e6, value });
        function fire(p) { setTimer('b', '3s'); setTimer('a', 2000); setTimer('never', 2500); if (p.value) throw 1 }
        function onTimer(name) { say(name); clearTimer('never'); if (name == 'a') setTimer('c', '1m') }";
    let mut rig = Rig::script("", script);
    rig.write_times([0]).wait("1s").write_times([1]).take(&["dead_letter"]);
    let base = (START / 1000) % 1_000_000;
    assert_eq!(
        rig.wait("1h").readings(),
        json!([[base + 2000, "a"], [base + 3000, "b"], [base + 62_000, "c"]])
    );
    for (script, expected) in [
        ("function fire() { setTimer('a', 1) }", "needs a function onTimer"),
        (
            "function fire() { setTimer('a', 'soon') } function onTimer() {}",
            "takes milliseconds or a duration",
        ),
        ("function fire() { setTimer(() => {}, 1) } function onTimer() {}", "name is a string"),
    ] {
        let reason = Rig::script("", script).write_times([0]).take(&["dead_letter"]).to_string();
        assert!(reason.contains(expected), "{reason}");
    }
}
