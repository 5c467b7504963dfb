//! The rules that say why a card or a slice cannot take a job.

use std::collections::BTreeSet;

use super::{
    card::{Card, Presence},
    names::Target,
    owners::Allocations,
};
use crate::model::{
    ComputeMode, Evidence, Gap, NvmlStatus, Policy, Process, Reason, RecoveryAction, Sample, State,
    Usage, Verdict, failure,
};

/// The Xids that NVIDIA's device plugin and other monitors treat as fatal, and those for which
/// NVIDIA's catalogue asks for a reset.
const FATAL_XIDS: [u64; 17] = [
    46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158,
];
/// An idle card uses less than this, and the smallest CUDA context uses more.
const IDLE_BYTES: u64 = 64 << 20;
const MPS_SERVER: &str = "nvidia-cuda-mps-server";
/// The kernel cuts the name of a process at this many bytes.
const MAX_PROCESS_NAME_BYTES: usize = 15;

/// The rules, with what they need to know of the whole machine.
pub struct Rules<'a> {
    pub sample: &'a Sample,
    pub policy: &'a Policy,
    pub nvml_status: NvmlStatus,
    pub allocations: &'a Allocations,
}

impl Rules<'_> {
    /// `position` is that of the card in the roster.
    pub fn card_verdict(&self, position: usize, card: &Card) -> Verdict {
        let mut reasons = BTreeSet::from_iter(self.reasons_for_absence(card));
        let mut free = false;
        if let Some(evidence) = card.evidence() {
            reasons.extend(health_reasons(card, evidence));
            let mut usage_reasons = self.usage_reasons(card, evidence, &evidence.usage);
            if reasons.contains(&Reason::Mig) {
                // The driver often withholds the memory and processes of a split card. Its slices
                // have them.
                usage_reasons.retain(|reason| reason.state() != State::Unknown);
            }
            reasons.extend(usage_reasons);
            free = self.is_free(&evidence.usage);
        }
        let has_recovery_action = card
            .evidence()
            .is_some_and(|evidence| evidence.recovery_action.is_ok());
        let is_claimed = match (&self.sample.claims, &card.identity.uuid) {
            (Ok(claims), Some(uuid)) => claims.holds(uuid),
            _ => false,
        };
        let is_allocated = self.allocations.is_allocated(Target::whole_card(position));
        let owner_may_be_unseen = self.allocations.is_incomplete || self.sample.claims.is_err();
        reasons.extend(those_that_hold([
            (
                Reason::Xid,
                !has_recovery_action && self.had_fatal_xid(card),
            ),
            (Reason::Allocated, is_allocated),
            (Reason::Claimed, is_claimed),
            (Reason::AllocationUnknown, owner_may_be_unseen),
        ]));
        Verdict { reasons, free }
    }

    /// A slice shares the faults of its card, but not its load.
    pub fn slice_verdict(
        &self,
        slice: Target,
        usage: &Usage,
        card: &Card,
        card_verdict: &Verdict,
    ) -> Verdict {
        use Reason::{Exclusive, Memory, Mig, Processes, UnattributedMemory};
        let mut reasons = card_verdict.reasons.clone();
        reasons.retain(|reason| {
            !matches!(
                reason,
                Mig | Memory | Processes | Exclusive | UnattributedMemory
            )
        });
        if let Some(evidence) = card.evidence() {
            reasons.extend(self.usage_reasons(card, evidence, usage));
        }
        if self.allocations.is_allocated(slice) {
            reasons.insert(Reason::Allocated);
        }
        Verdict {
            reasons,
            free: self.is_free(usage),
        }
    }

    /// Returns why a card has no evidence, or nothing if it has.
    fn reasons_for_absence(&self, card: &Card) -> Vec<Reason> {
        let driver_failure = match self.nvml_status {
            NvmlStatus::NoDriver => Some(Reason::NoDriver),
            NvmlStatus::DriverMismatch => Some(Reason::DriverMismatch),
            NvmlStatus::Denied => Some(Reason::Denied),
            NvmlStatus::Hung => Some(Reason::DriverHung),
            NvmlStatus::Ok | NvmlStatus::Starting | NvmlStatus::Failed => None,
        };
        match card.presence {
            Presence::Read(_) => Vec::new(),
            Presence::Vfio => vec![Reason::Passthrough],
            Presence::OtherDriver => vec![Reason::OtherDriver],
            Presence::NeedsReset => vec![Reason::ResetRequired],
            Presence::Lost => [Reason::Lost].into_iter().chain(driver_failure).collect(),
            Presence::Hung => vec![driver_failure.unwrap_or(Reason::Hung)],
            Presence::Unreadable | Presence::NotAsked => {
                vec![driver_failure.unwrap_or(Reason::Unreadable)]
            }
        }
    }

    fn had_fatal_xid(&self, card: &Card) -> bool {
        let Some(xids) = card.xids(self.sample) else {
            return false;
        };
        xids.iter().any(|(code, xid)| {
            let age = self.sample.started.duration_since(xid.last);
            FATAL_XIDS.contains(code) && age < self.policy.xid_hold
        })
    }

    fn is_free(&self, usage: &Usage) -> bool {
        usage
            .memory
            .as_ref()
            .is_ok_and(|memory| self.policy.threshold.is_free(memory))
    }

    /// Counts the compute processes and MPS clients, without the MPS server and the ignored names.
    /// Returns `None` if a list could not be read.
    pub fn count_compute_processes(&self, usage: &Usage) -> Option<usize> {
        let compute = usage.compute.as_ref().ok()?;
        if failure(&usage.mps_clients).is_some() {
            return None;
        }
        let mut pids = BTreeSet::new();
        // Some drivers list each process of another PID namespace as PID 0.
        let mut without_pid = 0;
        for process in compute.iter().chain(usage.mps_clients.iter().flatten()) {
            if self.is_ignored(process) {
                continue;
            }
            if process.pid == 0 {
                without_pid += 1;
            } else {
                pids.insert(process.pid);
            }
        }
        Some(pids.len() + without_pid)
    }

    fn is_ignored(&self, process: &Process) -> bool {
        let mut ignored = self.policy.ignored_processes.iter();
        has_name(process, MPS_SERVER) || ignored.any(|name| has_name(process, name))
    }

    /// Applies the rules about memory and processes, to a card or to one of its slices.
    fn usage_reasons(&self, card: &Card, evidence: &Evidence, usage: &Usage) -> Vec<Reason> {
        let is_exclusive = matches!(
            evidence.compute_mode,
            Ok(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)
        );
        let processes = self.count_compute_processes(usage);
        let has_too_many = processes.is_some_and(|count| count > self.policy.max_processes);
        let allows_sharing = self.policy.max_processes > 0 && !is_exclusive;
        let has_hidden_job = processes.is_some() && self.memory_suggests_hidden_job(card, usage);

        // A Jetson has neither memory figures nor a process list, which is no failure.
        let lacks_figures = matches!(usage.memory, Err(Gap::Unsupported));
        let list_failed =
            failure(&usage.compute).is_some() || failure(&usage.mps_clients).is_some();
        let lacks_needed_list = processes.is_none() && !lacks_figures;
        let is_unreadable = failure(&usage.memory).is_some() || list_failed || lacks_needed_list;

        those_that_hold([
            (Reason::Memory, usage.memory.is_ok() && !self.is_free(usage)),
            (Reason::Processes, has_too_many),
            (Reason::Exclusive, is_exclusive && has_own_context(usage)),
            (
                Reason::UnattributedMemory,
                has_hidden_job && !allows_sharing,
            ),
            (Reason::Unreadable, is_unreadable),
            (Reason::Unsupported, lacks_figures),
        ])
    }

    /// Outside the host's PID namespace, the driver lists no process for a job that runs elsewhere.
    fn memory_suggests_hidden_job(&self, card: &Card, usage: &Usage) -> bool {
        let Ok(memory) = &usage.memory else {
            return false;
        };
        // Old drivers count their reserve as used, and the kernel uses memory that is a NUMA node.
        let only_jobs_use_memory =
            memory.reserved_bytes.is_some() && card.identity.memory_node.is_none();
        !self.sample.in_host_pid_namespace
            && only_jobs_use_memory
            && memory.used_bytes > IDLE_BYTES
            && usage.processes().next().is_none()
    }
}

