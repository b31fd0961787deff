//! The HTTP routes and their handlers.

use super::{
    ServerSettings,
    api_request::{ApiRequest, Endpoint},
    compiler::SchemaCompiler,
    error::{ApiError, ApiResult},
    guard::Guard,
    queue::RequestQueue,
    reply::Reply,
    served_model::ServedModel,
};
use axum::{
    Json, Router,
    body::{Bytes, HttpBody},
    extract::{DefaultBodyLimit, FromRequest, Path, Request, State, rejection::PathRejection},
    http::{HeaderMap, HeaderName, StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::{task::spawn_blocking, time::timeout};

const MAX_BODY_BYTES: usize = 4 << 20;

/// The page's files: path, type and text.
const ASSETS: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("../../assets/index.html")),
    ("/chat.css", "text/css; charset=utf-8", include_str!("../../assets/chat.css")),
    ("/chat.js", "text/javascript; charset=utf-8", include_str!("../../assets/chat.js")),
    ("/icon.svg", "image/svg+xml", include_str!("../../assets/icon.svg")),
];

/// The page loads only its own files, cannot be framed, and cannot turn a string into markup.
const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const ON_EVERY_RESPONSE: [(HeaderName, &str); 3] =
    [(header::CONTENT_SECURITY_POLICY, CSP), (header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")];

struct App {
    served: Arc<ServedModel>,
    queue: RequestQueue,
    guard: Guard,
    compiler: SchemaCompiler,
    client_timeout: Duration,
}

type Shared = State<Arc<App>>;

pub fn router(served: Arc<ServedModel>, queue: RequestQueue, settings: &ServerSettings) -> Router {
    let (guard, compiler) =
        (Guard { keys: settings.api_keys.clone() }, SchemaCompiler::new(served.clone(), settings.api_keys.len()));
    let app = Arc::new(App { served, queue, guard, compiler, client_timeout: settings.client_timeout });
    let api = Router::new()
        .route("/v1/chat/completions", post(|app, call| complete(app, call, Endpoint::Chat)))
        .route("/v1/completions", post(|app, call| complete(app, call, Endpoint::Completions)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route_layer(middleware::from_fn_with_state(app.clone(), require_key));
    ASSETS
        .into_iter()
        .fold(api, |router, (path, kind, text)| router.route(path, get(([(header::CONTENT_TYPE, kind)], text))))
        .route("/health", get(health))
        .fallback(not_found)
        .method_not_allowed_fallback(async || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method"))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), require_own_site))
        .with_state(app)
}

async fn not_found(uri: Uri) -> ApiError {
    let message = format!("there is nothing at {}; the API has /v1/chat/completions, /v1/completions and /v1/models", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn require_own_site(app: Shared, call: Request, next: Next) -> ApiResult<impl IntoResponse> {
    app.guard.check_site(call.headers())?;
    Ok((ON_EVERY_RESPONSE, next.run(call).await))
}

async fn require_key(app: Shared, call: Request, next: Next) -> ApiResult<Response> {
    app.guard.check_key(call.headers())?;
    Ok(next.run(call).await)
}

async fn complete(app: Shared, call: Request, endpoint: Endpoint) -> ApiResult<Response> {
    let key = app.guard.check_key(call.headers())?;
    let body = read_body(call, app.client_timeout).await?;
    let (served, permit) = (app.served.clone(), app.queue.acquire_permit()?);
    // The permit moves into the task, since tokenizing goes on even if the client hangs up.
    let reading = spawn_blocking(move || ApiRequest::parse(endpoint, &body, key, &served).map(|parsed| (parsed, permit)));
    let (parsed, permit) = reading.await.map_err(ApiError::internal)??;
    let reply = Reply::new(endpoint, &parsed, app.served.clone());
    let guides = app.compiler.compile(&parsed, key).await?;
    let outputs = app.queue.submit(parsed.requests, guides, permit).await?;
    if parsed.stream { Ok(reply.stream(outputs)) } else { reply.whole(outputs).await }
}

async fn read_body(call: Request, client_timeout: Duration) -> ApiResult<Bytes> {
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has more than {MAX_BODY_BYTES} bytes"));
    if call.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match timeout(client_timeout, Bytes::from_request(call, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(refusal)) => Err(ApiError::bad_request(refusal)),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {client_timeout:?}"))),
    }
}

fn describe(ServedModel { name, created, context, .. }: &ServedModel) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "shadelm", "context_length": context})
}

async fn models(app: Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe(&app.served)]}))
}

async fn model(app: Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    let Path(name) = name.map_err(ApiError::bad_request)?;
    if name != app.served.name {
        return Err(ApiError::new(StatusCode::NOT_FOUND, format!("there is no model `{name}`")).coded("model_not_found"));
    }
    Ok(Json(describe(&app.served)))
}

/// A health check needs no key, but without one it learns nothing of the load.
async fn health(app: Shared, headers: HeaderMap) -> ApiResult<Json<Value>> {
    let usage = app.queue.status()?;
    if app.guard.check_key(&headers).is_err() {
        return Ok(Json(json!({"status": "ok"})));
    }
    Ok(Json(json!({
        "status": "ok",
        "running": usage.running,
        "waiting": usage.waiting,
        "held_pages": usage.held_pages,
        "cached_pages": usage.cached_pages,
        "pages": usage.pages,
    })))
}
