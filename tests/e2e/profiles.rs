//! HDF5 profiles and `sh5util`, and their agreement with accounting.

use std::collections::HashMap;

use itertools::Itertools;

use crate::{
    harness::{Cluster, DAEMON, NOBODY, is_root, wait_until},
    needs_root,
    usage::{both_ways, number},
};

type Row = HashMap<String, String>;

fn table(text: &str, separator: char) -> Vec<Row> {
    let mut lines = text.lines().map(|line| line.split(separator).map(String::from));
    let header = lines.next().unwrap().collect_vec();
    lines.map(|cells| header.iter().cloned().zip(cells).collect()).collect()
}

fn column<'a>(rows: impl IntoIterator<Item = &'a Row>, name: &str) -> Vec<f64> {
    rows.into_iter().map(|row| number(&row[name])).collect()
}

fn max(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max)
}

fn extract(cluster: &Cluster, job: &str, how: &str) -> Vec<Row> {
    table(&cluster.ok(&format!("sh5util -j {job} -s Tasks -o table.csv {how} >/dev/null; cat table.csv")), ',')
}

fn series(cluster: &Cluster, job: &str) -> Vec<Row> {
    cluster.ok(&format!("sh5util -j {job}"));
    extract(cluster, job, "-E -l Node:TimeSeries")
}

fn check_agreement(cluster: &Cluster, job: &str, nodes: usize, tasks: usize) {
    let rows = series(cluster, job);
    let fields = "ElapsedRaw,TotalCPU,MaxRSS,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,MaxPages,MaxPagesNode,MaxPagesTask";
    let step = table(&cluster.ok(&format!("sacct -P --noconvert -j {job}.0 -o {fields}")), '|').pop().unwrap();
    assert!(
        (64.0 * 1024.0..=(number(&step["MaxRSS"]) / 1024.0).floor()).contains(&max(&column(&rows, "RSS"))),
        "{step:?}"
    );
    for (name, unit) in [("VMSize", 1024.0), ("Pages", 1.0)] {
        let highest = max(&column(&rows, name));
        assert_eq!(highest * unit, number(&step[&format!("Max{name}")]), "{name}");
        let is_holder = |row: &Row| {
            row["Node"] == step[&format!("Max{name}Node")] && row["Series"] == step[&format!("Max{name}Task")]
        };
        assert!(rows.iter().any(|row| is_holder(row) && number(&row[name]) == highest));
    }
    assert!((1.0..=number(&step["ElapsedRaw"]) + 1.0).contains(&max(&column(&rows, "ElapsedTime"))));
    assert!((column(&rows, "CPUTime").iter().sum::<f64>() - number(&step["TotalCPU"])).abs() < 0.002);

    let (by_task, totals) = (rows.iter().into_group_map_by(|row| &row["Series"]), extract(cluster, job, "-E"));
    assert_eq!((by_task.len(), totals.len()), (tasks, tasks));
    for total in &totals {
        let own = &by_task[&total["Series"]];
        assert!(
            own.len() >= 2 && own.iter().map(|row| number(&row["EpochTime"]) - number(&row["ElapsedTime"])).all_equal()
        );
        for (before, row) in own.iter().tuple_windows() {
            let interval = number(&row["ElapsedTime"]) - number(&before["ElapsedTime"]);
            assert!(
                interval > 0.0
                    && (number(&row["CPUUtilization"]) - 100.0 * number(&row["CPUTime"]) / interval).abs() <= 0.01
            );
        }
        for name in total.keys().filter_map(|key| key.strip_prefix("Sum_")) {
            let values = column(own.iter().copied(), name);
            let (sum, least) = (values.iter().sum::<f64>(), values.iter().copied().fold(f64::MAX, f64::min));
            for (figure, value) in
                [("Min", least), ("Max", max(&values)), ("Sum", sum), ("Avg", sum / values.len() as f64)]
            {
                assert!((number(&total[&format!("{figure}_{name}")]) - value).abs() <= 1e-5, "{figure}_{name}");
            }
        }
    }
    for name in cluster.ok(&format!("sh5util -j {job} -L -s Tasks")).lines() {
        let compared = column(&extract(cluster, job, &format!("-I -d {}", name.to_lowercase())), "NumNodes");
        assert!(!compared.is_empty() && compared.iter().all(|count| (1.0..=nodes as f64).contains(count)));
    }
}

