//! Captures of real machines, which are kept outside the repository. `TOPO_MACHINES` names their folder.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::support::*;

fn folder() -> PathBuf {
    std::env::var_os("TOPO_MACHINES")
        .expect("TOPO_MACHINES must name the folder of captures")
        .into()
}

fn load(file: &str, root: Option<&str>) -> Output {
    let (machine, file) = (Machine::new(0), folder().join(file));
    let mut command = machine.command("metrics");
    let Some(root) = root else {
        return Output::of(
            command
                .env_remove("TOPO_NVML_LIBRARY")
                .arg("--topology.xml")
                .arg(file),
        );
    };
    fs::create_dir(machine.path("capture")).unwrap();
    Output::of(
        Command::new("tar")
            .arg("xf")
            .arg(file)
            .arg("-C")
            .arg(machine.path("capture")),
    )
    .success();
    Output::of(
        command
            .arg("--nvml.library=/no/driver.so")
            .arg("--path.rootfs")
            .arg(machine.path("capture").join(root)),
    )
}

fn xml(name: &str) -> Scrape {
    Scrape::parse(&load(&format!("{name}.xml"), None).success())
}

/// The scrape, in the shape of `expected.json`.
fn facts(scrape: &Scrape) -> Value {
    let number = |selector: &str| scrape.get(selector).map(|value| value as u64);
    let nodes = scrape.select("numa_node_info").map(|(labels, _)| {
        let memory = |kind: &str| number(&format!("numa_node_memory_{kind}_bytes numa_node={}", labels["numa_node"]));
        let id: u32 = labels["numa_node"].parse().unwrap();
        json!({"id": id, "cpulist": labels["cpulist"], "memory_total_bytes": memory("total"), "memory_free_bytes": memory("free")})
    });
    let gpus = scrape.select("gpu_info").map(|(labels, _)| {
        let node = number(&format!(
            "gpu_numa_node pci_bus_id={}",
            labels["pci_bus_id"]
        ));
        assert_eq!(node, labels["numa_node"].parse().ok());
        json!({"pci_bus_id": labels["pci_bus_id"], "numa_node": node, "cpulist": labels["cpulist"]})
    });
    let mut facts =
        json!({"numa_nodes": nodes.collect::<Value>(), "gpus": gpus.collect::<Value>()});
    for key in [
        "packages",
        "cores",
        "pus",
        "accessible_cores",
        "accessible_pus",
    ] {
        facts[key] = number(&format!("cpu_{key}")).into();
    }
    facts
}

/// A key that the expectation lacks is not checked.
fn agrees(expected: &Value, found: &Value) -> bool {
    match (expected, found) {
        (Value::Object(keys), _) => keys.iter().all(|(key, value)| agrees(value, &found[key])),
        (Value::Array(all), Value::Array(found)) => {
            all.len() == found.len() && all.iter().zip(found).all(|(a, b)| agrees(a, b))
        }
        _ => expected == found,
    }
}

#[test]
#[ignore = "needs the captures"]
fn every_capture_gives_its_expected_values() {
    let expected: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(folder().join("expected.json")).unwrap()).unwrap();
    assert!(expected.len() >= 27);
    for (name, mut expected) in expected {
        let [file, root] =
            ["file", "root"].map(|key| expected.as_object_mut().unwrap().remove(key));
        let found = facts(&Scrape::parse(
            &load(
                file.unwrap().as_str().unwrap(),
                root.as_ref().and_then(Value::as_str),
            )
            .success(),
        ));
        assert!(
            agrees(&expected, &found),
            "{name}\nexpected {expected}\nfound {found}"
        );
    }
}

#[test]
#[ignore = "needs the captures"]
fn a_newer_format_loads_or_is_named() {
    let output = load("dgx2-hwloc3.xml", None);
    if output.code == Some(0) {
        assert_eq!(Scrape::parse(&output.stdout).get("gpus"), Some(16.0));
    } else {
        output.assert_refused(2, "version 3");
    }
}

