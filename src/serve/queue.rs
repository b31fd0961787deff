//! The request queue between the connections and the engines, and the worker loop that gives each engine a step in turn.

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
const MAX_ADMISSION_TIME: Duration = Duration::from_millis(5);

/// A token, and the index of the choice that it belongs to.
pub type ChoiceOutput = (usize, Output);

/// The load of each engine, or the error that stopped them.
type Status = ApiResult<Vec<Usage>>;

/// A share of the concurrency limit, with one permit for each choice. Dropping it frees them.
pub type Permits = OwnedSemaphorePermit;

/// The channel is unbounded, so the engine never waits for a slow client. The permits bound how much can pile up.
type OutputSender = mpsc::UnboundedSender<ApiResult<ChoiceOutput>>;

/// The work for one choice.
pub enum Task {
    Generate(Box<Request>, Option<Box<Guide>>),
    /// The log-probabilities of a prompt's own tokens, each with this many of the likeliest.
    Score(Vec<u32>, usize),
    Embed(Vec<u32>),
}

struct Job {
    model: usize,
    choice: usize,
    task: Task,
    accepted: oneshot::Sender<ApiResult<()>>,
    sender: OutputSender,
}

pub fn pair(usage: Vec<Usage>, limit: usize) -> (RequestQueue, Worker) {
    let ((jobs, inbox), status) = (mpsc::unbounded_channel(), watch::Sender::new(Ok(usage)));
    let queue = RequestQueue { jobs, status: status.clone(), limit, free: Arc::new(Semaphore::new(limit)) };
    (queue, Worker { inbox, status, clients: HashMap::new() })
}

#[derive(Clone)]
pub struct RequestQueue {
    jobs: mpsc::UnboundedSender<Job>,
    status: watch::Sender<Status>,
    limit: usize,
    free: Arc<Semaphore>,
}

impl RequestQueue {
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Takes the permit of a call's first choice, before the call is parsed. [`Self::acquire_rest`] takes the others.
    pub fn acquire_permit(&self) -> ApiResult<Permits> {
        self.reserve(1)
    }

    /// Takes more permits, to have one for each of a call's choices.
    pub fn acquire_rest(&self, mut permits: Permits, choices: usize) -> ApiResult<Permits> {
        if choices > self.limit {
            return Err(ApiError::invalid("n", format!("{choices} answers exceed the server's limit of {}", self.limit)));
        }
        permits.merge(self.reserve(choices - 1)?);
        Ok(permits)
    }

    /// Returns once the model's engine has accepted all of `tasks`, each with the index that its outputs will have.
    /// If it refuses one, the others are cancelled.
    pub async fn submit(&self, model: usize, tasks: Vec<(usize, Task)>) -> ApiResult<OutputStream> {
        let (unfinished, (sender, receiver)) = (tasks.len(), mpsc::unbounded_channel());
        let admissions = tasks.into_iter().map(|(choice, task)| {
            let (accepted, admission) = oneshot::channel();
            // A stopped engine drops the job, and waiting for its admission then fails.
            let _ = self.jobs.send(Job { model, choice, task, accepted, sender: sender.clone() });
            admission
        });
        for admission in Vec::from_iter(admissions) {
            admission.await.map_err(|_| self.engine_error())??;
        }
        Ok(OutputStream { receiver, unfinished, queue: self.clone() })
    }

    /// Returns once the engine has had no work for this long.
    pub async fn idle_for(&self, time: Duration) {
        let busy = |status: &Status| status.as_ref().is_ok_and(|all| all.iter().any(|usage| usage.running + usage.waiting > 0));
        let mut status = self.status.subscribe();
        while timeout(time, status.wait_for(busy)).await.is_ok() {
            let _ = status.wait_for(|status| !busy(status)).await;
        }
    }

    fn reserve(&self, count: usize) -> ApiResult<Permits> {
        self.free.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!("the queue is full: the server has room for {} answers; try again soon", self.limit);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("queue_full")
        })
    }

    fn engine_error(&self) -> ApiError {
        self.status().err().unwrap_or_else(|| ApiError::internal("the engine has stopped"))
    }
}

/// The tokens of one call. Dropping it cancels the rest.
pub struct OutputStream {
    receiver: mpsc::UnboundedReceiver<ApiResult<ChoiceOutput>>,
    unfinished: usize,
    queue: RequestQueue,
}

impl OutputStream {
    /// `None` once every choice is finished.
    pub async fn next(&mut self) -> ApiResult<Option<ChoiceOutput>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (choice, output) = self.receiver.recv().await.ok_or_else(|| self.queue.engine_error())??;
        self.unfinished -= usize::from(output.finish.is_some());
        Ok(Some((choice, output)))
    }
}

pub struct Worker {
    inbox: mpsc::UnboundedReceiver<Job>,
    status: watch::Sender<Status>,
    /// For each request in an engine, the index of its choice and the channel to its client.
    clients: HashMap<(usize, RequestId), (usize, OutputSender)>,
}

impl Worker {
    /// Runs the engines until every [`RequestQueue`] is dropped, or one fails. They share a device, so that stops them all.
    pub fn run(mut self, engines: &mut [&mut Engine]) -> Result<()> {
        let worked = panic::catch_unwind(AssertUnwindSafe(|| self.work(engines))).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        worked.map_err(|error| error.context("the engine has stopped")).inspect_err(|error| {
            let _ = self.status.send_replace(Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error)));
        })
    }

    fn work(&mut self, engines: &mut [&mut Engine]) -> Result<()> {
        loop {
            let start = Instant::now();
            while start.elapsed() < MAX_ADMISSION_TIME
                && let Ok(job) = self.inbox.try_recv()
            {
                self.admit(engines, job);
            }
            self.clients.extract_if(|_, (_, sender)| sender.is_closed()).for_each(|((model, id), _)| engines[model].cancel(id));
            let _ = self.status.send_replace(Ok(engines.iter().map(|engine| engine.usage()).collect()));
            if self.clients.is_empty() {
                let Some(job) = self.inbox.blocking_recv() else { return Ok(()) };
                self.admit(engines, job);
                continue;
            }
            for (model, engine) in engines.iter_mut().enumerate() {
                engine.step()?.into_iter().for_each(|result| self.deliver(model, result));
            }
        }
    }

    fn admit(&mut self, engines: &mut [&mut Engine], Job { model, choice, task, accepted, sender }: Job) {
        if !sender.is_closed() {
            let admission = match task {
                Task::Generate(request, guide) => engines[model].add_guided(*request, guide.map(|guide| *guide)),
                Task::Score(tokens, top) => engines[model].add_scoring_with(tokens, top),
                Task::Embed(tokens) => engines[model].add_embedding(tokens),
            };
            let admission = admission.map(|id| drop(self.clients.insert((model, id), (choice, sender))));
            let _ = accepted.send(admission.map_err(ApiError::bad_request));
        }
    }

    fn deliver(&mut self, model: usize, result: Result<Output, Failure>) {
        let (id, last) = result.as_ref().map_or_else(|failure| (failure.request, true), |ok| (ok.request, ok.finish.is_some()));
        if let Some((choice, sender)) = self.clients.get(&(model, id)) {
            let _ = sender.send(result.map(|output| (*choice, output)).map_err(|failure| ApiError::internal(failure.error)));
        }
        if last {
            self.clients.remove(&(model, id));
        }
    }
}
