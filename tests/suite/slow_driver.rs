//! The driver is slow, alone or together with a fault. The simulation covers the combinations.
//! These tests show that the real worker, shell and sampler do what it assumes of them.

use std::{fs, thread::sleep, time::Duration};

use nix::sys::signal::Signal;

use crate::{gpu_faults::QUICK, support::*};

const OK: &str = "available";
const HUNG: &str = "faulty hung";
const UNREADABLE: &str = "unknown unreadable";

fn scrape_offering(server: &Server, seconds: u32) -> Scrape {
    let header = format!("X-Prometheus-Scrape-Timeout-Seconds: {seconds}\r\n");
    Scrape::parse(server.get_with("/metrics", &header).text())
}

#[test]
fn a_crash_among_slow_cards_costs_only_its_card() {
    for (slow_cards, delay) in [
        (&[0, 1, 2, 3][..], "fault.*=delay:45"),
        (&[0, 2], "fault.memory=delay:1200"),
    ] {
        for crash in ["crash", "segfault"] {
            let machine = Machine::new(4);
            for gpu in slow_cards {
                machine.gpu(*gpu, delay);
            }
            let server = machine.serve("");
            server.until([OK; 4]);
            machine.gpu(1, &format!("fault.compute={crash}"));
            server.scrape();
            for _ in 0..2 {
                assert_eq!(
                    server.scrape().verdicts(),
                    [OK, UNREADABLE, OK, OK],
                    "{delay} {crash}"
                );
            }
            machine.gpu(1, "fault.compute=");
            server.until([OK; 4]);
            eventually("one worker", || server.workers().len() == 1);
        }
    }
}

#[test]
fn a_crash_that_names_its_card_needs_no_worker_for_each_of_the_others() {
    let machine = Machine::new(8);
    for gpu in 0..8 {
        machine.gpu(gpu, "fault.memory=delay:300");
    }
    machine.gpu(1, "fault.compute=segfault");
    machine.driver("log=1");
    let scrape = machine.metrics("");
    assert_eq!(scrape.verdicts(), [OK, UNREADABLE, OK, OK, OK, OK, OK, OK]);
    assert_eq!(
        machine.calls(-1, "init"),
        3,
        "the first worker, its successor and card 1's own"
    );
}

#[test]
fn a_card_with_a_slow_call_recovers_from_a_hang() {
    for (mode, hang) in [("auto", "forever"), ("hold", "forever"), ("auto", "hang")] {
        let machine = Machine::new(2);
        // Every new worker asks for the UUID, and no retry would last that long by default.
        machine.gpu(1, "fault.uuid=delay:2500");
        let server = machine.serve(&format!("--nvml.hang-after=3s --nvml.session={mode}"));
        server.until([OK; 2]);
        machine.gpu(1, &format!("fault.memory={hang}"));
        server.until([OK, HUNG]);
        machine.gpu(1, "fault.memory=");
        server.until([OK; 2]);
    }
}

#[test]
fn many_slow_calls_are_no_hang() {
    let machine = Machine::new(1);
    machine.gpu(0, "fault.*=delay:300");
    let flags = "--nvml.hang-after=1s --sample.timeout=500ms";
    let server = machine.serve(flags);
    std::thread::scope(|scope| {
        let check = scope.spawn(|| machine.run(&format!("check {flags}")));
        while !check.is_finished() {
            assert_eq!(server.scrape().verdict(0), UNREADABLE);
        }
        let check = check.join().unwrap();
        assert!(check.stderr.contains("waiting for GPU 0"), "{check:?}");
        assert_eq!(check.success(), "");
    });
}

#[test]
fn a_sample_uses_the_time_that_the_scraper_offers_unless_the_timeout_is_set() {
    let machine = Machine::new(2);
    machine.driver("fault.init=delay:2200");
    for gpu in 0..2 {
        machine.gpu(gpu, "fault.*=delay:100");
    }
    let scrape = scrape_offering(&machine.serve(""), 15);
    assert_eq!(scrape.verdicts(), [OK; 2]);
    assert_eq!(scrape.of(1, "gpu_temperature_celsius"), Some(31.0));
    assert_eq!(
        scrape_offering(&machine.serve("--sample.timeout=2s"), 15).verdicts(),
        [UNREADABLE; 2]
    );
}

