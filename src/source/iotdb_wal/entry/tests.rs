//! Tests entry layouts that no log in `tests/fixtures` has. Their bytes follow the format's description.

use super::*;
use crate::testing::{deletes, lines};

/// Builds an entry from its head fields and the parts of its body.
fn envelope(entry_type: u8, node_type: i16, search_index: i64, body: &[&[u8]]) -> Vec<u8> {
    let head =
        [&[entry_type][..], &5i64.to_be_bytes(), &node_type.to_be_bytes(), &search_index.to_be_bytes()];
    [head.concat(), body.concat()].concat()
}

/// Decodes an entry, and returns its points and deletes. Also checks that it is read to its last byte,
/// and that each prefix of it gives [`EntryError::Short`].
fn decoded(bytes: &[u8]) -> Result<(WalEntry, Vec<String>), EntryError> {
    let mut known = KnownLists::default();
    let mut decode = |bytes: &[u8]| {
        let mut batches = Batches::default();
        decode(bytes, Framing::V2, &mut |_| Some("db".into()), &mut known, &mut batches)
            .map(|entry| (entry, [lines(&batches), deletes(&batches)].concat()))
    };
    let (entry, points) = decode(bytes)?;
    assert_eq!(entry.len, bytes.len());
    // The second time, a row's measurements are known.
    assert_eq!(decode(bytes)?.1, points);
    for cut in 0..bytes.len() {
        assert_eq!(decode(&bytes[..cut]), Err(EntryError::Short));
    }
    Ok((entry, points))
}

/// Returns the paths that a delete of column `c` in table `t` covers, given the bytes of its predicate.
fn table_delete(predicate: &[u8]) -> Result<Vec<String>, EntryError> {
    let (_, deletes) =
        decoded(&envelope(11, 2003, 1, &[b"\x02\0", &[0; 16], b"\x02t", predicate, b"\x02\x02c"]))?;
    Ok(deletes.iter().map(|delete| delete.replace(" 0..0", "")).collect())
}

#[test]
fn the_predicates_of_later_releases_are_read() {
    assert_eq!(table_delete(b"\x01\x03\x02t\x01\x02x").unwrap(), ["root.db.t.null.x.c"]);
    assert_eq!(table_delete(b"\x04\x04\x03\x02t\x01\x02x\0").unwrap(), ["root.db.t.c", "root.db.t.null.x.c"]);
    assert_eq!(table_delete(b"\x05\x04").unwrap(), ["root.db.t.*.*.c", "root.db.t.*.*.**.c"]);
    assert_eq!(table_delete(b"\x03\x04\x02\x02x\x02\x02\x02y\x02").unwrap(), [""; 0]);
}

#[test]
fn a_predicate_cannot_nest_without_end() {
    let error = table_delete(&b"\x03\x02".repeat(100_000)).unwrap_err();
    assert_eq!(error, EntryError::Invalid("a predicate is nested deeper than 64".into()));
}

#[test]
fn an_object_piece_with_either_form_of_path_yields_nothing() {
    for path in [&b"\0\0\0\x03a/b"[..], b"\x02\x02a\x02b"] {
        let (_, points) = decoded(&envelope(12, 2004, 1, &[b"\x01", &[0; 8], path, b"\0\0\x10\0"])).unwrap();
        assert!(points.is_empty());
    }
}

#[test]
fn the_top_bit_of_a_search_index_is_a_flag() {
    let no_columns: [&[u8]; 3] = [&[0; 8], b"\0\0\0\x06root.d", &[0; 5]];
    for (raw, expected) in [
        (7, (Some(7), false)),
        (-1, (None, false)),
        (i64::MIN, (None, true)),
        (i64::MIN + 7, (Some(7), true)),
    ] {
        let (entry, _) = decoded(&envelope(4, 14, raw, &no_columns)).unwrap();
        assert_eq!((entry.search_index, entry.ends_request), expected);
    }
}

#[test]
fn text_that_is_not_utf8_stops_nothing() {
    let row: [&[u8]; 5] = [
        &[0; 8],
        b"\0\0\0\x06root.\xff\0\0\0\x01",
        b"\0\0\0\x01s\x05\0\0\0\0\0\0",
        b"\x05\0\0\0\x02\xe9a",
        b"\0",
    ];
    let (_, points) = decoded(&envelope(4, 14, 1, &row)).unwrap();
    assert_eq!(points, [r#"{"device":"root.�","measurement":"s","timestamp":0,"value":"�a"}"#]);
}

#[test]
fn an_unknown_kind_names_a_newer_release_as_a_possible_cause() {
    for bytes in [envelope(13, 14, 1, &[]), envelope(4, 15, 1, &[])] {
        assert!(
            matches!(decoded(&bytes), Err(EntryError::Invalid(cause)) if cause.contains("a newer IoTDB"))
        );
    }
}

#[test]
fn a_value_of_512_mib_is_waited_for_and_one_past_the_limit_is_damage() {
    let text_of = |len: usize| {
        let row: [&[u8]; 5] = [
            &[0; 8],
            b"\0\0\0\x06root.d",
            b"\0\0\0\x01\0\0\0\x01s\x05\0\0\0\0\0\0",
            b"\x05",
            &(len as u32).to_be_bytes(),
        ];
        decode(
            &envelope(4, 14, 1, &row),
            Framing::V2,
            &mut |_| None,
            &mut KnownLists::default(),
            &mut Batches::default(),
        )
    };
    assert_eq!(text_of(512 << 20), Err(EntryError::Short));
    assert!(matches!(text_of(MAX_ENTRY_LEN + 1), Err(EntryError::Invalid(_))));
}
