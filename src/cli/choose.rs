//! The choosing, waiting and claiming that `pick` and `run` share.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{args::Need, output::note, runtime::with_sampler, waiting};
use crate::{
    claims::{Claim, Folder, Holder, Turn},
    model::{Answer, GpuUuid, NvmlIndex, NvmlStatus, Sample, Snapshot, Verdict},
    render::pick::{degraded_picks, reasons, shortage},
    sampler::{Sampler, Settings},
    select::{self, Selection, Wanted},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// If readings are older than this when the choice is made, the chosen cards are read again.
const MAX_READING_AGE: Duration = Duration::from_millis(500);

/// The GPUs that were chosen.
pub struct Choice<T> {
    /// What the caller has made of them.
    pub description: T,
    pub claim: Option<Claim>,
}

/// Chooses GPUs, and claims them if there is a holder. If there are too few, it says why on
/// standard error and returns `None`.
pub fn choose<T>(
    settings: Settings,
    need: &Need,
    holder: Option<Holder>,
    describe: impl Fn(&Snapshot, &Selection) -> T,
) -> anyhow::Result<Option<Choice<T>>> {
    let folder = match holder {
        Some(holder) => Some(Folder::create(&settings.claims_dir, holder)?),
        None => None,
    };
    let wanted = Wanted {
        gpus: need.gpus,
        min_free_bytes: need.min_free.unwrap_or(0),
    };
    with_sampler(settings, async |sampler| {
        let chooser = Chooser {
            sampler,
            folder: folder.as_ref(),
            wanted,
        };
        let give_up_at = Instant::now() + need.wait.unwrap_or_default();
        let mut explained = None;
        loop {
            let snapshot = match chooser.try_once(&describe).await? {
                Attempt::Chosen(choice) => return Ok(Some(choice)),
                Attempt::TooFew(snapshot) => snapshot,
            };
            let explanation = format!(
                "{}\n{}",
                shortage(&snapshot, wanted),
                reasons(&snapshot, wanted)
            );
            if Instant::now() >= give_up_at {
                note(&format!("topo-exporter: {explanation}"));
                return Ok(None);
            }
            let standing = Some(chooser.standing(&snapshot));
            if explained != standing {
                note(&format!("topo-exporter: waiting: {explanation}"));
                explained = standing;
            }
            sleep_until(give_up_at.min(Instant::now() + RETRY_INTERVAL)).await;
        }
    })
}

enum Attempt<T> {
    Chosen(Choice<T>),
    TooFew(Arc<Snapshot>),
}

struct Chooser<'a> {
    sampler: &'a Sampler,
    folder: Option<&'a Folder>,
    wanted: Wanted,
}

impl Chooser<'_> {
    /// Waiting for a card, or for the turn to claim, ages the readings and the allocations. A
    /// choice that was made from an old sample therefore counts only once a new sample has
    /// confirmed it.
    async fn try_once<T>(
        &self,
        describe: impl Fn(&Snapshot, &Selection) -> T,
    ) -> anyhow::Result<Attempt<T>> {
        let mut unconfirmed: Option<Unconfirmed> = None;
        loop {
            let mut snapshot = match &unconfirmed {
                Some(choice) => {
                    waiting::snapshot_or_enough(self.sampler, |partial| {
                        choice.has_been_read_in(partial)
                    })
                    .await
                }
                None => {
                    waiting::snapshot_or_enough(self.sampler, |partial| self.can_decide(partial))
                        .await
                }
            };
            let read_at = Instant::now();

            let turn = self.take_turn().await?;
            if let Some(turn) = &turn {
                // Others may have claimed cards while the driver was being read.
                let sample = Sample {
                    claims: Ok(turn.claims()?),
                    ..Sample::clone(&snapshot.sample)
                };
                snapshot = self
                    .sampler
                    .assess(Arc::new(sample), snapshot.policy.clone());
            }

            let Some(selection) = select::pick(&snapshot, self.wanted) else {
                // A sample that only confirms has not waited for the other cards.
                match unconfirmed.take() {
                    Some(_) => continue,
                    None => return Ok(Attempt::TooFew(snapshot)),
                }
            };
            let uuids: Vec<GpuUuid> = selection
                .gpus
                .iter()
                .filter_map(|gpu| gpu.identity.uuid.clone())
                .collect();
            let is_fresh = snapshot.sample.started.elapsed() <= MAX_READING_AGE;
            // If the chosen cards are slow, no sample of them can be newer than the second one.
            let is_same_choice = unconfirmed.is_some_and(|choice| choice.uuids == uuids);
            let is_confirmed = is_same_choice && read_at.elapsed() <= MAX_READING_AGE;
            if !is_fresh && !is_confirmed {
                unconfirmed = Some(Unconfirmed::new(uuids, &snapshot));
                continue;
            }
            let claim = match turn {
                Some(turn) => Some(turn.claim(&uuids)?),
                None => None,
            };
            note(&degraded_picks(&snapshot, &selection));
            let description = describe(&snapshot, &selection);
            return Ok(Attempt::Chosen(Choice { description, claim }));
        }
    }

    /// Returns `None` if nothing is to be claimed.
    async fn take_turn(&self) -> anyhow::Result<Option<Turn<'_>>> {
        let Some(folder) = self.folder else {
            return Ok(None);
        };
        folder.holder().ensure_alive()?;
        Ok(Some(folder.take_turn().await?))
    }

    /// A slow card has the timeout in which to be the better choice. After that it is waited for
    /// only if it decides whether there are enough.
    fn can_decide(&self, partial: &Snapshot) -> bool {
        let timeout = self.sampler.settings().timeout;
        if partial.nvml_status != NvmlStatus::Ok || partial.sample.started.elapsed() < timeout {
            return false;
        }
        let gpus = || partial.gpus.iter();
        let acceptable = gpus().filter(|gpu| self.wanted.accepts(gpu)).count();
        let undecided = gpus().filter(|gpu| gpu.is_awaited).count() + partial.unidentified_gpus;
        acceptable >= self.wanted.gpus || acceptable + undecided < self.wanted.gpus
    }

    /// Returns what must change about the cards for a wait to be worth explaining again.
    fn standing(&self, snapshot: &Snapshot) -> Vec<(Verdict, bool)> {
        let gpus = snapshot.gpus.iter();
        gpus.map(|gpu| (gpu.verdict.clone(), self.wanted.accepts(gpu)))
            .collect()
    }
}

/// A choice that a new sample is to confirm.
struct Unconfirmed {
    uuids: Vec<GpuUuid>,
    /// The cards that were withheld or lost, on which CUDA's numbers for the others depend.
    refused: Vec<NvmlIndex>,
}

impl Unconfirmed {
    fn new(uuids: Vec<GpuUuid>, snapshot: &Snapshot) -> Self {
        let slots = snapshot.sample.driver.indexed_slots();
        let refused = slots.filter(|(_, slot)| matches!(slot.answer, Answer::Refused(_)));
        Self {
            uuids,
            refused: refused.map(|(index, _)| index).collect(),
        }
    }

    fn has_been_read_in(&self, partial: &Snapshot) -> bool {
        let has_evidence = |uuid: &GpuUuid| {
            let mut read = partial
                .gpus
                .iter()
                .filter(|gpu| gpu.evidence.is_some() && !gpu.is_awaited);
            read.any(|gpu| gpu.identity.uuid.as_ref() == Some(uuid))
        };
        let mut slots = partial.sample.driver.indexed_slots();
        let awaits_refusal =
            slots.any(|(index, slot)| slot.is_awaited && self.refused.contains(&index));
        self.uuids.iter().all(has_evidence) && !awaits_refusal
    }
}
