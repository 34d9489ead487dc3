//! State that is saved and restored, or migrated to a changed definition.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::journal::FrameKind;
use crate::model::Watermark;
use crate::testing::seeded;

/// Each output as a line that starts with its sinks.
#[derive(Default)]
pub struct Recorder(pub Vec<String>);

impl Output for Recorder {
    fn output(&mut self, frame_kind: &FrameKind, _: Precision, batches: &Batches) {
        let to =
            if let FrameKind::Output { sinks, .. } = frame_kind { sinks.join(",") } else { "store".into() };
        self.0.extend(
            batches.iter().flat_map(|batch| batch.each_point()).map(|point| format!("{to} {point:?}")),
        );
    }

    fn dead_letter(&mut self, _: &str, reason: String, _: Precision, points: &Batches) {
        self.0.push(format!("{reason} {:?}", crate::testing::lines(points)));
    }
}

const SCRIPT: &str = "
const sums = createWindow({ time: '9s', step: '4s', idle: '20s' }, (all) => {
  const value = all.reduce((sum, one) => sum + one.value, 0);
  (value > 15 ? raise : resolve)({ ...all[0], value }, { annotations: { sum: '{{.value}}' } });
});
function onCreate() { state.calls = 0n; }
function fire(point) {
  sums.add(point);
  const seen = (state[point.series] ??= { values: new Set(), last: point, zero: -0, at: new Date() });
  seen.values.add(point.value);
  if (++state.calls % 7n == 0n) throw new Error('unlucky');
  const value = [state.calls, [...seen.values], seen.last.type, 1 / seen.zero, +seen.at, Math.random(), Object.keys(state)];
  emit({ ...point, value: value.join() });
  if (point.value == 0) delete state[point.series];
  if (point.value == 1) clearTimer(point.device); else setTimer(point.device, point.value * 1000);
}
function onTimer(device) {
  emit({ device, measurement: 'timer', timestamp: Date.now(), value: Math.random() });
  if (Math.random() < 0.5) setTimer(device, '7s');
}";
const LOGICS: [&str; 17] = [
    "window = { time = '10s', step = '4s', grace = '200ms', correct_for = '9s', idle = '20s' }
     select = { a = 'avg(value / 3)', t = 'time_avg(value)', i = 'increase(value)' }\nwhere = 'value > 0'",
    "window = { time = '1h', align = true, timezone = 'Asia/Kolkata', duplicates = 'keep', idle = '1s' }
     select = 'sum(value / 7) + last(value)'\ngroup_by = 'node(1)'\ninto = 'root.all.s'",
    "window = { time = '5s', align = true, correct_for = '5s' }\nselect = 'sum(value / 7) + duration(value > 4)'
     group_by = 'device'\ninto = '{{.device}}.all'\nstate = { max_size = '8KiB', expire_after = '1m' }",
    "window = { time = '5s', align = true, grace = '1s' }\ngroup_by = 'measurement'\nsinks = ['pager']
     alert.when = 'max(value - coalesce(previous, 0)) > latest(root.sg.d0.s0)'",
    "select = 'value * latest.s0 + age(latest(root.sg.d1.s0))'\nstate.expire_after = '1m'",
    "alert = { when = 'value > latest.s0', for = '6s' }",
    "alert = { when = 'value > latest.s0 + 2', clear = 'value < 5', for = '2s' }\ngroup_by = 'device'\nsinks = ['pager']",
    "alert.silent_for = '20s'\ngroup_by = 'measurement'\nsinks = ['pager']",
    "window = { size = 5, step = 2, idle = '15s' }\nselect = 'stddev(value) + percentile(value, 0.3) + max(value)'",
    "window = { time = '10s', step = '3s', idle = '20s', align = true }\nselect = 'avg(value / 3) + first(value)'",
    "window.size = 3\nselect = 'sum(value)'\nstate = { max_size = '4KiB', expire_after = '1m' }",
    "where = 'kept.value IS NULL OR abs(value - kept.value) > 3'\nselect = 'value - previous'",
    "alert = { when = 'value > 4', clear = 'value < 2', for = '6s', annotations.v = '{{.value}}' }",
    "window = { time = '5s', idle = '9s' }\nalert = { when = 'max(value) > 4', for = '12s' }",
    "alert = { silent_for = '20s', expected = ['root.sg.d0', 'root.sg.never'] }\nstate.expire_after = '1m'",
    "script = 't.js'",
    "script = 't.js'\nstate = { max_size = '4KiB', expire_after = '1m' }",
];

pub fn definition(keys: &str, script: &str) -> StageDefinition {
    let has_alerts = keys.contains("alert") || keys.contains("script");
    let sinks = if has_alerts && !keys.contains("sinks") { "sinks = ['out', 'pager']\n" } else { "" };
    load(&trigger(&format!("{sinks}{keys}")), script).unwrap().stages(false).remove("t").unwrap()
}

