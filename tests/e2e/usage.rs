//! Containment, and the figures of `sacct`, `sstat` and `seff`. Each test runs with cgroups, where it
//! can, and again as an ordinary user, who has none.

use crate::harness::{Cluster, NOBODY, is_alive, is_root};

const MIB: f64 = 1048576.0;

pub fn both_ways(test: impl Fn(&Cluster)) {
    test(&Cluster::start());
    if is_root() {
        test(&Cluster::shaped(Some(NOBODY), "--nodes 2 --cpus 4 --mem 4000"));
    }
}

/// `MM:SS.mmm`, `HH:MM:SS`, `1.5M` or a plain number.
pub fn number(text: &str) -> f64 {
    match text.strip_suffix('M') {
        Some(megabytes) => number(megabytes) * MIB,
        None => text.split(':').fold(0.0, |sum, part| {
            sum * 60.0 + part.parse::<f64>().unwrap_or_else(|_| panic!("{text:?} is no number"))
        }),
    }
}

/// Runs a Python program as a job, and returns one field of its step.
fn figure(cluster: &Cluster, options: &str, program: &str, field: &str) -> f64 {
    cluster.write("program.py", format!("import os, time\nprint(os.environ['SLURM_JOB_ID'], flush=True)\n{program}\n"));
    let job = cluster.ok(&format!("srun {options} python3 program.py"));
    number(&cluster.sacct(&format!("{job}.0"), field))
}

#[test]
fn max_rss_has_short_peaks_and_no_page_cache_and_counts_shared_memory_once() {
    both_ways(|cluster| {
        let peak = figure(
            cluster,
            "",
            "time.sleep(0.3); x = b'x' * (200 << 20); time.sleep(0.1); del x; time.sleep(0.3)",
            "MaxRSS",
        );
        assert!((200.0..260.0).contains(&(peak / MIB)), "{peak}");
        let write = "with open('big', 'wb') as f:\n    for _ in range(1024): f.write(bytes(1 << 20))\n    f.flush(); time.sleep(1.1)\nos.remove('big')";
        let cached = figure(cluster, "--mem=2000 --acctg-freq=1", write, "MaxRSS");
        assert!(cached / MIB < 60.0, "{cached}");
        let workers = "x = b'x' * (100 << 20)\nfor _ in range(4):\n    if not os.fork():\n        y = b'y' * (20 << 20); time.sleep(3); os._exit(0)\nfor _ in range(4): os.wait()";
        let shared = figure(cluster, "--acctg-freq=1", workers, "MaxRSS");
        assert!((175.0..250.0).contains(&(shared / MIB)), "{shared}");
    });
}

#[test]
fn short_lived_and_orphaned_children_count() {
    let program = "def spin(seconds):\n    while time.process_time() < seconds: pass\n\
                   for _ in range(10):\n    if not os.fork(): spin(0.03); os._exit(0)\n    os.wait()\n\
                   done, tell = os.pipe()\n\
                   if not os.fork():\n    if not os.fork(): os.setsid(); spin(0.5)\n    os._exit(0)\n\
                   os.close(tell); os.read(done, 1)";
    both_ways(|cluster| {
        let seconds = figure(cluster, "", program, "TotalCPU");
        assert!((0.8..1.5).contains(&seconds), "{seconds}");
        // Its cgroup is used again, and the next job starts from nothing.
        let next = cluster.ok("srun printenv SLURM_JOB_ID");
        assert!(number(&cluster.sacct(&format!("{next} -X"), "TotalCPU")) < 0.1);
    });
}

#[test]
fn a_job_shorter_than_one_interval_has_real_figures() {
    both_ways(|cluster| {
        cluster.ok("srun -N2 sh -c 'dd if=/dev/zero of=/dev/null bs=$((10 + 20 * SLURM_PROCID))M count=2'");
        let row = cluster
            .sacct("1.0", "MaxRSS,MaxDiskRead,MaxDiskWrite,AveDiskWrite,MaxRSSNode,MaxRSSTask,MaxDiskReadNode,NTasks");
        let fields: Vec<&str> = row.split('|').collect();
        for (field, megabytes) in fields.iter().zip([30.0, 60.0, 60.0, 40.0]) {
            assert!((megabytes..megabytes + 5.0).contains(&(number(field) / MIB)), "{row}");
        }
        assert_eq!(fields[4..], ["n2", "1", "n2", "2"]);
        let report = cluster.ok("seff 1");
        assert!(
            report.contains("State: COMPLETED (exit code 0)\nNodes: 2\nCores per node: 1\n")
                && report.contains("% of 1.95 GB"),
            "{report}"
        );
        assert!(report.contains("Memory Utilized: 4"), "{report}");
    });
}

