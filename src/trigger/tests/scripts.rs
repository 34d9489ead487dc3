//! Tests of the API that scripts see, and of their limits.

use super::*;

const SERIES: &str = "root.sg.d.s";

/// What the expression gives in `fire(p)`, or why the call failed.
fn result_of(keys: &str, expression: &str) -> Json {
    let mut rig = Rig::script(
        keys,
        &format!(
            "let a; function onCreate(x) {{ a = x }}\nfunction fire(p) {{ emit({{ ...p, value: {expression} }}) }}"
        ),
    );
    let output = rig.write(SERIES, &[(1, 1.0)]).simulation.take_outputs().remove(0);
    output.get("dead_letter").or(output.get("value")).unwrap().clone()
}

#[test]
fn attributes_are_typed_and_can_be_overridden() {
    let with = "with = { n = 7, x = '1e2', on = 'TRUE', big = '9007199254740993' }\noverrides.'root.sg.d' = { n = 8 }";
    for (expression, expected) in [
        ("a.getInt('n') + a.of(p).getInt('n') + a.getDouble('x') + a.getInt('none', 1)", json!(116.0)),
        ("a.getBoolean('on') && a.has('n') && !a.has('none')", json!(true)),
        ("a.getLong('big')", json!(9_007_199_254_740_993_i64)),
        ("a.getString('n')", json!("7")),
        ("a.getDouble('on')", json!("t.js:2: TypeError: the attribute on is not a number")),
        ("a.getString('none')", json!("t.js:2: Error: the attribute none is not set in `with`")),
    ] {
        assert_eq!(result_of(with, expression), expected);
    }
}

#[test]
fn every_type_and_nanosecond_passes_through_unchanged() {
    let values = [
        Value::Boolean(true),
        Value::Int32(i32::MIN),
        Value::Int64(i64::MAX),
        Value::Int64(5),
        Value::Float(0.1),
        Value::Float(f32::INFINITY),
        Value::Double(-0.0),
        Value::Double(5.0),
        Value::Text("温\0\"".into()),
        Value::String("12".into()),
        Value::Timestamp(i64::MIN),
        Value::Date(20_260_131),
        Value::Blob(vec![0xca, 0xfe].into()),
        Value::Whole(20),
        Value::Digits("123456789012345678901234567890".into()),
    ];
    let input = batches_of(&Vec::from_iter(
        values.into_iter().zip(START * 1000 + 1..).map(|(value, time)| ("root.sg.`a.b`.`1`", time, value)),
    ));
    let config = load(&trigger("script = 't.js'"), "function fire(point) { emit(point) }").unwrap();
    let mut stage = Stage::new(config.stages(false).remove("t").unwrap(), &StageContext::default()).unwrap();
    let mut recorder = crashes::Recorder::default();
    for batch in input.iter() {
        stage.take(&batch, Arrival::new(START, Precision::Ns), &mut recorder);
    }
    stage.flush(&mut recorder);
    let expected = input.iter().flat_map(|batch| batch.each_point()).map(|point| format!("out {point:?}"));
    assert_eq!(recorder.0, Vec::from_iter(expected));
}

#[test]
fn a_timestamp_that_was_rounded_is_refused() {
    let mut rig = Rig::script("", "function fire(p) { emit({ ...p, timestamp: Number(p.timestamp) }) }");
    rig.precision = Precision::Ns;
    let reason = rig.write_times([START * 1000 + 1]).take(&["dead_letter"]);
    assert!(reason.to_string().contains("a BigInt above 2^53"), "{reason}");
}

