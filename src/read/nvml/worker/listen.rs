//! The main thread of a worker, which hands the parent's requests to other threads.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use nix::sys::{prctl, signal::Signal};

use super::{
    crash, device_files,
    library::Library,
    parent::{self, Requests},
    probe::Probe,
    task::Cards,
    threads::Threads,
};
use crate::read::nvml::protocol::{Options, ReadRequest, Report, Request, TaskId};

static CARDS: OnceLock<Cards> = OnceLock::new();
static THREADS: Threads = Threads::new();

pub fn main() -> ! {
    // The end of the socket also tells of the parent's death, but not to a worker that is stopped.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = prctl::set_name(c"topo-nvml");
    crash::install_handlers();

    // Each running task owns a flag by which it can be cancelled.
    let mut cancel_flags: BTreeMap<TaskId, Weak<AtomicBool>> = BTreeMap::new();
    let mut requests = Requests::new();
    while let Some(request) = requests.receive() {
        match (request, CARDS.get()) {
            (Request::Start(options), None) => THREADS.run(|| parent::report(start(options))),
            (Request::Read(request), Some(cards)) => {
                let cancelled = Arc::new(AtomicBool::new(false));
                cancel_flags.retain(|_, flag| flag.strong_count() > 0);
                cancel_flags.insert(request.task, Arc::downgrade(&cancelled));
                requests.hold_reports();
                THREADS.run(move || read_card(cards, &request, cancelled));
            }
            (Request::Cancel(task), _) => {
                if let Some(cancelled) = cancel_flags.get(&task).and_then(Weak::upgrade) {
                    cancelled.store(true, Ordering::Relaxed);
                }
            }
            (Request::TryDeviceFile(address), Some(cards)) => THREADS.run(move || {
                let file = device_files::try_card(cards.library.root(), address);
                parent::report(Report::DeviceFile(address, file));
            }),
            (Request::Ping, _) => parent::report(Report::Pong),
            _ => break,
        }
    }

    // NVML must not be shut down under a running call. Exiting closes its device files too.
    if let Some(cards) = CARDS.get()
        && THREADS.all_are_idle()
        && !cards.xids.is_waiting()
    {
        cards.library.shut_down();
    }
    parent::exit(0)
}

fn start(options: Options) -> Report {
    match Library::start(options) {
        Ok(library) => {
            let library = &CARDS.get_or_init(|| Cards::new(library)).library;
            Report::Started {
                versions: library.versions.clone(),
                card_count: library.card_count,
            }
        }
        Err(failure) => Report::StartFailed(failure),
    }
}

fn read_card(cards: &'static Cards, request: &ReadRequest, cancelled: Arc<AtomicBool>) {
    crash::set_card(Some(request.task.card));
    cards.run_task(request, &Probe::new(request, cancelled));
    crash::set_card(None);
}
