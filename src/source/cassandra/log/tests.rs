//! Tests the decoder on segments that real nodes wrote. `writes.cql` beside them says what they must hold.

use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use super::super::folder::{self, ReadLimit};
use super::super::segment_file::{SectionRead, SegmentFile, SegmentPosition};
use super::*;
use crate::model::{Batches, Precision};
use crate::testing::changes;

const RUNS: [&str; 8] = [
    "5.0.9/plain",
    "5.0.9/lz4",
    "5.0.9/snappy",
    "5.0.9/deflate",
    "5.0.9/zstd",
    "5.0.9/v8-direct",
    "4.1.10/plain",
    "4.1.10/lz4",
];

fn dir(run: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/cassandra-{run}"))
}

fn schema(run: &str, time_columns: &[&str]) -> (CqlSchema, Vec<String>) {
    let description: SystemSchema =
        serde_json::from_slice(&std::fs::read(dir(run).join("../schema.json")).unwrap()).unwrap();
    description.schema(
        &Vec::from_iter(time_columns.iter().map(|name| name.to_string().try_into().unwrap())),
        &CqlSchema::default(),
    )
}

fn segment(run: &str) -> (u64, Vec<u8>) {
    let (id, listed) = folder::list(&dir(run), &mut false).unwrap().pop_first().unwrap();
    assert_eq!(listed.extent, ReadLimit::Final);
    (id, std::fs::read(listed.log.unwrap()).unwrap())
}

/// Reads a segment from a position on. Returns the valid entries, the number of damaged places, and where
/// reading stopped.
fn entries(
    (id, bytes): &(u64, Vec<u8>),
    extent: ReadLimit,
    mut at: SegmentPosition,
) -> (Vec<Vec<u8>>, usize, SegmentPosition) {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    let mut file = SegmentFile::new(file, *id, extent).unwrap();
    let mut all = Vec::new();
    let mut damaged = 0;
    loop {
        match file.next(at).unwrap() {
            SectionRead::Section { entries, after } => {
                let mut rest = Reader::new(&entries);
                while let Some(entry) = segment::entry(&mut rest) {
                    match entry {
                        Ok(entry) => all.push(entry.to_vec()),
                        Err(_) => damaged += 1,
                    }
                }
                at = after;
            }
            SectionRead::Damage { after: Some(after), .. } => {
                at = after;
                damaged += 1;
            }
            SectionRead::Damage { after: None, .. } => return (all, damaged + 1, at),
            SectionRead::Nothing => return (all, damaged, at),
        }
    }
}

/// Returns the run's entries whose first table is in the schema.
fn own_entries(run: &str, schema: &CqlSchema) -> Vec<Vec<u8>> {
    let (all, damaged, _) = entries(&segment(run), ReadLimit::Final, SegmentPosition::default());
    assert_eq!(damaged, 0);
    all.into_iter().filter(|entry| schema.contains_key(&first_table(entry).unwrap())).collect()
}

/// Returns all changes of a run as JSON.
fn decoded(run: &str, time_columns: &[&str]) -> Vec<Json> {
    let (schema, _) = schema(run, time_columns);
    let mut out = Batches::default();
    let mut decoder = MutationDecoder::new(Precision::Ms);
    for entry in own_entries(run, &schema) {
        decoder.decode(&entry, &schema, &mut out).unwrap();
    }
    changes(&out)
}

/// Returns the values of these keys in each change of one statement. The statement's number sets its write
/// time.
fn statement_changes(all: &[Json], number: i64, keys: &[&str]) -> Json {
    let is_of_statement = |change: &&Json| {
        (change["write_time"].as_i64().unwrap() as i128 - 1_700_000_000_000_000 - number as i128 * 1000).abs()
            < 9
    };
    all.iter()
        .filter(is_of_statement)
        .map(|change| Json::from_iter(keys.iter().map(|key| change[key].clone())))
        .collect()
}