#[test]
fn a_stuck_call_does_not_use_up_the_time_that_the_scraper_offers() {
    let machine = Machine::new(2);
    let server = machine.serve("--nvml.hang-after=10m");
    server.until([OK; 2]);
    machine.gpu(1, "fault.memory=hang");
    // The client gives up after 20 s.
    assert_eq!(scrape_offering(&server, 500).verdicts(), [OK, UNREADABLE]);
}

#[test]
fn the_first_read_of_a_later_worker_is_nearly_as_cheap_as_any_other() {
    let calls_of_third_scrape = |mode: &str| {
        let machine = Machine::new(1);
        machine.gpu(0, &format!("nvlinks={}", ["switch"; 18].join(",")));
        let server = machine.serve(&format!("--nvml.session={mode}"));
        let first = server.until([OK]);
        server.scrape();
        machine.driver("log=1");
        let third = server.scrape();
        for (name, labels) in [
            ("gpu_info", "uuid pci_bus_id minor model serial"),
            ("gpu_nvlinks_up", "uuid"),
            ("gpu_pcie_max_width", "uuid"),
        ] {
            assert_eq!(third.labels(name, labels).len(), 1);
            assert_eq!(third.labels(name, labels), first.labels(name, labels));
        }
        let log = fs::read_to_string(machine.path("nvml/calls")).unwrap();
        log.lines().filter(|line| line.starts_with("0 ")).count()
    };
    // The UUID, address and minor confirm the card, and two more calls ask what it supports.
    assert_eq!(
        calls_of_third_scrape("per-scrape"),
        calls_of_third_scrape("hold") + 5
    );
}

#[test]
fn facts_are_not_kept_past_a_change_of_the_driver_or_the_minor() {
    let machine = Machine::new(1);
    let server = machine.serve("--nvml.session=per-scrape");
    server.until([OK]);
    machine.gpu(0, "minor=5 name=Renamed");
    assert_eq!(
        server.scrape().labels("gpu_info", "minor model"),
        ["5 Renamed"]
    );
    machine.gpu(0, "name=Upgraded");
    machine.driver("version=590.1");
    assert_eq!(
        server.scrape().labels("gpu_info", "minor model"),
        ["5 Upgraded"]
    );
}

#[test]
fn links_are_found_past_a_gap_and_a_card_without_any_is_asked_once() {
    let machine = Machine::new(2);
    machine.driver("log=1");
    machine.gpu(
        0,
        "nvlinks=unsupported,switch,unsupported,switch,down nvlink_count=3",
    );
    let server = machine.serve("");
    server.until([OK; 2]);
    let scrape = server.scrape();
    assert_eq!(
        [0, 1].map(|gpu| scrape.of(gpu, "gpu_nvlinks_up")),
        [Some(2.0), None]
    );
    assert_eq!(machine.calls(1, "nvlinks"), 1);
}

#[test]
fn a_slow_stuck_or_crashing_detail_costs_only_its_own_series() {
    for fault in ["delay:2100", "hang", "segfault", "crash", "error:999"] {
        let machine = Machine::new(2);
        let server = machine.serve("");
        let whole = server.until([OK; 2]);
        machine.gpu(0, &format!("fault.temperature={fault}"));
        for _ in 0..3 {
            let scrape = server.scrape();
            assert_eq!(scrape.verdicts(), [OK; 2], "{fault}");
            assert_eq!(scrape.of(0, "gpu_temperature_celsius"), None, "{fault}");
            assert_eq!(scrape.0.len(), whole.0.len() - 1, "{fault}");
            assert_eq!(scrape.sources_down(), [""; 0], "{fault}");
        }
        machine.gpu(0, "fault.temperature=");
        eventually("the temperature", || {
            server.scrape().of(0, "gpu_temperature_celsius").is_some()
        });
    }
}

#[test]
fn a_detail_that_never_returns_is_a_hang() {
    let machine = Machine::new(2);
    machine.gpu(0, "fault.temperature=forever");
    let server = machine.serve(QUICK);
    server.until([HUNG, OK]);
    machine.gpu(0, "fault.temperature=");
    server.until([OK; 2]);
}

#[test]
fn hold_renews_a_slow_driver_without_a_gap_in_the_readings() {
    let machine = Machine::new(2);
    machine.driver("log=1 fault.init=delay:1000");
    let server = machine.serve("--nvml.session=hold --sample.timeout=500ms");
    server.until([OK; 2]);
    let first_worker = server.workers()[0];
    machine.gpu(1, "fault.handle=error:15");
    eventually("the renewal", || {
        assert_eq!(server.scrape().verdicts(), [OK, "faulty lost"]);
        !is_running(first_worker)
    });
    assert_eq!(machine.calls(-1, "init"), 2);
    machine.xid(0, 13);
    eventually("the Xid, once", || {
        server.scrape().of(0, "gpu_xid_errors_total") == Some(1.0)
    });
}

