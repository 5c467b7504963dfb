//! The choosing, waiting and claiming that `pick` and `run` share.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{args::Need, output::note, runtime::with_sampler, waiting};
use crate::{
    claims::{Claim, Folder, Holder},
    model::{GpuUuid, Sample, Snapshot, Verdict},
    render::pick::{reasons, shortage},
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

/// Chooses GPUs, and claims them if there is a holder. If there are too few, it says why on standard
/// error and returns `None`.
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
    /// Waiting for one card, or for the turn to claim, ages the readings of the others. A choice
    /// that was made from old readings therefore counts only once a new sample has confirmed it.
    async fn try_once<T>(
        &self,
        describe: impl Fn(&Snapshot, &Selection) -> T,
    ) -> anyhow::Result<Attempt<T>> {
        let mut unconfirmed: Option<Vec<GpuUuid>> = None;
        loop {
            let mut snapshot = self.read(unconfirmed.as_deref()).await;
            let read_at = Instant::now();

            let mut turn = None;
            if let Some(folder) = self.folder {
                folder.holder().ensure_alive()?;
                // Others may have claimed cards while the driver was being read.
                let claims = turn.insert(folder.take_turn().await?).claims()?;
                let sample = Sample {
                    claims: Ok(claims),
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
            // However slow the chosen cards are, no reading of them can be newer than this.
            let is_confirmed =
                unconfirmed.as_ref() == Some(&uuids) && read_at.elapsed() <= MAX_READING_AGE;
            if !is_fresh && !is_confirmed {
                unconfirmed = Some(uuids);
                continue;
            }
            let claim = match turn {
                Some(turn) => Some(turn.claim(&uuids)?),
                None => None,
            };
            let description = describe(&snapshot, &selection);
            return Ok(Attempt::Chosen(Choice { description, claim }));
        }
    }

    /// Waits only for the cards that are to be confirmed, if there are any. Otherwise a slow card
    /// has the timeout in which to be the better choice, and longer only if it is needed.
    async fn read(&self, unconfirmed: Option<&[GpuUuid]>) -> Arc<Snapshot> {
        let timeout = self.sampler.settings().timeout;
        let is_enough = |partial: &Snapshot| match unconfirmed {
            Some(uuids) => uuids.iter().all(|uuid| has_evidence(partial, uuid)),
            None => {
                let acceptable = partial.gpus.iter().filter(|gpu| self.wanted.accepts(gpu));
                acceptable.count() >= self.wanted.gpus
                    && partial.sample.started.elapsed() >= timeout
            }
        };
        waiting::snapshot_or_enough(self.sampler, is_enough).await
    }

    /// Returns what must change about the cards for a wait to be worth explaining again.
    fn standing(&self, snapshot: &Snapshot) -> Vec<(Verdict, bool)> {
        let gpus = snapshot.gpus.iter();
        gpus.map(|gpu| (gpu.verdict.clone(), self.wanted.accepts(gpu)))
            .collect()
    }
}

fn has_evidence(snapshot: &Snapshot, uuid: &GpuUuid) -> bool {
    let mut gpus = snapshot.gpus.iter();
    gpus.any(|gpu| gpu.identity.uuid.as_ref() == Some(uuid) && gpu.evidence.is_some())
}
