use super::Sites;

const WHERE: &str = "--wrap 'echo $SLURM_CLUSTER_NAME >>ran-$SLURM_JOB_NAME'";

#[test]
fn commands_reach_the_site_that_they_name() {
    let sites = Sites::linked(&["north", "south"]);
    let submitted = sites.ok("north", "sbatch -M south -H -J far --wrap true; sbatch -H -J near --wrap true");
    assert_eq!(submitted, "Submitted batch job 2000000001 on cluster south\nSubmitted batch job 1000000001");
    assert_eq!(sites.ok("north", "squeue -h -o %j"), "near");
    assert_eq!(
        sites.ok("north", "squeue -M all --me -o %j"),
        "CLUSTER: north\nNAME\nnear\n\nCLUSTER: south\nNAME\nfar"
    );
    assert_eq!(
        sites.ok("north", "squeue --federation -h -S j -O cluster:6,name"),
        "south far                 \nnorth near"
    );
    assert_eq!(
        sites.ok("north", "squeue -h -j 2000000001 -o %j; sinfo --federation -h -o '%V %c'"),
        "far\nnorth 2\nsouth 2"
    );
    assert_eq!(sites.ok("north", "squeue -M all --json | grep -c '\"cluster\":\"south\"'"), "1");
    sites.ok("north", "scontrol -M south update job 2000000001 name=moved; scontrol release 2000000001");
    assert_eq!(sites.ok("north", "muster wait 2000000001"), "2000000001 COMPLETED 0:0");
    assert_eq!(sites.ok("north", "sacct -nPX -j 2000000001 -o cluster,jobname"), "south|moved");
    sites.ok("south", "scancel -M north -n near");

    assert_eq!(sites.ok("north", "echo in | srun -M south sh -c 'cat; echo $SLURM_CLUSTER_NAME'"), "in\nsouth");
    assert_eq!(sites.run("north", "srun -M south sh -c 'exit 3'").code, 3);
    assert_eq!(sites.ok("north", "srun -M south head -c 5000000 /dev/zero | wc -c"), "5000000");
    assert_eq!(sites.ok("north", "salloc -Q -M south srun sh -c 'squeue -h -O cluster'"), "south");
    assert_eq!(sites.run("north", "sbatch -M south --wait --wrap 'exit 4'").code, 4);
    sites.fill("north");
    assert_eq!(sites.ok("north", "srun -M all printenv SLURM_CLUSTER_NAME"), "south");
    sites.run("north", "timeout -s KILL 2 srun -M south -J orphan sleep 600");
    sites.await_output("south", "squeue -h | wc -l", "0");

    let sql = "muster sql -M all --csv \"SELECT count(*) AS jobs FROM jobs WHERE name IN ('moved', 'near', 'filler')\"";
    assert_eq!(sites.ok("north", sql), "cluster,jobs\nnorth,2\nsouth,1");
    assert_eq!(
        sites.ok("north", "muster sql -M all -o all.parquet 'FROM jobs'; ls all.parquet"),
        "cluster=north\ncluster=south"
    );
    assert_eq!(
        sites.ok("north", "sreport -M all -P cluster utilization start=today format=cluster | tail -n 3"),
        "Cluster\nnorth\nsouth"
    );
    sites.fails("north", "squeue -M nowhere", "No cluster 'nowhere' known");
    sites.fails("north", "sbatch -M south -p nowhere --wrap true", "Invalid partition");
    sites.fails("north", "scontrol -M south update nodename=n1 state=drain reason=x", "only at that site");
}

