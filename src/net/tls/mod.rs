//! TLS: which servers to trust, and which certificate to show.

use native_tls::{Certificate, Identity, Protocol, TlsAcceptor, TlsConnector};
use openssl::pkey::PKey;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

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

    /// Makes a connector that offers these protocols by ALPN.
    pub fn connector_for(&self, protocols: &[&str]) -> Result<TlsConnector, Invalid> {
        let mut builder = TlsConnector::builder();
        builder.request_alpns(protocols);
        if let Some(version) = self.min_version {
            builder.min_protocol_version(Some(match version {
                TlsVersion::V1_2 => Protocol::Tlsv12,
                TlsVersion::V1_3 => Protocol::Tlsv13,
            }));
        }
        if let Some(file) = &self.ca_file {
            let authorities = Certificate::stack_from_pem(file.bytes("tls.ca_file")?).unwrap_or_default();
            if authorities.is_empty() {
                return Err(Invalid::new(
                    "tls.ca_file",
                    format!("{} holds no PEM certificate", file.path.display()),
                ));
            }
            builder.disable_built_in_roots(true);
            for authority in authorities {
                builder.add_root_certificate(authority);
            }
        }
        match (&self.cert_file, &self.key_file) {
            (Some(certificate), Some(key)) => {
                builder.identity(identity(certificate, key)?);
            }
            (None, None) => {}
            _ => return Err(Invalid::new("tls", "needs cert_file and key_file together")),
        }
        builder.build().map_err(|cause| Invalid::new("tls", cause))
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

impl ServerTls {
    pub fn acceptor(&self) -> Result<TlsAcceptor, Invalid> {
        TlsAcceptor::new(identity(&self.cert_file, &self.key_file)?)
            .map_err(|cause| Invalid::new("tls", cause))
    }
}

/// Loads a certificate and its key. The key may be PKCS#8, or an RSA or EC key in the older forms that
/// cert-manager and `openssl ecparam` write.
fn identity(certificate: &PemFile, key: &PemFile) -> Result<Identity, Invalid> {
    let refuse = |cause: String| {
        Invalid::new("tls", format!("needs a PEM certificate and an unencrypted key ({cause})"))
    };
    let certificate = certificate.bytes("tls.cert_file")?;
    // Without a passphrase, OpenSSL would ask for one at the terminal.
    let key = PKey::private_key_from_pem_passphrase(key.bytes("tls.key_file")?, b"");
    let key =
        key.and_then(|key| key.private_key_to_pem_pkcs8()).map_err(|cause| refuse(cause.to_string()))?;
    Identity::from_pkcs8(certificate, &key).map_err(|cause| refuse(cause.to_string()))
}
