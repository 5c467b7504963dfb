//! The log, which goes to standard error.

use std::io;

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::args::{Common, Format, LogLevel};

pub fn start(flags: &Common, serving: bool) {
    let level = match flags.log_level {
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
        LogLevel::Error => Level::ERROR,
    };
    let layer = fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let layer = match (flags.log_format, serving) {
        (Format::Json, _) => layer.json().flatten_event(true).boxed(),
        (Format::Text, true) => layer.boxed(),
        (Format::Text, false) => layer.without_time().boxed(),
    };
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_target("topo_exporter", level))
        .init();
}
