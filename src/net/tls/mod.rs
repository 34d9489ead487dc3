//! TLS: which servers to trust, and which certificate to show.

#[cfg_attr(feature = "tls", path = "openssl.rs")]
#[cfg_attr(not(feature = "tls"), path = "absent.rs")]
mod library;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

pub use library::{TlsAcceptor, TlsConnector, accepting_any_certificate};

use crate::setting::{FilePath, Invalid, Secret};

/// A PEM file and its content. The file is read with the configuration, so that new content is a changed
/// setting. A fault shows only when the file is used.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(from = "FilePath")]
struct PemFile {
    path: FilePath,
    text: Result<Secret, String>,
}

impl From<FilePath> for PemFile {
    fn from(path: FilePath) -> Self {
        Self { text: path.read_text().map(Secret::from), path }
    }
}

impl PemFile {
    /// Stands for a file whose content is given in the setting `key`.
    fn inline(key: &str, text: Secret) -> Self {
        Self { path: std::path::PathBuf::from(key).into(), text: Ok(text) }
    }

    fn text(&self) -> Option<&str> {
        Some(self.text.as_ref().ok()?.expose().trim_start())
    }

    /// Returns the content, or an error under `key` if the file could not be read.
    fn bytes(&self, key: &str) -> Result<&[u8], Invalid> {
        let text = self.text.as_ref().map_err(|problem| Invalid::new(key, problem))?;
        Ok(text.expose().trim_start().as_bytes())
    }
}

/// A client's TLS settings: the authorities to trust, and the certificate to show.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TlsSettings {
    /// A PEM file with the authorities to trust in place of the system's.
    ca_file: Option<PemFile>,
    /// A PEM file with the client's certificate, for a server that asks for one. It needs `key_file`.
    cert_file: Option<PemFile>,
    /// A PEM file with the unencrypted private key of `cert_file`.
    key_file: Option<PemFile>,
    /// Only eKuiper's file can set this.
    #[serde(skip)]
    min_version: Option<TlsVersion>,
}

/// A version of TLS that can be demanded as the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

/// The TLS settings that eKuiper's file can give beside files. The texts are PEM.
#[derive(Default)]
pub struct InlineTls {
    pub authorities: Option<Secret>,
    pub certificate: Option<Secret>,
    pub key: Option<Secret>,
    pub min_version: Option<TlsVersion>,
}

/// Reads `tls` for a server whose address does not say whether it has TLS: `true`, `false`, or a table.
pub fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TlsSettings>, D::Error> {
    struct Switch;
    impl<'de> de::Visitor<'de> for Switch {
        type Value = Option<TlsSettings>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("true, false or a table")
        }

        fn visit_bool<E>(self, is_on: bool) -> Result<Self::Value, E> {
            Ok(is_on.then(TlsSettings::default))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            let is_on =
                text.to_lowercase().parse().map_err(|_| E::invalid_value(de::Unexpected::Unit, &self))?;
            self.visit_bool(is_on)
        }

        fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
            TlsSettings::deserialize(MapAccessDeserializer::new(table)).map(Some)
        }
    }
    deserializer.deserialize_any(Switch)
}

impl TlsSettings {
    /// Returns the authorities, for libraries with a TLS setup of their own. [`Self::connector`] reports any
    /// fault in the files.
    pub(super) fn authorities_pem(&self) -> Option<&str> {
        self.ca_file.as_ref()?.text()
    }

    /// Returns the certificate and its key, for the same libraries as [`Self::authorities_pem`].
    pub(super) fn identity_pem(&self) -> Option<[&str; 2]> {
        Some([self.cert_file.as_ref()?.text()?, self.key_file.as_ref()?.text()?])
    }

    /// Makes settings that trust the authorities in `ca_file`, or else the system's, and show no certificate.
    pub fn trusting(ca_file: Option<FilePath>) -> Self {
        Self { ca_file: ca_file.map(PemFile::from), ..Self::default() }
    }

    /// Adds eKuiper's settings. As there, a file wins over a text.
    pub fn add(&mut self, InlineTls { authorities, certificate, key, min_version }: InlineTls) {
        if self.ca_file.is_none() {
            self.ca_file = authorities.map(|text| PemFile::inline("rootCARaw", text));
        }
        if self.cert_file.is_none() && self.key_file.is_none() {
            self.cert_file = certificate.map(|text| PemFile::inline("certificationRaw", text));
            self.key_file = key.map(|text| PemFile::inline("privateKeyRaw", text));
        }
        self.min_version = min_version;
    }

    /// Refuses TLS settings on a plain connection, where they would give a false sense of safety.
    pub fn check_scheme(&self, encrypted: bool, scheme: &str) -> Result<(), Invalid> {
        if !encrypted && *self != Self::default() {
            return Err(Invalid::new("tls", format!("has no effect unless the URL starts with {scheme}://")));
        }
        Ok(())
    }

    pub fn connector(&self) -> Result<TlsConnector, Invalid> {
        self.connector_for(&[])
    }
}

/// The certificate and key that a server of ours shows.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// A PEM file with the certificate that afterwrite shows to its clients.
    cert_file: PemFile,
    /// A PEM file with the unencrypted private key of `cert_file`.
    key_file: PemFile,
}
