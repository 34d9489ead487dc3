//! How to reach Cassandra, for sources and sinks alike.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslConnectorBuilder, SslMethod};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use scylla::client::execution_profile::ExecutionProfile;
use scylla::client::session::{OpenSsl010Config, Session};
use scylla::client::session_builder::SessionBuilder;
use scylla::policies::host_filter::AllowListHostFilter;
use serde::Deserialize;

use super::{Address, TlsSettings, root_cause, tls};
use crate::setting::{self, Invalid, Secret};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Nodes {
    #[serde(default = "local_node", deserialize_with = "setting::list")]
    nodes: Vec<Address<9042>>,
    username: Option<String>,
    password: Option<Secret>,
    #[serde(default, deserialize_with = "tls::switch")]
    tls: Option<TlsSettings>,
}

fn local_node() -> Vec<Address<9042>> {
    Vec::from_iter(Address::try_from("127.0.0.1".to_owned()))
}

#[derive(Debug, Clone, Copy)]
pub enum Reach<'a> {
    /// Only the nodes that are listed.
    Listed,
    /// All that those know of, with a preference for this datacenter.
    Cluster(Option<&'a str>),
}

impl Nodes {
    pub const KEYS: [&str; 4] = ["nodes", "username", "password", "tls"];

    pub fn validate(&self) -> Result<(), Invalid> {
        if self.nodes.is_empty() {
            return Err(Invalid::new("nodes", "needs the address of at least one node"));
        } else if self.username.is_some() != self.password.is_some() {
            return Err(Invalid::new("", "a login needs `username` and `password` together"));
        }
        Ok(())
    }

    /// Reads the files that it names.
    pub fn check_files(&self) -> Result<(), Invalid> {
        self.tls.iter().try_for_each(|tls| tls.connector().map(drop))
    }

    pub async fn connect(&self, reach: Reach<'_>) -> anyhow::Result<Session> {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.session(reach));
        let session = connecting.await.unwrap_or_else(|_| Err(anyhow!("no answer in time")));
        session.map_err(|cause| anyhow!("{}: {cause}", Address::list(&self.nodes)))
    }

    async fn session(&self, reach: Reach<'_>) -> anyhow::Result<Session> {
        let mut addresses = Vec::new();
        for node in &self.nodes {
            addresses.extend(tokio::net::lookup_host(node.to_string()).await.into_iter().flatten());
        }
        anyhow::ensure!(!addresses.is_empty(), "no such host");
        let profile = ExecutionProfile::builder().consistency(scylla::statement::Consistency::One).build();
        let mut builder = SessionBuilder::new()
            .known_nodes_addr(&addresses)
            .default_execution_profile_handle(profile.into_handle())
            .fetch_full_schema_metadata(false)
            .tls_context(self.tls.as_ref().map(connector).transpose()?.map(OpenSsl010Config::new));
        if let Some((username, password)) = self.username.as_ref().zip(self.password.as_ref()) {
            builder = builder.user(username, password.expose());
        }
        builder = match reach {
            Reach::Listed => builder
                .fetch_schema_metadata(false)
                .host_filter(Arc::new(AllowListHostFilter::new(addresses)?)),
            Reach::Cluster(Some(datacenter)) => builder.prefer_datacenter(datacenter.into()),
            Reach::Cluster(None) => builder,
        };
        builder.build().await.map_err(|cause| anyhow!(root_cause(&cause)))
    }
}

fn connector(tls: &TlsSettings) -> Result<SslConnectorBuilder, ErrorStack> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    let mut store = X509StoreBuilder::new()?;
    match tls.authorities_pem() {
        Some(pem) => {
            X509::stack_from_pem(pem.as_bytes())?.into_iter().try_for_each(|one| store.add_cert(one))?
        }
        // The bundled OpenSSL does not know where the system keeps its authorities.
        None => {
            let bundle = openssl_probe::probe()
                .cert_file
                .and_then(|file| std::fs::read(file).ok())
                .unwrap_or_default();
            X509::stack_from_pem(&bundle)?.into_iter().try_for_each(|one| store.add_cert(one))?;
        }
    }
    builder.set_cert_store(store.build());
    if let Some([certificates, key]) = tls.identity_pem() {
        let mut chain = X509::stack_from_pem(certificates.as_bytes())?.into_iter();
        chain.next().map_or(Ok(()), |own| builder.set_certificate(&own))?;
        chain.try_for_each(|issuer| builder.add_extra_chain_cert(issuer))?;
        builder.set_private_key(&*PKey::private_key_from_pem(key.as_bytes())?)?;
    }
    Ok(builder)
}
