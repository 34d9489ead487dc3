//! Calls `fireRow`, with a row's changes as the `changes` format has them.

use std::ops::ControlFlow;

use rquickjs::{Function, Value as Js};

use super::{Script, apply_effects, hook, json, sandbox, trace_call};
use crate::codec::Template;
use crate::model::{Batch, Batches, Point, PointWriter, Precision};
use crate::trace::Subject;
use crate::trigger::{Arrival, Output};

impl Script {
    /// Calls `fireRow` for each row of the batch that has a value in a chosen column.
    pub(super) fn take_rows(
        &mut self,
        batch: &Batch<'_>,
        chosen: &[u32],
        arrival: Arrival,
        output: &mut dyn Output,
    ) {
        let mut template = Template::of_changes(arrival.precision);
        let width = batch.width().max(1) as u32;
        let mut traced = self.emitter.trace.tracer.columns(batch, None);
        traced.retain(|column| chosen.binary_search(column).is_ok());
        let traced = Vec::from_iter(
            batch.flagged_columns(&traced).filter_map(|(column, is_traced)| is_traced.then_some(column)),
        );
        let mut next_cell = Some(0);
        // One row's changes, as a JSON array.
        let mut objects = Vec::new();
        while let Some(first_cell) = next_cell.take() {
            let mut row = None;
            let mut count = 0;
            // The bytes of `objects` that belong to this row, beginning with the bracket.
            let mut len = 1;
            objects.clear();
            objects.push(b'[');
            // Rendering stops at the first cell of the next row. `next_cell` tells whether there is one.
            let _ = template.render(batch, chosen, first_cell, b',', &mut objects, |cell, own_len| {
                let cell_row = cell / width;
                let current_row = *row.get_or_insert(cell_row);
                if cell_row != current_row {
                    next_cell = Some(cell);
                    return ControlFlow::Break(());
                }
                count += 1;
                len += own_len;
                ControlFlow::Continue(())
            });
            let Some(row) = row else { return };
            objects.truncate(len - 1);
            objects.push(b']');
            self.emitter.counters.points_in += count;
            let points = traced
                .iter()
                .filter_map(|column| Subject::at(batch, column, row as usize, arrival.precision));
            trace_call(points, &mut self.emitter);
            let called = self.fire_row(&String::from_utf8_lossy(&objects), output);
            self.emitter.trace.subject = None;
            if let Err(reason) = called {
                self.dead_letter_row(batch, chosen, row as usize, (reason, arrival.precision), output);
            }
        }
    }

    /// Makes one call with a JSON array of changes, and carries out its effects.
    fn fire_row(&mut self, changes: &str, output: &mut dyn Output) -> Result<(), String> {
        let called = self.sandbox.enter(|api| {
            let ctx = api.prelude.ctx();
            let function = hook(&api, "fireRow")?;
            Some(self.sandbox.guarded(ctx, || {
                let make_row: Function<'_> = api.prelude.get("makeRow")?;
                let row: Js<'_> = make_row.call((json::to_js(ctx, changes)?,))?;
                sandbox::call(&function, (row,))
            }))
        });
        apply_effects(called.flatten().unwrap_or(Ok(())), &self.host, &mut self.emitter, output)
    }

    /// Makes a dead letter of the chosen columns of a row whose call has failed.
    fn dead_letter_row(
        &mut self,
        batch: &Batch<'_>,
        chosen: &[u32],
        row: usize,
        (reason, precision): (String, Precision),
        output: &mut dyn Output,
    ) {
        let mut writer = PointWriter::default();
        if batch.details.is_some() {
            writer.batches().push_columns(batch, chosen);
        } else if let Some(timestamp) = batch.times().nth(row) {
            for (column, _) in batch.flagged_columns(chosen).filter(|(_, is_chosen)| *is_chosen) {
                if let Some(value) = column.get(row) {
                    let point =
                        Point { device: batch.device(), measurement: column.name(), timestamp, value };
                    let _ = writer.push(&point);
                }
            }
        }
        let points: Batches = writer.take();
        self.emitter.dead_letter_batches(reason, precision, &points, output);
    }
}
