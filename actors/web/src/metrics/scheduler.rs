//! `sdiag`'s figures, and Muster's own latencies. One pass both starts and backfills, so the two loops of Slurm's
//! show the same figures.

use muster_schemas::{
    api::scheduler::{Diagnosis, Timings},
    time::Time,
};

use super::{Exposition, labels};

/// What Slurm has and Muster does not: limits that cut a pass short, agents, and a queue for the database.
const NEVER: &str = "sched_exit_max_depth sched_exit_max_job_start sched_exit_lic sched_exit_rpc_cnt sched_exit_timeout \
    bf_exit_max_job_start bf_exit_max_job_test bf_exit_state_changed bf_exit_table_limit bf_exit_timeout bf_active \
    agent_cnt agent_queue_size agent_thread_cnt slurmdbd_queue_size";

pub fn write(page: &mut Exposition, counts: &Diagnosis) {
    let Diagnosis { passes, classes, timeline, commits, .. } = counts;
    let (now, mean) = (Time::now().seconds() as u64, |total: u64| total / passes.count.max(1));
    let figures = [
        ("sdiag_jobs_submitted", "Jobs submitted", counts.submitted),
        ("sdiag_jobs_started", "Jobs started", counts.started),
        ("sdiag_jobs_completed", "Jobs that ran to their end", counts.completed),
        ("sdiag_jobs_canceled", "Jobs cancelled", counts.cancelled),
        ("sdiag_jobs_failed", "Jobs that failed with a node", counts.failed),
        ("sdiag_jobs_pending schedule_queue_len", "Pending jobs", counts.pending),
        ("sdiag_jobs_running", "Running jobs", counts.running),
        ("sdiag_latency", "Microseconds that the last commit took", commits.last_us),
        ("sdiag_job_states_ts sched_stats_timestamp", "When these figures were taken", now),
        ("last_proc_req_start", "When the counts began", counts.since.seconds() as u64),
        ("schedule_cycle_cnt bf_cycle_cnt sched_exit_end bf_exit_end", "Scheduling passes", passes.count),
        ("schedule_cycle_last bf_cycle_last", "Microseconds of the last pass", passes.last_us),
        ("schedule_cycle_max bf_cycle_max", "Microseconds of the longest pass", passes.longest_us),
        ("schedule_cycle_tot bf_cycle_tot", "Microseconds of all passes", passes.total_us),
        ("sched_mean_cycle bf_mean_cycle", "Mean microseconds of a pass", passes.mean_us()),
        ("bf_when_last_cycle", "When the last pass ran", counts.last_pass.seconds() as u64),
        ("bf_last_depth bf_last_depth_try bf_queue_len", "Classes of equal jobs that wait", classes.last),
        (
            "schedule_cycle_depth bf_depth_tot bf_depth_try_tot bf_queue_len_tot",
            "Classes of equal jobs that waited, over all passes",
            classes.total,
        ),
        (
            "sched_mean_depth_cycle bf_depth_mean bf_try_depth_mean bf_queue_len_mean",
            "Mean classes of equal jobs that waited",
            mean(classes.total),
        ),
        ("bf_table_size", "Running jobs and reservations on the timeline", timeline.last),
        ("bf_table_size_tot", "Running jobs and reservations, over all passes", timeline.total),
        ("bf_mean_table_sz", "Mean running jobs and reservations on the timeline", mean(timeline.total)),
        ("backfilled_jobs last_backfilled_jobs", "Jobs started ahead of one that waits", counts.backfilled),
        ("server_thread_cnt", "Threads that answer requests", 1),
        (NEVER, "Something that Muster does not have", 0),
    ];
    for (names, help, value) in figures {
        names.split(' ').for_each(|name| page.gauge(&format!("slurm_{name}"), help, value));
    }
    let unlabelled = |timings| vec![(String::new(), timings)];
    let requests = counts.by_verb.iter().map(|(verb, timings)| (labels(&[("verb", verb)]), timings)).collect();
    latencies(page, "muster_pass", "a scheduling pass", unlabelled(passes));
    latencies(page, "muster_commit", "a commit to the journal", unlabelled(commits));
    latencies(page, "muster_request", "the scheduler's work on a request", requests);
}

fn latencies(page: &mut Exposition, name: &str, what: &str, rows: Vec<(String, &Timings)>) {
    page.family(&format!("{name}_seconds"), "summary", &format!("The time of {what}"));
    for (labels, timings) in &rows {
        page.sample(&format!("{name}_seconds_count"), labels, timings.count);
        page.sample(&format!("{name}_seconds_sum"), labels, timings.total_us as f64 / 1e6);
    }
    let help = format!("The longest time of {what}");
    page.gauges(&format!("{name}_longest_seconds"), &help, &rows, |timings| timings.longest_us as f64 / 1e6);
}