/// Applies the rules that do not depend on what occupies the card.
fn health_reasons(card: &Card, evidence: &Evidence) -> Vec<Reason> {
    let needs_reset = evidence.reset_demanded
        || card.details.reset_demanded()
        || matches!(evidence.recovery_action, Ok(action) if action != RecoveryAction::None);
    let has_memory_fault = evidence.retirement_pending == Ok(true)
        || matches!(evidence.remapped_rows, Ok(rows) if rows.pending || rows.failed);

    // A query that the card supports, and that has failed, may be hiding a fault.
    let failures = [
        failure(&evidence.compute_mode),
        failure(&evidence.recovery_action),
        failure(&evidence.remapped_rows),
        failure(&evidence.retirement_pending),
        failure(&evidence.fabric_ready),
        failure(&evidence.licensed),
        failure(&evidence.mig),
    ];
    let is_unreadable = failures.iter().any(Option::is_some)
        || evidence.mig.as_ref().is_ok_and(|mig| mig.incomplete)
        // Neither an allocation nor a claim could be tied to a card without its UUID.
        || card.identity.uuid.is_none();

    those_that_hold([
        (Reason::ResetRequired, needs_reset),
        (Reason::MemoryFault, has_memory_fault),
        (Reason::Fabric, evidence.fabric_ready == Ok(false)),
        (
            Reason::Prohibited,
            evidence.compute_mode == Ok(ComputeMode::Prohibited),
        ),
        (
            Reason::Mig,
            evidence.mig.as_ref().is_ok_and(|mig| mig.enabled),
        ),
        (Reason::Unlicensed, evidence.licensed == Ok(false)),
        (Reason::Unreadable, is_unreadable),
    ])
}

/// Whether a process holds a context of its own, rather than one that MPS shares.
fn has_own_context(usage: &Usage) -> bool {
    let mps_clients: BTreeSet<u32> = usage
        .mps_clients
        .iter()
        .flatten()
        .map(|client| client.pid)
        .collect();
    let mut compute = usage.compute.iter().flatten();
    compute.any(|process| !has_name(process, MPS_SERVER) && !mps_clients.contains(&process.pid))
}

fn has_name(process: &Process, name: &str) -> bool {
    match process.name.as_deref() {
        Some(cut) if cut.len() == MAX_PROCESS_NAME_BYTES => name.starts_with(cut),
        Some(whole) => whole == name,
        None => false,
    }
}

fn those_that_hold<const N: usize>(rules: [(Reason, bool); N]) -> Vec<Reason> {
    let holding = rules.into_iter().filter(|(_, holds)| *holds);
    holding.map(|(reason, _)| reason).collect()
}
