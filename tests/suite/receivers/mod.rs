//! Receivers that want their own shape, login, rate or version of MQTT.

mod batches;
mod logins;
mod mqtt5;
mod recipes;
mod shapes;

use serde_json::{Value, json};

use crate::support::*;

/// A receiver that records requests in any shape, and answers as it is told.
fn recording(answer: impl Fn(&Request) -> &'static str + Send + Sync + 'static) -> Receiver {
    let receiver = Receiver::unrecorded();
    let requests = receiver.requests.clone();
    receiver.answer(move |request| {
        let status = answer(request);
        requests.lock().push(request.clone());
        status
    });
    receiver
}

#[track_caller]
fn wait_for_requests(receiver: &Receiver, count: usize) -> Vec<Request> {
    wait_until(&format!("{count} requests"), || receiver.requests.lock().len() >= count);
    receiver.requests.lock().clone()
}

fn json_of(request: &Request) -> Value {
    serde_json::from_slice(&request.unpacked()).unwrap()
}

/// Says for each request whether the `standardwebhooks` package verifies it with this secret.
fn verified(requests: &[Request], secret: &str) -> Vec<bool> {
    const VERIFY: &str = "
import json, sys, standardwebhooks
for headers, body in json.load(open(sys.argv[2])):
    try:
        standardwebhooks.Webhook(sys.argv[1]).verify(body, headers)
        print(True)
    except standardwebhooks.WebhookVerificationError:
        print(False)";
    let file = tempfile::NamedTempFile::new().unwrap();
    let pair = |request: &Request| json!([request.headers, String::from_utf8(request.unpacked()).unwrap()]);
    std::fs::write(&file, Value::from_iter(requests.iter().map(pair)).to_string()).unwrap();
    printed(python(0, VERIFY).arg(secret).arg(file.path())).lines().map(|line| line == "True").collect()
}
