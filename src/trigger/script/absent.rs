//! Takes the place of this folder in a build without the feature `scripts`. Loading a script fails, so neither a
//! [`Script`] nor a [`Decoder`] can exist.

mod calls;

use std::convert::Infallible;

pub use calls::{Calls, Fatal, cpu_time};

use super::output::Emitter;
use super::{Arrival, Changed, Definition, Output, ScriptFile, StageContext};
use crate::codec::stream::Message;
use crate::model::{Assignment, Batch, Micros, PartitionId, Watermark};
use crate::setting::Invalid;

pub const THREAD_STACK_LEN: usize = 2 << 20;
pub const SAVE_RESTORE_FACTOR: u32 = 1;

pub struct Script {
    pub emitter: Emitter,
    pub takes_rows: bool,
    never: Infallible,
}

/// Defines methods that cannot be called, since there is no script to call them on.
macro_rules! uncallable {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $(pub fn $name(&mut self $(, _: $argument)*) $(-> $result)? {
            match self.never {}
        })*
    };
}

impl Script {
    pub fn load(
        _: &Definition,
        _: &ScriptFile,
        _: Emitter,
        _: &StageContext,
        _: &Calls,
    ) -> Result<Self, String> {
        Err(Invalid::needs_feature("", "scripts").problem)
    }

    uncallable! {
        fn take(&Batch<'_>, &[u32], Arrival, &mut dyn Output);
        fn reassign(&[Assignment], Micros, &mut dyn Output);
        fn repeat_alerts(&mut dyn Output);
        fn extract(PartitionId, Changed<'_>);
        fn tick(Watermark, &mut dyn Output);
        fn start(Arrival, &mut dyn Output);
        fn stop(Micros, &mut dyn Output);
        fn migrate(&Definition, Option<&Definition>, Micros, &mut dyn Output);
        fn clear_state();
        fn restore(&str, &[u8]) -> Result<(), String>;
        fn take_changes(Changed<'_>);
        fn mark_all_changed();
        fn next_due() -> Option<Micros>;
        fn state_size() -> (usize, usize);
    }
}

pub enum Decoder {}

impl Decoder {
    pub fn load(_: &str, _: &ScriptFile, _: &Calls) -> Result<Self, String> {
        Err(Invalid::needs_feature("", "scripts").problem)
    }

    pub fn decode(&self, _: &Message<'_>) -> Result<Vec<u8>, String> {
        match *self {}
    }
}
