//! Hosts on a switch of their own. Each has its network, its name and a small disk that no other can see; they share
//! only the users' home.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use crate::harness::{Background, Cluster, Ran, wait_until};

pub const DISK_MB: u32 = 256;

/// Namespaces last as long as this process, which ends with the test's.
struct Holder(Child);

impl Holder {
    fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]);
        let mut child = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
        Self(child)
    }

    fn enter(&self) -> String {
        format!("nsenter --target {} --net --uts --mount", self.0.id())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

pub struct Network {
    hosts: Vec<(&'static str, Holder)>,
    switch: Holder,
    /// Only for its directory and its shell: no cluster runs in it.
    pub home: Cluster,
}

/// Ends a test on a machine where it cannot have namespaces.
#[macro_export]
macro_rules! needs_namespaces {
    () => {
        if !$crate::network::is_possible() {
            return eprintln!("skipped: this test needs root and network namespaces");
        }
    };
}

pub fn is_possible() -> bool {
    let probe = ["--net", "--uts", "--mount", "ip", "link", "add", "name", "probe", "type", "veth"];
    crate::harness::is_root() && Command::new("unshare").args(probe).output().is_ok_and(|ran| ran.status.success())
}

impl Network {
    pub fn of(names: &[&'static str]) -> Self {
        let hosts = names.iter().map(|name| (*name, Holder::new())).collect();
        let network = Self { hosts, switch: Holder::new(), home: Cluster::unborn(None) };
        network.at_switch("ip link add name switch up type bridge");
        for (name, holder) in &network.hosts {
            let (pid, address) = (holder.0.id(), network.address(name));
            network.at_switch(&format!(
                "ip link add name to-{name} master switch up type veth peer name eth0 netns {pid}"
            ));
            network.host(name).ok(&format!(
                "hostname {name}; ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
                 mkdir {name}; mount -t tmpfs -o size={DISK_MB}m,mode=755 disk {name}; mount -t tmpfs shm /dev/shm"
            ));
        }
        network
    }

    /// The head runs no node. Each of the others joins as what its name begins with: `n`, `login` or `standby`.
    pub fn start(names: &[&'static str], settings: &str) -> Self {
        let network = Self::of(names);
        network.bring_up(settings, "");
        network
    }

    /// `prelude` comes before each command that starts daemons.
    pub fn bring_up(&self, settings: &str, prelude: &str) {
        let head = self.host("head");
        head.ok(&format!(
            "mkdir head/etc; printf 'ClusterName=net\\nNodeName=n1 CPUs=4 RealMemory=4000\\nDefMemPerCPU=100\\n\
             PartitionName=main Nodes=ALL Default=YES\\n' >head/etc/slurm.conf
             {prelude} muster up head --listen {} {settings}",
            self.address("head")
        ));
        for (name, _) in self.hosts.iter().skip(1) {
            let duty = ["login", "standby"].into_iter().find(|duty| name.starts_with(duty)).unwrap_or("compute");
            let listen = if duty == "standby" { format!("--listen {}", self.address(name)) } else { String::new() };
            let join = head.ok(&format!("muster invite {name} --as {duty}"));
            self.host(name).ok(&format!("{prelude} {join} {name} {listen}"));
        }
        for (name, _) in self.hosts.iter().filter(|(name, _)| name.starts_with("standby")) {
            self.host(name).await_output("ls $HOST/state/snapshots | grep -q 'snapshot$' && echo ready", "ready");
        }
    }

    pub fn address(&self, name: &str) -> String {
        format!("10.77.0.{}", 1 + self.hosts.iter().position(|(known, _)| *known == name).unwrap())
    }

    pub fn host(&self, name: &str) -> Host<'_> {
        let (name, holder) = self.hosts.iter().find(|(known, _)| *known == name).unwrap();
        Host { name, holder, home: &self.home, user: 0 }
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host<'_>> {
        self.hosts.iter().map(|(name, _)| self.host(name))
    }

    fn at_switch(&self, command: &str) {
        self.home.ok(&format!("{} {command}", self.switch.enter()));
    }

    /// Its packets vanish, and nothing tells it so.
    pub fn unplug(&self, name: &str) {
        self.at_switch(&format!("ip link set to-{name} nomaster"));
    }

    pub fn plug(&self, name: &str) {
        self.at_switch(&format!("ip link set to-{name} master switch"));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.hosts().for_each(|host| {
            eprint!(
                "{}",
                if std::thread::panicking() {
                    host.run("muster status | grep '^  '").out + "\n"
                } else {
                    String::new()
                }
            )
        });
        let logs: String = self.hosts().map(|host| host.run("tail -n 12 $HOST/log/*.log").out).collect();
        let panics: String = self.hosts().map(|host| host.run("grep -A2 panicked $HOST/log/*.log").out).collect();
        if let Some(kept) = std::env::var_os("MUSTER_KEEP_LOGS") {
            self.hosts().for_each(|host| {
                drop(host.run(&format!("mkdir -p {0}/$HOST; cp $HOST/log/* {0}/$HOST", kept.display())))
            });
        }
        let stopping: Vec<Background> = self.hosts().map(|host| host.spawn("muster down $HOST --cancel")).collect();
        stopping.into_iter().for_each(|host| drop(host.finish()));
        match std::thread::panicking() {
            true => eprintln!("{logs}"),
            false => assert_eq!(panics, ""),
        }
    }
}

/// A shell on one host, in the shared home. `$HOST` is its name, and the directory of its part of the cluster.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub name: &'static str,
    holder: &'a Holder,
    home: &'a Cluster,
    user: u32,
}

impl Host<'_> {
    /// The process that holds its namespaces.
    pub fn pid(&self) -> u32 {
        self.holder.0.id()
    }

    pub fn user(self, user: u32) -> Self {
        Self { user, ..self }
    }

    pub fn spawn(&self, script: &str) -> Background {
        let (Self { name, user, .. }, script) = (self, format!("cd; {script}"));
        self.home.spawn(&format!(
            "HOST={name} SLURM_CONF=$HOME/{name}/etc/slurm.conf exec {} -S {user} -G {user} bash -o pipefail -ec {}",
            self.holder.enter(),
            shlex::try_quote(&script).unwrap()
        ))
    }

    pub fn run(&self, script: &str) -> Ran {
        self.spawn(script).finish()
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.code, 0, "on {}: {script}\n{ran:#?}", self.name);
        ran.out
    }

    #[track_caller]
    pub fn fails(&self, script: &str, cause: &str) {
        let ran = self.run(script);
        assert!(ran.code > 0 && ran.err.contains(cause), "on {}: {script} should say {cause:?}\n{ran:#?}", self.name);
    }

    #[track_caller]
    pub fn await_output(&self, script: &str, expected: &str) {
        let mut last = String::new();
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until(script, || {
                last = self.run(script).out;
                last == expected
            })
        }));
        assert!(waited.is_ok(), "on {}, it printed {last:?} and not {expected:?}", self.name);
    }

    /// A path of this host's, as the test can reach it.
    pub fn path(&self, name: &str) -> std::path::PathBuf {
        format!("/proc/{}/root{}", self.holder.0.id(), self.home.path(self.name).join(name).display()).into()
    }

    pub fn dir(&self) -> muster_schemas::directory::ClusterDir {
        muster_schemas::directory::ClusterDir(self.path(""))
    }

    /// By the locks alone, so that it works while the cluster does not. An empty kind is every process.
    pub fn pids(&self, kind: &str) -> Vec<i32> {
        let roles = muster_host::roles::known(&self.dir()).unwrap_or_default();
        let roles = roles.iter().filter(|role| kind.is_empty() || role.kind() == kind);
        roles.filter_map(|role| muster_host::roles::holder(&self.dir(), role)).collect()
    }

    pub fn signal(&self, kind: &str, signal: nix::sys::signal::Signal) {
        let roles = muster_host::roles::known(&self.dir()).unwrap_or_default();
        let roles = roles.iter().filter(|role| kind.is_empty() || role.kind() == kind);
        roles
            .filter_map(|role| muster_host::roles::Running::find(&self.dir(), role))
            .for_each(|found| found.signal(signal));
    }

    /// Runs `action` on a thread that is in this host's network.
    pub fn within<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        let network = std::fs::File::open(format!("/proc/{}/ns/net", self.holder.0.id())).unwrap();
        let entered = || {
            nix::sched::setns(network, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
            action()
        };
        std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }
}
