//! When to read, for how long, and how requests share a sample.

mod blocking;
mod journal;
mod sources;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Instant, timeout},
};

use self::sources::Sources;
use crate::{
    assess::{History, assess},
    model::{Answer, Gap, Policy, Reason, Sample, Snapshot, State},
    read::nvml::Supervisor,
};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SessionMode {
    Auto,
    Hold,
    PerScrape,
}

#[derive(Clone, Copy, Debug)]
pub enum AccessibleTo {
    Itself,
    Process(u32),
    Host,
}

pub struct Settings {
    pub policy: Policy,
    pub root: PathBuf,
    /// The machine of `--topology.xml`, which replaces the live one.
    pub described: Option<Sample>,
    pub accessible_to: AccessibleTo,
    pub library: Option<PathBuf>,
    pub session: SessionMode,
    pub min_interval: Duration,
    pub timeout: Duration,
    /// Without a scraper to satisfy, the driver gets as long as it may take before it counts as hung.
    pub serving: bool,
    pub users: bool,
    pub slurm_job_dir: Option<PathBuf>,
    pub kubelet_socket: Option<PathBuf>,
    pub claims_dir: PathBuf,
}

/// A sample as its readings arrive.
struct Progress {
    sample: Sample,
    finished: Option<Arc<Snapshot>>,
}

/// Where the readers put their results. Only the end of the sample wakes those who wait.
struct Draft(watch::Sender<Progress>);

impl Draft {
    fn write(&self, change: impl FnOnce(&mut Sample)) {
        self.0.send_if_modified(|progress| {
            change(&mut progress.sample);
            false
        });
    }

    fn read<T>(&self, look: impl FnOnce(&Sample) -> T) -> T {
        look(&self.0.borrow().sample)
    }
}

struct Shared {
    settings: Settings,
    history: Mutex<History>,
    latest: Mutex<Option<watch::Receiver<Progress>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub struct Sampler {
    shared: Arc<Shared>,
    requests: mpsc::UnboundedSender<Draft>,
}

/// The task that does the reading.
pub struct Reader {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Reader {
    /// Leaves no worker behind, unless one is stuck in the kernel.
    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.task.await;
    }

    /// Returns only if the task has panicked.
    pub async fn failed(&mut self) {
        self.stop.closed().await;
    }
}

impl Sampler {
    pub fn start(settings: Settings) -> (Self, Reader) {
        let shared = Arc::new(Shared {
            settings,
            history: Mutex::default(),
            latest: Mutex::default(),
        });
        let ((requests, asked), (stop, stopped)) = (mpsc::unbounded_channel(), oneshot::channel());
        let task = tokio::spawn(read_when_asked(shared.clone(), asked, stopped));
        (Self { shared, requests }, Reader { stop, task })
    }

    /// Waits for a sample, but no longer than `patience` or the timeout, and then uses what has arrived.
    pub async fn snapshot(&self, patience: Option<Duration>) -> Arc<Snapshot> {
        let settings = &self.shared.settings;
        let patience = if settings.serving {
            settings.timeout.min(patience.unwrap_or(Duration::MAX))
        } else {
            Duration::MAX
        };
        let mut progress = self.begin();
        let _ = timeout(
            patience,
            progress.wait_for(|progress| progress.finished.is_some()),
        )
        .await;
        let progress = progress.borrow();
        progress.finished.clone().unwrap_or_else(|| {
            self.assess(Arc::new(progress.sample.clone()), settings.policy.clone())
        })
    }

    /// Judges a sample again, under another policy or with newer claims.
    pub fn assess(&self, sample: Arc<Sample>, policy: Policy) -> Arc<Snapshot> {
        Arc::new(assess(sample, &lock(&self.shared.history), policy).0)
    }

    /// Starts a sample now, so that the driver is up and Xids are counted before the first request.
    pub fn warm_up(&self) {
        self.begin();
    }

