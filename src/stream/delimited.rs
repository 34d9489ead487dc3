//! Reads lines of cells, quoted as in CSV.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Read;

use csv::StringRecord;

use super::{Budget, Datum};
use crate::model::without_bom;
use crate::sql::Fields;

/// A line that follows the payload. It is swallowed if a quote was left open, which the library does not report.
const LAST_LINE: &str = "\n\0\x01";

/// Cells follow the order of the fields, or of a first line that names them.
pub(super) fn rows<'a>(payload: &[u8], delimiter: u8, fields: &'a Fields) -> Result<Vec<Datum<'a>>, String> {
    // Counted ahead, since the library would gather one endless line whole.
    Budget::new().spend(payload.iter().filter(|byte| [delimiter, b'\n', b'\r'].contains(byte)).count())?;
    let mut settings = csv::ReaderBuilder::new();
    settings.delimiter(delimiter).has_headers(false).flexible(true);
    let lines = settings.from_reader(without_bom(payload).chain(LAST_LINE.as_bytes())).into_records();
    let lines = lines
        .filter(|line| !line.as_ref().is_ok_and(|line| line.len() == 1 && line.as_slice().trim().is_empty()));
    let mut lines =
        lines.collect::<Result<Vec<_>, _>>().map_err(|cause| format!("not delimited text: {cause}"))?;
    if lines.pop().is_none_or(|last| last.as_slice().contains('\n')) {
        return Err(format!("line {}: a quote is never closed", lines.len() + 1));
    }
    let header = lines.first().map(|first| header(first, fields, lines.len() > 1)).transpose()?.flatten();
    let has_header = header.is_some();
    let names = header.unwrap_or_else(|| fields.all().iter().map(|field| field.name.as_str()).collect());
    let name = |number: usize| {
        names.get(number).map_or_else(|| format!("col{number}").into(), |name| Cow::from(*name))
    };
    let row = |(number, line): (usize, StringRecord)| {
        if !names.is_empty() && line.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err(format!("row {}: {} cells, but {} fields", number + 1, line.len(), names.len()));
        }
        let cells = line.iter().enumerate().map(|(number, cell)| (name(number), Datum::Cell(cell.into())));
        Ok(Datum::Struct(cells.collect()))
    };
    lines.into_iter().skip(has_header.into()).enumerate().map(row).collect()
}

/// The fields in a line's order, if it names only fields or all of them. A lone word is a value.
fn header<'a>(
    line: &StringRecord,
    fields: &'a Fields,
    has_rows: bool,
) -> Result<Option<Vec<&'a str>>, String> {
    let names =
        Vec::from_iter(line.iter().map(|cell| fields.find(cell.trim()).map_or("", |(_, field)| &field.name)));
    let named = || names.iter().filter(|name| !name.is_empty());
    let (count, distinct) = (named().count(), BTreeSet::from_iter(named()).len());
    if count == 0 || (count < names.len() && distinct < fields.all().len()) || (count == 1 && !has_rows) {
        return Ok(None);
    }
    (count == distinct).then_some(Some(names)).ok_or_else(|| "the header names a field twice".into())
}
