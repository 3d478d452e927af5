//! The less common options of `sbatch` and `srun`, and `--json`.

use serde_json::{Value, json};

use crate::harness::Cluster;

#[test]
fn mail_goes_out_once_for_each_occasion_asked_for() {
    let cluster = Cluster::start();
    cluster.write(
        "mail",
        format!("#!/bin/sh\necho \"$1|$2|$3\" | sed 's/00:00:0./T/' >>{}\n", cluster.path("sent").display()),
    );
    assert!(
        cluster
            .run("muster up cluster --set MailProg=/no/mail; sbatch -H --mail-type=END --wrap true")
            .err
            .contains("no mail will be sent")
    );
    cluster.ok("muster up cluster --set MailProg=$PWD/mail --set MailDomain=example.org
                sbatch -W --mail-type=FAIL --mail-user=ann --wrap true
                sbatch -W --mail-type=ALL --mail-user=ann -J '$(x)' --wrap 'exit 3' || true
                sbatch -W --mail-type=END --mail-user=bo@example.com -a 1-3 --wrap true");
    cluster.await_output(
        "cat sent",
        "-s|Slurm Job_id=3 Name=$(x) Began, Queued time T|ann@example.org\n\
         -s|Slurm Job_id=3 Name=$(x) Failed, Run time T, FAILED, ExitCode 3|ann@example.org\n\
         -s|Slurm Array Summary Job_id=4_* (4) Name=wrap Ended, Run time T, COMPLETED, ExitCode 0|bo@example.com",
    );
}

#[test]
fn a_nodes_build_decides_where_a_job_may_run() {
    let cluster =
        Cluster::with("--set 'NodeName=smt Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=8000 TmpDisk=100'");
    for (options, nodes) in [
        ("--tmp=50", "smt"),
        ("--threads-per-core=2", "smt"),
        ("-B 2:2", "smt"),
        ("--mincpus=6", "smt"),
        ("--hint=nomultithread -n8", "n[1-2]"),
        ("--ntasks-per-socket=1 -n4 -x n2 --cores-per-socket=1", "n1"),
        ("--spread-job -n3", "n[1-2],smt"),
        ("-N1-3 --use-min-nodes", "n1"),
    ] {
        assert_eq!(cluster.ok(&format!("salloc {options} printenv SLURM_JOB_NODELIST")), nodes, "{options}");
    }
    assert_eq!(cluster.ok("salloc --mincpus=3 printenv SLURM_JOB_CPUS_PER_NODE"), "3");
    cluster.fails("srun --tmp=1G true", "Requested node configuration is not available");
}

#[test]
fn deadlines_and_least_times_bound_a_job() {
    let cluster = Cluster::with("--set 'PartitionName=main Nodes=ALL Default=YES MaxTime=10'");
    assert_eq!(cluster.ok("salloc -t60 --time-min=5 sh -c 'squeue -h -o %l'"), "10:00");
    cluster.fails("sbatch -t5 --deadline=now+1minute --wrap true", "cannot end by its deadline");
    assert!(cluster.ok("salloc -t9 --time-min=1 --deadline=now+150 sh -c 'squeue -h -o %l'").starts_with("2:2"));
    cluster.ok("sbatch -H -t1 --deadline=now+66 --wrap true");
    cluster.await_output("sacct -nPX -j 3 -o State", "DEADLINE");
    let tried = cluster.run("sbatch --test-only -N2 --wrap true; sbatch --parsable -H --wrap true");
    assert!(
        tried.err.ends_with("using 2 processors on nodes n[1-2] in partition main") && tried.out == "4",
        "{tried:?}"
    );
}

#[test]
fn aftercorr_pairs_the_tasks_of_two_arrays() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -a 1-3 --wrap 'case $SLURM_ARRAY_TASK_ID in 2) exit 1;; 3) sleep 300;; esac'; sbatch -J second -a 1-3 -d aftercorr:1 --wrap true");
    cluster.await_output("squeue -hr -n second -o '%K %r' -S K", "2 DependencyNeverSatisfied\n3 Dependency");
}

#[test]
fn srun_shapes_what_each_task_runs_and_sees() {
    let cluster = Cluster::start();
    cluster.write("programs", "\u{feff}# ranks\r\n1,3 echo odd %t %o\r\n\r\n* echo 'the rest' %o\r\n");
    assert_eq!(
        cluster.ok("srun -l -n4 --multi-prog programs end | sort"),
        "0: the rest 0 end\n1: odd 1 0 end\n2: the rest 1 end\n3: odd 3 1 end"
    );
    assert_eq!(cluster.ok("srun --prolog=echo --epilog=echo echo hi"), "echo hi\nhi\necho hi");
    assert_eq!(cluster.ok("salloc -N2 -n4 srun -E -r1 -n1 sh -c 'echo $SLURMD_NODENAME $SLURM_NTASKS'"), "n2 4");
    assert_eq!(cluster.ok("printf 'A=1\\0B=x y\\0' >vars; C=3 sbatch -QW -o out --export-file=vars --get-user-env --wrap 'echo $A$B$C'; cat out"), "1x y");
}

