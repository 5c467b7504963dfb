//! NUMA nodes from sysfs. hwloc hides GPU-memory nodes and lends CPUs to nodes without any, so it is not asked.

use std::path::{Path, PathBuf};

pub use super::online::online_nodes;
use super::{
    memory,
    online::{NODES, online_cpus},
};
use crate::model::{CpuSet, Gap, HugePages, Node, NodeId, NodeSet, Ram, Reading, failure};
use crate::read::files;

/// What changes only when CPUs or nodes come and go.
struct Fixed {
    node: Node,
    folder: PathBuf,
    huge_page_sizes_kib: Vec<u64>,
}

pub struct NumaReader {
    root: PathBuf,
    loaded_for: Option<(NodeSet, Reading<CpuSet>)>,
    fixed: Vec<Fixed>,
}

impl NumaReader {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            loaded_for: None,
            fixed: Vec::new(),
        }
    }

    pub fn read(&mut self) -> Reading<Vec<Node>> {
        let online = (
            online_nodes(&self.root)?,
            online_cpus(&self.root).map(|online| online.ids),
        );
        let flat = online.0.is_empty();
        if self.loaded_for.as_ref() != Some(&online) {
            self.fixed = self.load(&online.0, &online.1)?;
            let whole = self
                .fixed
                .iter()
                .all(|f| failure(&f.node.cpus).is_none() && failure(&f.node.distances).is_none());
            self.loaded_for = whole.then_some(online);
        }
        let node = |fixed: &Fixed| Node {
            ram: memory::read(&if flat {
                self.root.join("proc/meminfo")
            } else {
                fixed.folder.join("meminfo")
            }),
            huge_pages: fixed
                .huge_page_sizes_kib
                .iter()
                .filter_map(|kib| huge_pages(&fixed.folder, *kib))
                .collect(),
            ..fixed.node.clone()
        };
        Ok(self.fixed.iter().map(node).collect())
    }

    fn load(&self, nodes: &NodeSet, online_cpus: &Reading<CpuSet>) -> Reading<Vec<Fixed>> {
        if nodes.is_empty() {
            // A kernel without NUMA treats the machine as node 0.
            return Ok(vec![fixed(
                NodeId(0),
                self.root.join("sys/kernel/mm"),
                online_cpus.clone(),
                Err(Gap::Unsupported),
            )?]);
        }
        let load = |id: u32| {
            let folder = self.root.join(NODES).join(format!("node{id}"));
            let cpus = node_cpus(&folder)
                .and_then(|cpus| Ok(cpus.intersection(online_cpus.as_ref().map_err(Gap::clone)?)));
            let distances = distances(&folder, nodes);
            fixed(NodeId(id), folder, cpus, distances)
        };
        nodes.iter().map(load).collect()
    }
}

fn fixed(
    id: NodeId,
    folder: PathBuf,
    cpus: Reading<CpuSet>,
    distances: Reading<Vec<(NodeId, u64)>>,
) -> Reading<Fixed> {
    let pools = files::optional(files::names(&folder.join("hugepages")))?.unwrap_or_default();
    let size = |name: &String| {
        name.strip_prefix("hugepages-")?
            .strip_suffix("kB")?
            .parse()
            .ok()
    };
    let node = Node {
        id,
        cpus,
        ram: Ram::unread(Gap::Late),
        huge_pages: Vec::new(),
        distances,
    };
    Ok(Fixed {
        node,
        folder,
        huge_page_sizes_kib: pools.iter().filter_map(size).collect(),
    })
}

fn node_cpus(folder: &Path) -> Reading<CpuSet> {
    let list = folder.join("cpulist");
    let mask = || {
        files::required(
            &list,
            files::parse_with(&folder.join("cpumap"), CpuSet::from_mask),
        )
    };
    files::optional(files::parse(&list))?.map_or_else(mask, Ok)
}

/// A row has one entry for each online node, whatever their ids.
fn distances(folder: &Path, nodes: &NodeSet) -> Reading<Vec<(NodeId, u64)>> {
    let row: Vec<u64> = files::parse_with(&folder.join("distance"), |row| {
        row.split_whitespace().map(str::parse).collect()
    })?;
    if row.len() == nodes.len() {
        Ok(nodes.iter().map(NodeId).zip(row).collect())
    } else {
        Err(Gap::Unsupported)
    }
}

fn huge_pages(folder: &Path, size_kib: u64) -> Option<HugePages> {
    let pool = folder.join(format!("hugepages/hugepages-{size_kib}kB"));
    let pages = files::parse(&pool.join("nr_hugepages"))
        .ok()
        .filter(|pages| *pages > 0)?;
    Some(HugePages {
        size_bytes: size_kib.checked_mul(1024)?,
        pages,
        free_pages: files::parse(&pool.join("free_hugepages")),
    })
}
