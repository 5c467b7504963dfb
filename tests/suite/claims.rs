//! Claims, among processes and among users.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader},
    os::unix::{
        fs::{PermissionsExt, symlink},
        process::CommandExt,
    },
    process::{Command, Stdio},
};

use crate::support::*;

const CLAIMED: &str = "busy claimed";
const OK: &str = "available";

/// A job that says which cards it got, and then waits for its standard input to close.
fn start(command: &mut Command, gpus: usize, prelude: &str) -> Running {
    command.args([
        "run",
        &format!("--gpus={gpus}"),
        "--sample.timeout=60s",
        "--",
        "bash",
        "-c",
    ]);
    command.arg(format!("{prelude} echo $CUDA_VISIBLE_DEVICES; read -r"));
    Running::start(
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null()),
    )
}

/// None if it did not start.
fn cards(job: &mut Running) -> Vec<String> {
    let line = BufReader::new(job.0.stdout.as_mut().unwrap())
        .lines()
        .next();
    line.into_iter()
        .flat_map(|line| {
            line.unwrap()
                .split(',')
                .map(String::from)
                .collect::<Vec<_>>()
        })
        .collect()
}

fn race(machine: &Machine, gpus_each: usize, command: impl Fn(u32) -> Command) {
    let mut jobs: Vec<Running> = (0..50)
        .map(|n| start(&mut command(n), gpus_each, ""))
        .collect();
    let won: Vec<Vec<String>> = jobs
        .iter_mut()
        .map(cards)
        .filter(|cards| !cards.is_empty())
        .collect();
    assert_eq!(
        won.iter().map(Vec::len).collect::<Vec<_>>(),
        vec![gpus_each; 8 / gpus_each]
    );
    let distinct: BTreeSet<String> = won.concat().into_iter().collect();
    assert_eq!(distinct.len(), won.len() * gpus_each);
    assert_eq!(
        BTreeSet::from_iter(
            machine
                .metrics("")
                .labels("gpu_unavailable_reason reason=claimed", "uuid")
        ),
        distinct
    );
    drop(jobs);
    assert_eq!(machine.metrics("").verdicts(), [OK; 8]);
}

#[test]
fn fifty_racing_runs_get_all_their_cards_or_none() {
    let machine = Machine::new(8);
    race(&machine, 3, |_| machine.command(""));
}

#[test]
#[ignore = "needs root"]
fn fifty_racing_users_never_share_a_card() {
    let machine = Machine::new(8);
    // The build folder may be closed to other users. `cp` writes, since a file that we held open could not be executed.
    Output::of(Command::new("cp").arg(BINARY).arg(machine.path("binary"))).success();
    fs::set_permissions(&machine.dir, fs::Permissions::from_mode(0o1777)).unwrap();
    for gpus_each in [1, 3] {
        race(&machine, gpus_each, |n| {
            let mut command = machine.program(machine.path("binary"));
            command.uid(61_000 + n).gid(61_000 + n).current_dir("/");
            command
        });
    }
    assert_eq!(
        fs::metadata(machine.path("claims"))
            .unwrap()
            .permissions()
            .mode()
            & 0o7777,
        0o1777
    );
}

#[test]
fn a_claim_outlasts_scrapes_and_closed_descriptors_and_ends_with_sigkill() {
    let machine = Machine::new(2);
    let server = machine.serve("");
    let mut job = start(
        &mut machine.command(""),
        1,
        "for fd in {3..200}; do eval \"exec $fd>&-\"; done;",
    );
    assert_eq!(cards(&mut job), [uuid(0)]);
    server.until([CLAIMED, OK]);
    assert_eq!(server.scrape().verdicts(), [CLAIMED, OK]);
    assert_eq!(machine.run("pick").success(), uuid(1) + "\n");
    job.0.kill().unwrap();
    server.until([OK; 2]);
    machine.run("run --gpus=2 true").success();
    assert_eq!(
        fs::read_dir(machine.path("claims")).unwrap().count(),
        2,
        "old records pile up"
    );
}

#[test]
fn a_claim_outlasts_its_record_and_passes_to_the_jobs_children() {
    let machine = Machine::new(1);
    let mut job = start(
        &mut machine.command(""),
        1,
        "exec 9<&0; cat <&9 & rm \"$TOPO_CLAIMS_DIR\"/*;",
    );
    assert_eq!(cards(&mut job), [uuid(0)]);
    let input = job.0.stdin.take();
    drop(job);
    assert_eq!(machine.metrics("").verdict(0), CLAIMED);
    drop(input);
    eventually("the claim's end", || machine.metrics("").verdict(0) == OK);
}

#[test]
fn claim_for_lasts_as_long_as_that_process() {
    let machine = Machine::new(2);
    let executors = [(); 2].map(|()| Running::start(Command::new("sleep").arg("60")));
    let pick = |executor: &Running| {
        machine.run(&format!(
            "pick --format=index --claim-for={}",
            executor.0.id()
        ))
    };
    assert_eq!(
        executors
            .each_ref()
            .map(|executor| pick(executor).success()),
        ["0\n", "1\n"]
    );
    assert_eq!(pick(&executors[0]).code, Some(1));
    let [first, _second] = executors;
    let gone = first.0.id();
    drop(first);
    assert_eq!(machine.metrics("").verdicts(), [OK, CLAIMED]);
    machine
        .run(&format!("pick --claim-for={gone}"))
        .assert_refused(2, "no process");
}

#[test]
fn a_record_of_another_boot_or_an_earlier_owner_of_the_pid_holds_nothing() {
    for (part, other) in [(2, "00000000-0000-0000-0000-000000000000"), (5, "1")] {
        let machine = Machine::new(1);
        machine
            .run(&format!("pick --claim-for={}", std::process::id()))
            .success();
        let record = fs::read_dir(machine.path("claims"))
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        let name = record.file_name().into_string().unwrap();
        // Every version must derive this same key from the UUID.
        assert!(name.starts_with("claim.177f871e6963dcd9."), "{name}");
        let mut parts: Vec<&str> = name.split('.').collect();
        parts[part] = other;
        fs::rename(record.path(), machine.path("claims").join(parts.join("."))).unwrap();
        assert_eq!(machine.metrics("").verdict(0), OK);
    }
}

#[test]
fn traps_in_the_shared_folder_are_harmless_and_a_link_in_its_place_is_refused() {
    let machine = Machine::new(1);
    fs::create_dir(machine.path("claims")).unwrap();
    machine.write("victim", "precious");
    symlink(
        machine.path("root/victim"),
        machine.path("claims/claim.1.old-boot.1.1.1"),
    )
    .unwrap();
    nix::unistd::mkfifo(
        &machine.path("claims").join(uuid(0)),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    machine.run("run true").success();
    assert_eq!(
        fs::read_to_string(machine.path("root/victim")).unwrap(),
        "precious"
    );

    fs::remove_dir_all(machine.path("claims")).unwrap();
    symlink(machine.path("root"), machine.path("claims")).unwrap();
    let output = machine.run("run true");
    assert!(
        output.code == Some(125) && output.stderr.contains("must be a real folder"),
        "{output:?}"
    );
    assert_eq!(machine.metrics("").verdict(0), "unknown allocation_unknown");
}
