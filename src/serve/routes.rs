//! The HTTP routes and their handlers.

use super::{
    ServerSettings,
    anthropic::{self, MessageReply},
    api_request::{ApiRequest, Endpoint},
    compiler::SchemaCompiler,
    embeddings::EmbeddingRequest,
    error::{ApiError, ApiResult},
    guard::Guard,
    monitor::{Monitor, Record},
    openai::CompletionReply,
    page::{CSP, with_page},
    queue::{Permits, RequestQueue, Task},
    reply::{Delivery, Reply, TokenCounts},
    responses::ResponseReply,
    served_model::Models,
};
use crate::{Output, generate::Usage};
use axum::{
    Extension, Json, Router,
    body::{Bytes, HttpBody},
    extract::{DefaultBodyLimit, FromRequest, MatchedPath, Path, Request, State, rejection::PathRejection},
    http::{HeaderMap, HeaderName, Method, StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::{task::spawn_blocking, time::timeout};

const MAX_BODY_BYTES: usize = 4 << 20;

const ENDPOINTS: [(&str, Endpoint); 5] = [
    ("/v1/chat/completions", Endpoint::Chat),
    ("/v1/completions", Endpoint::Completions),
    ("/v1/responses", Endpoint::Responses),
    ("/v1/messages", Endpoint::Messages),
    ("/v1/messages/count_tokens", Endpoint::CountTokens),
];

const ON_EVERY_RESPONSE: [(HeaderName, &str); 3] =
    [(header::CONTENT_SECURITY_POLICY, CSP), (header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")];

struct App {
    models: Models,
    queue: RequestQueue,
    guard: Guard,
    compiler: SchemaCompiler,
    monitor: Arc<Monitor>,
    client_timeout: Duration,
}

type Shared = State<Arc<App>>;
type CallRecord = Extension<Arc<Record>>;

/// The place of the client's API key among the server's.
#[derive(Clone, Copy)]
struct KeyIndex(usize);

pub fn router(models: Models, queue: RequestQueue, settings: &ServerSettings) -> Router {
    let guard = Guard { keys: settings.api_keys.clone(), origins: settings.allowed_origins.clone() };
    let (compiler, monitor) = (SchemaCompiler::new(models.all.len(), guard.keys.len()), Monitor::new(settings.log.clone()));
    let app = Arc::new(App { models, queue, guard, compiler, monitor: monitor.into(), client_timeout: settings.client_timeout });
    let api = ENDPOINTS
        .into_iter()
        .fold(Router::new(), |router, (path, endpoint)| {
            router.route(path, post(move |app, record, key, call| complete(app, record, key, call, endpoint)))
        })
        .route("/v1/embeddings", post(embed))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(app.clone(), require_key));
    with_page(api)
        .route("/health", get(health))
        .fallback(not_found)
        .method_not_allowed_fallback(async || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method"))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), require_own_site))
        .layer(middleware::from_fn_with_state(app.clone(), record_call))
        .with_state(app)
}

async fn not_found(uri: Uri) -> ApiError {
    let message = format!(
        "there is nothing at {}; the API has {}, /v1/embeddings and /v1/models",
        uri.path(),
        ENDPOINTS.map(|(path, _)| path).join(", ")
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn record_call(app: Shared, mut call: Request, next: Next) -> Response {
    let route = call.extensions().get::<MatchedPath>().map_or("-", MatchedPath::as_str);
    let is_anthropic = route.starts_with("/v1/messages") || anthropic::is_client(call.headers());
    let record = Arc::new(Record::new(app.monitor.clone(), call.method().clone(), route));
    call.extensions_mut().insert(record.clone());
    let mut response = next.run(call).await;
    let error = response.extensions_mut().remove::<ApiError>();
    record.set_status(response.status(), error.as_ref());
    if let Some(error) = error.filter(|_| is_anthropic) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = anthropic::error_body(&error).to_string().into();
    }
    response
}

async fn require_own_site(app: Shared, call: Request, next: Next) -> impl IntoResponse {
    let response = match app.guard.check_site(call.headers()) {
        // A browser asks before it sends the key.
        Ok(cors) if call.method() == Method::OPTIONS && !cors.is_empty() => (StatusCode::NO_CONTENT, cors).into_response(),
        Ok(cors) => (cors, next.run(call).await).into_response(),
        Err(refusal) => refusal.into_response(),
    };
    (ON_EVERY_RESPONSE, response)
}

async fn require_key(app: Shared, record: CallRecord, mut call: Request, next: Next) -> ApiResult<Response> {
    let key = app.guard.check_key(call.headers())?;
    if !app.guard.keys.is_empty() {
        record.set_key(key);
    }
    call.extensions_mut().insert(KeyIndex(key));
    Ok(next.run(call).await)
}

async fn complete(
    app: Shared,
    Extension(record): CallRecord,
    Extension(KeyIndex(key)): Extension<KeyIndex>,
    call: Request,
    endpoint: Endpoint,
) -> ApiResult<Response> {
    let (parsed, permit) = parse(&app, call, move |body, models| ApiRequest::parse(endpoint, body, key, models)).await?;
    if endpoint == Endpoint::CountTokens {
        return Ok(Json(json!({"input_tokens": parsed.requests[0].prompt.len()})).into_response());
    }
    record.set_model(&parsed.served.name);
    let mut guides = app.compiler.compile(&parsed, key).await?.into_iter();
    let permits = app.queue.acquire_rest(permit, parsed.requests.len())?;
    let reply: Box<dyn Reply> = match endpoint {
        Endpoint::Chat | Endpoint::Completions => {
            Box::new(CompletionReply::new(endpoint, &parsed, &score(&app, &parsed).await?)?)
        }
        Endpoint::Responses => Box::new(ResponseReply::new(&parsed)),
        Endpoint::Messages | Endpoint::CountTokens => Box::new(MessageReply::new(&parsed)),
    };
    let delivery = Delivery::new(reply, &parsed, record, permits);
    let requests = parsed.requests.into_iter().enumerate().filter(|(_, request)| request.max_tokens != Some(0));
    let tasks = requests.map(|(index, request)| (index, Task::Generate(request.into(), guides.next().map(Box::new))));
    let outputs = app.queue.submit(parsed.served.index, tasks.collect()).await?;
    if parsed.stream { Ok(delivery.stream(outputs)) } else { delivery.whole(outputs).await }
}

/// If the call asks for `echo` with `logprobs`, scores the tokens of each prompt.
async fn score(app: &App, ApiRequest { served, requests, shape, .. }: &ApiRequest) -> ApiResult<Vec<Vec<Output>>> {
    let prompts = requests.iter().step_by(shape.n).filter(|_| shape.logprobs && shape.echo.is_some()).enumerate();
    let mut scores = vec![Vec::new(); prompts.clone().count()];
    let scored = prompts.filter(|(_, request)| request.prompt.len() > 1);
    let tasks = Vec::from_iter(scored.map(|(index, request)| (index, Task::Score(request.prompt.clone(), request.top_logprobs))));
    let mut outputs = app.queue.submit(served.index, tasks).await?;
    while let Some((index, output)) = outputs.next().await? {
        scores[index].push(output);
    }
    Ok(scores)
}

async fn embed(app: Shared, Extension(record): CallRecord, call: Request) -> ApiResult<impl IntoResponse> {
    let (parsed, _permit) = parse(&app, call, EmbeddingRequest::parse).await?;
    record.set_model(&parsed.served.name);
    record.count(TokenCounts { prompt: parsed.tokens(), ..TokenCounts::default() });
    Ok(Json(parsed.run(&app.queue).await?))
}

/// Reads a call's body, takes its first permit, and parses it on one of the tokenizers' threads.
async fn parse<T: Send + 'static>(
    app: &Arc<App>,
    call: Request,
    parse: impl FnOnce(&[u8], &Models) -> ApiResult<T> + Send + 'static,
) -> ApiResult<(T, Permits)> {
    let body = read_body(call, app.client_timeout).await?;
    let (app, permit) = (app.clone(), app.queue.acquire_permit()?);
    // The permit moves into the task, since tokenizing goes on even if the client hangs up.
    spawn_blocking(move || parse(&body, &app.models).map(|parsed| (parsed, permit))).await.map_err(ApiError::internal)?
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

/// Anthropic's API has no embeddings, and its clients know no model of that type.
async fn list_models(app: Shared, headers: HeaderMap) -> Json<Value> {
    let listed = app.models.all.iter().filter(|served| served.embedding.is_none() || !anthropic::is_client(&headers));
    Json(json!({"object": "list", "data": Vec::from_iter(listed.map(|served| served.describe())), "has_more": false}))
}

async fn model(app: Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    let Path(name) = name.map_err(ApiError::bad_request)?;
    Ok(Json(app.models.find(&name)?.describe()))
}

/// It answers even after the engines have failed, since the counts of errors matter most then.
async fn metrics(app: Shared) -> ApiResult<impl IntoResponse> {
    let text = app.monitor.encode(&app.models, &app.queue.status().unwrap_or_default()).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

/// A health check needs no key, but without one it learns nothing of the load.
async fn health(app: Shared, headers: HeaderMap) -> ApiResult<Json<Value>> {
    let usages = app.queue.status()?;
    if app.guard.check_key(&headers).is_err() {
        return Ok(Json(json!({"status": "ok"})));
    }
    let sum = |count: fn(&Usage) -> usize| usages.iter().map(count).sum::<usize>();
    Ok(Json(json!({
        "status": "ok",
        "running": sum(|usage| usage.running),
        "waiting": sum(|usage| usage.waiting),
        "held_pages": sum(|usage| usage.held_pages),
        "cached_pages": sum(|usage| usage.cached_pages),
        "pages": sum(|usage| usage.pages),
    })))
}
