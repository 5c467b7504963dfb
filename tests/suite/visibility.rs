//! Which GPUs the flag and the variables let through.

use crate::support::*;

fn visible(machine: &Machine, flags: &str, variables: &[(&str, &str)]) -> Scrape {
    Scrape::parse(
        &Output::of(
            machine
                .command(&format!("metrics {flags}"))
                .envs(variables.iter().copied()),
        )
        .success(),
    )
}

#[test]
fn cuda_visible_devices_follows_cudas_rules() {
    let machine = Machine::new(8);
    let by_uuid = format!("{},{},GPU-0,1", uuid(5), &uuid(3)[..7].to_lowercase());
    for (mask, gpus) in [
        ("0,1,8,2", &[0, 1][..]),
        ("0,1,0", &[]),
        ("0,9,0", &[0]),
        ("0, 1", &[0, 1]),
        ("7,2,", &[2, 7]),
        ("", &[]),
        ("-1", &[]),
        ("2,-1,3", &[2]),
        ("NoDevFiles", &[]),
        (&by_uuid, &[3, 5]),
    ] {
        let scrape = visible(&machine, "", &[("CUDA_VISIBLE_DEVICES", mask)]);
        assert_eq!(scrape.gpus(), gpus, "{mask:?}");
        assert_eq!(
            (scrape.get("gpus"), scrape.get("gpus_on_bus")),
            (Some(gpus.len() as f64), Some(8.0))
        );
    }
}

#[test]
fn the_variables_narrow_each_other_and_the_flag_overrides_both() {
    let machine = Machine::new(4);
    let both = [
        ("TS_VISIBLE_DEVICES", "9, 1,2"),
        ("CUDA_VISIBLE_DEVICES", "2,3"),
        ("NVIDIA_VISIBLE_DEVICES", "none"),
    ];
    assert_eq!(visible(&machine, "", &both[..1]).gpus(), [1, 2]);
    assert_eq!(visible(&machine, "", &both).gpus(), [2]);
    assert_eq!(visible(&machine, "", &both[2..]).gpus(), [0, 1, 2, 3]);
    assert_eq!(
        visible(&machine, "--gpu.visible=ALL", &both).gpus(),
        [0, 1, 2, 3]
    );
    assert_eq!(visible(&machine, "--gpu.visible=none", &[]).gpus(), [0; 0]);
    assert_eq!(
        visible(
            &machine,
            &format!(
                "--gpu.visible=0,{},00000000:24:00.0",
                uuid(1).to_uppercase()
            ),
            &both
        )
        .gpus(),
        [0, 1, 3]
    );
    assert!(
        machine
            .run("metrics --gpu.visible=0,7")
            .stderr
            .contains("entry 2 of --gpu.visible")
    );
}

#[test]
fn a_mask_can_name_a_mig_slice() {
    let machine = Machine::new(2);
    machine.split(1, &[0, 1]);
    let slices = |scrape: Scrape| (scrape.gpus(), scrape.labels("mig_info", "mig_uuid"));
    let second = (vec![1], vec![mig_uuid(1)]);
    assert_eq!(
        slices(visible(
            &machine,
            &format!("--gpu.visible={}", mig_uuid(1)),
            &[]
        )),
        second
    );
    assert_eq!(
        slices(visible(
            &machine,
            "",
            &[("CUDA_VISIBLE_DEVICES", &format!("MIG-{}/8/0", uuid(1)))]
        )),
        second
    );
    assert_eq!(
        slices(visible(&machine, "--gpu.visible=1", &[])),
        (vec![1], vec![mig_uuid(0), mig_uuid(1)])
    );
}

#[test]
fn a_mask_does_not_hide_a_dead_driver_or_card() {
    let machine = Machine::new(2);
    machine.gpu(1, "fault.handle=error:15");
    assert_eq!(
        visible(&machine, &format!("--gpu.visible={}", uuid(1)), &[]).verdicts(),
        ["", "faulty lost"]
    );
    machine.driver("fault.init=error:9");
    assert_eq!(
        visible(&machine, "--gpu.visible=1", &[]).verdicts(),
        ["", "unknown no_driver"]
    );
    assert_eq!(
        visible(&machine, "", &[("CUDA_VISIBLE_DEVICES", &uuid(0))]).verdict(0),
        "unknown no_driver"
    );
}

#[test]
fn indices_on_mixed_models_get_a_warning() {
    let machine = Machine::new(2);
    let warns = |mask: &str| {
        Output::of(machine.command("metrics").env("CUDA_VISIBLE_DEVICES", mask))
            .stderr
            .contains("mixed models")
    };
    assert!(!warns("1"));
    machine.gpu(1, "name=T4");
    assert!(warns("1") && !warns(&uuid(1)));
    assert!(
        machine
            .run("pick --format=index")
            .stderr
            .contains("mixed models")
    );
}

#[test]
fn cudas_indices_pass_over_withheld_cards_and_do_not_hide_a_dead_one() {
    let machine = Machine::new(4);
    [0, 1, 3]
        .into_iter()
        .for_each(|gpu| machine.gpu(gpu, "fault.handle=error:4"));
    assert_eq!(
        visible(&machine, "", &[("CUDA_VISIBLE_DEVICES", "0")]).gpus(),
        [2]
    );
    machine.list([2]);
    machine.device_file(&address(3), "config", [0xff; 64]);
    assert_eq!(
        visible(&machine, "--gpu.visible=0,1", &[]).verdicts(),
        ["", "", "available", "faulty lost"]
    );
}
