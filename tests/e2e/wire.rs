//! A slow link between two network namespaces. Not every kernel can delay packets itself, so they pass through here.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsFd, AsRawFd},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, poll},
    sched::{CloneFlags, setns},
};

pub struct Wire {
    /// Packets vanish while this is set. The threads end when it is dropped.
    is_cut: Arc<AtomicBool>,
}

/// A device in the namespace of the process, with the first address, that leads to the second.
fn plug(pid: u32, own: &str, other: &str) -> io::Result<File> {
    let (network, name) = (File::open(format!("/proc/{pid}/ns/net"))?, format!("to{other}"));
    let entered = || {
        setns(network, CloneFlags::CLONE_NEWNET)?;
        let device = File::options().read(true).write(true).open("/dev/net/tun")?;
        // SAFETY: zeroes are a valid request, and the call reads and fills in no more than that.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
            request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
            nix::errno::Errno::result(libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request))?;
        }
        let script = format!(
            "ip address add {own} peer {other} dev {name} && ip link set {name} up mtu 9000 && ip link set lo up"
        );
        let status = Command::new("sh").args(["-c", &script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status()?;
        if status.success() { Ok(device) } else { Err(io::Error::other(script)) }
    };
    thread::scope(|scope| scope.spawn(entered).join().unwrap())
}

impl Wire {
    /// Each end is a process and its address. `delay` is one way.
    pub fn between([(one, its), (other, theirs)]: [(u32, &str); 2], delay: Duration) -> io::Result<Self> {
        let (ends, is_cut) = ([plug(one, its, theirs)?, plug(other, theirs, its)?], Arc::new(AtomicBool::new(false)));
        for (from, to) in [(0, 1), (1, 0)] {
            let (mut from, mut to, is_cut) = (ends[from].try_clone()?, ends[to].try_clone()?, Arc::downgrade(&is_cut));
            let (sent, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while is_cut.strong_count() > 0 {
                    if poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], 200u8) != Ok(1) {
                        continue;
                    }
                    let Ok(length) = from.read(&mut buffer) else { return };
                    if is_cut.upgrade().is_some_and(|is_cut| !is_cut.load(Ordering::Relaxed)) {
                        let _ = sent.send((Instant::now() + delay, buffer[..length].into()));
                    }
                }
            });
            thread::spawn(move || {
                for (due, packet) in on_the_way {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    let _ = to.write(&packet);
                }
            });
        }
        Ok(Self { is_cut })
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Ordering::Relaxed);
    }
}
