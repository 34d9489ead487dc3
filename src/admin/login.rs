//! Finds out who is calling, and keeps web pages of other origins out.

use std::collections::BTreeSet;
use std::sync::Arc;

use argon2::Argon2;
use argon2::password_hash::PasswordVerifier;
use argon2::password_hash::phc::PasswordHash;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, FORWARDED, HOST, ORIGIN};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::warn;

use super::listener::Peer;
use crate::config::{Config, token_hash};
use crate::control::{Caller, Refusal};
use crate::net::is_loopback;
use crate::throttle::Throttle;

/// Checking a password takes a core and 19 MiB, so one is checked at a time and so many may wait.
const MAX_WAITING: usize = 16;

pub(super) struct Logins {
    /// Digests of a hash together with the password that was found to fit it. There is one for each hash at most.
    known: Mutex<BTreeSet<[u8; 32]>>,
    waiting: Arc<Semaphore>,
    checking: Arc<Semaphore>,
    warnings: Throttle,
}

impl Logins {
    pub fn new() -> Self {
        let (known, warnings) = Default::default();
        Self {
            known,
            waiting: Semaphore::new(MAX_WAITING).into(),
            checking: Semaphore::new(1).into(),
            warnings,
        }
    }

    pub async fn caller(
        &self,
        config: &Config,
        Peer(peer): Peer,
        headers: &HeaderMap,
    ) -> Result<Caller, Refusal> {
        let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header(HOST.as_str()).unwrap_or_default();
        let is_own = |origin: &str| {
            origin.split_once("://").is_some_and(|(_, origin)| origin.eq_ignore_ascii_case(host))
        };
        // A browser's own word holds behind a proxy too, which may have changed the host.
        let is_foreign = match header("sec-fetch-site") {
            Some(site) => !matches!(site, "same-origin" | "none"),
            None => header(ORIGIN.as_str()).is_some_and(|origin| !is_own(origin)),
        };
        if is_foreign {
            return Err(Refusal::forbidden("a web page of another origin may not use this API"));
        } else if config.users.is_empty() {
            // A page can have its own name resolve to this machine, but cannot change that name.
            let names_loopback = host.parse::<Authority>().is_ok_and(|host| is_loopback(host.host()));
            let is_relayed = headers.contains_key(FORWARDED) || headers.contains_key("x-forwarded-for");
            let is_local = peer.ip().to_canonical().is_loopback() && names_loopback && !is_relayed;
            return is_local.then_some(Caller::Local).ok_or_else(|| {
                Refusal::forbidden("with no [users] in the configuration, this API answers only on loopback, as localhost or 127.0.0.1")
            });
        }
        let unknown = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
        let given = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let (scheme, given) =
            given.ok_or_else(|| unknown("this needs a login: a user and a password, or a token"))?;
        let name = if scheme.eq_ignore_ascii_case("bearer") {
            let hash = Some(token_hash(given.trim()));
            config.users.iter().find(|(_, user)| user.token_hash == hash).map(|(name, _)| name.clone())
        } else {
            self.by_password(config, given.trim()).await?
        };
        let caller = name.and_then(|name| Some(Caller::User(name.clone(), config.users.get(&name)?.clone())));
        if caller.is_none() && self.warnings.allows() {
            warn!(from = %peer.ip(), "a login was refused");
        }
        caller.ok_or_else(|| unknown("the login is wrong"))
    }

    async fn by_password(&self, config: &Config, basic: &str) -> Result<Option<String>, Refusal> {
        let login =
            STANDARD.decode(basic).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let Some((name, password)) = login.split_once(':') else { return Ok(None) };
        let own = config.users.get(name).and_then(|user| user.password_hash.as_ref());
        // An unknown name takes as long as a known one.
        let Some(hash) =
            own.or_else(|| config.users.values().find_map(|user| user.password_hash.as_ref())).cloned()
        else {
            return Ok(None);
        };
        let (digest, password) = (token_hash(&format!("{}\0{password}", hash.expose())), password.to_owned());
        if own.is_none() || !self.known.lock().contains(&digest) {
            let too_many =
                || Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many passwords wait to be checked");
            let _waiting = self.waiting.try_acquire().map_err(|_| too_many())?;
            let turn = self.checking.clone().acquire_owned().await;
            let check = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                PasswordHash::new(hash.expose())
                    .is_ok_and(|hash| Argon2::default().verify_password(password.as_bytes(), &hash).is_ok())
            });
            if !check.await.unwrap_or(false) || own.is_none() {
                return Ok(None);
            }
            self.known.lock().insert(digest);
        }
        Ok(Some(name.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn without_users_a_peer_on_another_machine_is_refused_whatever_host_it_names() {
        let config = Config::parse("a.toml".as_ref(), "", &Default::default()).unwrap();
        let headers = HeaderMap::from_iter([(HOST, "localhost:9667".parse().unwrap())]);
        for (peer, is_local) in
            [("127.0.0.1:1", true), ("[::1]:1", true), ("[::ffff:127.0.0.1]:1", true), ("192.0.2.1:1", false)]
        {
            let caller = Logins::new().caller(&config, Peer(peer.parse().unwrap()), &headers).await;
            assert_eq!(caller.is_ok(), is_local, "{peer}");
        }
    }
}
