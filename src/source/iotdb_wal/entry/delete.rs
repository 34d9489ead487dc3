//! Deletes of both data models.

use super::{Fault, Fields, Framing};
use crate::model::{Delete, DeleteTarget, TagFilter};

const MAX_PREDICATE_DEPTH: usize = 64;

pub(super) fn of_paths(fields: &mut Fields<'_>) -> Result<Vec<Delete>, Fault> {
    let count = fields.count()?;
    let paths = fields.list(count, Fields::name)?;
    let times = fields.i64()?..=fields.i64()?;
    let delete = |path: String| Delete { target: DeleteTarget::Path(path), times: times.clone() };
    Ok(paths.into_iter().map(String::from).map(delete).collect())
}

pub(super) fn of_tables(fields: &mut Fields<'_>, framing: Framing) -> Result<Vec<Delete>, Fault> {
    let count = fields.var_count()?;
    let deletes = fields.list(count, of_table)?;
    if framing == Framing::V3 {
        let _database = fields.var_text()?;
    }
    Ok(deletes)
}

fn of_table(fields: &mut Fields<'_>) -> Result<Delete, Fault> {
    match fields.u8()? {
        0 => {}
        kind => return Err(Fault::unknown("kind of deletion", kind)),
    }
    let times = fields.i64()?..=fields.i64()?;
    let table = fields.var_text()?.unwrap_or_default();
    let devices = predicate(fields, 0)?;
    let count = fields.var_count()?;
    let columns = fields.list(count, |fields| Ok(fields.var_text()?.unwrap_or_default()))?;
    Ok(Delete { target: DeleteTarget::Table { table, devices, columns }, times })
}

fn predicate(fields: &mut Fields<'_>, depth: usize) -> Result<TagFilter, Fault> {
    if depth > MAX_PREDICATE_DEPTH {
        return Err(Fault::Invalid(format!("a predicate is nested deeper than {MAX_PREDICATE_DEPTH}")));
    }
    Ok(match fields.u8()? {
        0 => TagFilter::Any,
        1 => TagFilter::OneOf(vec![fields.device_id()?]),
        2 => TagFilter::Equals { value: fields.var_text()?, segment: fields.var_count()? },
        3 => {
            let count = fields.var_count()?;
            TagFilter::AllOf(fields.list(count, |fields| predicate(fields, depth + 1))?)
        }
        4 => {
            let count = fields.var_count()?;
            TagFilter::OneOf(fields.list(count, Fields::device_id)?)
        }
        5 => TagFilter::NotNull { segment: fields.var_count()? },
        code => return Err(Fault::unknown("predicate", code)),
    })
}
