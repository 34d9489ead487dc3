//! Tests of the settings for Kafka, Cassandra and deletes.

use super::*;

const HUB: &str = "[sources.hub]\ntype = 'kafka'\nbrokers = ['localhost']\ntopics = ['in']\n";
const CDC: &str = "[sources.db]\ntype = 'cassandra'\ndir = 'cdc_raw'\n";
const BUS: &str = "type = 'kafka'\nbrokers = '127.0.0.1:9092'\ntopic = 'out'\n";
const BACK: &str = "type = 'cassandra'\nstatement = 'UPDATE ks.t SET v = :value WHERE id = :device'\n";

fn route(source: &str, sink: &str, trigger: &str) -> String {
    format!("{source}\n[sinks.out]\n{sink}\n[triggers.t]\npath = 'root.ks'\nsinks = ['out']\n{trigger}")
}

#[test]
fn a_full_journal_blocks_by_default_only_if_every_source_is_kafka() {
    for (text, expected) in [
        (HUB.to_owned(), WhenFull::Block),
        (format!("{HUB}{CDC}"), WhenFull::DropOldest),
        (format!("journal.when_full = 'drop_oldest'\n{HUB}"), WhenFull::DropOldest),
    ] {
        assert_eq!(parse(&text).unwrap().general.journal.when_full, expected, "{text}");
    }
}

#[test]
fn a_bad_setting_is_named_and_its_secret_is_not() {
    for (sink, expected) in [
        (format!("{BUS}properties.linger.mss = 1"), "properties.linger.mss: No such configuration property"),
        (format!("{BUS}properties.acks = 0"), "properties.acks: is set by afterwrite itself"),
        (
            format!("{BUS}properties.'sasl.oauthbearer.method' = 'hunter2'"),
            "properties.sasl.oauthbearer.method",
        ),
        (format!("{BUS}compresion = 'lz4'"), "did you mean `compression`"),
        (format!("{BUS}pasword = 'hunter2'"), "did you mean `password`"),
        (format!("{BUS}password = 'hunter2'"), "`username` and `password` together"),
        (format!("{BUS}tls = 'hunter2'"), "expected true, false or a table"),
        (BUS.replace("127.0.0.1", "u:hunter2@host"), "expected a host and a port"),
        (BUS.replace("'out'", "'a b'"), "is not a topic"),
        (BACK.replace("UPDATE ks.t", "UPDATE t"), "name the table with its keyspace"),
        ("type = 'cassandra'".into(), "out needs a `statement`"),
    ] {
        let error = parse(&route(HUB, &sink, "")).map(drop).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    assert_refused(&format!("{CDC}time_columns = ['t.at']"), "expected keyspace.table.column");
}

#[test]
fn output_that_comes_back_through_a_topic_or_a_table_is_refused() {
    assert_refused(&route(HUB, &BUS.replace("'out'", "'in'"), ""), "comes back to it through out");
    assert_refused(&route(CDC, BACK, ""), "its output root.ks.t comes back");
    for text in [
        route(HUB, BUS, ""),
        route(CDC, &format!("{BACK}feeds = []"), ""),
        route(CDC, &BACK.replace("ks.t", "other.t"), ""),
    ] {
        parse(&text).unwrap();
    }
}

#[test]
fn deletes_are_refused_where_they_would_be_lost_and_otherwise_keep_one_queue() {
    let (on, changes) = ("on = ['insert', 'delete']\n", "type = 'stdout'\nformat = 'changes'");
    assert_refused(&route(HUB, "type = 'stdout'", on), "cannot take deletes; give a sink");
    assert_refused(&route(HUB, BACK, on), "only as a script's statements");
    assert_refused(&route(HUB, changes, &format!("{on}select = 'value + 1'")), "no other step");
    assert_refused(&route(HUB, changes, "on = ['update']"), "expected insert or delete");
    assert_refused(&route(HUB, changes, "on = []"), "is empty");
    for (more, expected) in [("", 1), ("queue_number = 4", 4)] {
        assert_eq!(
            parse(&route(HUB, changes, &format!("{on}{more}"))).unwrap().triggers["t"].queues.number,
            expected
        );
    }
}

#[test]
fn a_stream_borrows_its_brokers_only_if_it_is_clear_whose() {
    let stream = "[streams.s]\ntype = 'kafka'\ndatasource = 'raw'\n";
    let other = format!("[sinks.out]\n{}", BUS.replace("127.0.0.1", "far"));
    let servers = |text: String| parse(&text).unwrap().sources["s"].subscription().unwrap().servers;
    assert_eq!(servers(format!("{HUB}{stream}")), ["localhost:9092"]);
    assert_eq!(servers(format!("{HUB}{other}{stream}conf_key = 'out'")), ["far:9092"]);
    assert_eq!(servers(format!("{stream}brokers = ['own:1']")), ["own:1"]);
    assert_refused(&format!("{HUB}{other}{stream}"), "expected one of: hub, out");
    assert_refused(&format!("{HUB}{stream}username = 'u'"), "needs `brokers` beside it");
}
