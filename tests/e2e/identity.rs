//! Who a caller is comes from the kernel, and NATS holds the caller to it.

use std::time::Duration;

use futures::StreamExt;
use muster_bus::{client::fetch_credential, identity::Credential};
use muster_schemas::{
    api::{
        Refusal, Reply,
        scheduler::{Ping, Pong, Submit, Submitted},
    },
    codec,
    directory::ClusterDir,
    ids::Uid,
    job::{JobSpec, Owner},
    request::{Chunk, Request},
    resources::Resources,
    subjects::{self, Subjects},
};

use crate::{
    harness::{Cluster, DAEMON, NOBODY},
    needs_root,
};

/// A plain NATS client, which hears what the server refuses it.
pub struct Probe {
    pub client: async_nats::Client,
    violations: tokio::sync::mpsc::UnboundedReceiver<String>,
}

impl Probe {
    pub async fn connect(credential: &Credential, inbox: String) -> Self {
        let (report, violations) = tokio::sync::mpsc::unbounded_channel();
        let options = credential.options().unwrap().custom_inbox_prefix(inbox).event_callback(move |event| {
            let _ = matches!(event, async_nats::Event::ServerError(_)).then(|| report.send(event.to_string()));
            std::future::ready(())
        });
        Self { client: credential.connect(options).await.unwrap(), violations }
    }

    async fn expect_violation(&mut self, subject: &str) {
        let violation =
            tokio::time::timeout(Duration::from_secs(30), self.violations.recv()).await.expect(subject).unwrap();
        assert!(
            violation.to_lowercase().contains("permissions violation") && violation.contains(subject),
            "{violation}"
        );
    }

    pub async fn cannot_publish(&mut self, subjects: impl Iterator<Item = String>) {
        for subject in subjects {
            self.client.publish(subject.clone(), "".into()).await.unwrap();
            self.expect_violation(&subject).await;
        }
    }

    pub async fn cannot_subscribe(&mut self, subjects: impl Iterator<Item = String>) {
        for subject in subjects {
            let _subscription = self.client.subscribe(subject.clone()).await.unwrap();
            self.expect_violation(&subject).await;
        }
    }
}

#[test]
fn jobs_run_as_their_user_and_only_they_control_them() {
    needs_root!();
    let cluster = Cluster::start();
    cluster.ok("touch private; chmod 600 private; ln -s private link");
    let own = cluster.run_as(NOBODY, "srun sh -c 'id -u; id -G; ls /proc/self/fd | xargs; echo a >/dev/stdout'; sbatch --parsable --wrap 'sleep 300'");
    assert_eq!(own.out, "65534\n65534\n0 1 2 3\na\n2");
    assert_ne!(cluster.run_as(NOBODY, "sbatch -W -o link --wrap 'echo through'").code, 0);
    assert_eq!(cluster.read("private"), "");
    for script in [
        "scancel 2",
        "scancel -s USR1 2",
        "scontrol hold 2",
        "scontrol write batch_script 2 -",
        "srun --jobid=2 true",
        "sstat -j 2",
        "scontrol reconfigure",
    ] {
        let ran = cluster.run_as(DAEMON, script);
        assert!(ran.code != 0 && ran.err.contains("Access/permission denied"), "{script}: {ran:?}");
    }
    assert_ne!(
        cluster
            .run_as(DAEMON, "cat cluster/state/keys || cat cluster/spool/*/scripts/* || muster down cluster --cancel")
            .code,
        0
    );
    assert_eq!(cluster.run_as(DAEMON, "scancel -u nobody; squeue -h -o '%u %t'; sacct -n").out, "nobody R");
}

#[test]
fn an_ordinary_users_cluster_serves_nobody_else() {
    needs_root!();
    let cluster = Cluster::shaped(Some(NOBODY), "--nodes 1");
    assert!(cluster.run_as(DAEMON, "squeue").err.contains("serves only the user who started it"));
    assert!(cluster.run_as(0, "srun true").err.contains("Access/permission denied"));
}

