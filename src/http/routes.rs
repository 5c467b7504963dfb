//! What each route answers.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, Uri, header},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use tokio::sync::Mutex;
use tower_http::{CompressionLevel, compression::CompressionLayer};

use crate::{
    model::{ParseError, Policy, Snapshot},
    render::{json, metrics, page, pick},
    sampler::Sampler,
    select::{self, Wanted},
};

/// They never depend on a GPU: a broken card must not get its reporter restarted.
pub const PROBES: [&str; 2] = ["/-/healthy", "/-/ready"];

struct App {
    sampler: Sampler,
    host: String,
    /// The last exposition, for the scrapes that share its snapshot.
    rendered: Mutex<(Weak<Snapshot>, Bytes)>,
}

type Reply = Result<Response, Response>;

pub fn router(sampler: Sampler, host: String) -> Router {
    Router::new()
        .route("/", get(draw))
        .route("/metrics", get(scrape))
        .route("/api/v1/snapshot", get(snapshot))
        .route("/api/v1/pick", get(advise))
        .route(PROBES[0], get(async || "ok\n"))
        .route(PROBES[1], get(async || "ok\n"))
        .fallback(async |uri: Uri| error(uri.path(), StatusCode::NOT_FOUND, "no such route"))
        .method_not_allowed_fallback(async |uri: Uri| {
            error(
                uri.path(),
                StatusCode::METHOD_NOT_ALLOWED,
                "only GET and HEAD are served",
            )
        })
        .layer(CompressionLayer::new().quality(CompressionLevel::Fastest))
        .with_state(Arc::new(App {
            sampler,
            host,
            rendered: Mutex::default(),
        }))
}

/// JSON under `/api`, and plain text elsewhere.
pub fn error(path: &str, status: StatusCode, message: &str) -> Response {
    if path.starts_with("/api/") {
        return as_json(status, json::error(message, None));
    }
    (
        status,
        [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")],
        format!("{message}\n"),
    )
        .into_response()
}

fn as_json(status: StatusCode, document: String) -> Response {
    (
        status,
        [(header::CONTENT_TYPE, "application/json")],
        document,
    )
        .into_response()
}

fn parameter<T>(
    uri: &Uri,
    name: &str,
    parse: impl Fn(&str) -> Result<T, ParseError>,
) -> Result<Option<T>, Box<Response>> {
    let bad = |cause: &dyn ToString| {
        Box::new(error(
            uri.path(),
            StatusCode::BAD_REQUEST,
            &format!("{name}: {}", cause.to_string()),
        ))
    };
    let Query(pairs): Query<Vec<(String, String)>> =
        Query::try_from_uri(uri).map_err(|cause| bad(&cause))?;
    match pairs
        .iter()
        .filter(|(key, _)| key == name)
        .collect::<Vec<_>>()[..]
    {
        [] => Ok(None),
        [(_, value)] => parse(value).map(Some).map_err(|cause| bad(&cause)),
        _ => Err(bad(&"given more than once")),
    }
}

/// The scraper's timeout, less some time for the reply to reach it.
fn patience(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers
        .get("x-prometheus-scrape-timeout-seconds")?
        .to_str()
        .ok()?
        .trim()
        .parse()
        .ok()?;
    let timeout = Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|timeout| !timeout.is_zero())?;
    Some(timeout - (timeout / 4).min(Duration::from_millis(500)))
}

impl App {
    /// Another threshold judges the same sample again; it never asks the driver.
    async fn snapshot(&self, uri: &Uri, headers: &HeaderMap) -> Result<Arc<Snapshot>, Response> {
        let threshold = parameter(uri, "free_threshold", str::parse).map_err(|refusal| *refusal)?;
        let snapshot = self.sampler.snapshot(patience(headers)).await;
        Ok(match threshold {
            Some(threshold) => self.sampler.assess(
                snapshot.sample.clone(),
                Policy {
                    threshold,
                    ..snapshot.policy.clone()
                },
            ),
            None => snapshot,
        })
    }
}

async fn scrape(State(app): State<Arc<App>>, uri: Uri, headers: HeaderMap) -> Reply {
    let snapshot = app.snapshot(&uri, &headers).await?;
    let mut rendered = app.rendered.lock().await;
    if rendered.0.as_ptr() != Arc::as_ptr(&snapshot) {
        *rendered = (Arc::downgrade(&snapshot), metrics::render(&snapshot).into());
    }
    Ok((
        [(header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
        rendered.1.clone(),
    )
        .into_response())
}

async fn draw(State(app): State<Arc<App>>, uri: Uri, headers: HeaderMap) -> Reply {
    let snapshot = app.snapshot(&uri, &headers).await?;
    Ok((
        [(
            header::CONTENT_SECURITY_POLICY,
            page::CONTENT_SECURITY_POLICY,
        )],
        Html(page::render(&snapshot, &app.host)),
    )
        .into_response())
}

async fn snapshot(State(app): State<Arc<App>>, uri: Uri, headers: HeaderMap) -> Reply {
    let snapshot = app.snapshot(&uri, &headers).await?;
    Ok(as_json(StatusCode::OK, json::snapshot(&snapshot)))
}

async fn advise(State(app): State<Arc<App>>, uri: Uri, headers: HeaderMap) -> Reply {
    let gpus = parameter(&uri, "gpus", Wanted::parse_gpus).map_err(|refusal| *refusal)?;
    let min_free_bytes =
        parameter(&uri, "min_free", Wanted::parse_size).map_err(|refusal| *refusal)?;
    let gpus = gpus.ok_or_else(|| {
        error(
            uri.path(),
            StatusCode::BAD_REQUEST,
            "gpus: say how many, as in ?gpus=2",
        )
    })?;
    let wanted = Wanted {
        gpus,
        min_free_bytes: min_free_bytes.unwrap_or(0),
    };
    let snapshot = app.snapshot(&uri, &headers).await?;
    Ok(match select::pick(&snapshot, wanted) {
        Some(selection) => as_json(StatusCode::OK, json::pick(&selection)),
        None => as_json(
            StatusCode::CONFLICT,
            json::error(&pick::shortage(&snapshot, wanted), Some(&snapshot)),
        ),
    })
}
