//! The cpuset, affinity mask and CPU quota of a process.

use std::path::{Component, Path, PathBuf};

use procfs::{FromBufRead, MountEntry, ProcessCGroups};

use crate::model::{IdSet, Limits, Reading};
use crate::read::files;

/// A Kubernetes node can have thousands of mounts.
const MOUNTS_MAX_BYTES: u64 = 16 << 20;

/// A process's cgroup and its ancestors up to the mount point, nearest first. In a container the mount point may be the
/// cgroup itself; the folders below it then do not exist, and are passed over.
type Chain = Reading<Vec<PathBuf>>;

struct Chains {
    cpuset: Chain,
    cpu: Chain,
}

pub struct CgroupReader {
    root: PathBuf,
    /// The process's folder in `proc`.
    process: PathBuf,
    must_exist: bool,
    /// With the text of the files that place the process.
    located: Option<([Option<String>; 2], Chains)>,
}

impl CgroupReader {
    pub fn new(root: &Path, pid: Option<u32>) -> Self {
        let process = root
            .join("proc")
            .join(pid.map_or("self".into(), |pid| pid.to_string()));
        Self {
            root: root.into(),
            process,
            must_exist: pid.is_some(),
            located: None,
        }
    }

    pub fn read(&mut self) -> Limits {
        self.try_read().unwrap_or_else(Limits::unread)
    }

    fn try_read(&mut self) -> Reading<Limits> {
        if self.must_exist && !self.process.is_dir() {
            return Err(files::failed(&self.process, "no such process"));
        }
        let file = |name: &str| files::optional(files::text(&self.process.join(name)));
        let (status, place) = (file("status"), [file("cgroup")?, file("cpuset")?]);
        let chains = match self.located.take() {
            Some((then, chains)) if then == place => chains,
            _ => self.locate(place[0].as_deref(), place[1].as_deref())?,
        };
        let allowed = |key: &str, names: [&str; 4]| {
            let mask = status
                .clone()?
                .map_or(Ok(None), |status| mask(&self.process, &status, key))?;
            // The kernel keeps the mask within the cpuset, so the mask is enough where the cgroup is out of sight.
            let cpuset = match &chains.cpuset {
                Err(_) if mask.is_some() => None,
                chain => cpuset(chain.as_ref().map_err(Clone::clone)?, names)?,
            };
            Ok(mask
                .into_iter()
                .chain(cpuset)
                .reduce(|a, b| a.intersection(&b)))
        };
        // Under v1 this goes by the configured set, as hwloc does. Where the effective one is smaller, so is the mask.
        let limits = Limits {
            cpus: allowed(
                "Cpus_allowed",
                [
                    "cpuset.cpus.effective",
                    "cpuset.cpus",
                    "cpus",
                    "cpuset.effective_cpus",
                ],
            ),
            memory_nodes: allowed(
                "Mems_allowed",
                [
                    "cpuset.mems.effective",
                    "cpuset.mems",
                    "mems",
                    "cpuset.effective_mems",
                ],
            ),
            quota_pus: chains.cpu.clone().and_then(|chain| smallest_quota(&chain)),
        };
        self.located = Some((place, chains));
        Ok(limits)
    }

