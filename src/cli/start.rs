//! Parses the command line, sets the process up, and runs the subcommand.

use std::{env, process::ExitCode};

use anyhow::anyhow;
use clap::Parser;
use itertools::Itertools;

use super::{
    args::{Cli, Command, Common},
    log,
    output::{EXIT_ERROR, EXIT_NOT_STARTED, error_line, note, print},
    pick, reference, report, run, serve, setup,
};
use crate::{
    read::nvml::{protocol::WORKER_ARGUMENT, worker},
    sampler::{Purpose, Settings},
};

/// # Safety
/// No other thread may exist, because the set-up changes the environment and forks.
pub unsafe fn main() -> ExitCode {
    let first_argument = env::args_os().nth(1).unwrap_or_default();
    if first_argument == WORKER_ARGUMENT {
        worker::main();
    }
    let outcome = match Cli::try_parse() {
        Ok(cli) => {
            let command = cli.command.unwrap_or(Command::Serve(cli.serve));
            // SAFETY: the caller has no other thread, and parsing has started none.
            unsafe { run_command(command) }
        }
        Err(help) if !help.use_stderr() => print(&help.to_string()),
        Err(error) => Err(anyhow!(usage_error(&error))),
    };
    outcome.unwrap_or_else(|error| {
        note(&error_line(&error));
        ExitCode::from(if first_argument == "run" {
            EXIT_NOT_STARTED
        } else {
            EXIT_ERROR
        })
    })
}

/// # Safety
/// No other thread may exist.
unsafe fn run_command(command: Command) -> anyhow::Result<ExitCode> {
    // SAFETY: each arm below makes its settings once, before it runs anything that starts a thread.
    let settings = |flags: &Common, purpose: Purpose| unsafe { setup::settings(flags, purpose) };
    let subcommand_settings = |flags: &Common, purpose: Purpose| -> anyhow::Result<Settings> {
        log::start(flags);
        settings(flags, purpose)
    };
    match command {
        Command::Serve(flags) => serve::serve(&flags, settings(&flags.common, Purpose::Service)),
        Command::Metrics(flags) => {
            report::metrics(subcommand_settings(&flags, Purpose::FullReport)?)
        }
        Command::Check(flags) => report::check(subcommand_settings(&flags, Purpose::FullReport)?),
        Command::Status(flags) => report::status(
            &flags,
            subcommand_settings(&flags.common, Purpose::Verdicts)?,
        ),
        Command::Whereami(flags) => report::whereami(
            &flags,
            subcommand_settings(&flags.common, Purpose::Verdicts)?,
        ),
        Command::Pick(flags) => {
            pick::pick(&flags, subcommand_settings(&flags.common, Purpose::Choice)?)
        }
        Command::Run(flags) => {
            // The set-up changes hwloc's variables, which the job must get as they were.
            let environment = env::vars_os().collect();
            run::run(
                &flags,
                subcommand_settings(&flags.common, Purpose::Choice)?,
                environment,
            )
        }
        Command::Completions { shell } => print(&reference::completions(shell)),
        Command::Man => print(&reference::man_page()?),
    }
}

/// Returns clap's message and its tips on one line, without the usage that follows them.
fn usage_error(error: &clap::Error) -> String {
    let text = error.to_string();
    let message = text
        .lines()
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"))
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .join(" ");
    message.trim_start_matches("error: ").into()
}
