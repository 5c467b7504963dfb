//! `run`: this process becomes the command, so its signals and exit code need no relaying.

use std::{
    env, io,
    os::unix::process::CommandExt,
    process::{self, Command, ExitCode},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Context;
use tracing::warn;

use super::{
    args::{Bind, MemoryPolicy, Run},
    claim::Holder,
    output::EXIT_NOT_STARTED,
    pick::choose,
};
use crate::{
    model::{CpuSet, NodeSet, Snapshot},
    read::process::own_affinity,
    render::pick::uuids,
    select::Selection,
};

/// Since Linux 5.15.
const MPOL_PREFERRED_MANY: i32 = 5;

/// Rust ignores SIGPIPE before `main`, so only an earlier hook can see what this process was given.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
// SAFETY: the loader calls each entry as a C function, and this one needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look_at_sigpipe() {
        // SAFETY: setting the default or "ignore" installs no handler, and Rust sets "ignore" next anyway.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_WAS_IGNORED.store(before == libc::SIG_IGN, Ordering::Relaxed);
    }
    look_at_sigpipe
};

pub fn run(flags: Run) -> anyhow::Result<ExitCode> {
    let mut command = Command::new(&flags.command[0]);
    // Taken now, before hwloc's variables are changed.
    command
        .args(&flags.command[1..])
        .env_clear()
        .envs(env::vars_os());
    let place = |snapshot: &Snapshot, chosen: &Selection| {
        let nodes = snapshot
            .accessible_nodes
            .as_ref()
            .map_or(chosen.nodes.clone(), |allowed| {
                allowed.intersection(&chosen.nodes)
            });
        (uuids(chosen), chosen.cpus.clone(), nodes)
    };
    let Some(((devices, cpus, nodes), claim)) = choose(
        flags.common,
        &flags.need,
        Some(Holder::of(process::id())?),
        place,
    )?
    else {
        return Ok(EXIT_NOT_STARTED.into());
    };
    if flags.bind == Bind::Local {
        bind(&cpus.intersection(&own_affinity()?))
            .unwrap_or_else(|cause| warn!(%cause, "running unbound"));
    }
    set_memory_policy(flags.memory, &nodes)
        .unwrap_or_else(|cause| warn!(%cause, "running without a memory policy"));
    claim
        .iter()
        .try_for_each(|claim| claim.bequeath())
        .context("cannot pass the claim on")?;
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: `exec` does not fork, and "ignore" installs no handler.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGPIPE, libc::SIG_IGN))) };
    }
    Err(command.env("CUDA_VISIBLE_DEVICES", devices).exec())
        .with_context(|| format!("cannot execute {:?}", flags.command[0]))
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// libc's `cpu_set_t` ends at 1,024 CPUs, hence the raw call.
fn bind(cpus: &CpuSet) -> io::Result<()> {
    if cpus.is_empty() {
        return Err(io::Error::other("no CPU local to the GPUs is accessible"));
    }
    let mask = cpus.words();
    // SAFETY: the kernel reads the stated number of bytes, which the slice has.
    checked(unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            0,
            size_of_val(mask),
            mask.as_ptr(),
        )
    })
}

fn set_memory_policy(policy: MemoryPolicy, nodes: &NodeSet) -> io::Result<()> {
    let set = |mode: i32| {
        if nodes.is_empty() {
            return Err(io::Error::other(
                "no memory node local to the GPUs is accessible",
            ));
        }
        let mask = nodes.words();
        // SAFETY: the kernel reads one bit fewer than stated, which the slice has.
        checked(unsafe {
            libc::syscall(
                libc::SYS_set_mempolicy,
                mode,
                mask.as_ptr(),
                mask.len() * 64 + 1,
            )
        })
    };
    match policy {
        MemoryPolicy::None => Ok(()),
        MemoryPolicy::Bind => set(libc::MPOL_BIND),
        MemoryPolicy::Interleave => set(libc::MPOL_INTERLEAVE),
        MemoryPolicy::Local if nodes.len() == 1 => set(libc::MPOL_PREFERRED),
        // An older kernel can prefer only the first of them.
        MemoryPolicy::Local => set(MPOL_PREFERRED_MANY).or_else(|_| set(libc::MPOL_PREFERRED)),
    }
}
