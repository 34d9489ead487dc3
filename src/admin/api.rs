//! The routes under `/api/v1`. `control` checks the privileges.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{Modify, OpenApi};

use super::listener::Peer;
use super::login::Logins;
use crate::control::wire::{
    Acknowledgement, BackfillRequest, Chosen, GapList, History, Letter, LetterList, LetterPage, Line,
    Problem, ReplayRequest, Reply, Settled, SqlRequest, Status, TraceRequest,
};
use crate::control::{Answer, Caller, Control, Job, Lines, Refusal};
use crate::engine::STACK_LEN;

/// The most requests that are worked on at once, each on a thread of its own.
const MAX_THREADS: usize = 128;
/// The content type of a streamed answer, which has one JSON value a line.
pub const LINES_TYPE: &str = "application/x-ndjson";
const MAX_BODY_LEN: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// The result of a handler. A refusal becomes an error response.
type Answered<T = Response> = Result<T, Refusal>;

// The OpenAPI description of the routes.
#[derive(OpenApi)]
#[openapi(
    info(title = "afterwrite", description = "Manages a running afterwrite. With no users configured, it needs no login and answers only on loopback."),
    servers((url = "/api/v1")),
    paths(status, history, acknowledge, trace, sql, list_letters, show_letter, resend_letters, drop_letters, replay, backfill, gaps, description),
    modifiers(&LoginSchemes),
    security(("password" = []), ("token" = []))
)]
struct Description;

/// Adds the two ways to log in to the OpenAPI description.
struct LoginSchemes;

impl Modify for LoginSchemes {
    fn modify(&self, api: &mut utoipa::openapi::OpenApi) {
        let schemes = [("password", HttpAuthScheme::Basic), ("token", HttpAuthScheme::Bearer)];
        let schemes = schemes.map(|(name, scheme)| (name, SecurityScheme::Http(Http::new(scheme))));
        api.components.get_or_insert_default().add_security_schemes_from_iter(schemes);
    }
}

pub(super) fn routes(control: &Control) -> Router {
    Router::new()
        .route("/status", get(status))
        .route("/history", get(history))
        .route("/acknowledge", post(acknowledge))
        .route("/trace", post(trace))
        .route("/sql", post(sql))
        .route("/dead-letters", get(list_letters))
        .route("/dead-letters/{id}", get(show_letter))
        .route("/dead-letters/resend", post(resend_letters))
        .route("/dead-letters/drop", post(drop_letters))
        .route("/replay", post(replay))
        .route("/backfill", post(backfill))
        .route("/gaps", get(gaps))
        .route("/openapi.json", get(description))
        .fallback(async || {
            Refusal::new(StatusCode::NOT_FOUND, "there is no such route; /api/v1/openapi.json lists them")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_LEN))
        .layer(middleware::from_fn_with_state((control.clone(), Arc::new(Logins::new())), authenticate))
        .with_state(control.clone())
}

/// Middleware that identifies the caller, or refuses the request. Handlers get the [`Caller`] as an
/// extension.
async fn authenticate(
    State((control, logins)): State<(Control, Arc<Logins>)>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Answered {
    let caller = logins.caller(&control.config(), peer, request.headers()).await?;
    request.extensions_mut().insert(caller);
    let response = next.run(request).await;
    Ok(([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response).into_response())
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(Problem { error: self.message, at: self.at })).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(
                WWW_AUTHENTICATE,
                HeaderValue::from_static("Basic realm=\"afterwrite\", charset=\"UTF-8\""),
            );
        }
        response
    }
}

/// A request's body of JSON. The request must declare that content type, which keeps out the forms of a web
/// page.
struct JsonBody<T>(T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Answered<Self> {
        match tokio::time::timeout(BODY_TIMEOUT, Json::from_request(request, state)).await {
            Ok(Ok(Json(body))) => Ok(Self(body)),
            Ok(Err(JsonRejection::BytesRejection(cause))) => {
                Err(Refusal::new(cause.status(), "cannot read the body, which has at most 1 MiB"))
            }
            // The library's words can quote a value, which may be a statement with a password.
            Ok(Err(JsonRejection::JsonDataError(_))) => {
                Err(Refusal::bad("the body's keys or values are not as /api/v1/openapi.json describes them"))
            }
            Ok(Err(cause)) => Err(Refusal::new(cause.status(), cause.body_text())),
            Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took too long")),
        }
    }
}