#[test]
fn every_run_has_its_entries_and_decodes_to_the_last_byte() {
    for (run, expected) in RUNS.into_iter().zip([
        (298, 63),
        (297, 63),
        (297, 63),
        (297, 63),
        (297, 63),
        (298, 64),
        (265, 62),
        (265, 62),
    ]) {
        let all = entries(&segment(run), ReadLimit::Final, SegmentPosition::default()).0;
        assert_eq!((all.len(), own_entries(run, &schema(run, &[]).0).len()), expected, "{run}");
        assert!(
            decoded(run, &[])
                .iter()
                .all(|change| !change["device"].as_str().unwrap().starts_with("root.ks.plain"))
        );
    }
}

#[test]
fn every_type_has_the_value_that_was_written() {
    for run in RUNS {
        let all = decoded(run, &[]);
        let first = json!([
            ["c_ascii", "abc", "TEXT"],
            ["c_bigint", i64::MIN, "INT64"],
            ["c_blob", "0x00ff10", "BLOB"],
            ["c_boolean", true, "BOOLEAN"],
            ["c_date", "2024-02-29", "DATE"],
            ["c_decimal", "-12345.6789", "TEXT"],
            ["c_double", 21.5, "DOUBLE"],
            ["c_duration", "14mo3d14400000000005ns", "TEXT"],
            ["c_float", -0.25, "FLOAT"],
            ["c_inet", "127.0.0.1", "TEXT"],
            ["c_int", 42, "INT32"],
            ["c_smallint", -300, "INT32"],
            ["c_text", "héllo ✓", "TEXT"],
            ["c_time", "01:02:03.000000004", "TEXT"],
            ["c_timestamp", 1_700_000_000_123i64, "TIMESTAMP"],
        ]);
        assert_eq!(
            statement_changes(&all, 1, &["measurement", "value", "type"]).as_array().unwrap()[..15],
            first.as_array().unwrap()[..]
        );
        let second = json!([
            ["`Größe x`", 5],
            ["c_date", "1969-12-31"],
            ["c_duration", "-0mo2d3ns"],
            ["c_inet", "::1"],
            ["c_varint", -129]
        ]);
        assert_eq!(statement_changes(&all, 2, &["measurement", "value"]), second);
        let third = json!([
            ["c_blob", "0x", "insert"],
            ["c_double", null, "delete"],
            ["c_int", "", "insert"],
            ["c_text", "", "insert"]
        ]);
        assert_eq!(statement_changes(&all, 3, &["measurement", "value", "op"]), third);
        let frozen = json!([[[3, 1]], [{"1": ["x", "y"], "2": []}], [["a", "b"]], [{"city": null, "zip": 7, "country": null}], [[1, null, true]]]);
        assert_eq!(statement_changes(&all, 31, &["value"]), frozen);
        assert_eq!(
            statement_changes(&all, 52, &["measurement"]),
            json!([["a"], ["b"], ["fu"], ["m"], ["u"]]),
            "dropped since"
        );
        let counts = all
            .iter()
            .filter(|change| change["device"] == "root.ks.counts.`1`")
            .map(|change| change["value"].clone());
        assert_eq!(Json::from_iter(counts), json!([5, 8, -2, null]));
        if run.starts_with('5') {
            assert_eq!(
                statement_changes(&all, 56, &["value"]),
                json!([[[1.0, 2.5, -3.0]], [[1, 2]], [["a", "bc"]]])
            );
        }
    }
}

#[test]
fn keys_make_the_device_and_a_named_column_the_time() {
    let plain = decoded(RUNS[0], &[]);
    let timed = decoded(RUNS[0], &["ks.readings.at"]);
    let keys = ["device", "measurement", "timestamp"];
    let partition = "root.ks.readings.oslo.`7`";
    let written = 1_700_000_000_014i64;
    assert_eq!(
        statement_changes(&plain, 14, &keys),
        json!([[partition, "label", written], [format!("{partition}.`1`.`2000`"), "temp", written]])
    );
    assert_eq!(
        statement_changes(&timed, 14, &keys),
        json!([[partition, "label", written], [format!("{partition}.`1`"), "temp", 2000]])
    );
    assert_eq!(
        statement_changes(&timed, 14, &["key"])[1][0],
        json!({"site": "oslo", "dev": 7, "day": 1, "at": 2000})
    );
    assert_eq!(
        statement_changes(&plain, 28, &["device"]),
        json!([["root.ks.keys.`1`.``.`0`.`[]`.`123e4567-e89b-42d3-a456-426614174000`"]])
    );
    let problems = schema(RUNS[0], &["ks.readings.note", "ks.plain.seq", "ks.keys.none"]).1.join("\n");
    assert!(
        ["column is no timestamp", "no such table with cdc", "no such column"]
            .iter()
            .all(|why| problems.contains(why)),
        "{problems}"
    );
}

