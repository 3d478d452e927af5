//! Several hosts: joining, what each is trusted with, silence, and standbys.

use muster_bus::seat::Seat;
use muster_schemas::{
    directory::Role,
    subjects::{self, Subjects},
};
use nix::sys::signal::Signal;

use crate::{
    harness::{Cluster, DAEMON, NOBODY, wait_until},
    identity::Probe,
    needs_namespaces,
    network::Network,
};

const GATE: &str = "until [ -e go ]; do sleep 0.05; done";

#[test]
fn hosts_join_with_one_line_and_run_a_job_together() {
    needs_namespaces!();
    let network = Network::start(&["head", "n1", "n2", "login"], "");
    let (head, login) = (network.host("head"), network.host("login").user(NOBODY));
    // One node is as the site wrote it, and the other as it measured itself.
    assert_eq!(login.ok("sinfo -hN -o '%N %c %T'"), format!("n1 4 idle\nn2 {} idle", head.ok("nproc")));
    assert_eq!(
        login.ok("sbatch -QW -N2 -o out --wrap 'srun sh -c \"echo \\$(hostname) \\$(id -un)\" | sort'; cat out"),
        "n1 nobody\nn2 nobody"
    );
    assert_eq!(login.ok("seq 100000 | MUSTER_TRANSPORT=nats srun -w n2 tac | sed -n 1p"), "100000");
    assert_eq!(
        login.ok("srun -N2 --profile=task true; sh5util -j 3 -v 2>&1 | grep -c 'n[12]'; sacct -nPX -o State | uniq"),
        "2\nCOMPLETED"
    );
    assert_eq!(
        head.ok("muster hosts | awk '{ print $1, $2 }' | xargs"),
        "HOST DUTIES login login n1 compute n2 compute"
    );
    assert_eq!(login.ok("srun printenv SLURM_LAUNCH_NODE_IPADDR"), network.address("login"));
    assert_eq!(network.host("n1").ok("ls n1/state | xargs; ls head"), "endpoint joining roster");

    login.fails("sbatch --gid=daemon --wrap id", "nobody is not in the group 1");

    // Every host comes back by itself, and the address is remembered.
    network.host("n2").ok("muster down n2; muster up n2");
    head.ok("muster down head; muster up head");
    assert_eq!(login.ok("srun -N2 hostname | sort | xargs"), "n1 n2");
    head.fails("muster down head; muster up head --listen 10.77.0.1:999", "once a host has joined");
    network.host("n1").fails("muster up n1 --set KillWait=1", "configured on 10.77.0.1");
}

#[test]
fn invitations_are_spent_expire_and_are_withdrawn_and_a_revoked_host_is_cut_off() {
    needs_namespaces!();
    let network = Network::of(&["head", "n1"]);
    let (head, host) = (network.host("head"), network.host("n1"));
    head.fails("muster up head --listen 10.77.0.9", "must be an address of this host");
    head.ok("muster up head --listen 10.77.0.1");
    head.user(NOBODY).fails("muster invite", "permission denied: this is for the user who runs the cluster");
    let withdrawn = head.ok("muster invite; muster revoke --invitations");
    host.fails(&format!("{withdrawn} n1"), "withdrawn");
    host.fails(&format!("{} n1", head.ok("muster invite --expires 1s; sleep 1")), "expired");
    let join = head.ok("muster invite 'n[1-2]'");
    host.fails(&format!("{} n1", &join[..join.len() - 20]), "cut short");
    host.fails(&format!("{join} n1 --name other"), "not for a host called other");
    host.ok(&format!("echo {join} | fold -w 70 | muster join - n1"));
    host.fails(&format!("muster down n1; rm n1/state/joining; {join} n1"), "has used it");
    head.fails("muster invite n1", "has joined already");
    head.fails("muster invite head", "runs on the head");

    host.ok("muster up n1");
    head.ok("sbatch -w n1 --no-requeue --wrap 'echo >started; sleep 300'");
    network.home.await_file("started");
    head.ok("muster revoke n1");
    head.await_output("sacct -nPX -o State; sinfo -hn n1 -o %E", "NODE_FAIL\nRevoked");
    host.await_output("grep -l revoked n1/log/node-n1.log", "n1/log/node-n1.log");
    head.ok("muster invite n1");
    host.await_output("muster status | grep -o 'needs a new invitation'", "needs a new invitation");
    host.fails("muster down n1 --cancel; muster up n1", "needs a new invitation");
    host.ok(&format!("muster down n1 --cancel; {} n1", head.ok("muster invite n1")));
    assert_eq!(head.ok("srun -w n1 hostname"), "n1");
}

