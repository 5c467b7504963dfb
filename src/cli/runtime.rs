//! Runs the asynchronous part of a subcommand beside a sampler.

use std::{thread, time::Duration};

use anyhow::{Context, anyhow};

use crate::sampler::{Sampler, Settings};

/// This is enough for every source to be stuck at once, beside a password check and a write.
const MAX_BLOCKING_THREADS: usize = 16;
/// Reader threads sleep from one scrape to the next, instead of being made anew for each.
const IDLE_THREAD_LIFETIME: Duration = Duration::from_secs(3600);

/// Leaves no worker behind.
pub fn with_sampler<T>(
    settings: Settings,
    work: impl AsyncFnOnce(&Sampler) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    // tokio panics if it cannot start its first blocking thread, as at a limit on processes.
    let trial = thread::Builder::new().spawn(|| {});
    let _ = trial.context("cannot start a thread")?.join();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_keep_alive(IDLE_THREAD_LIFETIME)
        .thread_name("topo-reader")
        .build()?;
    let outcome = runtime.block_on(async {
        let (sampler, mut reader) = Sampler::start(settings);
        let outcome = tokio::select! {
            outcome = work(&sampler) => outcome,
            () = reader.failed() => Err(anyhow!("the sampler has failed")),
        };
        reader.stop().await;
        outcome
    });
    // A reader may be stuck in the kernel, so this must not wait for the threads.
    runtime.shutdown_background();
    outcome
}
