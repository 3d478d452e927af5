//! Requests that no command would send: damaged ones, oversized ones, and floods. The daemons must stay up.

use std::{
    io::{Read, Write},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use muster_bus::identity::Authority;
use muster_schemas::{
    api::{Refusal, Reply, scheduler::ListJobs},
    codec,
    directory::{ClusterDir, Role},
    ids::Uid,
    subjects::Subjects,
};
use rmpv::Value;

use crate::{
    harness::{Cluster, DAEMON, NOBODY},
    identity::Probe,
    needs_root,
};

/// Their requests are recorded, to be damaged. Jobs 1 and 2 are there throughout.
const COMMANDS: &str = "
    srun --jobid=1 -n2 --mem=10 --time=5 --profile=task --cpu-bind=cores cat </etc/hostname
    srun -N2 --ntasks-per-node=1 -m cyclic true : -n1 true
    sbatch -o /dev/null --array=1-3%2 -d afterany:1+1 --begin=now+5 --deadline=now+2days -t 5 --time-min=1 --nice=3 \
           --signal=USR1@10 -C 'a|b' --mem-per-cpu=10 -L lic:1 --wrap true
    sbatch -o /dev/null -N1-2 -n2 -c1 -x n2 --exclusive=user --wrap true
    sbatch --test-only -w n1 --wrap true
    echo true | qsub -o /dev/null -j oe -l select=1:ncpus=1:mem=10mb+1:ncpus=1 -l walltime=10
    squeue -s; squeue --start -j 2; sinfo; sprio; sshare; sdiag; muster why 2; scontrol top 2
    scontrol update job=2 TimeLimit=9 NumNodes=1 NumCPUs=2 MinMemoryNode=10 StartTime=now+60 Nice=1 Name=x
    scontrol update job=1 TimeLimit=+5; scontrol hold 2; scancel -s CONT 1; scontrol notify 1 hello
    scontrol suspend 1; scontrol resume 1; scontrol write batch_script 1 -
    scontrol create reservation=r users=$(id -un) start=now+1day duration=10 nodecnt=1 flags=daily
    scontrol update partition=main MaxTime=100; scontrol update nodename=n2 state=drain reason=x resumeafter=1
    sacctmgr -i add account lab fairshare=2 GrpTRES=cpu=4 MaxWall=10; sacctmgr -i add qos quick priority=3 usagefactor=2
    strigger --set --jobid=1 --time --offset=-60 --program=/bin/true; echo '0 3 * * * true' | scrontab -
    sstat -a -j 1; sacct -S now-1hour -s CD,R -N n1 -j 1,2; seff 3; sh5util -j 1";

fn size(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Map(fields) => fields.iter().map(|(_, value)| size(value)).sum(),
        _ => 0,
    }
}

/// Damages the value at this place in the tree. Types mostly stay, so that the result still decodes.
fn damage(value: &mut Value, place: &mut usize, random: &mut fastrand::Rng) {
    const NUMBERS: [i128; 14] = [
        0,
        1,
        2,
        3,
        64,
        255,
        65_535,
        1 << 24,
        (1 << 31) - 1,
        (1 << 32) - 1,
        (1 << 63) - 1,
        (1 << 64) - 1,
        -1,
        -(1 << 63),
    ];
    const TEXTS: [&str; 12] =
        ["", "*", ">", "a.b c", "\0", "é\n", "'; --", "%9999999999j", "n1", "n2", "0-4294967295", "main"];
    *place = place.wrapping_sub(1);
    match value {
        Value::Array(items) if *place != usize::MAX => items.iter_mut().for_each(|item| damage(item, place, random)),
        Value::Map(fields) if *place != usize::MAX => {
            fields.iter_mut().for_each(|(_, item)| damage(item, place, random))
        }
        _ if *place != usize::MAX => {}
        Value::Array(items) if random.bool() => items.extend_from_within(..),
        Value::Array(items) => items.truncate(random.usize(..=items.len() / 2)),
        Value::Map(fields) if !fields.is_empty() => drop(fields.remove(random.usize(..fields.len()))),
        Value::Boolean(flag) => *flag = !*flag,
        Value::String(_) => *value = TEXTS[random.usize(..TEXTS.len())].into(),
        Value::Binary(bytes) => bytes.truncate(random.usize(..=bytes.len())),
        Value::F32(_) | Value::F64(_) => *value = [f64::NAN, f64::INFINITY, -1.0, 0.0, 1e300][random.usize(..5)].into(),
        _ => {
            let number = NUMBERS[random.usize(..NUMBERS.len())];
            *value = u64::try_from(number).map_or(Value::from(number as i64), Value::from);
        }
    }
}

