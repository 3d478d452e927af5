//! Five cases of preemption under load: through `qmgr` and `qsub` with real processes, as root; and on the policy alone.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use muster_scheduler::scenarios::{SCENARIOS, Scenario, rehearse};

use crate::{Figures, Rig, Workload};

pub const ALL: &[Workload] = &[
    ("choice", choice),
    ("preempt1", |rig| live(rig, &SCENARIOS[0], 20)),
    ("preempt2", |rig| live(rig, &SCENARIOS[1], 20)),
    ("preempt3", |rig| live(rig, &SCENARIOS[2], 1)),
    ("preempt4", |rig| live(rig, &SCENARIOS[3], 2)),
    ("preempt5", |rig| live(rig, &SCENARIOS[4], 1)),
];

/// Accounts that every Debian and Ubuntu system has.
const USERS: [&str; 2] = ["daemon", "bin"];

fn choice(_: &mut Rig) -> Result<Figures> {
    let names = [["1", "1-x10"], ["2", "2-x10"], ["3", "3-x10"], ["4", "4-x10"], ["5", "5-x10"]];
    let mut figures = Vec::new();
    for (scenario, names) in SCENARIOS.iter().zip(names) {
        for (name, scale) in names.into_iter().zip([1, 10]) {
            let mut times = (0..3).map(|_| Ok(rehearse(scenario, scale)?.decision)).collect::<Result<Vec<_>>>()?;
            times.sort();
            figures.push((name, times[1].as_secs_f64() * 1e3, "ms"));
        }
    }
    Ok(figures)
}

fn directives(scenario: &Scenario) -> Result<String> {
    let mut all = String::from("set server scheduling=False\nset node @default resources_available.ncpus=0\n");
    all += "create queue workq queue_type=execution,started=True,enabled=True\ncreate queue urgent queue_type=execution,started=True,enabled=True\n";
    if let Some(memory) = scenario.memory_mb {
        writeln!(all, "set node n1 resources_available.ncpus=4800,resources_available.mem={memory}mb")?;
        all += "set sched preempt_prio=\"express_queue, normal_jobs, server_softlimits, queue_softlimits\"\n";
        writeln!(
            all,
            "set queue workq max_run_res_soft.ncpus=\"[u:PBS_GENERIC=2]\"\nset server max_run_res.mem=\"[u:{}=1500mb]\"",
            USERS[0]
        )?;
        return Ok(all);
    }
    all += "set queue urgent priority=200\ncreate resource qlist type=string,flag=h\ncreate resource foo type=long,flag=q\nset server resources_available.foo=50\n";
    for (number, (cpus, label)) in
        std::iter::repeat_n((8, &"list1"), 400).chain(scenario.labels.iter().map(|label| (1, label))).enumerate()
    {
        writeln!(
            all,
            "create node vn[{number}] Mom=n1,resources_available.ncpus={cpus},resources_available.qlist={label}"
        )?;
    }
    Ok(all)
}

fn resident_mb(rig: &Rig) -> Result<f64> {
    let script = "for pid in $(muster status --json | grep -o '\"pid\": *[0-9]*' | grep -o '[0-9]*$'); do grep VmRSS /proc/$pid/status; done";
    Ok(rig.shell(script)?.1.split_whitespace().filter_map(|word| word.parse::<f64>().ok()).sum::<f64>() / 1024.0)
}

fn wait_until(mut holds: impl FnMut() -> Result<bool>, pause: Duration) -> Result<()> {
    let began = Instant::now();
    while !holds()? {
        ensure!(began.elapsed() < Duration::from_secs(300), "the jobs did not start");
        std::thread::sleep(pause);
    }
    Ok(())
}

/// It leaves the cluster changed, so each needs a new one.
fn live(rig: &mut Rig, scenario: &Scenario, victims: usize) -> Result<Figures> {
    std::fs::write(rig.path("setup"), directives(scenario)?)?;
    rig.shell("chmod 777 .; qmgr -a <setup")?;
    let as_user = |user: usize| format!("setpriv --reuid={0} --regid={0} --clear-groups", USERS[user]);
    let qsub = format!("qsub -z -N {} -o /dev/null -e /dev/null", rig.name);
    let (before, began, mut count) = (resident_mb(rig)?, Instant::now(), 0);
    for &(jobs, user, resources) in scenario.background {
        rig.shell(&format!(
            "{} sh -ec 'for n in $(seq {jobs}); do {qsub} -q workq -l {resources} -- /bin/sleep 9999; done'",
            as_user(user)
        ))?;
        count += jobs as usize;
    }
    rig.shell("qmgr -c 'set server scheduling=True'")?;
    let sleepers = |state: &str| {
        Ok::<_, anyhow::Error>(
            rig.shell(&format!(
                "ps -u {} -o stat=,args= | grep -c '^{state}.* /bin/sleep 9999' || true",
                USERS.join(",")
            ))?
            .1
            .trim()
            .parse::<usize>()?,
        )
    };
    wait_until(|| Ok(sleepers("S")? >= count), Duration::from_millis(250))?;
    let (background, memory) = (began.elapsed().as_secs_f64(), resident_mb(rig)? - before);
    std::thread::sleep(Duration::from_secs(2));
    let mark = rig.path("mark");
    let urgent = format!(
        "date +%s%N; {qsub} -q urgent -l {} -- /bin/sh -c \"date +%s%N >{}; exec /bin/sleep 9998\"",
        scenario.urgent,
        mark.display()
    );
    let asked: f64 = rig.shell(&format!("{} sh -ec '{urgent}'", as_user(0)))?.1.trim().parse()?;
    wait_until(|| Ok(std::fs::metadata(&mark).is_ok_and(|file| file.len() > 0)), Duration::from_millis(20))?;
    let running: f64 = std::fs::read_to_string(&mark)?.trim().parse()?;
    ensure!(
        sleepers("T")? == victims && rig.shell("qselect -s S")?.1.lines().count() == victims,
        "not just {victims} jobs are stopped"
    );
    Ok(vec![("urgent", (running - asked) / 1e6, "ms"), ("background", background, "s"), ("memory", memory, "MB")])
}
