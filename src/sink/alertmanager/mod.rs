//! Keeps every listed Alertmanager up to date with the alerts that fire.
//!
//! Alertmanager holds alerts in memory and lets them expire, so a message only changes the stored set of
//! active alerts. A task for each instance posts the changes, and the whole set at each `repeat`. A message
//! is delivered once any instance has taken it, and an instance that hangs delays no other.

mod active_alerts;
mod settings;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::try_join_all;
use hyper::{HeaderMap, Method};
use jiff::Timestamp;
use prometheus::IntGauge;
use serde_json::{Value as Json, json};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tracing::warn;

use super::http::{Client, HttpPool};
use super::{Failure, Message, Sink, SinkType};
use crate::lease::Lease;
use crate::metrics::{FiringAlerts, Metrics};
use crate::model::Alert;
use crate::net;
use crate::setting::Invalid;
use crate::store::Store;
use crate::throttle::Throttle;
use active_alerts::{ActiveAlerts, ChangeNumber};
use settings::Settings;

/// How long Alertmanager keeps an alert that is not repeated, unless four repeats take longer.
const MIN_LIFETIME: Duration = Duration::from_secs(300);
/// The most alerts in one request.
const MAX_POST_LEN: usize = 256;

pub const TYPE: SinkType = SinkType {
    name: "alertmanager",
    read: |table, _| Ok(Box::new(Settings::read(table)?)),
    keys: Settings::keys,
    formats: &[],
    database: None,
};

/// How an instance's last round went.
#[derive(Clone, Default)]
struct InstanceReport {
    /// The latest change that the round covered.
    version: ChangeNumber,
    failure: Option<Failure>,
}

/// Holds the active alerts and posts them. The sink and its tasks use one together.
struct AlertPoster {
    instances: Vec<Client>,
    repeat: Duration,
    active: watch::Sender<ActiveAlerts>,
    /// Each instance's last report, in the order of `instances`.
    reports: watch::Sender<Vec<InstanceReport>>,
    /// The store with the sink's name, set when the sink starts. The lock makes changes reach the store and
    /// `active` in the same order.
    store: Arc<OnceLock<NamedStore>>,
    /// The firing alerts, whose annotations have the present readings. This is set when the sink starts.
    firing: OnceLock<FiringAlerts>,
}

type NamedStore = Mutex<(String, Arc<Store>)>;

pub struct AlertmanagerSink {
    poster: Arc<AlertPoster>,
    /// One task for each instance. The tasks end with the sink.
    tasks: parking_lot::Mutex<JoinSet<()>>,
}

impl AlertmanagerSink {
    /// Makes a sink, which takes over the active alerts of the `former` sink of its name.
    fn new(settings: &Settings, pool: &mut HttpPool, former: Option<&Self>) -> Result<Self, Invalid> {
        let active = former.map(|former| former.poster.active.clone()).unwrap_or_default();
        let store = former.map(|former| former.poster.store.clone()).unwrap_or_default();
        let poster = AlertPoster {
            instances: settings
                .instances
                .iter()
                .map(|instance| Client::new(instance, pool))
                .collect::<Result<_, _>>()?,
            repeat: settings.repeat,
            active,
            reports: watch::Sender::new(vec![InstanceReport::default(); settings.instances.len()]),
            store,
            firing: OnceLock::new(),
        };
        Ok(Self { poster: poster.into(), tasks: parking_lot::Mutex::default() })
    }
}

impl AlertPoster {
    /// Stores the alerts, makes them active, and clears the expired ones. Returns the number of the latest
    /// change. An alert with one of the `leases` is not stored, since Kafka has it with its partition's state.
    async fn change(
        &self,
        alerts: Vec<Alert>,
        leases: &[Option<Arc<Lease>>],
    ) -> anyhow::Result<ChangeNumber> {
        let Some(store) = self.store.get() else { anyhow::bail!("the sink has not started") };
        let locked_store = store.lock().await;
        let mut expired = Vec::new();
        self.active.send_if_modified(|active| {
            expired = active.take_expired(Instant::now());
            if alerts.is_empty() {
                active.forget_revoked();
            }
            // An expiry gives the tasks nothing to post, so they are not woken.
            false
        });
        if !expired.is_empty() || !alerts.is_empty() {
            let (sink, store) = locked_store.clone();
            let mut to_remove = expired;
            let mut to_store = Vec::new();
            for (number, alert) in alerts.iter().enumerate() {
                let has_lease = leases.get(number).is_some_and(Option::is_some);
                if has_lease {
                    to_remove.push(alert.clone());
                } else {
                    to_store.push(alert.clone());
                }
            }
            tokio::task::spawn_blocking(move || store.save_alerts(&sink, &to_remove, &to_store)).await??;
            self.put_all(alerts, leases);
        }
        Ok(self.active.borrow().version)
    }

    /// Adds alerts to the active ones, and wakes the instances' tasks.
    fn put_all(&self, alerts: Vec<Alert>, leases: &[Option<Arc<Lease>>]) {
        self.active.send_modify(|active| {
            for (number, alert) in alerts.into_iter().enumerate() {
                active.put(alert, leases.get(number).cloned().flatten(), Instant::now());
            }
        });
    }

