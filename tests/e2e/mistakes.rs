//! Bad input gets a message that names the cause, and a non-zero exit.

use crate::harness::Cluster;

#[test]
fn bad_input_is_refused_by_name() {
    let cluster = Cluster::start();
    cluster.write("plain", "echo no first line\n");
    cluster.write("stray", "#!/bin/sh\n#SBATCH time=5\n");
    for (script, cause, code) in [
        ("sbatch --bogus --wrap true", "unrecognized option '--bogus'", 255),
        ("sbatch --gres=gpu:1 --wrap true", "no node has gpu", 1),
        ("srun -Z true", "'-Z' is not supported", 255),
        ("SBATCH_NETWORK=x sbatch --wrap true", "SBATCH_NETWORK", 255),
        ("sbatch -a 1-2 : -n1 --wrap true", "heterogeneous", 1),
        ("sbatch --mail-type=END --mail-user=-oops --wrap true", "not a mail address", 1),
        ("sbatch --n 1 --wrap true", "ambiguous", 255),
        ("sbatch -t 1:2:3:4 --wrap true", "Invalid --time specification", 255),
        ("srun --mem=1X true", "Invalid --mem specification", 255),
        ("sbatch -n0 --wrap true", "--ntasks", 1),
        ("sbatch -a 5-1 --wrap true", "Invalid job array specification", 1),
        ("sbatch -w 'n[1-999999999]' --wrap true", "too many", 255),
        ("sbatch -d afterok: --wrap true", "dependency", 1),
        ("sbatch stray", "Invalid directive found in batch script: time=5", 255),
        ("sbatch –J x plain", "dash", 1),
        ("sbatch --mem=1T --wrap true", "Memory specification can not be satisfied", 1),
        ("srun -c5 true", "5 CPUs on one node, where the largest has 4", 1),
        ("salloc -p nowhere true", "invalid partition specified: nowhere", 1),
        ("sbatch -w n9 --wrap true", "Invalid node name specified: n9", 1),
        ("sbatch -d afterok:999 --wrap true", "there is no job 999", 1),
        ("sbatch missing.sh", "Unable to open file missing.sh", 1),
        ("sbatch plain", "does not look like a batch script", 1),
        ("sbatch </dev/zero", "larger than the limit", 1),
        ("srun", "No command given", 1),
        ("scancel", "No job identification provided", 1),
        ("scancel 1x", "Invalid job id 1x", 1),
        ("scontrol hold 999", "Invalid job id specified for job 999", 1),
        ("scontrol show node n9 >&2", "Node n9 not found", 1),
        ("squeue -j 999", "Invalid job id specified", 1),
        ("squeue -t sleepy", "sleepy", 1),
        ("sacct -o Nonsense", "Invalid field requested: \"Nonsense\"", 1),
        ("sacct -S 01/02/2024", "01/02/2024", 1),
        ("sacct -n -o Account '|' tail -1", "invalid option -- '1'", 1),
        ("SLURM_CONF=/nowhere/etc/slurm.conf sinfo", "no cluster is running in /nowhere", 1),
        ("muster up other --set KillWait=soon || { test ! -e other; exit 1; }", "soon", 1),
    ] {
        assert_eq!(cluster.fails(script, cause), code, "{script}");
    }
    assert_eq!(cluster.ok("sacct -n; sbatch --parsable -H --wrap true"), "1");
}

#[test]
fn a_job_that_cannot_start_has_the_cause_on_record() {
    let cluster = Cluster::start();
    assert_eq!(cluster.fails("srun no-such-program", "execve(): no-such-program: No such file or directory"), 2);
    cluster.fails("salloc no-such-program", "no-such-program");
    cluster.fails("srun -o /proc/nowhere/%t true", "/proc/nowhere/0");
    cluster.write("job.sh", "#!/no/such/shell\n");
    for (options, cause) in
        [("job.sh", "bad interpreter(/no/such/shell): No such file"), ("-o /proc/nowhere --wrap true", "/proc/nowhere")]
    {
        let ran = cluster.run(&format!("sbatch --parsable -W {options}"));
        let record = cluster.ok(&format!("sacct -nPX -j {} -o State,SystemComment", ran.out));
        assert!(ran.code > 0 && record.starts_with("FAILED|") && record.contains(cause), "{record}");
    }
    cluster.drain();
}