#[tokio::test]
async fn a_plain_nats_client_cannot_pass_for_another() {
    let cluster = Cluster::start();
    let credential = fetch_credential(&ClusterDir(cluster.path("cluster"))).unwrap();
    let (subjects, me) = (Subjects::new(&credential.site), credential.name.as_str());
    assert!(async_nats::connect(credential.servers[0].to_string()).await.is_err());
    let mut probe = Probe::connect(&credential, subjects.inbox(me, "test")).await;
    let journal = [subjects::JOURNAL, "$JS.API.STREAM.INFO.journal", "$JS.API.DIRECT.GET.journal"].map(String::from);
    let others =
        [subjects.api(4242, "scheduler.ping"), subjects.reports("n1"), subjects.inbox(4242, "x"), subjects.stored()];
    probe.cannot_publish(others.into_iter().chain(journal).chain([subjects.roll_call(), subjects.snapshot(0)])).await;
    let others = [subjects.inbox(4242, ">"), subjects.all_orders("n1"), subjects.api("*", ">"), subjects.reports("*")];
    probe.cannot_subscribe(others.into_iter().chain([subjects::JOURNAL.into(), ">".into()])).await;
    let client = probe.client;

    // The owner that a payload claims is ignored, and a request that wants its reply elsewhere is dropped.
    let request =
        Request { chunks: vec![Chunk { each: Resources::new(1, 1), ..Chunk::default() }], ..Request::default() };
    let owner = Owner { uid: Uid(4242), gid: 4242, user: "forged".into(), group: "forged".into() };
    let submit = codec::encode(&Submit {
        spec: JobSpec { owner, request: request.into(), ..JobSpec::default() },
        hold: true,
        ..Submit::default()
    });
    let elsewhere = codec::encode(&Submit { token: muster_schemas::ids::Token(1), ..codec::decode(&submit).unwrap() });
    client.publish_with_reply(subjects.api(me, "scheduler.submit"), subjects.roll_call(), elsewhere).await.unwrap();
    for _ in 0..2 {
        let reply = client.request(subjects.api(me, "scheduler.submit"), submit.clone()).await.unwrap();
        assert!(matches!(codec::decode(&reply.payload), Ok(Reply::Ok(Submitted { job, .. })) if job.0 == 1));
    }
    assert_eq!(cluster.ok("squeue -h -o '%i %U %G'"), cluster.ok("echo 1 $(id -u) $(id -g)"));

    let mut replies = client.subscribe(subjects.inbox(me, "garbage")).await.unwrap();
    client
        .publish_with_reply(
            subjects.api(me, "scheduler.submit"),
            subjects.inbox(me, "garbage"),
            vec![0x91; 100_000].into(),
        )
        .await
        .unwrap();
    assert!(matches!(
        codec::decode(&replies.next().await.unwrap().payload),
        Ok(Reply::<()>::Err(Refusal::Malformed(_)))
    ));
    let pong = client.request(subjects.api(me, "scheduler.ping"), codec::encode(&Ping {})).await.unwrap();
    assert!(matches!(codec::decode(&pong.payload), Ok(Reply::<Pong>::Ok(_))));
}