/// The cluster is an ordinary user's, so that a damaged job can harm nothing. `MUSTER_SEED` and `MUSTER_MESSAGES` vary it.
#[tokio::test]
async fn damaged_requests_and_reports_stop_no_daemon() {
    let number = |variable, default| std::env::var(variable).map_or(default, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(number("MUSTER_SEED", 1));
    let cluster = Cluster::shaped(
        Some(NOBODY),
        "--nodes 2 --cpus 4 --mem 4000 --set KillWait=1 Licenses=lic:2 'NodeName=n3 CPUs=2 RealMemory=2000 Feature=a,b'",
    );
    cluster.ok("sbatch -n2 -t 60 -o /dev/null --wrap 'sleep 3000'; sbatch -H -o /dev/null --wrap true");
    let credential =
        Authority::load(&ClusterDir(cluster.path("cluster"))).unwrap().for_daemon(&Role::Scheduler).unwrap();
    let (subjects, owner) = (Subjects::new(&credential.site), cluster.ok("id -u"));
    let client = Probe::connect(&credential, subjects.inbox(&owner, "test")).await.client;
    let overheard = [subjects.api("*", ">"), subjects.reports("*")].map(|subject| client.subscribe(subject));
    let mut overheard = futures::stream::select_all(futures::future::try_join_all(overheard).await.unwrap());
    let ping = subjects.api(&owner, "scheduler.ping");
    client.request(ping.clone(), Bytes::new()).await.unwrap();
    cluster.ok(COMMANDS);
    client.request(ping.clone(), Bytes::new()).await.unwrap();
    let mut samples = Vec::new();
    while let Some(Some(message)) = tokio::task::unconstrained(overheard.next()).now_or_never() {
        samples.extend(rmpv::decode::read_value(&mut &message.payload[..]).map(|value| (message.subject, value)));
    }
    drop(overheard);
    assert!(samples.len() > 60, "{}", samples.len());

    let (pids, mut recent) = (cluster.pids(""), Vec::new());
    let weights: Vec<usize> =
        samples.iter().enumerate().flat_map(|(index, (_, value))| vec![index; size(value).min(40)]).collect();
    for sent in 1..=number("MUSTER_MESSAGES", 3000) {
        let (subject, mut value) = samples[weights[random.usize(..weights.len())]].clone();
        if let Value::Map(fields) = &mut value {
            fields
                .iter_mut()
                .filter(|(name, _)| name.as_str() == Some("token"))
                .for_each(|(_, token)| *token = random.u64(..).into());
        }
        for _ in 0..random.u8(1..=2) {
            let mut place = random.usize(..size(&value));
            damage(&mut value, &mut place, &mut random);
        }
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &value).unwrap();
        if random.u8(..20) == 0 {
            let place = random.usize(..bytes.len());
            bytes.splice(place.., [0xdd, 0xff, 0xff, 0xff, 0xff].into_iter().take(random.usize(..6)));
        }
        recent.push(format!("{subject} {:.1500}", value.to_string()));
        client.publish_with_reply(subject, client.new_inbox(), bytes.into()).await.unwrap();
        if sent % 10 == 0 {
            let is_answered = client.request(ping.clone(), Bytes::new()).await.is_ok();
            assert!(
                is_answered && pids.iter().all(|pid| crate::harness::is_alive(*pid)),
                "after {sent}, answered: {is_answered}\n{}\n{}",
                cluster.read("cluster/log/supervisor.log"),
                recent.join("\n")
            );
            recent.clear();
        }
        if sent % 500 == 0 {
            cluster.run("squeue -h -o %A | grep -vx '[12]' | xargs -r scancel -s KILL -f; scontrol resume 1; scontrol update nodename=n[1-3] state=resume");
        }
    }
    cluster.ok("squeue -t all; sinfo; sacct; sprio; sshare; scontrol show reservation; qstat -f");
    assert_eq!(cluster.pids(""), pids);
    // What was journaled must also replay.
    cluster.kill(&["scheduler"]);
    cluster.ok("scontrol ping");
}

#[test]
fn the_gateway_answers_garbage_and_oversized_frames_with_an_error() {
    let cluster = Cluster::start();
    let framed = |body: &[u8]| [&(body.len() as u32).to_be_bytes()[..], body].concat();
    let wildcard = serde_json::json!({"Request": [1, {"route": "scheduler.> x\r\nPUB", "payload": ""}]});
    for frame in
        [framed(b"\xc1"), framed(&[0x91; 100_000]), u32::MAX.to_be_bytes().into(), framed(&codec::encode(&wildcard))]
    {
        let mut socket = muster_host::files::connect(&cluster.path("cluster/run"), ClusterDir::GATEWAY_SOCKET).unwrap();
        socket.write_all(&frame).unwrap();
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains("Malformed request"), "{answer:?}");
    }
    cluster.ok("srun true");
}

