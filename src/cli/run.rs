//! `run`. This process becomes the command, so its signals and exit code need no relaying.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{self, Command, ExitCode},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Context;
use tracing::warn;

use super::{
    args::{Bind, Run},
    binding,
    choose::choose,
    output::EXIT_NOT_STARTED,
};
use crate::{
    claims::Holder,
    model::{CpuSet, NodeSet, Snapshot},
    read::process::own_affinity,
    render::uuids,
    sampler::Settings,
    select::Selection,
};

/// Rust ignores SIGPIPE before `main`, so only an earlier hook can see what this process was given.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
// SAFETY: the loader calls each entry as a C function, and this one needs nothing of Rust's
// runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record_sigpipe;

extern "C" fn record_sigpipe() {
    SIGPIPE_WAS_IGNORED.store(ignore_sigpipe(), Ordering::Relaxed);
}

/// Returns whether it was ignored already.
fn ignore_sigpipe() -> bool {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) == libc::SIG_IGN }
}

/// Where the job is to run.
struct Placement {
    cuda_visible_devices: String,
    cpus: CpuSet,
    memory_nodes: NodeSet,
}

impl Placement {
    fn new(snapshot: &Snapshot, selection: &Selection) -> Self {
        Self {
            cuda_visible_devices: uuids(selection),
            cpus: selection.cpus.clone(),
            memory_nodes: match &snapshot.accessible_nodes {
                Some(accessible) => accessible.intersection(&selection.nodes),
                None => selection.nodes.clone(),
            },
        }
    }
}

/// `environment` is the one that this process started with.
pub fn run(
    flags: &Run,
    settings: Settings,
    environment: Vec<(OsString, OsString)>,
) -> anyhow::Result<ExitCode> {
    let holder = Holder::of(process::id())?;
    let Some(choice) = choose(settings, &flags.need, Some(holder), Placement::new)? else {
        return Ok(EXIT_NOT_STARTED.into());
    };
    let placement = choice.description;
    if flags.bind == Bind::Local {
        let cpus = placement.cpus.intersection(&own_affinity()?);
        if let Err(cause) = binding::bind_to_cpus(&cpus) {
            warn!(%cause, "running unbound");
        }
    }
    if let Err(cause) = binding::set_memory_policy(flags.memory, &placement.memory_nodes) {
        warn!(%cause, "running without a memory policy");
    }
    if let Some(claim) = &choice.claim {
        claim
            .keep_across_exec()
            .context("cannot pass the claim on")?;
    }

    let (program, arguments) = flags
        .command
        .split_first()
        .context("no command was given")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(environment);
    command.env("CUDA_VISIBLE_DEVICES", placement.cuda_visible_devices);
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // `exec` sets SIGPIPE back to its default just before it runs this.
        let ignore_again = || {
            ignore_sigpipe();
            Ok(())
        };
        // SAFETY: `exec` does not fork, so the closure runs in this very process.
        unsafe { command.pre_exec(ignore_again) };
    }
    let error = command.exec();
    Err(error).with_context(|| format!("cannot execute {program:?}"))
}
