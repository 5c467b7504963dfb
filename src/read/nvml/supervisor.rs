//! Starts, asks and replaces the worker, and never waits for it without a bound.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use tokio::{
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use super::{
    child::{GRACE, Worker},
    protocol::{DeviceFiles, Ending, Options, Report, Request},
    slots::{Backoff, Slots},
};
use crate::model::{
    Answer, DeviceFile, Driver, GpuUuid, NvmlStatus, PciAddress, Versions, XidCount,
};

const MAX_STUCK_WORKERS: usize = 2;
/// A worker that is not stuck is gone well within this.
const EXIT_WAIT: Duration = Duration::from_millis(250);
/// One that is still there after this has survived SIGKILL.
const STUCK_AFTER: Duration = GRACE.saturating_add(Duration::from_millis(500));
/// Only a new session finds a card that has come back.
const RENEW_AFTER: Duration = Duration::from_secs(8);
/// NVIDIA's catalogue has about 170 codes; this bounds the series if a driver sends garbage.
const MAX_XID_CODES: usize = 256;

struct Session {
    worker: Worker,
    /// Present once NVML has started.
    versions: Option<Versions>,
    asked: bool,
    trying_device_files: bool,
    replace_at: Option<Instant>,
    /// It ends when its open calls do.
    letting_go: bool,
}

/// A worker that was told to stop and is not yet reaped.
struct Leaving {
    reaped: JoinHandle<()>,
    since: Instant,
    inside_cards: Vec<usize>,
}

pub struct Supervisor {
    options: Options,
    hang_after: Duration,
    /// How long a card that hangs gets to show that it is back.
    second_chance: Duration,
    session: Option<Session>,
    leaving: Vec<Leaving>,
    /// Why the last start failed.
    failure: Option<(NvmlStatus, String)>,
    retry: Backoff,
    /// Present if a session was up in this sample.
    versions: Option<Versions>,
    sessions_outdated: u32,
    slots: Slots,
    device_files: DeviceFiles,
    xids: BTreeMap<GpuUuid, BTreeMap<u64, XidCount>>,
}

impl Supervisor {
    pub fn new(options: Options, hang_after: Duration, timeout: Duration) -> Self {
        let (
            session,
            leaving,
            failure,
            retry,
            versions,
            sessions_outdated,
            slots,
            device_files,
            xids,
        ) = Default::default();
        Self {
            options,
            hang_after,
            second_chance: timeout / 2,
            session,
            leaving,
            failure,
            retry,
            versions,
            sessions_outdated,
            slots,
            device_files,
            xids,
        }
    }

    /// Reads every card that answers by the deadline. `progress` hears of each step before a wait.
    pub async fn sample(&mut self, deadline: Instant, progress: impl Fn(&Self)) {
        if self
            .session
            .as_ref()
            .is_some_and(|s| s.asked && s.replace_at.is_some_and(|at| Instant::now() >= at))
        {
            self.retire();
        }
        self.slots.begin_sample();
        self.sessions_outdated = 0;
        self.session
            .iter_mut()
            .for_each(|session| session.letting_go = false);
        self.versions = self
            .session
            .as_ref()
            .and_then(|session| session.versions.clone());
        let began = Instant::now();
        let mut may_start = true;
        while Instant::now() < deadline {
            if self.session.is_none() && !(may_start && self.start(deadline).await) {
                break;
            }
            let Some(until) = self.ask(began, deadline).await else {
                break;
            };
            progress(self);
            self.listen(until.min(deadline)).await;
            may_start = self.failure.is_none();
        }
    }

    /// Sends what is due, and tells until when an answer is worth waiting for.
    async fn ask(&mut self, began: Instant, deadline: Instant) -> Option<Instant> {
        let stuck = self.stuck_cards();
        let session = self.session.as_mut()?;
        if session.versions.is_some() {
            session.asked = true;
            let batch = self.slots.next_batch(&stuck, deadline);
            if !batch.is_empty() {
                session.worker.send(&Request::Read(batch)).await;
            }
            return self.slots.busy_until(&stuck, self.hang_after);
        }
        let hung_at = session.worker.spawned + self.hang_after;
        if Instant::now() >= hung_at {
            self.fail(NvmlStatus::Hung, "NVML did not finish starting".into());
            return None;
        }
        // Neither a retry after a hang nor the successor of a crashed worker is worth delaying a scrape for.
        let old_retry =
            session.worker.spawned < began && matches!(self.failure, Some((NvmlStatus::Hung, _)));
        let nothing_left = self.versions.is_some() && self.slots.wanted(&stuck).is_empty();
        (!old_retry && !nothing_left).then_some(hung_at)
    }

