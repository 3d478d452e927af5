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
