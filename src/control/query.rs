//! `SELECT`: shows what the sources read, as they read it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use super::wire::Line;
use super::{Caller, Control, Job, Lines, Refusal, streams};
use crate::codec::stream::stream_path;
use crate::config::{Config, Privilege};
use crate::matching::{Pattern, Selector};
use crate::model::Kinds;
use crate::source::{StreamDefinition, Watch, WatchItem};
use crate::sql::{FromClause, Select};
use crate::trigger::{PointQuery, RowQuery};

/// How soon a query without rows notices that it should end.
const POLL: Duration = Duration::from_millis(200);

/// A compiled query, over the points below a path or over the rows of a stream.
enum Query {
    Points(Box<PointQuery>),
    Rows(RowQuery, Arc<StreamDefinition>),
}

/// A `SELECT` that is running for a caller.
struct LiveQuery {
    query: Query,
    watch: Watch,
    /// The series that the query reads, on which the caller needs READ_DATA.
    reach: Vec<Pattern>,
    rows_left: u64,
    caller: Caller,
    /// The last configuration under which the query was found to be allowed.
    config: Arc<Config>,
}

impl Control {
    /// Checks a query and starts to watch its input. Returns the job that streams the rows.
    pub(super) fn select(&self, caller: &Caller, select: Select) -> Result<Job, Refusal> {
        let config = self.config();
        let (headings, reach, watch, query) = match &select.from {
            FromClause::Trigger(name) => return self.select_outputs(caller, name, &select),
            FromClause::Path(path) => {
                caller.require(Privilege::ReadData, [path])?;
                let query = PointQuery::new(&select, path)?;
                caller.require(Privilege::ReadData, &query.reach)?;
                let selector = Selector {
                    sources: config.sources_for(false, None, &path.clone().into())?,
                    path: path.clone().into(),
                    kinds: Kinds::default(),
                };
                (
                    query.headings(),
                    query.reach.clone(),
                    self.watchers.watch_points(selector),
                    Query::Points(query.into()),
                )
            }
            FromClause::Stream { name, alias } => {
                let stream = streams::find(&config, caller, &[Privilege::ReadData], name)?.stream.clone();
                let query = RowQuery::new(&select, &stream, alias.as_deref())?;
                (
                    query.headings(&stream),
                    vec![stream_path(name)],
                    self.watchers.watch_messages(name),
                    Query::Rows(query, stream),
                )
            }
        };
        let watch = watch.map_err(Refusal::busy)?;
        let rows_left = select.limit.unwrap_or(u64::MAX);
        let mut live = LiveQuery { query, watch, reach, rows_left, caller: caller.clone(), config };
        let control = self.clone();
        Ok(Box::new(move |lines| {
            lines.push(&Line::Columns(headings));
            while live.rows_left > 0 && !lines.cancelled.is_cancelled() {
                lines.flush();
                let seen = live.watch.take(POLL);
                live.check(control.config())?;
                for input in seen {
                    live.show(input, lines);
                }
            }
            lines.push(&Line::Done("The limit is reached.".into()));
            Ok(())
        }))
    }
}

impl LiveQuery {
    /// Fails if, under this configuration, the caller may no longer run the query or its stream has changed.
    fn check(&mut self, config: Arc<Config>) -> anyhow::Result<()> {
        if Arc::ptr_eq(&config, &self.config) {
            return Ok(());
        }
        let may = self
            .caller
            .under(&config)
            .is_some_and(|caller| caller.require(Privilege::ReadData, &self.reach).is_ok());
        ensure!(may, "the login or its privilege has ended");
        if let Query::Rows(_, stream) = &self.query {
            ensure!(
                config.sources.get(&stream.name).and_then(|source| source.stream()) == Some(stream),
                "the stream was changed or dropped"
            );
        }
        self.config = config;
        Ok(())
    }

    /// Runs the query on one input and sends the rows, up to the limit.
    fn show(&mut self, seen: WatchItem, lines: &mut Lines) {
        let Self { query, rows_left, .. } = self;
        if *rows_left == 0 {
            return;
        }
        if let WatchItem::Missed(count) = seen {
            lines.push(&Line::Missed(count));
            return;
        }
        let mut out = |row: Option<&[u8]>| send_row(row, rows_left, lines);
        match (query, seen) {
            (Query::Points(query), WatchItem::Batches(batches)) => {
                for batch in batches.iter() {
                    let wants_more = query.take(&batch, &mut out);
                    if !wants_more {
                        break;
                    }
                }
            }
            (Query::Rows(query, stream), WatchItem::Message(message, prepared)) => {
                let message = message.borrowed();
                // An error only ends this message: it is unreadable, or the query has enough rows.
                let _ = stream.each_row(&message, &prepared, |row, _| {
                    let wants_more = query.take(stream, row, &message, &mut out);
                    if wants_more { Ok(()) } else { Err(String::from("no more rows are wanted")) }
                });
            }
            _ => {}
        }
    }
}

/// Sends a query's row, or a warning for one that is too large. Returns whether more rows are wanted.
pub(super) fn send_row(row: Option<&[u8]>, rows_left: &mut u64, lines: &mut Lines) -> bool {
    match row {
        Some(row) => lines.push_row(row),
        None => lines.push(&Line::Warning("a row of more than 64 MiB is left out".into())),
    }
    *rows_left -= 1;
    *rows_left > 0 && !lines.cancelled.is_cancelled()
}
