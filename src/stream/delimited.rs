//! Reads lines of cells, quoted as in CSV.

use std::borrow::Cow;

use super::{Budget, Datum, without_bom};
use crate::sql::Fields;

/// Cells follow the order of the fields, or of a first line that names exactly those.
pub(super) fn rows<'a>(payload: &[u8], delimiter: u8, fields: &'a Fields) -> Result<Vec<Datum<'a>>, String> {
    let mut settings = csv::ReaderBuilder::new();
    settings.delimiter(delimiter).has_headers(false).flexible(true);
    let mut names: Vec<&str> = fields.all().iter().map(|field| field.name.as_str()).collect();
    let (mut rows, mut budget, mut is_first) = (Vec::new(), Budget::new(), true);
    // Counted ahead, since the library would gather one endless line whole.
    budget.spend(payload.iter().filter(|byte| [delimiter, b'\n', b'\r'].contains(byte)).count())?;
    for line in settings.from_reader(without_bom(payload)).into_records() {
        let line = line.map_err(|cause| format!("not delimited text: {cause}"))?;
        if line.len() == 1 && line.as_slice().trim().is_empty() {
            continue;
        }
        let header = std::mem::take(&mut is_first).then(|| {
            line.iter()
                .map(|cell| Some(fields.find(cell.trim())?.1.name.as_str()))
                .collect::<Option<Vec<_>>>()
        });
        if let Some(header) = header.flatten().filter(|header| header.len() == names.len()) {
            names = header;
            continue;
        } else if !names.is_empty() && line.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err(format!("row {}: {} cells, but {} fields", rows.len() + 1, line.len(), names.len()));
        }
        let name = |number: usize| {
            names.get(number).map_or_else(|| format!("col{number}").into(), |name| Cow::from(*name))
        };
        let cells = line.iter().enumerate().map(|(number, cell)| (name(number), Datum::Cell(cell.into())));
        rows.push(Datum::Struct(cells.collect()));
    }
    Ok(rows)
}
