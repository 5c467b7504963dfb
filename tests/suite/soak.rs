//! Many fresh samples while cards are lost, hang, crash and return. `make soak` sets `SOAK_SCRAPES` to 100,000.

use crate::support::*;

/// Each lasts this many scrapes; the last returns the card.
const PHASES: [(&str, usize); 5] = [
    ("fault.memory=error:15", 30),
    ("fault.memory=", 100),
    ("fault.memory=crash", 100),
    ("fault.memory=hang", 100),
    ("fault.memory=", 170),
];

#[test]
fn no_scrape_fails_and_nothing_grows() {
    let scrapes: usize =
        std::env::var("SOAK_SCRAPES").map_or(1500, |scrapes| scrapes.parse().unwrap());
    let machine = Machine::new(4);
    let healthy: Vec<Vec<u8>> = (0..4)
        .map(|gpu| std::fs::read(machine.path(&format!("nvml/gpu{gpu}"))).unwrap())
        .collect();
    let server = machine.serve("--sample.timeout=1s --nvml.hang-after=1s");
    server.until(["available"; 4]);
    let (mut usage, mut verdicts) = (Vec::new(), std::collections::BTreeMap::new());
    for round in 0..scrapes.div_ceil(PHASES.iter().map(|(_, scrapes)| scrapes).sum()) {
        let gpu = 1 + round % 3;
        for (fault, scrapes) in PHASES {
            machine.gpu(gpu, fault);
            for n in 0..scrapes {
                // A value that changes every time shows that the sample is fresh.
                std::fs::write(
                    machine.path("nvml/gpu0"),
                    [&healthy[0][..], format!("power={n}000\n").as_bytes()].concat(),
                )
                .unwrap();
                let scrape = server.scrape();
                assert_eq!(
                    scrape.of(0, "gpu_power_watts"),
                    Some(n as f64),
                    "round {round}, {fault}\n{}",
                    server.log()
                );
                assert!(
                    fault.ends_with('=') || scrape.verdict(gpu) != "available",
                    "round {round}, scrape {n}, {fault}"
                );
                *verdicts.entry(scrape.verdict(gpu)).or_insert(0) += 1;
            }
        }
        server.until(["available"; 4]);
        eventually("one worker", || server.workers().len() == 1);
        let sum = |measure: fn(u32) -> u64| measure(server.pid()) + measure(server.workers()[0]);
        usage.push([
            sum(|pid| status(pid, "RssAnon").unwrap()),
            sum(|pid| open_files(pid).len() as u64),
            sum(|pid| status(pid, "Threads").unwrap()),
        ]);
    }
    let (first, last) = (usage[0], usage[usage.len() - 1]);
    let quarters = [0, 1, 2, 3, 4].map(|quarter| usage[quarter * (usage.len() - 1) / 4]);
    println!(
        "verdicts of the failing card {verdicts:?}; KiB, descriptors and threads by quarter {quarters:?}"
    );
    // A crowded machine may grow the pool of reader threads from 1 to 12, and their stacks with it.
    assert!(
        last[0] < quarters[2][0] + 1024 && last[1] <= first[1] + 2 && last[2] <= first[2] + 11,
        "{usage:?}"
    );
    assert!(verdicts.contains_key("faulty lost") && verdicts.contains_key("unknown unreadable"));
}