#[test]
fn a_job_runs_at_the_site_that_can_start_it_first() {
    let sites = Sites::linked(&["north", "south", "east"]);
    let fillers = ["north", "south", "east"].map(|site| sites.fill(site));
    let job = sites.submit("south", &format!("-M all -J once {WHERE}"));
    let homebody = sites.submit("south", &format!("-J home {WHERE}"));
    let siblings = format!("squeue --sibling -h -j {job} -O cluster:6,origin | sort");
    sites.await_output("north", &siblings, "east  south               \nnorth south               \nsouth south");
    assert_eq!(sites.ok("north", "squeue -M all -h -n once -o %i; squeue -h -n once"), job);
    // These two are linked only through the third.
    sites.ok("east", &format!("scancel {}", fillers[2]));
    assert_eq!(sites.ok("south", &format!("muster wait {job}")), format!("{job} COMPLETED 0:0"));
    assert_eq!(sites.home.read("ran-once"), "east");
    sites.await_output("north", "squeue --sibling -h -n once", "");
    for site in ["north", "south", "east"] {
        assert_eq!(sites.ok(site, &format!("sacct -nPX -j {job} -o cluster,state")), "east|COMPLETED");
    }
    assert_eq!(sites.ok("south", &format!("sacct --local -DnPX -j {job} -o state")), "REVOKED");
    assert_eq!(sites.ok("south", "muster sql --csv \"SELECT count(*) AS n FROM jobs WHERE name = 'once'\""), "n\n0");
    assert_eq!(sites.ok("south", &format!("squeue -h -j {homebody} -o %T")), "PENDING");

    sites.ok("north", "sacctmgr -i modify cluster north set features=gpu,big; scancel -n filler");
    sites.await_output("south", "sacctmgr -nP show federation format=cluster,features", "north|gpu,big\nsouth|\neast|");
    sites.ok("south", &format!("sbatch -W -o /dev/null --cluster-constraint=gpu -J with {WHERE}"));
    sites.ok("south", &format!("sbatch -W -o /dev/null --cluster-constraint='!gpu' -J without {WHERE}"));
    assert_eq!([sites.home.read("ran-with"), sites.home.read("ran-without")], ["north", "east"]);
    sites.fails("south", "sbatch --cluster-constraint=none --wrap true", "Invalid cluster feature");

    // Only one site has this partition, and the origin is not among those named.
    sites.ok("east", "scontrol create partitionname=rare nodes=n1");
    sites.ok("south", &format!("sbatch -W -o /dev/null -M all -p rare -J rare {WHERE}"));
    sites.ok("south", &format!("sbatch -W -o /dev/null -M north,east -J away {WHERE}"));
    assert_eq!(
        [sites.home.read("ran-rare").as_str(), &sites.home.read("ran-away").replace("north", "east")],
        ["east"; 2]
    );
    sites.fails("south", "sbatch -M all -p nowhere --wrap true", "Invalid partition");
}

#[test]
fn tasks_spread_and_dependencies_cross() {
    let sites = Sites::linked(&["north", "south"]);
    let script = "--wrap 'echo $SLURM_ARRAY_TASK_ID $SLURM_JOB_ID $SLURM_CLUSTER_NAME >>tasks; \
                  until [ $(wc -l <tasks) -ge 4 ]; do sleep 0.05; done; srun true'";
    let array = sites.submit("north", &format!("-M all -H -a 1-40 {script}"));
    let next = sites.submit("south", &format!("-d afterok:{array} --wrap 'wc -l <tasks >counted'"));
    let never = sites.submit("south", &format!("-d afternotok:{array}_7 --wrap true"));
    let unknown = sites.submit("south", "-d afterany:1000099999 --wrap true");
    sites.ok("south", &format!("scontrol release {array}; muster wait {array} {next}"));
    assert_eq!(sites.home.read("counted"), "40");
    let distinct = "for column in 1 2 3; do cut -d ' ' -f $column tasks | sort -u | wc -l; done";
    assert_eq!(sites.home.ok(distinct), "40\n40\n2");
    assert_eq!(sites.ok("north", &format!("sacct -nPX -j {array} -o state | uniq -c | xargs")), "40 COMPLETED");
    let reasons = format!("squeue -h -j {never},{unknown} -o %r");
    sites.await_output("south", &reasons, "DependencyNeverSatisfied\nDependencyNeverSatisfied");

    sites.fill("north");
    let throttled = sites.submit("north", "-M all -a 1-6%1 --wrap 'mkdir lock && sleep 0.1 && rmdir lock'");
    sites.ok("north", &format!("muster wait {throttled}"));
}