#[test]
fn deletes_ttls_and_collection_elements_have_their_details() {
    for run in RUNS {
        let all = decoded(run, &["ks.readings.at"]);
        assert_eq!(
            statement_changes(&all, 4, &["measurement", "op", "value", "marks_row"]),
            json!([["*", "insert", null, true]])
        );
        assert_eq!(
            statement_changes(&all, 9, &["op", "ttl", "marks_row"]),
            json!([["insert", 60, null], ["delete", null, null]])
        );
        assert_eq!(statement_changes(&all, 8, &["ttl", "marks_row"]), json!([[3600, true]]));
        assert_eq!(
            statement_changes(&all, 11, &["device", "measurement", "range"]),
            json!([["root.ks.scalars.`2`", "**", {"from": i64::MIN, "to": 1_700_000_000_011i64}]])
        );
        assert_eq!(
            statement_changes(&all, 17, &["measurement", "range"]),
            json!([["*", {"from": 1000, "to": 1000}]])
        );
        let bound = |key: Json, inclusive: bool| json!({"key": key, "inclusive": inclusive});
        let days = |start, end| json!({"start": bound(json!({"day": start}), false), "end": bound(json!({"day": end}), false)});
        assert_eq!(
            statement_changes(&all, 19, &["device", "rows"]),
            json!([["root.ks.readings.oslo.`7`", days(3, 6)]])
        );
        assert_eq!(statement_changes(&all, 20, &["rows"])[0][0]["end"], bound(json!({}), true));
        assert_eq!(
            statement_changes(&all, 21, &["device", "range"]),
            json!([["root.ks.readings.oslo.`7`.`1`", {"from": 1001, "to": 5000}]])
        );
        assert_eq!(
            statement_changes(&all, 22, &["op"]).as_array().unwrap().len(),
            4,
            "three ranges and a row"
        );

        let whole = json!([["z", 0], ["l", [3, 1, 3]], ["lu", [{"city": "Rome", "zip": 100, "country": null}]], ["m", {"a": 1.5, "b": 2.5}], ["s", [1, 2]], ["u", {"city": "Oslo", "zip": 150, "country": null}]]);
        assert_eq!(statement_changes(&all, 30, &["measurement", "value"]), whole);
        let parts = json!([["l", 4], ["m", 3.5], ["s", 9], ["u", 151]]);
        assert_eq!(statement_changes(&all, 33, &["measurement", "value"]), parts);
        // The prepended 0 has made the first 3 the one that `l[1]` names.
        let ids = &statement_changes(&all, 30, &["elements"])[1][0];
        assert_eq!(statement_changes(&all, 35, &["element", "value"]), json!([[ids[0], 30]]));
        let removed = json!([["delete", ids[1]], ["delete", "a"], ["delete", 1], ["delete", "city"]]);
        assert_eq!(statement_changes(&all, 36, &["op", "element"]), removed);
        assert_eq!(statement_changes(&all, 37, &["value", "element"]), json!([[4.5, "d"], [[5], null]]));
        assert_eq!(
            statement_changes(&all, 42, &["measurement", "op", "timestamp"])[0],
            json!(["l", "delete", 1_700_000_000_041i64])
        );
    }
}

