//! `serve`: runs until it is told to stop.

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use super::{args::Serve, log, runtime::with_sampler, setup};
use crate::http::{self, Gate, ListenAddress};
use crate::read::process::host_name;

pub fn serve(flags: Serve) -> anyhow::Result<ExitCode> {
    let host = match flags.common.xml.as_ref().and_then(|file| file.file_stem()) {
        Some(described) => described.to_string_lossy().into(),
        None => host_name()?,
    };
    let settings = setup::settings(&flags.common, true)?;
    log::start(&flags.common, true);
    let gate = flags.web_config.as_deref().map(Gate::open).transpose()?;
    with_sampler(settings, async |sampler, reader| {
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let listeners: Vec<_> = flags
            .listen
            .iter()
            .map(ListenAddress::bind)
            .collect::<anyhow::Result<_>>()?;
        for listener in &listeners {
            tracing::info!(address = %listener.local_addr()?, version = env!("CARGO_PKG_VERSION"), "listening");
        }
        sampler.warm_up();
        tokio::select! {
            never = http::serve(listeners, gate, sampler.clone(), host) => match never {},
            () = reader.failed() => anyhow::bail!("the sampler has failed"),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        Ok(ExitCode::SUCCESS)
    })
}
