//! One JavaScript engine, with its limits. The engine has no module loader and no system library, so a
//! script cannot reach outside it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rquickjs::context::{EvalOptions, intrinsic};
use rquickjs::convert::Coerced;
use rquickjs::function::IntoArgs;
use rquickjs::{Context, Ctx, Error, Function, Module, Object, Persistent, Result, Runtime, Value as Js};

use super::calls::{Calls, Fatal, cpu_time};
use crate::setting::Secrets;
use crate::trigger::ScriptFile;

/// The most bytes of stack that a script may use.
const MAX_STACK_LEN: usize = 1 << 20;
/// The stack limit while `state` is restored. Restoring nested values takes more stack than saving them, and
/// with this much, whatever was saved can be restored.
const RESTORE_STACK_LEN: usize = 8 * MAX_STACK_LEN;
/// More bytes of stack than can be in use when an engine is created.
const MAX_CREATION_DEPTH: usize = 256 << 10;
/// The stack size of the thread that runs scripts, which is well above what the engine may use.
pub const THREAD_STACK_LEN: usize = 4 * RESTORE_STACK_LEN;
/// Calls that begin within this time share one reading of the CPU time, which costs a system call.
const START_RESOLUTION: Duration = Duration::from_millis(1);
/// Saving and restoring `state` may take so many times a call's time and memory.
pub const SAVE_RESTORE_FACTOR: u32 = 16;

/// The built-ins that scripts get. `performance` and `WeakRef` are left out, since they would differ from run
/// to run.
type Intrinsics = (
    intrinsic::Date,
    intrinsic::Eval,
    intrinsic::RegExpCompiler,
    intrinsic::RegExp,
    intrinsic::Json,
    intrinsic::Proxy,
    intrinsic::MapSet,
    intrinsic::TypedArrays,
    intrinsic::Promise,
);

/// The CPU time that the running call may take.
pub struct CallBudget {
    pub calls: Calls,
    allowed: Cell<Duration>,
    /// The wall clock and the CPU time from which the running call is measured.
    start: Cell<(Instant, Duration)>,
    /// Whether the running call was interrupted because its time was up.
    is_spent: Cell<bool>,
}

impl CallBudget {
    pub fn new(allowed: Duration, calls: &Calls) -> Self {
        Self {
            calls: calls.clone(),
            allowed: allowed.into(),
            start: (Instant::now(), cpu_time()).into(),
            is_spent: false.into(),
        }
    }

    /// Gives the running call its whole time again.
    pub fn renew(&self) {
        self.calls.renew();
        self.restart();
    }

    /// Starts measuring from now.
    fn restart(&self) {
        if self.start.get().0.elapsed() > START_RESOLUTION {
            self.start.set((Instant::now(), cpu_time()));
        }
        self.is_spent.set(false);
    }
}

/// What a kind of script is given, and what it may define.
pub struct Environment<'a> {
    /// The source of a function that sets up globals. It gets the result of `install`.
    pub prelude: &'static str,
    /// Returns an object with the functions of Rust that globals.js and the prelude need.
    pub install: &'a dyn for<'js> Fn(&Ctx<'js>) -> Result<Object<'js>>,
    /// The functions that a script may define for Rust to call.
    pub hooks: &'static [&'static str],
    pub budget: Rc<CallBudget>,
    /// The values to mask in error messages.
    pub secrets: Secrets,
}

/// The prelude's result and the script's own functions.
pub struct ScriptApi<'js> {
    pub prelude: Object<'js>,
    pub hooks: Object<'js>,
}

