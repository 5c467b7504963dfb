//! Runs all readers at once, each against the deadline, so that one that fails or blocks costs only its own readings.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{
    AccessibleTo, Draft, SessionMode, Settings,
    blocking::{Blocking, Queue},
};
use crate::{
    model::{
        Allocation, Answer, Binding, Driver, Gap, Health, Limits, NodeSet, NvmlStatus, PciAddress,
        Ram, Reading, Sample, Scheduler, Source, failure,
    },
    read::{
        claims,
        host::{
            cgroup::CgroupReader, gpu_nodes::GpuNodeReader, hwloc::CpuReader, memory,
            numa::NumaReader, pci::PciReader,
        },
        nvml::{Options, Supervisor},
        owners::{kubelet, slurm, users::UserReader},
        process,
    },
};

struct Host {
    cpus: Blocking<CpuReader>,
    nodes: Blocking<NumaReader>,
    gpu_nodes: Blocking<GpuNodeReader>,
    ram: Blocking<PathBuf>,
    cgroup: Option<Blocking<CgroupReader>>,
    pci: Blocking<PciReader>,
}

pub struct Sources<'a> {
    settings: &'a Settings,
    in_host_pid_namespace: bool,
    host: Option<Host>,
    pub nvml: Option<Supervisor>,
    claims: Blocking<PathBuf>,
    slurm: Option<Blocking<[PathBuf; 2]>>,
    users: Option<Blocking<UserReader>>,
    user_names: Arc<BTreeMap<u32, String>>,
}

/// What a sample holds before any reader has answered.
pub fn pending(settings: &Settings) -> Sample {
    let mut sample = Sample::pending();
    if let Some(described) = &settings.described {
        sample = Sample {
            started: sample.started,
            timestamp: sample.timestamp,
            ..described.clone()
        };
        sample.sources.insert(
            Source::Xml,
            Health {
                problem: None,
                duration: Duration::ZERO,
            },
        );
    } else if matches!(settings.accessible_to, AccessibleTo::Host) {
        sample.limits = Limits::NONE;
    }
    if settings.library.is_none() {
        sample.driver = Driver::without_gpus(NvmlStatus::NoDriver);
    }
    let schedulers = [
        (Scheduler::Slurm, &settings.slurm_job_dir),
        (Scheduler::Kubernetes, &settings.kubelet_socket),
    ];
    sample.allocations = schedulers
        .into_iter()
        .filter(|(_, place)| place.is_some())
        .map(|(on, _)| (on, Err(Gap::Late)))
        .collect();
    sample
}

/// Runs one reader and records its health. `store` keeps the result and names the first thing that is missing from it.
async fn run<T>(
    (draft, deadline): (&Draft, Instant),
    source: Source,
    read: impl Future<Output = Reading<T>>,
    store: impl FnOnce(&mut Sample, Reading<T>) -> Option<Gap>,
) {
    let began = Instant::now();
    let health = |problem: Option<Gap>| Health {
        problem,
        duration: began.elapsed(),
    };
    draft.write(|sample| drop(sample.sources.insert(source, health(Some(Gap::Late)))));
    let reading = timeout_at(deadline, read).await.unwrap_or(Err(Gap::Late));
    draft.write(|sample| {
        let problem = store(sample, reading);
        sample.sources.insert(source, health(problem));
    });
}

fn keep<T>(place: &mut Reading<T>, reading: Reading<T>) -> Option<Gap> {
    *place = reading;
    failure(place).cloned()
}

fn ram_problem(ram: &Ram) -> Option<&Gap> {
    [&ram.total_bytes, &ram.free_bytes, &ram.available_bytes]
        .into_iter()
        .find_map(failure)
}

impl Host {
    fn new(settings: &Settings, queue: &Queue) -> Self {
        let root = &settings.root;
        let pid = match settings.accessible_to {
            AccessibleTo::Itself => Some(None),
            AccessibleTo::Process(pid) => Some(Some(pid)),
            AccessibleTo::Host => None,
        };
        Self {
            cpus: queue.reader(CpuReader::new(root)),
            nodes: queue.reader(NumaReader::new(root)),
            gpu_nodes: queue.reader(GpuNodeReader::new(root)),
            ram: queue.reader(root.join("proc/meminfo")),
            cgroup: pid.map(|pid| queue.reader(CgroupReader::new(root, pid))),
            pci: queue.reader(PciReader::new(root)),
        }
    }

