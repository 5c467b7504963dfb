//! Many fresh samples while cards are lost, hang, crash and return. The service has a state folder
//! and a kernel log.

use std::{collections::BTreeMap, fs};

use itertools::Itertools;

use crate::support::*;

/// Each phase lasts this many scrapes. The last one returns the card.
const PHASES: [(&str, usize); 6] = [
    ("fault.memory=error:15", 30),
    ("fault.memory=", 100),
    ("fault.memory=crash", 50),
    ("fault.memory=segfault", 50),
    ("fault.memory=hang", 100),
    ("fault.memory=", 170),
];
/// While a card is lost or hung, each scrape waits 0.2 s for a profiling window. So these phases
/// keep those faults short.
const PHASES_WITH_PROFILING: [(&str, usize); 6] = [
    ("fault.memory=error:15", 3),
    ("fault.memory=", 197),
    ("fault.memory=crash", 50),
    ("fault.memory=segfault", 50),
    ("fault.memory=hang", 3),
    ("fault.memory=", 197),
];
const SCRAPES_PER_ROUND: usize = 500;
/// Memory is counted in pages, so a smaller leak than this needs the long run to show.
const MAX_LEAK_BYTES_PER_SCRAPE: i64 = 64;
/// On a crowded machine the service gains reader threads, and grows for some thousands of scrapes
/// before it levels off. A leak never levels off, so a short run goes on for up to this many rounds
/// while the service still grows.
const MAX_ROUNDS_TO_LEVEL_OFF: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Usage {
    memory_kib: i64,
    descriptors: usize,
    threads: u64,
}

impl Usage {
    fn of(pids: &[u32]) -> Self {
        let sum = |key: &str| {
            pids.iter()
                .map(|pid| status(*pid, key).unwrap())
                .sum::<u64>()
        };
        Self {
            memory_kib: sum("RssAnon") as i64,
            descriptors: pids.iter().map(|pid| open_files(*pid).len()).sum(),
            threads: sum("Threads"),
        }
    }
}

/// A leak makes memory grow between every two measurements, while a new thread or a buffer that has
/// grown does so once. The median growth tells the two apart.
fn leak_bytes_per_scrape(memory_kib: &[i64], scrapes_between: usize) -> i64 {
    let growth: Vec<i64> = memory_kib
        .iter()
        .tuple_windows()
        .map(|(before, after)| after - before)
        .sorted()
        .collect();
    growth[(growth.len() - 1) / 2] * 1024 / scrapes_between as i64
}

/// The leak over the later half of the rounds, or over the last four if that is more.
fn leak_in_later_rounds(memory_kib: &[i64]) -> i64 {
    let first = (memory_kib.len() / 2).min(memory_kib.len().saturating_sub(5));
    leak_bytes_per_scrape(&memory_kib[first..], SCRAPES_PER_ROUND)
}

#[test]
fn the_measure_tells_a_leak_from_early_growth() {
    let levels_off = [1000, 1100, 1200, 1300, 1400, 1500, 1504, 1504, 1504, 1504];
    assert_eq!(leak_in_later_rounds(&levels_off), 0);
    let leaks: Vec<i64> = (0..16).map(|round| 1000 + 40 * round).collect();
    for rounds in 5..=leaks.len() {
        assert!(leak_in_later_rounds(&leaks[..rounds]) > MAX_LEAK_BYTES_PER_SCRAPE);
    }
}

#[test]
fn the_measure_tells_a_leak_from_a_step() {
    assert_eq!(
        leak_bytes_per_scrape(&[1000, 1900, 1904, 1904, 1904], 500),
        0
    );
    assert!(
        leak_bytes_per_scrape(&[1000, 1040, 1080, 1116, 1156], 500) > MAX_LEAK_BYTES_PER_SCRAPE
    );
}

/// Faults replace the worker, and would hide a leak in one that lasts.
#[test]
fn neither_process_grows_on_a_sound_machine() {
    const SCRAPES_BETWEEN: usize = 250;
    const ROUNDS: usize = 8;
    let machine = Machine::new(2);
    machine.job(1, GIB);
    let server = machine.serve("--sample.timeout=10s --owners=users");
    server.until(["available", "busy processes"]);
    let pids = [server.pid(), server.workers()[0]];
    let mut memory_kib = Vec::new();
    let leak_in_last_rounds = |memory_kib: &[i64]| {
        leak_bytes_per_scrape(&memory_kib[memory_kib.len() - ROUNDS..], SCRAPES_BETWEEN)
    };
    for round in 0..2 * MAX_ROUNDS_TO_LEVEL_OFF {
        if round >= ROUNDS && leak_in_last_rounds(&memory_kib) <= MAX_LEAK_BYTES_PER_SCRAPE {
            break;
        }
        for _ in 0..SCRAPES_BETWEEN {
            assert_eq!(server.get("/metrics").status, 200);
        }
        memory_kib.push(Usage::of(&pids).memory_kib);
    }
    let leak = leak_in_last_rounds(&memory_kib);
    assert!(
        leak <= MAX_LEAK_BYTES_PER_SCRAPE,
        "{leak} bytes a scrape: {memory_kib:?}"
    );
}