#[test]
fn a_cluster_on_loopback_invites_nobody() {
    let cluster = Cluster::start();
    cluster.fails("muster invite", "--listen");
    cluster.fails("muster join nonsense elsewhere", "no invitation");
    cluster.fails("muster up cluster --set 'NodeName=far NodeAddr=far'", "--listen");
    cluster.fails("muster up cluster --listen 127.0.0.1", "only while the cluster is down");
}

#[test]
fn a_host_speaks_only_for_whom_it_may_and_only_over_tls() {
    needs_namespaces!();
    let network = Network::start(&["head", "n1", "n2", "login"], "");
    let [head, n1, n2, login] = ["head", "n1", "n2", "login"].map(|name| network.host(name));
    login.user(NOBODY).ok("sbatch -w n1 --wrap 'echo >started; sleep 300'");
    network.home.await_file("started");
    assert_eq!(n1.user(NOBODY).ok("squeue -h -o %u"), "nobody");
    n1.user(DAEMON).fails("squeue", "only for users who have a job on it");
    n2.user(NOBODY).fails("scancel 1", "only for users who have a job on it");
    for root in [n1, login] {
        for script in [
            "scancel 1",
            "sbatch --wrap true",
            "scontrol write batch_script 1 -",
            "muster invite",
            "scontrol update nodename=n2 state=drain reason=x",
        ] {
            root.fails(script, "permission denied");
        }
    }
    // As a health check does.
    assert_eq!(n1.ok("scontrol update nodename=n1 state=drain reason=hot; sinfo -hn n1 -o %E; scontrol update nodename=n1 state=resume"), "hot");
    head.ok("scontrol update nodename=n1 state=drain reason=ours");
    n1.fails("scontrol update nodename=n1 state=resume", "permission denied");

    let mut credential = Seat::load(&n1.dir()).unwrap().for_daemon(&Role::Gateway).unwrap();
    let subjects = Subjects::new(&credential.site);
    n1.within(|| {
        actix::System::new().block_on(async {
            let mut probe = Probe::connect(&credential, "_INBOX".into()).await;
            let said =
                [subjects.api(NOBODY, "scheduler.ping"), subjects.api(0, "scheduler.ping"), subjects.reports("n2")];
            let more = [subjects.roll_call(), subjects.stored(), subjects.snapshot(0), subjects::JOURNAL.into()];
            probe.cannot_publish(said.into_iter().chain(more).chain(["$JS.API.DIRECT.GET.journal".into()])).await;
            let heard = [subjects.all_orders("n2"), subjects.api("*", "scheduler.*"), subjects.api("*", "steps.n2.*")];
            probe
                .cannot_subscribe(heard.into_iter().chain([subjects.inbox(NOBODY, ">"), subjects::JOURNAL.into()]))
                .await;

            credential.authority = None;
            let plain = credential.options().unwrap().connection_timeout(std::time::Duration::from_millis(500));
            assert!(credential.connect(plain).await.is_err());
        })
    });
}

#[test]
fn a_silent_nodes_job_runs_again_only_once_its_first_attempt_has_ended() {
    needs_namespaces!();
    let network = Network::start(&["head", "n1", "n2"], "--set SlurmdTimeout=15");
    let head = network.host("head");
    head.ok(&format!("sbatch --wrap 'exec 9>lock; flock -n 9 || echo twice >>runs; hostname >>runs; {GATE}'"));
    assert_eq!(network.home.await_file("runs"), "n1");
    network.unplug("n1");
    head.await_output("squeue -h -o '%T %r'", "PENDING LastAttemptMayStillRun");
    assert_eq!(head.ok("srun hostname"), "n2");
    network.plug("n1");
    head.await_output("wc -l <runs", "2");
    network.home.write("go", "");
    head.await_output("sacct -nPXD -j 1 -o State | xargs; grep -c twice runs", "REQUEUED COMPLETED\n0");
}

