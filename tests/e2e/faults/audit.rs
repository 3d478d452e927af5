//! What must be true once the faults are healed.

use std::{collections::HashMap, time::SystemTime};

use itertools::Itertools;

use super::{
    strikes::Loss,
    workload::{Shape, Submission},
};
use crate::{harness::wait_until, network::Network};

/// What a client may say when it has made no job, or cannot know.
const REFUSALS: [&str; 3] = ["No space left on device", "gateway is down", "did not answer"];

#[derive(Debug)]
struct Row<'a> {
    id: &'a str,
    name: &'a str,
    state: &'a str,
    exit: &'a str,
    nodes: &'a str,
    attempt: &'a str,
}

/// Returns a summary.
pub fn check(network: &Network, submissions: &[Submission], losses: &[Loss]) -> String {
    let (head, home) = (network.host("head"), &network.home);
    head.await_output("squeue -h -o '%i %j %T %r %N'", "");
    let table = head.ok("sacct -aDnP -S 2001-01-01 -E 2099-01-01 -o JobIDRaw,JobName,State,ExitCode,NodeList,Restarts");
    let rows = table.lines().map(|line| line.split('|').collect_tuple().unwrap());
    let rows = rows.map(|(id, name, state, exit, nodes, attempt)| Row { id, name, state, exit, nodes, attempt });
    // A job's steps follow it.
    let mut records: Vec<(Row, Vec<Row>)> = Vec::new();
    for row in rows {
        match row.id.contains('.') {
            true => records.last_mut().unwrap().1.push(row),
            false => records.push((row, Vec::new())),
        }
    }
    let mut wrongs = Vec::new();
    let runs = home.read("trace/runs");
    let runs: Vec<(&str, &str, &str)> = runs.lines().map(|line| line.split(' ').collect_tuple().unwrap()).collect();
    wrongs.extend(runs.iter().duplicates().map(|run| format!("this attempt ran twice: {run:?}")));
    wrongs.extend(home.read("trace/twice").lines().map(|id| format!("two attempts of job {id} ran at once")));
    let attempts = || records.iter().map(|(job, _)| (job.id, job.attempt));
    wrongs.extend(attempts().duplicates().map(|attempt| format!("accounting has this attempt twice: {attempt:?}")));
    let mut ran_as: HashMap<_, _> = runs.iter().map(|(id, attempt, user)| ((*id, *attempt), *user)).collect();
    let mut by_name = records.iter().into_group_map_by(|(job, _)| job.name);
    let (overbooked, mut excused) = (home.read("trace/overbooked"), 0);

    for submission in submissions {
        let Submission { name, shape, ran, .. } = submission;
        let mut wrong = |what: String| wrongs.push(format!("{what}\n    {submission:?}"));
        let own = by_name.remove(name.as_str()).unwrap_or_default();
        let ids: Vec<&str> = own.iter().map(|(job, _)| job.id).unique().collect();
        let is_acknowledged = *shape != Shape::Interactive && ran.code == 0;
        if is_acknowledged && !ids.contains(&ran.out.as_str()) {
            wrong("an acknowledged job is unknown".into());
        } else if ![0, if *shape == Shape::Array { 3 } else { 1 }].contains(&ids.len()) {
            wrong(format!("one submission made the jobs {ids:?}"));
        } else if ran.err.contains(REFUSALS[0]) && !ids.is_empty() {
            wrong("a refused submission made a job".into());
        } else if !is_acknowledged
            && ids.is_empty()
            && !submission.was_killed
            && !REFUSALS.iter().any(|text| ran.err.contains(text))
        {
            wrong("a submission failed without cause".into());
        }
        let may_be_lost = |job: &Row| {
            let nodes = muster_schemas::text::hostlist::expand(job.nodes).unwrap_or_default();
            let traced =
                std::fs::metadata(home.path(&format!("trace/job-{}", job.id))).and_then(|file| file.modified());
            // A job that began long before the fault had ended by then. One that never began may have been waiting.
            let age = traced.ok().and_then(|began| SystemTime::now().duration_since(began).ok());
            let was_there = |loss: &&Loss| age.is_none_or(|age| age.as_secs() < loss.began.elapsed().as_secs() + 60);
            let mut struck =
                losses.iter().filter(was_there).filter(|loss| nodes.iter().any(|node| **node == *loss.node));
            struck.any(|loss| loss.until.is_none_or(|until| submission.at < until))
        };
        for (job, steps) in own {
            let user = ran_as.remove(&(job.id, job.attempt));
            if user.is_some_and(|user| user != submission.user.to_string())
                || !steps.iter().map(|step| step.id).all_unique()
            {
                wrong(format!("{job:?} ran as {user:?}, with the steps {steps:?}"));
            }
            if let Some(step) = steps.iter().find(|step| step.state == "RUNNING") {
                wrong(format!("a step has not ended: {step:?}"));
            }
            if overbooked.lines().any(|line| line == name) && !may_be_lost(job) {
                wrong(format!("{job:?} found every CPU of its node taken"));
            }
            if submission.was_killed || (["NODE_FAIL", "REQUEUED"].contains(&job.state) && may_be_lost(job)) {
                excused += 1;
                continue;
            }
            let state = if submission.code == 0 { "COMPLETED" } else { "FAILED" };
            let step_count = if *shape == Shape::Parallel { 2 } else { 1 };
            let is_told = *shape != Shape::Interactive || ran.code == submission.code || may_be_lost(job);
            if (job.state, job.exit, steps.len()) != (state, &format!("{}:0", submission.code), step_count)
                || user.is_none()
                || !is_told
            {
                let output = std::fs::read_to_string(home.path(&format!("out/{}", job.id))).unwrap_or_default();
                wrong(format!(
                    "it ended as {job:?}, with the steps {steps:?} and {:?}",
                    output.lines().rev().take(3).collect_vec()
                ));
                continue;
            }
            let output = home.read(&format!("out/{}", if *shape == Shape::Interactive { name } else { job.id }));
            let expected = (1..=submission.lines).join("\n")
                + if *shape == Shape::Parallel { "\nstep\nstep\nend" } else { "\nend" };
            if output != expected && (*shape != Shape::Interactive || ran.code == submission.code) {
                wrong(format!("the output of {job:?} ends with {:?}", output.lines().rev().take(5).collect_vec()));
            }
        }
    }
    wrongs.extend(ran_as.keys().map(|run| format!("accounting lacks the attempt {run:?}")));
    wrongs.extend(by_name.keys().map(|name| format!("nobody submitted {name}")));
    assert!(wrongs.is_empty(), "{}", wrongs.join("\n"));

    head.await_output("sinfo -h -o '%T %C'", "idle 0/8/0/8");
    for node in ["n1", "n2"].map(|name| network.host(name)) {
        wait_until("the keeper to hold nothing", || {
            node.pids("keeper")
                .into_iter()
                .flat_map(muster_host::processes::descendants)
                .all(|pid| !crate::harness::is_alive(pid))
        });
        node.await_output("ls $HOST/spool/$HOST/scripts", "");
    }
    network.hosts().for_each(|host| host.await_output("ls $HOST/run/private/wills", ""));
    let refused = submissions.iter().filter(|submission| submission.ran.err.contains(REFUSALS[0])).count();
    format!(
        "{} submissions ({refused} refused for a full disk), {} attempts ({excused} ended by a fault)",
        submissions.len(),
        records.len()
    )
}
