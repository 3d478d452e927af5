//! Who a caller is comes from the kernel, and NATS holds the caller to it.

use std::time::Duration;

use futures::StreamExt;
use muster_bus::client::fetch_credential;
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
    assert!(async_nats::connect(credential.address.to_string()).await.is_err());
    let (report, mut violations) = tokio::sync::mpsc::unbounded_channel();
    let options =
        credential.options().unwrap().custom_inbox_prefix(subjects.inbox(me, "test")).event_callback(move |event| {
            let _ = matches!(event, async_nats::Event::ServerError(_)).then(|| report.send(event.to_string()));
            std::future::ready(())
        });
    let client = options.connect(credential.address.to_string()).await.unwrap();
    let mut expect_violation = async |subject: &str| {
        let violation = tokio::time::timeout(Duration::from_secs(30), violations.recv()).await.unwrap().unwrap();
        assert!(
            violation.to_lowercase().contains("permissions violation") && violation.contains(subject),
            "{violation}"
        );
    };
    for subject in [
        subjects.api(4242, "scheduler.ping"),
        subjects.reports("n1"),
        subjects::JOURNAL.into(),
        "$JS.API.STREAM.INFO.journal".into(),
    ] {
        client.publish(subject.clone(), "".into()).await.unwrap();
        expect_violation(&subject).await;
    }
    for subject in [subjects.inbox(4242, ">"), subjects.all_orders("n1"), subjects::JOURNAL.into(), ">".into()] {
        let _subscription = client.subscribe(subject.clone()).await.unwrap();
        expect_violation(&subject).await;
    }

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
