//! Runs the readers that may block. They take microseconds, so one thread runs them in turn, as waking a thread for
//! each would cost more than the reads; but one that is slow holds the others up only briefly.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::oneshot, task::spawn_blocking, time::timeout};

use super::lock;
use crate::model::{Gap, Reading};

/// How long a read waits in the queue before it gets a thread of its own.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<Jobs>>);

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
}

impl Queue {
    pub fn reader<R>(&self, reader: R) -> Blocking<R> {
        Blocking {
            reader: Arc::new(tokio::sync::Mutex::new(reader)),
            queue: self.clone(),
        }
    }

    fn add_thread(&self) {
        let queue = self.clone();
        spawn_blocking(move || std::iter::from_fn(|| queue.next_job()).for_each(|job| job()));
    }

    fn next_job(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut jobs = lock(&self.0);
        jobs.has_thread &= !jobs.waiting.is_empty();
        jobs.waiting.pop_front()
    }
}

pub struct Blocking<R> {
    reader: Arc<tokio::sync::Mutex<R>>,
    queue: Queue,
}

impl<R: Send + 'static> Blocking<R> {
    /// While one read is stuck, the reader is not asked again, so threads cannot pile up.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut R) -> Reading<T> + Send + 'static,
    ) -> Reading<T> {
        let mut reader = self
            .reader
            .clone()
            .try_lock_owned()
            .map_err(|_| Gap::Late)?;
        let (done, mut result) = oneshot::channel();
        let had_thread = {
            let mut jobs = lock(&self.queue.0);
            jobs.waiting.push_back(Box::new(move || {
                let reading = read(&mut reader);
                drop(reader);
                let _ = done.send(reading);
            }));
            std::mem::replace(&mut jobs.has_thread, true)
        };
        if !had_thread {
            self.queue.add_thread();
        }
        let result = match timeout(PATIENCE, &mut result).await {
            Ok(result) => result,
            Err(_) => {
                if !lock(&self.queue.0).waiting.is_empty() {
                    self.queue.add_thread();
                }
                result.await
            }
        };
        result.map_err(|_| Gap::Failed("the reader panicked".into()))?
    }
}
