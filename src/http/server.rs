//! Accepts connections, and leads each request through the gate to its route.

use std::{
    convert::Infallible,
    future::poll_fn,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderValue, Request, header},
    response::Response,
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::{
    connections::{Activity, Connections},
    gate::{Client, Gate},
    routes,
};
use crate::sampler::Sampler;

const MAX_HEADER_BYTES: usize = 16 * 1024;
/// Out of descriptors, `accept` fails at once each time.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

struct Service {
    router: Router,
    gate: Option<Gate>,
}

pub async fn serve(
    mut listeners: Vec<TcpListener>,
    gate: Option<Gate>,
    sampler: Sampler,
    host: String,
) -> Infallible {
    let service = Arc::new(Service {
        router: routes::router(sampler, host),
        gate,
    });
    let (mut connections, mut failing) = (Connections::new(), false);
    loop {
        // A flood at one address must not starve the others.
        listeners.rotate_left(1);
        let ready = |context: &mut Context<'_>| {
            listeners
                .iter()
                .map(|each| each.poll_accept(context))
                .find(Poll::is_ready)
        };
        match poll_fn(|context| ready(context).unwrap_or(Poll::Pending)).await {
            Ok((stream, peer)) => {
                failing = false;
                connections
                    .admit(|activity| connection(service.clone(), stream, peer.ip(), activity))
                    .await;
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!(cause = %error, "cannot accept connections");
                }
                connections.close_longest_waiting();
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn connection(service: Arc<Service>, stream: TcpStream, address: IpAddr, activity: Activity) {
    let tls: Option<Arc<ServerConfig>> = match &service.gate {
        Some(gate) => gate.config().await.tls.clone(),
        None => None,
    };
    let Some(config) = tls.clone() else {
        return requests(
            &service,
            stream,
            &Client {
                address,
                tls,
                has_certificate: false,
            },
            &activity,
        )
        .await;
    };
    // Boxed, so that plain connections do not carry the room for it.
    let secure = async {
        match TlsAcceptor::from(config).accept(stream).await {
            Ok(stream) => {
                let has_certificate = stream.get_ref().1.peer_certificates().is_some();
                requests(
                    &service,
                    stream,
                    &Client {
                        address,
                        tls,
                        has_certificate,
                    },
                    &activity,
                )
                .await;
            }
            Err(error) => tracing::debug!(%address, cause = %error, "TLS handshake failed"),
        }
    };
    Box::pin(secure).await;
}

async fn requests(
    service: &Service,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: &Client,
    activity: &Activity,
) {
    let is_reused = AtomicBool::new(false);
    let handler = service_fn(|request| async {
        // A client that sends many requests at once takes turns with the others.
        if is_reused.swap(true, Ordering::Relaxed) {
            tokio::task::yield_now().await;
        }
        Ok::<_, Infallible>(respond(service, request, client, activity).await)
    });
    let mut http = http1::Builder::new();
    let _ = http
        .max_buf_size(MAX_HEADER_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), handler)
        .await;
}

async fn respond(
    service: &Service,
    request: Request<Incoming>,
    client: &Client,
    activity: &Activity,
) -> Response {
    let path = request.uri().path().to_owned();
    let Some(gate) = &service.gate else {
        return route(service, request, activity).await;
    };
    let config = gate.config().await;
    let admitted = if routes::PROBES.contains(&path.as_str()) {
        Ok(())
    } else {
        gate.admit(&config, client, request.headers()).await
    };
    let mut response = match admitted {
        Ok(()) => route(service, request, activity).await,
        Err(refusal) => refusal.response(&path),
    };
    response.headers_mut().extend(config.headers.clone());
    // A connection must not outlive the certificates that let it in.
    if client.tls.as_ref().map(Arc::as_ptr) != config.tls.as_ref().map(Arc::as_ptr) {
        response
            .headers_mut()
            .insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn route(service: &Service, request: Request<Incoming>, activity: &Activity) -> Response {
    let answer = async {
        let Ok(response) = service.router.clone().oneshot(request).await;
        // Compressed whole, so that a slow reader holds a few kilobytes and not a compressor.
        let (head, body) = response.into_parts();
        Response::from_parts(
            head,
            Body::from(to_bytes(body, usize::MAX).await.unwrap_or_default()),
        )
    };
    activity.answering(answer).await
}