/// A JavaScript engine with one script loaded, and with limits on its time, memory and stack.
pub struct Sandbox {
    /// The prelude and the hooks. This field comes first, because values must be dropped before their engine.
    api: Option<[Persistent<Object<'static>>; 2]>,
    context: Context,
    budget: Rc<CallBudget>,
    file: ScriptFile,
    /// The values to mask in error messages.
    secrets: Secrets,
}

impl Sandbox {
    /// Creates an engine, and runs the prelude and the script's top level.
    pub fn new(file: &ScriptFile, environment: &Environment<'_>) -> std::result::Result<Self, String> {
        let context = Runtime::new()
            .and_then(|runtime| Context::custom::<Intrinsics>(&runtime))
            .map_err(|cause| cause.to_string())?;
        let budget = environment.budget.clone();
        let runtime = context.runtime();
        let watched = budget.clone();
        runtime.set_max_stack_size(MAX_STACK_LEN);
        runtime.set_memory_limit(file.max_memory as usize);
        runtime.set_interrupt_handler(Some(Box::new(move || {
            let used = cpu_time().saturating_sub(watched.start.get().1);
            watched.is_spent.set(used > watched.allowed.get());
            watched.is_spent.get()
        })));
        let mut sandbox =
            Self { api: None, context, budget, file: file.clone(), secrets: environment.secrets.clone() };
        let api = sandbox.context.with(|ctx| {
            let api =
                sandbox.with_housekeeping_time(|| sandbox.guarded(&ctx, || load(&ctx, file, environment)))?;
            Ok::<_, String>([api.prelude, api.hooks].map(|object| Persistent::save(&ctx, object)))
        })?;
        sandbox.api = Some(api);
        Ok(sandbox)
    }

    /// Runs `work` inside the engine, and then discards any promise jobs that are left. `work` must return as
    /// soon as a call fails.
    ///
    /// Returns `None` only if the engine cannot give back its own values.
    pub fn enter<T>(&self, work: impl for<'js> FnOnce(ScriptApi<'js>) -> T) -> Option<T> {
        let [prelude, hooks] = self.api.clone()?;
        let result = self.context.with(|ctx| {
            Some(work(ScriptApi { prelude: prelude.restore(&ctx).ok()?, hooks: hooks.restore(&ctx).ok()? }))
        });
        if self.context.runtime().is_job_pending() {
            self.discard_jobs();
        }
        result
    }

    /// Discards the promise jobs that a failed call has left, which must not run as part of the next call.
    /// The engine cannot drop them, but without stack and memory each fails at once and adds none.
    #[inline(never)]
    fn discard_jobs(&self) {
        // The engine counts its stack from where it was created. If that was deeper than here, jobs would still run.
        let padding = [0u8; MAX_CREATION_DEPTH];
        std::hint::black_box(&padding);
        let runtime = self.context.runtime();
        runtime.set_max_stack_size(1);
        runtime.set_memory_limit(1);
        self.context.with(|ctx| {
            while let Err(failed) = ctx.drain_jobs() {
                // Each job is expected to fail.
                let _ = failed.into_value(&ctx);
            }
            // Clear the exception of a job that could not be enqueued.
            let _ = ctx.catch();
        });
        runtime.set_max_stack_size(MAX_STACK_LEN);
        runtime.set_memory_limit(self.file.max_memory as usize);
    }

