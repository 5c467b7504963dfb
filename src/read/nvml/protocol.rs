//! What the supervisor and its worker say to each other: a line of JSON each, over the worker's standard input.
//! Both ends are the same executable, so nothing here is stable.

use std::{collections::BTreeMap, ffi::OsString};

use serde::{Deserialize, Serialize};

use crate::model::{
    DeviceFile, GpuUuid, Identity, NvmlStatus, PciAddress, Reading, Readings, Versions,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub library: OsString,
    pub root: OsString,
    pub graphics_processes: bool,
    pub uids: bool,
    /// The session is meant to last, so it is worth watching for Xids and trimming memory.
    pub held: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Start(Options),
    /// By NVML's index.
    Read(Vec<usize>),
    TryDeviceFiles(Vec<PciAddress>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Started { versions: Versions, count: usize },
    Ended(Ending),
    Identified(usize, Identity),
    Answered(usize, Reading<Box<Readings>>),
    DeviceFiles(Vec<(PciAddress, DeviceFile)>),
    Xid(GpuUuid, u64),
}

/// The session did not start, or no longer matches the machine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    pub status: NvmlStatus,
    pub problem: String,
}

pub type DeviceFiles = BTreeMap<PciAddress, DeviceFile>;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages hold no map and no float");
    line.push(b'\n');
    line
}
