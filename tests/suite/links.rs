//! Paths between GPUs, their NICs, and other accelerators.

use crate::support::*;

fn groups(scrape: &Scrape) -> [f64; 2] {
    ["nvlink", "numa_node"].map(|scope| {
        scrape
            .get(&format!("gpu_largest_available_group scope={scope}"))
            .unwrap()
    })
}

#[test]
fn pcie_paths_need_no_driver() {
    let machine = Machine::new(8);
    let nested = format!("{}/0000:15:00.0/0000:16:00.0", switch_port(0, 2));
    machine.pci(&nested, "0000:17:00.0", (NVIDIA, 0x2330, 0x0302), 0);
    machine.pci(
        "pci0000:10/0000:10:02.0",
        "0000:18:00.0",
        (NVIDIA, 0x2330, 0x0302),
        0,
    );
    let scrape = machine.metrics("--nvml.library=/no/driver.so");
    assert_eq!(
        scrape.labels_of(0, "gpu_link_info", "link").join(" "),
        "PIX PXB PHB NODE NODE SYS SYS SYS SYS"
    );
    assert_eq!(
        scrape.labels(
            "gpu_link_info pci_bus_id=0000:17:00.0 link=PXB",
            "peer_pci_bus_id"
        ),
        [address(0), address(1)]
    );
}

#[test]
fn nvlinks_are_counted_direct_or_through_a_switch_while_they_are_up() {
    let machine = Machine::new(6);
    machine.pci("pci0000:90", "0000:90:00.0", (NVIDIA, 0x22a3, 0x0680), 0);
    machine.gpu(0, &format!("nvlinks={0},{0},down", address(3)));
    machine.gpu(3, &format!("nvlinks={0},{0}", address(0)));
    machine.gpu(1, "nvlinks=switch,switch,switch");
    machine.gpu(2, "nvlinks=switch,switch,switch");
    // An old driver gives only the switch's address.
    machine.gpu(4, "nvlinks=0000:90:00.0,0000:90:00.0");
    let server = machine.serve("");
    let scrape = server.until(["available"; 6]);
    assert_eq!(
        scrape.labels_of(0, "gpu_link_info", "link").join(" "),
        "PIX NODE NV2 SYS SYS"
    );
    assert_eq!(
        scrape.labels_of(1, "gpu_link_info", "link").join(" "),
        "PIX NV3 SYS NV2 SYS"
    );
    assert_eq!(
        [0, 5].map(|gpu| scrape.of(gpu, "gpu_nvlinks_up")),
        [Some(2.0), None]
    );
    assert_eq!(groups(&scrape), [3.0, 3.0]);

    machine.gpu(2, "nvlinks=switch,down,down");
    machine.job(0, GIB);
    machine.job(4, GIB);
    let scrape = server.scrape();
    assert_eq!(
        scrape.labels_of(
            1,
            &format!("gpu_link_info peer_pci_bus_id={}", address(2)),
            "link"
        ),
        ["NV1"]
    );
    assert_eq!(groups(&scrape), [2.0, 2.0]);
}

#[test]
fn the_nearest_nics_are_rdma_ones_where_there_are_any() {
    let machine = Machine::new(4);
    machine.pci(
        &switch_port(0, 2),
        "0000:15:00.0",
        (0x8086, 0x1572, 0x0200),
        0,
    );
    machine.device_file("0000:15:00.0", "net/eth0/mtu", "1500");
    machine.pci("pci0000:90", "0000:90:00.0", (0x1af4, 0x1041, 0x0200), 1);
    machine.device_file("0000:90:00.0", "virtio3/net/eth1/mtu", "1500");
    let nics = || machine.metrics("").labels("gpu_nic_info", "nic link");
    assert_eq!(nics(), ["eth0 PIX", "eth0 PIX", "eth1 NODE", "eth1 NODE"]);
    machine.pci(
        &switch_port(1, 2),
        "0000:25:00.0",
        (0x15b3, 0x1021, 0x0207),
        1,
    );
    machine.device_file("0000:25:00.0", "infiniband/mlx5_0/node_type", "1: CA");
    assert_eq!(
        nics(),
        ["mlx5_0 SYS", "mlx5_0 SYS", "mlx5_0 PIX", "mlx5_0 PIX"]
    );
}

#[test]
fn accelerators_are_placed_and_displays_are_left_out() {
    let machine = Machine::new(0);
    let accelerators = [
        (0x1002, 0x740c, 0x0380),
        (0x8086, 0x0bd5, 0x0380),
        (0x8086, 0x225c, 0x0b40),
        (0x1da3, 0x1020, 0x1200),
    ];
    let others = [
        (0x1a03, 0x2000, 0x0300),
        (0x102b, 0x0536, 0x0300),
        (0x1002, 0x515e, 0x0300),
        (0x8086, 0x4940, 0x0b40),
    ];
    for (slot, ids) in accelerators.into_iter().chain(others).enumerate() {
        machine.pci("pci0000:90", &format!("0000:90:0{slot}.0"), ids, 1);
    }
    let found = machine
        .metrics("")
        .labels("accelerator_info numa_node=1 cpulist=2-3,6-7", "vendor");
    assert_eq!(found, ["amd", "intel", "intel", "1da3"]);
}