#[test]
fn a_wide_row_has_the_columns_that_its_statement_named() {
    let all = decoded(RUNS[0], &[]);
    let wide = Vec::from_iter(
        all.iter().filter(|change| change["device"].as_str().unwrap().starts_with("root.ks.wide")),
    );
    assert!(
        wide.iter()
            .all(|change| change["measurement"] == format!("c{:02}", change["value"].as_i64().unwrap()))
    );
    let width =
        |id: i64, row: i64| wide.iter().filter(|change| change["key"] == json!({"id": id, "r": row})).count();
    assert_eq!([0, 1, 2, 3, 4].map(|row| width(70, row)), [70, 2, 68, 34, 35]);
    assert_eq!([width(65, 1), width(65, 2), width(65, 3), width(64, 1), width(63, 2)], [31, 32, 33, 1, 1]);
}

#[test]
fn reading_stops_at_the_index_and_goes_on_from_there() {
    for run in RUNS {
        let segment = segment(run);
        let mut at = SegmentPosition::default();
        let mut read = Vec::new();
        let (whole, _, end) = entries(&segment, ReadLimit::Final, at);
        let index = std::fs::read_to_string(
            folder::list(&dir(run), &mut false).unwrap().pop_first().unwrap().1.index.unwrap(),
        )
        .unwrap();
        assert_eq!(index, format!("{}\nCOMPLETED", end.logical), "{run}");
        for limit in (0..end.logical).step_by(4999).chain([end.logical]) {
            let (more, damaged, after) = entries(&segment, ReadLimit::UpTo(limit), at);
            assert!(damaged == 0 && after.logical <= limit);
            at = after;
            read.extend(more);
        }
        assert!(read == whole, "{run}");
    }
}

#[test]
fn damage_is_noticed_invents_nothing_and_costs_one_section_at_most() {
    let mut rng = fastrand::Rng::with_seed(7);
    for run in RUNS {
        let (id, mut bytes) = segment(run);
        let (whole, _, end) = entries(&(id, bytes.clone()), ReadLimit::Final, SegmentPosition::default());
        bytes.truncate(end.marker as usize);
        for _ in 0..60 {
            let mut flipped = bytes.clone();
            let at = rng.usize(200..bytes.len() / 2);
            flipped[at] ^= 1 << rng.u8(..8);
            let (read, damaged, _) = entries(&(id, flipped), ReadLimit::Final, SegmentPosition::default());
            assert!(read.iter().all(|entry| whole.contains(entry)), "{run} at {at}");
            assert!(read == whole || damaged > 0, "{run} at {at}");
            assert_eq!(read.last(), whole.last(), "{run} at {at}");
        }
    }
}

#[test]
fn an_entry_that_is_cut_or_flipped_is_refused_or_leaves_as_valid_json() {
    let (schema, _) = schema(RUNS[0], &["ks.readings.at"]);
    let mut decoder = MutationDecoder::new(Precision::Ns);
    let mut rng = fastrand::Rng::with_seed(8);
    for entry in own_entries(RUNS[0], &schema) {
        for _ in 0..200 {
            let mut bytes = entry.clone();
            let mut out = Batches::default();
            let at = rng.usize(..bytes.len());
            if rng.bool() {
                bytes.truncate(at);
            } else {
                bytes[at] = rng.u8(..);
            }
            if decoder.decode(&bytes, &schema, &mut out).is_ok() {
                assert!(changes(&out).iter().all(|change| change["key"].is_object()));
            }
        }
    }
}

#[test]
fn a_type_beyond_the_limits_is_taken_as_bytes() {
    use types::Type;
    let doubling = |name: &str| (name == "pair").then(|| vec![("a", "frozen<pair>"), ("b", "frozen<pair>")]);
    assert_eq!(Type::of_column("frozen<pair>", &doubling), (Type::Blob, false));
    let deep = "list<".repeat(100_000) + "int" + &">".repeat(100_000);
    assert_eq!(Type::of_column(&deep, &doubling), (Type::Map(Type::Blob.into(), Type::Blob.into()), true));
    assert_eq!(Type::of_column("'com.example.Custom'", &doubling), (Type::Blob, false));
}
