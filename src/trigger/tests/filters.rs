//! Tests of the steps that work on single points, such as `where`.

use super::*;

#[test]
fn where_select_and_into_apply_in_that_order_and_are_counted() {
    let mut rig = Rig::new(
        "where = 'value != 1'\nselect = '10 / value'\ninto = 'root.out.{{.node2}}.{{.measurement}}_x'",
    );
    rig.write("root.sg.`a.b`.`1`", &[(1, 1.0), (2, 0.0), (3, 4.0)]);
    rig.write_points(&[("root.sg.d.s", 4, Value::Boolean(true))]);
    assert_eq!(rig.take(&["series", "timestamp", "value"]), json!([["root.out.`a.b`.1_x", 3, 2.5]]));
    assert_eq!([Skip::Where, Skip::Null, Skip::Mismatch].map(|reason| rig.skipped(reason)), [1, 1, 1]);
    assert_eq!((rig.metrics.points_in.get(), rig.metrics.points_out.get()), (4, 1));
}

#[test]
fn a_rate_uses_the_previous_point_of_its_own_series() {
    let mut rig = Rig::new("select = '(value - previous) / (timestamp - previous.timestamp)'");
    rig.write("root.sg.d.a", &[(0, 0.0)]).write("root.sg.d.b", &[(0, 50.0), (5, 40.0)]);
    rig.write("root.sg.d.a", &[(10, 5.0), (4, 99.0), (20, 25.0)]);
    assert_eq!(rig.readings(), json!([[5, -2.0], [10, 0.5], [20, 2.0]]));
}

#[test]
fn a_row_gives_measurements_that_the_path_does_not_match() {
    let mut rig = Rig::new("path = 'root.sg.*.heat'\nselect = 'value + coalesce(row.`rel-humidity`, 100)'");
    let (heat, humidity) = ("root.sg.d.heat", "root.sg.d.`rel-humidity`");
    rig.write_points(&[
        (humidity, 1, Value::Int32(10)),
        (heat, 1, Value::Int32(1)),
        (heat, 2, Value::Int32(2)),
    ]);
    assert_eq!(rig.readings(), json!([[1, 11], [2, 102]]));
}

#[test]
fn the_longest_override_wins_for_each_attribute() {
    let mut rig = Rig::new(
        "select = \"a || with.b || coalesce(c, '-')\"\nwith = { a = 1, b = '007' }\n\
         overrides.'root.sg.x' = { a = 2, c = true }\noverrides.'root.sg.x.y' = { a = 3 }",
    );
    for series in ["root.sg.d.s", "root.sg.x.s", "root.sg.x.y.s"] {
        rig.write(series, &[(1, 0.0)]);
    }
    assert_eq!(rig.values(), json!(["1007-", "2007true", "3007true"]));
}

#[test]
fn a_mistake_in_the_logic_names_its_line_and_key() {
    for (keys, expected) in [
        ("where = 'value >'", "a.toml:7: triggers.t.where: column 8: expected a value"),
        ("wehre = 'true'", "triggers.t.wehre: unknown key; did you mean `where`?"),
        ("having = 'true'", "triggers.t.having: needs a `window`"),
        ("window = { size = 5 }", "triggers.t.window: needs `select`"),
        ("window = { size = 5 }\nselect = 'value'", "use an aggregate, such as avg(value)"),
        ("window = { size = 0 }", "triggers.t.window.size: expected a whole number from 1"),
        ("window = { time = 5 }", "triggers.t.window.time: expected a duration"),
        ("window = { time = '1s', step = '0s' }", "triggers.t.window.step: "),
        ("window = { size = 5, time = '1s' }", "triggers.t.window: needs either `size`"),
        ("window = { size = 5, align = true }", "triggers.t.window.align: is for windows by `time`"),
        ("window = { size = 5 }\nselect = 'percentile(value, 95)'", "a rank from 0 to 1"),
        ("into = 'root.{{.devise}}.s'", "unknown placeholder `devise`; did you mean `device`?"),
        ("into = 'root.s'", "triggers.t.into: must name a series"),
        ("into = 'plant.d.s'", "triggers.t.into: must start with `root`"),
        ("alert = {}", "triggers.t.alert: needs either `when` or `silent_for`"),
        (
            "alert = { when = 'true', labels.v = '{{.value}}' }",
            "alert.labels.v: labels are an alert's identity",
        ),
        ("alert = { when = 'true', labels.a-b = 'x' }", "alert.labels.a-b: a name has"),
        ("alert = { silent_for = '30d' }", "state.expire_after: is 7days, and must be longer"),
        (
            "alert = { silent_for = '1m', expected = ['root.x.d'] }",
            "root.x.d is not a device that the path covers",
        ),
        ("sinks = ['pager']", "pager takes alerts, and this trigger has no `alert` or `script`"),
    ] {
        assert_refused(&trigger(keys), "", expected);
    }
}

#[test]
fn output_that_comes_back_through_the_database_is_refused() {
    let hop = |name: &str, path: &str, into: &str| {
        format!("[triggers.{name}]\npath = '{path}'\ninto = '{into}'\nsinks = ['local']\n")
    };
    assert_refused(&trigger("sinks = ['local']"), "", "comes back to it through local (t → t)");
    assert_refused(&(LOG.to_owned() + &hop("a", "root.**.t", "root.copy.{{.measurement}}")), "", "(a → a)");
    assert_refused(&trigger("sinks = ['local']\nalert.when = 'value > 1'"), "", "(t → t)");
    let chain = LOG.to_owned() + &hop("a", "root.a", "root.b.s") + &hop("b", "root.b", "root.c.s");
    load(&chain, "").unwrap();
    assert_refused(&(chain + &hop("c", "root.c", "root.a.s")), "", "(c → a → b → c)");
    load(&(LOG.to_owned() + &hop("a", "root.**.t", "{{.device}}.{{.measurement}}_avg")), "").unwrap();

    let elsewhere =
        "[sinks.far]\ntype = 'iotdb'\nendpoint = 'http://far'\nusername = 'a'\npassword = 'b'\nfeeds = []";
    load(&format!("{}\n{elsewhere}", trigger("sinks = ['far']")), "").unwrap();
}
