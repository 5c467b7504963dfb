//! Takes the steps of one read request, and reports each as soon as it has its result.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use nvml_wrapper::Device;

use super::{
    calls, details,
    errors::unsupported_if_no_such_index,
    evidence::{Capabilities, EvidenceReader},
    identity::{self, Completeness},
    library::Library,
    nvlinks,
    parent::{self, lock},
    probe::Probe,
    xids::XidWatch,
};
use crate::{
    model::{Detail, Gap, LinkEnd, NvmlIndex, Reading},
    read::nvml::protocol::{Facts, Failure, Progress, ReadRequest, Report, Step},
};

/// All that the tasks of a worker share.
pub struct Cards {
    pub library: Library,
    pub xids: XidWatch,

    known: Mutex<BTreeMap<NvmlIndex, Arc<IdentifiedCard>>>,
}

/// A card that this worker has identified. Its locks are never held during a call, because another
/// task of the same card may be running.
struct IdentifiedCard {
    device: Device<'static>,
    completeness: Completeness,
    facts: Mutex<Facts>,
    capabilities: Mutex<Capabilities>,
    /// No link was found. That is not among the facts, because MIG mode hides a card's links.
    lacks_nvlinks: Mutex<bool>,
}

/// Why a task ends before its last step.
enum Interruption {
    Cancelled,
    Refused(Gap),
    Outdated(Failure),
}

impl Cards {
    pub fn new(library: Library) -> Self {
        Self {
            xids: XidWatch::new(&library),
            library,
            known: Mutex::default(),
        }
    }

    pub fn run_task(&'static self, request: &ReadRequest, probe: &Probe) {
        match self.take_steps(request, probe) {
            Ok(()) => {}
            Err(Interruption::Cancelled) => probe.report(Progress::Abandoned),
            Err(Interruption::Refused(gap)) => probe.report(Progress::Refused(gap)),
            Err(Interruption::Outdated(failure)) => {
                parent::report(Report::Outdated(failure));
                probe.report(Progress::Abandoned);
            }
        }
    }

    fn take_steps(&'static self, request: &ReadRequest, probe: &Probe) -> Result<(), Interruption> {
        let card = self.open_card(request, probe)?;
        for (position, step) in request.steps.iter().enumerate() {
            if position > 0 && probe.is_cancelled() {
                return Err(Interruption::Cancelled);
            }
            let result = match step {
                Step::Evidence => self.read_evidence(&card, probe),
                Step::WatchXids => Some(self.watch_xids(&card, probe)),
                Step::Detail(detail) => {
                    Some(Progress::Detail(*detail, card.read_detail(*detail, probe)))
                }
            };
            check_for_loss(probe)?;
            probe.report(result.ok_or(Interruption::Cancelled)?);
        }
        Ok(())
    }

    /// Gets the card's handle, and reports its identity if the parent may not have it.
    fn open_card(
        &self,
        request: &ReadRequest,
        probe: &Probe,
    ) -> Result<Arc<IdentifiedCard>, Interruption> {
        let index = request.task.card;
        let known = lock(&self.known).get(&index).cloned();
        // A task without evidence follows one that has just checked the library and the handle.
        if let Some(card) = &known
            && request.identify.is_none()
            && !request.steps.contains(&Step::Evidence)
        {
            return Ok(card.clone());
        }

        self.library
            .check_is_current(probe)
            .map_err(Interruption::Outdated)?;
        let device =
            probe.call(|| unsupported_if_no_such_index(self.library.nvml.device_by_index(index.0)));
        check_for_loss(probe)?;
        let device = device.map_err(Interruption::Refused)?;

        if let Some(card) = known
            && calls::handle_id(&card.device) == calls::handle_id(&device)
            && card.completeness != Completeness::Partial
        {
            if request.identify.is_some() {
                let identity = lock(&card.facts).identity.clone();
                probe.report(Progress::Identified(identity));
            }
            return Ok(card);
        }
        let remembered = request.identify.as_deref().unwrap_or_default();
        let card = Arc::new(self.identify(device, remembered, probe)?);
        lock(&self.known).insert(index, card.clone());
        Ok(card)
    }

    fn identify(
        &self,
        device: Device<'static>,
        remembered: &[Facts],
        probe: &Probe,
    ) -> Result<IdentifiedCard, Interruption> {
        let identified = identity::identify(&self.library, &device, probe, remembered);
        if let Ok((facts, completeness)) = &identified {
            probe.report(Progress::Identified(facts.identity.clone()));
            if *completeness == Completeness::Whole && !remembered.contains(facts) {
                probe.report(Progress::Learned(facts.clone()));
            }
        }
        check_for_loss(probe)?;
        let (facts, completeness) = identified.map_err(Interruption::Refused)?;
        Ok(IdentifiedCard {
            device,
            completeness,
            facts: Mutex::new(facts),
            capabilities: Mutex::default(),
            lacks_nvlinks: Mutex::new(false),
        })
    }

    /// Returns `None` if the task was cancelled meanwhile.
    fn read_evidence(&self, card: &IdentifiedCard, probe: &Probe) -> Option<Progress> {
        let nvlinks = card.read_nvlinks(probe)?;
        let reader = EvidenceReader {
            library: &self.library,
            device: &card.device,
            probe,
        };
        let mut capabilities = *lock(&card.capabilities);
        let evidence = probe.unless_cancelled(|| reader.read(&mut capabilities, nvlinks));
        *lock(&card.capabilities) = capabilities;
        Some(Progress::Evidence(Box::new(evidence?)))
    }

    fn watch_xids(&'static self, card: &IdentifiedCard, probe: &Probe) -> Progress {
        let identity = lock(&card.facts).identity.clone();
        if identity.uuid.is_some() {
            self.xids.add(&card.device, identity, probe);
        }
        Progress::WatchingXids
    }
}

impl IdentifiedCard {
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

    fn read_detail(&self, detail: Detail, probe: &Probe) -> Reading<u64> {
        if let Some(Some(value)) = details::place_among_facts(detail, &mut lock(&self.facts)) {
            return Ok(*value);
        }
        let value = details::read(detail, &self.device, probe)?;
        if details::place_among_facts(detail, &mut lock(&self.facts)).is_some() {
            self.update_facts(probe, |facts| {
                if let Some(place) = details::place_among_facts(detail, facts) {
                    *place = Some(value);
                }
            });
        }
        Ok(value)
    }

    /// Changes the facts, and tells the parent if they are different for that.
    fn update_facts(&self, probe: &Probe, change: impl FnOnce(&mut Facts)) {
        let mut facts = lock(&self.facts);
        let before = facts.clone();
        change(&mut facts);
        if *facts != before && self.completeness == Completeness::Whole {
            probe.report(Progress::Learned(facts.clone()));
        }
    }
}

/// Any call can show that the driver or the card is gone.
fn check_for_loss(probe: &Probe) -> Result<(), Interruption> {
    if let Some(status) = probe.driver_status() {
        return Err(Interruption::Outdated(Failure::new(
            status,
            "the driver went away",
        )));
    }
    if probe.card_is_lost() {
        return Err(Interruption::Refused(Gap::Lost));
    }
    Ok(())
}
