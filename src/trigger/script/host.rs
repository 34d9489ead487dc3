//! The functions that a script can call.
//!
//! Reading a script's object can run the script's own getters, so arguments are read before the
//! host is borrowed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rquickjs::convert::Coerced;
use rquickjs::function::Opt;
use rquickjs::{Ctx, Exception, Function, Object, Result, Value as Js};

use super::calls::Calls;
use super::json;
use super::log::ScriptLog;
use super::memory::{Readings, ScriptEntry};
use super::point::{self, OwnedPoint};
use super::sandbox::CallBudget;
use super::timers::{Timers, parse_delay};
use super::windows::{self, Addition, Closing};
use crate::codec::payload::{self, Decoded};
use crate::metrics::Skip;
use crate::model::{Change, Kind, Value};
use crate::setting::suggest;
use crate::sql::cql;
use crate::trigger::alert::{AlertText, Firing, Subject};
use crate::trigger::attributes::{Attributes, Texts};
use crate::trigger::destination::Destination;
use crate::trigger::order::Order;
use crate::trigger::table::StateTable;
use crate::trigger::window::{Stamp, WindowSettings, Windowing};
use crate::trigger::{Arrival, Channel, Definition, Feedback, Recipient, ScriptFile};

const MAX_WINDOWS: usize = 100;
/// The most bytes that one call may emit.
const MAX_EFFECTS_LEN: usize = 64 << 20;

/// An action that a call has asked for. Effects are queued, and take place only if the call succeeds.
///
/// An `Option<String>` names the only sink that is meant.
pub enum CallEffect {
    Emit(OwnedPoint, Option<String>),
    /// Rows of the `changes` format, or a CQL statement.
    Changes(Box<Decoded>, Option<String>),
    /// Fires the alert of this key, unless it is firing already.
    Raise {
        key: String,
        firing: Firing,
        timestamp: i64,
    },
    Resolve {
        key: String,
        timestamp: i64,
    },
    /// Sets the timer of this name or, without a delay, clears it.
    Timer(String, Option<Duration>),
    /// A window has skipped this point.
    OutOfOrder(Skip, OwnedPoint),
    /// This point's time has jumped back, and its window was rewound.
    ClockJump(OwnedPoint),
    /// Adds to the count of closed windows.
    WindowsClosed(u64),
}

/// The host, shared between a script's owner and the functions that the script calls.
pub type SharedHost = Rc<RefCell<Host>>;

/// The Rust side of a script: the data that its global functions read and change.
pub struct Host {
    trigger: String,
    sinks: Vec<Recipient>,
    attributes: Attributes,
    pub log: ScriptLog,
    pub budget: Rc<CallBudget>,
    /// The trigger's `max_ahead` setting, with which windows check the order of points.
    max_ahead: Duration,
    /// The hard limit on the table's size within a batch. After each batch, eviction brings the table back to
    /// its cap.
    max_table_size: u64,
    /// Detects outputs that would come back to this trigger.
    feedback: Arc<Feedback>,
    /// For a BEFORE trigger, the channel on which its points go on to later triggers.
    onward: Option<Channel>,
    /// The script's window definitions, each with the prefix of its keys in `table`. The prefix changes with
    /// the window's boundaries.
    pub windows: Vec<(String, Windowing)>,
    /// The open windows and the firing alerts.
    pub table: StateTable<ScriptEntry>,
    pub timers: Timers,
    /// Whether the script defines `onTimer`.
    pub has_on_timer: bool,
    /// How the present input arrived. Its clock is the script's `Date.now()`.
    pub arrival: Arrival,
    /// The device whose points the script is being given. Empty outside a batch.
    pub device: String,
    /// The generator behind `Math.random`.
    pub random: fastrand::Rng,
    /// Whether the script's top level or `onCreate` is running.
    pub is_loading: bool,
    /// The effects that the running call has queued.
    effects: Vec<CallEffect>,
    /// The size of `effects`, in bytes.
    effects_len: usize,
}

