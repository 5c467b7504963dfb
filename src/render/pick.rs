//! A selection in the forms that shells and schedulers take, and why there is none.

use itertools::Itertools;
use serde::Serialize;

use super::{
    causes, json,
    text::{count, gibibytes, or_empty, plain, uuids},
};
use crate::{
    model::{Gpu, Snapshot},
    select::{Selection, Wanted},
};

/// Returns the numbers that name the GPUs in `CUDA_VISIBLE_DEVICES`.
pub fn cuda_indices(selection: &Selection) -> String {
    selection
        .gpus
        .iter()
        .map(|gpu| or_empty(gpu.cuda_index))
        .join(",")
}

/// The value is quoted only where a shell could take it for more than one word.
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
    let devices = export_devices(selection);
    let cpus = export("TOPO_LOCAL_CPULIST", &selection.cpus.to_string());
    let nodes = export("TOPO_LOCAL_NUMA_NODES", &selection.nodes.to_string());
    format!("{devices}\n{cpus}\n{nodes}\n")
}

/// Spark's tasks give an address to CUDA as a device number, in the environment that they inherit.
pub fn spark(selection: &Selection) -> String {
    #[derive(Serialize)]
    struct ResourceInformation {
        name: &'static str,
        addresses: Vec<String>,
    }
    let addresses = selection.gpus.iter().map(|gpu| or_empty(gpu.runtime_index));
    json::line(&ResourceInformation {
        name: "gpu",
        addresses: addresses.collect(),
    })
}

/// Returns a line for each chosen GPU that is not healthy.
pub fn degraded_picks(snapshot: &Snapshot, selection: &Selection) -> String {
    let mut lines = String::new();
    for gpu in &selection.gpus {
        let ailments = gpu.verdict.ailments();
        if !ailments.is_empty() {
            let mut sentences = ailments
                .iter()
                .map(|cause| causes::sentence(snapshot, gpu, *cause));
            let line = format!(
                "topo-exporter: for lack of a healthy GPU, took {}, which is {}. {}",
                gpu.label(),
                gpu.verdict,
                sentences.join(" ")
            );
            lines += &(plain(&line) + "\n");
        }
    }
    lines
}

pub fn shortage(snapshot: &Snapshot, wanted: Wanted) -> String {
    let acceptable = snapshot
        .gpus
        .iter()
        .filter(|gpu| wanted.accepts(gpu))
        .count();
    format!(
        "{} wanted, but {acceptable} of {} can be had",
        count(wanted.gpus, "GPU"),
        snapshot.gpus.len()
    )
}

/// Returns a line for each card.
pub fn reasons(snapshot: &Snapshot, wanted: Wanted) -> String {
    snapshot
        .gpus
        .iter()
        .map(|gpu| reason_line(gpu, wanted))
        .collect()
}

fn reason_line(gpu: &Gpu, wanted: Wanted) -> String {
    let mut line = format!("  {}: {}", plain(&gpu.label()), gpu.verdict);
    if let Some(memory) = gpu.memory()
        && gpu.verdict.is_available()
        && !wanted.accepts(gpu)
    {
        let free = gibibytes(memory.free_bytes);
        line += &format!(", but its {free} GiB free is below --min-free");
    }
    line + "\n"
}
