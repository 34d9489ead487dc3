//! The state topic itself: its checks, and what is written to it and read from it.

use rustix::process::Signal;

use super::*;

const STDOUT: &str = "type = 'stdout'";

#[track_caller]
fn wait_for_problem(worker: &Sidecar, text: &str) {
    wait_until(text, || worker.api("status", &[], &serde_json::Value::Null).1.contains(text));
}

fn create(hub: &Hub, partitions: i32, policy: &str) {
    hub.kafka.create_with(&hub.state_topic(), partitions, &[("cleanup.policy", policy)]);
}

#[test]
fn a_topic_that_cannot_hold_the_state_is_refused_with_the_reason() {
    for (partitions, policy, problem) in [
        (1, "compact", "has 1 partitions, and needs 2"),
        (2, "delete", "cleanup.policy=delete"),
        (2, "compact,delete", "set it to compact"),
    ] {
        let hub = Hub::new(2);
        create(&hub, partitions, policy);
        let worker = Sidecar::new(&hub.config(STDOUT, "")).started();
        wait_for_problem(&worker, problem);
        assert_eq!(worker.metric("source_up"), 0.0);
        assert!(said(&worker.output(&["check", "--connect"])).contains(problem));
    }
}

#[test]
fn an_input_that_is_made_after_the_start_is_read_from_its_first_record() {
    let hub = Hub { kafka: Kafka::shared(), topic: Kafka::name(), partitions: 1 };
    let mut worker = Sidecar::new(&hub.config(STDOUT, "").replace("start = 'beginning'", "")).started();
    worker.wait_for_log("there is no topic");
    worker.process().signal(Signal::STOP);
    hub.kafka.create(&hub.topic, 1);
    hub.write(0..2);
    worker.process().signal(Signal::CONT);
    hub.write(2..3);
    hub.wait_for_commit(3);
    assert_eq!(worker.stdout.ledger(3).duplicates(), 0);
}

#[test]
fn each_missing_right_is_named_and_granting_it_is_enough() {
    let hub = Hub::new(1);
    create(&hub, 1, "compact");
    let grant = |user: &str, right: &str| {
        let code = format!(
            "from confluent_kafka.admin import *\nadmin = AdminClient({{'bootstrap.servers': f'127.0.0.1:{{PORT}}'}})
acl = AclBinding('TOPIC', '{}', 'LITERAL', 'User:{user}', '*', '{right}', 'ALLOW')
admin.create_acls([acl])[acl].result()",
            hub.state_topic()
        );
        printed(&mut python(hub.kafka.port, &code));
    };
    grant("other", "READ");
    let source = hub.source().replace(&hub.kafka.port.to_string(), &hub.kafka.secure_port.to_string());
    let login =
        format!("{}username = 'app'\npassword = 'app-secret'", hub.kafka.certificates.client_settings());
    let worker = Sidecar::new(&Sidecar::route(&(source + &login), STDOUT, SUMS)).started();
    hub.write(0..4);
    for right in ["DESCRIBE", "DESCRIBE_CONFIGS", "READ", "WRITE"] {
        wait_for_problem(&worker, &format!("{right} on "));
        grant("app", right);
    }
    hub.wait_for_commit(4);
    assert_eq!(described(&worker.stdout.points()), ["root.d0@0=6"]);
}

#[test]
fn only_changes_are_written_and_a_warm_data_dir_reads_only_what_it_lacks() {
    let hub = Hub::new(1);
    let config = hub.config(STDOUT, SUMS);
    let mut first = hub.alone(&config);
    let lines = (0..500).map(|device| crate::kafka::points(&format!("root.d{device}"), 0..1));
    hub.kafka.produce(&hub.topic, 0, &String::from_iter(lines));
    hub.wait_for_commit(500);
    first.stop();
    let written = || hub.kafka.records(&hub.state_topic(), "%o").len();
    let before = written();

    let mut second = hub.alone(&config);
    assert!(second.wait_for_log("state is read")["from_kafka"].as_u64().unwrap() > 500);
    hub.write(1..3);
    hub.wait_for_commit(502);
    second.stop();
    assert!(written() < before + 10, "{before} became {}", written());

    first.start();
    assert!(first.wait_for_log("state is read")["from_kafka"].as_u64().unwrap() < 10);
    hub.write(3..4);
    assert_eq!(described(&first.stdout.wait_for(1)), ["root.d0@0=6"]);
}

#[test]
fn a_state_topic_that_was_deleted_stops_the_source_and_is_not_taken_for_an_empty_state() {
    let hub = Hub::new(1);
    let mut worker = hub.alone(&hub.config(STDOUT, SUMS));
    hub.write(0..2);
    hub.wait_for_commit(2);
    worker.stop();
    hub.kafka.delete(&[&hub.state_topic()]);
    hub.write(2..8);
    worker.start();
    wait_for_problem(&worker, "lacks the state that the group's offset belongs to");
    assert_eq!((worker.stdout.count(), hub.offsets()), (0, vec![2]));
}
