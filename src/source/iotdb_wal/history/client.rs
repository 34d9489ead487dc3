//! Sessions with IoTDB, for a thread that blocks.

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::model::Precision;
use crate::net::iotdb::{IotdbError, Model, Server, Session, code};
use crate::source::HistoryError;

/// How a source reaches its database.
#[derive(Debug, Clone)]
pub struct Access {
    pub server: Server,
    /// The unit that the source gives its timestamps.
    pub precision: Precision,
    /// The setting `max_query_rate`.
    pub max_rate: Option<u64>,
}

/// A client of IoTDB, with up to one session for each data model. A session is opened when it is needed.
pub struct Client {
    pub access: Access,
    tree: Option<Session>,
    table: Option<Session>,
    stop: CancellationToken,
}

impl Client {
    pub fn new(access: Access, stop: CancellationToken) -> Self {
        Self { access, tree: None, table: None, stop }
    }

    /// Runs some calls in a session, and blocks until they end or the client is stopped.
    pub fn run<T>(
        &mut self,
        model: Model,
        calls: impl AsyncFnOnce(&mut Session) -> Result<T, IotdbError>,
    ) -> Result<T, IotdbError> {
        let slot = if model == Model::Tree { &mut self.tree } else { &mut self.table };
        let server = &self.access.server;
        let work = async {
            let mut session = match slot.take() {
                Some(session) => session,
                None => Session::open(server, model).await?,
            };
            let outcome = calls(&mut session).await;
            let is_logged_out = outcome.as_ref().is_err_and(|error| error.has_code(&[code::NOT_LOGGED_IN]));
            if !session.is_broken() && !is_logged_out {
                *slot = Some(session);
            }
            outcome
        };
        let outcome = Handle::current().block_on(self.stop.run_until_cancelled(work));
        outcome.unwrap_or_else(|| Err(IotdbError::Network("the query was stopped".into())))
    }

    /// Does the same as [`Self::run`], with an error for the operator.
    pub fn ask<T>(
        &mut self,
        model: Model,
        calls: impl AsyncFnOnce(&mut Session) -> Result<T, IotdbError>,
    ) -> Result<T, HistoryError> {
        self.run(model, calls).map_err(|error| self.explain(&error))
    }

    /// Opens a session unless one is open, and checks that the server counts time as the source does.
    pub fn connect(&mut self, model: Model) -> Result<(), HistoryError> {
        let actual = self.ask(model, async |session| Ok(session.precision))?;
        let assumed = self.access.precision;
        if actual != assumed {
            return Err(HistoryError::lasting(format!(
                "{} counts time in {actual}, and the source in {assumed}; set `precision`, and check `address`",
                self.access.server.address
            )));
        }
        Ok(())
    }

    /// Turns an error into one for the operator, which names the server and says whether it may pass.
    pub fn explain(&self, error: &IotdbError) -> HistoryError {
        let message = format!("{}: {error}", self.access.server.address);
        let needs_an_operator = match error {
            IotdbError::Network(_) => false,
            IotdbError::Failed(all) => all.iter().any(|status| status.is_about_the_login()),
            IotdbError::RequestTooLong(_) | IotdbError::ReplyTooLong | IotdbError::Protocol(_) => true,
        };
        HistoryError { message, may_pass: !needs_an_operator }
    }
}
