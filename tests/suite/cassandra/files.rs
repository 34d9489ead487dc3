//! States of `cdc_raw` that a node cannot be held in, made from a segment that a node wrote.

use std::fs;

use crate::support::*;

const ID: &str = "CommitLog-7-1798226041440";

/// The node gives the schema, under the table id that the segment has.
pub fn odd_files_in_the_folder_lose_nothing_in_silence(node: &Cassandra) {
    node.cql("CREATE TABLE shop.counts (id int PRIMARY KEY, n counter) WITH cdc = true AND ID = 00000000-0000-4000-8000-000000000009");
    let source = format!("[sources.db]\n{}dir = 'wal'\nrescan_interval = '50ms'", node.sink());
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", ""));
    let (dir, bytes) = (
        sidecar.path("wal"),
        fs::read(project(&format!("tests/fixtures/cassandra-5.0.9/plain/{ID}.log"))).unwrap(),
    );
    let place = |name: &str, log: Option<&[u8]>, index: Option<&str>| {
        if let Some(log) = log {
            fs::write(dir.join("../draft"), log).unwrap();
            fs::rename(dir.join("../draft"), dir.join(format!("{name}.log"))).unwrap();
        }
        index.into_iter().for_each(|index| fs::write(dir.join(format!("{name}_cdc.idx")), index).unwrap());
    };
    let wait_for_files = |count: usize| wait_until(&format!("{count} files"), || listed(&dir).len() == count);

    place(ID, Some(&bytes), Some(""));
    sidecar.start();
    for index in ["20", "20\nCOMPL"] {
        place(ID, None, Some(index));
        sidecar.wait_for_metric("source_up", 1);
        assert_eq!((sidecar.metric("points_in_total"), listed(&dir).len()), (0.0, 2));
    }
    place(ID, None, Some("1048576\nCOMPLETED"));
    wait_for_files(0);
    assert_eq!(
        Vec::from_iter(sidecar.stdout.wait_for(3).into_iter().map(|point| point.value)),
        ["5", "8", "-2"]
    );

    // A crash of Cassandra links it again.
    sidecar.restart();
    place(ID, Some(&bytes), Some("1048576\nCOMPLETED"));
    wait_for_files(0);
    assert_eq!(sidecar.metric("points_in_total"), 0.0);

    // A restart of Cassandra leaves an empty one for good. The newest two may be in use.
    ["CommitLog-7-5", "CommitLog-7-6", "CommitLog-7-7"]
        .iter()
        .for_each(|name| place(name, Some(&[0; 4096]), None));
    wait_for_files(2);
    assert_eq!(sidecar.metric("gaps_total"), 0.0);

    place("CommitLog-7-3", None, Some("500"));
    sidecar.wait_for_metric("gaps_total reason=vanished", 1);
    place("CommitLog-7-4", Some(&bytes), None);
    sidecar.wait_for_metric("gaps_total reason=damaged", 1);
    wait_for_files(2);

    let (id, json) = (8u64, br#"{"encCipher":"AES"}"#);
    let checksum = crc32fast::hash(
        &[&7u32.to_be_bytes()[..], &(id << 32).to_be_bytes(), &19u32.to_be_bytes(), json].concat(),
    );
    let encrypted =
        [&7u32.to_be_bytes()[..], &id.to_be_bytes(), &[0, 19], json, &checksum.to_be_bytes()].concat();
    place("CommitLog-7-8", Some(&encrypted), Some("99\nCOMPLETED"));
    sidecar.wait_for_log("it is encrypted");
    assert!(sidecar.metric("source_up") == 0.0 && dir.join("CommitLog-7-8.log").exists());
}
