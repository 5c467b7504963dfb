//! The NUMA nodes that are a GPU's memory. The driver serves these files and can block, so they are a source of their own.

use std::path::{Path, PathBuf};

use crate::model::{NodeSet, Reading};
use crate::read::files;

pub struct GpuNodeReader {
    folder: PathBuf,
    loaded_for: NodeSet,
    nodes: NodeSet,
}

impl GpuNodeReader {
    pub fn new(root: &Path) -> Self {
        Self {
            folder: root.join("proc/driver/nvidia/gpus"),
            loaded_for: NodeSet::default(),
            nodes: NodeSet::default(),
        }
    }

    /// `candidates` are the nodes with memory and no CPUs; the answer changes only with them.
    pub fn read(&mut self, candidates: NodeSet) -> Reading<NodeSet> {
        if candidates != self.loaded_for {
            let mut nodes = NodeSet::default();
            for card in files::optional(files::names(&self.folder))?.unwrap_or_default() {
                let status =
                    files::optional(files::text(&self.folder.join(card).join("numa_status")))?;
                nodes.extend(
                    status.and_then(|status| files::field(&status, "Node")?.parse::<u32>().ok()),
                );
            }
            (self.loaded_for, self.nodes) = (candidates, nodes);
        }
        Ok(self.nodes.clone())
    }
}
