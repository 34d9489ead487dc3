//! The fuzz targets for statements and paths.

use super::{Target, files, fixture};
use crate::expression::{Compiler, Level, Scope};
use crate::matching::{Pattern, PatternTrie};
use crate::model::{Value, path};
use crate::sql::{self, cql};

pub const SQL: Target = Target { name: "sql", run: sql, seeds: statements };
pub const PATHS: Target = Target { name: "paths", run: paths, seeds: some_paths };

/// Runs the input through the SQL and CQL parsers, and evaluates it as an expression.
fn sql(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    for error in [sql::parse_statement(text).err(), sql::parse_fields(text).err()].into_iter().flatten() {
        assert!(text.is_char_boundary(error.at) && error.show_in(text).ends_with('^'));
    }
    assert_eq!(sql::masked(text).len(), text.len());
    assert!(text.ends_with(sql::split_statements(text).1));
    // Any answer will do. Only a panic counts.
    let _ = sql::is_finished(text, false);
    let _ = cql::written_table(text);
    let Ok(expression) = Compiler::new(&[]).value(text, Level::Point) else { return };
    for value in [Value::Int64(i64::MIN), Value::Double(-0.5), Value::Text("温 1".into())] {
        let scope = Scope { device: "root.d", measurement: "s", value: Some(&value), ..Scope::default() };
        // A mismatch of types is as good as a value.
        let _ = expression.value(&scope);
    }
}

/// Returns the seeds: the manual's statements, and all text that it has in backquotes, which names each
/// function and operator.
fn statements() -> Vec<Vec<u8>> {
    let pages = ["sql", "streams", "logic", "cassandra"]
        .map(|page| files(&fixture(&format!("../../docs/reference/{page}.md"))));
    let pages = String::from_utf8(pages.concat().concat()).unwrap();
    let blocks = pages.split("```sql\n").skip(1).filter_map(|rest| rest.split("```").next());
    let quoted = pages.lines().flat_map(|line| line.split('`').skip(1).step_by(2));
    let calls = quoted.flat_map(|text| {
        ["", "(value)", "(value, 2)", "('a', value, -1)"].map(|rest| format!("{text}{rest}"))
    });
    blocks
        .flat_map(|block| block.split_inclusive(';'))
        .map(String::from)
        .chain(calls)
        .map(Vec::from)
        .collect()
}

/// Reads the input as two lines, and checks that quoting, patterns and matching agree on them.
fn paths(input: &[u8]) {
    let Some((one, other)) = str::from_utf8(input).ok().and_then(|text| text.split_once('\n')) else {
        return;
    };
    assert_eq!(Vec::from_iter(path::split(&path::quote(one)).map(path::unquote)), [one]);
    let series = path::canonical_device(other).ok().filter(|series| series.len() <= path::MAX_LEN);
    if let Some(series) = &series {
        assert_eq!(path::canonical_device(series).as_ref(), Ok(series));
    }
    let Ok(pattern) = one.parse::<Pattern>() else { return };
    assert_eq!(pattern.to_string().parse().as_ref(), Ok(&pattern));
    let Ok(other) = other.parse::<Pattern>() else { return };
    assert_eq!(pattern.overlaps(&other), other.overlaps(&pattern));
    let matches_nothing = other.devices_and_measurements().is_empty();
    assert!(matches_nothing || !pattern.covers(&other) || pattern.overlaps(&other));
    if let Some((device, measurement)) = series.as_deref().map(path::split_last) {
        let is_match = !PatternTrie::new([&pattern]).matches_series(device, measurement).is_empty();
        assert!(!is_match || pattern.overlaps(&other));
    }
}

fn some_paths() -> Vec<Vec<u8>> {
    ["root.**.t*\nroot.a.`b.``c`.temp", "ROOT.*a*.42\nroot.温度.1e3", "root.a\nroot.*.**"]
        .map(Vec::from)
        .into()
}