/// The result of a host function. An error is thrown into the script.
type HostResult<T = ()> = std::result::Result<T, String>;

impl Host {
    pub fn new(
        definition: &Definition,
        file: &ScriptFile,
        feedback: Arc<Feedback>,
        onward: Option<Channel>,
        calls: &Calls,
    ) -> Self {
        Self {
            budget: CallBudget::new(file.timeout, calls).into(),
            max_table_size: definition.state.max_size.0 + MAX_EFFECTS_LEN as u64,
            trigger: definition.name.clone(),
            sinks: definition.sinks.clone(),
            attributes: Attributes::new(&definition.with, &definition.overrides),
            log: ScriptLog::of_trigger(&definition.name, definition.secrets()),
            max_ahead: definition.max_ahead,
            feedback,
            onward,
            windows: Vec::new(),
            table: StateTable::new(definition.state),
            timers: Timers::new(definition),
            has_on_timer: false,
            arrival: Arrival::default(),
            device: String::new(),
            random: fastrand::Rng::with_seed(0),
            is_loading: true,
            effects: Vec::new(),
            effects_len: 0,
        }
    }

    pub fn take_effects(&mut self) -> Vec<CallEffect> {
        self.effects_len = 0;
        std::mem::take(&mut self.effects)
    }

    /// Drops the alerts that a timer's call has raised, if another process now reads the call's device.
    pub fn withhold_foreign_alerts(&mut self) {
        if self.table.is_foreign_partition(self.arrival.partition_id) {
            self.effects.retain(|effect| !matches!(effect, CallEffect::Raise { .. }));
        }
    }

    /// Refuses a series that would come back to this trigger.
    fn check_channel(&self, channel: &Channel, device: &str, measurement: &str) -> HostResult {
        let added = self.feedback.add_series(&self.trigger, channel, device, measurement);
        added.map_err(|around| format!("{device}.{measurement} would come back to this trigger ({around}); emit it under a path that the trigger does not take"))
    }

    /// Refuses a series that would come back to this trigger by way of later triggers.
    pub fn check_onward(&self, device: &str, measurement: &str) -> HostResult {
        match &self.onward {
            Some(channel) => self.check_channel(channel, device, measurement),
            None => Ok(()),
        }
    }

    /// Refuses a series that would come back to this trigger by way of its sinks, or of `only` that one.
    fn check_sinks(&self, device: &str, measurement: &str, only: Option<&str>) -> HostResult {
        for sink in &self.sinks {
            if !sink.takes_alerts && only.is_none_or(|only| only == sink.name) {
                self.check_channel(&Channel::Sink(sink.name.clone()), device, measurement)?;
            }
        }
        Ok(())
    }

    /// Queues an effect that holds `len` bytes on the heap.
    fn add_effect(&mut self, effect: CallEffect, len: usize) -> HostResult {
        self.effects_len += len + size_of::<CallEffect>();
        if self.is_loading {
            return Err("nothing can be emitted while the script loads; use onStart".into());
        }
        if self.effects_len > MAX_EFFECTS_LEN {
            return Err(format!("one call emits at most {} MiB", MAX_EFFECTS_LEN >> 20));
        }
        self.effects.push(effect);
        Ok(())
    }

    /// Returns the trigger's sink of this name.
    fn recipient(&self, name: &str) -> HostResult<&Recipient> {
        let known = self.sinks.iter().map(|sink| sink.name.as_str());
        self.sinks
            .iter()
            .find(|sink| sink.name == name)
            .ok_or_else(|| format!("the trigger has no sink {name}{}", suggest(name, known)))
    }

