//! Calls `fire` or `fireBatch`, and passes on what a BEFORE script leaves of its points.

use rquickjs::{Function, Object};

use super::host::SharedHost;
use super::point::{self, OwnedPoint, PointMaker};
use super::sandbox::{self, Sandbox, ScriptApi};
use super::{apply_effects, hook};
use crate::metrics::Skip;
use crate::model::Point;
use crate::trigger::output::Emitter;
use crate::trigger::{Arrival, Output};

/// Calls a script with the points of one batch. The functions are looked up once for all of them.
pub struct ScriptCaller<'a, 'js> {
    sandbox: &'a Sandbox,
    host: &'a SharedHost,
    maker: PointMaker<'a, 'js>,
    /// The script's `fire` or `fireBatch`.
    function: Function<'js>,
    /// Whether the function is `fireBatch`.
    pub is_batch: bool,
    arrival: Arrival,
}

impl<'a, 'js> ScriptCaller<'a, 'js> {
    /// Returns a caller, or `None` if the script has neither `fire` nor `fireBatch`.
    pub fn new(
        api: &ScriptApi<'js>,
        sandbox: &'a Sandbox,
        host: &'a SharedHost,
        arrival: Arrival,
    ) -> Option<Self> {
        let single = hook(api, "fire");
        let is_batch = single.is_none();
        let function = single.or_else(|| hook(api, "fireBatch"))?;
        let maker = PointMaker::new(api.prelude.get("pointClass").ok()?, arrival.precision);
        Some(Self { sandbox, host, maker, function, is_batch, arrival })
    }

    /// Makes one call with these points, and carries out its effects. For `fire`, `points` holds one point.
    pub fn fire(
        &mut self,
        points: &[Point<'a>],
        emitter: &mut Emitter,
        output: &mut dyn Output,
    ) -> Result<(), String> {
        emitter.counters.points_in += points.len() as u64;
        let is_before = emitter.onward.is_some();
        let called = self.sandbox.guarded(self.function.ctx(), || {
            if !self.is_batch
                && let [point] = points
            {
                let object = self.maker.make(point)?;
                sandbox::call(&self.function, (object.clone(),))?;
                return if is_before { Ok(vec![survivor(&object)?]) } else { Ok(Vec::new()) };
            }
            let objects = points.iter().map(|point| self.maker.make(point)).collect::<Result<Vec<_>, _>>()?;
            sandbox::call(&self.function, (objects.clone(),))?;
            if !is_before {
                return Ok(Vec::new());
            }
            objects.iter().map(survivor).collect()
        });
        let called = called.and_then(|survivors| self.pass_on(survivors, points, emitter));
        apply_effects(called, self.host, emitter, output)
    }

    /// Passes on the points that a BEFORE script has kept, and counts those it dropped. Fails, and passes on
    /// nothing, if a point was renamed to a series that would come back to this trigger.
    fn pass_on(
        &self,
        survivors: Vec<Option<OwnedPoint>>,
        originals: &[Point<'_>],
        emitter: &mut Emitter,
    ) -> Result<(), String> {
        for (survivor, original) in survivors.iter().zip(originals) {
            if let Some(point) = survivor
                && (point.device != original.device || point.measurement != original.measurement)
            {
                self.host.borrow().check_onward(&point.device, &point.measurement)?;
            }
        }
        for survivor in survivors {
            match survivor {
                Some(point) => emitter.pass_on(&point.borrowed(), self.arrival.precision),
                None => emitter.skip(Skip::Dropped),
            }
        }
        Ok(())
    }
}

/// Reads a point back after a BEFORE script has had it. Returns `None` if the script dropped it.
fn survivor(object: &Object<'_>) -> rquickjs::Result<Option<OwnedPoint>> {
    if object.get::<_, bool>("dropped")? {
        return Ok(None);
    }
    point::from_js(object).map(Some)
}
