//! A selection in the forms that shells and schedulers take, and why there is none.

use serde::Serialize;

use super::{
    json,
    text::{count, gibibytes, or_empty, plain},
};
use crate::{
    model::{Gpu, Snapshot},
    select::{Selection, Wanted},
};

pub fn uuids(selection: &Selection) -> String {
    plain(
        &selection
            .gpus
            .iter()
            .map(|gpu| or_empty(gpu.identity.uuid.as_ref()))
            .collect::<Vec<_>>()
            .join(","),
    )
}

pub fn indices(selection: &Selection) -> Vec<String> {
    selection
        .gpus
        .iter()
        .map(|gpu| or_empty(gpu.index))
        .collect()
}

/// Quoted only where a shell could take it for more than a word.
fn export(name: &str, value: &str) -> String {
    let is_word = value
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b",-".contains(&byte));
    if is_word {
        format!("export {name}={value}")
    } else {
        format!("export {name}='{}'", value.replace('\'', r"'\''"))
    }
}

pub(super) fn export_devices(selection: &Selection) -> String {
    export("CUDA_VISIBLE_DEVICES", &uuids(selection))
}

pub fn env(selection: &Selection) -> String {
    let cpus = export("TOPO_LOCAL_CPULIST", &selection.cpus.to_string());
    let nodes = export("TOPO_LOCAL_NUMA_NODES", &selection.nodes.to_string());
    format!("{}\n{cpus}\n{nodes}\n", export_devices(selection))
}

pub fn spark(selection: &Selection) -> String {
    #[derive(Serialize)]
    struct ResourceInformation {
        name: &'static str,
        addresses: Vec<String>,
    }
    json::line(&ResourceInformation {
        name: "gpu",
        addresses: indices(selection),
    })
}

pub fn shortage(snapshot: &Snapshot, wanted: Wanted) -> String {
    let fitting = snapshot
        .gpus
        .iter()
        .filter(|gpu| wanted.accepts(gpu))
        .count();
    format!(
        "{} wanted, but {fitting} of {} can be had",
        count(wanted.gpus, "GPU"),
        snapshot.gpus.len()
    )
}

/// A line for each card.
pub fn reasons(snapshot: &Snapshot, wanted: Wanted) -> String {
    let line = |gpu: &Gpu| {
        let floor = gpu
            .memory()
            .filter(|_| gpu.verdict.is_available() && !wanted.accepts(gpu));
        let floor = floor.map(|memory| {
            format!(
                ", but its {} GiB free is below --min-free",
                gibibytes(memory.free_bytes)
            )
        });
        format!(
            "  {}: {}{}\n",
            plain(&gpu.label()),
            gpu.verdict,
            or_empty(floor)
        )
    };
    snapshot.gpus.iter().map(line).collect()
}