    async fn read(&self, round: (&Draft, Instant)) {
        let cpus = run(
            round,
            Source::Cpu,
            self.cpus.read(CpuReader::read),
            |sample, cpus| keep(&mut sample.cpus, cpus),
        );
        let ram = run(
            round,
            Source::Memory,
            self.ram.read(|path| Ok(memory::read(path))),
            |sample, ram| {
                sample.ram = ram.unwrap_or_else(Ram::unread);
                ram_problem(&sample.ram).cloned()
            },
        );
        let pci = run(
            round,
            Source::Pci,
            self.pci.read(PciReader::read),
            |sample, bus| {
                let problem = bus.as_ref().ok().and_then(|(_, problem)| problem.clone());
                keep(&mut sample.bus, bus.map(|(bus, _)| bus)).or(problem)
            },
        );
        tokio::join!(
            cpus,
            ram,
            pci,
            self.read_nodes(round),
            self.read_limits(round)
        );
    }

    async fn read_nodes(&self, round: (&Draft, Instant)) {
        let mut candidates = NodeSet::default();
        run(
            round,
            Source::Numa,
            self.nodes.read(NumaReader::read),
            |sample, nodes| {
                let problem = keep(&mut sample.nodes, nodes);
                candidates.extend(
                    sample
                        .nodes()
                        .iter()
                        .filter(|node| !node.has_cpus() && !node.is_empty())
                        .map(|node| node.id.0),
                );
                let mut nodes = sample.nodes().iter();
                problem.or_else(|| {
                    nodes
                        .find_map(|n| {
                            failure(&n.cpus)
                                .or(ram_problem(&n.ram))
                                .or(failure(&n.distances))
                        })
                        .cloned()
                })
            },
        )
        .await;
        if !candidates.is_empty() {
            let read = self.gpu_nodes.read(|reader| reader.read(candidates));
            run(round, Source::GpuNodes, read, |sample, nodes| {
                keep(&mut sample.gpu_nodes, nodes)
            })
            .await;
        }
    }

    async fn read_limits(&self, round: (&Draft, Instant)) {
        let Some(cgroup) = &self.cgroup else { return };
        run(
            round,
            Source::Cgroup,
            cgroup.read(|reader| Ok(reader.read())),
            |sample, limits| {
                sample.limits = limits.unwrap_or_else(Limits::unread);
                let Limits {
                    cpus,
                    memory_nodes,
                    quota_pus,
                } = &sample.limits;
                failure(cpus)
                    .or(failure(memory_nodes))
                    .or(failure(quota_pus))
                    .cloned()
            },
        )
        .await;
    }
}