    /// Fails if an emitted point would have nowhere to go.
    fn check_takes_points(&self, only: Option<&str>) -> HostResult {
        let has_taker = match only {
            Some(name) => self.recipient(name)?.takes_points(),
            None => self.onward.is_some() || self.sinks.iter().any(Recipient::takes_points),
        };
        if !has_taker {
            return Err(
                "emit needs a sink that takes points; use raise for alerts, and execute for statements"
                    .into(),
            );
        }
        Ok(())
    }

    /// Implements `emit` for an object of the `changes` format.
    fn emit_change(&mut self, json: &str, only: Option<String>) -> HostResult {
        self.check_takes_points(only.as_deref())?;
        let mut decoded = Box::<Decoded>::default();
        payload::decode(json.as_bytes(), &mut decoded)?;
        for row in decoded.batches().iter() {
            for column in row.columns() {
                self.check_sinks(row.device(), column.name(), only.as_deref())?;
            }
        }
        self.add_effect(CallEffect::Changes(decoded, only), json.len() + size_of::<Decoded>())
    }

    /// Implements `execute`, which queues a CQL statement for a Cassandra sink. `values` is a JSON array.
    ///
    /// The statement is routed like the present device's points, which keeps a device's statements in order.
    fn execute(&mut self, statement: &str, values: &str, only: Option<&str>) -> HostResult {
        if let Some(name) = only {
            self.recipient(name)?;
        }
        let mut takers =
            self.sinks.iter().filter(|sink| sink.cql.is_some() && only.is_none_or(|only| only == sink.name));
        let sink = match (takers.next(), takers.next()) {
            (Some(sink), None) => sink.name.clone(),
            (None, _) => {
                return Err("execute needs a sink of type cassandra among the trigger's `sinks`".into());
            }
            _ => return Err("the trigger has several sinks of type cassandra, so name one".into()),
        };
        let table = cql::written_table(statement)?;
        let added = self.feedback.add_pattern(&self.trigger, &Channel::Table(sink.clone()), &table);
        added.map_err(|around| format!("{table} would come back to this trigger ({around})"))?;
        let json = format!("[{},{values}]", serde_json::Value::from(statement));
        let change = Change {
            measurement: "statement",
            value: Value::Json(json.as_str().into()),
            kind: Kind::Statement,
            details: b"",
        };
        let device = if self.device.is_empty() { &table.to_string() } else { &self.device };
        let time = self.arrival.precision.of_clock(self.arrival.clock);
        let mut decoded = Box::<Decoded>::default();
        decoded.batches().push_changes(device, time, b"", [change].into_iter());
        self.add_effect(CallEffect::Changes(decoded, Some(sink)), json.len() + size_of::<Decoded>())
    }

    /// Implements `emit` for a point.
    fn emit(&mut self, point: OwnedPoint, only: Option<String>) -> HostResult {
        self.check_takes_points(only.as_deref())?;
        self.check_sinks(&point.device, &point.measurement, only.as_deref())?;
        if only.is_none() {
            self.check_onward(&point.device, &point.measurement)?;
        }
        let len = point.device.len() + point.measurement.len() + point.value.heap_len();
        self.add_effect(CallEffect::Emit(point, only), len)
    }

    /// Implements `raise` if `raises` is set, and otherwise `resolve`. An alert is identified by its labels
    /// and its sink.
    fn alert(
        &mut self,
        raises: bool,
        point: &OwnedPoint,
        alert_text: &AlertText,
        only: Option<String>,
    ) -> HostResult {
        alert_text.check().map_err(|invalid| invalid.to_string())?;
        if let Some(name) = &only {
            self.recipient(name)?;
        }
        let OwnedPoint { device, measurement, timestamp, value } = point;
        let attributes = self.attributes.of(device, measurement).into_owned();
        let subject = Subject {
            device,
            measurement,
            group: None,
            timestamp: Some(*timestamp),
            value: Some(value),
            attribute_names: &self.attributes.names,
            attributes: &attributes,
        };
        let labels = alert_text.labels(&self.trigger, &subject);
        let key = serde_json::to_string(&(&labels, &only)).unwrap_or_default();
        let len = key.len();
        if !raises {
            return self.add_effect(CallEffect::Resolve { key, timestamp: *timestamp }, len);
        }
        let name = labels.get("alertname").unwrap_or(&self.trigger);
        let (device, measurement) = Destination::beside(true, name).of(device, measurement);
        self.check_sinks(&device, &measurement, only.as_deref())?;
        let alert = alert_text.alert(labels, &subject, self.arrival.clock);
        let firing = Firing { alert, device, measurement, precision: self.arrival.precision, only };
        let len = len + firing.size();
        self.add_effect(CallEffect::Raise { key, firing, timestamp: *timestamp }, len)
    }

