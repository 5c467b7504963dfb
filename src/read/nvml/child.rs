//! The parent's hold on one worker process.

use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixStream as StdUnixStream},
    process::Stdio,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::UnixStream,
    process::{Child, Command},
    task::JoinHandle,
    time::{Instant, timeout},
};

use super::{
    protocol::{self, Options, Report, Request},
    worker,
};

/// How long a worker gets to shut its session down before it is killed.
pub const GRACE: Duration = Duration::from_secs(1);

pub struct Worker {
    process: Child,
    socket: Lines<BufReader<UnixStream>>,
    pub spawned: Instant,
}

impl Worker {
    pub async fn spawn(options: &Options) -> io::Result<Self> {
        let (ours, theirs) = StdUnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = BufReader::new(UnixStream::from_std(ours)?).lines();
        // This path stays the same program when a package upgrade replaces the file. A stuck worker must not hold our
        // output open, and the terminal's Ctrl-C is for the parent alone.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("topo-exporter")
            .arg(worker::ARGUMENT)
            .process_group(0);
        command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut worker = Self {
            process: command.spawn()?,
            socket,
            spawned: Instant::now(),
        };
        worker.send(&Request::Start(options.clone())).await;
        Ok(worker)
    }

    /// A failure shows at the next [`Self::receive`]. The socket cannot fill, as nothing is asked twice unanswered.
    pub async fn send(&mut self, request: &Request) {
        let _ = self
            .socket
            .get_mut()
            .write_all(&protocol::encode(request))
            .await;
    }

    /// `None` once the worker is gone. Safe to cancel.
    pub async fn receive(&mut self) -> Option<Report> {
        serde_json::from_str(&self.socket.next_line().await.ok()??).ok()
    }

    /// Closing the socket asks it to end. The task finishes when it is reaped, which is never if it is stuck in the kernel.
    pub fn stop(self) -> JoinHandle<()> {
        let Self {
            mut process,
            socket,
            ..
        } = self;
        drop(socket);
        tokio::spawn(async move {
            if timeout(GRACE, process.wait()).await.is_err() {
                let _ = process.kill().await;
            }
        })
    }
}