#[test]
fn per_scrape_closes_the_driver_once_a_late_call_or_start_returns() {
    for (file, call) in [
        ("gpu0", "memory"),
        ("gpu0", "temperature"),
        ("driver", "count"),
    ] {
        let machine = Machine::new(1);
        let server = machine.serve("--nvml.session=per-scrape --sample.timeout=500ms");
        server.until([OK]);
        machine.script(file, format!("fault.{call}=hang").as_bytes());
        server.scrape();
        assert!(server.holds_driver(), "{call}");
        machine.script(file, format!("fault.{call}=").as_bytes());
        eventually("the driver's release", || server.workers().is_empty());
    }
}

#[test]
fn being_stopped_during_a_read_is_no_hang() {
    for (stops_parent, stops_worker) in [(true, false), (true, true), (false, true)] {
        let machine = Machine::new(1);
        let server = machine.serve("--sample.timeout=300ms --nvml.hang-after=3s");
        server.until([OK]);
        machine.gpu(0, "fault.memory=hang");
        assert_eq!(server.scrape().verdict(0), UNREADABLE);
        let worker = server.workers()[0];
        let stopped = [(stops_parent, server.pid()), (stops_worker, worker)];
        for (_, pid) in stopped.iter().filter(|(stops, _)| *stops) {
            signal(*pid, Signal::SIGSTOP);
        }
        sleep(Duration::from_secs(4));
        if stops_parent {
            signal(worker, Signal::SIGCONT);
            signal(server.pid(), Signal::SIGCONT);
        }
        assert_eq!(server.scrape().verdict(0), UNREADABLE, "{stopped:?}");
        machine.gpu(0, "fault.memory=");
        server.until([OK]);
    }
}

#[test]
fn invalid_argument_is_a_failure_except_where_an_index_is_probed() {
    let machine = Machine::new(1);
    let healthy = fs::read(machine.path("nvml/gpu0")).unwrap();
    let verdict_with = |key: &str| {
        fs::write(machine.path("nvml/gpu0"), &healthy).unwrap();
        machine.gpu(0, &format!("fault.{key}=error:2"));
        machine.metrics("").verdict(0)
    };
    for key in [
        "compute_mode",
        "recovery",
        "remapped",
        "retirement_pending",
        "fabric",
        "virtualization",
        "mig",
        "memory",
        "compute",
        "mps",
    ] {
        assert_eq!(verdict_with(key), UNREADABLE, "{key}");
    }
    assert_eq!(verdict_with("nvlinks"), OK);
    machine.driver("version=550.163.01");
    assert_eq!(
        verdict_with("recovery"),
        OK,
        "that driver has no such field"
    );
}

#[test]
fn a_panic_in_the_worker_reaches_the_log_with_its_message() {
    let machine = Machine::new(1);
    let server = machine.serve("");
    server.until([OK]);
    // Each slow detail takes a thread. The worker may have one or two to spare, and then has to
    // start another, for whose stack there is no room.
    let limit = [format!("--pid={}", server.workers()[0]), "--as=1".into()];
    Output::of(machine.program("prlimit").args(limit)).success();
    for detail in [
        "utilization",
        "temperature",
        "power",
        "power_limit",
        "persistence",
    ] {
        machine.gpu(0, &format!("fault.{detail}=delay:1500"));
    }
    assert_eq!(server.scrape().verdict(0), OK);
    eventually("the message", || {
        server.log().contains("failed to spawn thread")
    });
    assert!(
        server
            .log()
            .contains("the NVML worker has a bug: it panicked at"),
        "{}",
        server.log()
    );
}

#[test]
fn a_long_sample_does_not_serve_a_fast_card_as_it_was_at_the_start() {
    let machine = Machine::new(2);
    let server = machine.serve("");
    server.until([OK; 2]);
    machine.driver("log=1");
    machine.gpu(1, "fault.*=delay:250");
    std::thread::scope(|scope| {
        let scrape = scope.spawn(|| scrape_offering(&server, 15));
        eventually("the read of card 0", || machine.calls(0, "temperature") > 0);
        machine.gpu(0, "compute=5,100");
        assert_eq!(scrape.join().unwrap().verdicts(), ["busy processes", OK]);
    });
}
