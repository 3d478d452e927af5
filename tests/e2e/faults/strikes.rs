//! The faults, and how each is healed.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use super::workload::Workload;
use crate::{
    harness::{is_alive, wait_until},
    network::{Host, Network},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kill,
    Stop,
    KillKeeper,
    Partition,
    PacketLoss,
    /// Under the journal and DuckDB on a controller, and under the spool on a node.
    FullController,
    FullNode,
    TornTail,
    ClockJump,
    Reboot,
    DeclaredDown,
    KillSrun,
    StallSrun,
}

impl Kind {
    #[rustfmt::skip]
    pub const ALL: [Self; 13] = [
        Self::Kill, Self::Stop, Self::KillKeeper, Self::Partition, Self::PacketLoss, Self::FullController, Self::FullNode,
        Self::TornTail, Self::ClockJump, Self::Reboot, Self::DeclaredDown, Self::KillSrun, Self::StallSrun,
    ];

    /// Those that may cost jobs are rare, so that most jobs have no excuse.
    pub fn draw(random: &mut fastrand::Rng) -> Self {
        let weight = |kind| match kind {
            Self::Kill => 24,
            Self::Stop => 12,
            Self::KillKeeper | Self::Reboot | Self::DeclaredDown => 1,
            _ => 4,
        };
        let urn: Vec<Self> = Self::ALL.into_iter().flat_map(|kind| std::iter::repeat_n(kind, weight(kind))).collect();
        urn[random.usize(..urn.len())]
    }
}

pub struct Wound<'a>(Kind, Host<'a>, String);

/// A time in which a node's jobs may have been lost.
pub struct Loss {
    pub node: &'static str,
    /// When the cluster was next healthy.
    pub until: Option<Instant>,
    pub began: Instant,
}

pub struct Striker<'a> {
    network: &'a Network,
    /// Gives a host's daemons a clock that the file `clock-HOST` sets. The machine's own is never touched.
    pub prelude: String,
    pub losses: Vec<Loss>,
    pub counts: BTreeMap<Kind, usize>,
    declared_down: Vec<&'static str>,
    begun: Instant,
}

