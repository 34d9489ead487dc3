//! `body`, `envelope`, placeholders in the URL and headers, and `check --send`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

const RECORDS: &str = r#"
body = '{"tag": "{{.series}}", "at": "{{.timestamp}}", "v": "{{.value}}"}'
envelope = '{"records": "{{.items}}"}'
"#;

#[test]
fn a_refused_point_is_found_by_halving_and_resent_in_the_corrected_shape() {
    let receiver = recording(|request| if request.has(r#""v":7}"#) { "422" } else { "200" });
    let mut sidecar = Sidecar::forwarding(&(receiver.sink() + RECORDS), "");
    sidecar.wal("root.sg-1").write("root.d", 0..120);
    sidecar.start();
    sidecar.wait_for_metric("points_delivered_total", 119);
    let requests = receiver.requests.lock().clone();
    assert_eq!(json_of(&requests[0])["records"].as_array().unwrap().len(), 50);
    let accepted = requests.iter().filter(|request| !request.has(r#""v":7}"#));
    let records =
        Vec::from_iter(accepted.flat_map(|request| json_of(request)["records"].as_array().unwrap().clone()));
    let expected =
        (0..120).filter(|time| *time != 7).map(|time| json!({ "tag": "root.d.s", "at": time, "v": time }));
    assert_eq!(records, Vec::from_iter(expected));

    let corrected = receiver.sink() + r#"body = '{"as text": "{{.value}} "}'"#;
    sidecar.reload(&Sidecar::route(Sidecar::WAL_SOURCE, &corrected, ""));
    sidecar.succeeds(&["dead-letters", "resend", "--all"]);
    assert_eq!(json_of(receiver.requests.lock().last().unwrap()), json!({ "as text": "7 " }));
}

#[test]
fn without_an_envelope_each_point_is_a_request_and_a_failure_repeats_only_that_one() {
    let count = AtomicUsize::new(0);
    let receiver = recording(move |_| if count.fetch_add(1, Relaxed) == 2 { "503" } else { "200" });
    let sidecar = Sidecar::forwarding(&(receiver.sink() + r#"body = '"{{.value}}"'"#), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..5);
    assert_eq!(Vec::from_iter(wait_for_requests(&receiver, 6).iter().map(json_of)), [0, 1, 2, 2, 3, 4]);
}

#[test]
fn a_batch_is_split_by_url_and_a_retry_skips_the_requests_that_were_taken() {
    let count = AtomicUsize::new(0);
    let receiver = recording(move |_| if count.fetch_add(1, Relaxed) % 2 == 1 { "429" } else { "200" });
    let sink =
        receiver.sink().replace("/in", "/{{.node1}}/in?of={{.series}}") + "headers.X-Device = '{{.device}}'";
    let sidecar = Sidecar::forwarding(&sink, "queue_number = 1\nbatch_size = 6\nlinger = '1h'").started();
    let mut wal = sidecar.wal("root.sg-1");
    for time in 0..2 {
        for device in ["root.a", "root.`../b?x=1#`", "root.`c\r\nEvil: 1`"] {
            wal.write(device, time..time + 1);
        }
    }
    sidecar.wait_for_metric("points_delivered_total", 6);
    let requests = receiver.requests.lock().clone();
    assert_eq!(requests.len(), 5);
    let accepted = requests.iter().step_by(2);
    assert_eq!(
        Vec::from_iter(accepted.map(|request| (&*request.line, &*request.headers["x-device"]))),
        [
            ("POST /a/in?of=root.a.s", "root.a"),
            ("POST /..%2Fb%3Fx%3D1%23/in?of=root.%60..%2Fb%3Fx%3D1%23%60.s", "root.`../b?x=1#`"),
            ("POST /c%0D%0AEvil%3A%201/in?of=root.%60c%0D%0AEvil%3A%201%60.s", "root.`c%0D%0AEvil:%201`"),
        ]
    );
    assert!(requests.iter().all(|request| json_of(request).as_array().unwrap().len() == 2));
}

#[test]
fn mqtt_and_kafka_take_a_body_and_an_envelope() {
    let (broker, kafka) = (Mosquitto::start(), Kafka::shared());
    let topic = kafka.topic(1);
    let config = format!(
        "{}[sinks.bus]\n{}retain = true\n{RECORDS}[sinks.hub]\n{}body = '{{\"{{{{.measurement}}}}\": \"{{{{.value}}}}\"}}'
        [triggers.all]\npath = 'root'\nsinks = ['bus', 'hub']",
        Sidecar::WAL_SOURCE,
        broker.sink("out"),
        kafka.sink(&topic)
    );
    let sidecar = Sidecar::new(&config).started();
    sidecar.wal("root.sg-1").write("root.d", 1..3);
    sidecar.wait_for_metric("points_delivered_total", 4);
    assert_eq!(kafka.records(&topic, "%k %s"), [r#"root.d {"s":1}"#, r#"root.d {"s":2}"#]);
    assert_eq!(
        broker.retained("out"),
        r#"{"records":[{"tag":"root.d.s","at":1,"v":1},{"tag":"root.d.s","at":2,"v":2}]}"#
    );
}

#[test]
fn an_alert_s_body_has_its_reading_and_attributes_and_a_missing_name_is_reported() {
    let receiver = recording(|_| "200");
    let sink = receiver.sink()
        + r#"format = 'alerts'
        body = '{"text": "{{.alertname}} is {{.status}} on {{.node1}}: {{.value}} > {{.limit}}", "team": "{{.team}}"}'"#;
    let mut sidecar = Sidecar::forwarding(&sink, "with.limit = 3\nalert.when = 'value > limit'").started();
    sidecar.wal("root.sg-1").write("root.d", 3..5);
    assert_eq!(
        json_of(&wait_for_requests(&receiver, 1)[0]),
        json!({ "text": "all is firing on d: 4 > 3", "team": null })
    );
    sidecar.wait_for_log("its alert has no {{.team}}");
    assert_eq!(sidecar.wait_for_log("missing_placeholder")["example"], "{{.team}} of all");
}

#[test]
fn a_sample_is_sent_and_shown_without_its_secrets() {
    let receiver = recording(|request| {
        let echo = format!(
            "{} {} {}",
            request.line,
            request.headers["authorization"],
            String::from_utf8_lossy(&request.body)
        );
        format!("400\r\n\r\nno: {echo}").leak()
    });
    let sink = receiver.sink().replace("/in", "/hooks/hunter2-in-the-path/{{.node1}}")
        + r#"bearer_token = 'hunter2-token'
        body = '{"user": "of ${USER_KEY}", "api_key": "hunter2-key", "v": "{{.value}}"}'"#;
    let sidecar = Sidecar::forwarding(&sink, "");
    let check = |sink: &str| {
        let mut command = afterwrite();
        command.args(["check", "--connect", "--send", sink, "--config"]).arg(sidecar.path("afterwrite.toml"));
        command.env("USER_KEY", "hunter2-user").output().unwrap()
    };
    let output = check("out");
    let printed = said(&output);
    assert_eq!((output.status.code(), receiver.requests.lock().len()), (Some(1), 1));
    assert!(receiver.requests.lock()[0].has("hunter2-user") && !printed.contains("hunter2"), "{printed}");
    for expected in
        ["/******/******/afterwrite\n", "authorization: ******", r#""v":1.5}"#, "400 Bad Request\nno: "]
    {
        assert!(printed.contains(expected), "{expected}: {printed}");
    }
    receiver.answer(|_| "204");
    assert!(said(&check("out")).contains("sink out: took the sample"));
    assert!(said(&check("outt")).contains("did you mean `out`"));
    assert!(!sidecar.path("data").exists());
}

#[test]
fn a_case_fails_on_another_body_and_shows_it() {
    let sidecar = Sidecar::forwarding(&(Receiver::sink_at(1) + RECORDS), "");
    let run = |body: &str| {
        let case = format!(
            "[[case]]\nname = 'n'\n[[case.step]]\nwrite = {{ 'root.d.s' = 2.5 }}\nexpect = [{{ body = {body} }}]"
        );
        std::fs::write(sidecar.path("afterwrite.test.toml"), case).unwrap();
        sidecar.output(&["test"])
    };
    assert!(run("{ records = [{ v = 2.5, at = 0, tag = 'root.d.s' }] }").status.success());
    let failed = run(r#"'{"records": [{"v": 2.5, "tag": "root.d.s"}]}'"#);
    assert_eq!(failed.status.code(), Some(1));
    assert!(
        said(&failed).contains(r#"body = '{"records":[{"tag":"root.d.s","at":0,"v":2.5}]}'"#),
        "{failed:?}"
    );
}
