//! The one definition of the command line. Help, completions, the man page and `docs/flags.md` come
//! from it.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, builder::BoolishValueParser};

use super::values::{self, choice};
use crate::{
    http::ListenAddress,
    model::{CardName, FailOn, Mask, Threshold, parse_duration},
    sampler::{AccessibleTo, SessionMode},
    select::Wanted,
};

pub const COMMON: &str = "Machine and policy";

/// Which GPUs can take a job now, why the others cannot, and which CPUs, memory and NICs are next
/// to each
#[derive(Parser)]
#[command(
    name = "topo-exporter",
    version,
    args_conflicts_with_subcommands = true,
    args_override_self = true
)]
#[command(
    after_help = "Without a subcommand it serves. Exit codes: 0 yes, 1 no, 2 error; `run` exits as \
                  its command does, or 125."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: Serve,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve metrics, the page and the JSON API over HTTP
    Serve(Serve),
    /// Print one scrape
    Metrics(Metrics),
    /// Show the machine and the verdict of each GPU
    Status(Status),
    /// Exit 1, with a line per problem, if a GPU is faulty, unknown or missing
    Check(Check),
    /// Drop what is remembered of one GPU or of all, after a change made on purpose
    Forget(Forget),
    /// Print the best available GPUs
    Pick(Pick),
    /// Pick GPUs, claim them, bind to their CPUs and memory, and execute a command
    Run(Run),
    /// Print where this process runs and which GPUs it sees
    Whereami(Whereami),
    /// Print this node's lines for Slurm's gres.conf
    Gres(Common),
    /// Print shell completions
    Completions {
        /// The shell to complete for
        #[arg(value_parser = choice::<clap_complete::Shell>())]
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

impl Command {
    /// Returns `None` for a subcommand that does not read the machine.
    pub fn common(&self) -> Option<&Common> {
        match self {
            Self::Serve(Serve { common, .. })
            | Self::Metrics(Metrics { common, .. })
            | Self::Gres(common)
            | Self::Status(Status { common, .. })
            | Self::Check(Check { common, .. })
            | Self::Forget(Forget { common, .. })
            | Self::Pick(Pick { common, .. })
            | Self::Run(Run { common, .. })
            | Self::Whereami(Whereami { common, .. }) => Some(common),
            Self::Completions { .. } | Self::Man => None,
        }
    }
}

#[derive(Args)]
pub struct Serve {
    /// Where to listen; repeatable, or separated by commas
    #[arg(
        long = "web.listen-address",
        env = "TOPO_WEB_LISTEN_ADDRESS",
        value_name = "ADDRESS",
        default_value = ":10074",
        value_delimiter = ','
    )]
    pub listen: Vec<ListenAddress>,
    /// TLS and basic auth, in the Prometheus exporter-toolkit's format
    #[arg(
        long = "web.config.file",
        env = "TOPO_WEB_CONFIG_FILE",
        value_name = "FILE"
    )]
    pub web_config: Option<PathBuf>,
    /// Keep the GPUs' health in this feature file of Kubernetes's Node Feature Discovery
    #[arg(long = "nfd.file", env = "TOPO_NFD_FILE", value_name = "FILE")]
    pub nfd_file: Option<PathBuf>,
    #[command(flatten)]
    pub recovery: Recovery,
    #[command(flatten)]
    pub exposition: Exposition,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Metrics {
    #[command(flatten)]
    pub exposition: Exposition,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Exposition {
    /// Add dcgm-exporter's series, under the names of this release of it
    #[arg(
        long = "metrics.dcgm",
        env = "TOPO_METRICS_DCGM",
        value_name = "RELEASE",
        value_parser = choice::<DcgmRelease>()
    )]
    pub dcgm: Option<DcgmRelease>,
    /// Do not read energy, PCIe replays and the NVLink counters
    #[arg(
        long = "no-collector.counters",
        env = "TOPO_NO_COLLECTOR_COUNTERS",
        value_parser = BoolishValueParser::new()
    )]
    pub no_counters: bool,
    /// Do not read the profiling counters
    #[arg(
        long = "no-collector.profiling",
        env = "TOPO_NO_COLLECTOR_PROFILING",
        value_parser = BoolishValueParser::new()
    )]
    pub no_profiling: bool,
}

