//! The engine's loop, and the desk where connections hand it their work.

use super::error::{ApiError, ApiResult};
use crate::{
    Engine, Output, Request,
    generate::{Failure, RequestId, Usage},
};
use anyhow::{Result, anyhow};
use axum::http::StatusCode;
use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch},
    time::timeout,
};

/// A token, and the index of the choice that it belongs to.
pub type Piece = (usize, Output);

/// What the engine holds, or why it died.
type Status = ApiResult<Usage>;

/// The room for some answers, which is free again when this is dropped.
pub type Places = OwnedSemaphorePermit;

/// The engine never waits for a client. What piles up for a slow one is no more than its answers, which hold their places.
type Outbox = mpsc::UnboundedSender<ApiResult<Piece>>;

struct Job {
    requests: Vec<Request>,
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

    /// Returns once the engine has accepted all of `requests`, or none.
    pub async fn submit(&self, requests: Vec<Request>, mut places: Places) -> ApiResult<Answers> {
        let unfinished = requests.len();
        if unfinished > self.places {
            return Err(ApiError::invalid("n", format!("{unfinished} answers can never fit in {} places", self.places)));
        }
        places.merge(self.reserve(unfinished - 1)?);
        let ((accepted, verdict), (outbox, pieces)) = (oneshot::channel(), mpsc::unbounded_channel());
        // A dead engine drops the job, which the verdict then shows.
        let _ = self.jobs.send(Job { requests, accepted, outbox });
        verdict.await.map_err(|_| self.cause_of_death())??;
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
            // Only the jobs that are here already, so that a flood of new ones cannot hold up the next step.
            for _ in 0..self.inbox.len() {
                let Ok(job) = self.inbox.try_recv() else { break };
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

    fn admit(&mut self, engine: &mut Engine, Job { requests, accepted, outbox }: Job) {
        // After a refusal the client leaves, and that cancels the requests before it.
        let verdict = requests.into_iter().enumerate().try_for_each(|(choice, request)| {
            let id = engine.add(request).map_err(ApiError::bad_request)?;
            self.clients.insert(id, (choice, outbox.clone()));
            Ok(())
        });
        let _ = accepted.send(verdict);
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
