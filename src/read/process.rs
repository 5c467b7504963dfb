//! Facts about processes, from files whose read never waits for the process itself.

use std::{os::unix::fs::MetadataExt, path::Path};

use procfs::{FromRead, process::Stat};

use super::files;
use crate::model::{CpuSet, Reading};

/// The kernel's `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub fn pid_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

pub fn in_host_pid_namespace() -> bool {
    pid_namespace() == Some(HOST_PID_NAMESPACE)
}

pub fn boot_id(root: &Path) -> Reading<String> {
    let path = root.join("proc/sys/kernel/random/boot_id");
    files::required(&path, files::parse(&path))
}

pub(super) fn name(root: &Path, pid: u32) -> Option<String> {
    Some(
        files::text(&root.join(format!("proc/{pid}/comm")))
            .ok()?
            .trim_end_matches('\n')
            .into(),
    )
}

/// The real uid. The folder's owner will not do: it is root for a process that may not dump core.
pub(super) fn uid(root: &Path, pid: u32) -> Option<u32> {
    let status = files::head(&root.join(format!("proc/{pid}/status")), 1024).ok()?;
    files::field(&String::from_utf8_lossy(&status), "Uid")?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

fn stat(process: &str) -> Reading<Stat> {
    let path = Path::new("/proc").join(process).join("stat");
    Stat::from_read(files::text(&path)?.as_bytes()).map_err(|error| files::failed(&path, error))
}

/// In clock ticks since boot; `None` for a zombie. With the PID, it names one process for the whole boot.
pub fn start_time(pid: u32) -> Reading<Option<u64>> {
    let stat = stat(&pid.to_string())?;
    // A leader that has left while its threads run on shows as a zombie too.
    Ok((!matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1).then_some(stat.starttime))
}

/// The calling thread's affinity on the running kernel.
pub fn own_affinity() -> Reading<CpuSet> {
    let path = Path::new("/proc/thread-self/status");
    let status = files::required(path, files::text(path))?;
    let list = files::field(&status, "Cpus_allowed_list")
        .ok_or_else(|| files::failed(path, "no Cpus_allowed_list"))?;
    list.parse().map_err(|error| files::failed(path, error))
}

pub fn host_name() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into())
}