#[test]
fn json_has_slurms_shapes() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -W -t5 --wrap 'srun true; exit 2' || sbatch -H -a 1-4 --wrap true; scontrol update NodeName=n2 State=DRAIN Reason=x");
    let read = |script: &str| serde_json::from_str::<Value>(&cluster.ok(script)).unwrap();
    let queue = read("scontrol --json -d -a show jobs");
    assert_eq!(queue["meta"]["slurm"]["release"], "26.05.5");
    assert_eq!(queue["jobs"][0]["job_state"], json!(["FAILED"]));
    assert_eq!(queue["jobs"][0]["time_limit"], json!({"set": true, "infinite": false, "number": 5}));
    assert_eq!(read("squeue --json")["jobs"][0]["array_task_string"], "1-4");
    assert_eq!(read("scontrol show nodes --json -F")["nodes"][1]["state"], json!(["IDLE", "DRAIN"]));
    let job = &read("sacct --json -j 1")["jobs"][0];
    assert_eq!((&job["state"]["current"], &job["exit_code"]["return_code"]["number"]), (&json!(["FAILED"]), &json!(2)));
    assert_eq!(job["steps"][1]["step"]["id"], "1.0");
    assert!(job["steps"][1]["tres"]["requested"]["max"][1]["count"].as_u64().unwrap() > 0);
}

#[test]
fn jobs_are_picked_by_size_limit_group_and_running_time() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 -n4 -t10 --wrap 'sleep 300'; sbatch -H -N3 -t20 --wrap true; sbatch -W --wrap true");
    cluster.await_output("squeue -h --running-over=0:01 -o %i", "1");
    for (options, jobs) in [("--running-under=5 -t all", "1"), ("--running-over=5", ""), ("--notme", "")] {
        assert_eq!(cluster.ok(&format!("squeue -h {options} -o %i | xargs")), jobs, "{options}");
    }
    for (options, jobs) in [
        ("-i 2", "1"),
        ("-i 3", ""),
        ("-i 1-3", "1 3"),
        ("-I 2-1k", "1"),
        ("-k 10", "1"),
        ("-k 11 -K 1:00:00", "2"),
        ("-K 20", "1 2"),
        ("-k infinite", "3"),
        ("--group=$(id -gn)", "1 2 3"),
        ("-g 54321", ""),
    ] {
        assert_eq!(cluster.ok(&format!("sacct -nPX -j 1,2,3 {options} -o JobID | xargs")), jobs, "{options}");
    }
    cluster.fails("sacct -g nonesuch", "Invalid group id: nonesuch");
    cluster.fails("squeue --running-over=soon", "soon");
}

#[test]
fn yaml_holds_what_json_does_and_text_stays_text() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -W --wrap 'srun true'; for name in no 1:30 '007' '- a: #b' \"it's\" null; do sbatch -H -J \"$name\" --wrap true; done");
    let to_json = "/usr/bin/python3 -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)'";
    let records = |script: &str| serde_json::from_str::<Value>(&cluster.ok(script)).unwrap()["jobs"].take();
    for command in ["squeue", "squeue -n none", "sacct -j 1", "scontrol show job 2"] {
        assert_eq!(
            records(&format!("{command} --yaml | {to_json}")),
            records(&format!("{command} --json")),
            "{command}"
        );
    }
    assert_eq!(records(&format!("squeue --yaml | {to_json}"))[1]["name"], "1:30");
}

#[test]
fn sbatch_reads_other_systems_lines_and_leads_with_the_batch_features() {
    let cluster = Cluster::start();
    cluster.write("job", "#!/bin/sh\n#PBS -N pbs -k oe\n#PBS -l nodes=2:ppn=3,walltime=1:00:00\n#BSUB -o out\necho $SLURM_JOB_NAME $SLURM_TASKS_PER_NODE $SLURMD_NODENAME\n");
    let ran = cluster.run("scontrol update node=n2 features=head; sbatch -W --batch=head job");
    assert_eq!(
        (&*cluster.read("out"), &*ran.err),
        ("pbs 3(x2) n2", "sbatch: warning: line 2 of the script: -k oe is ignored; qsub reads it")
    );
    assert_eq!(cluster.ok("sbatch -QW --ignore-pbs job; cat slurm-2.out"), "job 1 n1");
}

#[test]
fn a_step_takes_its_libraries_along_and_can_wait_for_its_children() {
    let cluster = Cluster::start();
    cluster.ok("mkdir own far; echo 'int seven(void) { return 7; }' | cc -shared -fPIC -xc -o own/libseven.so -
                echo 'int seven(void); int main(void) { return seven(); }' | cc -xc -o program - -Lown -lseven");
    assert_eq!(
        cluster.run("LD_LIBRARY_PATH=$PWD/own srun --export=NONE --bcast=far/copy --send-libs ./program").code,
        7
    );
    assert_eq!(cluster.ok("ls far/copy_libs"), "libseven.so");
    cluster.write(
        "parent",
        "#!/bin/sh\nsetsid sh -c \"while kill -0 $$ 2>/dev/null; do sleep 0.05; done; sleep 0.2; echo child\" &\n",
    );
    assert_eq!(cluster.ok("srun --wait-for-children ./parent"), "child");
}

#[test]
fn what_a_node_keeps_for_the_system_is_given_to_no_job() {
    let node = "NodeName=n[1-2] NodeAddr=localhost CoresPerSocket=4 ThreadsPerCore=2 RealMemory=4000 CoreSpecCount=1 MemSpecLimit=1000";
    let cluster = Cluster::with(&format!(
        "--set '{node}' SelectTypeParameters=CR_Core_Memory,CR_ONE_TASK_PER_CORE DefMemPerCPU=10"
    ));
    assert_eq!(
        cluster.ok("srun --exclusive --mem=0 -n1 true; srun -n2 true; sacct -nPX -o AllocTRES"),
        "billing=6,cpu=6,mem=3000M,node=1\nbilling=4,cpu=4,mem=40M,node=1"
    );
    assert!(cluster.ok("scontrol show node n1").contains("CPUEfctv=6 CPUTot=8"));
    assert_eq!(
        cluster.ok("scontrol show daemons; scontrol show config --json | grep -o '\"KillWait.*'"),
        "slurmctld slurmd\n\"KillWait\": 30,"
    );
}
