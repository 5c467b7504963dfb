//! The machine on one terminal screen.

use super::{
    causes,
    text::{self, gibibytes, or_empty, plain},
};
use crate::model::{Gpu, GpuMemory, Node, Slice, Snapshot, State, Verdict};

const BAR_CELLS: usize = 10;
/// The width of a bar with its figures.
const MEMORY_WIDTH: usize = 28;
/// A slice's name starts this many columns to the left of its GPU's model.
const SLICE_NAME_OVERHANG: usize = 11;
/// Any further holders are only counted.
const MAX_HOLDERS: usize = 4;

// These are the codes of ANSI foreground colours.
const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
const MAGENTA: u8 = 35;
const CYAN: u8 = 36;

/// Returns the output of `status`. With `links`, it ends with the table of links.
pub fn render(snapshot: &Snapshot, links: bool, colour: bool) -> String {
    let models = snapshot.gpus.iter().map(text::model);
    let model_width = models.map(|model| model.chars().count()).max().unwrap_or(0);
    let mut lines = vec![
        text::machine(snapshot),
        plain(&text::availability(snapshot)),
    ];
    for group in text::by_node(snapshot) {
        lines.push(match group.node {
            Some(node) => node_line(snapshot, node),
            None => "Node unknown".into(),
        });
        for gpu in group.gpus {
            lines.extend(gpu_lines(snapshot, gpu, model_width, colour));
        }
        for accelerator in group.accelerators {
            lines.push(format!("    {accelerator}"));
        }
    }
    if links && !snapshot.gpus.is_empty() {
        lines.push(String::new());
        lines.extend(link_lines(snapshot));
    }
    lines
        .iter()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}

fn node_line(snapshot: &Snapshot, node: &Node) -> String {
    let cpus = text::node_cpus(snapshot, node);
    match text::ram(&node.ram) {
        Some(ram) => format!("Node {}: {cpus}, RAM {ram}", node.id),
        None => format!("Node {}: {cpus}", node.id),
    }
}

/// Returns a GPU's own line, followed by what is wrong with it, its holders and its slices.
fn gpu_lines(snapshot: &Snapshot, gpu: &Gpu, model_width: usize, colour: bool) -> Vec<String> {
    let index = or_empty(gpu.index);
    let address = or_empty(gpu.identity.address);
    let model = plain(text::model(gpu));
    let memory = or_empty(gpu.memory().map(memory_bar));
    let verdict = verdict(&gpu.verdict, colour);
    let mut lines = vec![format!(
        "{index:>3} {address:12} {model:model_width$} {memory:MEMORY_WIDTH$} {verdict}"
    )];
    if let Some(explanation) = causes::explain(snapshot, gpu, &gpu.verdict) {
        lines.push(format!("      {}", plain(&explanation)));
    }
    lines.extend(holders_line(text::holders(&gpu.workloads, &gpu.owners)));
    for slice in &gpu.slices {
        lines.push(slice_line(slice, model_width, colour));
        lines.extend(holders_line(text::holders(&slice.workloads, &[])));
    }
    lines
}

/// Returns a slice's line, whose memory and verdict line up with those of its GPU.
fn slice_line(slice: &Slice, model_width: usize, colour: bool) -> String {
    let profile = plain(&or_empty(slice.readings.profile.as_ref()));
    let name = format!("MIG {profile}");
    let name_width = model_width + SLICE_NAME_OVERHANG;
    let memory = or_empty(slice.readings.usage.memory.as_ref().ok().map(memory_bar));
    let verdict = verdict(&slice.verdict, colour);
    format!("      {name:name_width$} {memory:MEMORY_WIDTH$} {verdict}")
}

/// Returns the line that says who holds a GPU or a slice, or `None` if nobody does.
fn holders_line(mut holders: Vec<String>) -> Option<String> {
    if holders.is_empty() {
        return None;
    }
    if holders.len() > MAX_HOLDERS {
        let more = holders.len() - MAX_HOLDERS;
        holders.truncate(MAX_HOLDERS);
        holders.push(format!("{more} more"));
    }
    Some(format!("      held by {}", plain(&holders.join(", "))))
}

/// Returns a text such as `[###.......]   20.0/79.6 GiB`. Any use at all fills one cell.
fn memory_bar(memory: &GpuMemory) -> String {
    let filled_cells = (memory.used_bytes * BAR_CELLS as u64).div_ceil(memory.total_bytes);
    let filled = "#".repeat(filled_cells as usize);
    let used = gibibytes(memory.used_bytes);
    let total = gibibytes(memory.total_bytes);
    let figures = format!("{used}/{total}");
    format!("[{filled:.<BAR_CELLS$}] {figures:>11} GiB")
}

/// Returns a verdict as text, in the colour of its state if `colour` is set.
fn verdict(verdict: &Verdict, colour: bool) -> String {
    if !colour {
        return verdict.to_string();
    }
    let code = match verdict.state() {
        State::Available if verdict.degradations().is_empty() => GREEN,
        State::Available => YELLOW,
        State::Busy => YELLOW,
        State::Faulty => RED,
        State::Disabled => CYAN,
        State::Unknown => MAGENTA,
    };
    format!("\x1b[{code}m{verdict}\x1b[0m")
}

/// Returns the table of links, with each GPU's nearest NICs as its last column.
fn link_lines(snapshot: &Snapshot) -> Vec<String> {
    let matrix = text::link_matrix(snapshot);
    let cell_width = matrix.iter().flatten().map(String::len).max().unwrap_or(0);
    let mut nic_column = vec!["Nearest NICs".to_owned()];
    for gpu in &snapshot.gpus {
        nic_column.push(plain(&text::nics(gpu).join(", ")));
    }
    let mut lines = Vec::new();
    for (row, nics) in matrix.iter().zip(nic_column) {
        let cells = row.iter().map(|cell| format!("{cell:cell_width$} "));
        lines.push(cells.collect::<String>() + &nics);
    }
    lines
}