#[test]
fn no_scrape_fails_and_nothing_grows() {
    soak(&Machine::new(4).remembering(), PHASES, 2500);
}

#[test]
#[ignore = "takes up to 20 minutes, and `make soak` runs it"]
fn long_run_with_profiling() {
    let machine = Machine::new(4).remembering();
    (0..4).for_each(|gpu| machine.gpu(gpu, ACTIVITY));
    let profiled = soak(&machine, PHASES_WITH_PROFILING, 100_000);
    println!("{profiled} scrapes had profiling values");
    assert!(profiled > 10_000);
}

/// Returns how many scrapes had profiling values.
fn soak(machine: &Machine, phases: [(&str, usize); 6], scrapes: usize) -> usize {
    machine.log("Linux version 6");
    let healthy = fs::read(machine.path("nvml/gpu0")).unwrap();
    let server = machine.serve("--sample.timeout=1s --nvml.hang-after=1s");
    server.until(["available"; 4]);
    let mut profiled = 0;
    let mut verdicts = BTreeMap::new();
    let mut both_processes = Vec::new();
    let mut service_memory_kib = Vec::new();
    let rounds = scrapes.div_ceil(SCRAPES_PER_ROUND);
    for round in 0..rounds.max(MAX_ROUNDS_TO_LEVEL_OFF) {
        if round >= rounds && leak_in_later_rounds(&service_memory_kib) <= MAX_LEAK_BYTES_PER_SCRAPE
        {
            break;
        }

        let gpu = 1 + round % 3;
        for (fault, scrapes) in phases {
            machine.gpu(gpu, fault);
            machine.log(&xid_line(0, "13, pid=7, name=job, exception"));
            for n in 0..scrapes {
                // A value that changes every time shows that the sample is fresh.
                fs::write(
                    machine.path("draft"),
                    [&healthy[..], format!("power={n}000\n").as_bytes()].concat(),
                )
                .unwrap();
                fs::rename(machine.path("draft"), machine.path("nvml/gpu0")).unwrap();
                let scrape = server.scrape();
                let place = format!("round {round}, scrape {n}, {fault}");
                assert_eq!(
                    scrape.of(0, "gpu_power_watts"),
                    Some(n as f64),
                    "{place}\n{}",
                    server.log()
                );
                assert!(
                    fault.ends_with('=') || scrape.verdict(gpu) != "available",
                    "{place}"
                );
                profiled += usize::from(scrape.of(0, "gpu_occupancy_ratio").is_some());
                *verdicts.entry(scrape.verdict(gpu)).or_insert(0) += 1;
            }
        }
        server.until(["available"; 4]);
        // A card that has crashed repeatedly stays in a worker of its own for some scrapes.
        eventually("one worker", || {
            server.scrape().status() == "ok" && server.workers().len() == 1
        });
        both_processes.push(Usage::of(&[server.pid(), server.workers()[0]]));
        service_memory_kib.push(Usage::of(&[server.pid()]).memory_kib);
    }
    let quarters =
        [0, 1, 2, 3, 4].map(|quarter| both_processes[quarter * (both_processes.len() - 1) / 4]);
    println!(
        "verdicts of the failing card: {verdicts:?}\nboth processes, by quarter: {quarters:#?}"
    );
    assert!(verdicts.contains_key("faulty lost") && verdicts.contains_key("unknown unreadable"));

    let leak = leak_in_later_rounds(&service_memory_kib);
    assert!(
        leak <= MAX_LEAK_BYTES_PER_SCRAPE,
        "{leak} bytes a scrape: {service_memory_kib:?}"
    );
    let [first, _, middle, _, last] = quarters;
    assert!(last.memory_kib < middle.memory_kib + 1024, "{quarters:?}");
    assert!(last.descriptors <= first.descriptors + 2, "{quarters:?}");
    // A crowded machine may grow the pool of reader threads from 1 to 12.
    assert!(last.threads <= first.threads + 11, "{quarters:?}");
    let last_scrape = server.scrape();
    for source in ["kernel_log", "state"] {
        assert_eq!(
            last_scrape.get(&format!("source_up source={source}")),
            Some(1.0)
        );
    }
    profiled
}
