//! The `mqtt` source's settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{MqttSource, TYPE, filter, kuiper};
use crate::codec::stream::Encoding;
use crate::codec::stream::sparkplug::NAMESPACE;
use crate::model::Precision;
use crate::net::{
    Broker, Dialer, MAX_PACKET_LEN, MqttVersion, Qos, SecretUrl, Subscription, TlsSettings, check_session,
    filter_matches, unshared_filter,
};
use crate::setting::table::{Table, typed};
use crate::setting::{self, Invalid, Period, Secret, Size};
use crate::source::{DecoderSettings, Source, SourceConfig, StreamDefinition, StreamRequest};

/// The most bytes in an MQTT string, such as a topic.
const MAX_TEXT_LEN: usize = u16::MAX as usize;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The broker, as `mqtt://host:1883`, or as `mqtts://host:8883` for TLS.
    url: SecretUrl,
    /// The URLs of further brokers. When a broker fails the next is tried, and the source stays with the one
    /// that answers.
    #[serde(default, deserialize_with = "setting::list")]
    failover: Vec<SecretUrl>,
    /// The user name for the broker. The default is the one in the URL, if that has one.
    username: Option<String>,
    /// The password of `username`. `password_file` reads it from a file instead.
    password: Option<Secret>,
    /// The certificates for a URL that starts with `mqtts://`. By default the system's authorities are
    /// trusted, and no client certificate is shown.
    #[serde(default)]
    tls: TlsSettings,
    /// The protocol to offer by ALPN, as brokers that share port 443 with HTTPS need. It takes an `mqtts://`
    /// URL. By default none is offered.
    alpn: Option<String>,
    /// The version of MQTT: `3.1.1`, which is the default, `5` or `auto`. `auto` takes 5 where the broker has
    /// it, and then keeps to the version of its stored session.
    #[serde(default = "released_version", deserialize_with = "setting::any_case")]
    pub(super) protocol_version: MqttVersion,
    /// The topic filters to subscribe to, in which `+` stands for one level and `#` for the last ones. With
    /// `$share/GROUP/filter` replicas split the load, which gives up each device's order.
    #[serde(deserialize_with = "setting::list")]
    pub topics: Vec<String>,
    /// The quality of service of the subscriptions: `at_most_once`, `at_least_once` or `exactly_once`, or 0,
    /// 1 or 2. The default is `at_least_once`.
    #[serde(default = "at_least_once", deserialize_with = "setting::any_case")]
    pub(super) qos: Qos,
    /// The client id, which names the session at the broker. The default is made of the source's name and a
    /// number kept in `data_dir`.
    pub(super) client_id: Option<String>,
    /// Whether to take the retained messages that each subscription brings. The default is `false`.
    #[serde(default)]
    pub(super) retained: bool,
    /// The unit of the timestamps in messages: `ms`, `us` or `ns`. The default is `ms`.
    #[serde(default, deserialize_with = "setting::any_case")]
    pub precision: Precision,
    /// The name of a sink that gets all points of this source, after any BEFORE triggers. By default there is
    /// none.
    pub store: Option<String>,
    /// MQTT's keep-alive interval, by which a dead connection is noticed. It can be from `1s` to `18h`, and
    /// the default is `30s`.
    #[serde(default = "Period::seconds::<30>")]
    pub(super) keep_alive: Period,
    /// The size of the largest message that is read, by default `16MiB`. A larger one is dead-lettered, and
    /// only its first 64 KiB are kept.
    #[serde(default = "Size::bytes::<{ 16 << 20 }>")]
    max_message_size: Size,
    /// Reads the messages, in place of the usual payloads.
    #[serde(skip)]
    pub stream: Option<Arc<StreamDefinition>>,
}

/// Returns the default version, 3.1.1, since some brokers keep a session for one version only.
fn released_version() -> MqttVersion {
    MqttVersion::V3
}

