//! `max_batch_size` and `compression`. src/delivery/tests has the timing of `rate_limit`.

use std::time::Duration;

use super::*;

fn sizes(receiver: &Receiver) -> Vec<usize> {
    receiver.requests.lock().iter().map(|request| json_of(request).as_array().unwrap().len()).collect()
}

#[test]
fn batches_grow_with_a_backlog_and_settle_below_the_receiver_s_limit() {
    for compression in ["gzip", "ZSTD"] {
        let ledger = Ledger::default();
        let shared = ledger.clone();
        let receiver = recording(move |request| {
            if request.unpacked().len() > 100_000 {
                return "413";
            }
            shared.enter(&request.unpacked());
            "200"
        });
        let sink = format!("{}compression = '{compression}'", receiver.sink());
        let mut sidecar = Sidecar::forwarding(&sink, "max_batch_size = 5000");
        sidecar.wal("root.sg-1").write("root.d", 0..60_000);
        sidecar.start();
        sidecar.wait_for_metric("points_delivered_total", 60_000);
        assert_eq!((ledger.distinct(), ledger.duplicates()), (60_000, 0));
        let sizes = sizes(&receiver);
        assert_eq!(sizes[..6], [50, 100, 200, 400, 800, 1600]);
        assert!(
            (1..6).contains(&sizes.iter().filter(|size| **size > 1500).count()) && sizes.len() < 100,
            "{sizes:?}"
        );
    }
}

#[test]
fn the_status_blames_small_batches_until_they_may_grow() {
    let receiver = recording(|_| {
        // This stands for a receiver that is far away.
        std::thread::sleep(Duration::from_millis(50));
        "200"
    });
    let mut sidecar = Sidecar::forwarding(&receiver.sink(), "");
    sidecar.wal("root.sg-1").write("root.d", 0..100_000);
    sidecar.start();
    sidecar.wait_for_log("small_batches");
    let status = sidecar.api("status", &[], &Value::Null).1;
    assert!(status.contains("sends 50 at a time") && status.contains("max_batch_size"), "{status}");
    sidecar.reload(&Sidecar::route(
        Sidecar::WAL_SOURCE,
        &receiver.sink(),
        "[forward]\nmax_batch_size = 10000",
    ));
    sidecar.wait_for_metric("points_delivered_total", 100_000);
    assert_eq!(sizes(&receiver).into_iter().max(), Some(10_000));
}

#[test]
fn a_wait_for_the_rate_limit_is_no_timeout_and_no_missing_answer() {
    let receiver = recording(|_| "200");
    let sink = receiver.sink() + "rate_limit = '1/s'\ntimeout = '900ms'";
    let sidecar = Sidecar::forwarding(&sink.replace("/in", "/{{.device}}"), "").started();
    let mut wal = sidecar.wal("root.sg-1");
    for device in 0..4 {
        wal.write(&format!("root.d{device}"), 0..2);
    }
    wait_until("the last request", || {
        let waited = sidecar.metric("unanswered_seconds");
        assert!(waited < 1.5, "{waited}");
        sidecar.metric("points_delivered_total") >= 8.0
    });
    assert_eq!((sizes(&receiver), sidecar.metric("points_retried_total")), (vec![2; 4], 0.0));
}
