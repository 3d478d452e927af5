use std::{collections::HashMap, net::TcpListener};

use crate::{
    harness::{Cluster, DAEMON, NOBODY, wait_until},
    needs_root,
};

const PAGES: [&str; 6] = ["jobs", "jobs-users-accts", "nodes", "partitions", "scheduler", "usage"];

fn scrape(cluster: &Cluster) -> HashMap<String, f64> {
    let http = cluster.link("http");
    let text = PAGES.map(|page| cluster.get(&format!("{http}/metrics/{page}"))).join("\n");
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

fn busy_cluster() -> Cluster {
    let cluster = Cluster::start();
    cluster.ok("sbatch -W --wrap false || true; sbatch -H -N2 -a 1-3 --wrap true; scontrol update NodeName=n2 State=DRAIN Reason=x");
    cluster.ok("for job in 1 2 3 4; do sbatch -A 'a\"b' -w n1 --mem 100 --wrap 'sleep 600'; done");
    cluster.await_output("squeue -ht R | wc -l", "4");
    cluster
}

#[test]
fn the_metrics_have_slurms_names_and_count_a_shared_node_once() {
    let cluster = busy_cluster();
    let (all, user) = (scrape(&cluster), cluster.ok("id -un"));
    for (series, value) in [
        ("slurm_jobs", 8),
        ("slurm_jobs_running", 4),
        ("slurm_jobs_pending", 3),
        ("slurm_jobs_hold", 3),
        ("slurm_jobs_failed", 1),
        ("slurm_jobs_started", 5),
        ("slurm_jobs_cpus_alloc", 4),
        ("slurm_jobs_memory_alloc", 400),
        ("slurm_jobs_nodes_alloc", 1),
        (&format!("slurm_user_jobs_nodes_alloc{{username=\"{user}\"}}"), 1),
        (r#"slurm_account_jobs_nodes_alloc{account="a\"b"}"#, 1),
        (r#"slurm_partition_jobs_nodes_alloc{partition="main"}"#, 1),
        (r#"slurm_partition_jobs{partition="main"}"#, 7),
        (r#"slurm_partition_jobs_min_job_nodes{partition="main"}"#, 2),
        (r#"slurm_partition_jobs_min_job_nodes_nohold{partition="main"}"#, 0),
        (r#"slurm_partition_nodes_cpus_idle{partition="main"}"#, 4),
        (r#"slurm_node_memory_bytes{node="n1"}"#, 4000u64 << 20),
        ("slurm_nodes_alloc", 1),
        ("slurm_nodes_drained", 1),
        ("slurm_sdiag_jobs_started", 5),
    ] {
        assert_eq!(all.get(series), Some(&(value as f64)), "{series}");
    }
    assert!(all["muster_commit_seconds_sum"] > 0.0);
    let memory = format!("muster_job_memory_bytes{{jobid=\"3\",username=\"{user}\"}}");
    wait_until("a sample", || scrape(&cluster).get(&memory).is_some_and(|bytes| *bytes > 0.0));

    // The dashboard for Grafana asks only for series that exist.
    let grafana: serde_json::Value =
        serde_json::from_str(include_str!("../../../deploy/monitoring/grafana.json")).unwrap();
    let targets = grafana["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let words =
        targets.flat_map(|target| target["expr"].as_str().unwrap().split(|c: char| !c.is_alphanumeric() && c != '_'));
    for name in words.filter(|word| word.starts_with("slurm_") || word.starts_with("muster_")) {
        assert!(all.keys().any(|series| series.split('{').next() == Some(name)), "{name}");
    }
    let http = cluster.link("http");
    cluster.ok("scancel -u $(id -un); muster down cluster --cancel; muster up cluster");
    assert_eq!(cluster.link("http"), http);
}

#[test]
fn prometheus_scrapes_every_page() {
    let Some(prometheus) = std::env::var_os("MUSTER_PROMETHEUS") else {
        return eprintln!("skipped: MUSTER_PROMETHEUS is not set");
    };
    let cluster = busy_cluster();
    let example = include_str!("../../../deploy/monitoring/prometheus.yml");
    let address = cluster.link("http").replace("http://", "");
    cluster.write("prometheus.yml", example.replace("127.0.0.1:6819", &address).replace("15s", "1s"));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _server = cluster.spawn(&format!(
        "exec {} --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:{port} 2>prometheus.log",
        prometheus.display()
    ));
    let value = |query: &str| {
        let reply =
            cluster.run(&format!("curl -sG 127.0.0.1:{port}/api/v1/query --data-urlencode 'query={query}'")).out;
        serde_json::from_str::<serde_json::Value>(&reply).unwrap_or_default()["data"]["result"][0]["value"][1].clone()
    };
    wait_until("every page to be scraped", || value("sum(up)") == "6");
    assert_eq!(value(r#"slurm_account_jobs_cpus_alloc{account="a\"b"}"#), "4");
    assert_eq!(value("slurm_jobs_nodes_alloc"), "1");
}

#[test]
fn private_metrics_need_the_token_of_one_who_may_read_them() {
    needs_root!();
    let cluster = Cluster::with("--set PrivateData=jobs");
    let url = format!("{}/metrics/jobs", cluster.link("http"));
    let with = |token: &str| cluster.http_status(&format!("-H 'Authorization: Bearer {token}' {url}"));
    let [root, nobody, daemon] = [0, NOBODY, DAEMON].map(|user| cluster.link_of(user, "token"));
    assert_eq!(
        [with(""), with(&nobody.replace("65534.", "0.")), with(&nobody), with(&root)],
        ["401", "401", "403", "200"]
    );
    cluster.ok("muster up cluster --set PrivateData= --set MetricsAuthUsers=nobody");
    assert_eq!([with(""), with(&daemon), with(&nobody)], ["401", "403", "200"]);
}

#[test]
fn the_server_moves_to_a_new_address_and_speaks_tls() {
    let cluster = Cluster::start();
    cluster.fails("muster up cluster --set HttpAddress=0.0.0.0:6819", "needs HttpCertificate");
    cluster.ok("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate -subj /CN=head.test");
    cluster.ok("muster up cluster --set HttpAddress=127.0.0.1:0 HttpHosts=head.test HttpCertificate=$PWD/certificate HttpKey=$PWD/key");
    let http = cluster.link("http");
    let port = http.strip_prefix("https://head.test:").unwrap();
    assert_eq!(
        cluster.http_status(&format!("--cacert certificate --resolve head.test:{port}:127.0.0.1 {http}/metrics/jobs")),
        "200"
    );
}