/// Runs `work` on a thread of its own, and waits for its result. The work goes on to its end even if the
/// caller hangs up.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Answered<T> + Send + 'static) -> Answered<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    on_own_thread(move || drop(done.send(work())))?;
    outcome.await.map_err(anyhow::Error::from)?
}

/// Starts a thread for `work`, or refuses if too many are running. Requests can outlast their connections, so
/// their threads have a limit of their own.
fn on_own_thread(work: impl FnOnce() + Send + 'static) -> Answered<()> {
    static THREADS: Semaphore = Semaphore::const_new(MAX_THREADS);
    let permit = THREADS.try_acquire().map_err(|_| {
        Refusal::busy(format!("{MAX_THREADS} requests are being answered, which is the most"))
    })?;
    let runtime = Handle::current();
    let spawned = std::thread::Builder::new().name("api".into()).stack_size(STACK_LEN).spawn(move || {
        let _permit = permit;
        let _entered = runtime.enter();
        work();
    });
    spawned.map(drop).map_err(|cause| Refusal::busy(format!("cannot start a thread: {cause}")))
}

/// Runs a job on a thread of its own, and answers with its lines as they come. Dropping the body cancels the
/// job.
fn streamed(job: Job) -> Answered {
    let (sender, chunks) = mpsc::channel(2);
    let cancelled = CancellationToken::new();
    let cancel_on_drop = cancelled.clone().drop_guard();
    on_own_thread(move || Lines::run(job, sender, cancelled))?;
    let body = futures_util::stream::unfold((chunks, cancel_on_drop), async |(mut chunks, guard)| {
        Some((Ok::<_, Infallible>(chunks.recv().await?), (chunks, guard)))
    });
    Ok(([(CONTENT_TYPE, LINES_TYPE)], Body::from_stream(body)).into_response())
}

/// Show the health of sources, triggers and sinks
#[utoipa::path(get, path = "/status", responses(
    (status = 200, description = "As far as the caller may see it", body = Status),
    (status = "default", description = "Refused", body = Problem),
))]
async fn status(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
) -> Answered<Json<Status>> {
    blocking(move || Ok(control.status(&caller))).await.map(Json)
}

/// Show the rates and lags of the last hour
#[utoipa::path(get, path = "/history", responses(
    (status = 200, description = "For the parts that the status shows", body = History),
    (status = "default", description = "Refused", body = Problem),
))]
async fn history(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
) -> Answered<Json<History>> {
    blocking(move || Ok(control.history(&caller))).await.map(Json)
}

/// Take a loss off the status
#[utoipa::path(post, path = "/acknowledge", request_body = Acknowledgement, responses(
    (status = 200, description = "Done", body = Reply),
    (status = "default", description = "Refused", body = Problem),
))]
async fn acknowledge(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<Acknowledgement>,
) -> Answered<Json<Reply>> {
    blocking(move || control.acknowledge(&caller, &request)).await.map(Json)
}

/// Follow the points of a path, step by step
///
/// Without `from`, it goes on until the caller hangs up.
#[utoipa::path(post, path = "/trace", request_body = TraceRequest, responses(
    (status = 200, description = "Lines of JSON", body = Line, content_type = "application/x-ndjson"),
    (status = "default", description = "Refused", body = Problem),
))]
async fn trace(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<TraceRequest>,
) -> Answered {
    streamed(blocking(move || control.trace(&caller, request)).await?)
}