#[test]
fn a_job_over_its_memory_is_killed_and_says_so() {
    both_ways(|cluster| {
        let hog = "python3 -c 'import time; x = b\"x\" * (300 << 20); time.sleep(300)'";
        cluster.write("job.sh", format!("#!/bin/sh\n{hog}\n"));
        assert_eq!(cluster.run("sbatch -W --mem=100 job.sh").code, 1);
        assert!(cluster.read("slurm-1.out").contains("Detected 1 oom_kill event in StepId=1.batch"));
        cluster.fails(&format!("salloc --mem=1000 srun --mem=100 {hog}"), "task 0: Out Of Memory");
        cluster.fails(&format!("srun --mem=100 {hog}"), "oom_kill");
        cluster.ok("srun --mem=100 true");
        let expected = "OUT_OF_MEMORY|0:125 OUT_OF_MEMORY|0:125 FAILED|1:0 OUT_OF_MEMORY|0:125 OUT_OF_MEMORY|0:125 OUT_OF_MEMORY|0:125 COMPLETED|0:0 COMPLETED|0:0";
        assert_eq!(cluster.sacct("1,2,3,4", "State,ExitCode").replace('\n', " "), expected);
    });
}

#[test]
fn no_process_survives_its_job() {
    both_ways(|cluster| {
        cluster.write("daemon.sh", "#!/bin/sh\n(setsid sh -c 'trap \"\" TERM HUP; echo $$ >>pids; exec sleep 300' &)\nuntil [ \"$(wc -l <pids)\" = $1 ]; do sleep 0.02; done\n");
        let pids = cluster.ok("touch pids; sbatch -QW daemon.sh 1; srun daemon.sh 2; cat pids");
        assert!(!pids.lines().any(|pid| is_alive(pid.parse().unwrap())));
    });
}

#[test]
fn tasks_are_confined_to_their_cores_where_the_node_is_the_machine() {
    let cluster = Cluster::shaped(None, "");
    let cpus = muster_host::machine::cpus().unwrap();
    let allowed = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status";
    assert_eq!(cluster.ok(&format!("srun {allowed}")), cpus[0].to_string());
    let [first, second, ..] = cpus[..] else { return };
    assert_eq!(cluster.ok("srun -c2 nproc"), "2");
    assert_eq!(
        cluster.ok(&format!("srun -l -n2 --cpu-bind=cores {allowed} | sort")),
        format!("0: {first}\n1: {second}")
    );
    assert_eq!(
        cluster.ok(&format!("srun -l -n2 --cpu-bind=map_cpu:{second},{first} {allowed} | sort")),
        format!("0: {second}\n1: {first}")
    );
    cluster.fails(&format!("srun --cpu-bind=map_cpu:{second} true"), "CPU binding outside of job step allocation");
    if cluster.has_cgroups() {
        assert_eq!(cluster.ok(&format!("srun taskset -c {first},{second} nproc")), "1");
    }
    if std::path::Path::new("/proc/self/numa_maps").exists() {
        assert_eq!(cluster.ok("srun --mem-bind=map_mem:0 awk '{print $2; exit}' /proc/self/numa_maps"), "bind:0");
    }
}

#[test]
fn sstat_samples_a_running_step() {
    both_ways(|cluster| {
        cluster.write("hold.py", "import os, time\nrank = int(os.environ['SLURM_PROCID'])\nx = b'x' * ((50 + 50 * rank) << 20)\nopen(f'ready{rank}', 'w').write('y')\ntime.sleep(300)\n");
        cluster.ok("sbatch -N2 --wrap 'srun python3 hold.py'");
        ["ready0", "ready1"].iter().for_each(|file| drop(cluster.await_file(file)));
        let row = cluster.ok("sstat -nP --noconvert -j 1 -o JobID,MaxRSSNode,MaxRSSTask,NTasks,MaxRSS,AveRSS");
        let sizes: Vec<f64> =
            row.strip_prefix("1.0|n2|1|2|").expect(&row).split('|').map(|size| number(size) / MIB).collect();
        assert!((100.0..130.0).contains(&sizes[0]) && (75.0..100.0).contains(&sizes[1]), "{row}");
        assert_eq!(cluster.ok("sstat -nP -a -j 1 -o JobID"), "1.batch\n1.0");
    });
}

#[test]
fn every_job_leaves_a_history_that_adds_up_to_its_totals() {
    let cluster = Cluster::start();
    let seconds = figure(&cluster, "", "x = b'x' * (80 << 20)\nwhile time.process_time() < 1.5: pass", "TotalCPU");
    cluster.ok("muster down cluster");
    let database = duckdb::Connection::open(cluster.path("cluster/state/accounting.duckdb")).unwrap();
    let question =
        "SELECT count(*), sum(cpu_us) / 1e6, max(peak_rss_bytes) >> 20 FROM history WHERE id = 1 AND node = 'n1'";
    let (points, total, peak): (u32, f64, u64) = database.query_row(question, [], |row| row.try_into()).unwrap();
    assert!(points >= 3 && (total - seconds).abs() < 0.002 && (80..120).contains(&peak), "{points} {total} {peak}");
}

#[test]
fn a_late_oom_kill_is_not_charged_to_the_next_job() {
    let cluster = Cluster::start();
    let hog = "(while [ -e /proc/$$ ]; do sleep 0.02; done; head -c 300M /dev/zero | tail; touch killed) &";
    let task = format!("if [ $SLURM_PROCID = 0 ]; then {hog} else until [ -e killed ]; do sleep 0.02; done; fi");
    if cluster.has_cgroups() {
        cluster.run(&format!("timeout 20 srun -n2 --mem=50 sh -c '{task}' >/dev/null"));
    }
    cluster.ok("srun -n2 --mem=50 true");
}