    fn locate(&self, cgroups: Option<&str>, cpuset: Option<&str>) -> Reading<Chains> {
        let path = self.root.join("proc/mounts");
        let mounts =
            files::optional(files::text_up_to(&path, MOUNTS_MAX_BYTES))?.unwrap_or_default();
        let mounts = mounts
            .lines()
            .filter(|line| line.contains("cgroup") || line.contains("cpuset"));
        let mounts: Vec<MountEntry> = mounts
            .flat_map(|line| Vec::from_buf_read(line.as_bytes()))
            .flatten()
            .collect();
        let groups = ProcessCGroups::from_buf_read(cgroups.unwrap_or_default().trim().as_bytes());
        let groups = groups
            .map_err(|_| files::failed(&self.process.join("cgroup"), "malformed"))?
            .0;
        let chain = |controller: &str, otherwise: Option<&str>| {
            let is_v1 = |mount: &&MountEntry| {
                mount.fs_vfstype == controller
                    || (mount.fs_vfstype == "cgroup" && mount.fs_mntops.contains_key(controller))
            };
            let (mount, group) = match mounts.iter().find(is_v1) {
                Some(mount) => (
                    Some(mount),
                    groups
                        .iter()
                        .find(|g| g.controllers.iter().any(|c| c == controller)),
                ),
                None => (
                    mounts.iter().find(|m| m.fs_vfstype == "cgroup2"),
                    groups.iter().find(|g| g.hierarchy == 0),
                ),
            };
            match (
                mount,
                group.map(|group| group.pathname.as_str()).or(otherwise),
            ) {
                (Some(mount), Some(group)) => self.chain(&mount.fs_file, group),
                _ => Ok(Vec::new()),
            }
        };
        Ok(Chains {
            cpuset: chain("cpuset", cpuset),
            cpu: chain("cpu", None),
        })
    }

    fn chain(&self, mount_point: &str, group: &str) -> Chain {
        let group = Path::new(group.trim().trim_start_matches('/'));
        if group.components().any(|part| part == Component::ParentDir) {
            return Err(files::failed(
                &self.process,
                "its cgroup is outside our cgroup namespace",
            ));
        }
        let top = self.root.join(mount_point.trim_start_matches('/'));
        Ok(group
            .ancestors()
            .map(|ancestor| top.join(ancestor))
            .collect())
    }
}

fn mask(process: &Path, status: &str, key: &str) -> Reading<Option<IdSet>> {
    let list = files::field(status, &format!("{key}_list")).map(str::parse);
    let set = list.or_else(|| files::field(status, key).map(IdSet::from_mask));
    set.transpose()
        .map_err(|error| files::failed(&process.join("status"), error))
}

/// The nearest cpuset that is stated; an empty one inherits. For a cgroup that is not there, the mask has to tell.
fn cpuset(chain: &[PathBuf], names: [&str; 4]) -> Reading<Option<IdSet>> {
    let chain = if chain.first().is_some_and(|own| own.is_dir()) {
        chain
    } else {
        &[]
    };
    for path in chain
        .iter()
        .flat_map(|folder| names.map(|name| folder.join(name)))
    {
        if let Some(set) =
            files::optional(files::parse::<IdSet>(&path))?.filter(|set| !set.is_empty())
        {
            return Ok(Some(set));
        }
    }
    Ok(None)
}

fn smallest_quota(chain: &[PathBuf]) -> Reading<Option<f64>> {
    let quotas: Vec<Option<f64>> = chain
        .iter()
        .map(|folder| quota(folder))
        .collect::<Reading<_>>()?;
    Ok(quotas.into_iter().flatten().reduce(f64::min))
}

fn quota(folder: &Path) -> Reading<Option<f64>> {
    let file = |name: &str| files::optional(files::text(&folder.join(name)));
    let text = match file("cpu.max")? {
        Some(v2) => v2,
        None => match file("cpu.cfs_quota_us")? {
            Some(v1) if v1.trim() != "-1" => {
                format!("{v1} {}", file("cpu.cfs_period_us")?.unwrap_or_default())
            }
            _ => return Ok(None),
        },
    };
    let words: Vec<&str> = text.split_whitespace().collect();
    match (
        words.first(),
        &words
            .iter()
            .map(|word| word.parse::<u64>().ok())
            .collect::<Vec<_>>()[..],
    ) {
        (Some(&"max"), _) => Ok(None),
        (_, &[Some(quota), Some(period @ 1..)]) => Ok(Some(quota as f64 / period as f64)),
        _ => Err(files::failed(folder, "malformed CPU quota")),
    }
}
