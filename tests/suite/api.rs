//! The JSON API and the page. The page in a browser is tested in `tests/e2e`.

use serde_json::{Value, json};

use crate::support::*;

/// Checks and clears what differs from run to run.
fn timeless(mut document: Value) -> Value {
    assert!(document["timestamp_seconds"].take().as_f64().unwrap() > 1e9);
    let host = nix::unistd::gethostname().unwrap();
    assert_eq!(document["host"].take(), host.to_str().unwrap());
    document
}

fn keys(document: &Value, found: &mut Vec<String>) {
    for (key, value) in document.as_object().into_iter().flatten() {
        found.push(key.clone());
        keys(value, found);
    }
    document
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|item| keys(item, found));
}

#[test]
fn the_snapshot_is_the_golden_document_and_every_field_is_documented() {
    let machine = Machine::new(2);
    machine.job(0, 40 * GIB);
    machine.process(9000, "python", 0);
    machine.split(1, &[0]);
    machine.pci(
        &switch_port(0, 2),
        "0000:15:00.0",
        (0x15b3, 0x1021, 0x0207),
        0,
    );
    machine.pci("pci0000:90", "0000:90:00.0", (0x1002, 0x740c, 0x0380), 1);
    machine.write("proc/sys/kernel/random/boot_id", "b007\n");
    machine.write("slurm/42", "boot_id=b007\nuser=root\ngpus=nvidia0\n");
    let served = timeless(
        machine
            .serve("--owners=users,slurm")
            .get("/api/v1/snapshot")
            .json(),
    );
    assert_current("tests/suite/golden.json", &format!("{served:#}\n"));
    assert_eq!(
        timeless(
            machine
                .run("status --format=json --owners=users,slurm")
                .json()
        ),
        served
    );

    let (manual, mut fields) = (
        std::fs::read_to_string(format!("{REPO}/docs/api.md")).unwrap(),
        Vec::new(),
    );
    keys(&served, &mut fields);
    assert!(fields.contains(&"uuid".into()), "nested fields were missed");
    fields.retain(|field| !manual.contains(&format!("`{field}`")));
    assert_eq!(fields, [""; 0]);
}

#[test]
fn pick_advises_without_claiming_and_errors_are_json() {
    let machine = Machine::new(4);
    machine.job(0, 40 * GIB);
    let server = machine.serve("");
    let gpu =
        |n: usize| json!({"index": n, "uuid": uuid(n), "pci_bus_id": address(n), "numa_node": 1});
    let advice = json!({
        "gpus": [gpu(2), gpu(3)],
        "cuda_visible_devices": uuids(&[2, 3]),
        "cpulist": "2-3,6-7",
        "numa_nodes": [1],
    });
    assert_eq!(server.get("/api/v1/pick?gpus=2").json(), advice);
    assert_eq!(
        server.get("/api/v1/pick?gpus=2&min_free=20GiB").json(),
        advice
    );
    assert_eq!(machine.run("pick --gpus=2 --format=json").json(), advice);
    for (query, status) in [
        ("?gpus=4", 409),
        ("?gpus=18446744073709551615", 409),
        ("?gpus=1&min_free=1TiB", 409),
        ("?gpus=1&min-free=200GiB", 409),
        ("?GPUs=1&--Min-Free=200GiB", 409),
        ("?gpus=1&gpu.free-threshold=100", 409),
        ("?gpus=1&min-free=1GiB&min_free=2GiB", 400),
        ("", 400),
        ("?gpus=0", 400),
        ("?gpus=1&min_free=x", 400),
        ("s", 404),
    ] {
        let reply = server.get(&format!("/api/v1/pick{query}"));
        assert!(
            reply.status == status && reply.json()["error"].is_string(),
            "{query}: {}",
            reply.text()
        );
    }
    assert_eq!(
        server.get("/api/v1/pick?gpus=4").json()["gpus"][0]["reasons"],
        json!(["memory", "processes"])
    );
}

#[test]
fn the_page_has_the_verdicts_and_a_line_to_copy() {
    let machine = Machine::new(2);
    machine.job(0, 4 * GIB);
    let server = machine.serve("");
    let page = server.get("/");
    assert!(
        page.head.contains("content-type: text/html") && page.head.contains("default-src 'none'")
    );
    for part in [
        "busy (processes)",
        "Socket 1",
        "CPUs 2-3,6-7",
        &format!("export CUDA_VISIBLE_DEVICES={}", uuid(1)),
    ] {
        assert!(page.text().contains(part), "{part}");
    }
    let page = server.get("/?free_threshold=99.9");
    assert!(page.text().contains("busy (memory, processes)"));
    assert!(
        page.text()
            .contains("href=\"metrics?free_threshold=99.9%25\"")
    );
    assert!(page.head.contains("cache-control: no-store"));
}