/// Run a statement
///
/// SELECT answers with lines of JSON, until its LIMIT or until the caller hangs up.
#[utoipa::path(post, path = "/sql", request_body = SqlRequest, responses(
    (status = 200, description = "Done", content((Reply = "application/json"), (Line = "application/x-ndjson"))),
    (status = "default", description = "Refused", body = Problem),
))]
async fn sql(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<SqlRequest>,
) -> Answered {
    match blocking(move || control.execute(&caller, &request.sql)).await? {
        Answer::Reply(reply) => Ok(Json(reply).into_response()),
        Answer::Lines(job) => streamed(job),
    }
}

/// List dead letters
#[utoipa::path(get, path = "/dead-letters", params(LetterPage), responses(
    (status = 200, description = "One page", body = LetterList),
    (status = "default", description = "Refused", body = Problem),
))]
async fn list_letters(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    page: Result<Query<LetterPage>, QueryRejection>,
) -> Answered<Json<LetterList>> {
    let Query(page) = page.map_err(|cause| Refusal::bad(cause.body_text()))?;
    blocking(move || control.list_letters(&caller, &page)).await.map(Json)
}

/// Show a dead letter with its payload
#[utoipa::path(get, path = "/dead-letters/{id}", params(("id" = u64, Path)), responses(
    (status = 200, description = "The letter", body = Letter),
    (status = "default", description = "Refused", body = Problem),
))]
async fn show_letter(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<u64>, PathRejection>,
) -> Answered<Json<Letter>> {
    let Path(id) = id.map_err(|_| Refusal::bad("an id is a whole number"))?;
    blocking(move || control.show_letter(&caller, id)).await.map(Json)
}

/// Send dead letters again
///
/// Each goes back to where it failed. One that is refused again is kept.
#[utoipa::path(post, path = "/dead-letters/resend", request_body = Chosen, responses(
    (status = 200, description = "What became of them", body = Settled),
    (status = "default", description = "Refused", body = Problem),
))]
async fn resend_letters(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(chosen): JsonBody<Chosen>,
) -> Answered<Json<Settled>> {
    blocking(move || control.resend_letters(&caller, &chosen)).await.map(Json)
}

/// Drop dead letters
#[utoipa::path(post, path = "/dead-letters/drop", request_body = Chosen, responses(
    (status = 200, description = "How many", body = Settled),
    (status = "default", description = "Refused", body = Problem),
))]
async fn drop_letters(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(chosen): JsonBody<Chosen>,
) -> Answered<Json<Settled>> {
    blocking(move || control.drop_letters(&caller, &chosen)).await.map(Json)
}

/// Send a trigger's past again
///
/// Hanging up cancels it.
#[utoipa::path(post, path = "/replay", request_body = ReplayRequest, responses(
    (status = 200, description = "Lines of JSON", body = Line, content_type = "application/x-ndjson"),
    (status = "default", description = "Refused", body = Problem),
))]
async fn replay(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<ReplayRequest>,
) -> Answered {
    streamed(blocking(move || control.replay(&caller, request)).await?)
}

/// Send a trigger the past that the database holds
///
/// It goes on if the caller hangs up, and after a restart. A request with only the trigger shows one that is running.
#[utoipa::path(post, path = "/backfill", request_body = BackfillRequest, responses(
    (status = 200, description = "Lines of JSON", body = Line, content_type = "application/x-ndjson"),
    (status = "default", description = "Refused", body = Problem),
))]
async fn backfill(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<BackfillRequest>,
) -> Answered {
    streamed(blocking(move || control.backfill(&caller, request)).await?)
}

/// List the gaps in IoTDB's log
#[utoipa::path(get, path = "/gaps", responses(
    (status = 200, description = "Open and healed", body = GapList),
    (status = "default", description = "Refused", body = Problem),
))]
async fn gaps(
    State(control): State<Control>,
    Extension(caller): Extension<Caller>,
) -> Answered<Json<GapList>> {
    blocking(move || control.gaps(&caller)).await.map(Json)
}

/// This description
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI 3.1")))]
async fn description() -> Json<utoipa::openapi::OpenApi> {
    Json(Description::openapi())
}