    /// Implements `setTimer` or, without a delay, `clearTimer`.
    fn change_timer(&mut self, name: String, delay: Option<&str>) -> HostResult {
        if self.is_loading {
            return Err("no timer can be set while the script loads; use onStart".into());
        }
        if delay.is_some() && !self.has_on_timer {
            return Err("setTimer needs a function onTimer(name)".into());
        }
        if delay.is_some() {
            self.timers.check(&name)?;
        }
        let len = name.len();
        self.add_effect(CallEffect::Timer(name, delay.map(parse_delay).transpose()?), len)
    }

    /// Implements `createWindow`, whose settings come as JSON. Returns the new window's index.
    fn define_window(&mut self, settings: &str) -> HostResult<usize> {
        if !self.is_loading || self.windows.len() == MAX_WINDOWS {
            return Err(format!(
                "a script creates up to {MAX_WINDOWS} windows, at its top level or in onCreate"
            ));
        }
        let settings: WindowSettings =
            serde_json::from_str(settings).map_err(|cause| format!("createWindow: {cause}"))?;
        if let Some(key) =
            settings.buffering_key().or((settings.timestamp != Stamp::First).then_some("timestamp"))
        {
            return Err(format!("createWindow: `{key}` is only for a trigger's own `window`"));
        }
        let windowing = settings.check().map_err(|invalid| format!("createWindow: {invalid}"))?;
        let boundaries = crc32fast::hash(&postcard::to_stdvec(&windowing.boundaries()).unwrap_or_default());
        self.windows.push((format!("{}/{boundaries:x} ", self.windows.len()), windowing));
        Ok(self.windows.len() - 1)
    }

    /// Adds a point to a window. If the point may close windows, returns what is needed to run their
    /// callbacks.
    fn add_to_window(&mut self, number: usize, point: &OwnedPoint) -> HostResult<Option<Closing>> {
        let (prefix, windowing) = match self.windows.get(number) {
            Some(window) if !self.is_loading => window,
            _ => return Err("no point can be added while the script loads".into()),
        };
        if self.table.size() as u64 > self.max_table_size {
            return Err(
                "the script's windows hold more than state.max_size; raise that, or shorten them".into()
            );
        }
        let arrival = self.arrival;
        let windowing = *windowing;
        let place = self.table.touch(&[prefix, &point.device, ".", &point.measurement].concat(), arrival);
        let Some((_, entry)) = self.table.get(place) else { return Ok(None) };
        let open = entry.window.get_or_insert_default();
        let nanos = arrival.precision.nanos(point.timestamp);
        let order = arrival.order(nanos, open.latest, open.added_at, self.max_ahead);
        if let Order::Skipped(reason) = order {
            self.table.settle(place);
            self.add_effect(CallEffect::OutOfOrder(reason, point.clone()), point.value.heap_len())?;
            return Ok(None);
        }
        open.latest = Some(nanos);
        open.precision = arrival.precision;
        open.idle = windowing.idle;
        open.added_at = arrival.clock;
        let call = self.budget.calls.serial();
        let is_from_earlier_calls = open.last_call != call;
        open.last_call = call;
        let has_jumped_back = order == Order::JumpedBack;
        let addition = Addition {
            windowing,
            timestamp: point.timestamp,
            nanos,
            value: point.value.clone(),
            has_jumped_back,
        };
        let before = addition.may_close(&open.window).then(|| open.window.clone());
        let mut closed = 0;
        addition.apply(&mut open.window, &mut |_: &Readings, _| closed += 1);
        self.table.settle(place);
        if has_jumped_back {
            self.add_effect(CallEffect::ClockJump(point.clone()), point.value.heap_len())?;
        }
        if closed > 0 {
            self.add_effect(CallEffect::WindowsClosed(closed), 0)?;
        }
        Ok(before.map(|before| Closing { addition, before, is_from_earlier_calls }))
    }