impl<'a> Striker<'a> {
    pub fn new(network: &'a Network) -> Self {
        let library = network.home.ok("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
        let prelude = format!(
            "LD_PRELOAD={library} FAKETIME_TIMESTAMP_FILE=$HOME/clock-$HOST FAKETIME_CACHE_DURATION=1 \
             DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1"
        );
        let (losses, counts, declared_down) = Default::default();
        let striker = Self { network, prelude, losses, counts, declared_down, begun: Instant::now() };
        striker.set_clocks_right();
        striker
    }

    fn set_clock(&self, host: Host, seconds: i32) {
        self.network.home.write("clock", format!("{seconds:+}\n"));
        fs::rename(self.network.home.path("clock"), self.network.home.path(&format!("clock-{}", host.name))).unwrap();
    }

    pub fn set_clocks_right(&self) {
        self.network.hosts().for_each(|host| self.set_clock(host, 0));
    }

    pub fn strike(&mut self, kind: Kind, random: &mut fastrand::Rng, workload: &Workload) -> Wound<'a> {
        let is_controller = |host: &Host| host.name == "head" || host.name.starts_with("standby");
        let hosts = self.network.hosts().filter(|host| match kind {
            Kind::KillKeeper | Kind::FullNode | Kind::Reboot | Kind::DeclaredDown => host.name.starts_with('n'),
            Kind::FullController | Kind::TornTail => is_controller(host),
            _ => true,
        });
        // A host is drawn as often as it has processes.
        let roles =
            |host: Host<'a>| muster_host::roles::known(&host.dir()).unwrap().into_iter().map(move |role| (host, role));
        let targets: Vec<_> =
            hosts.flat_map(roles).filter(|(_, role)| kind != Kind::Kill || role.kind() != "keeper").collect();
        let (host, role) = targets[random.usize(..targets.len())].clone();
        let role = role.kind();
        *self.counts.entry(kind).or_default() += 1;
        if matches!(kind, Kind::KillKeeper | Kind::Reboot | Kind::DeclaredDown) {
            self.losses.push(Loss { node: host.name, until: None, began: Instant::now() });
        }
        let mut detail = String::new();
        match kind {
            Kind::Kill | Kind::Stop => {
                host.signal(role, if kind == Kind::Kill { Signal::SIGKILL } else { Signal::SIGSTOP });
                detail = role.into();
            }
            Kind::KillKeeper => host.signal("keeper", Signal::SIGKILL),
            Kind::Partition => self.network.unplug(host.name),
            Kind::PacketLoss => {
                let rule = format!("iif eth0 numgen random mod 100 < {} drop", random.u32(5..40));
                host.ok(&format!(
                    "nft 'table ip loss {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
                ));
            }
            Kind::FullController | Kind::FullNode => _ = host.run(
                "fallocate -l $(df -B1 --output=avail $HOST | tail -1) $HOST/filler$$; cat /dev/zero >>$HOST/filler",
            ),
            Kind::TornTail => self.tear(host, random),
            Kind::ClockJump => {
                // nats-server keeps the true time, and would take a controller far behind it for one with stale credentials.
                let seconds = random.i32(if is_controller(&host) { -120 } else { -86_400 }..86_400);
                self.set_clock(host, seconds);
                detail = seconds.to_string();
            }
            Kind::Reboot => {
                let tasks: Vec<i32> =
                    host.pids("keeper").into_iter().flat_map(muster_host::processes::descendants).collect();
                Self::kill_for_good(host, "");
                tasks
                    .iter()
                    .for_each(|pid| _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(*pid), Signal::SIGKILL));
                host.ok(
                    "cat /proc/sys/kernel/random/uuid >boot-$$; mount --bind boot-$$ /proc/sys/kernel/random/boot_id",
                );
            }
            Kind::DeclaredDown => {
                self.network.unplug(host.name);
                self.declared_down.push(host.name);
                self.network
                    .host("head")
                    .run(&format!("timeout 2 scontrol update nodename={} state=down reason=fault", host.name));
                // Now and then the scheduler must give up on it.
                if self.counts[&kind] % 4 == 2 {
                    std::thread::sleep(Duration::from_secs(40));
                }
            }
            Kind::KillSrun => workload.blow.lock().unwrap().push(Signal::SIGKILL),
            Kind::StallSrun => workload.blow.lock().unwrap().push(Signal::SIGSTOP),
        }
        eprintln!("{:7.1} s: {kind:?} {} {detail}", self.begun.elapsed().as_secs_f32(), host.name);
        Wound(kind, host, detail)
    }

    /// With the supervisor, so that it stays dead.
    fn kill_for_good(host: Host, kind: &str) {
        // One that was just starting holds no lock yet.
        for _ in 0..2 {
            for kind in ["supervisor", kind] {
                let pids = host.pids(kind);
                host.signal(kind, Signal::SIGKILL);
                wait_until("the killed to die", || !pids.iter().any(|pid| is_alive(*pid)));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// The start of a record that the server never acknowledged, as a power cut leaves it.
    fn tear(&self, host: Host, random: &mut fastrand::Rng) {
        Self::kill_for_good(host, "nats");
        let last = host.ok("cd $HOST; find state -name '*.blk' -path '*/journal/msgs/*' | sort -V | tail -1");
        if let Ok(block) = fs::read(host.path(&last))
            && block.len() > 30
        {
            let length = u32::from_le_bytes(block[..4].try_into().unwrap()) as usize & 0x7fff_ffff;
            let mut file = fs::File::options().append(true).open(host.path(&last)).unwrap();
            // The disk may be full as well.
            let _ = file.write_all(&block[..random.usize(1..length.min(block.len()))]);
        }
    }

    /// It does not wait for the rest of the cluster, which may have other faults.
    fn supervise(&self, host: Host) {
        if host.pids("supervisor").is_empty() {
            host.ok(&format!("{} setsid -f musterd supervisor $HOME/$HOST >>supervisors.log 2>&1", self.prelude));
        }
    }

    pub fn heal(&self, Wound(kind, host, detail): Wound) {
        match kind {
            Kind::Stop => host.signal(&detail, Signal::SIGCONT),
            Kind::Partition | Kind::DeclaredDown => self.network.plug(host.name),
            Kind::PacketLoss => _ = host.ok("nft flush ruleset"),
            Kind::FullController | Kind::FullNode => _ = host.ok("rm -f $HOST/filler*"),
            Kind::Kill | Kind::TornTail | Kind::Reboot => self.supervise(host),
            Kind::KillKeeper | Kind::ClockJump | Kind::KillSrun | Kind::StallSrun => {}
        }
    }

    /// Only a dead supervisor is started from outside: everything else must mend itself.
    pub fn await_health(&mut self) {
        for host in self.network.hosts() {
            wait_until(&format!("{} to be healthy", host.name), || {
                self.supervise(host);
                host.run("muster status").code == 0
            });
        }
        for node in self.declared_down.drain(..) {
            self.network.host("head").run(&format!("scontrol update nodename={node} state=resume"));
        }
        self.losses.iter_mut().for_each(|loss| _ = loss.until.get_or_insert_with(Instant::now));
    }
}