#[test]
fn cancel_hold_and_requeue_follow_the_job() {
    let sites = Sites::linked(&["north", "south"]);
    let filler = sites.fill("north");
    let script = "--wrap 'echo $SLURM_CLUSTER_NAME ${SLURM_RESTART_COUNT:-0} >>runs; trap \"echo >signalled\" USR1; \
                  sleep 600 & wait; wait'";
    let job = sites.submit("north", &format!("-M all -H {script}"));
    let state = format!("squeue -h -j {job} -O state:9,cluster:6,reason");
    assert_eq!(sites.ok("north", &state), "PENDING  north JobHeldUser");
    sites.ok("north", &format!("scontrol release {job}"));
    sites.await_output("north", &state, "RUNNING  south None");
    assert_eq!(sites.ok("north", &format!("squeue --local -h -j {job}; squeue -M all -h -j {job} -o %i")), job);
    sites.home.await_file("runs");
    sites.ok("north", &format!("scontrol update job {job} comment=there; scancel -b -s USR1 {job}"));
    assert_eq!(sites.ok("south", &format!("squeue -h -j {job} -o %k")), "there");
    sites.home.await_file("signalled");

    sites.ok("north", &format!("scontrol requeuehold {job}"));
    sites.await_output("north", &state, "PENDING  north JobHeldUser");
    sites.fill("south");
    sites.ok("south", &format!("scontrol release {job}; scancel {filler}"));
    sites.home.await_output("cat runs", "south 0\nnorth 1");
    sites.ok("south", &format!("scancel {job}"));
    let history = format!("sacct -DnPX -j {job} -o cluster,state | cut -d ' ' -f 1");
    sites.await_output("north", &history, "north|REVOKED\nnorth|CANCELLED\nsouth|REQUEUED");
    assert_eq!(
        sites.ok("south", &format!("sacct -nP --local -D -j {job} -o jobid,end | grep -c Unknown || true")),
        "0"
    );

    sites.fill("north");
    let spared = sites.submit("north", "-M all -J spared --wrap true");
    let array = sites.submit("north", "-M all -a 1-5 --wrap 'sleep 600'");
    sites.ok("north", &format!("scancel --sibling=south {spared}"));
    sites.await_output("south", "squeue --sibling -h -n spared -O cluster", "north");
    sites.ok("south", "scancel -n filler");
    sites.await_output("north", &format!("squeue -h -j {array} -t R | wc -l"), "2");
    sites.ok("south", &format!("scancel {array}"));
    sites.await_output("north", "squeue --sibling -h -S j -o %j", "filler\nspared");
}

#[test]
fn a_job_is_the_same_from_every_site() {
    let sites = Sites::linked(&["north", "south", "east"]);
    sites.fill("north");
    let array = sites.submit("north", "-M all -J spread -a 1-6 --wrap 'srun sleep 600'");
    let states = format!("squeue -hr -j {array} -o %T | sort | uniq -c | xargs");
    for site in ["north", "south", "east"] {
        sites.await_output(site, &states, "2 PENDING 4 RUNNING");
    }
    sites.ok("south", &format!("scontrol update job {array} comment=all"));
    sites.await_output("east", &format!("squeue -hr -j {array} -o %k | uniq -c | xargs"), "6 all");
    sites.await_output("north", "squeue -hr -n spread -o %k | uniq -c | xargs", "6 all");
    sites.ok("north", "scancel -t PD -n spread");
    sites.await_output("south", &states, "4 RUNNING");
    assert_eq!(sites.ok("north", &format!("squeue -M north -h -j {array} | wc -l")), "4");

    let task = sites.ok("south", "squeue --local -h -n spread -o %A | sort | head -n 1");
    let name = sites.ok("south", "squeue --local -h -n spread -S A -o %i | head -n 1");
    for site in ["north", "east"] {
        sites.await_output(site, &format!("squeue -hs -j {name} -o %j | grep -c sleep"), "1");
        assert_eq!(sites.ok(site, &format!("sstat -n -j {name} -o jobid | xargs")), format!("{name}.0"));
        assert_eq!(sites.ok(site, &format!("srun --jobid {task} --overlap printenv SLURM_CLUSTER_NAME")), "south");
    }
    sites.ok("east", &format!("scancel {array}"));
    let ended = format!("sacct -M north -nX -j {array} -o jobid,state | grep -c '^{array}_[1-4] .*CANCELLED'");
    sites.await_output("north", &ended, "4");
    assert_eq!(sites.ok("east", &format!("qstat -x {array}[] | grep -c spread")), "1");
    sites.fails("north", "qsub -q @south -- /bin/true", "south is not this server");
}

#[test]
fn a_job_that_no_site_takes_is_held_until_it_is_put_right() {
    let sites = Sites::linked(&["north", "south", "east"]);
    let fillers = ["south", "east"].map(|site| sites.fill(site));
    let job = sites.submit("north", "-M south,east --wrap true");
    sites.ok("north", &format!("scontrol update job {job} partition=rare"));
    sites.await_output("north", &format!("squeue -h -j {job} -o %r"), "NoSiteTakesIt");
    assert!(sites.ok("north", &format!("muster why {job}")).contains("Not at east: "));
    sites.ok("east", &format!("scontrol create partitionname=rare nodes=n1; scancel {}", fillers[1]));
    assert_eq!(
        sites.ok("north", &format!("scontrol release {job}; muster wait {job}")),
        format!("{job} COMPLETED 0:0")
    );
    let ran = sites.run("north", "sbatch --parsable -M south,east -p rare -H --wrap true");
    assert!(ran.out.starts_with("1000000002") && ran.err.contains("warning: not at south: "), "{ran:#?}");
}