#[test]
fn a_job_has_its_users_groups_and_nothing_of_a_daemons() {
    crate::needs_namespaces!();
    let network = crate::network::Network::of(&["head"]);
    let head = network.host("head");
    head.ok("{ cat /etc/group; echo lab:x:4242:nobody; } >group; mount --bind group /etc/group
             umask 0; exec 7</etc/passwd; DAEMONS_SECRET=1 muster up head --nodes 1 --listen 10.77.0.1");
    let job = "id -Gn; ulimit -Sn; env | grep -c DAEMONS_SECRET; ls /proc/self/fd | xargs; grep -E \"^(SigBlk|CapEff)\" /proc/self/status | cut -f2";
    let expected = format!("nogroup lab\n777\n0\n0 1 2 3\n{0}\n{0}", "0".repeat(16));
    let user = head.user(NOBODY);
    assert_eq!(user.ok(&format!("ulimit -Sn 777; srun bash -c '{job}'")), expected);
    assert_eq!(user.ok(&format!("ulimit -Sn 777; sbatch -QW -o out --wrap '{job}'; cat out")), expected);

    // Even under that umask, another user can write nothing, and read only the configuration and the authority.
    user.ok("sbatch --wrap 'echo >started; sleep 300'");
    network.home.await_file("started");
    let reach = "find head \\( -type f -readable -o ! -type l ! -type s -writable \\) ! -name cgroups 2>/dev/null | sort | xargs || true";
    assert_eq!(head.user(DAEMON).ok(reach), "head/etc/authority.pem head/etc/slurm.conf head/run/address");
}

#[tokio::test]
async fn not_even_an_operator_reaches_into_anothers_job() {
    use muster_schemas::{
        api::{Call, node::*},
        ids::{JobId, StepId, StepKey, Token},
    };

    needs_root!();
    let cluster = Cluster::with("--set AccountingStoreFlags=job_script,job_env");
    cluster.ok("sacctmgr -i add account lab; sacctmgr -i add user nobody,bin account=lab; sacctmgr -i add user daemon account=lab adminlevel=operator
                sacctmgr -i add coordinator account=lab names=bin");
    cluster.run_as(
        NOBODY,
        "sbatch -w n1 -o /dev/null --wrap \"sleep 300 | srun sh -c 'echo >started; cat'\"; sbatch -H --wrap true",
    );
    cluster.await_file("started");
    for user in [DAEMON, 2] {
        for script in [
            "srun --jobid=1 --overlap true",
            "sattach 1.0",
            "sbcast -j 1 /etc/passwd planted",
            "scontrol write batch_script 1 -",
            "scontrol update job=2 StdOut=/tmp/x",
            "sbatch --uid=nobody --wrap true",
        ] {
            let ran = cluster.run_as(user, script);
            assert!(ran.code != 0 && ran.err.to_lowercase().contains("denied"), "{user}: {script}: {ran:?}");
        }
        let kept = cluster.run_as(user, "sacct -B -j 1 || true; sacct --env-vars -j 1").out;
        assert!(!kept.contains("sleep 300") && !kept.contains("PATH="), "{kept}");
    }
    assert_eq!(cluster.run_as(2, "scontrol update job=2 Comment=seen; squeue -h -j 2 -o %k").out, "seen");
    assert_eq!(cluster.run_as(DAEMON, "scancel 2; squeue -h -o %i").out, "1");

    let authority = muster_bus::identity::Authority::load(&ClusterDir(cluster.path("cluster"))).unwrap();
    let credential = authority.for_user(Uid(DAEMON)).unwrap();
    let subjects = Subjects::new(&credential.site);
    let client = Probe::connect(&credential, subjects.inbox(DAEMON, "test")).await.client;
    let (node, key) = (|| "n1".into(), StepKey { job: JobId(1), attempt: 0, step: StepId::Number(0) });
    for (verb, payload) in [
        (ReadOutput::VERB, codec::encode(&ReadOutput { node: node(), key, piece: 0 })),
        (Overhear::VERB, codec::encode(&Overhear { node: node(), key, piece: 0 })),
        (WriteInput::VERB, codec::encode(&WriteInput { node: node(), key, piece: 0, bytes: "x".into() })),
        (
            Interject::VERB,
            codec::encode(&Interject { node: node(), key, token: Token(1), rank: None, bytes: "x".into() }),
        ),
    ] {
        let reply = client.request(subjects.api(DAEMON, &format!("steps.n1.{verb}")), payload).await.unwrap();
        assert!(matches!(codec::decode(&reply.payload), Ok(Reply::<()>::Err(Refusal::Denied))), "{verb}");
    }
}
