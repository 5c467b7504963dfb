//! The subcommands that print one snapshot.

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    sync::Arc,
};

use anyhow::anyhow;

use super::{
    args::{Check, Format, Metrics, Status, Whereami},
    output::{EXIT_NO, error_line, note, print},
    runtime::with_sampler,
    setup, waiting,
};
use crate::{
    assess,
    model::{HealthCheck, Snapshot},
    read::process,
    render::{check, gres, json, metrics, status, whereami},
    sampler::Settings,
};

/// The innermost launcher comes first. Under `srun torchrun` or `sbatch mpirun`, Slurm's rank is
/// that of the launcher.
const RANK_VARIABLES: [&str; 5] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
];

fn take_snapshot(settings: Settings) -> anyhow::Result<Arc<Snapshot>> {
    with_sampler(settings, async |sampler| {
        Ok(waiting::snapshot(sampler).await)
    })
}

pub fn metrics(flags: &Metrics, settings: Settings) -> anyhow::Result<ExitCode> {
    let dcgm = setup::dcgm_options(&flags.exposition)?;
    let snapshot = take_snapshot(setup::with_collectors(settings, &flags.exposition))?;
    print(&metrics::render(&snapshot, dcgm.as_ref()))
}

pub fn status(flags: &Status, settings: Settings) -> anyhow::Result<ExitCode> {
    let snapshot = take_snapshot(settings)?;
    match flags.format {
        Format::Text => print(&status::render(
            &snapshot,
            flags.links,
            output_takes_colour(),
        )),
        Format::Json => print(&json::snapshot(&snapshot)),
    }
}

fn output_takes_colour() -> bool {
    let is_dumb_terminal = env::var_os("TERM").is_some_and(|term| term == "dumb");
    io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none() && !is_dumb_terminal
}

pub fn check(flags: &Check, settings: Settings) -> anyhow::Result<ExitCode> {
    if !flags.recovery.after.is_zero() && settings.store.is_none() {
        let folder = flags.common.state_dir.display();
        tracing::warn!(%folder, "without the service's state folder, --recover-after knows only Xids");
    }
    let check = HealthCheck {
        fail_on: flags.fail_on.clone(),
        recover_after: flags.recovery.after,
    };
    let snapshot = take_snapshot(settings)?;
    let problems = assess::problems(&snapshot, &check);
    if problems.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    print(&check::render(&snapshot, &problems))?;
    Ok(EXIT_NO.into())
}

pub fn gres(settings: Settings) -> anyhow::Result<ExitCode> {
    let snapshot = take_snapshot(settings)?;
    match gres::render(&snapshot, &process::host_name()?) {
        Ok(lines) => print(&lines),
        Err(reason) => {
            note(&error_line(&anyhow!(reason)));
            Ok(EXIT_NO.into())
        }
    }
}

pub fn whereami(flags: &Whereami, settings: Settings) -> anyhow::Result<ExitCode> {
    let process = whereami::Process {
        host: process::host_name()?,
        rank: RANK_VARIABLES.into_iter().find_map(number_in_variable),
        pu: nix::sched::sched_getcpu()?.try_into()?,
        allowed: process::own_affinity()?,
    };
    let snapshot = take_snapshot(settings)?;
    // The line is written at once, so that the lines of many ranks do not mix.
    match flags.format {
        Format::Text => print(&whereami::text(&snapshot, &process)),
        Format::Json => print(&whereami::json(&snapshot, &process)),
    }
}

fn number_in_variable(name: &str) -> Option<u32> {
    env::var(name).ok()?.trim().parse().ok()
}
