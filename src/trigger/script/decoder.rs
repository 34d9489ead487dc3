//! Runs a stream's `DECODER`: a script whose `decode(bytes, meta)` returns a message's rows.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use encoding_rs::Encoding;
use rquickjs::{Ctx, Exception, Function, Object, TypedArray, Value as Js};

use super::log::ScriptLog;
use super::sandbox::{self, CallBudget, Environment, Sandbox};
use super::{Calls, json};
use crate::codec::stream::Message;
use crate::model::Micros;
use crate::setting::Secrets;
use crate::trigger::ScriptFile;

/// A stream's loaded script.
pub struct Decoder {
    sandbox: Sandbox,
    /// The arrival of the present message, which is the script's `Date.now()`.
    arrival: Rc<Cell<Micros>>,
}

impl Decoder {
    /// Runs the script's top level, and checks that it defines `decode`.
    pub fn load(stream: &str, file: &ScriptFile, calls: &Calls) -> Result<Self, String> {
        let arrival = Rc::new(Cell::new(0));
        let environment = Environment {
            prelude: include_str!("decoder.js"),
            install: &|ctx| install(ctx, stream, &arrival),
            hooks: &["decode"],
            budget: CallBudget::new(file.timeout, calls).into(),
            secrets: Secrets::default(),
        };
        let sandbox = Sandbox::new(file, &environment)?;
        if sandbox.enter(|api| api.hooks.get::<_, Function<'_>>("decode").is_ok()) != Some(true) {
            return Err(format!("{}: the script needs a function decode(bytes, meta)", file.name));
        }
        Ok(Self { sandbox, arrival })
    }

    /// Calls `decode`, and returns its rows as JSON.
    pub fn decode(&self, message: &Message<'_>) -> Result<Vec<u8>, String> {
        self.arrival.set(message.arrival);
        let rows = self.sandbox.enter(|api| {
            let ctx = api.hooks.ctx();
            self.sandbox.guarded(ctx, || {
                let meta = Object::new(ctx.clone())?;
                meta.set("topic", message.topic)?;
                meta.set("key", message.key_text().as_deref())?;
                let bytes = TypedArray::<u8>::new_copy(ctx.clone(), message.payload)?;
                rows_as_json(&sandbox::call_for_result(&api.hooks.get("decode")?, (bytes, meta))?)
            })
        });
        rows.unwrap_or_else(|| Err("the JavaScript engine has failed".into()))
    }
}

/// Converts what `decode` has returned. A forgotten `return` must not pass for a message without rows.
fn rows_as_json(returned: &Js<'_>) -> rquickjs::Result<Vec<u8>> {
    if !returned.is_object() {
        let problem =
            "decode must return a row, which is an object, or an array of rows; return [] for no row";
        return Err(Exception::throw_type(returned.ctx(), problem));
    }
    json::rows_from_js(returned)
}

/// Returns the functions that globals.js and decoder.js need.
fn install<'js>(ctx: &Ctx<'js>, stream: &str, arrival: &Rc<Cell<Micros>>) -> rquickjs::Result<Object<'js>> {
    let functions = Object::new(ctx.clone())?;
    let clock = arrival.clone();
    functions.set("now", Function::new(ctx.clone(), move || (clock.get() / 1000) as f64)?)?;
    functions.set("random", Function::new(ctx.clone(), fastrand::f64)?)?;
    let clock = arrival.clone();
    let log = RefCell::new(ScriptLog::of_source(stream));
    let write = move |level: String, text: rquickjs::String<'js>| {
        text.to_string_lossy().map(|text| log.borrow_mut().write(clock.get(), &level, &text))
    };
    functions.set("log", Function::new(ctx.clone(), write)?)?;
    let name =
        |label: String| Some(Encoding::for_label_no_replacement(label.as_bytes())?.name().to_lowercase());
    functions.set("encodingName", Function::new(ctx.clone(), name)?)?;
    functions.set("decodeText", Function::new(ctx.clone(), decode_text)?)?;
    Ok(functions)
}

/// Decodes bytes as the web's `TextDecoder` does. Returns `None` for a flaw if `is_fatal` is set.
fn decode_text(encoding: String, bytes: TypedArray<'_, u8>, is_fatal: bool) -> Option<String> {
    // The engine lends its memory only to unsafe code.
    let bytes = (0..bytes.len() as u32).map(|index| bytes.as_object().get(index).ok());
    let bytes = bytes.collect::<Option<Vec<u8>>>()?;
    let (text, has_flaws) = Encoding::for_label(encoding.as_bytes())?.decode_with_bom_removal(&bytes);
    (!(has_flaws && is_fatal)).then(|| text.into_owned())
}
