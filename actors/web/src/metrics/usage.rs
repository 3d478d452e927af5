//! What running jobs really use, as their nodes last sampled it.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use muster_schemas::{
    api::{
        node::{ListUsage, LiveUsage},
        scheduler::Nodes,
    },
    ids::StepId,
    usage::Metric,
};

use super::{Exposition, labels};
use crate::Site;

/// A silent node must not cost the scrape.
const NODE_PATIENCE: Duration = Duration::from_secs(2);

pub async fn write(page: &mut Exposition, site: &Site, cluster: &Nodes) {
    let busy = cluster.nodes.iter().filter(|node| node.status.responding && node.allocated.cpus > 0);
    let ask = async |node| site.bus.call_as(site.owner, &ListUsage { node }, NODE_PATIENCE).await;
    let replies = futures::future::join_all(busy.map(|node| node.config.host().clone()).unique().map(ask)).await;
    page.gauge(
        "muster_usage_silent_nodes",
        "Busy nodes that did not answer",
        replies.iter().filter(|reply| reply.is_err()).count(),
    );
    let mut jobs: BTreeMap<_, Vec<LiveUsage>> = BTreeMap::new();
    replies.into_iter().flatten().flatten().for_each(|part| jobs.entry(part.key.job).or_default().push(part));
    let label = |id: &str, parts: &[LiveUsage]| labels(&[("jobid", id), ("username", &parts[0].user)]);
    let rows = jobs.into_iter().map(|(id, parts)| (label(&id.to_string(), &parts), parts)).collect_vec();
    let mut series = |name: &str, help, value: fn(&LiveUsage) -> f64| {
        page.gauges(&format!("muster_job_{name}"), help, &rows, |parts| parts.iter().map(value).sum::<f64>());
    };
    series("cpus_busy", "CPUs that the job kept busy between its last two samples", |part| {
        part.latest.cpu_us as f64 / 1e6 / part.seconds.max(0.05)
    });
    series("cpu_seconds", "CPU time of the job's running steps", |part| {
        part.usage.spread(Metric::Cpu).total as f64 / 1e6
    });
    series("memory_bytes", "Resident memory of the job", |part| part.rss_bytes as f64);
    series("read_bytes", "Bytes that the job's running steps have read", |part| {
        part.usage.spread(Metric::Read).total as f64
    });
    series("written_bytes", "Bytes that they have written", |part| part.usage.spread(Metric::Written).total as f64);
    // A batch script watches its node's GPUs while the other steps use them.
    let mut of_gpus = |name: &str, help, value: fn(&LiveUsage) -> f64| {
        let sum = |parts: &[LiveUsage], is_batch| {
            parts.iter().filter(|part| (part.key.step == StepId::Batch) == is_batch).map(value).sum::<f64>()
        };
        page.gauges(&format!("muster_job_{name}"), help, &rows, |parts| sum(parts, true).max(sum(parts, false)) + 0.0);
    };
    of_gpus("gpus_busy", "GPUs that the job kept busy between its last two samples", |part| {
        part.latest.gpu_us as f64 / 1e6 / part.seconds.max(0.05)
    });
    of_gpus("gpu_memory_bytes", "GPU memory of the job", |part| part.latest.peak_gpu_bytes as f64);
}
