//! Slurm's allocations, from the files that the prolog in `deploy/slurm` writes: one per job, named by its id.

use std::path::Path;

use crate::model::{Allocation, DeviceName, Reading, Scheduler, Workload};
use crate::read::{files, process};

pub fn read(folder: &Path, root: &Path) -> Reading<Vec<Allocation>> {
    // The folder is in /run, so it is missing from a boot until the first job.
    let names = files::optional(files::names(folder))?.unwrap_or_default();
    let mut allocations = Vec::new();
    let mut boot_id = None;
    for job in names
        .iter()
        .filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()))
    {
        // The job may end between the listing and the read.
        let Some(text) = files::optional(files::text(&folder.join(job)))? else {
            continue;
        };
        let boot_id = boot_id.get_or_insert_with(|| {
            process::boot_id(root).or_else(|_| process::boot_id(Path::new("/")))
        });
        allocations.extend(parse(job, &text, &boot_id.clone()?));
    }
    Ok(allocations)
}

/// A file that cannot be understood gives an allocation of an unknown device.
pub fn parse(job: &str, text: &str, boot_id: &str) -> Vec<Allocation> {
    let value = |key: &str| {
        let mut pairs = text
            .trim_start_matches('\u{feff}')
            .lines()
            .filter_map(|line| line.split_once('='));
        pairs
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(key))
            .map(|(_, value)| value.trim())
    };
    let devices = match (value("boot_id").filter(|id| !id.is_empty()), value("gpus")) {
        (Some(then), _) if !then.eq_ignore_ascii_case(boot_id) => Vec::new(),
        (Some(_), Some(gpus)) => gpus.split(',').map(DeviceName::from_device_id).collect(),
        _ => vec![None],
    };
    let namespace = value("user").unwrap_or_default().into();
    let workload = Workload {
        scheduler: Scheduler::Slurm,
        namespace,
        name: job.into(),
        container: String::new(),
    };
    devices
        .into_iter()
        .map(|device| Allocation {
            workload: workload.clone(),
            device,
        })
        .collect()
}
