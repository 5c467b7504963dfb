//! The page that draws the machine. The template escapes every value.

use askama::Template;

use super::{
    pick,
    text::{self, gibibytes, or_empty},
};
use crate::{
    model::{Gpu, GpuMemory, Node, Ram, Snapshot},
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
    copy: Option<String>,
    sockets: Vec<Socket<'a>>,
    links: Vec<Vec<String>>,
}

struct Socket<'a> {
    number: Option<usize>,
    nodes: Vec<(Option<&'a Node>, Vec<&'a Gpu>)>,
}

/// A bar's filled share, with its caption.
struct Bar {
    percent: u64,
    caption: String,
}

fn gpu_bar(memory: &GpuMemory) -> Bar {
    let caption = format!(
        "{} of {} GiB used",
        gibibytes(memory.used_bytes),
        gibibytes(memory.total_bytes)
    );
    Bar {
        percent: (memory.used_bytes * 100).div_ceil(memory.total_bytes),
        caption,
    }
}

fn ram_bar(ram: &Ram) -> Option<Bar> {
    let total = *ram.total_bytes.as_ref().ok()?;
    let used = total.saturating_sub(*ram.available_bytes.as_ref().unwrap_or(&total));
    let in_use = ram
        .available_bytes
        .is_ok()
        .then(|| format!("{} GiB in use, ", gibibytes(used)));
    let caption = format!("RAM: {}{}", or_empty(in_use), text::ram(ram)?);
    Some(Bar {
        percent: used / (total / 100).max(1),
        caption,
    })
}

pub fn render(snapshot: &Snapshot, host: &str) -> String {
    let packages = snapshot
        .sample
        .cpus
        .as_ref()
        .map_or(&[][..], |cpus| &cpus.packages);
    let mut sockets: Vec<Socket> = Vec::new();
    for (node, gpus) in text::by_node(snapshot) {
        // A node that spans sockets belongs to none.
        let cpus = node
            .and_then(|node| node.cpus.as_ref().ok())
            .filter(|cpus| !cpus.is_empty());
        let number = cpus.and_then(|cpus| {
            packages
                .iter()
                .position(|package| package.intersection(cpus) == *cpus)
        });
        match sockets.iter_mut().find(|socket| socket.number == number) {
            Some(socket) => socket.nodes.push((node, gpus)),
            None => sockets.push(Socket {
                number,
                nodes: vec![(node, gpus)],
            }),
        }
    }
    sockets.sort_by_key(|socket| (socket.number.is_none(), socket.number));
    let copy = select::pick(
        snapshot,
        Wanted {
            gpus: 1,
            min_free_bytes: 0,
        },
    )
    .map(|best| pick::export_devices(&best));
    let page = Page {
        host,
        snapshot,
        copy,
        sockets,
        links: text::link_matrix(snapshot),
    };
    page.render().expect("the template only writes to a string")
}
