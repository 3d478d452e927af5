//! PBS's commands.

use crate::harness::Cluster;

const STATES: &str = "qstat | awk 'NR > 2 { print $5 }' | paste -sd ''";
const EXPRESS: &str = "qmgr -c 'create queue fast queue_type=execution,priority=200,started=True,enabled=True'";

#[test]
fn a_script_gets_its_chunks_variables_and_files() {
    let cluster = Cluster::start();
    let script = "#PBS -N demo\n#PBS -l nodes=2:ppn=2,walltime=1:30\n#PBS -v \"GIVEN='a, b'\"\n\
                  echo $PBS_JOBID $PBS_QUEUE $NCPUS $GIVEN ${SECRET-none} $(cat $PBS_NODEFILE)\n\
                  pbsdsh -s printenv SLURMD_NODENAME | paste -sd ''\ncd $PBS_O_WORKDIR; ls job.sh >&2; touch $TMPDIR/left; echo $TMPDIR >tmpdir; exit 7\n";
    cluster.write("job.sh", format!("\u{feff}{}", script.replace('\n', "\r\n")));
    let ran = cluster.run("SECRET=1 qsub -N won -W block=true job.sh");
    assert_eq!((ran.code, &*ran.out), (7, "1.muster"), "{ran:?}");
    assert_eq!(cluster.read("won.o1"), "1.muster main 2 a, b none n1 n1 n2 n2\nn1n1n2n2");
    assert_eq!(cluster.read("won.e1"), "job.sh");
    let listed: serde_json::Value = serde_json::from_str(&cluster.ok("qstat -xf -F json 1")).unwrap();
    let job = &listed["Jobs"]["1.muster"];
    assert_eq!((&job["Exit_status"], &job["exec_host"]), (&7.into(), &"n1/0*2+n2/0*2".into()));
    assert_eq!(job["Resource_List"]["walltime"], "00:01:30");
    assert_eq!(cluster.fails("qstat 1", "Job has finished"), 35);
    assert_eq!(cluster.ok("sacct -nPX -o JobName,AllocTRES"), "won|billing=4,cpu=4,node=2");
    assert_eq!(cluster.ok("echo 'echo $PBS_ENVIRONMENT' | qsub -I"), "PBS_INTERACTIVE");
    cluster.await_output("test -s tmpdir; test -e $(cat tmpdir) || echo gone", "gone");
}