#[test]
fn points_and_alerts_go_to_the_sinks_that_are_named_or_to_all() {
    let script = "export function fire(p) {
        emit(p, p.value > 1 ? 'other' : undefined);
        (p.value > 1 ? raise : resolve)(p, { annotations: { v: '{{.value}}' } }, 'pager');
    }";
    let mut rig = Rig::script("sinks = ['out', 'other', 'pager']", script);
    assert_eq!(
        rig.write(SERIES, &[(1, 2.0), (2, 3.0)]).take(&["sink", "annotations"]),
        json!([["other", null], ["other", null], ["pager", { "v": "2.0" }]])
    );
    assert_eq!(
        rig.write(SERIES, &[(3, 0.0)]).take(&["sink", "status"]),
        json!([["out", null], ["other", null], ["pager", "resolved"]])
    );
    assert_eq!(
        result_of("", "emit(p, 'outt')"),
        "t.js:2: Error: the trigger has no sink outt; did you mean `out`?"
    );
}

#[test]
fn the_batch_form_gets_up_to_1000_points() {
    let mut rig = Rig::script("", "const fireBatch = (all) => emit({ ...all[0], value: all.length });");
    assert_eq!(rig.write_times(0..2500).readings(), json!([[0, 1000.0], [1000, 1000.0], [2000, 500.0]]));
}

#[test]
fn a_failing_call_dead_letters_its_point_with_the_line_and_emits_nothing() {
    for start in ["", "async "] {
        let script =
            format!("{start}function fire(p) {{\r\n  emit(p);\r\n  if (p.value == 2) p.no.such = 1;\r\n}}");
        let mut rig = Rig::script("", &format!("\u{feff}{script}"));
        let failure = "t.js:3: TypeError: cannot set property 'such' of undefined";
        assert_eq!(
            rig.write_times(1..4).take(&["value", "dead_letter"]),
            json!([[2, failure], [1, null], [3, null]])
        );
        assert_eq!(rig.metrics.dead_lettered.get(), 1);
    }
}

#[test]
fn time_memory_and_stack_are_limited_and_the_next_point_goes_on() {
    for (runaway, expected) in [
        ("for (;;) {}", "t.js:1: it ran for more than script_timeout, 100ms"),
        ("for (;;) try { for (;;) {} } catch {}", "more than script_timeout"),
        ("/^(a+)+$/.test('a'.repeat(99) + 'b')", "more than script_timeout"),
        ("(function again() { Promise.resolve().then(again) })()", "more than script_timeout"),
        (
            "const again = () => { for (const _ of [1, 2]) Promise.resolve().then(again, again) }; again()",
            "more than script_",
        ),
        ("Promise.resolve().then(() => emit(p)); throw 'early'", "t.js: early"),
        ("for (const all = []; ; ) all.push('x'.repeat(99999))", "more than script_memory, 4.0 MiB"),
        ("new ArrayBuffer(1e9)", "more than script_memory"),
        ("(function deeper() { deeper() })()", "Maximum call stack size exceeded"),
        ("JSON.parse('['.repeat(500000))", "Maximum call stack size exceeded"),
    ] {
        let script = format!("function fire(p) {{ if (p.value == 1) {{ {runaway} }} emit(p) }}");
        let mut rig = Rig::script("script_timeout = '100ms'\nscript_memory = '4MiB'", &script);
        let outputs = rig.write_times([1, 2]).take(&["value", "dead_letter"]);
        let [failed, next] = outputs.as_array().unwrap().as_slice() else { panic!("{runaway}: {outputs}") };
        assert!(failed.to_string().contains(expected) && *next == json!([2, null]), "{runaway}: {outputs}");
    }
}

#[test]
fn a_promise_job_of_a_failed_call_does_not_run() {
    let script = "let runs = 0;
        function fire(p) {
          if (p.value == 1) { Promise.resolve().then(() => { runs++; Math.hypot(1) }); throw 'early' }
          emit({ ...p, value: runs + Math.hypot(3, 4) })
        }";
    assert_eq!(Rig::script("", script).write_times([1, 2]).take(&["value"])[1], json!(5.0));
}

