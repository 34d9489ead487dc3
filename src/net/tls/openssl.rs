//! TLS connections by OpenSSL, for a build with the feature `tls`.

use native_tls::{Certificate, Identity, Protocol};
use openssl::pkey::PKey;
use reqwest::ClientBuilder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_native_tls::TlsStream;

use super::{PemFile, ServerTls, TlsSettings, TlsVersion};
use crate::setting::Invalid;

/// Begins TLS as a client.
#[derive(Debug, Clone)]
pub struct TlsConnector(native_tls::TlsConnector);

impl TlsConnector {
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> native_tls::Result<TlsStream<S>> {
        tokio_native_tls::TlsConnector::from(self.0.clone()).connect(host, stream).await
    }

    /// Has an HTTP client use this connector.
    pub fn for_client(self, client: ClientBuilder) -> ClientBuilder {
        client.tls_backend_preconfigured(self.0)
    }
}

/// Begins TLS as a server.
#[derive(Clone)]
pub struct TlsAcceptor(tokio_native_tls::TlsAcceptor);

impl TlsAcceptor {
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> native_tls::Result<TlsStream<S>> {
        self.0.accept(stream).await
    }
}

/// Has an HTTP client trust every server.
pub fn accepting_any_certificate(client: ClientBuilder) -> ClientBuilder {
    client.tls_danger_accept_invalid_certs(true)
}

impl TlsSettings {
    /// Makes a connector that offers these protocols by ALPN.
    pub fn connector_for(&self, protocols: &[&str]) -> Result<TlsConnector, Invalid> {
        let mut builder = native_tls::TlsConnector::builder();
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
        builder.build().map(TlsConnector).map_err(|cause| Invalid::new("tls", cause))
    }
}

impl ServerTls {
    pub fn acceptor(&self) -> Result<TlsAcceptor, Invalid> {
        native_tls::TlsAcceptor::new(identity(&self.cert_file, &self.key_file)?)
            .map(|acceptor| TlsAcceptor(acceptor.into()))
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
