//! The endpoints.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use hetr_runtime::Error;
use hetr_runtime::internal::errors;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::TIMEOUT;
use super::access::Access;
use super::metrics::{self, Metrics};
use super::refusal::Refusal;
use crate::Engine;
use crate::openai::{Endpoint, Exchange, now};

const MAX_BODY_BYTES: usize = 4 << 20;
/// The requests that may be read and checked at once, which bounds the memory for bodies.
const MAX_ARRIVING: usize = 256;

struct Service {
    engine: Arc<Engine>,
    name: String,
    started: u64,
    access: Access,
    arriving: Arc<Semaphore>,
    metrics: Metrics,
}

type Shared = State<Arc<Service>>;
type Outcome<T> = Result<T, Refusal>;

pub fn router(engine: Arc<Engine>, name: &str, access: Access) -> Router {
    let (cors, arriving) = (access.cors(), Arc::new(Semaphore::new(MAX_ARRIVING)));
    let (name, metrics) = (name.into(), Metrics::new());
    let service = Arc::new(Service { engine, name, started: now(), access, arriving, metrics });
    let endpoint =
        |endpoint| post(move |State(service), request| answer(service, endpoint, request));
    let paths =
        "the server has /v1/chat/completions, /v1/completions, /v1/models, /health and /metrics";
    Router::new()
        .route("/v1/chat/completions", endpoint(Endpoint::Chat))
        .route("/v1/completions", endpoint(Endpoint::Completion))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(metrics_text))
        .fallback(async move || Refusal::new(StatusCode::NOT_FOUND, "unknown_url", paths))
        .method_not_allowed_fallback(async || {
            Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "invalid_method",
                "this path takes another method",
            )
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(service.clone(), guard))
        .layer(cors)
        .with_state(service)
}

async fn guard(State(service): Shared, request: Request, next: Next) -> Response {
    let response = match service.access.check(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    service.metrics.count(response.status());
    response
}

impl Service {
    fn check_name(&self, name: &str) -> Outcome<()> {
        if name == self.name {
            return Ok(());
        }
        let message = format!("there is no model {name:.100?}; this server has {:?}", self.name);
        let mut refusal = Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message);
        refusal.param = Some("model".into());
        Err(refusal)
    }

    fn describe(&self) -> Value {
        json!({
            "id": self.name,
            "object": "model",
            "created": self.started,
            "owned_by": "hetr",
            "max_model_len": self.engine.model().context,
        })
    }

    fn start(&self, endpoint: Endpoint, bytes: &[u8]) -> Outcome<Exchange> {
        // Some editors save a file with a byte order mark.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let body: Value = serde_json::from_slice(bytes).map_err(|error| {
            Refusal::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body is not JSON: {error}"),
            )
        })?;
        body["model"].as_str().map_or(Ok(()), |name| self.check_name(name))?;
        Exchange::start(&self.engine, &self.name, endpoint, body).map_err(|error| {
            let is_too_long = matches!(error, Error::PromptTooLong { .. });
            let mut refusal = Refusal::from(error);
            if is_too_long {
                refusal.param =
                    Some(if endpoint == Endpoint::Chat { "messages" } else { "prompt" }.into());
            }
            refusal
        })
    }
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [service.describe()] }))
}

async fn model(State(service): Shared, Path(name): Path<String>) -> Outcome<Json<Value>> {
    service.check_name(&name).map(|()| Json(service.describe()))
}

async fn health(State(service): Shared) -> Outcome<Json<Value>> {
    service
        .engine
        .status()
        .failure
        .map_or(Ok(Json(json!({ "status": "ok" }))), |failure| Err(failure.into()))
}

async fn metrics_text(State(service): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], service.metrics.text(&service.engine.status()))
}

async fn read_body(request: Request) -> Outcome<Bytes> {
    let too_large = || {
        let message = format!("the body is over the limit of {MAX_BODY_BYTES} bytes");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    if axum::body::HttpBody::size_hint(request.body()).lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(error)) => Err(Refusal::new(StatusCode::BAD_REQUEST, "invalid_body", error)),
        Err(_) => {
            Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body came too slowly"))
        }
    }
}

/// Does long work on another thread than the connections'.
async fn apart<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Outcome<T> {
    Ok(tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::Internal(error.to_string()))?)
}

/// If the client leaves, this or the response is dropped, and so the request ends.
async fn answer(service: Arc<Service>, endpoint: Endpoint, request: Request) -> Outcome<Response> {
    let since = Instant::now();
    let place = service.arriving.clone().try_acquire_owned();
    let place = place.map_err(|_| errors::queue_full(MAX_ARRIVING))?;
    let (bytes, own) = (read_body(request).await?, service.clone());
    let mut exchange = apart(move || (own.start(endpoint, &bytes), place).0).await??;

    // Until the first token, a failure can still have its status.
    let mut piece = exchange.stream.next_async().await.transpose()?;
    service.metrics.first_token.observe(since.elapsed().as_secs_f64());
    if !exchange.is_streamed {
        while piece.is_some() {
            exchange.push(piece);
            piece = exchange.stream.next_async().await.transpose()?;
        }
        return apart(move || Json(exchange.push(None)).into_response()).await;
    }
    let first = exchange.push(piece);
    let later = stream::unfold(Some(exchange), |exchange| async {
        let mut exchange = exchange?;
        Some(match exchange.stream.next_async().await {
            Some(Ok(piece)) => (exchange.push(Some(piece)), Some(exchange)),
            Some(Err(error)) => (Some(Refusal::from(error).body()), None),
            None => (exchange.push(None), None),
        })
    });
    let chunks = stream::iter([first]).chain(later).flat_map(stream::iter);
    let texts = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = texts.map(|text| Ok::<_, Infallible>(Event::default().data(text)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