    /// Makes a message's alerts active, and waits until one instance has taken them or all have failed.
    async fn deliver(&self, message: &Message) -> Result<(), Failure> {
        let alerts = message
            .alerts()
            .ok_or_else(|| Failure::refused("this sink takes alerts, not points".into(), ""))?;
        let version = self
            .change(alerts, &message.leases)
            .await
            .map_err(|cause| Failure::retry(format!("{cause:#}")))?;
        let mut reports = self.reports.subscribe();
        let is_decided = |reports: &Vec<InstanceReport>| outcome(reports, version).is_some();
        let reports = reports.wait_for(is_decided).await.map_err(Failure::retry)?;
        outcome(&reports, version).unwrap_or(Ok(()))
    }

    /// The task of the instance `number`: posts each change, and all alerts at each repeat or retry.
    async fn keep_posting(self: Arc<Self>, number: usize, sink: String, up: IntGauge) {
        let Some(instance) = self.instances.get(number) else { return };
        let mut changes = self.active.subscribe();
        let mut backoff = net::backoff();
        let warnings = Throttle::default();
        // The last change that the instance has taken.
        let mut posted = 0;
        let mut repeat_due = tokio::time::Instant::now();
        loop {
            if tokio::time::Instant::now() >= repeat_due {
                posted = 0;
                repeat_due = tokio::time::Instant::now() + self.repeat;
                // Clears the expired alerts. If the store fails, they are cleared after the next start.
                let _ = self.change(Vec::new(), &[]).await;
            }
            let version = changes.borrow_and_update().version;
            let failure = self.post(instance, posted, version).await.err();
            up.set(failure.is_none().into());
            match &failure {
                None => {
                    posted = version;
                    backoff = net::backoff();
                }
                Some(failure) => {
                    repeat_due = tokio::time::Instant::now() + backoff.next().unwrap_or_default();
                    if warnings.allows() {
                        warn!(
                            sink,
                            cause = failure.cause(),
                            "an Alertmanager was not told of the alerts; trying again"
                        );
                    }
                }
            }
            self.reports.send_modify(|reports| {
                if let Some(report) = reports.get_mut(number) {
                    *report = InstanceReport { version, failure };
                }
            });
            // Either a change or the time to repeat starts the next round.
            let _ = tokio::time::timeout_at(repeat_due, changes.changed()).await;
        }
    }

    /// Posts the changes after `posted`, up to `version` at least.
    async fn post(
        &self,
        instance: &Client,
        mut posted: ChangeNumber,
        version: ChangeNumber,
    ) -> Result<(), Failure> {
        while posted < version {
            let (versions, alerts): (Vec<_>, Vec<_>) = self
                .active
                .borrow()
                .after(posted)
                .take(MAX_POST_LEN)
                .map(|(version, alert)| (version, self.postable(alert)))
                .unzip();
            let Some(last) = versions.last() else { break };
            let body = Json::from(alerts).to_string();
            match instance.post(instance.route("/api/v2/alerts"), body.into()).await {
                // Alerts are checked when they are made, so the fault is not with one of them.
                Err(Failure::Refused { cause, .. }) => return Err(Failure::Hold { cause }),
                outcome => outcome?,
            };
            posted = *last;
        }
        Ok(())
    }

    /// Spells an alert for Alertmanager's API. An alert that fires gets its present annotations, and its expiry as
    /// its end.
    fn postable(&self, alert: &Alert) -> Json {
        let Alert { labels, annotations, starts_at, ends_at, .. } = alert;
        let present = self.firing.get().and_then(|firing| firing.annotations(alert));
        let annotations = present.as_ref().unwrap_or(annotations);
        let expiry =
            || Timestamp::now().max(*starts_at).saturating_add(MIN_LIFETIME.max(4 * self.repeat)).ok();
        json!({ "labels": labels, "annotations": annotations, "startsAt": starts_at, "endsAt": ends_at.or_else(expiry) })
    }
}

/// The outcome of the change `version`: success once any instance has taken it, and the first failure once
/// all have failed. Returns `None` until then.
fn outcome(reports: &[InstanceReport], version: ChangeNumber) -> Option<Result<(), Failure>> {
    let is_current = |report: &InstanceReport| report.version >= version;
    if reports.iter().any(|report| is_current(report) && report.failure.is_none()) {
        return Some(Ok(()));
    }
    if !reports.iter().all(is_current) {
        return None;
    }
    reports.iter().find_map(|report| report.failure.clone()).map(Err)
}

#[async_trait]
impl Sink for AlertmanagerSink {
    fn start(&self, name: &str, store: &Arc<Store>, metrics: &Metrics) -> anyhow::Result<()> {
        let mut tasks = self.tasks.lock();
        if !tasks.is_empty() {
            return Ok(());
        }
        self.poster.firing.get_or_init(|| metrics.alerts.clone());
        if self.poster.store.get().is_none() {
            self.poster.put_all(store.alerts(name)?, &[]);
            self.poster.store.get_or_init(|| Mutex::new((name.into(), store.clone())));
        }
        for (number, instance) in self.poster.instances.iter().enumerate() {
            let up = metrics.alertmanager_up(name, &instance.endpoint().to_string());
            tasks.spawn(self.poster.clone().keep_posting(number, name.into(), up));
        }
        Ok(())
    }

    async fn send(&self, message: &Message) -> Result<(), Failure> {
        self.poster.deliver(message).await
    }

    fn timeout(&self) -> Duration {
        self.poster.instances.iter().map(Client::timeout).max().unwrap_or_default()
    }

    async fn probe(&self) -> Result<(), String> {
        let probes = self.poster.instances.iter().map(|instance| {
            instance.probe(Method::GET, instance.route("/api/v2/status"), HeaderMap::new(), |status| {
                status.is_success()
            })
        });
        try_join_all(probes).await?;
        Ok(())
    }
}
