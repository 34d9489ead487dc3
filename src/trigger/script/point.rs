//! Converts points to JavaScript and back. No integer is rounded in either direction.

use std::borrow::Cow;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use rquickjs::convert::Coerced;
use rquickjs::function::Constructor;
use rquickjs::{Ctx, Exception, Function, IntoJs, Object, Result, Value as Js};

use super::json;
use crate::model::{DataType, Point, Precision, Value, path};

/// JavaScript's `Number.MAX_SAFE_INTEGER`. Larger integers become BigInts.
pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// A point that owns its names and its value, as read from a script.
#[derive(Debug, Clone)]
pub struct OwnedPoint {
    pub device: String,
    pub measurement: String,
    pub timestamp: i64,
    pub value: Value<'static>,
}

impl OwnedPoint {
    pub fn borrowed(&self) -> Point<'_> {
        Point {
            device: &self.device,
            measurement: &self.measurement,
            timestamp: self.timestamp,
            value: self.value.borrowed(),
        }
    }
}

/// Makes JavaScript points, and keeps the names and classes that they share.
pub struct PointMaker<'a, 'js> {
    /// The prelude's `pointClass`.
    point_class: Function<'js>,
    classes: Vec<(DataType, Constructor<'js>)>,
    names: HashMap<&'a str, Js<'js>>,
    precision: Precision,
}

impl<'a, 'js> PointMaker<'a, 'js> {
    pub fn new(point_class: Function<'js>, precision: Precision) -> Self {
        Self { point_class, classes: Vec::new(), names: HashMap::default(), precision }
    }

    /// Makes a point. A timestamp in nanoseconds is always a BigInt.
    pub fn make(&mut self, point: &Point<'a>) -> Result<Object<'js>> {
        let (device, measurement) = (self.name(point.device)?, self.name(point.measurement)?);
        let ctx = self.point_class.ctx();
        let timestamp = whole_to_js(ctx, point.timestamp, self.precision == Precision::Ns)?;
        let arguments = (device, measurement, timestamp, value_to_js(ctx, &point.value)?);
        let data_type = point.value.data_type();
        if let Some((_, class)) = self.classes.iter().find(|(known, _)| *known == data_type) {
            return class.construct(arguments);
        }
        let class: Constructor<'js> = self.point_class.call((data_type.name(),))?;
        let made = class.construct(arguments);
        self.classes.push((data_type, class));
        made
    }

    fn name(&mut self, name: &'a str) -> Result<Js<'js>> {
        Ok(match self.names.entry(name) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(name.into_js(self.point_class.ctx())?).clone(),
        })
    }
}

/// Makes a BigInt if `is_big` or if a number would round it.
fn whole_to_js<'js>(ctx: &Ctx<'js>, number: i64, is_big: bool) -> Result<Js<'js>> {
    if is_big || number.unsigned_abs() > MAX_SAFE_INTEGER {
        Js::new_big_int(ctx.clone(), number)
    } else {
        Ok(Js::new_number(ctx.clone(), number as f64))
    }
}

fn value_to_js<'js>(ctx: &Ctx<'js>, value: &Value<'_>) -> Result<Js<'js>> {
    Ok(match value {
        Value::Boolean(truth) => Js::new_bool(ctx.clone(), *truth),
        Value::Int32(number) => Js::new_int(ctx.clone(), *number),
        Value::Int64(number) | Value::Timestamp(number) | Value::Whole(number) => {
            whole_to_js(ctx, *number, false)?
        }
        Value::Double(number) => Js::new_float(ctx.clone(), *number),
        // A float is converted by its digits, so that 0.1 stays 0.1.
        Value::Float(number) => Js::new_float(ctx.clone(), value.text().parse().unwrap_or((*number).into())),
        Value::Json(text) => json::to_js(ctx, text)?,
        Value::Digits(digits) => ctx.globals().get::<_, Function<'js>>("BigInt")?.call((&**digits,))?,
        other => other.text().into_js(ctx)?,
    })
}

