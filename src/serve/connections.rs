//! Accepts connections, and gives up on those that stall.

use super::queue::RequestQueue;
use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::SockRef;
use std::{io, net::SocketAddr, pin::pin, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    select,
    sync::watch,
    task::JoinSet,
    time::timeout,
};
use tokio_io_timeout::TimeoutStream;

/// Further connections wait in the system's backlog.
const MAX_CONNECTIONS: usize = 1024;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// When a connection closes, a client that is silent for this long has no more to send.
const LINGER: Duration = Duration::from_millis(250);

/// The standard library's backlog is 128. In a larger burst, each client past those would wait a second and try again.
pub fn listen(addresses: &[SocketAddr]) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(addresses)?;
    SockRef::from(&listener).listen(MAX_CONNECTIONS as i32).map(|()| listener)
}

/// Returns once `stopping` is true and the answers in flight are delivered.
pub async fn serve(
    listener: std::net::TcpListener,
    router: Router,
    client_timeout: Duration,
    mut stopping: watch::Receiver<bool>,
    queue: &RequestQueue,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (mut listener, mut connections) = (TcpListener::from_std(listener)?, JoinSet::new());
    loop {
        select! {
            (stream, _) = Listener::accept(&mut listener), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(serve_connection(stream, router.clone(), client_timeout, stopping.clone()));
            }
            Some(_) = connections.join_next() => {}
            () = stopped(&mut stopping) => break,
        }
    }
    drop(listener);
    // A client that reads a byte now and then never times out, so the wait also ends once the engine has been idle that long.
    select! {
        _ = connections.join_all() => {}
        () = queue.idle_for(client_timeout) => {}
    }
    Ok(())
}

async fn serve_connection(stream: TcpStream, router: Router, client_timeout: Duration, mut stopping: watch::Receiver<bool>) {
    // Each token leaves at once. If the socket is dead already, the first read says so.
    let _ = stream.set_nodelay(true);
    let mut stream = pin!(TimeoutStream::new(stream));
    stream.as_mut().set_write_timeout_pinned(Some(client_timeout));
    {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(MAX_HEADER_BYTES);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream.as_mut()), TowerToHyperService::new(router)));
        select! {
            _ = connection.as_mut() => {}
            () = stopped(&mut stopping) => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    // Closing on a client that is still sending would reset the connection, and lose the error that it was given.
    stream.as_mut().set_read_timeout_pinned(Some(LINGER));
    let _ = timeout(client_timeout, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

async fn stopped(stopping: &mut watch::Receiver<bool>) {
    let _ = stopping.wait_for(|&stopping| stopping).await;
}
