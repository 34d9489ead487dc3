//! Narrows a replay to the outputs of some of its trigger's series.

use foldhash::HashSet;

use crate::matching::{Pattern, Selection};
use crate::model::{Batch, Batches, Kind, Kinds, batches};
use crate::trigger::{Definition, Program};

/// Picks the outputs that the series of a path have caused.
///
/// Rules name an output after its input, so they run on all series, or their recorded outputs serve, and the outputs
/// are picked by name. Nothing says which input a script's output is from, so a script gets only the path's series.
pub(super) struct Narrowing {
    path: Pattern,
    selection: Selection,
    /// The trigger's rules. `None` for a script.
    program: Option<Program>,
    /// The outputs of the path's series that have come so far.
    outputs: HashSet<String>,
}

impl Narrowing {
    pub fn new(path: &Pattern, logic: &Definition) -> Self {
        Self {
            path: path.clone(),
            selection: Selection::of_kinds([(path, Kinds::LOGGED)]),
            program: logic.script.is_none().then(|| Program::compile(logic).ok()).flatten(),
            outputs: HashSet::default(),
        }
    }

    /// Looks at a frame of the trigger's input. Returns the part that a script is to get, or `None` for rules.
    pub fn take_input(&mut self, bytes: &[u8]) -> Option<Batches> {
        let mut narrowed = Batches::default();
        for batch in batches(bytes) {
            let on_path = self.selection.columns(&batch);
            let chosen = self.without_wider_deletes(&batch, &on_path);
            match &self.program {
                _ if chosen.is_empty() => {}
                Some(program) => {
                    for (column, _) in batch.flagged_columns(&chosen).filter(|(_, is_chosen)| *is_chosen) {
                        self.outputs.extend(program.renamed(batch.device(), column.name()));
                    }
                }
                None => narrowed.push_columns(&batch, &chosen),
            }
        }
        self.program.is_none().then_some(narrowed)
    }

    /// Returns those of an output's columns that are to be sent.
    pub fn pick(&mut self, batch: &Batch<'_>, columns: &[u32]) -> Vec<u32> {
        let on_path = self.selection.columns(batch);
        let columns = self.without_wider_deletes(batch, columns);
        let numbered = (0..).zip(batch.flagged_columns(&columns));
        let picked = numbered.filter(|(number, (column, is_chosen))| {
            let is_renamed = || self.outputs.contains(&format!("{}.{}", batch.device(), column.name()));
            *is_chosen && (self.program.is_none() || on_path.binary_search(number).is_ok() || is_renamed())
        });
        picked.map(|(number, _)| number).collect()
    }

    /// Leaves out the deletes that reach beyond the path. The receiver would lose the later points of the other
    /// series, since the replay does not send those again.
    fn without_wider_deletes(&self, batch: &Batch<'_>, columns: &[u32]) -> Vec<u32> {
        let is_covered = |measurement: &str| {
            format!("{}.{measurement}", batch.device())
                .parse()
                .is_ok_and(|deleted| self.path.covers(&deleted))
        };
        let numbered = (0..).zip(batch.flagged_columns(columns));
        let kept = numbered.filter(|(_, (column, is_chosen))| {
            *is_chosen && (column.kind != Kind::Delete || is_covered(column.name()))
        });
        kept.map(|(number, _)| number).collect()
    }
}
