//! Makes certificates and keys for tests of TLS.

use std::process::Command;

use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod, SslVerifyMode};
use tempfile::TempDir;

/// An authority `ca`, and `server` and `client` signed by it: each a `.pem` and a `.key`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn make() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let signed =
            "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        for (name, more) in [("ca", ""), ("server", signed), ("client", signed)] {
            let arguments = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem {more}"
            );
            let output =
                Command::new("openssl").args(arguments.split_whitespace()).current_dir(&dir).output();
            let output = output.expect("openssl; run scripts/install-servers");
            assert!(output.status.success(), "{output:?}");
        }
        Self(dir)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// The `tls` key of a source or sink that trusts the authority and shows the client's certificate.
    pub fn client_settings(&self) -> String {
        let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|name| self.path(name));
        format!("tls = {{ ca_file = '{ca}', cert_file = '{cert}', key_file = '{key}' }}\n")
    }

    /// Demands a client's certificate.
    pub fn acceptor(&self) -> SslAcceptor {
        self.acceptor_builder().build()
    }

    pub fn acceptor_builder(&self) -> openssl::ssl::SslAcceptorBuilder {
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        builder.set_private_key_file(self.path("server.key"), SslFiletype::PEM).unwrap();
        builder.set_certificate_chain_file(self.path("server.pem")).unwrap();
        builder.set_ca_file(self.path("ca.pem")).unwrap();
        builder.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
        builder
    }
}