#[derive(Args)]
pub struct Status {
    /// Add the link matrix and the nearest NICs
    #[arg(long)]
    pub links: bool,
    /// With json, the document of /api/v1/snapshot
    #[arg(long, default_value = "text", value_parser = choice::<Format>())]
    pub format: Format,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Check {
    /// The classes of problem that count, separated by commas: faulty, driver, degraded, unknown
    #[arg(long, value_name = "CLASSES", default_value = "faulty,driver,unknown")]
    pub fail_on: FailOn,
    #[command(flatten)]
    pub recovery: Recovery,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Recovery {
    /// A health check counts a GPU as faulty until it has been sound for this long, such as 30m
    #[arg(
        long = "recover-after",
        env = "TOPO_RECOVER_AFTER",
        value_name = "DURATION",
        default_value = "0s",
        value_parser = parse_duration
    )]
    pub after: Duration,
}

#[derive(Args)]
pub struct Forget {
    /// A PCI address, a UUID or its start, or the index that the service gives the GPU
    #[arg(value_parser = values::card_name)]
    pub gpu: Option<CardName>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Whereami {
    /// Both formats print one line
    #[arg(long, default_value = "text", value_parser = choice::<Format>())]
    pub format: Format,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Need {
    /// How many GPUs
    #[arg(
        long,
        value_name = "N",
        default_value = "1",
        value_parser = Wanted::parse_gpus,
        allow_negative_numbers = true
    )]
    pub gpus: usize,
    /// The least free memory that each must have, such as 20GiB
    #[arg(long, value_name = "SIZE", value_parser = Wanted::parse_size)]
    pub min_free: Option<u64>,
    /// Try again each second for this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub struct Pick {
    #[command(flatten)]
    pub need: Need,
    /// How to print them
    #[arg(long, default_value = "uuid", value_parser = choice::<PickFormat>())]
    pub format: PickFormat,
    /// Claim them for as long as this process lives
    #[arg(long, value_name = "PID", value_parser = values::pid)]
    pub claim_for: Option<u32>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub need: Need,
    /// With local, run on the GPUs' accessible local CPUs
    #[arg(long, default_value = "local", value_parser = choice::<Bind>())]
    pub bind: Bind,
    /// Prefer the GPUs' NUMA nodes, interleave over them, use only them, or set no policy
    #[arg(long, default_value = "local", value_parser = choice::<MemoryPolicy>())]
    pub memory: MemoryPolicy,
    /// The command and its arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        value_hint = clap::ValueHint::CommandWithArguments
    )]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(next_help_heading = COMMON)]