#[test]
fn a_script_has_no_way_to_files_or_the_network() {
    let names = "['require', 'process', 'std', 'os', 'fetch', 'XMLHttpRequest', 'WebSocket', 'setTimeout']";
    assert_eq!(result_of("", &format!("{names}.filter(name => name in globalThis).join()")), "");
    for module in ["std", "os", "./t.js/../other.js"] {
        let script = format!("import * as m from '{module}';\nfunction fire() {{}}");
        assert_refused(&trigger("script = 't.js'"), &script, "triggers.t.script: t.js");
    }
}

#[test]
fn a_script_is_loaded_only_from_its_folder() {
    let dir = tempfile::tempdir().unwrap();
    let outside = dir.path().join("outside.js");
    std::fs::write(&outside, "function fire() {}").unwrap();
    std::fs::create_dir(dir.path().join("triggers")).unwrap();
    std::os::unix::fs::symlink(&outside, dir.path().join("triggers/link.js")).unwrap();
    for name in ["../outside.js", "link.js", outside.to_str().unwrap()] {
        let text = trigger(&format!("script = '{name}'")) + SINKS;
        let error =
            Config::parse(&dir.path().join("a.toml"), &text, &BTreeMap::new()).unwrap_err().to_string();
        assert!(error.contains("lies outside trigger_root_dir"), "{error}");
    }
}

#[test]
fn a_script_that_cannot_work_is_refused_at_load() {
    for (script, expected) in [
        ("function fire() {\n  let = ;\n}", "triggers.t.script: t.js:2: SyntaxError"),
        ("function fier() {}", "has neither a function fire(point) nor fireBatch(points)"),
        (
            "function fire() {}\nfunction onCreate(a) { a.getInt('lo') }",
            "t.js:2: Error: the attribute lo is not set",
        ),
        (
            "function fire() {}\ncreateWindow({ size: 0 }, fire)",
            "t.js:2: Error: createWindow: size: expected",
        ),
    ] {
        assert_refused(&trigger("script = 't.js'"), script, expected);
    }
    assert_refused(
        &trigger("script = 't.js'\nwhere = 'true'"),
        "",
        "triggers.t.where: does not go with a `script`",
    );
}

#[test]
fn the_clock_is_the_journals() {
    assert_eq!(
        result_of("", "new Date().toISOString() + Date.now()"),
        "2026-01-01T00:00:00.000Z1767225600000"
    );
    assert_eq!(result_of("", "Math.random()"), result_of("", "Math.random()"));
}

#[test]
fn an_idle_window_calls_back() {
    let script =
        "const w = createWindow({ size: 9, idle: '1m' }, all => emit({ ...all[0], value: all.length }));
                  const fire = p => w.add(p);";
    assert_eq!(Rig::script("", script).write_times(1..4).wait("1h").readings(), json!([[1, 3.0]]));
}

#[test]
fn a_point_that_would_come_back_to_the_script_is_refused_as_it_is_emitted() {
    let next = "[triggers.next]\npath = 'root.b'\ninto = 'root.sg.d.s'\nsinks = ['local']";
    let script =
        "function fire(p) { emit({ ...p, device: ['root.sg.e', 'root.b.d', 'root.c.d'][p.value] }) }";
    let mut rig = Rig::script(&format!("path = 'root.sg'\nsinks = ['local']\n{next}"), script);
    assert_eq!(
        rig.write_times(0..3).take(&["dead_letter"]),
        json!([
            "t.js:1: Error: root.sg.e.s would come back to this trigger (t → t); emit it under a path that the trigger does not take",
            "t.js:1: Error: root.b.d.s would come back to this trigger (t → next → t); emit it under a path that the trigger does not take",
            null,
        ])
    );
}

#[test]
fn a_key_that_would_have_no_effect_is_an_error() {
    assert_eq!(
        result_of("", "raise(p, { label: {} })"),
        "t.js:2: Error: an alert has no `label`; did you mean `labels`?"
    );
    let refusal = "t.js:2: TypeError: set a point's device and measurement, not its series";
    assert_eq!(result_of("", "emit({ ...p, series: 'root.x.y' })"), refusal);
}