impl<'a> Sources<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let queue = Queue::default();
        let in_host_pid_namespace = process::in_host_pid_namespace();
        let options = |library: &PathBuf| Options {
            library: library.into(),
            root: settings.root.clone().into(),
            // They matter only to whose memory it is.
            graphics_processes: settings.users || !in_host_pid_namespace,
            uids: settings.users,
            held: settings.serving && settings.session != SessionMode::PerScrape,
        };
        Self {
            settings,
            in_host_pid_namespace,
            host: settings
                .described
                .is_none()
                .then(|| Host::new(settings, &queue)),
            nvml: settings.library.as_ref().map(|library| {
                Supervisor::new(
                    options(library),
                    settings.policy.hang_after,
                    settings.timeout,
                )
            }),
            claims: queue.reader(settings.claims_dir.clone()),
            slurm: settings
                .slurm_job_dir
                .clone()
                .map(|folder| queue.reader([folder, settings.root.clone()])),
            users: settings
                .users
                .then(|| queue.reader(UserReader::new(&settings.root))),
            user_names: Arc::default(),
        }
    }

    /// Returns after each thing that the worker says between samples.
    pub async fn idle(&mut self) {
        match &mut self.nvml {
            Some(nvml) => nvml.idle().await,
            None => std::future::pending().await,
        }
    }

    pub async fn read(&mut self, draft: &Draft, end: Instant) {
        let Settings {
            timeout,
            serving,
            policy,
            ..
        } = self.settings;
        // The rest of the time is for user names, letting go of the driver, and the reply.
        let reserve = (*timeout / 10).min(Duration::from_millis(100));
        let deadline = end - reserve;
        // Starting and each call may both take their time.
        let local_deadline = if *serving {
            deadline
        } else {
            deadline + policy.hang_after * 2
        };
        draft.write(|sample| {
            sample.in_host_pid_namespace = self.in_host_pid_namespace;
            sample.user_names = self.users.is_some().then(|| self.user_names.clone());
        });
        // A subcommand on a crowded machine can wait for its own kernel, but a scheduler has the timeout to answer in.
        let (round, scheduler_round) = ((draft, local_deadline), (draft, deadline));
        let began = Instant::now();
        let publish = |nvml: &Supervisor| {
            draft.write(|sample| {
                sample.driver = nvml.driver();
                sample.sources.insert(
                    Source::Nvml,
                    Health {
                        problem: driver_problem(&sample.driver),
                        duration: began.elapsed(),
                    },
                );
            });
        };
        let driver = async {
            let Some(nvml) = &mut self.nvml else { return };
            nvml.sample(local_deadline, publish).await;
            publish(nvml);
        };
        let host = async {
            let Some(host) = &self.host else { return };
            host.read(round).await;
        };
        let claims = self.claims.read(|folder| claims::read(folder));
        let claims = run(round, Source::Claims, claims, |sample, claims| {
            keep(&mut sample.claims, claims)
        });
        let allocate = |scheduler: Scheduler| {
            move |sample: &mut Sample, read: Reading<Vec<Allocation>>| {
                keep(
                    sample
                        .allocations
                        .entry(scheduler)
                        .or_insert(Err(Gap::Late)),
                    read,
                )
            }
        };
        let slurm = async {
            let Some(slurm) = &self.slurm else { return };
            run(
                scheduler_round,
                Source::Slurm,
                slurm.read(|[folder, root]| slurm::read(folder, root)),
                allocate(Scheduler::Slurm),
            )
            .await;
        };
        let kubernetes = async {
            let Some(socket) = &self.settings.kubelet_socket else {
                return;
            };
            run(
                scheduler_round,
                Source::Kubernetes,
                Box::pin(kubelet::read(socket)),
                allocate(Scheduler::Kubernetes),
            )
            .await;
        };
        tokio::join!(driver, host, claims, slurm, kubernetes);

        if let Some(nvml) = &mut self.nvml {
            nvml.try_device_files(draft.read(not_given), local_deadline)
                .await;
            draft.write(|sample| sample.driver = nvml.driver());
        }
        if let Some(users) = &self.users {
            let uids = draft.read(uids);
            let deadline = if *serving {
                end - reserve / 2
            } else {
                Instant::now() + *timeout
            };
            run(
                (draft, deadline),
                Source::Users,
                users.read(move |reader| reader.read(&uids)),
                |sample, names| {
                    names
                        .map(|names| {
                            (self.user_names, sample.user_names) = (names.clone(), Some(names))
                        })
                        .err()
                },
            )
            .await;
        }
    }
}

/// A card that fails is news for its verdict; the source is down when the driver is, or a card is late.
fn driver_problem(driver: &Driver) -> Option<Gap> {
    let late = driver
        .slots
        .iter()
        .any(|slot| matches!(slot.answer, Answer::Silent(_)));
    driver
        .problem
        .clone()
        .map(Gap::Failed)
        .or(late.then_some(Gap::Late))
}

fn not_given(sample: &Sample) -> Vec<PciAddress> {
    let given: BTreeSet<PciAddress> = sample
        .driver
        .slots
        .iter()
        .filter_map(|slot| slot.identity.as_ref()?.address)
        .collect();
    let on_bus = sample.bus.iter().flat_map(|bus| &bus.gpus);
    on_bus
        .filter(|(address, binding)| **binding == Binding::Usual && !given.contains(address))
        .map(|(address, _)| *address)
        .collect()
}

fn uids(sample: &Sample) -> BTreeSet<u32> {
    let cards = sample.driver.slots.iter().filter_map(|slot| {
        if let Answer::Read(card) = &slot.answer {
            Some(card)
        } else {
            None
        }
    });
    let usages = cards.flat_map(|card| {
        card.slices()
            .iter()
            .map(|slice| &slice.usage)
            .chain([&card.usage])
    });
    usages
        .flat_map(|usage| usage.processes().filter_map(|process| process.uid))
        .collect()
}