pub fn stage(definition: StageDefinition) -> Stage {
    Stage::new(definition, &StageContext::default()).unwrap()
}

/// What the journal would hold.
enum Frame {
    Points(Batches),
    Tick { since: Micros },
}

fn read(stage: &mut Stage, (clock, frame): &(Micros, Frame), recorder: &mut Recorder) {
    match frame {
        Frame::Points(batches) => {
            let arrival = Arrival { clock: *clock, ..Arrival::default() };
            for batch in batches.iter() {
                stage.take(&batch, arrival, recorder);
            }
        }
        Frame::Tick { since } => {
            stage.tick(&[("in".into(), Watermark { since: *since, until: *clock }.into())].into(), recorder);
        }
    }
    stage.flush(recorder);
}

fn random_journal(rng: &mut fastrand::Rng) -> Vec<(Micros, Frame)> {
    let (mut clock, mut since) = (START, START);
    let frame = |_| {
        clock += 1_000_000 * if rng.u8(..12) == 0 { rng.i64(10..70) } else { rng.i64(0..3) };
        if rng.u8(..4) == 0 {
            since = if rng.u8(..8) == 0 { clock } else { since };
            return (clock, Frame::Tick { since });
        }
        let series = format!("root.sg.d{}.s{}", rng.u8(..3).min(rng.u8(..3)), rng.u8(..4).min(rng.u8(..4)));
        let points = (0..rng.i64(1..4)).map(|number| {
            (series.as_str(), clock / 1000 + number * 300 - rng.i64(0..400), Value::Int32(rng.i32(0..10)))
        });
        (clock, Frame::Points(batches_of(&Vec::from_iter(points))))
    };
    (0..200).map(frame).collect()
}

/// With `chance`, it saves a checkpoint here and there, and goes back to the last one here and there.
fn run(
    definition: &StageDefinition,
    journal: &[(Micros, Frame)],
    mut chance: Option<&mut fastrand::Rng>,
) -> BTreeSet<String> {
    let (mut recorder, mut rows, mut cursor) =
        (Recorder::default(), BTreeMap::<String, Vec<u8>>::new(), None);
    'restart: loop {
        let mut stage = stage(definition.clone());
        if cursor.is_some() {
            stage.begin_restore();
            let saved = rows.iter().map(|(key, bytes)| ("t", key.as_str(), Some(bytes.as_slice())));
            for rows in crate::store::chunks(saved) {
                stage.restore(rows).unwrap();
            }
        }
        stage.start(Arrival { clock: START, ..Arrival::default() }, &mut recorder);
        for (number, frame) in journal.iter().enumerate().skip(cursor.unwrap_or(0)) {
            read(&mut stage, frame, &mut recorder);
            match chance.as_mut().map(|rng| rng.u8(..30)) {
                Some(0..2) => continue 'restart,
                Some(2..8) => {
                    cursor = Some(number + 1);
                    for (_, key, bytes) in stage.take_changes().iter() {
                        rows.remove(key);
                        rows.extend(bytes.map(|bytes| (key.into(), bytes.into())));
                    }
                }
                _ => {}
            }
        }
        return recorder.0.into_iter().collect();
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn crashes_at_any_point_change_no_output(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let journal = random_journal(&mut rng);
        for keys in LOGICS {
            let definition = definition(keys, SCRIPT);
            let (unbroken, broken) = (run(&definition, &journal, None), run(&definition, &journal, Some(&mut rng)));
            prop_assert!(unbroken.len() > 3, "{}", keys);
            prop_assert_eq!(unbroken.symmetric_difference(&broken).next(), None, "{}", keys);
        }
    }
}

#[test]
fn a_checkpoint_holds_only_what_changed() {
    for keys in ["window.size = 9\nselect = 'sum(value)'", "script = 't.js'"] {
        let mut stage = stage(definition(keys, "function fire(p) { state[p.series] = p.value }"));
        let mut changes_after = |devices: std::ops::Range<i32>| {
            for device in devices {
                let batches = batches_of(&[(&format!("root.sg.d{device}.s"), 1, Value::Int32(1))]);
                read(&mut stage, &(START, Frame::Points(batches)), &mut Recorder::default());
            }
            stage.take_changes().iter().count()
        };
        assert_eq!([0..1000, 5..7, 0..0].map(&mut changes_after), [1000, 2, 0]);
    }
}

