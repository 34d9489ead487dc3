//! Applies a delete, as far as it lies within its trigger's path.
//!
//! A trigger gets each delete that could cover one of its series, such as that of a whole database. The server may
//! hold the series of other plants beside them, so a wider delete is narrowed to the series that the server lists.

use super::tables::tag_value;
use super::{NativeSink, WriteError};
use crate::matching::{PathSet, Pattern};
use crate::model::{ALL_BELOW, DeleteDetails, Precision, WHOLE_ROW, path};
use crate::net::iotdb::{IotdbError, Model, code, sql_name, sql_path, sql_tag_is};
use crate::sink::TypedPoint;

/// The most paths in one request.
const MAX_PATHS: usize = 1000;
/// The codes which say that there is nothing to delete.
const NOTHING_THERE: [i32; 3] = [code::NO_SUCH_DATABASE, code::NO_SUCH_PATH, code::NO_SUCH_TABLE];

/// A delete, with its times in the server's unit.
struct Delete<'a> {
    point: &'a TypedPoint<'a>,
    from: i64,
    to: i64,
    /// The tags that must not be null, numbered from 1.
    not_null: Vec<usize>,
    /// The trigger's path, if the delete reaches beyond it.
    narrowed_to: Option<&'a PathSet>,
}

impl NativeSink {
    /// Applies one delete in either data model. `precision` is the server's unit of time.
    pub(super) async fn delete(
        &self,
        point: &TypedPoint<'_>,
        precision: Precision,
        trigger_path: Option<&PathSet>,
    ) -> Result<(), WriteError> {
        let DeleteDetails { range, not_null, rows, element } =
            DeleteDetails::read(point.details).ok_or_else(|| WriteError::refused("a delete has no range"))?;
        if rows.is_some() || element.is_some() {
            return Err(WriteError::refused(
                "IoTDB cannot delete a range of Cassandra's rows, or a collection's element",
            ));
        }
        let covered = format!("{}.{}", point.device, point.measurement);
        let pattern: Pattern =
            covered.parse().map_err(|_| WriteError::refused("a delete's path is not valid"))?;
        let narrowed_to = match trigger_path {
            _ if pattern.is_prefix() => None,
            Some(trigger_path) => Some(trigger_path).filter(|trigger_path| !trigger_path.covers(&pattern)),
            None => {
                return Err(WriteError::refused(
                    "a delete has wildcards, and its trigger is gone, so the series to delete are not known",
                ));
            }
        };
        let Some((from, to)) = convert_range((range.from, range.to), point.precision, precision) else {
            return Ok(());
        };
        let delete = Delete { point, from, to, not_null, narrowed_to };
        let outcome = match self.tables.split(&self.pool, point.device, point.layout).await? {
            Some(_) if ![WHOLE_ROW, ALL_BELOW].contains(&point.measurement) => {
                return Err(WriteError::refused(
                    "IoTDB deletes no single column of a table; drop it there as well",
                ));
            }
            Some((table, nodes)) => self.delete_from_table(&delete, table, &nodes).await,
            None => self.delete_from_tree(&delete, covered).await,
        };
        match outcome {
            Err(IotdbError::Failed(all)) if all.iter().all(|status| NOTHING_THERE.contains(&status.code)) => {
                Ok(())
            }
            outcome => Ok(outcome?),
        }
    }

    async fn delete_from_tree(&self, delete: &Delete<'_>, covered: String) -> Result<(), IotdbError> {
        let mut session = self.pool.get(Model::Tree).await?;
        let Some(trigger_path) = delete.narrowed_to else {
            return session.delete(&[covered], delete.from, delete.to).await;
        };
        let mut paths = Vec::new();
        let take = |row: Vec<Option<String>>| {
            paths.extend(
                row.into_iter().take(1).flatten().filter(|series| trigger_path.matches_series(series)),
            );
        };
        session.each_row(&format!("SHOW TIMESERIES {}", sql_path(&covered)), take).await?;
        for paths in paths.chunks(MAX_PATHS) {
            session.delete(paths, delete.from, delete.to).await?;
        }
        Ok(())
    }

