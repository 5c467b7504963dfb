//! The subcommands that print one snapshot.

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    sync::Arc,
};

use super::{
    args::{Common, Format, Status, Whereami},
    log,
    output::{EXIT_NO, print},
    runtime::with_sampler,
    setup,
};
use crate::{
    model::Snapshot,
    read::process,
    render::{check, json, metrics, status, whereami},
};

/// The innermost launcher first: under `srun torchrun` or `sbatch mpirun`, Slurm's rank is the launcher's.
const RANK_VARIABLES: [&str; 5] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
];

fn snapshot(flags: Common) -> anyhow::Result<Arc<Snapshot>> {
    let settings = setup::settings(&flags, false)?;
    log::start(&flags, false);
    with_sampler(settings, async |sampler, _| {
        Ok(sampler.snapshot(None).await)
    })
}

pub fn metrics(flags: Common) -> anyhow::Result<ExitCode> {
    print(&metrics::render(&*snapshot(flags)?))
}

pub fn status(flags: Status) -> anyhow::Result<ExitCode> {
    let snapshot = snapshot(flags.common)?;
    let colour = io::stdout().is_terminal()
        && env::var_os("NO_COLOR").is_none()
        && env::var_os("TERM").is_none_or(|term| term != "dumb");
    print(&match flags.format {
        Format::Text => status::render(&snapshot, flags.links, colour),
        Format::Json => json::snapshot(&snapshot),
    })
}

pub fn check(flags: Common) -> anyhow::Result<ExitCode> {
    let problems = check::problems(&*snapshot(flags)?);
    print(
        &problems
            .iter()
            .map(|problem| format!("{problem}\n"))
            .collect::<String>(),
    )?;
    Ok(if problems.is_empty() {
        ExitCode::SUCCESS
    } else {
        EXIT_NO.into()
    })
}

pub fn whereami(flags: Whereami) -> anyhow::Result<ExitCode> {
    let process = whereami::Process {
        host: process::host_name()?,
        rank: RANK_VARIABLES
            .iter()
            .find_map(|name| env::var(name).ok()?.trim().parse().ok()),
        pu: nix::sched::sched_getcpu()?.try_into()?,
        allowed: process::own_affinity()?,
    };
    let snapshot = snapshot(flags.common)?;
    // One write, so that the lines of many ranks do not mix.
    print(&match flags.format {
        Format::Text => whereami::text(&snapshot, &process),
        Format::Json => whereami::json(&snapshot, &process),
    })
}
