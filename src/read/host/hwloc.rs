//! Packages, cores and PUs, from hwloc.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use hwlocality::{
    Topology,
    object::{TopologyObject, types::ObjectType},
    topology::builder::{BuildFlags, TopologyBuilder, TypeFilter},
};

use super::{
    online::{CPUS, NODES, OnlineCpus, online_cpus, online_nodes},
    siblings,
};
use crate::model::{CpuSet, Cpus, Gap, Reading};
use crate::read::files;

/// Makes hwloc read `root` and nothing else. It takes these settings from the environment alone.
///
/// # Safety
/// No other thread may exist.
pub unsafe fn prepare_environment(root: &Path) {
    let inherited = env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"HWLOC_"));
    // SAFETY: the caller has no other thread that could read the environment.
    unsafe {
        inherited
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|name| env::remove_var(name));
        // Plugins could load NVML into this process.
        env::set_var("HWLOC_PLUGINS_PATH", "");
        env::set_var("HWLOC_HIDE_ERRORS", "2");
        if root != Path::new("/") {
            env::set_var("HWLOC_FSROOT", root);
        }
    }
}

pub(super) fn builder() -> anyhow::Result<TopologyBuilder> {
    let flags = BuildFlags::INCLUDE_DISALLOWED | BuildFlags::DONT_CHANGE_BINDING;
    Ok(Topology::builder().with_flags(flags)?)
}

/// An hwloc set can be infinite.
pub(super) fn ids(set: impl Iterator<Item = impl Into<usize>>) -> CpuSet {
    set.map_while(|id| u16::try_from(id.into()).ok())
        .map(u32::from)
        .collect()
}

pub(super) fn cpus_of(object: &TopologyObject) -> CpuSet {
    object
        .cpuset()
        .map(|set| ids(set.iter_set()))
        .unwrap_or_default()
}

pub(super) fn cpus(topology: &Topology) -> Reading<Arc<Cpus>> {
    // A core or package may be an empty shell around offline CPUs.
    let sets = |kind: ObjectType| {
        topology
            .objects_with_type(kind)
            .map(cpus_of)
            .filter(|set| !set.is_empty())
    };
    let online: CpuSet = sets(ObjectType::PU)
        .filter_map(|pu| pu.iter().next())
        .collect();
    if online.is_empty() {
        return Err(Gap::Unsupported);
    }
    let cores: Vec<CpuSet> = sets(ObjectType::Core).collect();
    let packages = sets(ObjectType::Package).collect();
    Ok(Arc::new(Cpus::new(online, packages, &cores)))
}

pub struct CpuReader {
    root: PathBuf,
    /// With the CPUs that the kernel had online then.
    loaded: Option<(OnlineCpus, Arc<Cpus>)>,
}

impl CpuReader {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            loaded: None,
        }
    }

    pub fn read(&mut self) -> Reading<Arc<Cpus>> {
        let online = online_cpus(&self.root)?;
        if let Some((_, cpus)) = self.loaded.as_ref().filter(|(then, _)| *then == online) {
            return Ok(cpus.clone());
        }
        let folder = self.root.join(CPUS);
        // This also guards hwloc, which reads a mask of any size, miscounts by one that is cut
        // short, and silently describes the running machine if it finds none.
        let from_masks = siblings::read(&folder, &online.ids)?;
        // hwloc would describe only the CPUs that the list names.
        if online.list_is_wrong {
            let cpus = Arc::new(from_masks);
            self.loaded = Some((online, cpus.clone()));
            return Ok(cpus);
        }
        check_nodes(&self.root)?;
        let topology = builder().and_then(|builder| {
            Ok(builder
                .with_cpu_cache_type_filter(TypeFilter::KeepNone)?
                .build()?)
        });
        let cpus = cpus(&topology.map_err(|error| files::failed(&folder, error))?)?;
        self.loaded = Some((online, cpus.clone()));
        Ok(cpus)
    }
}

/// hwloc reads these whole too.
fn check_nodes(root: &Path) -> Reading<()> {
    let nodes = online_nodes(root)?;
    let mut names = nodes
        .iter()
        .map(|node| format!("node{node}/cpumap"))
        .chain(["online".into()]);
    names.try_for_each(|name| files::optional(files::text(&root.join(NODES).join(name))).map(drop))
}
