//! Parses the command line, sets the process up, and runs the subcommand.

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::anyhow;
use clap::Parser;

use super::{
    args::{Cli, Command, Common},
    forget, log,
    output::{EXIT_ERROR, EXIT_NOT_STARTED, error_line, note, print, usage_error},
    pick, reference, report, run, serve,
    settings_file::Variables,
    setup,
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
    // SAFETY: the caller has no other thread.
    unsafe { parse_and_run() }.unwrap_or_else(|error| {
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
unsafe fn parse_and_run() -> anyhow::Result<ExitCode> {
    // The set-up changes variables, which the job of `run` must get as they were.
    let environment = env::vars_os().collect();
    let variables = Variables::new();
    // SAFETY: the caller has no other thread, and nothing in this function starts one.
    let mut warnings = unsafe { variables.tidy_environment() };
    let mut command = match parse() {
        Err(help) if !help.use_stderr() => return print(&help.to_string()),
        command => command.map_err(|error| anyhow!(usage_error(&error)))?,
    };
    // The first parse has told which file to read, and the second takes its variables in.
    if let Some(flags) = command.common() {
        // SAFETY: as above.
        warnings.extend(unsafe { variables.apply_file(flags.config_file.as_deref()) }?);
        command = parse().map_err(|error| anyhow!(usage_error(&error)))?;
    }
    drop(variables);
    // SAFETY: as above.
    unsafe { run_command(command, environment, &warnings) }
}

fn parse() -> Result<Command, clap::Error> {
    let cli = Cli::try_parse()?;
    Ok(cli.command.unwrap_or(Command::Serve(cli.serve)))
}

/// `warnings` are logged as soon as there is a log.
///
/// # Safety
/// No other thread may exist.
unsafe fn run_command(
    command: Command,
    environment: Vec<(OsString, OsString)>,
    warnings: &[String],
) -> anyhow::Result<ExitCode> {
    // SAFETY: each arm below makes its settings once, before it runs anything that starts a thread.
    let settings = |flags: &Common, purpose: Purpose| unsafe { setup::settings(flags, purpose) };
    let prepare = |flags: &Common, purpose: Purpose| -> anyhow::Result<Settings> {
        log::start(flags);
        log::warn_of(warnings);
        settings(flags, purpose)
    };
    match command {
        Command::Serve(flags) => {
            serve::serve(&flags, settings(&flags.common, Purpose::Service), warnings)
        }
        Command::Metrics(flags) => {
            report::metrics(&flags, prepare(&flags.common, Purpose::FullReport)?)
        }
        Command::Check(flags) => {
            report::check(&flags, prepare(&flags.common, Purpose::FullReport)?)
        }
        Command::Forget(flags) => {
            forget::forget(&flags, prepare(&flags.common, Purpose::Verdicts)?)
        }
        Command::Status(flags) => {
            report::status(&flags, prepare(&flags.common, Purpose::Verdicts)?)
        }
        Command::Whereami(flags) => {
            report::whereami(&flags, prepare(&flags.common, Purpose::Verdicts)?)
        }
        Command::Gres(flags) => report::gres(prepare(&flags, Purpose::FullReport)?),
        Command::Pick(flags) => pick::pick(&flags, prepare(&flags.common, Purpose::Choice)?),
        Command::Run(flags) => run::run(
            &flags,
            prepare(&flags.common, Purpose::Choice)?,
            environment,
        ),
        Command::Completions { shell } => print(&reference::completions(shell)),
        Command::Man => print(&reference::man_page()?),
    }
}
