//! The `iotdb_wal` source's settings, and the options for tailing that follow from them.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::WalSource;
use super::heal::{HealOptions, table_databases};
use super::history::{Access, IotdbHistory};
use super::home::Home;
use super::replicas::Replication;
use crate::model::Precision;
use crate::net::iotdb::{NativeAddress, Server};
use crate::net::{TlsSettings, tls_switch};
use crate::setting::table::{Table, typed};
use crate::setting::{self, Count, FilePath, Invalid, Period, Secret, Size};
use crate::source::{History, HistoryQuery, LogStart, Source, SourceConfig};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// IoTDB's folder, which holds its `conf`. The settings there give the defaults of `dirs`, `data_dirs`,
    /// `address` and `precision`. Either this or `dirs` must be set.
    home: Option<FilePath>,
    /// IoTDB's WAL folders. The default is those that the settings in `home` name.
    #[serde(deserialize_with = "setting::list")]
    dirs: Vec<FilePath>,
    /// Where the first run begins. `end`, the default, forwards only new writes, and `beginning` also what is
    /// in the WAL already. `history` also forwards all that IoTDB holds, and needs a login.
    #[serde(deserialize_with = "setting::any_case")]
    start: LogStart,
    /// The unit of IoTDB's timestamps: `ms`, `us` or `ns`. The default is the `timestamp_precision` in
    /// `home`, or else `ms`.
    #[serde(deserialize_with = "setting::some_any_case")]
    pub precision: Option<Precision>,
    /// Whether to forward only the writes that this node accepted, and not the copies from other replicas. By
    /// default each region's folder shows whether it is replicated.
    replicated: Option<bool>,
    /// The most that is held open of WAL files that IoTDB has deleted before they were read. What goes beyond
    /// this size becomes a gap. The default is `2GiB`.
    max_held: Size,
    /// How often the WAL folders are listed, besides being watched for changes. The default is `500ms`.
    rescan_interval: Period,
    /// The user of a login at IoTDB, with which gaps are healed and history is read. Without a login, a gap
    /// is recorded and stays open.
    username: Option<String>,
    /// The password of `username`. `password_file` reads it from a file instead.
    password: Option<Secret>,
    /// IoTDB's native port for the login, as `host` or `host:port`. The default comes from `home`, or else is
    /// `127.0.0.1:6667`.
    address: Option<NativeAddress>,
    /// `true` connects with TLS and trusts the system's authorities, and a table can name `ca_file`,
    /// `cert_file` and `key_file`. The default is `true` only if the address comes from a `home` with
    /// `enable_thrift_ssl`.
    #[serde(deserialize_with = "tls_switch")]
    #[schemars(extend("type" = ["object", "boolean"]))]
    tls: Option<TlsSettings>,
    /// IoTDB's data folders, whose files show what a gap lacks. The default is those that the settings in
    /// `home` name. Without `home`, a login needs this key, and IoTDB's `system` folder is looked for beside
    /// the first.
    #[serde(deserialize_with = "setting::list")]
    data_dirs: Vec<FilePath>,
    /// The most points a second that heals and backfills read from IoTDB together. It needs a login. By
    /// default there is no limit.
    max_query_rate: Option<Count<1_000_000_000>>,
    /// How long live points wait for a heal that cannot go on. It needs a login. The default is `30s`.
    heal_timeout: Option<Period>,
    /// Reads new writes only this often, such as `10s`, which spares a flash disk. It needs a login. By
    /// default they are read at once.
    read_interval: Option<Period>,
}

/// The longest wait for IoTDB's answer to one call. Live points wait too while a query runs.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_HEAL_TIMEOUT: Duration = Duration::from_secs(30);
const NEEDS_A_LOGIN: &str = "needs `username` and `password` for IoTDB";

impl Default for Settings {
    fn default() -> Self {
        Self {
            home: None,
            dirs: Vec::new(),
            start: LogStart::default(),
            precision: None,
            replicated: None,
            max_held: Size(2 << 30),
            rescan_interval: Period::millis(500),
            username: None,
            password: None,
            address: None,
            tls: None,
            data_dirs: Vec::new(),
            max_query_rate: None,
            heal_timeout: None,
            read_interval: None,
        }
    }
}