#[test]
fn jobs_are_held_altered_moved_and_deleted() {
    let cluster = Cluster::start();
    cluster.ok("qmgr -c 'c q side queue_type=e,enabled=true,resources_max.ncpus=2,resources_default.mem=100mb'
                qsub -h -- sleep 300; qsub -W depend=afterok:1.muster -- true; qsub -J 1-3 -joe -- sleep 300; sbatch --wrap 'sleep 300'");
    assert_eq!(cluster.ok(STATES), "HHBR");
    assert_eq!(cluster.ok("qselect -s H"), "1.muster\n2.muster");
    cluster.ok("qalter -l select=1:ncpus=3 -N big 1");
    assert_eq!(cluster.fails("qmove side 1", "resources_max.ncpus is 2"), 188);
    cluster.ok("qalter -l select=1:ncpus=2 1; qmove side 1; qrls 1");
    assert_eq!(cluster.ok("squeue -hj1 -o '%j %P %C %t'; qselect -l mem.eq.100mb"), "big side 2 PD\n1.muster");
    cluster.ok("qmgr -c 's q side started=True'; qsig -s suspend 1; qdel '3[2]'");
    cluster.await_output("qstat -t | awk 'NR > 2 { print $5 }' | paste -sd ''", "SHBRXRR");
    assert_eq!(cluster.fails("qalter -l ncpus=1 1", "invalid for state"), 168);
    assert_eq!(cluster.fails("qdel 1 99", "Unknown Job Id 99.muster"), 153);
    cluster.await_output(
        "qstat -xf 1 2 | grep -e Exit_status -e job_state | tr -d ' '",
        "job_state=F\nExit_status=271\njob_state=F",
    );
    assert_eq!(cluster.fails("qsub -l bar=1 -- true", "Unknown resource Resource_List.bar"), 187);
    assert!(
        cluster
            .ok("qstat -s $(qsub -l ncpus=99 -- true)")
            .contains("Can Never Run: Insufficient amount of resource: ncpus (R: 99 A: 8 T: 8)")
    );
}

#[test]
fn what_qmgr_prints_loads_into_another_cluster() {
    let (one, other) = (Cluster::start(), Cluster::start());
    one.write(
        "setup",
        "# a site\r\ncreate resource foo type=long,flag=q\r\nc r colour type=string_array, flag=h\r\n\r\n\
         set server resources_available.foo = 50, comment=\"a; b\"\r\ns s max_run_res.mem=[u:PBS_GENERIC=2gb],[g:daemon=1500mb]\r\n\
         s s max_run_res.mem -= [g:daemon]\r\ncreate node v[0] Mom=n1,resources_available.ncpus=8,resources_available.colour=\"red,blue\"\r\n\
         set sched preempt_prio=\"express_queue, normal_jobs, server_softlimits+queue_softlimits\"\r\n",
    );
    let print = "qmgr -c 'print server' -c 'print node @default' -c 'print sched'";
    let printed = one.ok(&format!("qmgr -a <setup; {EXPRESS}; scontrol reconfigure; {print}"));
    assert!(printed.contains("set server max_run_res.mem = \"[u:PBS_GENERIC=2gb]\"\n"), "{printed}");
    other.write("printed", &printed);
    other.ok("qmgr -a <printed");
    other.kill(&["scheduler"]);
    assert_eq!(other.ok(print), printed);
    other.fails("qmgr -c 'set queue fast Priority=1,route_destinations=main'", "route_destinations");
    other.fails("qmgr -c 'delete node n2'", "slurm.conf");
    assert_eq!(other.ok(print), printed);
}

#[test]
fn an_express_job_stops_just_the_job_on_the_vnode_that_it_needs() {
    let cluster = Cluster::start();
    cluster.ok(&format!(
        "{EXPRESS}; qmgr -c 'create resource kind type=string,flag=h'
         for v in a b; do qmgr -c \"create node $v Mom=n1,resources_available.ncpus=1,resources_available.kind=$v\"; done
         for v in a b; do qsub -l select=1:kind=$v -- sh -c \"echo \\$\\$ >$PWD/$v; exec sleep 300\"; done"
    ));
    let state = format!("cut -d' ' -f3 /proc/{}/stat", cluster.await_file("a"));
    cluster.ok("qsub -q fast -l select=1:kind=a+1:ncpus=4 -- sleep 300");
    assert_eq!(cluster.ok(STATES), "SRR");
    cluster.await_output(&state, "T");
    assert!(cluster.ok("qstat -fw 3").contains("exec_vnode = (a:ncpus=1)+(n1:ncpus=4)"));
    assert!(cluster.ok("tracejob 3").contains("Preempting job 1.muster"));
    assert_eq!(cluster.ok("pbsnodes -o b; pbsnodes -l | tr -s ' '"), "b offline,job-busy");
    cluster.fails("qmgr -c 'delete node a'", "in use");
    cluster.fails("qmgr -c 'set resource kind type=long'", "Resource busy");
    cluster.fails("qdel 3.elsewhere", "Unknown Job Id");
    cluster.ok("muster up cluster; muster status cluster; qmgr -c 'print node b' | grep 'state = offline'");
    cluster.ok("qdel 3");
    cluster.await_output(STATES, "RR");
    cluster.await_output(&state, "S");
}

#[test]
fn limits_hold_jobs_or_lower_them() {
    let cluster = Cluster::start();
    cluster.ok(
        "qmgr -c 'set server scheduling=False, max_run=\"[p:one=2]\", max_run_res_soft.ncpus=\"[p:PBS_GENERIC=5]\"'
                qmgr -c 'set sched preempt_prio=\"normal_jobs, server_softlimits\", preempt_order=R'
                for n in 1 2 3; do qsub -P one -l ncpus=3 -- sleep 300; done",
    );
    assert_eq!(cluster.ok(STATES), "QQQ");
    cluster.ok("qmgr -c 'set server scheduling=True'");
    assert_eq!(cluster.ok(STATES), "RRQ");
    cluster.fails("qalter -P other 1", "invalid for state");
    cluster.fails("scontrol update job=3 NumCPUs=4", "qalter");
    cluster.ok("qsub -P two -l ncpus=4 -- sleep 300");
    cluster.await_output(STATES, "RQQR");
}

#[test]
fn chunks_are_placed_by_hosts_and_vnodes() {
    let cluster = Cluster::start();
    cluster.ok("qmgr -c 'set node @default resources_available.ncpus=0'
                for v in a:n1 b:n1 c:n2 d:n2; do qmgr -c \"create node ${v%:*} Mom=${v#*:},resources_available.ncpus=2\"; done");
    let place = |resources: &str| {
        let script = format!("id=$(qsub -l {resources} -- sleep 300); qstat -fw $id | sed -n 's/ *exec_vnode = //p'");
        let placed = cluster.ok(&script);
        (placed, cluster.ok("sinfo -Nh -t alloc -o %N | xargs"))
    };
    for (resources, expected, busy) in [
        ("select=2,place=scatter", "(a:ncpus=1)+(c:ncpus=1)", None),
        ("select=2,place=vscatter", "(a:ncpus=1)+(b:ncpus=1)", None),
        ("select=1+1:ncpus=2,place=scatter", "(a:ncpus=1)+(c:ncpus=2)", None),
        ("select=2:ncpus=2,place=pack", "(a:ncpus=2)+(b:ncpus=2)", Some("a b")),
        (
            "select=2:ncpus=3:mem=1gb",
            "(n1:mem=1048576kb+a:ncpus=2+b:ncpus=1)+(n2:mem=1048576kb+c:ncpus=2+d:ncpus=1)",
            None,
        ),
        ("select=1,place=exclhost", "(a:ncpus=1)", Some("a b")),
    ] {
        let (placed, full) = place(resources);
        assert_eq!(placed, expected, "{resources}");
        assert!(busy.is_none_or(|busy| busy == full), "{resources}: {full}");
        cluster.ok("qdel $(qselect)");
        cluster.drain();
    }
}

#[test]
fn qstat_says_what_is_short_and_what_is_assigned() {
    let cluster = Cluster::start();
    cluster.ok("qmgr -c 'c r foo type=long,flag=q' -c 's s resources_available.foo=5,resources_min.walltime=1:00'
                qsub -l select=2:ncpus=3,foo=4,pmem=10mb,pcput=1:40 -- sh -c \"ulimit -t >$PWD/limit; echo \\$\\$ >$PWD/pid; exec sleep 300\"
                qsub -l select=4 -- true; qsub -l foo=2 -- true");
    let pid = cluster.await_file("pid");
    assert_eq!(cluster.read("limit"), "100");
    cluster.await_output("qstat -a 1 | tail -n 1 | awk '{ print $5 }'", &pid);
    assert_eq!(
        cluster.ok("qstat -fw 2 3 | sed -n 's/ *comment = Not Running: Insufficient amount of //p'"),
        "resource: ncpus (R: 4 A: 2 T: 8)\nserver resource: foo (R: 2 A: 1 T: 5)"
    );
    assert_eq!(
        cluster.ok("qstat -Bf | sed -n 's/ *resources_assigned.//p' | xargs"),
        "foo = 4 mem = 60mb ncpus = 6 nodect = 2"
    );
    assert_eq!(cluster.fails("qsub -l walltime=59 -- true", "resources_min.walltime is 1:00"), 188);
    cluster.ok("qdel 1 2 3; qsub -W block=true -e failed -- pbsdsh false || true");
    assert!(cluster.read("failed").starts_with("pbsdsh: error: "), "{}", cluster.read("failed"));
}

#[test]
fn a_victim_is_requeued_where_its_memory_is_really_needed() {
    // More than any test machine has free.
    let cluster = Cluster::shaped(None, "--nodes 1 --cpus 1 --mem 90000000");
    cluster.ok(&format!("{EXPRESS}; qsub -- sh -c 'cat /proc/self/oom_score_adj >'$PWD/score'; exec sleep 300'"));
    assert_eq!(cluster.await_file("score"), "1000");
    cluster.ok("qsub -q fast -l mem=10mb -- sh -c 'cat /proc/self/oom_score_adj >'$PWD/kept'; exec sleep 300'");
    assert_eq!((&*cluster.ok(STATES), cluster.await_file("kept")), ("SR", cluster.ok("cat /proc/self/oom_score_adj")));
    cluster.ok("qdel 2");
    cluster.await_output(STATES, "R");
    cluster.ok("qsub -q fast -l mem=80tb -- sleep 300");
    cluster.await_output(STATES, "QR");
}
