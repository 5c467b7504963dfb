//! The values of the flags that have a fixed set of them.

use clap::ValueEnum;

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
pub enum CpuBinding {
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ColourChoice {
    Auto,
    Always,
    Never,
}
