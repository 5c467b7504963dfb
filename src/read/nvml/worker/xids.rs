//! Waits for Xid events. nvml-wrapper is not used for that, because it frees the whole event set
//! when one card cannot join it.

use std::{collections::BTreeMap, mem, ptr, sync::Mutex, thread, time::Duration};

use nvml_wrapper::{Device, Nvml, error::NvmlError};
use nvml_wrapper_sys::bindings as sys;

use super::{
    calls::{self, call},
    errors::{self, Outcome},
    library::Library,
    parent::{self, lock},
    probe::Probe,
};
use crate::{
    model::{Gap, GpuUuid},
    read::nvml::protocol::Report,
};

const XID_EVENT: u64 = sys::nvmlEventTypeXidCriticalError as u64;
const WAIT_MILLISECONDS: u32 = 3_600_000;
/// With a lost card the wait returns at once. These pauses keep it from spinning.
const PAUSE_AFTER_NO_EVENT: Duration = Duration::from_millis(100);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// An event set of NVML's. It is never freed.
struct EventSet {
    nvml: &'static Nvml,
    handle: sys::nvmlEventSet_t,
}

// SAFETY: NVML is thread-safe, and only NVML follows the pointer.
unsafe impl Send for EventSet {}
// SAFETY: as for `Send`.
unsafe impl Sync for EventSet {}

impl EventSet {
    fn create(nvml: &'static Nvml) -> Outcome<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the call fills the one pointer that it is given.
        unsafe { call!(nvml, nvmlEventSetCreate(&mut handle)) }?;
        Ok(Self { nvml, handle })
    }

    fn register(&self, device: &Device) -> Outcome<()> {
        // SAFETY: both handles come from this library, and neither is ever freed.
        unsafe {
            call!(
                self.nvml,
                nvmlDeviceRegisterEvents(device.handle(), XID_EVENT, self.handle)
            )
        }
    }

    fn wait(&self) -> Outcome<sys::nvmlEventData_t> {
        // SAFETY: the event holds numbers and a pointer, for which all zeros is a value, and the
        // call fills just that struct.
        unsafe {
            let mut event = mem::zeroed();
            call!(
                self.nvml,
                nvmlEventSetWait_v2(self.handle, &mut event, WAIT_MILLISECONDS)
            )?;
            Ok(event)
        }
    }
}

/// One event set for all cards, and the thread that waits on it.
pub struct XidWatch {
    /// This is absent if events are not wanted, or the driver gives none.
    set: Option<EventSet>,
    /// The registered cards, by their handles.
    cards: Mutex<BTreeMap<usize, GpuUuid>>,
}

impl XidWatch {
    pub fn new(library: &Library) -> Self {
        let set = if library.options.watch_xids {
            EventSet::create(library.nvml).ok()
        } else {
            None
        };
        Self {
            set,
            cards: Mutex::default(),
        }
    }

    /// A card that cannot give events is left out.
    pub fn add(&'static self, device: &Device<'static>, uuid: GpuUuid, probe: &Probe) {
        let Some(set) = &self.set else {
            return;
        };
        let handle = calls::handle_id(device);
        let is_registered = lock(&self.cards).contains_key(&handle);
        if !is_registered && probe.raw_call(|| set.register(device)).is_err() {
            return;
        }
        let mut cards = lock(&self.cards);
        if cards.is_empty() {
            thread::spawn(|| self.report_events(set));
        }
        cards.insert(handle, uuid);
    }

    /// Whether a thread may be waiting inside the library.
    pub fn is_waiting(&self) -> bool {
        !lock(&self.cards).is_empty()
    }

    fn report_events(&self, set: &EventSet) {
        loop {
            match set.wait() {
                Ok(event) if event.eventType & XID_EVENT != 0 => {
                    let uuid = lock(&self.cards).get(&(event.device as usize)).cloned();
                    if let Some(uuid) = uuid {
                        parent::report(Report::Xid(uuid, event.eventData));
                    }
                }
                Ok(_) | Err(NvmlError::Timeout) => thread::sleep(PAUSE_AFTER_NO_EVENT),
                Err(error) if errors::gap(&error) == Gap::Unsupported => return,
                Err(_) => thread::sleep(PAUSE_AFTER_ERROR),
            }
        }
    }
}
