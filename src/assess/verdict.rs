//! The rules that say why a card or a slice cannot take a job.

use std::collections::BTreeSet;

use super::{
    owners::Owners,
    roster::{Card, Presence},
};
use crate::model::{
    ComputeMode, Gap, NvmlStatus, Policy, Process, Readings, Reason, RecoveryAction, Sample, State,
    Usage, Verdict, failure,
};

/// Those that NVIDIA's device plugin and peers treat as fatal, and those for which its catalogue asks for a reset.
const FATAL_XIDS: [u64; 17] = [
    46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158,
];
/// An idle card uses less; the smallest CUDA context uses more.
const IDLE_BYTES: u64 = 64 << 20;
const MPS_SERVER: &str = "nvidia-cuda-mps-server";

pub struct Judge<'a> {
    pub sample: &'a Sample,
    pub policy: &'a Policy,
    pub nvml_status: NvmlStatus,
    pub owners: &'a Owners,
}

fn holding<const N: usize>(rules: [(Reason, bool); N]) -> impl Iterator<Item = Reason> {
    rules
        .into_iter()
        .filter_map(|(reason, holds)| holds.then_some(reason))
}

/// The kernel cuts a name at 15 bytes.
fn is_called(process: &Process, name: &str) -> bool {
    process
        .name
        .as_deref()
        .is_some_and(|own| own == name || (own.len() == 15 && name.starts_with(own)))
}

impl Judge<'_> {
    pub fn card(&self, position: usize, card: &Card) -> Verdict {
        let readings = card.readings();
        let mut reasons: BTreeSet<Reason> = self.absence(card).collect();
        if let Some(readings) = readings {
            reasons.extend(health(readings));
            // A split card's own memory and processes are often withheld; its slices have them.
            let expected_gap = |reason: &Reason| {
                reasons.contains(&Reason::Mig) && reason.state() == State::Unknown
            };
            let usage: Vec<Reason> = self
                .usage(card, readings, &readings.usage)
                .filter(|r| !expected_gap(r))
                .collect();
            reasons.extend(usage);
        }
        let claims = self.sample.claims.as_ref();
        reasons.extend(holding([
            (
                Reason::Xid,
                readings.is_none_or(|readings| readings.recovery_action.is_err())
                    && self.had_fatal_xid(card),
            ),
            (Reason::Allocated, self.owners.is_allocated(position, None)),
            (
                Reason::Claimed,
                claims.is_ok_and(|claims| {
                    card.identity
                        .uuid
                        .as_ref()
                        .is_some_and(|uuid| claims.holds(uuid))
                }),
            ),
            // Neither an allocation nor a claim could be tied to a card without its UUID.
            (
                Reason::Unreadable,
                readings.is_some() && card.identity.uuid.is_none(),
            ),
            (
                Reason::AllocationUnknown,
                self.owners.incomplete || claims.is_err(),
            ),
        ]));
        Verdict {
            reasons,
            free: readings.is_some_and(|readings| self.is_free(&readings.usage)),
        }
    }

    /// A slice shares its card's faults, but not its load.
    pub fn slice(&self, position: usize, card: &Card, of_card: &Verdict, slice: usize) -> Verdict {
        use Reason::*;
        let usage = &card.slices()[slice].usage;
        let is_shared = |reason: &Reason| {
            !matches!(
                reason,
                Mig | Memory | Processes | Exclusive | UnattributedMemory
            )
        };
        let mut reasons: BTreeSet<Reason> =
            of_card.reasons.iter().copied().filter(is_shared).collect();
        reasons.extend(
            card.readings()
                .into_iter()
                .flat_map(|readings| self.usage(card, readings, usage)),
        );
        reasons.extend(holding([(
            Allocated,
            self.owners.is_allocated(position, Some(slice)),
        )]));
        Verdict {
            reasons,
            free: self.is_free(usage),
        }
    }

    /// Why a card has no readings.
    fn absence(&self, card: &Card) -> impl Iterator<Item = Reason> {
        let driver = match self.nvml_status {
            NvmlStatus::NoDriver => Some(Reason::NoDriver),
            NvmlStatus::DriverMismatch => Some(Reason::DriverMismatch),
            NvmlStatus::Denied => Some(Reason::Denied),
            NvmlStatus::Hung => Some(Reason::DriverHung),
            NvmlStatus::Ok | NvmlStatus::Starting | NvmlStatus::Failed => None,
        };
        let (own, driver) = match card.presence {
            Presence::Read(_) => (None, None),
            Presence::Vfio => (Some(Reason::Passthrough), None),
            Presence::OtherDriver => (Some(Reason::OtherDriver), None),
            Presence::NeedsReset => (Some(Reason::ResetRequired), None),
            Presence::Lost => (Some(Reason::Lost), driver),
            Presence::Silent(time) if time >= self.policy.hang_after => {
                (None, driver.or(Some(Reason::Hung)))
            }
            Presence::Silent(_) | Presence::Unreadable | Presence::Unasked => {
                (None, driver.or(Some(Reason::Unreadable)))
            }
        };
        own.into_iter().chain(driver)
    }

    fn had_fatal_xid(&self, card: &Card) -> bool {
        let mut xids = card.xids(self.sample).into_iter().flatten();
        xids.any(|(code, xid)| {
            FATAL_XIDS.contains(code)
                && self.sample.started.duration_since(xid.last) < self.policy.xid_hold
        })
    }

    fn is_free(&self, usage: &Usage) -> bool {
        usage
            .memory
            .as_ref()
            .is_ok_and(|memory| self.policy.threshold.is_free(memory))
    }

    /// With MPS clients; without the MPS server and the ignored names.
    pub fn compute_processes(&self, usage: &Usage) -> Option<usize> {
        let ignored = || {
            self.policy
                .ignored_processes
                .iter()
                .map(String::as_str)
                .chain([MPS_SERVER])
        };
        let listed = usage
            .compute
            .as_ref()
            .ok()?
            .iter()
            .chain(usage.mps_clients.iter().flatten());
        let counted = listed.filter(|process| !ignored().any(|name| is_called(process, name)));
        // Some drivers list each process of another PID namespace as PID 0.
        let (nameless, named): (Vec<u32>, Vec<u32>) = counted
            .map(|process| process.pid)
            .partition(|pid| *pid == 0);
        failure(&usage.mps_clients)
            .is_none()
            .then(|| nameless.len() + BTreeSet::from_iter(named).len())
    }

    fn usage(
        &self,
        card: &Card,
        readings: &Readings,
        usage: &Usage,
    ) -> impl Iterator<Item = Reason> + use<> {
        let exclusive = matches!(
            readings.compute_mode,
            Ok(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)
        );
        let clients: BTreeSet<u32> = usage
            .mps_clients
            .iter()
            .flatten()
            .map(|client| client.pid)
            .collect();
        let holds_context =
            |process: &Process| !is_called(process, MPS_SERVER) && !clients.contains(&process.pid);
        let processes = self.compute_processes(usage);
        let probably_hidden = !self.sample.in_host_pid_namespace
            && processes.is_some()
            && usage.processes().next().is_none()
            && usage.memory.as_ref().is_ok_and(|memory| {
                memory.reserved_bytes.is_some() && memory.used_bytes > IDLE_BYTES
            })
            && card.identity.memory_node.is_none()
            && (self.policy.max_processes == 0 || exclusive);
        // A Jetson has no process list either, and is no more unreadable for that.
        let no_figures = matches!(usage.memory, Err(Gap::Unsupported));
        let excused = no_figures
            && failure(&usage.compute).is_none()
            && failure(&usage.mps_clients).is_none();
        holding([
            (Reason::Memory, usage.memory.is_ok() && !self.is_free(usage)),
            (
                Reason::Processes,
                processes.is_some_and(|count| count > self.policy.max_processes),
            ),
            (
                Reason::Exclusive,
                exclusive && usage.compute.iter().flatten().any(holds_context),
            ),
            (Reason::UnattributedMemory, probably_hidden),
            (
                Reason::Unreadable,
                failure(&usage.memory).is_some() || (processes.is_none() && !excused),
            ),
            (Reason::Unsupported, no_figures),
        ])
    }
}

