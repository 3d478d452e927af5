//! A throw-away cluster, and a shell in which its commands are on `PATH`.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{SigHandler, Signal, kill, signal},
    unistd::{Pid, geteuid},
};
use tempfile::TempDir;

/// Accounts that every Debian and Ubuntu system has.
pub const NOBODY: u32 = 65534;
pub const DAEMON: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(90);

pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Ends a test that only root can run.
#[macro_export]
macro_rules! needs_root {
    () => {
        if !$crate::harness::is_root() {
            return eprintln!("skipped: this test needs root");
        }
    };
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[derive(Debug)]
pub struct Ran {
    pub out: String,
    pub err: String,
    pub code: i32,
}

pub struct Background(Option<Child>);

impl Background {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.as_ref().unwrap().id() as i32)
    }

    /// The script must `exec` the command that is meant.
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn finish(mut self) -> Ran {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Ran { out: text(&output.stdout), err: text(&output.stderr), code: output.status.code().unwrap_or(-1) }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

pub struct Cluster {
    home: TempDir,
    /// Who runs it, if not whoever runs the tests.
    owner: Option<u32>,
    pub transport: &'static str,
}

impl Cluster {
    /// Two nodes of four CPUs and 4000 MB.
    pub fn start() -> Self {
        Self::with("")
    }

    pub fn with(settings: &str) -> Self {
        Self::shaped(None, &format!("--nodes 2 --cpus 4 --mem 4000 {settings}"))
    }

    pub fn shaped(owner: Option<u32>, arguments: &str) -> Self {
        let cluster = Self::unborn(owner);
        cluster.ok(&format!("muster up cluster {arguments}"));
        cluster
    }

    pub fn unborn(owner: Option<u32>) -> Self {
        // Not /tmp, which may be in memory and so count against a job's limit.
        let home = tempfile::Builder::new().prefix("muster-test-").tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(home.path(), Permissions::from_mode(0o1777)).unwrap();
        Self { home, owner: owner.filter(|_| is_root()), transport: "gateway" }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn spawn_as(&self, user: Option<u32>, script: &str) -> Background {
        let built = || Path::new(env!("CARGO_BIN_EXE_muster")).parent().unwrap().into();
        let installed: PathBuf =
            std::env::var_os("MUSTER_PREFIX").map_or_else(built, |prefix| Path::new(&prefix).join("bin"));
        let path = format!("{}:{}:/usr/sbin:/usr/bin:/bin", self.path("cluster/bin").display(), installed.display());
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-ec", script]).current_dir(self.home.path()).env_clear();
        shell.env("PATH", path).env("HOME", self.home.path()).env("MUSTER_TRANSPORT", self.transport);
        shell.env("SLURM_CONF", self.path("cluster/etc/slurm.conf"));
        // A shell ignores this in what it starts in the background, which may be the tests.
        // SAFETY: it is one system call.
        unsafe { shell.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)) };
        if let Some(uid) = user {
            shell.uid(uid).gid(uid);
        }
        Background(Some(shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    pub fn spawn(&self, script: &str) -> Background {
        self.spawn_as(self.owner, script)
    }

    pub fn run(&self, script: &str) -> Ran {
        self.spawn(script).finish()
    }

    pub fn run_as(&self, user: u32, script: &str) -> Ran {
        self.spawn_as(Some(user), script).finish()
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.code, 0, "{script}\n{ran:#?}");
        ran.out
    }

    /// The script must fail, and say this on standard error.
    #[track_caller]
    pub fn fails(&self, script: &str, cause: &str) -> i32 {
        let ran = self.run(script);
        assert!(
            ran.code > 0 && ran.err.contains(cause) && !ran.err.contains("panicked"),
            "{script} should say {cause:?}\n{ran:#?}"
        );
        ran.code
    }

    #[track_caller]
    pub fn await_output(&self, script: &str, expected: &str) {
        wait_until(&format!("{script} to print {expected:?}"), || self.run(script).out == expected);
    }

    pub fn await_file(&self, name: &str) -> String {
        wait_until(name, || fs::metadata(self.path(name)).is_ok_and(|file| file.len() > 0));
        self.read(name)
    }

    pub fn drain(&self) {
        self.await_output("squeue -h | wc -l", "0");
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}")).trim_end().into()
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o755)).unwrap();
    }

    /// One row for each job and step, delimited by `|`.
    pub fn sacct(&self, jobs: &str, fields: &str) -> String {
        self.ok(&format!("sacct -nP --noconvert -j {jobs} -o {fields}"))
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.run("muster status --json").out).unwrap()
    }

    pub fn pids(&self, role: &str) -> Vec<i32> {
        let status = self.status();
        let processes =
            status["processes"].as_array().unwrap().iter().filter(|process| role.is_empty() || process["role"] == role);
        processes.map(|process| process["pid"].as_i64().unwrap() as i32).collect()
    }

    pub fn has_cgroups(&self) -> bool {
        ["cgroup v1", "cgroup v2"].map(Some).contains(&self.status()["nodes"][0]["containment"].as_str())
    }

    /// `kill -9` of every process of these roles.
    pub fn kill(&self, roles: &[&str]) {
        let pids: Vec<i32> = roles.iter().flat_map(|role| self.pids(role)).collect();
        assert!(pids.len() >= roles.len(), "some of {roles:?} are not running");
        pids.iter().for_each(|pid| kill(Pid::from_raw(*pid), Signal::SIGKILL).unwrap());
        wait_until("the killed to die", || !pids.iter().any(|pid| is_alive(*pid)));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let logs = self.run("tail -n 15 cluster/log/{scheduler,accounting,gateway,node-*,keeper-*}.log").out;
        self.run("scancel -s KILL -u $(id -u) || true; muster down cluster --cancel");
        match std::thread::panicking() {
            true => eprintln!("{logs}"),
            false => assert!(!logs.contains("panicked"), "{logs}"),
        }
    }
}