    async fn delete_from_table(
        &self,
        delete: &Delete<'_>,
        name: (String, String),
        nodes: &[&str],
    ) -> Result<(), IotdbError> {
        let mut session = self.pool.get(Model::Table).await?;
        let Some(mut columns) = session.describe(&name.0, &name.1).await? else { return Ok(()) };
        self.tables.sort_as_at_source(&name, &mut columns.tags);
        let Some(conditions) = tag_conditions(delete, nodes, &columns.tags) else { return Ok(()) };
        let table = format!("{}.{}", sql_name(&name.0), sql_name(&name.1));
        let mut alternatives = vec![conditions.clone()];
        if let Some(trigger_path) = delete.narrowed_to.filter(|_| !columns.tags.is_empty()) {
            alternatives.clear();
            let take = |values: Vec<Option<String>>| {
                let device = path::of_table(
                    &name.0,
                    &name.1,
                    values.iter().map(|value| value.as_ref().map(String::as_bytes)),
                );
                if trigger_path.may_match_device(&device) {
                    let tags = columns.tags.iter().zip(&values);
                    alternatives.push(tags.map(|(tag, value)| sql_tag_is(tag, value.as_deref())).collect());
                }
            };
            let tags = Vec::from_iter(columns.tags.iter().map(|tag| sql_name(tag))).join(", ");
            let filter = if conditions.is_empty() {
                String::new()
            } else {
                format!(" WHERE {}", conditions.join(" AND "))
            };
            session.each_row(&format!("SELECT DISTINCT {tags} FROM {table}{filter}"), take).await?;
        }
        let time = sql_name(&columns.time);
        for mut conditions in alternatives {
            conditions.push(format!("{time} >= {} AND {time} <= {}", delete.from, delete.to));
            session.execute(&format!("DELETE FROM {table} WHERE {}", conditions.join(" AND "))).await?;
        }
        Ok(())
    }
}

/// Returns the first and last of the server's timestamps that lie within a range, if any does.
fn convert_range((from, to): (i64, i64), source: Precision, server: Precision) -> Option<(i64, i64)> {
    let convert = |time, rounding: i128| match time {
        i64::MIN | i64::MAX => time,
        _ => server.of_nanos(source.nanos(time) + rounding),
    };
    Some((convert(from, server.nanos(1) - 1), convert(to, 0))).filter(|(from, to)| from <= to)
}

/// Spells the conditions on a table's tags. Returns `None` if no row can meet them, as one needs a further tag.
fn tag_conditions(delete: &Delete<'_>, nodes: &[&str], tags: &[String]) -> Option<Vec<String>> {
    let is_open = delete.point.measurement == ALL_BELOW || nodes.last() == Some(&ALL_BELOW);
    let mut conditions = Vec::new();
    for number in 0..tags.len().max(nodes.len()) {
        let is_free = nodes.get(number).map_or(is_open, |node| [WHOLE_ROW, ALL_BELOW].contains(node));
        match (tags.get(number), tag_value(nodes, number, delete.point.layout)) {
            _ if is_free => {}
            (Some(tag), value) => conditions.push(sql_tag_is(tag, value.as_deref())),
            (None, Some(_)) => return None,
            (None, None) => {}
        }
    }
    for number in &delete.not_null {
        conditions.push(format!("{} IS NOT NULL", sql_name(tags.get(number.checked_sub(1)?)?)));
    }
    Some(conditions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarser_server_deletes_no_timestamp_outside_the_range() {
        let in_ms = |range| convert_range(range, Precision::Us, Precision::Ms);
        assert_eq!(in_ms((1_000_001, i64::MAX)), Some((1001, i64::MAX)));
        assert_eq!(in_ms((-2000, 1999)), Some((-2, 1)));
        assert_eq!(in_ms((1001, 1999)), None);
        assert_eq!(convert_range((1, 2), Precision::Ms, Precision::Us), Some((1000, 2000)));
    }
}
