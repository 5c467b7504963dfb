//! What a subcommand gives back: its result, its notes to the user, and its exit code.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;

use crate::render::plain;

/// The answer is no: a check found a problem, or too few GPUs are available.
pub const EXIT_NO: u8 = 1;
pub const EXIT_ERROR: u8 = 2;
/// `run` leaves the low exit codes to its command, as `env` and `timeout` do.
pub const EXIT_NOT_STARTED: u8 = 125;

/// Writes the result to standard output.
pub fn print(result: &str) -> anyhow::Result<ExitCode> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(result.as_bytes());
    match written.and_then(|()| stdout.flush()) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // The reader has what it wanted, as with `| head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        Err(error) => Err(error).context("cannot write the result"),
    }
}

/// Writes to standard error. A failure is ignored, because there is nowhere left to report it.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Returns the one line with which the program reports the error that ends it.
pub fn error_line(error: &anyhow::Error) -> String {
    format!("topo-exporter: {}\n", plain(&format!("{error:#}")))
}