pub struct Common {
    /// A file with lines of TOPO_NAME=value. If this is not set, it is
    /// /etc/topo-exporter/settings.env, if that exists
    #[arg(long = "config.file", env = "TOPO_CONFIG_FILE", value_name = "FILE")]
    pub config_file: Option<PathBuf>,
    /// A GPU is free when more than this percentage of its memory is; up to 1 it needs a % sign
    #[arg(
        long = "gpu.free-threshold",
        env = "TOPO_GPU_FREE_THRESHOLD",
        value_name = "PERCENT",
        default_value = "90",
        allow_negative_numbers = true
    )]
    pub threshold: Threshold,
    /// all, none, or indices, UUIDs and PCI addresses separated by commas; it overrides
    /// CUDA_VISIBLE_DEVICES and TS_VISIBLE_DEVICES
    #[arg(
        long = "gpu.visible",
        env = "TOPO_GPU_VISIBLE",
        value_name = "GPUS",
        allow_negative_numbers = true
    )]
    pub visible: Option<Mask>,
    /// How many GPUs should be visible and not lost
    #[arg(
        long = "gpu.expected",
        env = "TOPO_GPU_EXPECTED",
        value_name = "N",
        value_parser = values::count,
        allow_negative_numbers = true
    )]
    pub expected: Option<u32>,
    /// A GPU with more compute processes is busy; raise it where jobs share cards
    #[arg(
        long = "gpu.max-processes",
        env = "TOPO_GPU_MAX_PROCESSES",
        value_name = "N",
        default_value = "0",
        value_parser = values::count,
        allow_negative_numbers = true
    )]
    pub max_processes: u32,
    /// Process names that do not make a GPU busy, separated by commas
    #[arg(
        long = "gpu.ignore-processes",
        env = "TOPO_GPU_IGNORE_PROCESSES",
        value_name = "NAMES",
        value_delimiter = ','
    )]
    pub ignore_processes: Vec<String>,
    /// Pods or jobs whose allocations do not make a GPU busy, as NAME or NAMESPACE/NAME, separated
    /// by commas; * stands for any text
    #[arg(
        long = "gpu.ignore-workloads",
        env = "TOPO_GPU_IGNORE_WORKLOADS",
        value_name = "NAMES",
        value_delimiter = ','
    )]
    pub ignore_workloads: Vec<String>,
    /// How long a fatal Xid keeps a GPU faulty, and a fatal SXid keeps it degraded
    #[arg(
        long = "gpu.xid-hold",
        env = "TOPO_GPU_XID_HOLD",
        value_name = "DURATION",
        default_value = "15m",
        value_parser = parse_duration
    )]
    pub xid_hold: Duration,
    /// Whose cpuset, affinity and quota to report: self, a PID, or host for every online CPU and no
    /// quota
    #[arg(
        long = "cpu.accessible-to",
        env = "TOPO_CPU_ACCESSIBLE_TO",
        value_name = "WHOM",
        default_value = "self",
        value_parser = values::accessible_to
    )]
    pub accessible_to: AccessibleTo,
    /// How long the service reuses a sample; 0s turns reuse off
    #[arg(
        long = "sample.min-interval",
        env = "TOPO_SAMPLE_MIN_INTERVAL",
        value_name = "DURATION",
        default_value = "200ms",
        value_parser = parse_duration
    )]
    pub min_interval: Duration,
    /// How long a request waits for readings; it then gets what has arrived. If this is not set, it
    /// is 2s, and longer while calls keep returning and the scraper allows it
    #[arg(
        long = "sample.timeout",
        env = "TOPO_SAMPLE_TIMEOUT",
        value_name = "DURATION",
        value_parser = values::positive_duration
    )]
    pub timeout: Option<Duration>,
    /// The NVML library to load, if not libnvidia-ml.so.1
    #[arg(long = "nvml.library", env = "TOPO_NVML_LIBRARY", value_name = "FILE")]
    pub library: Option<PathBuf>,
    /// When a call or a start that has not returned counts as hung
    #[arg(
        long = "nvml.hang-after",
        env = "TOPO_NVML_HANG_AFTER",
        value_name = "DURATION",
        default_value = "30s",
        value_parser = values::positive_duration
    )]
    pub hang_after: Duration,
    /// Whether to keep the driver open between scrapes; auto does, unless a GPU is faulty or waits
    /// for a MIG change
    #[arg(
        long = "nvml.session",
        env = "TOPO_NVML_SESSION",
        value_name = "MODE",
        default_value = "auto",
        value_parser = choice::<SessionMode>()
    )]
    pub session: SessionMode,
    /// Where to learn who holds each GPU, separated by commas; these publish names
    #[arg(
        long,
        env = "TOPO_OWNERS",
        value_name = "SOURCES",
        default_value = "none",
        value_delimiter = ',',
        value_parser = choice::<Owner>()
    )]
    pub owners: Vec<Owner>,
    /// The kubelet's pod-resources socket
    #[arg(
        long = "kubelet.socket",
        env = "TOPO_KUBELET_SOCKET",
        value_name = "FILE",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    pub kubelet_socket: PathBuf,
    /// Where the Slurm prolog writes its job files
    #[arg(
        long = "slurm.job-dir",
        env = "TOPO_SLURM_JOB_DIR",
        value_name = "DIR",
        default_value = "/run/topo-exporter/slurm"
    )]
    pub slurm_job_dir: PathBuf,
    /// The folder of claims, which all users of a machine must share
    #[arg(
        long = "claims.dir",
        env = "TOPO_CLAIMS_DIR",
        value_name = "DIR",
        default_value = "/run/lock/topo-exporter"
    )]
    pub claims_dir: PathBuf,
    /// If this folder exists, the service keeps there what it has seen, and subcommands read that
    #[arg(
        long = "state.dir",
        env = "TOPO_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/topo-exporter"
    )]
    pub state_dir: PathBuf,
    /// Read /sys, /proc and /dev/kmsg below this folder
    #[arg(
        long = "path.rootfs",
        env = "TOPO_PATH_ROOTFS",
        value_name = "DIR",
        default_value = "/"
    )]
    pub root: PathBuf,
    /// Describe the machine of this hwloc export instead: no live readings, and no NVML unless
    /// --nvml.library is given
    #[arg(long = "topology.xml", env = "TOPO_TOPOLOGY_XML", value_name = "FILE")]
    pub xml: Option<PathBuf>,
    /// The least level that is logged
    #[arg(
        long = "log.level",
        env = "TOPO_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info",
        value_parser = choice::<LogLevel>()
    )]
    pub log_level: LogLevel,
    /// The format of the log, on standard error
    #[arg(
        long = "log.format",
        env = "TOPO_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        value_parser = choice::<Format>()
    )]
    pub log_format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PickFormat {
    Uuid,
    Index,
    Json,
    Env,
    Spark,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Bind {
    Local,
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MemoryPolicy {
    Local,
    Interleave,
    Bind,
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Owner {
    Users,
    Slurm,
    Kubernetes,
    #[value(alias = "")]
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DcgmRelease {
    #[value(name = "4.8")]
    V4_8,
    #[value(name = "4.9")]
    V4_9,
    Both,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}
