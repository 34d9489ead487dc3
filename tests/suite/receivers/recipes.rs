//! The recipes in config/examples/receivers. Hosted services have stand-ins, which check the documented shape.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use openssl::ssl::{AlpnError, SslAcceptor, select_next_proto};

use super::*;
use crate::manual::{against_schema, page};

const ROUTING_KEY: &str = "0123456789abcdef0123456789abcdef";

/// Returns a recipe that reads the test's own WAL.
fn recipe(name: &str) -> String {
    let text = page(&format!("config/examples/receivers/{name}.toml"));
    assert_eq!(against_schema(&text), "");
    text.replace("data_dir = \"/var/lib/afterwrite\"", "")
        .replace("home = \"/iotdb\"", "dirs = ['wal']\nstart = 'beginning'")
}

/// Runs a recipe over a temperature that rises and falls.
fn run(config: &str, variables: &[(&'static str, &str)], prepare: impl FnOnce(&Sidecar)) -> Sidecar {
    let mut sidecar = Sidecar::new(config);
    sidecar.variables = variables.iter().map(|(name, value)| (*name, (*value).into())).collect();
    prepare(&sidecar);
    let values = [104.5f64, 90.0].iter().flat_map(|value| value.to_be_bytes()).collect();
    sidecar.wal("root.plant-1").tablet(
        "root.plant.`<!channel> \"1\"`",
        1..3,
        &[("temperature".into(), 4, values)],
    );
    sidecar.start();
    sidecar.wait_for_metric("points_delivered_total", 2);
    assert!(!sidecar.log().contains("WARN"), "{}", sidecar.log());
    sidecar
}

/// Returns the bodies that a recipe posts, where `variable` holds its URL or stands in for `host`.
fn posted(config: &str, variable: &'static str) -> Vec<Request> {
    let receiver = recording(|_| "202");
    let url = format!("http://127.0.0.1:{}/in", receiver.port);
    let secret = "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0";
    run(
        config,
        &[(variable, &url), ("PAGERDUTY_ROUTING_KEY", ROUTING_KEY), ("WEBHOOK_SECRET", secret)],
        |_| {},
    );
    let requests = receiver.requests.lock().clone();
    if config.contains("signing_secret") {
        assert_eq!(verified(&requests, secret), [true]);
    }
    requests
}

const SUMMARY: &str = "root.plant.`<!channel> \"1\"`.temperature reached 104.5";

#[test]
fn chat_gets_a_device_s_text_only_where_it_is_not_markup() {
    let slack = Vec::from_iter(posted(&recipe("slack"), "SLACK_WEBHOOK_URL").iter().map(json_of));
    assert_eq!([&slack[0]["text"], &slack[1]["text"]], ["overheat is firing", "overheat is resolved"]);
    assert_eq!(
        slack[0]["blocks"][0]["text"],
        json!({ "type": "plain_text", "text": format!("overheat is firing: {SUMMARY}") })
    );

    let teams = json_of(&posted(&recipe("teams"), "TEAMS_WEBHOOK_URL")[0]);
    assert_eq!(
        teams["attachments"][0]["content"]["body"][1]["inlines"],
        json!([{ "type": "TextRun", "text": SUMMARY }])
    );
}

#[test]
fn pagerduty_gets_a_trigger_and_a_resolve_with_one_key() {
    let config = recipe("pagerduty").replace("https://events.pagerduty.com/v2/enqueue", "${URL}");
    let events = Vec::from_iter(posted(&config, "URL").iter().map(json_of));
    assert_eq!([&events[0]["event_action"], &events[1]["event_action"]], ["trigger", "resolve"]);
    assert!(events[0]["dedup_key"].is_string() && events[0]["dedup_key"] == events[1]["dedup_key"]);
    assert_eq!([&events[0]["routing_key"], &events[0]["payload"]["severity"]], [ROUTING_KEY, "critical"]);

    let mut cases = afterwrite();
    cases.args(["test", "--config"]).arg(project("config/examples/receivers/pagerduty.toml"));
    printed(cases.env("PAGERDUTY_ROUTING_KEY", ROUTING_KEY));
}

#[test]
fn the_signed_webhook_verifies() {
    let config = recipe("signed-webhook").replace("https://hook.example/afterwrite", "${URL}");
    assert_eq!(json_of(&posted(&config, "URL")[0])["data"].as_array().unwrap().len(), 2);
}

/// Ends TLS before a broker, for clients that ask for AWS's protocol by ALPN.
fn alpn_relay(acceptor: SslAcceptor, broker: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let mut client = acceptor.accept(listener.accept().unwrap().0).unwrap();
        assert_eq!(client.ssl().selected_alpn_protocol(), Some(&b"x-amzn-mqtt-ca"[..]));
        let mut server = TcpStream::connect(("127.0.0.1", broker)).unwrap();
        for socket in [client.get_ref(), &server] {
            socket.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        }
        let pass = |from: &mut dyn Read, to: &mut dyn Write| {
            let mut bytes = [0; 4096];
            match from.read(&mut bytes) {
                Ok(len) => len > 0 && to.write_all(&bytes[..len]).is_ok(),
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            }
        };
        while pass(&mut client, &mut server) && pass(&mut server, &mut client) {}
    });
    port
}

#[test]
fn aws_iot_core_is_reached_by_alpn_under_the_thing_s_id() {
    let (certificates, broker) = (Certificates::make(), Mosquitto::with("max_qos 1\nmax_packet_size 131072"));
    let mut acceptor = certificates.acceptor_builder();
    acceptor.set_alpn_select_callback(|_, offered| {
        select_next_proto(b"\x0ex-amzn-mqtt-ca", offered).ok_or(AlpnError::NOACK)
    });
    let config =
        recipe("aws-iot-core").replace(":443", &format!(":{}", alpn_relay(acceptor.build(), broker.port)));
    run(&config, &[("AWS_IOT_HOST", "127.0.0.1")], |sidecar| {
        for (from, to) in [
            ("ca.pem", "AmazonRootCA1.pem"),
            ("client.pem", "certificate.pem.crt"),
            ("client.key", "private.pem.key"),
        ] {
            std::fs::copy(certificates.path(from), sidecar.path(to)).unwrap();
        }
    });
    assert_eq!(broker.count_in_log("as plant-1 (p5, c1, k60)"), 1);
}

#[test]
fn the_edge_reaches_the_centre_through_kafka() {
    let kafka = Kafka::shared();
    let (topic, address) = (format!("\"{}\"", kafka.topic(1)), format!("127.0.0.1:{}", kafka.port));
    let _edge = run(&recipe("edge").replace("\"points\"", &topic), &[("CENTRE_BROKER", &address)], |_| {});
    let centre = recipe("centre").replace("\"points\"", &topic);
    let (before_sink, from_sink) = centre.split_once("type = \"iotdb\"").unwrap();
    let mut centre = Sidecar::new(&format!(
        "{before_sink}type = 'stdout'\n{}",
        &from_sink[from_sink.find('[').unwrap()..]
    ));
    centre.variables = vec![("CENTRE_BROKER", address.into())];
    centre.start();
    assert_eq!(
        Vec::from_iter(centre.stdout.wait_for(2).into_iter().map(|point| point.value)),
        ["104.5", "90.0"]
    );
}