#[tokio::test]
async fn a_flooding_user_is_slowed_and_the_others_are_served() {
    needs_root!();
    let cluster = Cluster::start();
    cluster.ok("for i in $(seq 100); do sbatch -H -J job$i --wrap true; done");
    let credential = Authority::load(&ClusterDir(cluster.path("cluster"))).unwrap().for_user(Uid(NOBODY)).unwrap();
    let (subjects, pids) = (Subjects::new(&credential.site), cluster.pids(""));
    let client = Probe::connect(&credential, subjects.inbox(NOBODY, "test")).await.client;
    let listing = codec::encode(&ListJobs::default());
    let flood = async |count| {
        for route in ["scheduler.jobs", "accounting.ping"].repeat(count) {
            client.publish_with_reply(subjects.api(NOBODY, route), client.new_inbox(), listing.clone()).await.unwrap();
        }
        client.flush().await.unwrap();
    };
    // Answered in order, this would keep the others waiting for longer than they do.
    flood(30_000).await;
    std::thread::scope(|scope| {
        let other = scope.spawn(|| cluster.run_as(DAEMON, "srun echo served; sacct -nX -o State | xargs"));
        assert_eq!(other.join().unwrap().out, "served\nCOMPLETED");
    });
    cluster.await_output("grep -l 'uid 65534 .* is slowed' cluster/log/*.log | wc -l", "2");
    let handled: u32 =
        cluster.ok("sdiag | awk '$1 == \"nobody\" { sub(/.*count:/, \"\"); print $1 }'").parse().unwrap();
    assert!(handled < 30_000, "{handled}");
    let request = || async_nats::Request::new().timeout(Some(Duration::from_secs(1))).payload(Bytes::new());
    let reply = loop {
        if let Ok(reply) = client.send_request(subjects.api(NOBODY, "scheduler.nonsense"), request()).await {
            break reply;
        }
    };
    assert!(matches!(codec::decode(&reply.payload), Ok(Reply::<()>::Err(Refusal::Malformed(_)))));
    assert_eq!(cluster.pids(""), pids);
}

/// The server forwards these bytes as they are, and a client library may misread them.
#[test]
fn odd_bytes_in_a_subject_or_header_neither_pass_for_a_daemon_nor_cut_one_off() {
    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
    use muster_schemas::{errand::Errand, orders::Order};

    let cluster = Cluster::start();
    let credential = muster_bus::client::fetch_credential(&ClusterDir(cluster.path("cluster"))).unwrap();
    let (subjects, me) = (Subjects::new(&credential.site), &credential.name);
    let mut socket = std::net::TcpStream::connect(credential.servers[0].to_string()).unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(socket.try_clone().unwrap())).map(Result::unwrap);
    let greeting: serde_json::Value = serde_json::from_str(&lines.next().unwrap()[4..]).unwrap();
    let signature =
        nkeys::KeyPair::from_seed(&credential.seed).unwrap().sign(greeting["nonce"].as_str().unwrap().as_bytes());
    let hello = serde_json::json!({"verbose": false, "headers": true, "jwt": credential.jwt, "sig": URL_SAFE_NO_PAD.encode(signature.unwrap())});
    let mut said = format!("CONNECT {hello}\r\n").into_bytes();
    let command = vec!["/bin/touch".into(), cluster.path("forged").display().to_string()];
    let order = codec::encode(&Order::CheckHealth(Errand { command, ..Errand::default() }));
    for route in ["steps.n1.read", "scheduler.ping", "accounting.ping"] {
        let (subject, inbox) = (subjects.api(me, route), subjects.inbox(me, "x"));
        for subscription in 0..8 {
            said.extend(
                format!("PUB {subject}\u{a0}{subscription} {}\r\n", order.len())
                    .bytes()
                    .chain(order.clone())
                    .chain(*b"\r\n"),
            );
        }
        said.extend(format!("PUB {subject} {inbox}\u{2003}y 0\r\n\r\nHPUB {subject} {inbox} 4 4\r\njunk\r\n").bytes());
        said.extend([b"PUB ", subject.as_bytes(), b"\xff ", inbox.as_bytes(), b"\xff 0\r\n\r\n"].concat());
    }
    socket.write_all(&[&said[..], b"PING\r\n"].concat()).unwrap();
    assert!(lines.any(|line| line == "PONG"));
    cluster.ok("srun -w n1 true; sacct");
    assert_eq!(cluster.run("ls | grep forged || true; grep -h 'WARN\\|ERROR' cluster/log/{scheduler,accounting,node-n1,gateway}.log | grep -v 'journal yet'").out, "");
}