fn at_least_once() -> Qos {
    Qos::One
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let settings: Self = typed(table)?;
        settings.validate()?;
        Ok(settings)
    }

    /// Reads a stream's settings. Takes the broker from Kuiper's file, unless the stream has a `url` of its
    /// own.
    pub fn read_for_stream(mut request: StreamRequest<'_>) -> Result<Self, Invalid> {
        if request.table.contains_key("url") {
            let of_the_file = [("conf_key", request.conf_key), ("extra", request.extra)];
            if let Some((key, _)) = of_the_file.iter().find(|(_, value)| value.is_some()) {
                return Err(Invalid::new(key, "does not go with `url`; leave one of them out"));
            }
            return Self::with_broker(&mut request, kuiper::BrokerKeys::default());
        }
        request.files.note(request.kuiper_file);
        let variables = request.kuiper_variables;
        let with_variables = |request: &mut StreamRequest<'_>, variables: &BTreeMap<String, Secret>| {
            let broker = kuiper::read(request, variables)?;
            Self::with_broker(request, broker)
        };
        // A configuration that loads without the variables must load with them.
        with_variables(&mut request, variables).or_else(|invalid| {
            let settings = with_variables(&mut request, &BTreeMap::new())?;
            request
                .warnings
                .push(format!("eKuiper's MQTT_SOURCE__ variables are ignored: {}", invalid.problem));
            Ok(settings)
        })
    }

    /// Reads a stream's settings, of which the stream's own table overrides those of `broker`.
    fn with_broker(request: &mut StreamRequest<'_>, broker: kuiper::BrokerKeys) -> Result<Self, Invalid> {
        let StreamRequest { table, datasource, kuiper_file, files, .. } = &*request;
        let kuiper::BrokerKeys { mut keys, share, tls, compression, warnings } = broker;
        let has_url = table.contains_key("url");
        let topics = datasource.iter().map(|topic| topic.strip_prefix("topics:").unwrap_or(topic).trim());
        let topics = topics.map(|topic| match &share {
            Some(group) if !topic.starts_with("$share/") => format!("$share/{group}/{topic}"),
            _ => topic.into(),
        });
        keys.insert("topics".into(), Vec::from_iter(topics).into());
        keys.extend(table.clone());
        files.note_named_in(&keys);
        // An error names the key that the user wrote.
        let mut settings =
            Self::read(keys).map_err(|invalid| match invalid.key.split(['.', '[']).next() {
                Some("topics") => Invalid::new("datasource", invalid.problem),
                Some(key) if !has_url && !table.contains_key(key) => {
                    Invalid::new("conf_key", format!("{}: {invalid}", kuiper_file.display()))
                }
                _ => invalid,
            })?;
        settings.tls.add(tls);
        *request.compression = compression;
        request.warnings.extend(warnings);
        Ok(settings)
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.topics.is_empty() {
            return Err(Invalid::new("topics", "needs at least one topic filter"));
        }
        for (topic, filter) in self.topics.iter().zip(self.filters()) {
            if !rumqttc::valid_filter(filter)
                || topic.len() > MAX_TEXT_LEN
                || topic.contains(char::is_control)
            {
                let rule = "+ stands for one whole level, # for the last ones, and $share/GROUP/ comes first";
                return Err(Invalid::new("topics", format!("{topic:?} is not a topic filter: {rule}")));
            }
        }
        check_session(self.client_id.as_deref(), self.keep_alive)?;
        self.max_message_size.within("max_message_size", 128, MAX_PACKET_LEN as u64 + 1)?;
        self.brokers()?;
        Ok(())
    }

    /// Returns the brokers in the order in which they are tried. `tls` applies to those whose URL asks for
    /// TLS.
    pub fn brokers(&self) -> Result<Vec<Broker>, Invalid> {
        let urls = || std::iter::once(&self.url).chain(&self.failover);
        let plain = TlsSettings::default();
        let is_encrypted = |url| Broker::is_encrypted(url).unwrap_or(false);
        let broker = |url| {
            let takes_tls = is_encrypted(url) || !urls().any(is_encrypted);
            let (tls, alpn) = if takes_tls { (&self.tls, self.alpn.as_deref()) } else { (&plain, None) };
            Broker::new(url, self.username.as_deref(), self.password.as_ref(), tls)?.with_alpn(alpn)
        };
        urls().map(broker).collect()
    }

    pub fn mixes_tls_and_plain(&self) -> bool {
        self.failover.iter().any(|url| Broker::is_encrypted(url).ok() != Broker::is_encrypted(&self.url).ok())
    }

    pub fn dialers(&self) -> Result<Vec<Dialer>, Invalid> {
        self.brokers()?.iter().map(|broker| broker.dialer(self.protocol_version)).collect()
    }

    pub fn message_decoder(&self) -> DecoderSettings {
        DecoderSettings {
            precision: self.precision,
            stream: self.stream.clone(),
            max_len: self.max_message_size.0,
        }
    }

    /// Returns the topic filters, less the group of a shared subscription.
    fn filters(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(|topic| unshared_filter(topic))
    }
}

impl SourceConfig for Settings {
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid> {
        self.dialers()?;
        Ok(Box::new(MqttSource(self.clone())))
    }

    fn stated_precision(&self) -> Precision {
        self.precision
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some(stream) = &self.stream {
            warnings.extend(self.filters().find_map(|one| filter::warning(one, stream)));
            let is_shared = self.topics.iter().any(|topic| topic.starts_with("$share/"));
            if stream.encoding == Encoding::Sparkplug && is_shared {
                warnings.push(
                    "a shared subscription gives a node's births to one replica and its data to another; subscribe without $share/"
                        .into(),
                );
            }
            let gets_births = |kind: &str| {
                let is_kind = |level: &&str| [kind, "+", "#"].contains(level);
                let after_group = |filter: &str| {
                    filter
                        .split('/')
                        .skip_while(|level| *level != NAMESPACE)
                        .nth(2)
                        .is_none_or(|level| is_kind(&level))
                };
                self.filters().any(after_group)
            };
            if stream.encoding == Encoding::Sparkplug
                && !["NBIRTH", "DBIRTH", "NDEATH"].into_iter().all(gets_births)
            {
                warnings.push(format!(
                    "its topics leave out births or deaths; subscribe to {NAMESPACE}/#, or to {NAMESPACE}/GROUP/#"
                ));
            }
        }
        if self.mixes_tls_and_plain() {
            warnings.push(
                "only some of its brokers have TLS, so a failover can send its login unencrypted; use mqtts:// for all of them".into(),
            );
        }
        warnings
    }

    fn subscription(&self) -> Option<Subscription<'_>> {
        let servers = self.brokers().iter().flatten().map(ToString::to_string).collect();
        Some(Subscription {
            protocol: TYPE.name,
            servers,
            topics: &self.topics,
            client_id: self.client_id.as_deref(),
        })
    }

    fn reads_topic(&self, topic: &str) -> bool {
        self.filters().any(|one| filter_matches(one, topic))
    }

    fn decoder(&self) -> Option<DecoderSettings> {
        Some(self.message_decoder())
    }

    fn store(&self) -> Option<&String> {
        self.store.as_ref()
    }

    fn stream(&self) -> Option<&Arc<StreamDefinition>> {
        self.stream.as_ref()
    }

    fn set_stream(&mut self, stream: Arc<StreamDefinition>) {
        self.stream = Some(stream);
    }
}
