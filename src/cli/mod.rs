//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod claim;
mod pick;
pub mod reference;
mod report;
mod run;
mod serve;
mod setup;
mod values;

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use clap::Parser;

use self::args::{Cli, Command};
use crate::{
    read::nvml::worker,
    render::plain,
    sampler::{Reader, Sampler, Settings},
};

const NO: u8 = 1;
const ERROR: u8 = 2;
/// `run` leaves the low codes to its command, as `env` and `timeout` do.
const NOT_STARTED: u8 = 125;

pub fn main() -> ExitCode {
    let first = env::args_os().nth(1).unwrap_or_default();
    if first == worker::ARGUMENT {
        worker::main();
    }
    let outcome = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command.unwrap_or(Command::Serve(cli.serve))),
        Err(help) if !help.use_stderr() => print(&help.to_string()),
        Err(error) => Err(anyhow::anyhow!(usage_error(&error))),
    };
    outcome.unwrap_or_else(|error| {
        note(&format!(
            "topo-exporter: {}\n",
            plain(&format!("{error:#}"))
        ));
        ExitCode::from(if first == "run" { NOT_STARTED } else { ERROR })
    })
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(flags) => serve::serve(flags),
        Command::Metrics(flags) => report::metrics(flags),
        Command::Status(flags) => report::status(flags),
        Command::Check(flags) => report::check(flags),
        Command::Whereami(flags) => report::whereami(flags),
        Command::Pick(flags) => pick::pick(flags),
        Command::Run(flags) => run::run(flags),
        Command::Completions { shell } => print(&reference::completions(shell)),
        Command::Man => print(&reference::man_page()?),
    }
}

/// clap's message and its tips, on one line and without the usage.
fn usage_error(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| {
        !line.starts_with("Usage:") && !line.starts_with("For more information")
    });
    lines
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
        .trim_start_matches("error: ")
        .into()
}

fn print(result: &str) -> anyhow::Result<ExitCode> {
    let mut out = io::stdout().lock();
    match out.write_all(result.as_bytes()).and_then(|()| out.flush()) {
        // The reader has what it wanted, as with `| head`.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the result")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

fn host_name() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into())
}

/// Runs `work` beside a sampler, and leaves no worker behind.
fn with_sampler<T>(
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
