//! The machine on one terminal screen.

use super::text::{self, gibibytes, or_empty, plain};
use crate::model::{Gpu, GpuMemory, Snapshot, State, Verdict};

const BAR_CELLS: u64 = 10;
const MAX_HOLDERS: usize = 4;

pub fn render(snapshot: &Snapshot, links: bool, colour: bool) -> String {
    let mut lines = vec![
        text::machine(snapshot),
        plain(&text::availability(snapshot)),
    ];
    let width = snapshot
        .gpus
        .iter()
        .map(|gpu| text::model(gpu).chars().count())
        .max()
        .unwrap_or(0);
    for (node, gpus) in text::by_node(snapshot) {
        lines.push(node.map_or("Node unknown".into(), |node| {
            let ram = text::ram(&node.ram).map(|ram| format!(", RAM {ram}"));
            format!(
                "Node {}: {}{}",
                node.id,
                text::node_cpus(snapshot, node),
                or_empty(ram)
            )
        }));
        lines.extend(
            gpus.into_iter()
                .flat_map(|gpu| gpu_lines(gpu, width, colour)),
        );
        lines.extend(
            text::accelerators(snapshot, &node)
                .iter()
                .map(|card| format!("    {card}")),
        );
    }
    if links && !snapshot.gpus.is_empty() {
        let matrix = text::link_matrix(snapshot);
        let width = matrix.iter().flatten().map(String::len).max().unwrap_or(0);
        let nics = ["Nearest NICs".into()].into_iter().chain(
            snapshot
                .gpus
                .iter()
                .map(|gpu| plain(&text::nics(gpu).join(", "))),
        );
        lines.push(String::new());
        for (row, nics) in matrix.iter().zip(nics) {
            lines.push(
                row.iter()
                    .map(|cell| format!("{cell:width$} "))
                    .chain([nics])
                    .collect(),
            );
        }
    }
    lines
        .iter()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}

fn gpu_lines(gpu: &Gpu, width: usize, colour: bool) -> Vec<String> {
    let (index, address, model) = (
        or_empty(gpu.index),
        or_empty(gpu.identity.address),
        plain(text::model(gpu)),
    );
    let mut lines = vec![format!(
        "{index:>3} {address:12} {model:width$} {} {}",
        bar(gpu.memory()),
        paint(&gpu.verdict, colour)
    )];
    lines.extend(held_by(text::holders(&gpu.workloads, &gpu.owners)));
    for slice in &gpu.slices {
        let name = plain(&format!(
            "MIG {}",
            or_empty(slice.readings.profile.as_ref())
        ));
        let (memory, width) = (bar(slice.readings.usage.memory.as_ref().ok()), width + 11);
        lines.push(format!(
            "      {name:width$} {memory} {}",
            paint(&slice.verdict, colour)
        ));
        lines.extend(held_by(text::holders(&slice.workloads, &[])));
    }
    lines
}

fn held_by(mut holders: Vec<String>) -> Option<String> {
    if holders.len() > MAX_HOLDERS {
        let more = holders.drain(MAX_HOLDERS..).count();
        holders.push(format!("{more} more"));
    }
    (!holders.is_empty()).then(|| format!("      held by {}", plain(&holders.join(", "))))
}

fn bar(memory: Option<&GpuMemory>) -> String {
    let cells = memory.map(|memory| {
        let filled = (memory.used_bytes * BAR_CELLS).div_ceil(memory.total_bytes) as usize;
        let figures = format!(
            "{}/{}",
            gibibytes(memory.used_bytes),
            gibibytes(memory.total_bytes)
        );
        format!(
            "[{:.<cells$}] {figures:>11} GiB",
            "#".repeat(filled),
            cells = BAR_CELLS as usize
        )
    });
    format!("{:28}", or_empty(cells))
}

fn paint(verdict: &Verdict, colour: bool) -> String {
    let code = match verdict.state() {
        State::Available => 32,
        State::Busy => 33,
        State::Faulty => 31,
        State::Disabled => 36,
        State::Unknown => 35,
    };
    if colour {
        format!("\x1b[{code}m{verdict}\x1b[0m")
    } else {
        verdict.to_string()
    }
}