/// Reads a point from a script's object. Throws a `TypeError` if a field is missing or invalid.
pub fn from_js(point: &Js<'_>) -> Result<OwnedPoint> {
    let ctx = point.ctx();
    let refuse = |problem: &str| type_error(ctx, problem);
    let point = point
        .as_object()
        .ok_or_else(|| refuse("expected a point: { device, measurement, timestamp, value }"))?;

    let timestamp = exact_digits(&point.get("timestamp")?)?.and_then(|digits| digits.parse().ok());
    Ok(OwnedPoint {
        device: name(point, "device", path::canonical_device)?,
        measurement: name(point, "measurement", path::canonical_node)?,
        timestamp: timestamp.ok_or_else(|| {
            refuse("a point's timestamp is a whole number of 64 bits, and a BigInt above 2^53")
        })?,
        value: value(
            ctx,
            &point.get("value")?,
            point.get::<_, Option<Coerced<String>>>("type")?.map(|name| name.0),
        )?,
    })
}

/// Reads a point's `device` or `measurement`, and brings it into its canonical form.
fn name(
    point: &Object<'_>,
    key: &str,
    canonical: fn(&str) -> std::result::Result<Cow<'_, str>, path::PathError>,
) -> Result<String> {
    let ctx = point.ctx();
    let Some(text) = point.get::<_, Js<'_>>(key)?.into_string() else {
        return Err(type_error(ctx, &format!("a point's {key} is text")));
    };
    let text = text.to_string()?;
    canonical(&text).map(String::from).map_err(|cause| type_error(ctx, &format!("{key}: {cause}")))
}

/// Throws a `TypeError`, with the message cut to 200 characters.
fn type_error(ctx: &Ctx<'_>, problem: &str) -> rquickjs::Error {
    Exception::throw_type(ctx, &format!("{problem:.200}"))
}

/// Throws if a point's `series` differs from its device and measurement. A copy of a point has no `series`,
/// so one that differs was set by the script, and would have no effect.
pub fn refuse_other_series(point: &Js<'_>) -> Result<()> {
    let text = |key: &str| point.as_object().map_or(Ok(None), |point| point.get::<_, Option<String>>(key));
    match (text("series")?, text("device")?, text("measurement")?) {
        (Some(series), Some(device), Some(measurement)) if series != format!("{device}.{measurement}") => {
            Err(Exception::throw_type(point.ctx(), "set a point's device and measurement, not its series"))
        }
        _ => Ok(()),
    }
}

/// Returns the decimal digits of a BigInt or of a safe integer, and `None` for any other value.
pub fn exact_digits(number: &Js<'_>) -> Result<Option<String>> {
    Ok(match number.as_number() {
        Some(number) => (number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER as f64)
            .then(|| (number as i64).to_string()),
        None if number.is_big_int() => Some(number.get::<Coerced<String>>()?.0),
        None => None,
    })
}

/// Converts a point's value to the type that `type_name` names. Without a name, the type follows from the
/// value.
fn value(ctx: &Ctx<'_>, js: &Js<'_>, type_name: Option<String>) -> Result<Value<'static>> {
    let refuse = |problem: &str| type_error(ctx, problem);
    let natural = match (js.as_number(), js.as_bool(), js.as_string()) {
        (Some(number), ..) => Value::Double(number),
        (_, Some(truth), _) => Value::Boolean(truth),
        (.., Some(text)) => Value::Text(text.to_string_lossy()?.into()),
        _ if js.is_object() => Value::Json(json::from_js(js)?.into()),
        _ => exact_digits(js)?.and_then(|digits| Value::from_number(&digits)).ok_or_else(|| {
            refuse(&format!(
                "a point's value is a number, a BigInt, text, a boolean, an array or an object, not {}",
                js.type_name()
            ))
        })?,
    };
    let Some(name) = type_name else { return Ok(natural) };
    let typed = match (DataType::from_name(&name), natural) {
        (Some(DataType::Double), natural @ Value::Double(_)) => Some(natural),
        (Some(DataType::Float), Value::Double(number)) => Some(Value::Float(number as f32)),
        (Some(data_type), natural) => {
            Value::parse(exact_digits(js)?.map_or(natural.text(), Into::into), data_type)
                .as_ref()
                .map(Value::owned)
        }
        (None, natural) if name == DataType::Whole.name() => Some(match exact_digits(js)? {
            Some(digits) => digits.parse().map_or(Value::Digits(digits.into()), Value::Whole),
            None => natural,
        }),
        (None, natural) if name == DataType::Json.name() => js.is_object().then_some(natural),
        (None, _) => return Err(refuse(&format!("unknown type {name}"))),
    };
    typed.ok_or_else(|| refuse(&format!("the value does not fit the point's type, {name}; set its type too")))
}