    /// Returns an attribute's text for a device and measurement, or its default without them. `None` if it is
    /// not set.
    fn attribute(&self, name: &str, series: Option<(String, String)>) -> Option<String> {
        let of_series = series.map(|(device, measurement)| self.attributes.of(&device, &measurement));
        let attributes = of_series.as_deref().unwrap_or(self.attributes.defaults());
        let (_, attribute) =
            self.attributes.names.iter().zip(attributes).find(|(known, _)| *known == name)?;
        attribute.value.as_ref().map(|_| attribute.text.clone())
    }

    /// Writes a script's log line, with secrets masked and within the limits on rate and length.
    fn log(&mut self, level: &str, text: &str) {
        self.log.write(self.arrival.clock, level, text);
    }
}

/// Adds a point, and calls back for each window that this closes, until a callback throws.
fn add_and_call_back<'js>(
    host: &SharedHost,
    number: usize,
    point: &Js<'js>,
    point_class: &Function<'js>,
    callback: &Function<'js>,
) -> Result<()> {
    let owned = point::from_js(point)?;
    let added = host.borrow_mut().add_to_window(number, &owned);
    let Some(Closing { addition, mut before, is_from_earlier_calls }) = throw_on_error(point.ctx(), added)?
    else {
        return Ok(());
    };
    let arrival = host.borrow().arrival;
    let budget = host.borrow().budget.clone();
    let mut outcome = Ok(());
    let mut is_first = true;
    addition.apply(&mut before, &mut |readings: &Readings, _| {
        if outcome.is_ok() {
            // The first point after a pause closes all open windows, and each of them has a call's time.
            if !is_first && is_from_earlier_calls {
                budget.renew();
            }
            is_first = false;
            let points = windows::to_js(point_class, (&owned.device, &owned.measurement), readings, arrival);
            outcome = points.and_then(|points| callback.call::<_, Js<'js>>((points,)).map(drop));
        }
    });
    outcome
}

/// Turns the error of a host function into a JavaScript exception.
fn throw_on_error<T>(ctx: &Ctx<'_>, outcome: HostResult<T>) -> Result<T> {
    outcome.map_err(|problem| Exception::throw_message(ctx, &problem))
}

/// Whether an argument of `emit` is an object of the `changes` format, and not a point.
fn is_change(point: &Js<'_>) -> Result<bool> {
    let has = |key: &str| point.as_object().map_or(Ok(false), |point| point.contains_key(key));
    Ok(has("op")? && has("precision")?)
}

/// Reads the `{ labels, annotations }` argument of `raise` and `resolve`.
fn alert_text(given: Option<Object<'_>>) -> Result<AlertText> {
    let Some(given) = given else {
        return Ok(AlertText { labels: Texts::default(), annotations: Texts::default() });
    };
    let known = ["labels", "annotations"];
    for key in given.keys::<String>() {
        let key = key?;
        if !known.contains(&key.as_str()) {
            let problem = format!("an alert has no `{key}`{}", suggest(&key, known.into_iter()));
            return throw_on_error(given.ctx(), Err(problem));
        }
    }
    let texts = |key: &str| -> Result<Texts> {
        let table = given.get::<_, Option<Object<'_>>>(key)?;
        table
            .iter()
            .flat_map(Object::props)
            .map(|entry| entry.map(|(name, Coerced(text))| (name, text)))
            .collect()
    };
    Ok(AlertText { labels: texts("labels")?, annotations: texts("annotations")? })
}

/// Sets the globals that need no JavaScript around them, and returns the prelude's `host`.
pub fn install<'js>(ctx: &Ctx<'js>, shared: &SharedHost) -> Result<Object<'js>> {
    let globals = ctx.globals();
    let functions = Object::new(ctx.clone())?;
    // Sets `$target[$name]` to a closure, which gets a handle of its own to the host as `$host`.
    macro_rules! define {
        ($target:ident[$name:expr], $host:ident, $function:expr) => {{
            let $host = shared.clone();
            $target.set($name, Function::new(ctx.clone(), $function)?)?;
        }};
    }
    define!(globals["emit"], host, move |point: Js<'js>, sink: Opt<Option<String>>| {
        if is_change(&point)? {
            let json = json::from_js(&point)?;
            let emitted = host.borrow_mut().emit_change(&json, sink.0.flatten());
            return throw_on_error(point.ctx(), emitted);
        }
        let owned = point::from_js(&point)?;
        point::refuse_other_series(&point)?;
        let emitted = host.borrow_mut().emit(owned, sink.0.flatten());
        throw_on_error(point.ctx(), emitted)
    });
    define!(
        globals["execute"],
        host,
        move |statement: rquickjs::String<'js>, values: Opt<Js<'js>>, sink: Opt<Option<String>>| {
            let ctx = statement.ctx();
            let text = statement.to_string_lossy()?;
            let values = match values.0.filter(|values| !values.is_undefined()) {
                Some(values) if values.is_array() => json::from_js(&values)?,
                Some(_) => return throw_on_error(ctx, Err("execute takes the values as an array".into())),
                None => "[]".into(),
            };
            let executed = host.borrow_mut().execute(&text, &values, sink.0.flatten().as_deref());
            throw_on_error(ctx, executed)
        }
    );
    for (name, raises) in [("raise", true), ("resolve", false)] {
        define!(globals[name], host, move |point: Js<'js>,
                                           alert: Opt<Option<Object<'js>>>,
                                           sink: Opt<Option<String>>| {
            let owned = point::from_js(&point)?;
            let alert_text = alert_text(alert.0.flatten())?;
            let noted = host.borrow_mut().alert(raises, &owned, &alert_text, sink.0.flatten());
            throw_on_error(point.ctx(), noted)
        });
    }
    define!(functions["changeTimer"], host, move |ctx: Ctx<'js>, name: String, delay: Opt<String>| {
        let changed = host.borrow_mut().change_timer(name, delay.0.as_deref());
        throw_on_error(&ctx, changed)
    });
    define!(functions["now"], host, move || (host.borrow().arrival.clock / 1000) as f64);
    define!(functions["random"], host, move || host.borrow_mut().random.f64());
    define!(functions["log"], host, move |level: String, text: rquickjs::String<'js>| {
        text.to_string_lossy().map(|text| host.borrow_mut().log(&level, &text))
    });
    define!(
        functions["attribute"],
        host,
        move |name: String, device: Opt<String>, measurement: Opt<String>| {
            host.borrow().attribute(&name, device.0.zip(measurement.0))
        }
    );
    define!(functions["defineWindow"], host, move |ctx: Ctx<'js>, settings: String| {
        let defined = host.borrow_mut().define_window(&settings);
        throw_on_error(&ctx, defined)
    });
    define!(
        functions["addToWindow"],
        host,
        move |number: usize, point: Js<'js>, point_class: Function<'js>, callback: Function<'js>| {
            add_and_call_back(&host, number, &point, &point_class, &callback)
        }
    );
    Ok(functions)
}
