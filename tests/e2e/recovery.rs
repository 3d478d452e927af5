//! `kill -9` loses nothing and runs nothing twice; damage is never skipped.

use itertools::Itertools;

use crate::harness::{Cluster, is_alive, wait_until};

const GATE: &str = "until [ -e go ]; do sleep 0.02; done";

/// With the supervisor dead as well, nothing comes back before `muster up`.
fn survives(roles: &[&str]) {
    let cluster = Cluster::start();
    cluster.ok(&format!("sbatch --wrap 'echo $SLURM_JOB_ID >>runs; {GATE}; echo done; exit 3'; sbatch -d afterany:1 --wrap 'echo 2 >>runs'"));
    let waiting = cluster.spawn(&format!("sbatch -W --parsable --wrap 'echo $SLURM_JOB_ID >>runs; {GATE}; exit 4'"));
    cluster.await_output("wc -l <runs", "2");
    let streaming = cluster.spawn(&format!(
        "({GATE}; echo typed) | srun sh -c 'echo $SLURM_JOB_ID >>runs; seq 3; cat; seq 200000; exit 5'"
    ));
    cluster.await_output("wc -l <runs", "3");

    cluster.kill(&[&["supervisor"], roles].concat());
    // The jobs end while the daemons are away.
    cluster.write("go", "");
    cluster.await_output("cat slurm-1.out", "done");
    cluster.ok("muster up cluster");

    assert_eq!(waiting.finish().code, 4);
    let streamed = streaming.finish();
    let expected = format!("1\n2\n3\ntyped\n{}", (1..=200_000).join("\n"));
    assert!(streamed.code == 5 && streamed.out == expected, "{} {}", streamed.code, streamed.err);
    cluster.drain();
    assert_eq!(cluster.ok("sort -n runs | xargs"), "1 2 3 4");
    assert_eq!(
        cluster.ok("sacct -nP -o JobID,ExitCode | xargs"),
        "1|3:0 1.batch|3:0 2|0:0 2.batch|0:0 3|4:0 3.batch|4:0 4|5:0 4.0|5:0"
    );
}

#[test]
fn jobs_survive_the_scheduler() {
    survives(&["scheduler"]);
}

#[test]
fn jobs_survive_accounting() {
    survives(&["accounting"]);
}

#[test]
fn jobs_survive_their_node_daemon() {
    survives(&["node"]);
}

#[test]
fn jobs_survive_nats() {
    survives(&["nats"]);
}

#[test]
fn jobs_survive_every_daemon_at_once() {
    survives(&["gateway", "nats", "scheduler", "accounting", "node"]);
}

#[test]
fn a_stream_of_jobs_runs_exactly_once_through_repeated_kills() {
    let cluster = Cluster::start();
    let until_stopped = |command: &str| cluster.spawn(&format!("until [ -e stop ]; do {command}; done"));
    let batch = "sbatch --parsable -o /dev/null --wrap 'echo $SLURM_JOB_ID >>runs'";
    let step = "srun -Q sh -c 'echo $SLURM_JOB_ID | tee -a runs'";
    let clients = [batch, batch, step].map(|command| until_stopped(&format!("{command}; sleep 0.01")));
    let runs = || cluster.ok("touch runs; wc -l <runs").parse::<usize>().unwrap();
    for role in ["scheduler", "nats", "node", "accounting", "gateway"].repeat(2) {
        let before = runs();
        wait_until("more jobs", || runs() > before + 10);
        cluster.kill(&[role]);
        cluster.ok("muster up cluster");
    }
    cluster.write("stop", "");
    let ended = clients.map(|client| client.finish());
    assert!(ended.iter().all(|client| client.code == 0), "{:?}", ended.map(|client| client.err));
    cluster.drain();
    let printed =
        ended.iter().flat_map(|client| client.out.lines()).map(|id| id.parse::<u64>().unwrap()).sorted().join("\n");
    assert_eq!(cluster.ok("sort -n runs"), printed);
    assert_eq!(cluster.ok("sacct -nPX -s CD -o JobID"), printed);
    assert_eq!(cluster.ok("sacct -nP -o JobID | wc -l"), (2 * printed.lines().count()).to_string());
}

#[test]
fn a_dead_keepers_jobs_fail_and_leave_no_process() {
    let cluster = Cluster::start();
    cluster.ok("sbatch --wrap 'echo $$ >batch; exec sleep 300'");
    let srun = cluster.spawn("srun sh -c 'echo $$ >task; exec sleep 300'");
    let pids = ["batch", "task"].map(|file| cluster.await_file(file).parse().unwrap());
    cluster.kill(&["keeper"]);
    cluster.ok("muster up cluster; srun -N2 true");
    assert_ne!(srun.finish().code, 0);
    cluster.drain();
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(cluster.ok("sacct -nP -j 1,2 -o State | uniq"), "NODE_FAIL");
}

