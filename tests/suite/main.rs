//! Tests of the real binary, with real servers. `scripts/install-servers` gets those.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail their test")]

mod alerts;
mod cassandra;
mod changes;
mod chart;
mod commands;
mod conformance;
mod conveniences;
mod dead_letters;
mod delivery;
mod devices;
mod downsampling;
mod history;
mod http_sink;
mod isolation;
mod journal;
mod kafka;
mod kafka_groups;
mod live_iotdb;
mod logic;
mod manual;
mod monitoring;
mod mqtt_brokers;
mod mqtt_sink;
mod mqtt_source;
mod privileges;
mod prompt;
mod queries;
mod receivers;
mod reload;
mod replay;
mod statements;
mod status_page;
mod stored;
mod streams;
mod support;
mod test_command;
mod torture;
mod trace;
mod wal_source;
mod warnings;
mod workers;
mod write_back;
