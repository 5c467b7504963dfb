//! Keeps the number of connections, and the time that each may waste, within limits. At the limit a new connection
//! pushes out the one that has waited longest, so stalled clients cannot keep a scraper out.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

const MAX_CONNECTIONS: u64 = 128;
/// Left for reading the machine and starting a worker.
const RESERVED_DESCRIPTORS: u64 = 32;
/// For the handshake, the first request and its password.
const FIRST_REQUEST: Duration = Duration::from_secs(10);
/// For reading a reply and sending the next request; above the usual scrape intervals, so that they keep their connection.
const NEXT_REQUEST: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
enum Phase {
    Waiting { since: Instant, allowed: Duration },
    Answering,
}

/// How a connection tells whose turn it is.
#[derive(Clone)]
pub struct Activity(watch::Sender<Phase>);

impl Activity {
    pub async fn answering<T>(&self, answer: impl Future<Output = T>) -> T {
        self.0.send_replace(Phase::Answering);
        let reply = answer.await;
        self.0.send_replace(Phase::Waiting {
            since: Instant::now(),
            allowed: NEXT_REQUEST,
        });
        reply
    }
}

pub struct Connections {
    open: Vec<(JoinHandle<()>, watch::Receiver<Phase>)>,
    limit: usize,
    admitted: usize,
}

impl Connections {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        Self {
            open: Vec::new(),
            admitted: 0,
            limit: descriptors
                .saturating_sub(RESERVED_DESCRIPTORS)
                .clamp(2, MAX_CONNECTIONS) as usize,
        }
    }

    pub async fn admit<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        serve: impl FnOnce(Activity) -> F,
    ) {
        loop {
            self.open.retain(|(task, _)| !task.is_finished());
            if self.open.len() < self.limit || self.close_longest_waiting() {
                break;
            }
            // All are waiting for the sample, which has a deadline.
            sleep(Duration::from_millis(5)).await;
        }
        let (activity, phase) = watch::channel(Phase::Waiting {
            since: Instant::now(),
            allowed: FIRST_REQUEST,
        });
        let (served, overdue) = (Box::pin(serve(Activity(activity))), overdue(phase.clone()));
        let task = tokio::spawn(async {
            tokio::select! {
                () = served => {}
                () = overdue => {}
            }
        });
        self.open.push((task, phase));
        // A burst is taken in parts: large enough to drain it soon, and small enough for each newcomer to be heard.
        self.admitted += 1;
        if self.admitted.is_multiple_of(self.limit.div_ceil(8)) {
            tokio::task::yield_now().await;
        }
    }

    /// Its descriptor is closed at the next yield.
    pub fn close_longest_waiting(&mut self) -> bool {
        let since = |phase: Phase| {
            if let Phase::Waiting { since, .. } = phase {
                Some(since)
            } else {
                None
            }
        };
        let waiting = self
            .open
            .iter()
            .enumerate()
            .filter_map(|(position, (_, phase))| Some((since(*phase.borrow())?, position)));
        let Some((_, position)) = waiting.min() else {
            return false;
        };
        self.open.swap_remove(position).0.abort();
        true
    }
}

async fn overdue(mut phase: watch::Receiver<Phase>) {
    loop {
        let now = *phase.borrow_and_update();
        let changed = match now {
            Phase::Waiting { since, allowed } => {
                timeout_at(since + allowed, phase.changed()).await.ok()
            }
            Phase::Answering => Some(phase.changed().await),
        };
        if !matches!(changed, Some(Ok(()))) {
            return;
        }
    }
}
