//! TLS for clients: which servers to trust, and which certificate to show.

use native_tls::{Certificate, Identity, TlsConnector};
use serde::Deserialize;

use crate::setting::{FilePath, Invalid};

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsSettings {
    /// Takes the place of the system's authorities.
    ca_file: Option<FilePath>,
    cert_file: Option<FilePath>,
    key_file: Option<FilePath>,
}

impl TlsSettings {
    /// Settings on a plain connection would give a false sense of safety.
    pub fn check_scheme(&self, encrypted: bool, scheme: &str) -> Result<(), Invalid> {
        if !encrypted && *self != Self::default() {
            return Err(Invalid::new("tls", format!("has no effect unless the URL starts with {scheme}://")));
        }
        Ok(())
    }

    pub fn connector(&self) -> Result<TlsConnector, Invalid> {
        let mut builder = TlsConnector::builder();
        if let Some(path) = &self.ca_file {
            let authorities =
                Certificate::stack_from_pem(read("tls.ca_file", path)?.as_bytes()).unwrap_or_default();
            if authorities.is_empty() {
                return Err(Invalid::new(
                    "tls.ca_file",
                    format!("{} holds no PEM certificate", path.display()),
                ));
            }
            builder.disable_built_in_roots(true);
            for authority in authorities {
                builder.add_root_certificate(authority);
            }
        }
        match (&self.cert_file, &self.key_file) {
            (Some(certificate), Some(key)) => {
                let (certificate, key) = (read("tls.cert_file", certificate)?, read("tls.key_file", key)?);
                builder.identity(Identity::from_pkcs8(certificate.as_bytes(), key.as_bytes()).map_err(
                    |cause| {
                        let advice = "`openssl pkcs8 -topk8 -nocrypt` converts a key";
                        Invalid::new(
                            "tls",
                            format!(
                                "needs a PEM certificate and an unencrypted PKCS#8 key ({cause}); {advice}"
                            ),
                        )
                    },
                )?);
            }
            (None, None) => {}
            _ => return Err(Invalid::new("tls", "needs cert_file and key_file together")),
        }
        builder.build().map_err(|cause| Invalid::new("tls", cause))
    }
}

fn read(key: &str, path: &FilePath) -> Result<String, Invalid> {
    Ok(path.read_text().map_err(|problem| Invalid::new(key, problem))?.trim_start().into())
}