#[test]
fn the_series_agree_with_accounting() {
    both_ways(|cluster| {
        cluster.write("hold", "#!/bin/sh\nexec python3 -c \"import time; x = b'x' * ((64 + 32 * $SLURM_PROCID) << 20); time.sleep($1); del x\"\n");
        let second = cluster.spawn("until [ -n \"$(squeue -h)\" ]; do sleep 0.02; done; srun --acctg-freq=1 --profile=task -N2 -n5 hold 3; sacct -n >/dev/null");
        let sampler = cluster.spawn("until [ -e stop ]; do sstat -j 1 || true; sleep 0.3; done");
        cluster.ok("srun --acctg-freq=task=2 --profile=task -N2 --ntasks-per-node=1 hold 6; touch stop");
        assert_eq!((second.finish().code, sampler.finish().code), (0, 0));
        check_agreement(cluster, "1", 2, 2);
        check_agreement(cluster, "2", 2, 5);
    });
}

#[test]
#[ignore = "it needs a free core, so deploy/test runs it after the others"]
fn a_known_load_shows_in_every_full_interval() {
    let cluster = Cluster::start();
    cluster.write(
        "load.py",
        "import time\nchunk = bytes(10 << 20)\nbegin = time.monotonic()\n\
         with open('scratch', 'w+b', buffering=0) as file:\n  for cycle in range(13):\n    spent = time.process_time()\n    \
         file.seek(0); file.write(chunk); file.write(chunk); file.seek(0); file.read(len(chunk))\n    \
         while time.process_time() < spent + 0.41: pass\n    time.sleep(max(0, begin + cycle + 1 - time.monotonic()))\n",
    );
    assert_eq!(cluster.run("srun --acctg-freq=3 --profile=task python3 load.py").err, "");
    let rows = series(&cluster, "1");
    assert_eq!(column(&rows[..4], "ElapsedTime"), [3.0, 6.0, 9.0, 12.0]);
    for row in &rows[1..4] {
        assert!(
            (38.0..=47.0).contains(&number(&row["CPUUtilization"]))
                && (number(&row["ReadMB"]) / 30.0 - 1.0).abs() <= 0.025,
            "{row:?}"
        );
    }
}

#[test]
fn the_files_have_slurms_layout_and_belong_to_their_user() {
    let cluster = Cluster::with("--set ProfileHDF5Default=task");
    let user = if is_root() { NOBODY } else { nix::unistd::geteuid().as_raw() };
    let shell = |script: &str| if is_root() { cluster.run_as(user, script).out } else { cluster.ok(script) };
    shell("sbatch -W -N2 -c2 --wrap 'srun --profile=all true; srun --profile=none true'");
    assert_eq!(
        shell("cd cluster/profile/$(id -un); stat -c '%n %a %u' . *").replace(&format!(" {user}"), ""),
        ". 700\n1_0_n1.h5 600\n1_0_n2.h5 600\n1_batch_n1.h5 600"
    );
    let dump = shell("h5dump cluster/profile/*/1_0_n2.h5 | tr -s ' \\n' ' '");
    for part in [
        r#"GROUP "n2" { ATTRIBUTE "CPUs per Task" { DATATYPE H5T_STD_I32LE DATASPACE SIMPLE { ( 1 ) / ( 1 ) } DATA { (0): 2 } }"#,
        r#"ATTRIBUTE "Node Name" { DATATYPE H5T_STRING { STRSIZE 2;"#,
        r#"GROUP "Tasks" { DATASET "1" { DATATYPE H5T_COMPOUND { H5T_STD_U64LE "ElapsedTime"; H5T_STD_U64LE "EpochTime";"#,
        r#"H5T_IEEE_F64LE "WriteMB"; } DATASPACE SIMPLE { ( 1 ) / ( H5S_UNLIMITED ) }"#,
    ] {
        assert!(dump.contains(part), "{part} is not in {dump}");
    }
    assert!(!dump.contains("Energy") || std::path::Path::new("/sys/class/powercap/intel-rapl:0").exists());
    // A second merge keeps what the first one took.
    let merged =
        shell("sh5util -j 1.0; sh5util -j 1; h5ls -r job_1.h5 | grep -o '^/Steps.*/Tasks/[0-9]'; ls cluster/profile/*");
    assert_eq!(merged, "/Steps/0/Nodes/n1/Tasks/0\n/Steps/0/Nodes/n2/Tasks/1\n/Steps/batch/Nodes/n1/Tasks/0");
}

