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

use super::files;
use crate::model::{CpuSet, Cpus, Gap, Reading};

/// Makes hwloc read `root` and nothing else. It takes these settings from the environment alone.
///
/// # Safety
/// No other thread may exist.
pub unsafe fn prepare_environment(root: &Path) {
    let inherited = env::vars_os().map(|(name, _)| name).filter(|name| name.as_encoded_bytes().starts_with(b"HWLOC_"));
    // SAFETY: the caller has no other thread that could read the environment.
    unsafe {
        inherited.collect::<Vec<_>>().into_iter().for_each(|name| env::remove_var(name));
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
    Ok(Topology::builder().with_flags(flags)?.with_cpu_cache_type_filter(TypeFilter::KeepNone)?)
}

/// An hwloc set can be infinite.
pub(super) fn ids(set: impl Iterator<Item = impl Into<usize>>) -> CpuSet {
    set.map_while(|id| u16::try_from(id.into()).ok()).map(u32::from).collect()
}

pub(super) fn cpus_of(object: &TopologyObject) -> CpuSet {
    object.cpuset().map(|set| ids(set.iter_set())).unwrap_or_default()
}

pub(super) fn cpus(topology: &Topology) -> Reading<Arc<Cpus>> {
    // A core or package may be an empty shell around offline CPUs.
    let sets = |kind: ObjectType| topology.objects_with_type(kind).map(cpus_of).filter(|set| !set.is_empty());
    let online: CpuSet = sets(ObjectType::PU).filter_map(|pu| pu.iter().next()).collect();
    if online.is_empty() {
        return Err(Gap::Unsupported);
    }
    let cores: Vec<CpuSet> = sets(ObjectType::Core).collect();
    let core_of = cores.iter().zip(0..).flat_map(|(pus, core)| pus.iter().map(move |pu| (pu, core))).collect();
    Ok(Arc::new(Cpus { online, packages: sets(ObjectType::Package).collect(), cores: cores.len(), core_of }))
}

pub struct CpuReader {
    folder: PathBuf,
    /// With the text of `online` at the time.
    loaded: Option<(Option<String>, Arc<Cpus>)>,
}

impl CpuReader {
    pub fn new(root: &Path) -> Self {
        Self { folder: root.join("sys/devices/system/cpu"), loaded: None }
    }

    pub fn read(&mut self) -> Reading<Arc<Cpus>> {
        let online = files::optional(files::text(&self.folder.join("online")))?;
        if let Some((_, cpus)) = self.loaded.as_ref().filter(|(then, _)| *then == online) {
            return Ok(cpus.clone());
        }
        self.check(online.as_deref())?;
        let topology = builder().and_then(|builder| Ok(builder.build()?));
        let cpus = cpus(&topology.map_err(|error| files::failed(&self.folder, error))?)?;
        self.loaded = Some((online, cpus.clone()));
        Ok(cpus)
    }

    /// Where hwloc cannot read the CPUs, it silently describes the running machine instead.
    fn check(&self, online: Option<&str>) -> Reading<()> {
        let online: Option<CpuSet> = online.map(str::parse).transpose().map_err(|e| files::failed(&self.folder, e))?;
        let is_online = |name: &str| {
            let id = name.strip_prefix("cpu").and_then(|id| id.parse().ok());
            id.is_some_and(|id| online.as_ref().is_none_or(|online| online.contains(id)))
        };
        let names = files::required(&self.folder, files::names(&self.folder))?;
        let described = names.iter().any(|name| is_online(name) && self.folder.join(name).join("topology").is_dir());
        if described { Ok(()) } else { Err(files::failed(&self.folder, "no online CPU has a topology folder")) }
    }
}