fn health(readings: &Readings) -> impl Iterator<Item = Reason> + use<> {
    let Readings {
        compute_mode,
        recovery_action,
        remapped_rows,
        retirement_pending,
        fabric_ready,
        licensed,
        mig,
        ..
    } = readings;
    // A query that the card supports, and that failed, may be hiding a fault.
    let failures = [
        failure(compute_mode),
        failure(recovery_action),
        failure(remapped_rows),
        failure(retirement_pending),
        failure(fabric_ready),
        failure(licensed),
        failure(mig),
    ];
    holding([
        (
            Reason::ResetRequired,
            readings.reset_demanded
                || recovery_action
                    .as_ref()
                    .is_ok_and(|a| *a != RecoveryAction::None),
        ),
        (
            Reason::MemoryFault,
            remapped_rows
                .as_ref()
                .is_ok_and(|rows| rows.pending || rows.failed)
                || *retirement_pending == Ok(true),
        ),
        (Reason::Fabric, *fabric_ready == Ok(false)),
        (
            Reason::Prohibited,
            *compute_mode == Ok(ComputeMode::Prohibited),
        ),
        (Reason::Mig, mig.as_ref().is_ok_and(|mig| mig.enabled)),
        (Reason::Unlicensed, *licensed == Ok(false)),
        (
            Reason::Unreadable,
            failures.iter().any(Option::is_some) || mig.as_ref().is_ok_and(|mig| mig.incomplete),
        ),
    ])
}
