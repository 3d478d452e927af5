//! A new release takes over under running jobs, reads what an earlier one stored, and leaves a later one's alone.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::harness::{Cluster, wait_until};

/// A stopped cluster's `etc` and `state`, with a sample of every stored format. Its keys guard nothing.
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1.tar.gz");
const REPORT: &str = "sacct -anP -S 2001-01-01 -o JobID,JobName,State,ExitCode | xargs; squeue -h -o '%i %j %r'; sacctmgr -nP show account lab format=account";
const EXPECTED: &str = "1|ended|FAILED|3:0 1.batch|batch|FAILED|3:0 1.0|true|COMPLETED|0:0\n2 held JobHeldAdmin\nlab";

#[test]
fn daemons_are_replaced_one_at_a_time_under_running_jobs() {
    let cluster = Cluster::unborn(None);
    // A copy of the programs stands for each release.
    let install = "from=$(dirname $(type -pa musterd | tail -1)); mkdir -p own/bin; [ -e own/lib ] || ln -s $from/../lib own/lib
                   for name in musterd{,-accounting,-node} muster-keeper muster; do cp $from/$name own/bin/new; mv own/bin/new own/bin/$name; done";
    cluster.ok(&format!("{install}; own/bin/muster up cluster --nodes 1 --cpus 4"));
    let srun = cluster.spawn(
        "srun sh -c 'echo $(ulimit -n) | tee started; until [ -e go ]; do sleep 0.02; done; echo after; exit 5'",
    );
    let limit = cluster.await_file("started");
    let (before, keeper) = (cluster.pids(""), cluster.pids("keeper"));
    let is_current = |pid: &i32| fs::metadata(format!("/proc/{pid}/exe")).is_ok_and(|program| program.nlink() > 0);
    cluster.ok(&format!("{install}; muster restart"));
    assert_eq!(cluster.pids("").into_iter().filter(|pid| before.contains(pid)).collect::<Vec<_>>(), keeper);
    assert_eq!(cluster.pids("").into_iter().filter(|pid| !is_current(pid)).collect::<Vec<_>>(), keeper);

    cluster.write("go", "");
    let ended = srun.finish();
    assert_eq!((ended.code, ended.out), (5, format!("{limit}\nafter")));
    // These arrive while the keeper, now idle, replaces itself.
    assert_eq!(cluster.ok("srun --propagate=NONE sh -c 'ulimit -n; ls /proc/self/fd | wc -l'"), format!("{limit}\n4"));
    wait_until("the keeper to be renewed", || keeper.iter().all(is_current));
    assert_eq!(cluster.ok("sbatch -QW --wrap true; sacct -nPX -o State | xargs"), "FAILED COMPLETED COMPLETED");
    cluster.fails("muster restart --only nonsense", "no nonsense runs here");
}

fn from_fixture() -> Cluster {
    let cluster = Cluster::unborn(None);
    cluster.ok(&format!("mkdir cluster; tar -xzf {FIXTURE} --no-same-owner -C cluster"));
    cluster
}

/// Until the first release a format may change in place. `UPDATE_FIXTURES=1`, as root, then makes the sample anew.
#[test]
fn the_sample_of_each_stored_format_is_read() {
    if std::env::var_os("UPDATE_FIXTURES").is_some() {
        // Without a host name or an environment of its own, it says nothing of the machine that made it.
        let cluster = Cluster::unborn(None);
        fs::create_dir_all(Path::new(FIXTURE).parent().unwrap()).unwrap();
        cluster.ok(&format!(
            "unshare --uts sh -ec \"hostname sample; muster up cluster --nodes 1; sacctmgr -i add account lab
             submit='sbatch --export=PATH=/bin -D / -o /dev/null'
             \\$submit -W -J ended --wrap '\\$MUSTER_DIR/bin/srun true; exit 3' || true; \\$submit -J held -H --wrap true; scontrol hold 2\"
             muster down cluster; tar -czf {FIXTURE} -C cluster --exclude nats.json etc state"
        ));
    }
    let cluster = from_fixture();
    assert_eq!(cluster.ok(&format!("muster up cluster; {REPORT}")), EXPECTED);
    // The journal alone gives accounting the same.
    assert_eq!(
        cluster.ok(&format!("muster down cluster; rm cluster/state/accounting.duckdb*; muster up cluster; {REPORT}")),
        EXPECTED
    );
}

#[test]
fn a_newer_or_damaged_file_is_refused_untouched() {
    let cluster = Cluster::with("");
    cluster.ok("sbatch -H --wrap true; muster down cluster");
    let refused = |name: &str, change: &dyn Fn(&Path), cause: &str| {
        let path = cluster.path(&cluster.ok(&format!("ls cluster/state/{name}")));
        let sound = fs::read(&path).unwrap();
        change(&path);
        let changed = fs::read(&path).unwrap();
        cluster.fails("muster up cluster", cause);
        assert!(fs::read(&path).unwrap() == changed, "{name} was touched");
        cluster.run("muster down cluster");
        fs::write(path, sound).unwrap();
    };
    let edit = |change: fn(&mut Vec<u8>)| {
        move |path: &Path| {
            let mut bytes = fs::read(path).unwrap();
            change(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
    };
    for name in ["keys", "endpoint"] {
        refused(name, &edit(|bytes| bytes[b"\x83\xa6format".len()] = 2), "has format 2");
        refused(name, &edit(|bytes| *bytes.last_mut().unwrap() ^= 1), "is damaged");
    }
    let newer_snapshot = edit(|bytes| {
        bytes.truncate(bytes.len() - 32);
        bytes[11] = 2;
        bytes.extend(<sha2::Sha256 as sha2::Digest>::digest(&bytes));
    });
    refused("snapshots/*", &newer_snapshot, "has format 2");
    let newer_database = |path: &Path| {
        duckdb::Connection::open(path).unwrap().execute_batch("UPDATE format SET version = 99; CHECKPOINT").unwrap();
    };
    cluster.ok("muster up cluster; sacct; muster down cluster");
    duckdb::Connection::open(cluster.path("cluster/state/accounting.duckdb"))
        .unwrap()
        .execute_batch("CHECKPOINT")
        .unwrap();
    refused("accounting.duckdb", &newer_database, "has format 99");
    assert_eq!(cluster.ok("muster up cluster; squeue -h -o %i"), "1");

    let credential =
        muster_bus::identity::Authority::load(&muster_schemas::directory::ClusterDir(cluster.path("cluster")));
    let credential = credential.unwrap().for_daemon(&muster_schemas::directory::Role::Scheduler).unwrap();
    actix::System::new().block_on(async {
        let client = credential.connect(credential.options().unwrap()).await.unwrap();
        let record = muster_schemas::codec::encode(&serde_json::json!({"format": 2, "shape": "unknown"}));
        client.request(muster_schemas::subjects::JOURNAL, record).await.unwrap();
    });
    cluster.fails("muster down cluster --cancel; muster up cluster", "the journal has format 2");
}
