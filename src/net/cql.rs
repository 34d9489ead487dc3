//! How to reach Cassandra, for sources and sinks alike.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::anyhow;
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslConnectorBuilder, SslMethod};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use schemars::JsonSchema;
use scylla::client::execution_profile::ExecutionProfile;
use scylla::client::session::{OpenSsl010Config, Session};
use scylla::client::session_builder::SessionBuilder;
use scylla::cluster::metadata::Peer;
use scylla::errors::TranslationError;
use scylla::policies::address_translator::{AddressTranslator, UntranslatedPeer};
use scylla::policies::host_filter::HostFilter;
use serde::Deserialize;
use uuid::Uuid;

use super::{Address, TlsSettings, root_cause, tls};
use crate::setting::table::{Table, typed, typed_part};
use crate::setting::{self, Invalid, Secret};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings for reaching a Cassandra cluster: addresses, login and TLS.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Nodes {
    /// Cassandra's nodes, each as `host` or `host:port`, by default `127.0.0.1:9042`. A source asks only the
    /// first that answers, which should be its own. A sink goes on to the addresses that the nodes announce.
    #[serde(default = "local_node", deserialize_with = "setting::list")]
    nodes: Vec<Address<9042>>,
    /// The role that logs in at Cassandra. It needs `password`. By default there is no login.
    username: Option<String>,
    /// The password of `username`. `password_file` reads it from a file instead.
    password: Option<Secret>,
    /// `true` connects with TLS and trusts the system's authorities, and a table can name `ca_file`,
    /// `cert_file` and `key_file`. A node's certificate must name its IP address. The default is `false`.
    #[serde(default, deserialize_with = "tls::switch")]
    #[schemars(extend("type" = ["object", "boolean"]))]
    tls: Option<TlsSettings>,
}

fn local_node() -> Vec<Address<9042>> {
    Vec::from_iter(Address::try_from("127.0.0.1".to_owned()))
}

/// Which nodes a session connects to.
#[derive(Debug, Clone, Copy)]
pub enum ContactPolicy<'a> {
    /// Only the first listed node that answers.
    Listed,
    /// Every node that the listed ones know of, with a preference for this datacenter.
    Cluster(Option<&'a str>),
}

impl Nodes {
    /// Reads the keys for the nodes from a source's or a sink's table, and the other keys as `T`.
    pub fn read_with<T: serde::de::DeserializeOwned>(table: Table) -> Result<(Self, T), Invalid> {
        typed_part(table, |nodes, rest| Ok((nodes, typed(rest)?)))
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        if self.nodes.is_empty() {
            return Err(Invalid::new("nodes", "needs the address of at least one node"));
        }
        if self.username.is_some() != self.password.is_some() {
            return Err(Invalid::new("", "a login needs `username` and `password` together"));
        }
        Ok(())
    }

    pub fn username(&self) -> Option<&str> {
        self.username.as_deref()
    }

    /// Checks that the TLS files can be used.
    pub fn check_files(&self) -> Result<(), Invalid> {
        if let Some(tls) = &self.tls {
            tls.connector()?;
        }
        Ok(())
    }

    /// Opens a session within [`CONNECT_TIMEOUT`]. The error names the nodes.
    pub async fn connect(&self, reach: ContactPolicy<'_>) -> anyhow::Result<Session> {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.session(reach));
        let session =
            connecting.await.unwrap_or_else(|_| Err(anyhow!("no answer in time; check `nodes` and `tls`")));
        session.map_err(|cause| anyhow!("{}: {cause}", Address::list(&self.nodes)))
    }

    /// Resolves the nodes' names and opens a session, with no time limit.
    async fn session(&self, reach: ContactPolicy<'_>) -> anyhow::Result<Session> {
        let mut addresses = Vec::new();
        let mut failure = String::new();
        for node in &self.nodes {
            match tokio::net::lookup_host(node.to_string()).await {
                Ok(found) => addresses.extend(found),
                Err(cause) => failure = format!(" ({cause})"),
            }
        }
        anyhow::ensure!(!addresses.is_empty(), "no such host{failure}; check the names in `nodes`");
        let ContactPolicy::Cluster(datacenter) = reach else {
            return self.session_with_one_node(addresses).await;
        };
        let mut builder = self.builder(&addresses)?.fetch_full_schema_metadata(false);
        if let Some(name) = datacenter {
            builder = builder.prefer_datacenter(name.into());
        }
        build(builder).await
    }

    /// Opens a session with the first address that answers. If none does, returns the last error.
    async fn session_with_one_node(&self, addresses: Vec<SocketAddr>) -> anyhow::Result<Session> {
        let mut outcome = Err(anyhow!("no such host"));
        for address in addresses {
            let only = Arc::new(OneNode { address, taken: OnceLock::new() });
            let builder = self.builder(&[address])?.fetch_schema_metadata(false);
            outcome = build(builder.host_filter(only.clone()).address_translator(only)).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Starts a session's settings with the addresses, TLS and the login.
    fn builder(&self, addresses: &[SocketAddr]) -> Result<SessionBuilder, ErrorStack> {
        let profile = ExecutionProfile::builder().consistency(scylla::statement::Consistency::One).build();
        let mut builder = SessionBuilder::new()
            .known_nodes_addr(addresses)
            .default_execution_profile_handle(profile.into_handle())
            .tls_context(self.tls.as_ref().map(connector).transpose()?.map(OpenSsl010Config::new));
        if let (Some(username), Some(password)) = (&self.username, &self.password) {
            builder = builder.user(username, password.expose());
        }
        Ok(builder)
    }
}

/// Opens the session, and reduces an error to its root cause.
async fn build(builder: SessionBuilder) -> anyhow::Result<Session> {
    builder.build().await.map_err(|cause| anyhow!(root_cause(&cause)))
}

/// Pins a session to one address. The driver goes by the addresses that nodes announce, and cannot be told to
/// use only this one. So it is given one node of the cluster, whichever, and this address for that node.
struct OneNode {
    address: SocketAddr,
    /// The id of the one node that is accepted.
    taken: OnceLock<Uuid>,
}

impl HostFilter for OneNode {
    fn accept(&self, peer: &Peer) -> bool {
        *self.taken.get_or_init(|| peer.host_id) == peer.host_id
    }
}

#[async_trait::async_trait]
impl AddressTranslator for OneNode {
    async fn translate_address(&self, _: &UntranslatedPeer) -> Result<SocketAddr, TranslationError> {
        Ok(self.address)
    }
}

/// Sets up OpenSSL, which the driver uses, from the TLS settings.
fn connector(tls: &TlsSettings) -> Result<SslConnectorBuilder, ErrorStack> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    let mut store = X509StoreBuilder::new()?;
    let authorities: Vec<u8> = match tls.authorities_pem() {
        Some(pem) => pem.as_bytes().into(),
        // The bundled OpenSSL does not know where the system keeps its authorities.
        None => {
            openssl_probe::probe().cert_file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default()
        }
    };
    for authority in X509::stack_from_pem(&authorities)? {
        store.add_cert(authority)?;
    }
    builder.set_cert_store(store.build());
    if let Some([certificates, key]) = tls.identity_pem() {
        let mut chain = X509::stack_from_pem(certificates.as_bytes())?.into_iter();
        if let Some(own) = chain.next() {
            builder.set_certificate(&own)?;
        }
        for issuer in chain {
            builder.add_extra_chain_cert(issuer)?;
        }
        builder.set_private_key(&*PKey::private_key_from_pem(key.as_bytes())?)?;
    }
    Ok(builder)
}
