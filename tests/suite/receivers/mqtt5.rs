//! MQTT 5 against Mosquitto, and the way back to 3.1.1.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;

use super::*;

#[test]
fn a_denied_topic_holds_its_points_and_says_why_until_it_is_allowed() {
    for qos in [1, 2] {
        let acl = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&acl, "topic read #\ntopic write out/root.a\n").unwrap();
        let mut broker = Mosquitto::with(&format!("acl_file {}", acl.path().display()));
        let received = broker.subscribe("out/#").received;
        let sink = broker.sink("out/{{.device}}") + &format!("qos = {qos}");
        let mut sidecar =
            Sidecar::forwarding(&sink, "queue_number = 1\nbatch_size = 20\nlinger = '1h'").started();
        let mut wal = sidecar.wal("root.sg-1");
        wal.write("root.a", 0..10);
        wal.write("root.b", 0..110);
        let cause = sidecar.wait_for_log("needs fixing")["cause"].to_string();
        assert!(cause.contains("not authorized") && cause.contains("ACL"), "{cause}");
        wait_until("retries", || sidecar.metric("points_retried_total") >= 60.0);
        assert_eq!((sidecar.metric("points_delivered_total"), sidecar.metric("sink_up")), (0.0, 0.0));

        std::fs::write(&acl, "topic readwrite #\n").unwrap();
        broker.process.signal(Signal::HUP);
        assert_eq!(received.ledger(120).duplicates(), 0);
        sidecar.wait_for_metric("points_delivered_total", 120);
    }
}

#[test]
fn a_point_above_the_broker_s_limit_is_dead_lettered_and_not_counted_as_delivered() {
    for limit in ["max_packet_size 2000", "message_size_limit 2000"] {
        let mut broker = Mosquitto::with(limit);
        let received = broker.subscribe("out").received;
        let sidecar = Sidecar::forwarding(&broker.sink("out"), "").started();
        let mut wal = sidecar.wal("root.sg-1");
        wal.write("root.d", 0..100);
        wal.write_text("root.d", 100..101, &"x".repeat(3000));
        wal.write("root.d", 101..102);
        received.wait_for(101);
        assert_eq!(received.times(), Vec::from_iter((0..100).chain([101])));
        sidecar.wait_for_metric("points_delivered_total", 101);
        assert_eq!(sidecar.metric("points_dead_lettered_total"), 1.0, "{limit}");
    }
}

#[test]
fn a_sink_follows_the_broker_s_qos_window_and_keep_alive_under_its_own_id() {
    for qos in [1, 2] {
        let mut broker = Mosquitto::with(&format!(
            "max_qos {qos}\nmax_inflight_messages 2\nmax_keepalive 10\nlog_type debug"
        ));
        let sink = broker.sink("out/{{.device}}") + "client_id = 'plant-1'\nkeep_alive = '1s'";
        let mut sidecar = Sidecar::forwarding(&sink, "queue_number = 2").started();
        let mut wal = sidecar.wal("root.sg-1");
        for device in 0..40 {
            wal.write(&format!("root.d{device}"), 0..1);
        }
        sidecar.wait_for_metric("points_delivered_total", 40);
        broker.wait_for_count_in_log("Received PINGREQ from plant-1", 4);
        assert_eq!(broker.count_in_log("as plant-1 (p5, c1, k1)"), 1);
        assert_eq!(broker.count_in_log(&format!("Received PUBLISH from plant-1 (d0, q{qos}")), 40);
        assert_eq!(
            (sidecar.metric("points_retried_total"), sidecar.log().contains("highest QoS")),
            (0.0, qos == 1)
        );
        broker.stop();
    }
}

/// Stands before a broker, and meets a CONNECT of MQTT 5 with this answer and a hang-up.
fn without_mqtt5(broker: &Mosquitto, answer: &'static [u8]) -> u16 {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), broker.port);
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut connect = [0; 200];
            let len = client.read(&mut connect).unwrap();
            if connect[8] == 5 {
                client.write_all(answer).unwrap();
                continue;
            }
            let mut server = TcpStream::connect(("127.0.0.1", target)).unwrap();
            server.write_all(&connect[..len]).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
            {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    port
}

#[test]
fn a_sink_falls_back_to_3_1_1_and_says_what_that_costs() {
    let broker = Mosquitto::start();
    for answer in [&[0x20, 2, 0, 1][..], &[]] {
        let sink = format!(
            "type = 'mqtt'\nurl = 'mqtt://127.0.0.1:{}'\ntopic = 'out'\n",
            without_mqtt5(&broker, answer)
        );
        let mut sidecar = Sidecar::forwarding(&sink, "").started();
        sidecar.wal("root.sg-1").write("root.d", 0..1);
        sidecar.wait_for_metric("points_delivered_total", 1);
        sidecar.wait_for_log("has no MQTT 5");
        let strict = Sidecar::forwarding(&(sink + "protocol_version = 5"), "");
        assert!(!strict.output(&["check", "--connect"]).status.success());
    }
}

#[test]
fn a_source_keeps_its_session_of_3_1_1_through_each_change_of_version() {
    let broker = Mosquitto::start();
    let config = |more: &str| Sidecar::route(&broker.source("in", more), "type = 'stdout'", "");
    let mut sidecar = Sidecar::new(&config("")).started();
    let steps = [("'auto'", 2, 0), ("5", 2, 1), ("'auto'", 2, 2), ("'3.1.1'", 3, 2)];
    for (time, (version, of_v3, of_v5)) in steps.into_iter().enumerate() {
        sidecar.stop();
        let payload =
            json!({ "device": "root.d", "measurement": "s", "timestamp": time, "value": 1 }).to_string();
        let properties = ["-s", "-V", "5", "-D", "publish", "user-property", "name", "value"];
        broker.publish_with("in", &properties, &payload);
        sidecar.configure(&config(&format!("protocol_version = {version}")));
        sidecar.start();
        sidecar.stdout.wait_for(time + 1);
        assert_eq!(
            [broker.count_in_log("(p2, c0"), broker.count_in_log("(p5, c0")],
            [of_v3, of_v5],
            "{version}"
        );
        assert_eq!(sidecar.metric("gaps_total"), 0.0);
    }
    assert_eq!(sidecar.stdout.times(), [0, 1, 2, 3]);
}

#[test]
fn a_sink_may_not_take_a_source_s_client_id() {
    let broker = Mosquitto::start();
    let config = Sidecar::route(
        &broker.source("in", "client_id = 'a'"),
        &(broker.sink("out") + "client_id = 'a'"),
        "",
    );
    assert!(said(&Sidecar::new(&config).output(&["check"])).contains("whose session the sink would end"));
}

#[test]
fn a_source_of_mqtt_5_cuts_a_long_message_whatever_its_properties_and_goes_on() {
    let broker = Mosquitto::start();
    let source = broker.source("in", "protocol_version = 5\nmax_message_size = 1000\nqos = 2");
    let sidecar = Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", "")).started();
    let payload = json!({ "device": "root.d", "measurement": "s", "timestamp": 1, "value": 1 }).to_string();
    let long = "x".repeat(60_000);
    let property = ["-D", "publish", "user-property", "name", &long];
    broker.publish_with("in", &[&["-s", "-V", "5"][..], &property, &property, &property].concat(), &payload);
    broker.publish("in", &"x".repeat(500_000));
    broker.publish("in", &payload);
    assert_eq!(sidecar.stdout.wait_for(1), [point("root.d", "s", 1, 1)]);
    sidecar.wait_for_metric("dead_letters", 2);
}