/// The options for tailing, with IoTDB's own settings taken into account.
#[derive(Debug, Clone)]
pub struct TailOptions {
    /// The WAL roots.
    pub dirs: Vec<PathBuf>,
    /// Whether a first run skips what is in the WAL already.
    pub start_at_end: bool,
    /// Whether a first run asks for the database's history.
    pub(super) wants_history: bool,
    pub(super) heal: HealOptions,
    pub precision: Precision,
    pub(super) replication: Replication,
    /// The setting `max_held`, in bytes.
    pub max_held: u64,
    pub rescan_interval: Duration,
    /// The least time between two reads of a WAL that has no backlog, and so between their syncs.
    pub(super) read_interval: Option<Duration>,
    /// Advice for the operator about IoTDB's settings.
    pub advice: Vec<String>,
}

impl TailOptions {
    /// Returns options that read everything in one folder.
    pub fn whole(dir: PathBuf) -> Self {
        Self { dirs: vec![dir], start_at_end: false, ..Settings::default().options_without_home() }
    }
}

impl SourceConfig for Settings {
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid> {
        Ok(Box::new(WalSource { options: self.tail_options()?, held: None.into() }))
    }

    fn stated_precision(&self) -> Precision {
        self.precision.unwrap_or_default()
    }

    fn history(&self, query: HistoryQuery) -> Result<Box<dyn History>, String> {
        let HealOptions { access, data_dirs, .. } =
            self.tail_options().map_err(|invalid| invalid.to_string())?.heal;
        let access = access.ok_or_else(|| format!("it {NEEDS_A_LOGIN}"))?;
        Ok(Box::new(IotdbHistory::new(access, table_databases(&data_dirs), query)))
    }

    fn max_query_rate(&self) -> Option<u64> {
        self.max_query_rate.map(|rate| rate.0 as u64)
    }

    fn heals_gaps(&self) -> bool {
        self.username.is_some()
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for dir in &self.dirs {
            let below = ["wal", "datanode/wal", "data/datanode/wal"].map(|path| dir.join(path));
            if let Some(wal) = below.iter().find(|wal| wal.is_dir()) {
                warnings.push(format!("{} is no WAL folder; did you mean {}?", dir.display(), wal.display()));
            }
        }
        warnings
    }

