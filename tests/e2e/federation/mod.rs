//! Several sites on this host, linked over loopback.

mod jobs;
mod links;
mod outages;
mod trust;

use crate::harness::{Cluster, NOBODY, Ran};

/// Each is a directory of the home, with one node of two CPUs. The home's own cluster never runs.
pub struct Sites {
    pub home: Cluster,
    names: &'static [&'static str],
}

impl Sites {
    pub fn apart(owner: Option<u32>, names: &'static [&'static str], settings: &str) -> Self {
        let sites = Self { home: Cluster::unborn(owner), names };
        for name in names {
            sites.home.ok(&format!(
                "muster up {name} --nodes 1 --cpus 2 --mem 2000 --set ClusterName={name} KillWait=1 {settings}"
            ));
        }
        sites
    }

    /// An ordinary user runs them all, and each of the others has joined the first.
    pub fn linked(names: &'static [&'static str]) -> Self {
        let sites = Self::apart(Some(NOBODY), names, "");
        names[1..].iter().for_each(|name| sites.link(names[0], name));
        names.iter().for_each(|name| sites.await_up(name, names.len()));
        sites
    }

    pub fn link(&self, inviter: &str, joiner: &str) {
        self.home.ok(&format!("muster federate join $(muster federate invite {inviter}) {joiner}"));
    }

    pub fn await_up(&self, site: &str, count: usize) {
        self.home.await_output(&format!("muster federate list {site} | grep -c ' up '"), &count.to_string());
    }

    fn script(site: &str, script: &str) -> String {
        format!("eval \"$(muster env {site})\"; {script}")
    }

    pub fn run(&self, site: &str, script: &str) -> Ran {
        self.home.run(&Self::script(site, script))
    }

    #[track_caller]
    pub fn ok(&self, site: &str, script: &str) -> String {
        self.home.ok(&Self::script(site, script))
    }

    #[track_caller]
    pub fn fails(&self, site: &str, script: &str, cause: &str) {
        self.home.fails(&Self::script(site, script), cause);
    }

    #[track_caller]
    pub fn await_output(&self, site: &str, script: &str, expected: &str) {
        self.home.await_output(&Self::script(site, script), expected);
    }

    /// Fills the site with a job of its own, and returns that.
    pub fn fill(&self, site: &str) -> String {
        let job = self.ok(site, "sbatch --parsable -J filler -n2 -o /dev/null --wrap 'sleep 600'");
        self.await_output(site, &format!("squeue -h -j {job} -o %T"), "RUNNING");
        job
    }

    /// Returns the id.
    pub fn submit(&self, site: &str, arguments: &str) -> String {
        self.ok(site, &format!("sbatch --parsable -o /dev/null {arguments} | cut -d ';' -f 1"))
    }
}

impl Drop for Sites {
    fn drop(&mut self) {
        let logs = self.home.run("tail -n 12 */log/{scheduler,federation,links}.log").out;
        self.home.run(&format!("for site in {}; do muster down $site --cancel & done; wait", self.names.join(" ")));
        match std::thread::panicking() {
            true => eprintln!("{logs}"),
            false => assert!(!logs.contains("panicked"), "{logs}"),
        }
    }
}
