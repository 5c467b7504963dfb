//! The page that draws the machine. The template escapes every value.

use askama::Template;

use super::{
    causes, pick,
    text::{self, NodeGroup, gibibytes, or_empty},
};
use crate::{
    model::{GpuMemory, Node, Ram, Snapshot},
    select::{self, Wanted},
};

/// The page has no script and loads nothing.
pub const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

#[derive(Template)]
#[template(path = "page.html", config = "src/render/askama.toml")]
struct Page<'a> {
    host: &'a str,
    snapshot: &'a Snapshot,
    /// The shell line that selects the best available GPU, if there is one.
    export_line: Option<String>,
    sockets: Vec<Socket<'a>>,
    links: Vec<Vec<String>>,
}

/// Returns the page as HTML.
pub fn render(snapshot: &Snapshot, host: &str) -> String {
    let one_gpu = Wanted {
        gpus: 1,
        min_free_bytes: 0,
    };
    let best = select::pick(snapshot, one_gpu);
    let page = Page {
        host,
        snapshot,
        export_line: best.as_ref().map(pick::export_devices),
        sockets: sockets(snapshot),
        links: text::link_matrix(snapshot),
    };
    page.render().expect("the template only writes to a string")
}

/// A CPU package and the nodes within it.
struct Socket<'a> {
    /// It is `None` for the section with the nodes that are not within one package.
    number: Option<usize>,
    groups: Vec<NodeGroup<'a>>,
}

/// Returns the sockets in order, and then the section with the nodes that belong to none.
fn sockets(snapshot: &Snapshot) -> Vec<Socket<'_>> {
    let mut sockets: Vec<Socket> = Vec::new();
    for group in text::by_node(snapshot) {
        let number = group.node.and_then(|node| socket_of(snapshot, node));
        match sockets.iter_mut().find(|socket| socket.number == number) {
            Some(socket) => socket.groups.push(group),
            None => sockets.push(Socket {
                number,
                groups: vec![group],
            }),
        }
    }
    sockets.sort_by_key(|socket| socket.number.unwrap_or(usize::MAX));
    sockets
}

/// Returns the number of the package that holds all of a node's CPUs, if it has any and one does.
fn socket_of(snapshot: &Snapshot, node: &Node) -> Option<usize> {
    let cpus = node.cpus.as_ref().ok()?;
    if cpus.is_empty() {
        return None;
    }
    let packages = &snapshot.sample.cpus.as_ref().ok()?.packages;
    packages.iter().position(|package| cpus.is_subset(package))
}

/// A bar's filled share, with its caption.
struct Bar {
    percent: u64,
    caption: String,
}

fn gpu_bar(memory: &GpuMemory) -> Bar {
    let used = gibibytes(memory.used_bytes);
    let total = gibibytes(memory.total_bytes);
    Bar {
        percent: (memory.used_bytes * 100).div_ceil(memory.total_bytes),
        caption: format!("{used} of {total} GiB used"),
    }
}

/// Returns the bar of a node's RAM, or `None` if its size is unknown.
fn ram_bar(ram: &Ram) -> Option<Bar> {
    let total_bytes = *ram.total_bytes.as_ref().ok()?;
    let summary = text::ram(ram)?;
    let Ok(available_bytes) = ram.available_bytes else {
        return Some(Bar {
            percent: 0,
            caption: format!("RAM: {summary}"),
        });
    };
    let used_bytes = total_bytes.saturating_sub(available_bytes);
    // A node may have no memory at all.
    let bytes_per_percent = (total_bytes / 100).max(1);
    Some(Bar {
        percent: used_bytes / bytes_per_percent,
        caption: format!("RAM: {} GiB in use, {summary}", gibibytes(used_bytes)),
    })
}