/// Enough distinct large scripts that the journal is snapshotted twice, and so trimmed.
fn fill_journal(cluster: &Cluster) {
    cluster.ok("for i in $(seq 16); do { echo '#!/bin/sh'; echo \"echo $i; exit\"; head -c 3M /dev/zero | tr '\\0' '#'; } | sbatch -H; done");
}

#[test]
fn the_queue_comes_back_from_a_snapshot_and_a_trimmed_journal() {
    let cluster = Cluster::start();
    fill_journal(&cluster);
    wait_until("the journal to be trimmed", || {
        cluster.ok("du -sm cluster/state/journal | cut -f1").parse::<u32>().unwrap() < 40
    });
    cluster.kill(&["supervisor", "scheduler", "nats"]);
    cluster.ok("muster up cluster; scontrol release 1 16");
    cluster.await_output("cat slurm-1.out slurm-16.out; squeue -h | wc -l", "1\n16\n14");
}

#[test]
fn a_damaged_or_missing_journal_stops_start_up() {
    let cluster = Cluster::start();
    cluster.ok("for name in one marked three; do sbatch -H -J $name --wrap true; done; muster down cluster");
    let block = cluster.ok("find cluster/state/journal -name '*.blk' -path '*/journal/msgs/*'");
    let mut bytes = std::fs::read(cluster.path(&block)).unwrap();
    let place = bytes.windows(6).position(|window| window == b"marked").unwrap();
    bytes[place] ^= 1;
    std::fs::write(cluster.path(&block), bytes).unwrap();
    cluster.fails("muster up cluster", "the journal is damaged");
    assert!(cluster.pids("scheduler").is_empty() && cluster.pids("keeper").is_empty());
    cluster.fails("rm -r cluster/state/journal; muster up cluster", "the journal is gone");
}

#[test]
fn an_allocation_ends_with_its_client_even_across_a_gateway_restart() {
    let cluster = Cluster::start();
    let [with, after] =
        ["exec srun sleep 300", "exec salloc sh -c 'exec >/dev/null 2>&1; while kill -0 $PPID; do sleep 0.1; done'"]
            .map(|script| cluster.spawn(script));
    cluster.await_output("squeue -h -t R | wc -l", "2");
    cluster.kill(&["supervisor", "gateway"]);
    drop(with);
    cluster.ok("muster up cluster");
    cluster.await_output("squeue -h -o %j", "interactive");
    drop(after);
    cluster.drain();
}

#[test]
fn a_command_inside_a_job_waits_for_the_gateway() {
    let cluster = Cluster::start();
    cluster.ok(&format!("sbatch --wrap '{GATE}; echo asking; srun echo ran'"));
    cluster.kill(&["supervisor", "gateway"]);
    cluster.write("go", "");
    cluster.await_file("slurm-1.out");
    cluster.fails("squeue", "gateway is down");
    cluster.ok("muster up cluster");
    cluster.await_output("cat slurm-1.out", "asking\nran");
}

#[test]
fn a_full_disk_refuses_submissions_and_mends_itself() {
    crate::needs_namespaces!();
    let network = crate::network::Network::start(&["head", "n1"], "");
    let (head, node) = (network.host("head"), network.host("n1"));
    head.ok(&format!("sbatch --wrap 'echo >started; {GATE}; exit 3'"));
    network.home.await_file("started");
    node.run("cat /dev/zero >n1/filler");
    head.ok("sbatch --wrap 'echo waited'");
    node.fails("muster status >&2", "has only 0M free");
    head.run("cat /dev/zero >head/filler");
    head.fails("sbatch --wrap true", "No space left on device");
    // This commit is too large for what is left of the journal's last page.
    let update = head.spawn("scontrol update job=1 Comment=$(printf %09000d 0)");
    head.await_output("timeout 1 squeue -h || echo stuck", "stuck");
    network.home.write("go", "");
    wait_until("the job to end", || muster_host::processes::descendants(node.pids("keeper")[0]).is_empty());
    head.fails("sbatch --wrap true", "No space left on device");
    head.ok("rm head/filler");
    node.ok("rm n1/filler");
    update.finish();
    head.await_output(
        "sacct -nPX -o JobID,State,ExitCode | xargs; cat slurm-2.out",
        "1|FAILED|3:0 2|COMPLETED|0:0\nwaited",
    );
}

#[test]
fn a_direct_client_keeps_its_job_when_its_connection_is_lost() {
    let mut cluster = Cluster::start();
    cluster.transport = "nats";
    let srun = cluster.spawn(&format!("srun sh -c 'echo >started; {GATE}; echo done'"));
    cluster.await_file("started");
    cluster.kill(&["nats"]);
    assert_eq!(cluster.ok("muster up cluster; srun true; squeue -h -o %T; touch go"), "RUNNING");
    assert_eq!(srun.finish().out, "done");
}