    fn begin(&self) -> watch::Receiver<Progress> {
        let settings = &self.shared.settings;
        let mut latest = lock(&self.shared.latest);
        let serves = |progress: &Progress| {
            progress.finished.is_none() || progress.sample.started.elapsed() < settings.min_interval
        };
        if let Some(progress) = latest
            .as_ref()
            .filter(|progress| serves(&progress.borrow()))
        {
            return progress.clone();
        }
        let (draft, progress) = watch::channel(Progress {
            sample: sources::pending(settings),
            finished: None,
        });
        let _ = self.requests.send(Draft(draft));
        latest.insert(progress).clone()
    }
}

async fn read_when_asked(
    shared: Arc<Shared>,
    mut asked: mpsc::UnboundedReceiver<Draft>,
    stopped: oneshot::Receiver<()>,
) {
    let settings = &shared.settings;
    let mut sources = Sources::new(settings);
    let serve = async {
        let mut previous: Option<Arc<Snapshot>> = None;
        loop {
            let draft = tokio::select! {
                biased;
                () = sources.idle() => continue,
                Some(draft) = asked.recv() => draft,
            };
            let deadline =
                Instant::from_std(draft.read(|sample| sample.started)) + settings.timeout;
            sources.read(&draft, deadline).await;
            let sample = Arc::new(draft.read(Sample::clone));
            let (snapshot, history) =
                assess(sample, &lock(&shared.history), settings.policy.clone());
            *lock(&shared.history) = history;
            journal::log_changes(previous.as_deref(), &snapshot, settings.serving);
            if let Some(nvml) = &mut sources.nvml {
                tend_session(
                    nvml,
                    settings.session,
                    previous.as_deref(),
                    &snapshot,
                    deadline,
                )
                .await;
            }
            previous = Some(Arc::new(snapshot));
            draft
                .0
                .send_modify(|progress| progress.finished = previous.clone());
        }
    };
    tokio::select! {
        () = serve => {}
        _ = stopped => {}
    }
    if let Some(nvml) = &mut sources.nvml {
        nvml.stop().await;
    }
}

/// Lets go of the driver where holding it would block a repair, and renews a session that could hide one.
async fn tend_session(
    nvml: &mut Supervisor,
    mode: SessionMode,
    previous: Option<&Snapshot>,
    now: &Snapshot,
    deadline: Instant,
) {
    let awaits_repair = now.gpus.iter().any(|gpu| {
        let mig = gpu
            .readings
            .as_ref()
            .and_then(|readings| readings.mig.as_ref().ok());
        gpu.verdict.state() == State::Faulty
            || gpu.verdict.has(Reason::DriverHung)
            || mig.is_some_and(|mig| mig.change_pending)
    });
    // Where the start leaves too little time to read a card, only the next sample of the same session can.
    let is_late = |answer: &Answer| {
        matches!(answer, Answer::Silent(_)) && !answer.is_hung(now.policy.hang_after)
    };
    let has_served = !now
        .sample
        .driver
        .slots
        .iter()
        .any(|slot| is_late(&slot.answer));
    if (mode != SessionMode::Hold && awaits_repair)
        || (mode == SessionMode::PerScrape && has_served)
    {
        return nvml.let_go(deadline).await;
    }
    let bindings = |snapshot: &Snapshot| {
        snapshot
            .sample
            .bus
            .as_ref()
            .ok()
            .map(|bus| bus.gpus.clone())
    };
    if previous
        .and_then(bindings)
        .zip(bindings(now))
        .is_some_and(|(then, now)| then != now)
    {
        nvml.renew();
    }
    let is_broken = |answer: &Answer| match answer {
        Answer::Read(readings) => matches!(readings.usage.memory, Err(Gap::Unknown)),
        Answer::Refused(gap) => !matches!(gap, Gap::Denied | Gap::Unsupported),
        Answer::Silent(_) => answer.is_hung(now.policy.hang_after),
    };
    let broken = now
        .sample
        .driver
        .slots
        .iter()
        .any(|slot| is_broken(&slot.answer));
    if broken || now.gpus.iter().any(|gpu| gpu.verdict.has(Reason::Lost)) {
        nvml.renew_soon();
    }
}
