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

use super::numa;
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
    let core_of = cores
        .iter()
        .zip(0..)
        .flat_map(|(pus, core)| pus.iter().map(move |pu| (pu, core)))
        .collect();
    Ok(Arc::new(Cpus {
        online,
        packages: sets(ObjectType::Package).collect(),
        cores: cores.len(),
        core_of,
    }))
}

pub struct CpuReader {
    root: PathBuf,
    /// With the CPUs that the kernel had online then.
    loaded: Option<(CpuSet, Arc<Cpus>)>,
}

impl CpuReader {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            loaded: None,
        }
    }

    pub fn read(&mut self) -> Reading<Arc<Cpus>> {
        let online = numa::online_cpus(&self.root)?;
        if let Some((_, cpus)) = self.loaded.as_ref().filter(|(then, _)| *then == online) {
            return Ok(cpus.clone());
        }
        let folder = self.root.join(numa::CPUS);
        check_cpus(&folder, &online)?;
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

/// hwloc reads a mask of any size, miscounts by one that is cut short, and silently describes the running machine if it
/// finds none.
fn check_cpus(folder: &Path, online: &CpuSet) -> Reading<()> {
    let mut described = false;
    for cpu in online.iter() {
        let path = |name: &str| folder.join(format!("cpu{cpu}/topology/{name}"));
        let mask = |name: &str| files::optional(files::parse_with(&path(name), CpuSet::from_mask));
        for (name, older_name) in [
            ("core_cpus", "thread_siblings"),
            ("package_cpus", "core_siblings"),
        ] {
            let Some(siblings) =
                mask(name)?.map_or_else(|| mask(older_name), |mask| Ok(Some(mask)))?
            else {
                continue;
            };
            if !siblings.contains(cpu) {
                return Err(files::failed(&path(name), "it lacks its own CPU"));
            }
            described = true;
        }
        ["die_cpus", "cluster_cpus"]
            .into_iter()
            .try_for_each(|name| mask(name).map(drop))?;
    }
    if described {
        Ok(())
    } else {
        Err(files::failed(folder, "no online CPU has a topology"))
    }
}

/// hwloc reads these whole too.
fn check_nodes(root: &Path) -> Reading<()> {
    let nodes = numa::online_nodes(root)?;
    let mut names = nodes
        .iter()
        .map(|node| format!("node{node}/cpumap"))
        .chain(["online".into()]);
    names.try_for_each(|name| {
        files::optional(files::text(&root.join(numa::NODES).join(name))).map(drop)
    })
}
