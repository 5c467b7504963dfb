//! The child process that holds the NVML session. Each card has a thread, so one that is stuck delays no other, and the
//! main thread only listens, so it always sees its parent go.

use std::{
    fs::{self, File},
    io::{self, BufRead, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{
        LazyLock, Mutex, OnceLock, RwLock,
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use nix::sys::{prctl, signal::Signal};
use nvml_wrapper::{Nvml, error::NvmlError};

use super::{
    calls::{self, call},
    card::{self, Fixed, Pass},
    pages,
    protocol::{self, Ending, Options, Report, Request},
    xids::XidWatch,
};
use crate::{
    model::{DeviceFile, Gap, NvmlStatus, PciAddress, Reading, Readings, Versions},
    read::files,
};

/// The first argument that makes the executable a worker.
pub const ARGUMENT: &str = "nvml-worker";
const MAX_CARDS: usize = 1024;

struct Session {
    nvml: &'static Nvml,
    options: Options,
    count: usize,
    library: Option<(PathBuf, Option<FileStamp>)>,
    xids: XidWatch,
}

type FileStamp = (u64, u64, i64, i64);

static SESSION: OnceLock<Session> = OnceLock::new();
/// Shared by every thread that is inside the library.
static IN_LIBRARY: RwLock<()> = RwLock::new(());

pub fn main() -> ! {
    // The end of the socket tells of the parent's death too; this also covers a worker that is stopped.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = prctl::set_name(c"topo-nvml");
    std::panic::set_hook(Box::new(|_| exit(1)));
    let (mut cards, mut device_files) = (Vec::new(), None);
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        match (serde_json::from_str(&line), SESSION.get()) {
            (Ok(Request::Start(options)), None) => drop(thread::spawn(|| start(options))),
            (Ok(Request::Read(indices)), Some(session)) => {
                cards.extend(
                    (cards.len()..session.count)
                        .map(|index| spawn(move |asked| serve_card(session, index, asked))),
                );
                indices
                    .iter()
                    .filter_map(|index| cards.get(*index))
                    .for_each(|card| card.send(()).unwrap_or(()));
            }
            (Ok(Request::TryDeviceFiles(addresses)), Some(session)) => {
                let thread = device_files
                    .get_or_insert_with(|| spawn(|asked| serve_device_files(session, asked)));
                let _ = thread.send(addresses);
            }
            _ => break,
        }
    }
    // Shutting down under a running call is unsafe; exit closes the device files just the same.
    if let (Some(session), Ok(_alone)) = (
        SESSION.get().filter(|s| !s.xids.is_waiting()),
        IN_LIBRARY.try_write(),
    ) {
        let _ = call!(session.nvml, nvmlShutdown());
        exit(0);
    }
    exit(0)
}

fn exit(code: i32) -> ! {
    // SAFETY: always sound. Unlike `exit`, it runs none of the library's destructors, which can block.
    unsafe { libc::_exit(code) }
}

fn spawn<T: Send + 'static>(serve: impl FnOnce(Receiver<T>) + Send + 'static) -> Sender<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(|| serve(receiver));
    sender
}

fn report(message: Report) {
    static PARENT: LazyLock<Mutex<File>> = LazyLock::new(|| {
        Mutex::new(
            io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .expect("standard input is open")
                .into(),
        )
    });
    let line = protocol::encode(&message);
    if PARENT
        .lock()
        .expect("a panic ends the worker")
        .write_all(&line)
        .is_err()
    {
        exit(0);
    }
}

fn start(options: Options) {
    let _inside = IN_LIBRARY.read();
    let started = Nvml::builder()
        .lib_path(&options.library)
        .init()
        .and_then(|nvml| {
            let nvml: &'static Nvml = Box::leak(Box::new(nvml));
            Ok((nvml, (nvml.device_count()? as usize).min(MAX_CARDS)))
        });
    let (nvml, count) = match started {
        Ok(started) => started,
        Err(error) => return report(Report::Ended(ended(&error, &options))),
    };
    let cuda = nvml
        .sys_cuda_driver_version()
        .ok()
        .map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
    let versions = Versions {
        driver: nvml.sys_driver_version().ok(),
        cuda,
    };
    let library = library_path(nvml).map(|path| (path.clone(), stamp(&path)));
    let xids = XidWatch::new(nvml, |uuid, code| report(Report::Xid(uuid, code)));
    let _ = SESSION.set(Session {
        nvml,
        options,
        count,
        library,
        xids,
    });
    report(Report::Started { versions, count });
}

