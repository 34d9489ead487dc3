//! Keeps the series, from the first time that one is asked for until it is forgotten.
//!
//! Each series is its own collector with constant labels. It therefore exists at zero from the
//! start, and names such as `("ab", "c")` and `("a", "bc")` cannot share a series, as they would in
//! the library's vectors.

#![expect(clippy::expect_used, reason = "only a malformed name fails, and the names are constants")]

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

use super::{FiringAlerts, LastError, Mirrored, Warnings};
use crate::trace::Tracer;

pub(super) const NAMESPACE: &str = "afterwrite";

/// The labels of a series, each with its value.
pub type Labels = BTreeMap<&'static str, String>;

/// A series' labels and its name. Series that are made together share their labels.
type SeriesKey = (Arc<Labels>, String);

/// One metric with one set of labels.
struct Series {
    /// The handle that callers get a clone of, such as a counter.
    value: Box<dyn Any + Send>,
    /// The collector, which is needed to unregister the series. `None` for a series that is not scraped.
    collector: Option<Box<dyn Collector>>,
}

/// All series of the process. Clones share them, and asking for a series twice returns the same one.
#[derive(Clone, Default)]
pub struct Metrics {
    registry: Registry,
    /// Each series by its labels and its name.
    series: Arc<Mutex<BTreeMap<SeriesKey, Series>>>,
    pub alerts: FiringAlerts,
    /// Goes with the metrics to each source, trigger and route.
    pub tracer: Tracer,
}

impl Metrics {
    /// Renders all series in the Prometheus text format.
    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// Removes the series whose labels match `is_gone`.
    pub fn forget(&self, is_gone: impl Fn(&Labels) -> bool) {
        let mut series = self.series.lock();
        for (_, removed) in series.extract_if(.., |(labels, _), _| is_gone(labels)) {
            if let Some(collector) = removed.collector {
                // Unregistering fails only for a collector that is not registered.
                let _ = self.registry.unregister(collector);
            }
        }
    }

    /// Visits each series with its labels and its name. A [`LastError`] has no name.
    pub(super) fn each(&self, mut visit: impl FnMut(&Labels, &str, &dyn Any)) {
        for ((labels, name), series) in self.series.lock().iter() {
            visit(labels, name, &*series.value);
        }
    }

    /// Returns the warnings of a source, trigger or sink. `kind` is `source`, `trigger` or `sink`.
    pub(super) fn warnings(&self, kind: &'static str, name: &str) -> Warnings {
        let part = self.labelled(&[(kind, name)]);
        let help = "Points or rows that were skipped, merged or guessed at.";
        let opts = part.opts(&format!("{kind}_warnings_total"), help);
        part.get_or_create(opts.name.clone(), || {
            let counters = IntCounterVec::new(opts, &["reason"]).expect("a well-formed metric name");
            self.add(counters.clone());
            Series {
                value: Box::new(Warnings::new(kind, name, counters.clone())),
                collector: Some(Box::new(counters)),
            }
        })
    }

    /// Registers a collector, unless it is registered already.
    pub(super) fn add(&self, collector: impl Collector + 'static) {
        let _ = self.registry.register(Box::new(collector));
    }

    /// Returns a builder of series that have these labels.
    pub fn labelled(&self, labels: &[(&'static str, &str)]) -> Labelled<'_> {
        Labelled {
            all: self,
            labels: Arc::new(labels.iter().map(|(label, value)| (*label, (*value).into())).collect()),
        }
    }
}

/// Creates or looks up series that share a set of labels.
#[derive(Clone)]
pub struct Labelled<'a> {
    all: &'a Metrics,
    labels: Arc<Labels>,
}

impl Labelled<'_> {
    /// Returns a copy with the further label `reason`.
    pub fn reason(&self, reason: &str) -> Self {
        let mut labelled = self.clone();
        Arc::make_mut(&mut labelled.labels).insert("reason", reason.into());
        labelled
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.register(self.opts(name, help), IntCounter::with_opts)
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.register(self.opts(name, help), IntGauge::with_opts)
    }

    /// Returns a typed state, with a gauge of this name that mirrors it.
    pub fn mirrored<T: Copy + Default + Into<i64> + Send + 'static>(
        &self,
        name: &str,
        help: &str,
    ) -> Mirrored<T> {
        self.get_or_create(name.into(), || {
            let gauge = IntGauge::with_opts(self.opts(name, help)).expect("a well-formed metric name");
            self.all.add(gauge.clone());
            Series { value: Box::new(Mirrored::<T>::new(gauge.clone())), collector: Some(Box::new(gauge)) }
        })
    }

    /// Returns the last error that is kept under these labels.
    pub fn last_error(&self) -> LastError {
        self.get_or_create(String::new(), || Series {
            value: Box::new(LastError::default()),
            collector: None,
        })
    }

    /// Returns the options for a metric with these labels, in afterwrite's namespace.
    pub fn opts(&self, name: &str, help: &str) -> Opts {
        let mut opts = Opts::new(name, help).namespace(NAMESPACE);
        for (label, value) in self.labels.iter() {
            opts = opts.const_label(*label, value);
        }
        opts
    }

    /// Returns a metric of any kind, which `make` creates if it does not exist yet.
    pub fn register<M: Collector + Clone + 'static>(
        &self,
        opts: Opts,
        make: impl FnOnce(Opts) -> prometheus::Result<M>,
    ) -> M {
        self.get_or_create(opts.name.clone(), || {
            let metric = make(opts).expect("a well-formed metric name");
            self.all.add(metric.clone());
            Series { value: Box::new(metric.clone()), collector: Some(Box::new(metric)) }
        })
    }

    /// Returns the series with this name and these labels, which `make` creates if it does not exist yet.
    fn get_or_create<T: Clone + 'static>(&self, name: String, make: impl FnOnce() -> Series) -> T {
        let mut series = self.all.series.lock();
        let value = &series.entry((self.labels.clone(), name)).or_insert_with(make).value;
        value.downcast_ref().cloned().expect("a name has one kind of metric")
    }
}
