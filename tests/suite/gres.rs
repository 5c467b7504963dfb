//! `gres`. `tests/e2e/test_slurm.py` gives its lines to a real slurmd.

use crate::support::*;

/// Returns the lines without the node's name.
fn lines(machine: &Machine, flags: &str) -> Vec<String> {
    let text = machine.run(&format!("gres {flags}")).success();
    let without_start = |line: &str| line.splitn(3, ' ').last().unwrap().to_owned();
    text.lines().map(without_start).collect()
}

#[test]
fn the_lines_follow_the_bus_and_name_minors_logical_cores_and_links() {
    let machine = Machine::new(4);
    for (gpu, minor) in [2, 3, 0, 1].into_iter().enumerate() {
        machine.gpu(gpu, &format!("minor={minor}"));
    }
    machine.gpu(0, &format!("nvlinks={0},{0}", address(2)));
    machine.gpu(2, &format!("nvlinks={0},{0}", address(0)));
    assert_eq!(
        lines(&machine, ""),
        [
            "this node's line of slurm.conf: Gres=gpu:nvidia_h100_80gb_hbm3:4",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia2 Cores=0-1 Links=-1,0,2,0",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia3 Cores=0-1 Links=0,-1,0,0",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia0 Cores=2-3 Links=2,0,-1,0",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia1 Cores=2-3 Links=0,0,0,-1",
        ]
    );
    assert_eq!(
        lines(&machine, "--gpu.visible=1")[1..],
        ["Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia3 Cores=0-1"]
    );
}

#[test]
fn models_are_grouped_and_a_part_of_a_package_becomes_all_of_it() {
    let machine = Machine::new(4);
    machine.node(0, "0,4", 64, "10 21 12");
    machine.node(1, "2-3,6-7", 64, "21 10 21");
    machine.node(2, "1,5", 64, "12 21 10");
    machine.script("gpu1", b"name=Odd #1:a,b File=x");
    machine.bind(3, "vfio-pci");
    machine.list(0..3);
    assert_eq!(
        lines(&machine, ""),
        [
            "this node's line of slurm.conf: Gres=gpu:nvidia_h100_80gb_hbm3:2,gpu:odd__1_a_b_file_x:1",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia0 Cores=0-1",
            "Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia2 Cores=2-3",
            "Type=odd__1_a_b_file_x File=/dev/nvidia1 Cores=0-1",
        ]
    );
}

#[test]
fn it_prints_nothing_for_a_node_that_it_cannot_describe_whole() {
    Machine::new(0).run("gres").assert_refused(1, "no GPU");
    Machine::new(2)
        .run("gres --gpu.expected=3")
        .assert_refused(1, "is missing");
    for (settings, cause) in [
        ("mig=1,1", "AutoDetect=nvml"),
        ("fault.*=error:15", "faulty (lost)"),
        ("minor=", "device file"),
    ] {
        let machine = Machine::new(2);
        machine.gpu(1, settings);
        machine.run("gres").assert_refused(1, cause);
    }
}