#[test]
fn a_profile_goes_on_after_its_node_daemon_is_killed() {
    let cluster = Cluster::start();
    let srun = cluster.spawn("srun --profile=task --acctg-freq=1 sh -c 'until [ -e go ]; do sleep 0.05; done'");
    let rows = || {
        cluster.run("h5ls -r cluster/profile/*/1_0_n1.h5 | grep -oP 'Dataset \\{\\K[0-9]+'").out.parse().unwrap_or(0)
    };
    wait_until("the first batch", || rows() >= 10);
    cluster.kill(&["supervisor", "node"]);
    assert!(rows() >= 10);
    cluster.ok("muster up cluster; touch go");
    assert_eq!(srun.finish().code, 0);
    let rows = series(&cluster, "1");
    assert!(rows.len() > 10 && column(&rows, "ElapsedTime").is_sorted());
    assert!((column(&rows, "CPUTime").iter().sum::<f64>() - number(&cluster.sacct("1 -X", "TotalCPU"))).abs() < 0.002);
}

#[test]
fn a_profile_that_cannot_be_written_costs_only_a_warning() {
    let cluster = Cluster::with("--set ProfileHDF5Dir=/proc/nowhere");
    let ran = cluster.run("srun --profile=task echo ran; sbatch -QW --profile=task --wrap true");
    assert!(ran.code == 0 && ran.out == "ran" && ran.err.contains("warning: cannot write the profile"), "{ran:?}");
    wait_until("the warning", || cluster.read("slurm-2.out").contains("/proc/nowhere"));
    assert_eq!(cluster.ok("sacct -nP -o State | uniq"), "COMPLETED");
}

#[test]
fn a_full_disk_fails_the_profile_and_not_the_job() {
    needs_root!();
    let cluster = Cluster::unborn(None);
    // The mount is private to this script and the cluster that it starts.
    cluster.write(
        "full.sh",
        "mkdir small; mount -t tmpfs -o size=64k none small; muster up cluster --nodes 1 --set ProfileHDF5Dir=$PWD/small\n\
         srun --profile=task sh -c 'sleep 0.3; cat /dev/zero >small/filler; echo during' 2>&1\n\
         srun --profile=task echo before 2>&1; muster status >/dev/null\n",
    );
    let output = cluster.ok("unshare --mount bash -e full.sh");
    assert!(output.contains("during\n") && output.contains("before"), "{output}");
    assert_eq!(
        output
            .lines()
            .filter(|line| line.contains("warning: cannot write the profile") && line.contains("No space left"))
            .count(),
        2,
        "{output}"
    );
}

#[test]
fn sh5util_names_what_is_wrong() {
    let cluster = Cluster::start();
    cluster.ok("srun -N2 --profile=task true; srun --profile=task true; sh5util -j 2");
    assert_eq!(cluster.fails("sh5util", "JobID must be specified"), 255);
    cluster.fails("sh5util -j 2 -E", "Must specify series option");
    cluster.fails("sh5util -j 2 -E -s Energy", "Series Energy not found");
    cluster.fails("sh5util -j 2 -I -s Tasks -d colour", "colour");
    cluster.fails("truncate -s 1000 job_2.h5; sh5util -j 2 -E -s Tasks", "damaged");
    assert!(cluster.run("sh5util -j 99").err.contains("No node-step files found for jobid 99"));
    if is_root() {
        let ran = cluster.run_as(DAEMON, "sh5util -j 1");
        assert!(ran.code == 1 && ran.err.contains("belong to root"), "{ran:?}");
    }
    cluster.fails("truncate -s 1000 cluster/profile/*/1_0_n2.h5; sh5util -j 1", "step 1.0 on n2 is damaged");
    assert_eq!(cluster.ok("test ! -e job_1.h5; ls cluster/profile/* | xargs"), "1_0_n1.h5 1_0_n2.h5");
}
