//! The page while things go wrong, at a phone's width.

use super::*;

/// Lists what a phone's user could not read or hit: a page wider than the screen, a small button, a narrow cell, or
/// a contrast below 4.5 in a pill.
const FLAWS: &str = "(() => {
  const shown = (selector) => [...document.querySelectorAll(selector)].filter((one) => one.checkVisibility());
  const canvas = document.createElement('canvas').getContext('2d', { willReadFrequently: true });
  const luminance = (...layers) => {
    for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((one) => ((one / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const contrast = (pill) => {
    const [own, below] = [pill, pill.closest('.card, body')].map((one) => getComputedStyle(one));
    const ratio = luminance(own.color) / luminance(below.backgroundColor, own.backgroundColor);
    return Math.max(ratio, 1 / ratio);
  };
  return [
    ...shown('body *').filter((one) => one.getBoundingClientRect().right > innerWidth),
    ...shown('button').filter((one) => one.offsetHeight < 44),
    ...shown('td').filter((one) => one.offsetWidth < 250),
    ...shown('#verdict, .state').filter((one) => contrast(one) < 4.5),
  ].map((one) => one.outerHTML.slice(0, 200));
})()";

#[track_caller]
fn assert_fits_a_phone(page: &Browser) {
    for scheme in ["light", "dark"] {
        page.emulate(390, scheme);
        assert_eq!(page.evaluate(FLAWS), json!([]));
    }
}

#[test]
fn a_hanging_receiver_a_firing_alert_and_skips_of_a_kafka_source_show_on_a_phone() {
    let (kafka, receiver) = (Kafka::shared(), Receiver::start());
    let (topic, gate) = (kafka.topic(1), Gate::to(receiver.port));
    let more = "where = 'value > 1'\n[triggers.hot]\npath = 'root'\nsinks = ['out']\nalert = { when = 'value > 100', annotations.now = 'It is {{.value}}' }";
    let source = kafka.source(&topic, "start = 'beginning'");
    let sidecar = Sidecar::new(&Sidecar::route(&source, &Receiver::sink_at(gate.port), more)).started();
    let page = Browser::showing(&sidecar);
    page.wait_for("#verdict", "All is well");
    assert_fits_a_phone(&page);
    page.click("#trace .primary");
    page.wait_for("#trace .note", "Tracing");

    gate.valve.shut();
    for (time, value) in [(1, 0), (2, 105)] {
        let point = json!({ "device": "root.plant.line_7.boiler", "measurement": "temperature", "timestamp": time, "value": value });
        kafka.produce(&topic, 0, &point.to_string());
    }
    page.wait_for("#verdict", "the sink out does not answer");
    assert_eq!(sidecar.metric("points_retried_total"), 0.0, "the sink is named before its send times out");
    page.wait_for("#sinks .state", "not answering");
    page.wait_for("#verdict", "the trigger hot has 1 alert firing");
    page.wait_for("#alerts td", "It is 105");
    page.wait_for("#triggers .skipped", "1 (where)");
    page.wait_for("#trace td", "queued");
    assert_fits_a_phone(&page);

    // A page that is opened later begins with what has happened.
    let history = || serde_json::from_str::<Value>(&sidecar.api("history", &[], &Value::Null).1).unwrap();
    wait_until("a sample", || history()["sinks"]["out"]["lags"][0].as_f64() > Some(0.0));
    page.reload();
    page.wait_for("#verdict", "Needs attention");
    let line = page.evaluate("document.querySelector('#sinks .lag polyline').points.numberOfItems");
    assert!(line.as_u64() > Some(1), "{line}");
    assert_eq!(page.console(), json!([]));
}

#[test]
fn a_lost_session_can_be_acknowledged_and_garbage_be_paged_through_and_dropped() {
    let mut broker = Mosquitto::start();
    let sidecar = Sidecar::new(&Sidecar::route(&broker.source("in", ""), "type = 'stdout'", "")).started();
    let page = Browser::showing(&sidecar);
    broker.stop();
    broker.start_again();
    page.wait_for("#problems", "no longer had its session");
    page.wait_for("#problems .note", " ago");
    page.wait_for("#sources .state", "up");
    page.tab_to("#problems button");
    page.press(ENTER);
    page.wait_for("#verdict", "All is well");

    broker.publish("in", "first garbage");
    page.wait_for("#letters summary", "JSON");
    page.tab_to("#letters summary");
    page.press(ENTER);
    page.wait_for("#letters pre", "first garbage");
    broker.publish_with("in", &["-l"], &"garbage\n".repeat(59));
    page.wait_for("#letters .note", "Page 1 of 60");
    assert!(page.has_focus("#letters summary"));
    assert_eq!(page.texts("#letters details[open] pre"), ["first garbage"]);
    assert_fits_a_phone(&page);

    page.click("#letters [name=newer]");
    page.wait_for("#letters .note", "Page 2");
    assert_eq!(page.texts("#letters summary").len(), 10);
    page.click("#letters tbody button:last-child");
    assert!(page.confirm().contains("the dead letter 51"));
    page.wait_for("#verdict", "59 dead letters");
    page.click("#letters [name=drop]");
    page.confirm();
    page.wait_for("#verdict", "All is well");
    page.wait_for("#letters .note", "None");
}