fn ended(error: &NvmlError, options: &Options) -> Ending {
    let status = card::session_status(error).unwrap_or_else(|| match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => NvmlStatus::NoDriver,
        NvmlError::NoPermission | NvmlError::OperatingSystem => NvmlStatus::Denied,
        // This is how a container hears that its device access was taken away.
        NvmlError::Unknown if open_device(options, "nvidiactl") != DeviceFile::Opens => {
            NvmlStatus::Denied
        }
        _ => NvmlStatus::Failed,
    });
    let cause = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    })
    .last();
    Ending {
        status,
        problem: cause.unwrap_or(error).to_string(),
    }
}

/// The path by which the loader found the library, which an upgrade points at a new file.
fn library_path(nvml: &Nvml) -> Option<PathBuf> {
    let mut info: libc::Dl_info = calls::zeroed();
    let symbol = *nvml.lib().nvmlInit_v2.as_ref().ok()?;
    // SAFETY: `dladdr` fills `info` and on success points it at a C string that lives as long as the library.
    let name = unsafe {
        (libc::dladdr(symbol as *const _, &mut info) != 0)
            .then(|| std::ffi::CStr::from_ptr(info.dli_fname))
    };
    Some(name?.to_str().ok()?.into())
}

fn stamp(path: &Path) -> Option<FileStamp> {
    fs::metadata(path)
        .ok()
        .map(|file| (file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}

impl Session {
    /// An old session goes on working after an upgrade, while every new job fails.
    fn check(&self) -> Result<(), Ending> {
        let outdated = |problem: &str| {
            Err(Ending {
                status: NvmlStatus::Failed,
                problem: problem.into(),
            })
        };
        if self
            .library
            .as_ref()
            .is_some_and(|(path, then)| stamp(path) != *then)
        {
            return outdated("the library was replaced");
        }
        match self.nvml.device_count() {
            Ok(count) if count as usize != self.count => outdated("the number of GPUs changed"),
            Ok(_) => Ok(()),
            Err(error) => Err(ended(&error, &self.options)),
        }
    }
}

fn serve_card(session: &'static Session, index: usize, asked: Receiver<()>) {
    let mut known = None;
    for (round, ()) in asked.iter().enumerate() {
        let inside = IN_LIBRARY.read();
        let answer = session
            .check()
            .and_then(|()| read_card(session, index, &mut known));
        drop(inside);
        report(answer.map_or_else(Report::Ended, |readings| {
            Report::Answered(index, readings.map(Box::new))
        }));
        if (round, index) == (0, 0) && session.options.held {
            pages::release_read_only();
        }
    }
}

/// `known` holds the handle that was identified, and its fixed facts.
fn read_card(
    session: &'static Session,
    index: usize,
    known: &mut Option<(usize, Fixed)>,
) -> Result<Reading<Readings>, Ending> {
    let device = match session.nvml.device_by_index(index as u32) {
        Ok(device) => device,
        Err(error) if card::session_status(&error).is_some() => {
            return Err(ended(&error, &session.options));
        }
        Err(error) => return Ok(Err(card::gap(&error))),
    };
    let (handle, pass) = (
        calls::handle(&device) as usize,
        Pass::new(&device, &session.options),
    );
    let mut read = || -> Result<Readings, Gap> {
        if let Some((_, fixed)) = known.as_mut().filter(|(then, _)| *then == handle) {
            return pass.readings(fixed);
        }
        let (identity, whole) = pass.identity()?;
        let uuid = identity.uuid.clone().filter(|_| session.options.held);
        report(Report::Identified(index, identity));
        uuid.into_iter()
            .for_each(|uuid| session.xids.add(&device, uuid));
        let mut fixed = Fixed::new();
        let readings = pass.readings(&mut fixed);
        *known = whole.then_some((handle, fixed));
        readings
    };
    let readings = read();
    match pass.session_ended.get() {
        Some(status) => Err(Ending {
            status,
            problem: "the driver went away".into(),
        }),
        None => Ok(readings),
    }
}

fn serve_device_files(session: &Session, asked: Receiver<Vec<PciAddress>>) {
    let try_card = |address: PciAddress| {
        let path = Path::new(&session.options.root)
            .join(format!("proc/driver/nvidia/gpus/{address}/information"));
        let minor = files::text(&path)
            .ok()
            .and_then(|text| files::field(&text, "Device Minor")?.parse::<u32>().ok());
        (
            address,
            minor.map_or(DeviceFile::NotGiven, |minor| {
                open_device(&session.options, &format!("nvidia{minor}"))
            }),
        )
    };
    for addresses in asked {
        report(Report::DeviceFiles(
            addresses.into_iter().map(try_card).collect(),
        ));
    }
}

fn open_device(options: &Options, name: &str) -> DeviceFile {
    match File::open(Path::new(&options.root).join("dev").join(name))
        .map_err(|error| error.raw_os_error())
    {
        Ok(_) => DeviceFile::Opens,
        Err(Some(libc::EIO | libc::ENODEV)) => DeviceFile::Dead,
        Err(_) => DeviceFile::NotGiven,
    }
}