    /// Runs a function of the prelude with raised limits on time and memory, so that it works even if the
    /// script has used up its own.
    pub fn housekeeping<T>(
        &self,
        work: impl for<'js> FnOnce(&Object<'js>) -> Result<T>,
    ) -> std::result::Result<T, String> {
        let runtime = self.context.runtime();
        runtime
            .set_memory_limit((self.file.max_memory as usize).saturating_mul(SAVE_RESTORE_FACTOR as usize));
        let outcome = self.with_housekeeping_time(|| {
            self.enter(|api| self.guarded(api.prelude.ctx(), || work(&api.prelude)))
        });
        runtime.set_memory_limit(self.file.max_memory as usize);
        outcome.unwrap_or_else(|| Err("the JavaScript engine has failed".into()))
    }

    /// Puts one saved key back into `state`.
    pub fn restore(&self, key: &str, saved: &str) -> std::result::Result<(), String> {
        self.context.runtime().set_max_stack_size(RESTORE_STACK_LEN);
        let outcome =
            self.housekeeping(|prelude| prelude.get::<_, Function<'_>>("restore")?.call((key, saved)));
        self.context.runtime().set_max_stack_size(MAX_STACK_LEN);
        outcome
    }

    /// Runs `work` with the longer time limit for loading, saving and restoring.
    fn with_housekeeping_time<T>(&self, work: impl FnOnce() -> T) -> T {
        self.budget
            .allowed
            .set(self.file.timeout.max(Duration::from_millis(250)).saturating_mul(SAVE_RESTORE_FACTOR));
        let result = work();
        self.budget.allowed.set(self.file.timeout);
        result
    }

    /// Runs one call within the time limit. An error names the script's line.
    pub fn guarded<T>(
        &self,
        ctx: &Ctx<'_>,
        call: impl FnOnce() -> Result<T>,
    ) -> std::result::Result<T, String> {
        self.budget.calls.begin(self.budget.allowed.get()).map_err(|fatal| match fatal {
            Fatal::Overran => format!("{}: {}, within a built-in", self.file.name, self.timeout_text()),
            Fatal::Crashed => {
                format!("{}: the script has crashed its process, probably for lack of memory", self.file.name)
            }
        })?;
        self.budget.restart();
        // Describing an error can run the script's own code too.
        let outcome = call().map_err(|error| self.describe(ctx, &error));
        self.budget.calls.end();
        outcome
    }

    fn timeout_text(&self) -> String {
        format!(
            "it ran for more than script_timeout, {}; make the script faster, or raise that limit",
            humantime::format_duration(self.file.timeout)
        )
    }

    /// Makes the message for a failed call, with the script's name and, if known, its line.
    fn describe(&self, ctx: &Ctx<'_>, error: &Error) -> String {
        let name = &self.file.name;
        if !error.is_exception() {
            return format!("{name}: {error}");
        }
        let thrown = ctx.catch();
        let ran_out = self.budget.is_spent.get();
        let stack =
            thrown.as_object().and_then(|error| error.get::<_, String>("stack").ok()).unwrap_or_default();
        let line = stack
            .split_once(&format!("{name}:"))
            .and_then(|(_, place)| place.split(|c: char| !c.is_ascii_digit()).next());
        let message = thrown.get::<Coerced<String>>().map(|text| text.0).unwrap_or_default();
        // Clear any exception that reading the error has thrown.
        let _ = ctx.catch();
        let cause = if ran_out {
            self.timeout_text()
        } else if thrown.is_null() || message.is_empty() || message.contains("out of memory") {
            format!(
                "it needs more than script_memory, {}; have the script keep less, or raise that limit",
                bytesize::ByteSize(self.file.max_memory)
            )
        } else {
            format!("{:.1000}", self.secrets.mask(&message))
        };
        match line {
            Some(line) => format!("{name}:{line}: {cause}"),
            None => format!("{name}: {cause}"),
        }
    }
}

/// Calls a function of the script. An `async` function is run to its end.
pub fn call<'js>(function: &Function<'js>, arguments: impl IntoArgs<'js>) -> Result<()> {
    call_for_result(function, arguments).map(drop)
}

/// Does the same as [`call`], and returns the function's result.
pub fn call_for_result<'js>(function: &Function<'js>, arguments: impl IntoArgs<'js>) -> Result<Js<'js>> {
    let returned: Js<'js> = function.call(arguments)?;
    let ctx = function.ctx();
    if let Err(failed) = ctx.drain_jobs() {
        let thrown = failed.into_value(ctx)?;
        return Err(ctx.throw(thrown));
    }
    match returned.as_promise() {
        Some(promise) => promise.finish(),
        None => Ok(returned),
    }
}

/// Evaluates the prelude and then the script, and collects the script's hooks.
fn load<'js>(ctx: &Ctx<'js>, file: &ScriptFile, environment: &Environment<'_>) -> Result<ScriptApi<'js>> {
    let functions = (environment.install)(ctx)?;
    let set_up = |source: &str| {
        let mut options = EvalOptions::default();
        options.filename = Some("<afterwrite>".into());
        ctx.eval_with_options::<Function<'js>, _>(source, options)?.call::<_, Js<'js>>((functions.clone(),))
    };
    set_up(include_str!("globals.js"))?;
    let prelude = set_up(environment.prelude)?.get()?;

    // Compile the script alone first, so that a missing brace is not blamed on what is appended.
    Module::declare(ctx.clone(), file.name.as_str(), file.text.as_str())?;
    let export = |hook| format!("{hook}: typeof {hook} === 'function' ? {hook} : undefined");
    let hooks = Vec::from_iter(environment.hooks.iter().map(export));
    let text = format!("{}\n;export const afterwrite$hooks = {{ {} }};", file.text, hooks.join(", "));
    let (module, evaluated) = Module::declare(ctx.clone(), file.name.as_str(), text)?.eval()?;
    evaluated.finish::<()>()?;
    Ok(ScriptApi { prelude, hooks: module.get("afterwrite$hooks")? })
}
