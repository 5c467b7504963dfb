//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod claim;
mod log;
mod output;
mod pick;
pub mod reference;
mod report;
mod run;
mod runtime;
mod serve;
mod setup;
mod values;

use std::{env, process::ExitCode};

use clap::Parser;

use self::{
    args::{Cli, Command},
    output::{EXIT_ERROR, EXIT_NOT_STARTED, note, print},
};
use crate::{read::nvml::worker, render::plain};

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
        ExitCode::from(if first == "run" {
            EXIT_NOT_STARTED
        } else {
            EXIT_ERROR
        })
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
