//! Takes the place of `openssl.rs` in a build without the feature `tls`. Settings that ask for TLS are refused, so
//! neither a connector nor an acceptor can exist.

use std::io;

use reqwest::ClientBuilder;

use super::{ServerTls, TlsSettings};
use crate::setting::Invalid;

#[derive(Debug, Clone)]
pub enum TlsConnector {}

impl TlsConnector {
    pub async fn connect<S>(&self, _: &str, _: S) -> io::Result<S> {
        match *self {}
    }

    pub fn for_client(self, _: ClientBuilder) -> ClientBuilder {
        match self {}
    }
}

#[derive(Clone)]
pub enum TlsAcceptor {}

impl TlsAcceptor {
    pub async fn accept<S>(&self, _: S) -> io::Result<S> {
        match *self {}
    }
}

pub fn accepting_any_certificate(client: ClientBuilder) -> ClientBuilder {
    client
}

impl TlsSettings {
    pub fn connector_for(&self, _: &[&str]) -> Result<TlsConnector, Invalid> {
        Err(Invalid::needs_feature("", "tls"))
    }
}

impl ServerTls {
    pub fn acceptor(&self) -> Result<TlsAcceptor, Invalid> {
        Err(Invalid::needs_feature("tls", "tls"))
    }
}