/// Writes 5 under the first definition. Returns what the change puts out, then an hour, and then a 7.
fn after_a_change(first: &str, second: Option<&str>, script: &str) -> String {
    let hour_later = START + 3_600_000_000;
    let write = |value| Frame::Points(batches_of(&[("root.sg.d.s", value, Value::Int64(value))]));
    let (mut old, mut new) =
        (stage(definition(first, script)), second.map(|keys| stage(definition(keys, script))));
    old.start(Arrival { clock: START, ..Arrival::default() }, &mut Recorder::default());
    read(&mut old, &(START, write(5)), &mut Recorder::default());
    let mut recorder = Recorder::default();
    old.migrate(new.as_mut(), START, &mut recorder).unwrap();
    if let Some(new) = &mut new {
        read(new, &(hour_later, Frame::Tick { since: START }), &mut recorder);
        recorder.0.push("out value: | }".into());
        read(new, &(hour_later, write(7)), &mut recorder);
    }
    let values = recorder
        .0
        .iter()
        .filter_map(|line| line.strip_prefix("out")?.split("value: ").nth(1)?.strip_suffix(" }"));
    Vec::from_iter(values.map(|value| value.split(['(', ')']).nth(1).unwrap_or(value))).join(" ")
}

#[test]
fn a_checkpoint_of_a_long_window_holds_only_the_points_near_the_change() {
    let mut stage = stage(definition("window = { time = '1h', grace = '1s' }\nselect = 'sum(value)'", ""));
    let mut bytes_after = |times: std::ops::Range<i64>| {
        let points = Vec::from_iter(times.map(|time| ("root.sg.d.s", time, Value::Double(1.0))));
        read(&mut stage, &(START, Frame::Points(batches_of(&points))), &mut Recorder::default());
        stage.take_changes().iter().map(|(_, _, bytes)| bytes.map_or(0, <[u8]>::len)).sum::<usize>()
    };
    let [all, appended, late] = [0..100_000, 100_000..100_001, -1..0].map(&mut bytes_after);
    assert!(appended < all / 300 && late < all / 300, "{all} {appended} {late}");
}

#[test]
fn a_changed_trigger_keeps_the_state_that_still_fits() {
    let window = "window.size = 2\nselect = 'sum(value * k)'\nwith.k = 1";
    let alert = "alert.when = 'value > lo'\nalert.labels.a = '{{.x}}'\nwith = { lo = 1, x = 1 }";
    let pending = &*format!("{alert}\nalert.for = '1m'");
    let expected = "alert.silent_for = '1m'\nalert.expected = ['root.sg.d', 'root.sg.never']";
    let late = "window = { time = '2ms', grace = '0s' }\nselect = 'sum(value)'";
    let group = "window = { time = '2ms', align = true, idle = '1m' }\nselect = 'sum(value)'\ngroup_by = 'device'\ninto = 'root.a.b'";
    let doubled = &*late.replace("sum(value)", "sum(value * 2)");
    let latest = "select = 'coalesce(latest.s + value, 0)'";
    for (first, from, to, outputs) in [
        (late, "grace", "correct_for = '1m', grace", "| 5"),
        (late, "2ms", "1ms", "|"),
        (doubled, "select", "where = 'coalesce(previous, 1) > 0'\nselect", "|"),
        (group, "root.a.b", "root.a.c", "5 |"),
        (group, "'device'", "'measurement'", "|"),
        (latest, "+", "*", "| 49"),
        (window, "with", "having = 'true'\nwith.a = 0\nwith", "| 12"),
        (window, "sum", "max", "|"),
        (alert, "lo = 1", "lo = 2", "|"),
        (alert, "x = 1", "x = 2", "false true |"),
        (alert, "with", "sinks = ['out']\nwith", "false true |"),
        (alert, "lo = 1, x = 1", "lo = 6, x = 2", "false | true"),
        (alert, "alert.when = 'value > lo'", "alert.silent_for = '1m'", "false |"),
        (pending, "x = 1", "x = 2", "true |"),
        (pending, "lo = 1", "lo = 100", "|"),
        (pending, "1m", "2h", "|"),
        (expected, "'root.sg.d', 'root.sg.never'", "", "true | false"),
        (expected, "1m", "2h", "|"),
    ] {
        assert_eq!(after_a_change(first, Some(&first.replace(from, to)), ""), outputs, "{first}: {to}");
    }
    assert_eq!(after_a_change(alert, None, ""), "false");

    let script = "function fire(p) { raise(p); emit({ ...p, value: state.sum = (state.sum ?? 0) + p.value }) }
                  function onDrop() { emit({ device: 'root.d', measurement: 's', timestamp: 0, value: -state.sum }) }";
    let with_script = |more: Option<&str>| {
        after_a_change(
            "script = 't.js'",
            more.map(|more| format!("script = 't.js'\n{more}")).as_deref(),
            script,
        )
    };
    assert_eq!(with_script(Some("max_ahead = '1h'")), "| 12.0");
    assert_eq!(with_script(Some("with.a = 1")), "false | true 12.0");
    assert_eq!(with_script(None), "-5.0 false");
}
