//! The sessions of one sink, in a pool for each data model.

use deadpool::managed::{Manager, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};

use crate::net::iotdb::{IotdbError, Model, Server, Session};
use crate::setting::Invalid;

/// Opens the sessions of one data model.
pub struct Sessions {
    server: Server,
    model: Model,
}

impl Manager for Sessions {
    type Type = Session;
    type Error = IotdbError;

    async fn create(&self) -> Result<Session, IotdbError> {
        Session::open(&self.server, self.model).await
    }

    async fn recycle(&self, session: &mut Session, _: &Metrics) -> RecycleResult<IotdbError> {
        if session.is_broken() { Err(RecycleError::message("a call has broken off")) } else { Ok(()) }
    }
}

/// One sink's sessions for both data models. A send must hold only one session at a time, or it could wait
/// for itself.
pub struct SessionPool {
    pub server: Server,
    tree: Pool<Sessions>,
    table: Pool<Sessions>,
}

impl SessionPool {
    pub fn new(server: Server, size: usize) -> Result<Self, Invalid> {
        let pool = |model| {
            let pool = Pool::builder(Sessions { server: server.clone(), model }).max_size(size).build();
            pool.map_err(|cause| Invalid::new("pool_size", cause))
        };
        Ok(Self { tree: pool(Model::Tree)?, table: pool(Model::Table)?, server })
    }

    pub async fn get(&self, model: Model) -> Result<Object<Sessions>, IotdbError> {
        let pool = if model == Model::Tree { &self.tree } else { &self.table };
        pool.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            other => IotdbError::Network(other.to_string()),
        })
    }

    pub fn has_idle(&self) -> bool {
        self.tree.status().available + self.table.status().available > 0
    }

    /// Closes the sessions that are idle.
    pub fn clear(&self) {
        self.tree.retain(|_, _| false);
        self.table.retain(|_, _| false);
    }
}
