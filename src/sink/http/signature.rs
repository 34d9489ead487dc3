//! Signs requests as the Standard Webhooks specification says.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use hmac::{Hmac, KeyInit, Mac};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use sha2::Sha256;

use crate::setting::Secret;
use crate::sink::PartId;

/// The headers of a signed request: its id, its time and its signatures.
pub(super) const HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];
/// The shortest key that is taken. The specification asks for 24 bytes or more, and some receivers give 16.
const MIN_KEY_LEN: usize = 16;

/// The setting `signing_secret`: one secret, or several while the receiver changes from one to the next.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct SigningSecrets(Secret);

impl SigningSecrets {
    pub fn new(text: Secret) -> Result<Self, String> {
        let secrets = Self(text);
        let is_key =
            |key: &str| STANDARD_PAD_INDIFFERENT.decode(key).is_ok_and(|key| key.len() >= MIN_KEY_LEN);
        if secrets.encoded_keys().next().is_none() || !secrets.encoded_keys().all(is_key) {
            return Err(format!(
                "expected whsec_ and {MIN_KEY_LEN} or more bytes in base64; `openssl rand -base64 32` makes such bytes"
            ));
        }
        Ok(secrets)
    }

    /// Returns each key in base64.
    pub fn encoded_keys(&self) -> impl Iterator<Item = &str> {
        let secrets = self.0.expose().split(|c: char| c.is_whitespace() || c == ',');
        secrets.filter(|secret| !secret.is_empty()).map(|secret| secret.trim_start_matches("whsec_"))
    }

    /// Adds the [`HEADERS`] for a body that is sent now. The body is signed before any compression, which is
    /// how a receiver's framework hands it over.
    pub fn sign(&self, id: PartId, body: &[u8], headers: &mut HeaderMap) -> anyhow::Result<()> {
        let id = format!("msg_{}", hex::encode(id));
        let time = jiff::Timestamp::now().as_second().to_string();
        let mut signatures = Vec::new();
        for key in self.encoded_keys() {
            let mut signer = Hmac::<Sha256>::new_from_slice(&STANDARD_PAD_INDIFFERENT.decode(key)?)?;
            signer.update(format!("{id}.{time}.").as_bytes());
            signer.update(body);
            signatures.push(format!("v1,{}", STANDARD.encode(signer.finalize().into_bytes())));
        }
        for (name, value) in HEADERS.into_iter().zip([id, time, signatures.join(" ")]) {
            headers.try_insert(HeaderName::from_static(name), HeaderValue::try_from(value)?)?;
        }
        Ok(())
    }
}
