use super::Sites;
use crate::{
    harness::{DAEMON, NOBODY},
    needs_root,
};

#[test]
fn users_cross_by_name_under_the_running_sites_rules() {
    needs_root!();
    let sites = Sites::apart(None, &["north", "south"], "");
    sites.link("north", "south");
    let from_north = |user, script: &str| sites.home.run_as(user, &Sites::script("north", script));
    let refused = |user, script: &str, cause: &str| {
        let ran = from_north(user, script);
        assert!(ran.code > 0 && ran.err.contains(cause), "{script}: {ran:#?}");
    };
    let whoami = "srun -M south id -un";
    assert_eq!(from_north(NOBODY, whoami).out, "nobody");
    refused(0, whoami, "root of north is not root at the site south");
    refused(DAEMON, "muster federate invite north", "is run by root");

    let theirs = sites.home.run_as(DAEMON, &Sites::script("south", "sbatch --parsable -H -J secret --wrap true")).out;
    for user in [0, NOBODY] {
        refused(user, &format!("scancel -M south {theirs}"), "permission denied");
        refused(user, &format!("scontrol write batch_script {theirs} -"), "permission denied");
        assert_eq!(from_north(user, "squeue -M south -h -o %j").out, "secret");
    }
    sites.ok("south", "muster up south --set PrivateData=jobs");
    for (user, seen) in [(0, ""), (NOBODY, ""), (DAEMON, "secret\nsecret")] {
        let script = format!("squeue -M south -h -o %j; sacct -M south -nPX -j {theirs} -o jobname");
        assert_eq!(from_north(user, &script).out, seen);
    }

    sites.ok("south", "sacctmgr -i add account lab; sacctmgr -i add user daemon account=lab adminlevel=operator");
    refused(DAEMON, whoami, "would be an operator");
    sites.ok("south", "muster up south --set 'FederationUserMap=north/nobody:bin,*/root:nobody,north/daemon:*,*/*:'");
    assert_eq!([NOBODY, 0, DAEMON].map(|user| from_north(user, whoami).out), ["bin", "nobody", "daemon"]);
    assert_eq!(from_north(NOBODY, "sacct -M south -nPX -o user").out, "bin");
    refused(2, "squeue -M south", "the site south does not admit bin of north");
    sites.fails("south", "muster up south --set FederationUserMap=north/bin:root", "can be root");

    // An offer is admitted as a submission is.
    sites.fill("north");
    assert_eq!(from_north(NOBODY, "sbatch -Q -W -M all -o mapped --wrap 'id -un; id -gn'; cat mapped").out, "bin\nbin");
    sites.ok("south", "muster up south --set AccountingStorageEnforce=associations");
    let job = from_north(NOBODY, "sbatch --parsable -M all --wrap true | cut -d ';' -f 1").out;
    sites.await_output("north", &format!("muster why {job} | grep -c 'Not at south: Invalid account'"), "1");
}
