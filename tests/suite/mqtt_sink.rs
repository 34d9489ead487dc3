//! The MQTT sink against Mosquitto.

use crate::support::*;

#[test]
fn qos_and_retain_reach_the_broker() {
    let mut broker = Mosquitto::start();
    for (number, settings) in ["qos = 'at_most_once'", "qos = 'at_least_once'", ""].into_iter().enumerate() {
        let topic = format!("out/{number}");
        let subscription = broker.subscribe(&topic);
        let sidecar = Sidecar::forwarding(&(broker.sink(&topic) + settings), "").started();
        sidecar.wal("root.sg-1").write("root.d", 0..1);
        subscription.received.wait_for(1);
        assert_eq!(*subscription.envelopes.lock(), [format!("{number} 0 {topic}")]);
    }
    let sidecar = Sidecar::forwarding(&(broker.sink("out/kept") + "retain = true"), "").started();
    sidecar.wal("root.sg-1").write("root.d", 5..6);
    sidecar.wait_for_metric("points_delivered_total", 1);
    let latecomer = broker.subscribe("out/#");
    assert_eq!(latecomer.received.wait_for(1), [point("root.d", "s", 5, 5)]);
    assert_eq!(*latecomer.envelopes.lock(), ["2 1 out/kept"]);
}

#[test]
fn a_topic_template_gives_each_series_its_own_level() {
    let mut broker = Mosquitto::start();
    let subscription = broker.subscribe("plant/+/+");
    let sink = broker.sink("plant/{{.device}}/{{.measurement}}");
    let sidecar = Sidecar::forwarding(&sink, "queue_number = 1\nbatch_size = 62\nlinger = '1h'").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.`a/#+`", 0..2);
    for device in 0..30 {
        wal.write(&format!("root.d{device}"), 0..2);
    }
    assert_eq!(subscription.received.ledger(62).duplicates(), 0);
    let envelopes = subscription.envelopes.lock();
    assert_eq!((envelopes.len(), &*envelopes[0]), (31, "2 0 plant/root.`a%2F%23%2B`/s"));
    assert_eq!(envelopes[30], "2 0 plant/root.d29/s");
}

#[test]
fn sinks_with_the_same_broker_and_login_share_their_connections() {
    let broker = Mosquitto::start();
    let sinks = [("a", "one"), ("b", "one"), ("c", "two")]
        .map(|(name, user)| format!("[sinks.{name}]\n{}username = '{user}'\n", broker.sink(name)));
    let rest = "[triggers.all]\npath = 'root'\nsinks = ['a', 'b', 'c']\n[forward]\nmqtt_pool_size = 2";
    let sidecar = Sidecar::new(&format!("{}{}{rest}", Sidecar::WAL_SOURCE, sinks.concat()));
    let mut wal = sidecar.wal("root.sg-1");
    for device in 0..20 {
        wal.write(&format!("root.d{device}"), 0..500);
    }
    let sidecar = sidecar.started();
    sidecar.wait_for_metric("points_delivered_total", 30_000);
    assert_eq!([broker.count_in_log("u'one'"), broker.count_in_log("u'two'")], [2, 2]);
}

#[test]
fn a_broker_that_restarts_without_our_session_gets_what_was_waiting() {
    let mut broker = Mosquitto::start();
    let sidecar = Sidecar::forwarding(&(broker.sink("out") + "retain = true"), "").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..1);
    sidecar.wait_for_metric("points_delivered_total", 1);
    broker.stop();
    wal.write("root.d", 1..2);
    sidecar.wait_for_metric("sink_up", 0);
    broker.start_again();
    assert_eq!(broker.subscribe("out").received.wait_for(1), [point("root.d", "s", 1, 1)]);
}

#[test]
fn a_message_stays_within_the_broker_s_limit_and_a_point_above_it_is_dead_lettered() {
    let mut broker = Mosquitto::with("max_packet_size 21000");
    let received = broker.subscribe("out").received;
    let sidecar = Sidecar::forwarding(&(broker.sink("out") + "max_message_size = 20000"), "").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write_text("root.d", 0..10, &"x".repeat(6000));
    wal.write_text("root.d", 10..11, &"x".repeat(30_000));
    wal.write("root.d", 11..12);
    received.wait_for(11);
    assert_eq!(received.times(), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11]);
    assert_eq!(sidecar.metric("points_dead_lettered_total"), 1.0);
}

#[test]
fn a_refused_login_holds_the_points_until_it_is_corrected() {
    let certificates = Certificates::make();
    let (mut broker, port) = Mosquitto::guarded(&certificates);
    let received = broker.subscribe("out").received;
    let sink = |password: &str| {
        let login = format!("username = 'app'\npassword = '{password}'\n{}", certificates.client_settings());
        format!("type = 'mqtt'\nurl = 'mqtts://127.0.0.1:{port}'\ntopic = 'out'\n{login}")
    };
    let mut sidecar = Sidecar::forwarding(&sink("hunter3"), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..3);
    assert!(
        sidecar.wait_for_log("needs fixing")["cause"].as_str().unwrap().contains("username and password")
    );
    assert!(!sidecar.log().contains("hunter3"));
    sidecar.configure(&Sidecar::route(Sidecar::WAL_SOURCE, &sink(Mosquitto::PASSWORD), ""));
    sidecar.restart();
    received.wait_for(3);
    assert_eq!(received.times(), [0, 1, 2]);
}

#[test]
fn a_send_fails_after_its_attempts_to_connect() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (attempt, attempts) = std::sync::mpsc::channel();
    std::thread::spawn(move || listener.incoming().try_for_each(|_hung_up| attempt.send(())));
    let trigger = format!(
        "[triggers.t]\npath = 'root'\nprotocol = 'mqtt'\nhost = '127.0.0.1'\nport = {port}\ntopic = 'out'\n\
         connect_attempts_max = 5\nreconnect_delay = 1\nstop_if_exception = true"
    );
    let sidecar = Sidecar::new(&format!("{}{trigger}", Sidecar::WAL_SOURCE)).started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_metric("trigger_halted", 1);
    // Each attempt tries both versions of MQTT.
    assert_eq!(attempts.try_iter().count(), 10);
}
