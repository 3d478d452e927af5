//! Three sites of this host, each in a network namespace and 50 ms from the first. It needs root, and jobs run as `nobody`.

#[path = "../../e2e/wire.rs"]
mod wire;

use std::{
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use wire::Wire;

use crate::{
    Figures, Workload,
    rig::{Rig, repeat, same_once},
};

pub const ALL: &[Workload] = &[("federation", federation)];

const SITES: [&str; 3] = ["home", "west", "east"];
const DELAY: Duration = Duration::from_millis(50);

/// It ends when its input does.
fn namespace() -> Result<Child> {
    let mut unshare = Command::new("unshare");
    let mut child =
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    BufReader::new(child.stdout.as_mut().context("it has no output")?).read_line(&mut String::new())?;
    Ok(child)
}

fn at_home(rig: &Rig, script: &str) -> Result<String> {
    let user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    let script = format!("export SLURM_CONF=$PWD/home/etc/slurm.conf; {script}");
    Ok(rig.run(&[&user[..], &["sh", "-ec", &script]].concat())?.1)
}

/// From the first submission until the origin's queue is empty. Also the percentage that ran at another site.
fn rate(rig: &mut Rig, name: &str, sites: &str, is_array: bool) -> Result<(f64, f64)> {
    rig.begin(name)?;
    std::fs::set_permissions(rig.path("ran"), PermissionsExt::from_mode(0o666))?;
    let (count, begun) = (rig.size(3000), Instant::now());
    let sbatch = format!(
        "sbatch -Q -M {sites} -J $NAME -t 30 -o /dev/null --wrap 'echo $SLURM_JOB_ID $SLURM_CLUSTER_NAME >>ran'"
    );
    at_home(rig, &if is_array { format!("{sbatch} -a 1-{count}") } else { repeat(count, 4, &sbatch) })?;
    rig.wait("an empty queue", || Ok(at_home(rig, "squeue -h -n $NAME -o %i")?.is_empty()))?;
    let (seconds, ran) = (begun.elapsed().as_secs_f64(), std::fs::read_to_string(rig.path("ran"))?);
    let ids = || ran.lines().filter_map(|line| line.split(' ').next());
    ensure!(ids().count() == count && same_once(ids(), ids()), "the jobs did not each run once");
    let abroad = ran.lines().filter(|line| !line.ends_with("home")).count();
    let asked = if abroad > 0 { "all" } else { "home" };
    let states = at_home(rig, &format!("sacct -M {asked} -nPX -S now-1day --name $NAME -o State"))?;
    ensure!(states.lines().filter(|state| *state == "COMPLETED").count() == count, "accounting does not agree");
    Ok((count as f64 / seconds, 100.0 * abroad as f64 / count as f64))
}

fn measure(rig: &mut Rig, holders: &[Child]) -> Result<Figures> {
    let mut wires = Vec::new();
    for (place, holder) in holders.iter().enumerate().skip(1) {
        wires.push(Wire::between(
            [(holders[0].id(), "10.78.0.1"), (holder.id(), &format!("10.78.0.{}", place + 1))],
            DELAY,
        )?);
    }
    for (site, holder) in SITES.iter().zip(holders) {
        rig.shell(&format!("nsenter -t {} --net muster up {site} --nodes 4 --set ClusterName={site}", holder.id()))?;
    }
    let (jobs_alone, array_alone) = (rate(rig, "jobs", "home", false)?.0, rate(rig, "array", "home", true)?.0);
    for site in &SITES[1..] {
        let invite = format!("nsenter -t {} --net muster federate invite home --listen 10.78.0.1", holders[0].id());
        rig.shell(&format!("muster federate join $({invite}) {site}"))?;
    }
    let mut figures = vec![("jobs_alone", jobs_alone, "jobs/s"), ("array_alone", array_alone, "jobs/s")];
    figures.push(("array_away", rate(rig, "away", "west,east", true)?.0, "jobs/s"));
    let (spread, abroad) = rate(rig, "spread", "all", true)?;
    figures.extend([("array_spread", spread, "jobs/s"), ("array_abroad", abroad, "%")]);
    at_home(rig, "sbatch -Q -J filler -N4 --exclusive -o /dev/null --wrap 'sleep 3000'")?;
    figures.push(("jobs_away", rate(rig, "overflow", "all", false)?.0, "jobs/s"));
    at_home(rig, "scancel -n filler")?;
    wires.iter().for_each(|wire| wire.set_cut(true));
    figures.push(("jobs_cut_off", rate(rig, "cut", "home", false)?.0, "jobs/s"));
    figures.push(("array_cut_off", rate(rig, "cut-array", "all", true)?.0, "jobs/s"));
    Ok(figures)
}

fn federation(rig: &mut Rig) -> Result<Figures> {
    std::fs::set_permissions(rig.path(""), PermissionsExt::from_mode(0o755))?;
    let holders = SITES.iter().map(|_| namespace()).collect::<Result<Vec<_>>>()?;
    let figures = measure(rig, &holders);
    SITES.iter().for_each(|site| drop(rig.shell(&format!("muster down {site} --cancel"))));
    holders.into_iter().try_for_each(|mut holder| holder.wait().map(drop))?;
    figures
}