#[test]
#[ignore = "needs the captures"]
fn an_export_that_was_saved_on_windows_loads() {
    let machine = Machine::new(0);
    let text = fs::read_to_string(folder().join("dgx2.xml")).unwrap();
    machine.write(
        "saved.xml",
        format!(
            "\u{feff}\r\n<!-- ours -->\r\n{}",
            text.replace('\n', "\r\n")
        ),
    );
    let scrape = machine.metrics(&format!(
        "--topology.xml={}",
        machine.path("root/saved.xml").display()
    ));
    assert_eq!(scrape.get("gpus_on_bus"), Some(16.0));
}

#[test]
#[ignore = "needs the captures"]
fn juwels_booster_matches_its_published_matrix() {
    let scrape = xml("juwels-booster");
    assert_eq!(scrape.labels("gpu_link_info", "link"), ["SYS"; 12]);
    let nics = [
        "0000:03:00.0 mlx5_0 PIX",
        "0000:44:00.0 mlx5_1 PIX",
        "0000:84:00.0 mlx5_2 PIX",
        "0000:c4:00.0 mlx5_3 PIX",
    ];
    assert_eq!(scrape.labels("gpu_nic_info", "pci_bus_id nic link"), nics);
}

/// Read off the trees that `lstopo --whole-io` draws.
#[test]
#[ignore = "needs the captures"]
fn links_agree_with_lstopo() {
    let first_row = |scrape: &Scrape| {
        let first = &scrape.labels("gpu_info", "pci_bus_id")[0];
        scrape
            .labels(&format!("gpu_link_info pci_bus_id={first}"), "link")
            .join(" ")
    };
    assert_eq!(
        first_row(&xml("dgx2")),
        "PIX PXB PXB NODE NODE NODE NODE SYS SYS SYS SYS SYS SYS SYS SYS"
    );
    assert_eq!(first_row(&xml("power8-p100")), "NODE SYS SYS");
    let (p4d, h100) = (xml("aws-p4d"), xml("h100-snc4"));
    assert_eq!(first_row(&p4d), "PHB NODE NODE SYS SYS SYS SYS");
    assert_eq!(
        p4d.labels("gpu_nic_info pci_bus_id=0000:20:1d.0", "nic link"),
        ["rdmap32s27 PHB"]
    );
    assert_eq!(first_row(&h100), "SYS SYS SYS");
    let near = [
        "0000:4e:00.0 mlx5_0",
        "0000:4e:00.0 mlx5_1",
        "0000:5f:00.0 mlx5_2",
        "0000:db:00.0 mlx5_3",
    ];
    assert_eq!(h100.labels("gpu_nic_info link=PIX", "pci_bus_id nic"), near);
    assert_eq!(
        h100.labels("gpu_nic_info link=SYS", "pci_bus_id"),
        ["0000:cb:00.0"; 4]
    );
}

#[test]
#[ignore = "needs the captures"]
fn accelerators_are_found_and_management_displays_are_not() {
    let accelerators = |name: &str| xml(name).labels("accelerator_info", "vendor numa_node");
    assert_eq!(
        accelerators("tioga-mi250x"),
        [
            "amd 3", "amd 3", "amd 1", "amd 1", "amd 0", "amd 0", "amd 2", "amd 2"
        ]
    );
    assert_eq!(
        accelerators("tuolumne-mi300a"),
        ["amd 0", "amd 1", "amd 2", "amd 3"]
    );
    for name in [
        "dgx2",
        "h100-snc4",
        "aws-g4dn-metal",
        "juwels-booster",
        "xeonmax-hbm-flat",
        "lassen",
    ] {
        assert_eq!(accelerators(name), [""; 0], "{name}");
    }
}

#[test]
#[ignore = "needs the captures"]
fn an_export_that_lacks_an_attribute_loads_or_is_refused() {
    let machine = Machine::new(0);
    let text = fs::read_to_string(folder().join("power8-p100.xml")).unwrap();
    let mut crashes = 0;
    for (start, _) in text.match_indices(" complete_").take(24) {
        let end = start + text[start..].match_indices('"').nth(1).unwrap().0 + 1;
        machine.write("edited.xml", [&text[..start], &text[end..]].concat());
        let output = machine.run(&format!(
            "metrics --topology.xml={}",
            machine.path("root/edited.xml").display()
        ));
        crashes += usize::from(output.stderr.contains("hwloc crashes"));
        if output.code != Some(0) {
            output.assert_refused(2, "edited.xml");
        }
    }
    println!("hwloc crashed on {crashes} of the files");
}