    fn why_not_here(&self) -> Option<&'static str> {
        let is_absent = self.home.as_ref().is_some_and(|home| !home.exists());
        is_absent.then_some("the folder in `home` does not exist, so IoTDB's settings were not checked; correct the path, unless the file is for another machine")
    }
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let settings: Self = typed(table)?;
        if settings.home.is_none() && settings.dirs.is_empty() {
            return Err(Invalid::new("", "set `home` to IoTDB's folder, or `dirs` to its WAL folders"));
        }
        for (number, dir) in settings.dirs.iter().enumerate() {
            if settings.dirs.iter().take(number).any(|earlier| earlier == dir) {
                return Err(Invalid::new("dirs", "names a folder twice"));
            }
        }
        settings.rescan_interval.positive("rescan_interval")?;
        if let Some(interval) = settings.read_interval {
            interval.positive("read_interval")?;
        }
        settings.check_login()?;
        Ok(settings)
    }

    /// Refuses half a login, and the settings that would have no effect without one.
    fn check_login(&self) -> Result<(), Invalid> {
        if self.username.is_some() != self.password.is_some() {
            return Err(Invalid::new("", "a login needs `username` and `password` together"));
        }
        if self.username.is_some() {
            if self.home.is_none() && self.data_dirs.is_empty() {
                return Err(Invalid::new(
                    "data_dirs",
                    "is missing; without `home`, a login needs IoTDB's data folders",
                ));
            }
            return Ok(());
        }
        let keys = [
            ("start", self.start == LogStart::History),
            ("address", self.address.is_some()),
            ("tls", self.tls.is_some()),
            ("max_query_rate", self.max_query_rate.is_some()),
            ("heal_timeout", self.heal_timeout.is_some()),
            // A crash can lose what IoTDB has deleted since the last read, and only a heal brings that back.
            ("read_interval", self.read_interval.is_some()),
        ];
        match keys.into_iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => Err(Invalid::new(key, NEEDS_A_LOGIN)),
            None => Ok(()),
        }
    }

    /// Returns the options for healing. What is not set comes from IoTDB's `home`.
    fn heal_options(&self, home: Option<&Home>, precision: Precision) -> Result<HealOptions, Invalid> {
        let mut data_dirs = Vec::from_iter(self.data_dirs.iter().map(|dir| dir.to_path_buf()));
        if data_dirs.is_empty() {
            data_dirs.extend(home.iter().flat_map(|home| home.data_dirs.clone()));
        }
        let beside_the_data = data_dirs.first().and_then(|dir| Some(dir.parent()?.join("system")));
        let mut system_dirs = home.map(|home| home.system_dir.clone()).into_iter().chain(beside_the_data);
        let mut access = None;
        if let Some(login) = self.username.as_deref().zip(self.password.as_ref()) {
            let address = match &self.address {
                Some(address) => address.clone(),
                None => NativeAddress::try_from(home.map_or("127.0.0.1".into(), |home| home.address.clone()))
                    .map_err(|problem| {
                        Invalid::new(
                            "address",
                            format!(
                                "is missing, and the address in IoTDB's settings cannot be used: {problem}"
                            ),
                        )
                    })?,
            };
            let tls_of_home =
                (self.address.is_none() && home.is_some_and(|home| home.has_tls)).then(TlsSettings::default);
            let server =
                Server::new(address, login, self.tls.as_ref().or(tls_of_home.as_ref()), QUERY_TIMEOUT)?;
            access = Some(Access { server, precision, max_rate: SourceConfig::max_query_rate(self) });
        }
        Ok(HealOptions {
            access,
            system_dir: system_dirs.clone().find(|dir| dir.is_dir()).or(system_dirs.next()),
            data_dirs,
            can_tell_loads: home.is_none_or(|home| home.can_tell_loads),
            timeout: self.heal_timeout.map_or(DEFAULT_HEAL_TIMEOUT, |timeout| timeout.0),
        })
    }

    /// Returns the options for tailing. Reads IoTDB's settings if there is a `home`.
    pub fn tail_options(&self) -> Result<TailOptions, Invalid> {
        let options = self.options_without_home();
        let Some(home) = &self.home else {
            let heal = self.heal_options(None, options.precision)?;
            return Ok(TailOptions { advice: heal.advice(), heal, ..options });
        };
        let mut home = Home::read(home).map_err(|problem| Invalid::new("home", format!("{problem:#}")))?;
        if let Some(precision) = self.precision
            && precision != home.precision
        {
            let problem = format!("is {precision}, but IoTDB's timestamp_precision is {}", home.precision);
            if home.is_precision_recorded {
                return Err(Invalid::new("precision", format!("{problem}; leave it out")));
            }
            home.advice.push(format!("`precision` {problem} in the DataNode's file; it must be the ConfigNode's, which overrules that"));
        }
        let precision = self.precision.unwrap_or(home.precision);
        let heal = self.heal_options(Some(&home), precision)?;
        home.advice.extend(heal.advice());
        Ok(TailOptions {
            heal,
            dirs: if options.dirs.is_empty() { home.wal_dirs } else { options.dirs },
            precision,
            replication: Replication {
                stated: self.replicated,
                is_configured: home.replicated,
                may_be_clustered: home.may_be_clustered,
                regions_dir: Some(home.regions_dir),
            },
            advice: home.advice,
            ..options
        })
    }

    /// Returns the options that follow from the source's own settings alone.
    fn options_without_home(&self) -> TailOptions {
        TailOptions {
            dirs: self.dirs.iter().map(|dir| dir.to_path_buf()).collect(),
            start_at_end: self.start != LogStart::Beginning,
            wants_history: self.start == LogStart::History,
            heal: HealOptions::default(),
            precision: self.precision.unwrap_or_default(),
            replication: Replication { stated: self.replicated, ..Replication::default() },
            max_held: self.max_held.0,
            rescan_interval: self.rescan_interval.0,
            read_interval: self.read_interval.map(|interval| interval.0),
            advice: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stated_precision_overrules_the_data_node_s_file_but_not_the_config_node_s_record() {
        let home = tempfile::tempdir().unwrap();
        let write = |file: &str| {
            let path = home.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "timestamp_precision=ms\nwal_mode=SYNC").unwrap();
        };
        let settings: Settings =
            serde_json::from_value(serde_json::json!({ "home": home.path(), "precision": "ns" })).unwrap();
        write("conf/iotdb-system.properties");
        let options = settings.tail_options().unwrap();
        assert!(options.precision == Precision::Ns && options.advice[0].contains("must be the ConfigNode's"));
        write("data/confignode/system/confignode-system.properties");
        assert!(settings.tail_options().unwrap_err().problem.contains("leave it out"));
    }
}
