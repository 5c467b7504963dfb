//! A card that this worker has identified, with what it has learned of it since.

use std::sync::{Arc, Mutex};

use itertools::Itertools;
use nvml_wrapper::Device;

use super::{
    calls,
    details::{self, Averages, DetailReader},
    evidence::{Capabilities, EvidenceReader},
    identity::Completeness,
    library::Library,
    nvlinks,
    parent::lock,
    probe::Probe,
};
use crate::{
    model::{
        Detail, DetailValue, Evidence, Gap, Identity, LinkEnd, Reading, RecoveryAction, failure,
    },
    read::nvml::protocol::{Facts, Progress},
};

/// Its locks are never held during a call, because another task of the same card may be running.
pub struct IdentifiedCard {
    pub device: Device<'static>,
    completeness: Completeness,
    facts: Mutex<Facts>,
    capabilities: Mutex<Capabilities>,
    /// No link was found. That is not among the facts, because MIG mode hides a card's links.
    lacks_nvlinks: Mutex<bool>,
    layout: Mutex<Arc<Layout>>,
    averages: Averages,
}

/// What the last evidence says about which details the card has.
#[derive(Default)]
struct Layout {
    /// The numbers of its links, if any of them is up.
    nvlinks: Vec<u32>,
    instances: Vec<u32>,
    /// A card that needs a reset calls much unsupported that it has again afterwards.
    knows_what_it_supports: bool,
}

impl IdentifiedCard {
    pub fn new(device: Device<'static>, facts: Facts, completeness: Completeness) -> Self {
        Self {
            device,
            completeness,
            facts: Mutex::new(facts),
            capabilities: Mutex::default(),
            lacks_nvlinks: Mutex::new(false),
            layout: Mutex::default(),
            averages: Averages::default(),
        }
    }

    pub fn identity(&self) -> Identity {
        lock(&self.facts).identity.clone()
    }

    /// Whether a new handle is this card's, so that it need not be identified again.
    pub fn is_known_by(&self, device: &Device) -> bool {
        calls::handle_id(&self.device) == calls::handle_id(device)
            && self.completeness != Completeness::Partial
    }

    /// Returns `None` if the task was cancelled meanwhile.
    pub fn read_evidence(&self, library: &Library, probe: &Probe) -> Option<Evidence> {
        let nvlinks = self.read_nvlinks(probe)?;
        let reader = EvidenceReader {
            library,
            device: &self.device,
            probe,
        };
        let mut capabilities = *lock(&self.capabilities);
        let evidence = probe.unless_cancelled(|| reader.read(&mut capabilities, nvlinks));
        *lock(&self.capabilities) = capabilities;
        evidence.inspect(|evidence| self.learn_layout(evidence, probe))
    }

    /// Returns `None` if the task was cancelled meanwhile.
    fn read_nvlinks(&self, probe: &Probe) -> Option<Reading<Vec<LinkEnd>>> {
        if *lock(&self.lacks_nvlinks) {
            return Some(Err(Gap::Unsupported));
        }
        let mut links = lock(&self.facts).nvlinks.clone();
        let outcome = if links.is_empty() {
            nvlinks::discover(&self.device, probe).map(|found| links = found)
        } else {
            probe.unless_cancelled(|| nvlinks::refresh(&self.device, probe, &mut links))?
        };
        if let Err(gap) = outcome {
            return Some(Err(gap));
        }
        *lock(&self.lacks_nvlinks) = links.is_empty();
        let far_ends = nvlinks::far_ends(&links);
        self.update_facts(probe, |facts| facts.nvlinks = links);
        Some(far_ends)
    }

    fn learn_layout(&self, evidence: &Evidence, probe: &Probe) {
        let knows_mode = failure(&evidence.mig).is_none();
        if knows_mode && lock(&self.facts).is_split != evidence.is_split() {
            self.update_facts(probe, |facts| {
                facts.is_split = evidence.is_split();
                facts.supports.clear();
            });
            self.averages.clear();
        }
        let mut nvlinks = Vec::new();
        if evidence.nvlinks.as_ref().is_ok_and(|up| !up.is_empty()) {
            nvlinks.extend(lock(&self.facts).nvlinks.iter().map(|link| link.number));
        }
        let slices = evidence.slices().iter();
        let instances = slices.filter_map(|slice| slice.gpu_instance);
        let needs_no_recovery = matches!(
            evidence.recovery_action,
            Ok(RecoveryAction::None) | Err(Gap::Unsupported)
        );
        *lock(&self.layout) = Arc::new(Layout {
            nvlinks,
            instances: instances.unique().collect(),
            knows_what_it_supports: knows_mode && needs_no_recovery && evidence.alarm.is_none(),
        });
    }

    pub fn read_detail(
        &self,
        detail: Detail,
        library: &Library,
        probe: &Probe,
    ) -> Reading<DetailValue> {
        if let Some(Some(value)) = details::place_among_facts(detail, &mut lock(&self.facts)) {
            return Ok(DetailValue::Number(*value));
        }
        let layout = lock(&self.layout).clone();
        let is_supported = lock(&self.facts).supports.get(&detail).copied();
        if is_supported == Some(false) || (detail.is_about_nvlinks() && layout.nvlinks.is_empty()) {
            return Err(Gap::Unsupported);
        }
        let reader = DetailReader {
            nvml: library.nvml,
            device: &self.device,
            probe,
            averages: &self.averages,
            nvlinks: &layout.nvlinks,
            instances: &layout.instances,
        };
        let reading = reader.read(detail);
        if is_supported.is_none() && layout.knows_what_it_supports {
            self.learn_support(detail, &reading, probe);
        }
        if let Ok(DetailValue::Number(value)) = reading {
            if !details::is_possible(detail, value) {
                return Err(Gap::Unsupported);
            }
            self.keep_if_constant(detail, value, probe);
        }
        reading
    }

    /// The first answer counts, so a detail that has once been read is never given up.
    fn learn_support(&self, detail: Detail, reading: &Reading<DetailValue>, probe: &Probe) {
        // The profiling counters of a split card come with its instances, at any time.
        let may_gain_it = detail == Detail::Profile && lock(&self.facts).is_split;
        let is_supported = match reading {
            // An average is late while it has only its first reading.
            Ok(_) | Err(Gap::Late) => true,
            Err(Gap::Unsupported) if !may_gain_it => false,
            Err(_) => return,
        };
        if details::is_asked_once_if_unsupported(detail) {
            self.update_facts(probe, |facts| {
                facts.supports.insert(detail, is_supported);
            });
        }
    }

    fn keep_if_constant(&self, detail: Detail, value: u64, probe: &Probe) {
        if details::place_among_facts(detail, &mut lock(&self.facts)).is_some() {
            self.update_facts(probe, |facts| {
                if let Some(place) = details::place_among_facts(detail, facts) {
                    *place = Some(value);
                }
            });
        }
    }

    /// Changes the facts, and tells the parent if they are different for that.
    fn update_facts(&self, probe: &Probe, change: impl FnOnce(&mut Facts)) {
        let mut facts = lock(&self.facts);
        let before = facts.clone();
        change(&mut facts);
        if *facts != before && self.completeness == Completeness::Whole {
            probe.report(Progress::Learned(Box::new(facts.clone())));
        }
    }
}
