//! Runs a subcommand's asynchronous part beside a sampler.

use std::time::Duration;

use crate::sampler::{Reader, Sampler, Settings};

/// Runs `work` beside a sampler, and leaves no worker behind.
pub fn with_sampler<T>(
    settings: Settings,
    work: impl AsyncFnOnce(&Sampler, &mut Reader) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // Enough for every reader to be stuck at once, beside a password check and a reload.
    runtime.max_blocking_threads(12);
    // Reader threads sleep from one scrape to the next instead of being made anew.
    let runtime = runtime
        .enable_all()
        .thread_name("topo-reader")
        .thread_keep_alive(Duration::from_secs(3600))
        .build()?;
    let outcome = runtime.block_on(async {
        let (sampler, mut reader) = Sampler::start(settings);
        let outcome = work(&sampler, &mut reader).await;
        reader.stop().await;
        outcome
    });
    // A reader may be stuck in the kernel.
    runtime.shutdown_background();
    outcome
}
