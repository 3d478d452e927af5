//! Accounts, limits and priorities.

use crate::{
    harness::{Cluster, DAEMON},
    needs_root,
};

const SLEEP: &str = "--wrap 'sleep 300'";

fn with_lab(settings: &str) -> Cluster {
    let cluster = Cluster::with(settings);
    cluster.ok("sacctmgr -i add account lab,side; sacctmgr -i add user $(id -un) account=lab,side defaultaccount=lab");
    cluster
}

#[test]
fn records_are_added_changed_listed_and_removed() {
    let cluster = Cluster::start();
    cluster.ok("sacctmgr -i add account Science description='all of it' fairshare=10 maxwall=1:00:00
                sacctmgr -i add account lab parent=science grptres=cpu=8,mem=2G
                sacctmgr -i add qos high priority=20 maxtrespu=cpu=4 flags=denyonlimit
                sacctmgr -i add user ann,bob account=lab maxjobs=3
                sacctmgr -i modify user bob where account=lab set qos+=high maxjobs=-1 maxcpus=2
                sacctmgr -i add coordinator account=science names=ann");
    let listing = "sacctmgr -nP show assoc account=science withsubaccounts format=account,user,share,grptres,maxjobs,maxtres,maxwall,qos";
    let listed = "science||10||||01:00:00|normal\nlab||1|cpu=8,mem=2G|||01:00:00|normal\nlab|ann|1||3||01:00:00|normal\nlab|bob|1|||cpu=2|01:00:00|high,normal";
    assert_eq!(cluster.ok(listing), listed);
    assert_eq!(cluster.ok("sacctmgr -nP show user ann withcoord"), "ann|lab|None|lab,science");
    assert_eq!(cluster.ok("sacctmgr -nP show user where maxjobs=3 format=user"), "ann");
    cluster.fails("sacctmgr -i modify account lab set maxjobs=4 grptres=cpu=many", "cpu=many");
    cluster.fails("sacctmgr -i modify account science set parent=lab", "circle");
    cluster.fails("sacctmgr -i modify user ann set qos+=none", "no QOS none");
    assert_eq!(cluster.run("echo n | sacctmgr delete user ann").code, 1);
    assert_eq!(cluster.ok(listing), listed);

    cluster.ok("sacctmgr dump muster file=first; sacctmgr -i delete account science; sacctmgr -i delete qos high");
    assert_eq!(cluster.ok("sacctmgr -nP show user format=user"), "root");
    cluster.write("saved", format!("\u{feff}{}", cluster.read("first").replace('\n', "\r\n\r\n")));
    cluster.ok("sacctmgr -i load saved");
    cluster.kill(&["scheduler"]);
    cluster.ok("sacctmgr dump muster file=second; cmp first second");
}

#[test]
fn limits_hold_jobs_with_slurms_reasons_until_they_are_lifted() {
    let cluster = with_lab("--set AccountingStorageEnforce=limits,qos");
    cluster.ok("sacctmgr -i modify account lab set grptres=cpu=3 maxsubmit=3; sacctmgr -i add qos strict maxwall=5 flags=denyonlimit");
    cluster.ok(&format!("sbatch -n2 {SLEEP}; sbatch -n2 {SLEEP}; sbatch {SLEEP}; sbatch -A side -n2 {SLEEP}"));
    assert_eq!(
        cluster.ok("squeue -hSi -o '%i %a %t %r'"),
        "1 lab R None\n2 lab PD AssocGrpCpuLimit\n3 lab R None\n4 side R None"
    );
    let why = cluster.ok("muster why 2");
    assert!(why.contains("GrpTRES=cpu=3 of account lab") && why.contains("1, 3"), "{why}");
    cluster.fails("sbatch --wrap true", "AssocMaxSubmitJobLimit");
    cluster.fails("sbatch -A nowhere --wrap true", "Invalid account");
    cluster.fails("sbatch -A side -q strict --wrap true", "Invalid qos");
    cluster.ok("sacctmgr -i modify account side set qos+=strict");
    cluster.fails("sbatch -A side -q strict -t 6 --wrap true", "QOSMaxWallDurationPerJobLimit");
    assert_eq!(cluster.ok("srun -A side -q strict sh -c 'squeue -hj $SLURM_JOB_ID -o \"%q %l\"'"), "strict 5:00");
    cluster.fails("sacctmgr -i delete account side", "cancel job(s)");
    assert_eq!(cluster.ok("sacctmgr -Qi modify account lab set grptres=cpu=-1; squeue -hj2 -o %t"), "R");
    assert_eq!(cluster.ok("sacct -nPX -q strict -o account,qos"), "side|strict");
}

#[test]
fn who_has_used_less_goes_first() {
    let cluster = with_lab(
        "--set PriorityType=priority/multifactor PriorityWeightFairShare=3000 PriorityWeightQOS=100 PriorityCalcPeriod=0:01",
    );
    cluster.ok("sacctmgr -i add qos high priority=7; srun -n8 sleep 1; sbatch -n8 --wrap 'sleep 300'");
    cluster.ok("sbatch -n8 --wrap 'echo lab >>order'; sbatch -n8 -q high -A side --nice=30 --wrap 'echo side >>order'");
    cluster.await_output(
        "sshare -nPU -A lab,side -o account,effectvusage,fairshare",
        "lab|1.000000|0.333333\nside|0.000000|1.000000",
    );
    cluster.await_output("sprio -h -o '%i %Y %F %Q %N'", "3 1000 1000 0 0\n4 3070 3000 100 30");
    cluster.ok("scancel 2");
    cluster.drain();
    assert_eq!(cluster.read("order"), "side\nlab");
    assert_eq!(cluster.ok("sacctmgr -Qi modify account lab set rawusage=0; sshare -nP -A lab -o rawusage"), "0\n0");
}

#[test]
fn only_coordinators_change_accounts_and_only_their_own() {
    needs_root!();
    let cluster = with_lab("--set PrivateData=users");
    let as_daemon = |script| cluster.run_as(DAEMON, script);
    cluster.ok("sacctmgr -i add user daemon account=lab; sacctmgr -i modify account lab set maxjobs=5");
    assert_eq!(as_daemon("sacctmgr -nP show user format=user").out.trim(), "daemon");
    assert_eq!(as_daemon("sacctmgr -i add user bin account=lab").code, 1);
    cluster.ok("sacctmgr -i add coordinator account=lab names=daemon");
    assert_eq!(as_daemon("sacctmgr -i add user bin account=lab maxjobs=4").code, 0);
    for refused in [
        "sacctmgr -i modify user bin set maxjobs=6",
        "sacctmgr -i modify account lab set maxjobs=9",
        "sacctmgr -i modify user daemon set adminlevel=admin",
    ] {
        assert!(as_daemon(refused).err.contains("denied"), "{refused}");
    }
}