    /// Tries the device files of cards that NVML does not give. A slow result serves a later sample.
    pub async fn try_device_files(&mut self, addresses: Vec<PciAddress>, deadline: Instant) {
        self.device_files
            .retain(|address, _| addresses.contains(address));
        let safe = !addresses.is_empty() && self.stuck_cards().is_empty();
        let Some(session) = self
            .session
            .as_mut()
            .filter(|s| safe && s.versions.is_some() && !s.trying_device_files)
        else {
            return;
        };
        session.trying_device_files = true;
        session
            .worker
            .send(&Request::TryDeviceFiles(addresses))
            .await;
        let until = deadline.min(Instant::now() + self.hang_after);
        while Instant::now() < until
            && self
                .session
                .as_ref()
                .is_some_and(|session| session.trying_device_files)
        {
            self.listen(until).await;
        }
    }

    pub fn driver(&self) -> Driver {
        let status = match (&self.versions, &self.failure) {
            (Some(_), _) => NvmlStatus::Ok,
            (None, Some((status, _))) => *status,
            (None, None) => NvmlStatus::Starting,
        };
        let driver = Driver {
            xids: self.xids.clone(),
            ..Driver::without_gpus(status)
        };
        match status {
            NvmlStatus::Ok => {
                let (versions, device_files) = (self.versions.clone(), self.device_files.clone());
                Driver {
                    versions,
                    slots: self.slots.view(),
                    device_files,
                    ..driver
                }
            }
            NvmlStatus::Starting => Driver {
                problem: Some("NVML is starting".into()),
                ..driver
            },
            _ => Driver {
                problem: self.failure.as_ref().map(|(_, problem)| problem.clone()),
                ..driver
            },
        }
    }

    /// Takes in Xids, late answers and the worker's death between samples. Safe to cancel.
    pub async fn idle(&mut self) {
        let Some(session) = &mut self.session else {
            return std::future::pending().await;
        };
        if session.letting_go {
            match self.slots.open_until(self.hang_after, self.second_chance) {
                Some(until) => self.listen(until).await,
                None => self.retire(),
            }
        } else {
            let report = session.worker.receive().await;
            self.slots.begin_sample();
            self.handle(report);
        }
    }

    /// Has the next sample use a new session.
    pub fn renew(&mut self) {
        self.session
            .iter_mut()
            .for_each(|session| session.replace_at = Some(Instant::now()));
    }

    /// Has a sample use a new session once this one is some seconds old.
    pub fn renew_soon(&mut self) {
        if let Some(session) = &mut self.session {
            session
                .replace_at
                .get_or_insert(session.worker.spawned + RENEW_AFTER);
        }
    }

    /// Closes the driver until the next sample. Open calls may finish first, or a slow card could not be told from one that
    /// hangs; and so may a slow start, or no sample would ever see a card.
    pub async fn let_go(&mut self, deadline: Instant) {
        if self
            .slots
            .open_until(self.hang_after, self.second_chance)
            .is_some()
        {
            self.session
                .iter_mut()
                .for_each(|session| session.letting_go = true);
        } else if self.versions.is_some() {
            self.retire();
            self.wait_for_exits(EXIT_WAIT, deadline).await;
        }
    }

    pub async fn stop(&mut self) {
        self.retire();
        self.wait_for_exits(STUCK_AFTER, Instant::now() + STUCK_AFTER)
            .await;
    }

