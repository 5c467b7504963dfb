//! Properties of the parsers, and input that is nearly right.

use std::collections::BTreeSet;

use proptest::{
    collection::{btree_set, vec},
    prelude::*,
    sample::select,
};
use topo_exporter::{
    model::{CpuSet, DeviceName, Mask, PciAddress, Threshold, Visibility},
    read::{claims::Record, owners::slurm},
    select::Wanted,
};

use crate::support::*;

#[test]
fn cpulists_that_peers_misread() {
    let ids = |list: &str| {
        list.parse::<CpuSet>()
            .map(|set| set.iter().collect::<Vec<_>>())
            .ok()
    };
    assert_eq!(
        (ids("3"), ids("0,2"), ids("\n"), ids(" 1 - 2 , 4\r\n")),
        (
            Some(vec![3]),
            Some(vec![0, 2]),
            Some(vec![]),
            Some(vec![1, 2, 4])
        )
    );
    assert_eq!(ids("0-61,63"), Some((0..62).chain([63]).collect()));
    for bad in [
        "1-",
        "-1",
        "3-1",
        "1,,2",
        "1,",
        "0-4294967295",
        "65536",
        "1-2-3",
        "a",
    ] {
        assert_eq!(ids(bad), None, "{bad}");
    }
}

/// Text made of the pieces that the parsers look for.
fn nearly_right() -> impl Strategy<Value = String> {
    let pieces = [
        "GPU-",
        "MIG-",
        "nvidia",
        "/gi",
        "/vgpu",
        "::",
        "claim",
        "gpus=",
        "boot_id=b",
        "GiB",
        "%",
        ",",
        "-",
        ".",
        ":",
        "/",
        " ",
        "\n",
        "\0",
        "é",
        "+",
        "e",
        "0",
        "1",
        "3b",
        "0000",
        "65535",
        "4294967296",
        "99999999999999999999",
        "ffffffff",
    ];
    vec(select(pieces.to_vec()), 0..9).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_cpulist_is_the_union_of_its_ranges(ranges in vec((0u32..700, 0u32..130), 0..6)) {
        let list: Vec<String> = ranges.iter().map(|(first, more)| format!("{first}-{}", first + more)).collect();
        let ids: BTreeSet<u32> = ranges.iter().flat_map(|(first, more)| *first..=first + more).collect();
        let set: CpuSet = list.join(",").parse().unwrap();
        prop_assert_eq!(set.len(), ids.len());
        prop_assert!(set.iter().eq(ids));
    }

    #[test]
    fn a_set_survives_both_spellings_and_intersects_like_a_set(a in btree_set(0u32..200, 0..120), b in btree_set(0u32..300, 0..60)) {
        let (set, other): (CpuSet, CpuSet) = (a.iter().copied().collect(), b.iter().copied().collect());
        prop_assert_eq!(set.to_string().parse(), Ok(set.clone()));
        let word = |n: u32| format!("{:08x}", a.iter().filter(|id| *id / 32 == n).map(|id| 1u32 << (id % 32)).sum::<u32>());
        prop_assert_eq!(CpuSet::from_mask(&(0..8).rev().map(word).collect::<Vec<_>>().join(",")), Ok(set.clone()));
        prop_assert_eq!(set.intersection(&other), a.intersection(&b).copied().collect());
        prop_assert_eq!(set.intersects(&other), !a.is_disjoint(&b));
    }

    #[test]
    fn nvml_and_sysfs_spell_the_same_address(domain: u32, bus: u8, device in 0u8..32, function in 0u8..8) {
        let sysfs = format!("{domain:04x}:{bus:02x}:{device:02x}.{function}");
        let address: PciAddress = format!("{domain:08X}:{bus:02X}:{device:02X}.{function}").parse().unwrap();
        prop_assert_eq!(address, PciAddress { domain, bus, device, function });
        prop_assert_eq!(address.to_string(), sysfs);
    }

    #[test]
    fn what_a_parser_accepts_of_odd_text_is_sound(text in nearly_right()) {
        if let Ok(set) = text.parse::<CpuSet>() {
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
        if let Ok(address) = text.parse::<PciAddress>() {
            prop_assert_eq!(address.to_string().parse(), Ok(address));
        }
        if let Some(record) = Record::parse(&text) {
            prop_assert_eq!(Record::parse(&record.to_string()), Some(record));
        }
        let entries = text.split(',').count();
        prop_assert!(CpuSet::from_mask(&text).ok().is_none_or(|set| set.len() <= 32 * entries));
        prop_assert!(text.parse::<Threshold>().ok().is_none_or(|threshold| (0.0..=1.0).contains(&threshold.ratio())));
        prop_assert!(!matches!(text.parse(), Ok(Mask::Only(names)) if names.len() != entries));
        prop_assert!(Visibility::parse_cuda(&text).len() <= entries);
        prop_assert!(Wanted::parse_size(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
        prop_assert!(DeviceName::from_device_id(&text).is_none() || !text.trim().is_empty());
        let job = format!("boot_id=b\n{text}");
prop_assert!(!slurm::parse("1", &job, "b").is_empty());
    }
}
