//! OAuth 2 and signatures, while tokens expire and secrets are rotated.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;

use super::*;

const OLD_KEY: &str = "whsec_b2xkLWh1bnRlcjItb2xkLWh1bnRlcjItb2xkIQ==";
const NEW_KEY: &str = "whsec_bmV3LWh1bnRlcjItbmV3LWh1bnRlcjItbmV3IQ==";

/// A server of tokens, which knows the client `plant` by one secret.
#[derive(Clone)]
struct Issuer {
    server: Receiver,
    secret: Arc<Mutex<&'static str>>,
    /// When each token expires.
    tokens: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Issuer {
    fn start(lifetime: u64) -> Self {
        let secret = Arc::new(Mutex::new("hunter2-one"));
        let tokens = Arc::new(Mutex::new(HashMap::new()));
        let (known, issued, count) = (secret.clone(), tokens.clone(), AtomicUsize::new(0));
        let server = recording(move |request| {
            let login = format!("Basic {}", BASE64_STANDARD.encode(format!("plant:{}", known.lock())));
            if request.headers["authorization"] != login
                || request.body != b"grant_type=client_credentials&scope=a+b"
            {
                return "401\r\n\r\n{\"error\": \"invalid_client\", \"error_description\": \"not hunter2-one\"}";
            }
            let token = format!("hunter2-token-{}", count.fetch_add(1, Relaxed));
            issued.lock().insert(format!("Bearer {token}"), Instant::now() + Duration::from_secs(lifetime));
            format!("200\r\n\r\n{}", json!({ "access_token": token, "expires_in": lifetime.to_string() }))
                .leak()
        });
        Self { server, secret, tokens }
    }

    fn accepts(&self, request: &Request) -> bool {
        self.tokens
            .lock()
            .get(&request.headers["authorization"])
            .is_some_and(|expiry| Instant::now() < *expiry)
    }

    fn setting(&self) -> String {
        let url = format!("http://127.0.0.1:{}/token", self.server.port);
        format!(
            "oauth2 = {{ token_url = '{url}', client_id = 'plant', client_secret_file = 'secret', scope = 'a b' }}\n"
        )
    }

    fn requests(&self) -> usize {
        self.server.requests.lock().len()
    }
}

#[test]
fn expiring_tokens_and_rotated_secrets_lose_nothing_and_never_show() {
    let (issuer, ledger) = (Issuer::start(2), Ledger::default());
    let receiver = recording({
        let (issuer, ledger) = (issuer.clone(), ledger.clone());
        move |request| match request.unpacked() {
            _ if !issuer.accepts(request) => "401",
            body if String::from_utf8_lossy(&body).contains("poison") => {
                format!("400\r\n\r\nrefused for {}", request.headers["authorization"]).leak()
            }
            body => {
                ledger.enter(&body);
                "200"
            }
        }
    });
    let sink = receiver.sink() + &issuer.setting() + "compression = 'gzip'\nsigning_secret_file = 'key'";
    let mut sidecar = Sidecar::forwarding(&sink, "");
    let (secret_file, key_file) = (sidecar.path("secret"), sidecar.path("key"));
    std::fs::write(&secret_file, "hunter2-one\r\n").unwrap();
    std::fs::write(&key_file, OLD_KEY).unwrap();
    sidecar.start();
    let (mut wal, mut written) = (sidecar.wal("root.sg-1"), 0);
    let mut write_until = |what: &str, condition: &dyn Fn() -> bool| {
        wait_until(what, || {
            for device in 0..10 {
                wal.write(&format!("root.d{device}"), written..written + 20);
            }
            written += 20;
            condition()
        });
    };
    let signatures =
        || receiver.requests.lock().last().unwrap().headers["webhook-signature"].split(' ').count();
    write_until("two renewals", &|| issuer.requests() >= 3);
    std::fs::write(&key_file, format!("{NEW_KEY}\n{OLD_KEY}\n")).unwrap();
    write_until("both signatures", &|| signatures() == 2);
    let before_both = receiver
        .requests
        .lock()
        .iter()
        .position(|one| one.headers["webhook-signature"].contains(' '))
        .unwrap();
    *issuer.secret.lock() = "hunter2-two";
    issuer.tokens.lock().clear();
    write_until("the sink to hold", &|| sidecar.metric("sink_up") == 0.0);
    std::fs::write(&secret_file, "hunter2-two").unwrap();
    std::fs::write(&key_file, NEW_KEY).unwrap();
    write_until("the new secrets", &|| sidecar.metric("sink_up") == 1.0 && signatures() == 1);
    wal.write_text("root.bad", 0..1, "poison");
    sidecar.wait_for_metric("points_dead_lettered_total", 1);
    sidecar.wait_for_metric("points_delivered_total", 10 * written as usize);
    assert_eq!((ledger.distinct(), ledger.duplicates()), (10 * written as usize, 0));

    let requests = receiver.requests.lock().clone();
    let (by_old, by_new) = (verified(&requests, OLD_KEY), verified(&requests, NEW_KEY));
    assert!(by_old.iter().zip(&by_new).all(|(old, new)| *old || *new));
    assert!(!by_new[0] && by_old[before_both] && by_new[before_both] && !by_old[requests.len() - 1]);

    let letters = sidecar.succeeds(&["dead-letters", "list", "--json"]);
    assert!(
        letters.contains("refused for Bearer ******") && sidecar.log().contains("(invalid_client)"),
        "{letters}"
    );
    let shown =
        [sidecar.api("status", &[], &Value::Null).1, sidecar.get("/metrics").1, letters, sidecar.log()]
            .concat();
    sidecar.stop();
    let shown = format!("{shown} {:?}", sidecar.dead_letters());
    assert!(
        !["hunter2", &OLD_KEY[6..], &NEW_KEY[6..]].iter().any(|secret| shown.contains(secret)),
        "{shown}"
    );
}

#[test]
fn a_401_costs_one_new_token_and_a_lasting_one_holds_without_asking_for_more() {
    let issuer = Issuer::start(3600);
    let checking = issuer.clone();
    let receiver = recording(move |request| if checking.accepts(request) { "200" } else { "401" });
    let mut sidecar = Sidecar::forwarding(&(receiver.sink() + &issuer.setting()), "");
    std::fs::write(sidecar.path("secret"), "hunter2-one").unwrap();
    sidecar.start();
    let mut wal = sidecar.wal("root.sg-1");
    for round in 1..=3 {
        wal.write("root.d", round..round + 1);
        sidecar.wait_for_metric("points_delivered_total", round as usize);
        assert_eq!((issuer.requests(), sidecar.metric("points_retried_total")), (round as usize, 0.0));
        issuer.tokens.lock().clear();
    }
    receiver.answer(|_| "401");
    wal.write("root.d", 4..5);
    wait_until("retries", || sidecar.metric("points_retried_total") >= 3.0);
    assert_eq!((issuer.requests(), sidecar.metric("sink_up")), (4, 0.0));
}

#[test]
fn a_retry_has_the_same_id_and_body_though_more_points_wait_and_equal_points_have_other_ids() {
    let receiver = recording(|_| "503");
    let sink = format!("{}signing_secret = '{OLD_KEY}'", receiver.sink());
    let mut sidecar = Sidecar::forwarding(&sink, "").started();
    let mut wal = sidecar.wal("root.sg-1");
    wal.write("root.d", 0..1);
    wait_for_requests(&receiver, 1);
    wal.write("root.d", 0..1);
    sidecar.wait_for_metric("queue_depth", 2);
    let seen = receiver.requests.lock().len();
    let failed = wait_for_requests(&receiver, seen + 2);
    let taken = Arc::new(Mutex::new(Vec::new()));
    let shared = taken.clone();
    receiver.answer(move |request| {
        shared.lock().push(request.clone());
        "200"
    });
    sidecar.wait_for_metric("points_delivered_total", 2);
    sidecar.stop();
    let taken = taken.lock();
    let id_and_body = |request: &Request| (request.headers["webhook-id"].clone(), request.body.clone());
    assert!(failed.iter().all(|request| id_and_body(request) == id_and_body(&taken[0])));
    assert!(taken[0].body == taken[1].body && id_and_body(&taken[0]) != id_and_body(&taken[1]));
    assert_eq!(verified(&taken, OLD_KEY), [true, true]);
}
