//! Waits for Xid events, inside the worker.

use std::{
    collections::BTreeMap,
    sync::{Mutex, OnceLock},
    thread,
    time::Duration,
};

use nvml_wrapper::{Device, Nvml, error::NvmlError};
use nvml_wrapper_sys::bindings as sys;

use super::calls::{self, call};
use crate::model::GpuUuid;

const XID_EVENT: u64 = sys::nvmlEventTypeXidCriticalError as u64;
const WAIT_MILLISECONDS: u32 = 3_600_000;

/// One event set for all cards. Pointers are kept as numbers, since NVML lets any thread use them.
pub struct XidWatch {
    nvml: &'static Nvml,
    report: fn(GpuUuid, u64),
    set: OnceLock<Option<usize>>,
    cards: Mutex<BTreeMap<usize, GpuUuid>>,
}

impl XidWatch {
    pub fn new(nvml: &'static Nvml, report: fn(GpuUuid, u64)) -> Self {
        Self {
            nvml,
            report,
            set: OnceLock::new(),
            cards: Mutex::default(),
        }
    }

    /// A card that cannot give events costs only its own; nvml-wrapper would free the whole set.
    pub fn add(&'static self, device: &Device, uuid: GpuUuid) {
        let create = || {
            let mut set = std::ptr::null_mut();
            call!(self.nvml, nvmlEventSetCreate(&mut set))
                .ok()
                .map(|()| set as usize)
        };
        let Some(set) = *self.set.get_or_init(create) else {
            return;
        };
        let handle = calls::handle(device);
        if call!(
            self.nvml,
            nvmlDeviceRegisterEvents(handle, XID_EVENT, set as sys::nvmlEventSet_t)
        )
        .is_ok()
        {
            let mut cards = self.cards.lock().expect("a panic ends the worker");
            if cards.is_empty() {
                thread::spawn(move || self.wait(set));
            }
            cards.insert(handle as usize, uuid);
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.set.get().is_some()
    }

    fn wait(&self, set: usize) {
        loop {
            let mut event: sys::nvmlEventData_t = calls::zeroed();
            match call!(
                self.nvml,
                nvmlEventSetWait_v2(set as sys::nvmlEventSet_t, &mut event, WAIT_MILLISECONDS)
            ) {
                Ok(()) if event.eventType & XID_EVENT != 0 => {
                    let uuid = self
                        .cards
                        .lock()
                        .expect("a panic ends the worker")
                        .get(&(event.device as usize))
                        .cloned();
                    uuid.into_iter()
                        .for_each(|uuid| (self.report)(uuid, event.eventData));
                }
                Err(error) if calls::is_unsupported(&error) => return,
                // The pauses keep a call that returns at once, as it does with a lost card, from spinning.
                Ok(()) | Err(NvmlError::Timeout) => thread::sleep(Duration::from_millis(100)),
                Err(_) => thread::sleep(Duration::from_secs(1)),
            }
        }
    }
}
