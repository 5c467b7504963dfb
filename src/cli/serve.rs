//! `serve`, which runs the HTTP service until SIGTERM or SIGINT.

use std::{path::Path, process::ExitCode};

use anyhow::bail;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use super::{args::Serve, log, runtime::with_sampler, setup};
use crate::{
    http::{self, AccessControl, ListenAddress},
    read::process::host_name,
};

pub fn serve(flags: Serve) -> anyhow::Result<ExitCode> {
    let host = machine_name(flags.common.xml.as_deref())?;
    let settings = setup::settings(&flags.common, true)?;
    log::start(&flags.common, true);
    let access = match &flags.web_config {
        Some(path) => Some(AccessControl::load(path)?),
        None => None,
    };
    with_sampler(settings, async |sampler, reader| {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let listeners = listen(&flags.listen)?;
        sampler.warm_up();
        tokio::select! {
            never = http::serve(listeners, access, sampler.clone(), host) => match never {},
            () = reader.failed() => bail!("the sampler has failed"),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        Ok(ExitCode::SUCCESS)
    })
}

/// Returns the name that the page shows: that of the hwloc export, or else the host's.
fn machine_name(xml: Option<&Path>) -> anyhow::Result<String> {
    match xml.and_then(Path::file_stem) {
        Some(name) => Ok(name.to_string_lossy().into()),
        None => Ok(host_name()?),
    }
}

/// Binds every address before it logs any, so that a failed start prints only its error.
fn listen(addresses: &[ListenAddress]) -> anyhow::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for address in addresses {
        listeners.push(address.bind()?);
    }
    for listener in &listeners {
        let address = listener.local_addr()?;
        tracing::info!(%address, version = env!("CARGO_PKG_VERSION"), "listening");
    }
    Ok(listeners)
}
