//! Brokers with limits of their own.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::support::*;

/// A broker that answers a CONNECT with this return code, and nothing else.
fn broker_that_answers(code: u8) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("url = 'mqtt://{}'\n", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || {
                stream.read_exact(&mut [0; 2])?;
                stream.write_all(&[0x20, 2, 0, code])?;
                std::io::copy(&mut stream, &mut std::io::sink())
            });
        }
    });
    url
}

fn subscribing(url: &str) -> Sidecar {
    let source = format!("[sources.in]\ntype = 'mqtt'\n{url}topics = ['t']\nqos = 2");
    Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", ""))
}

#[test]
fn a_full_batch_fits_a_broker_s_packet_limit_whether_or_not_it_is_stated() {
    for stated in ["max_message_size = 2000", ""] {
        let mut broker = Mosquitto::with("max_packet_size 2000");
        let received = broker.subscribe("out").received;
        let sink = broker.sink("out") + "protocol_version = '3.1.1'\n" + stated;
        let mut sidecar = Sidecar::forwarding(&sink, "batch_size = 500");
        sidecar.wal("root.sg-1").write("root.d", 0..500);
        sidecar.start();
        received.ledger(500);
        assert_eq!(sidecar.log().contains("set max_message_size"), stated.is_empty());
    }
}

#[test]
fn a_broker_that_never_answers_a_subscription_does_not_hold_up_readiness() {
    let mut sidecar = subscribing(&broker_that_answers(0)).started();
    sidecar.wait_for_log("try qos = 1");
    assert_eq!((sidecar.metric("source_up"), sidecar.get("/readyz").0), (0.0, 200));
}

#[test]
fn a_refused_client_id_is_not_blamed_on_the_login() {
    let line = subscribing(&broker_that_answers(2)).started().wait_for_log("client id").to_string();
    assert!(line.contains("keep") && !line.contains("password"), "{line}");
}

#[test]
fn a_client_s_key_may_be_in_openssl_s_traditional_form() {
    let certificates = Certificates::make();
    let (key, traditional) = (certificates.path("client.key"), certificates.path("traditional.key"));
    printed(Command::new("openssl").args(["pkey", "-traditional", "-in", &key, "-out", &traditional]));
    assert!(std::fs::read_to_string(&traditional).unwrap().contains("BEGIN EC PRIVATE KEY"));
    let (broker, port) = Mosquitto::guarded(&certificates);
    let sink = format!(
        "type = 'mqtt'\nurl = 'mqtts://127.0.0.1:{port}'\ntopic = 'out'\nusername = 'app'\npassword = '{}'\n{}",
        Mosquitto::PASSWORD,
        certificates.client_settings().replace(&key, &traditional)
    );
    let sidecar = Sidecar::forwarding(&sink, "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..1);
    sidecar.wait_for_metric("points_delivered_total", 1);
    drop(broker);
}

#[test]
fn an_rsa_key_in_the_traditional_form_is_taken_for_kafka_too() {
    let sidecar = Sidecar::forwarding(
        "type = 'kafka'\nbrokers = ['127.0.0.1:1']\ntopic = 't'\ntls = { cert_file = 'c.pem', key_file = 'c.key' }",
        "",
    );
    for arguments in ["genrsa -traditional -out c.key", "req -x509 -key c.key -subj /CN=c -out c.pem"] {
        printed(Command::new("openssl").args(arguments.split(' ')).current_dir(sidecar.path("")));
    }
    assert!(std::fs::read_to_string(sidecar.path("c.key")).unwrap().contains("BEGIN RSA PRIVATE KEY"));
    let checked = said(&sidecar.output(&["check", "--connect"]));
    assert!(checked.contains("is valid") && checked.contains("Connection refused"), "{checked}");
}
