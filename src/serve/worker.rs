//! The engine's loop, and the desk where connections hand it their work.

use super::error::{ApiError, ApiResult};
use crate::{
    Engine, Output, Request,
    generate::{Failure, Guide, RequestId, Usage},
};
use anyhow::{Result, anyhow};
use axum::http::StatusCode;
use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch},
    time::timeout,
};

/// How long new requests may hold up the next step.
const ADMISSION: Duration = Duration::from_millis(5);

/// A token, and the index of the choice that it belongs to.
pub type Piece = (usize, Output);

/// What the engine holds, or why it died.
type Status = ApiResult<Usage>;

/// The room for some answers, which is free again when this is dropped.
pub type Places = OwnedSemaphorePermit;

/// The engine never waits for a client. What piles up for a slow one is no more than its answers, which hold their places.
type Outbox = mpsc::UnboundedSender<ApiResult<Piece>>;

struct Job {
    choice: usize,
    request: Request,
    guide: Option<Guide>,
    accepted: oneshot::Sender<ApiResult<()>>,
    outbox: Outbox,
}

pub fn pair(usage: Usage, places: usize) -> (Desk, Worker) {
    let ((jobs, inbox), status) = (mpsc::unbounded_channel(), watch::Sender::new(Ok(usage)));
    let desk = Desk { jobs, status: status.clone(), places, free: Arc::new(Semaphore::new(places)) };
    (desk, Worker { inbox, status, clients: HashMap::new() })
}

#[derive(Clone)]
pub struct Desk {
    jobs: mpsc::UnboundedSender<Job>,
    status: watch::Sender<Status>,
    places: usize,
    free: Arc<Semaphore>,
}

impl Desk {
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// The place of a call's first answer.
    pub fn enter(&self) -> ApiResult<Places> {
        self.reserve(1)
    }

    /// Returns once the engine has accepted all of `requests`. If it refuses one, the others are cancelled.
    /// Under a schema, each has one of the `guides`.
    pub async fn submit(&self, requests: Vec<Request>, guides: Vec<Guide>, mut places: Places) -> ApiResult<Answers> {
        let unfinished = requests.len();
        if unfinished > self.places {
            return Err(ApiError::invalid("n", format!("{unfinished} answers can never fit in {} places", self.places)));
        }
        places.merge(self.reserve(unfinished - 1)?);
        let (outbox, pieces) = mpsc::unbounded_channel();
        let mut guides = guides.into_iter();
        let verdicts = requests.into_iter().enumerate().map(|(choice, request)| {
            let (accepted, verdict) = oneshot::channel();
            // A dead engine drops the job, which the verdict then shows.
            let _ = self.jobs.send(Job { choice, request, guide: guides.next(), accepted, outbox: outbox.clone() });
            verdict
        });
        for verdict in Vec::from_iter(verdicts) {
            verdict.await.map_err(|_| self.cause_of_death())??;
        }
        Ok(Answers { pieces, unfinished, desk: self.clone(), _places: places })
    }

    /// Returns once the engine has had no work for this long.
    pub async fn idle_for(&self, time: Duration) {
        let busy = |status: &Status| status.as_ref().is_ok_and(|usage| usage.running + usage.waiting > 0);
        let mut status = self.status.subscribe();
        while timeout(time, status.wait_for(busy)).await.is_ok() {
            let _ = status.wait_for(|status| !busy(status)).await;
        }
    }

    fn reserve(&self, count: usize) -> ApiResult<Places> {
        self.free.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!("the queue is full: the server has room for {} answers; try again soon", self.places);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("queue_full")
        })
    }

    fn cause_of_death(&self) -> ApiError {
        self.status().err().unwrap_or_else(|| ApiError::internal("the engine has stopped"))
    }
}

/// The tokens of one call. Dropping it cancels the rest.
pub struct Answers {
    pieces: mpsc::UnboundedReceiver<ApiResult<Piece>>,
    unfinished: usize,
    desk: Desk,
    _places: Places,
}

impl Answers {
    /// `None` once every choice is finished.
    pub async fn next(&mut self) -> ApiResult<Option<Piece>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (choice, output) = self.pieces.recv().await.ok_or_else(|| self.desk.cause_of_death())??;
        self.unfinished -= usize::from(output.finish.is_some());
        Ok(Some((choice, output)))
    }
}

pub struct Worker {
    inbox: mpsc::UnboundedReceiver<Job>,
    status: watch::Sender<Status>,
    /// Each request in the engine, with the choice that it is.
    clients: HashMap<RequestId, (usize, Outbox)>,
}

impl Worker {
    /// Works until every desk is gone, or the engine dies.
    pub fn run(mut self, engine: &mut Engine) -> Result<()> {
        let worked = panic::catch_unwind(AssertUnwindSafe(|| self.work(engine))).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        worked.map_err(|error| error.context("the engine has stopped")).inspect_err(|error| {
            let _ = self.status.send_replace(Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error)));
        })
    }

    fn work(&mut self, engine: &mut Engine) -> Result<()> {
        loop {
            let start = Instant::now();
            while start.elapsed() < ADMISSION
                && let Ok(job) = self.inbox.try_recv()
            {
                self.admit(engine, job);
            }
            self.clients.extract_if(|_, (_, outbox)| outbox.is_closed()).for_each(|(id, _)| engine.cancel(id));
            let _ = self.status.send_replace(Ok(engine.usage()));
            if self.clients.is_empty() {
                let Some(job) = self.inbox.blocking_recv() else { return Ok(()) };
                self.admit(engine, job);
            } else {
                engine.step()?.into_iter().for_each(|result| self.deliver(result));
            }
        }
    }

    fn admit(&mut self, engine: &mut Engine, Job { choice, request, guide, accepted, outbox }: Job) {
        if !outbox.is_closed() {
            let verdict = engine.add_guided(request, guide).map(|id| drop(self.clients.insert(id, (choice, outbox))));
            let _ = accepted.send(verdict.map_err(ApiError::bad_request));
        }
    }

    fn deliver(&mut self, result: Result<Output, Failure>) {
        let (id, last) = result.as_ref().map_or_else(|failure| (failure.request, true), |ok| (ok.request, ok.finish.is_some()));
        if let Some((choice, outbox)) = self.clients.get(&id) {
            let _ = outbox.send(result.map(|output| (*choice, output)).map_err(|failure| ApiError::internal(failure.error)));
        }
        if last {
            self.clients.remove(&id);
        }
    }
}