#[test]
fn a_standby_takes_over_and_the_deposed_scheduler_gives_way() {
    needs_namespaces!();
    let network = Network::start(&["head", "n1", "login", "standby1", "standby2"], "");
    let (head, login) = (network.host("head"), network.host("login").user(NOBODY));
    let leader = || login.ok("scontrol ping | awk '{ print $3 }'");
    login.ok(&format!("sbatch --wrap 'echo 1 >>runs; {GATE}; exit 3'"));
    network.home.await_file("runs");

    let first = network.host(&leader());
    let deposed = first.pids("scheduler");
    first.signal("scheduler", Signal::SIGSTOP);
    assert_eq!(login.ok(&format!("sbatch --parsable --wrap 'echo 2 >>runs; {GATE}'")), "2");
    assert_ne!(leader(), first.name);
    login.await_output("wc -l <runs", "2");
    first.signal("scheduler", Signal::SIGCONT);
    wait_until("the deposed scheduler to end", || !crate::harness::is_alive(deposed[0]));
    head.ok("muster up head --set KillWait=7; scontrol show config | grep 'KillWait *= 7'");

    // The head goes altogether, and accounting with it.
    network.unplug("head");
    head.signal("", Signal::SIGKILL);
    assert_eq!(login.ok("srun echo still"), "still");
    login.await_output("muster status | grep 'standing by'", "  the head is not standing by");
    network.home.write("go", "");
    login.await_output("squeue -h | wc -l", "0");
    network.plug("head");
    head.ok("muster up head");
    assert_eq!(login.ok("sacct -nPX -o JobID,ExitCode | xargs; cat runs"), "1|3:0 2|0:0 3|0:0\n1\n2");
    login.await_output("muster status >/dev/null && echo healthy", "healthy");
}

#[test]
fn the_loss_of_the_server_that_leads_the_journal_calls_an_election() {
    needs_namespaces!();
    let network = Network::start(&["head", "standby1", "standby2"], "");
    let calls =
        || network.hosts().filter(|host| host.run("grep -q 'calling an election' $HOST/log/gateway.log").code == 0);
    // One of the three leads.
    for (place, lost) in network.hosts().enumerate() {
        let other = network.hosts().nth((place + 1) % 3).unwrap();
        other.await_output("muster status | grep -c 'standing by\\|not answer'", "0");
        network.unplug(lost.name);
        other.ok("sbatch -H --wrap true");
        network.plug(lost.name);
        if calls().any(|host| host.name != lost.name) {
            return assert_eq!(other.ok("squeue -h | wc -l"), (place + 1).to_string());
        }
    }
    panic!("nobody called an election");
}

#[test]
#[ignore = "it needs the machine to itself"]
fn controllers_that_lose_their_disks_are_filled_again() {
    needs_namespaces!();
    let network = Network::start(&["head", "n1", "standby1", "standby2"], "");
    let [head, standby] = ["head", "standby1"].map(|name| network.host(name));
    let held = |count: u32| {
        format!(
            "for i in $(seq {count}); do {{ echo '#!/bin/sh'; echo \"echo $i; exit\"; head -c 3M /dev/zero | tr '\\0' '#'; }} | sbatch -QH; done"
        )
    };
    head.ok(&format!("srun true; {}", held(20)));
    // By now the journal is trimmed or soon will be, so only another's snapshot has the start.
    head.await_output(
        "test $(du -sm head/state/replica/jetstream/*/streams/journal | cut -f1) -lt 50 && echo trimmed",
        "trimmed",
    );
    standby.ok("muster down standby1; rm -r standby1/state/{replica,snapshots}; muster up standby1");
    standby.await_output("ls standby1/state/snapshots | grep -c 'snapshot$' | tr 2 1", "1");

    head.ok("muster backup saved; tar -cf kept -C head etc state/{keys,authority,endpoint,roster,replicated}");
    head.ok("muster down head; rm -r head/*; tar -xpf kept -C head; chmod 700 head/state");
    assert_eq!(standby.ok("srun echo meanwhile"), "meanwhile");
    head.ok("muster restore saved; muster up head; scontrol release 21");
    head.await_output("cat slurm-21.out; sacct -nPX -j 1,21,22 -o State | xargs", "20\nCOMPLETED COMPLETED COMPLETED");
}
