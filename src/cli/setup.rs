//! Turns the common flags and the environment into a sampler's settings, refusing what cannot work.

use std::env;

use anyhow::{Context, ensure};

use super::args::{Common, Owner};
use crate::{
    model::{Policy, Visibility},
    read::host::{hwloc, xml},
    sampler::{AccessibleTo, Settings},
};

/// Call it once, before any thread starts.
pub fn settings(flags: &Common, serving: bool) -> anyhow::Result<Settings> {
    let root = std::path::absolute(&flags.root)?;
    root.read_dir()
        .with_context(|| format!("--path.rootfs {}", root.display()))?;
    if flags.xml.is_none() {
        let is_root = root.join("sys").is_dir() || root.join("proc").is_dir();
        ensure!(
            is_root,
            "--path.rootfs {}: it holds neither sys nor proc",
            root.display()
        );
        if let AccessibleTo::Process(pid) = flags.accessible_to {
            ensure!(
                root.join(format!("proc/{pid}")).is_dir(),
                "--cpu.accessible-to {pid}: no such process"
            );
        }
    }
    // SAFETY: as this function's contract says, there is no other thread.
    let described = unsafe {
        hwloc::prepare_environment(&root);
        flags
            .xml
            .as_deref()
            .map(|file| xml::load(file))
            .transpose()
            .context("--topology.xml")?
    };
    let owner = |owner: Owner| flags.owners.contains(&owner);
    Ok(Settings {
        policy: policy(flags)?,
        library: flags
            .library
            .clone()
            .or_else(|| described.is_none().then(|| "libnvidia-ml.so.1".into())),
        root,
        described,
        accessible_to: flags.accessible_to,
        session: flags.session,
        min_interval: flags.min_interval,
        timeout: flags.timeout,
        serving,
        users: owner(Owner::Users),
        slurm_job_dir: owner(Owner::Slurm).then(|| flags.slurm_job_dir.clone()),
        kubelet_socket: owner(Owner::Kubernetes).then(|| flags.kubelet_socket.clone()),
        claims_dir: flags.claims_dir.clone(),
    })
}

fn policy(flags: &Common) -> anyhow::Result<Policy> {
    let variable = |name: &str| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let task_spooler = variable("TS_VISIBLE_DEVICES").filter(|_| flags.visible.is_none());
    let visibility = Visibility {
        flag: flags.visible.clone(),
        task_spooler: task_spooler
            .as_deref()
            .map(Visibility::parse_task_spooler)
            .transpose()
            .context("TS_VISIBLE_DEVICES")?,
        cuda: variable("CUDA_VISIBLE_DEVICES")
            .as_deref()
            .map(Visibility::parse_cuda),
        cuda_in_bus_order: variable("CUDA_DEVICE_ORDER").as_deref() == Some("PCI_BUS_ID"),
    };
    // The kernel knows a process by the last part of its path.
    let names = flags
        .ignore_processes
        .iter()
        .filter_map(|name| name.trim().rsplit('/').next());
    Ok(Policy {
        threshold: flags.threshold,
        visibility,
        expected: flags.expected,
        max_processes: flags.max_processes as usize,
        ignored_processes: names
            .filter(|name| !name.is_empty())
            .map(String::from)
            .collect(),
        xid_hold: flags.xid_hold,
        hang_after: flags.hang_after,
    })
}