    async fn start(&mut self, deadline: Instant) -> bool {
        if !self.retry.is_over() {
            return false;
        }
        self.wait_for_exits(EXIT_WAIT, deadline).await;
        if self.leaving.len() >= MAX_STUCK_WORKERS {
            self.wait_for_exits(STUCK_AFTER, deadline).await;
        }
        if self.leaving.len() >= MAX_STUCK_WORKERS {
            if self
                .leaving
                .iter()
                .all(|worker| worker.since.elapsed() >= STUCK_AFTER)
            {
                self.fail(
                    NvmlStatus::Hung,
                    "earlier workers are stuck in the driver".into(),
                );
            }
            return false;
        }
        match Worker::spawn(&self.options).await {
            Ok(worker) => {
                self.session = Some(Session {
                    worker,
                    versions: None,
                    asked: false,
                    trying_device_files: false,
                    replace_at: None,
                    letting_go: false,
                });
            }
            Err(error) => self.fail(
                NvmlStatus::Failed,
                format!("cannot start the worker: {error}"),
            ),
        }
        self.session.is_some()
    }

    async fn wait_for_exits(&mut self, patience: Duration, deadline: Instant) {
        let mut remaining = Vec::new();
        for mut worker in self.leaving.drain(..) {
            if !worker.reaped.is_finished()
                && timeout_at(deadline.min(worker.since + patience), &mut worker.reaped)
                    .await
                    .is_err()
            {
                remaining.push(worker);
            }
        }
        self.leaving = remaining;
    }

    fn stuck_cards(&self) -> Vec<usize> {
        let stuck = self
            .leaving
            .iter()
            .filter(|worker| !worker.reaped.is_finished());
        stuck
            .flat_map(|worker| worker.inside_cards.iter().copied())
            .collect()
    }

    fn retire(&mut self) {
        if let Some(session) = self.session.take() {
            let inside_cards = self.slots.abandon_calls();
            self.leaving.push(Leaving {
                reaped: session.worker.stop(),
                since: Instant::now(),
                inside_cards,
            });
        }
    }

    fn fail(&mut self, status: NvmlStatus, problem: String) {
        self.retire();
        self.retry.fail();
        (self.failure, self.versions) = (Some((status, problem)), None);
    }

    async fn listen(&mut self, until: Instant) {
        let Some(session) = &mut self.session else {
            return;
        };
        if let Ok(report) = timeout_at(until, session.worker.receive()).await {
            self.handle(report);
        }
    }

    fn handle(&mut self, report: Option<Report>) {
        let Some(session) = &mut self.session else {
            return;
        };
        let started = session.versions.is_some();
        match report {
            None if started => {
                tracing::warn!("the NVML worker died; a new one takes over");
                self.slots.blame();
                self.retire();
            }
            None => self.fail(NvmlStatus::Failed, "NVML crashed while starting".into()),
            Some(Report::Ended(Ending { status, problem })) => {
                self.slots.excuse();
                self.sessions_outdated += 1;
                // A new session tells what the driver's state is now, unless that ends at once as well.
                if started && self.sessions_outdated < 2 {
                    tracing::info!(cause = problem, "renewing the NVML session");
                    self.versions = None;
                    self.retire();
                } else {
                    self.fail(status, problem);
                }
            }
            Some(Report::Started { versions, count }) => {
                (session.versions, self.versions) = (Some(versions.clone()), Some(versions));
                (self.failure, self.retry) = (None, Backoff::default());
                // With another count, the indices mean other cards.
                if count != self.slots.len() {
                    self.slots = Slots::new(count);
                    self.leaving
                        .iter_mut()
                        .for_each(|worker| worker.inside_cards.clear());
                }
            }
            Some(Report::Identified(index, identity)) => self.slots.identify(index, identity),
            Some(Report::Answered(index, readings)) => {
                self.slots.answer(
                    index,
                    readings.map_or_else(Answer::Refused, |readings| Answer::Read(readings.into())),
                );
            }
            Some(Report::DeviceFiles(files)) => {
                session.trying_device_files = false;
                for (address, file) in files {
                    // The card has come since NVML made its list.
                    if self
                        .device_files
                        .insert(address, file)
                        .is_some_and(|then| then != file)
                        && file == DeviceFile::Opens
                    {
                        self.renew();
                    }
                }
            }
            Some(Report::Xid(uuid, code)) => {
                let counts = self.xids.entry(uuid).or_default();
                let count = counts.get(&code).map_or(1, |xid| xid.count + 1);
                if count > 1 || counts.len() < MAX_XID_CODES {
                    counts.insert(
                        code,
                        XidCount {
                            count,
                            last: Instant::now().into_std(),
                            last_timestamp: SystemTime::now(),
                        },
                    );
                }
            }
        }
    }
}
