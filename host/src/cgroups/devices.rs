//! Keeps a group's processes from opening some devices: by a list in v1, and by a BPF program in v2.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::Path,
};

use nix::libc;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    is_block: bool,
    major: u32,
    minor: u32,
}

impl DeviceNumber {
    /// Nothing, if it is no device, or only a placeholder that leads to `/dev/null`.
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        let (kind, major, minor) = (file.file_type(), libc::major(file.rdev()), libc::minor(file.rdev()));
        (kind.is_block_device() || (kind.is_char_device() && (major, minor) != (1, 3))).then_some(Self {
            is_block: kind.is_block_device(),
            major,
            minor,
        })
    }
}

pub(super) fn deny_in_v1(group: &Path, denied: &[DeviceNumber]) -> io::Result<()> {
    denied.iter().try_for_each(|DeviceNumber { is_block, major, minor }| {
        fs::write(group.join("devices.deny"), format!("{} {major}:{minor} rwm", if *is_block { 'b' } else { 'c' }))
    })
}

/// The kernel's `bpf_insn`: an operation, its target and source registers, an offset and a constant.
#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction(u8, u8, i16, u32);

/// It is given a `bpf_cgroup_dev_ctx`, with the kind, major and minor number, and returns whether to allow.
fn program(denied: &[DeviceNumber]) -> Vec<Instruction> {
    let registers = |target: u8, source: u8| {
        if cfg!(target_endian = "little") { target | source << 4 } else { target << 4 | source }
    };
    let load = |target, offset| Instruction(0x61, registers(target, 1), offset, 0);
    let skip_unless = |register, value, skipped| Instruction(0x55, registers(register, 0), skipped, value);
    let answer = |verdict| [Instruction(0xb7, 0, 0, verdict), Instruction(0x95, 0, 0, 0)];
    // The upper half of the first word is the kind of access.
    let mut all = vec![load(2, 0), Instruction(0x57, registers(2, 0), 0, 0xffff), load(3, 4), load(4, 8)];
    for DeviceNumber { is_block, major, minor } in denied {
        all.extend([
            skip_unless(2, if *is_block { 1 } else { 2 }, 4),
            skip_unless(3, *major, 3),
            skip_unless(4, *minor, 2),
        ]);
        all.extend(answer(0));
    }
    all.extend(answer(1));
    all
}

/// `attributes` are the first members of `union bpf_attr` for the command; the kernel takes the rest as zero.
fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<libc::c_long> {
    // SAFETY: the kernel reads only so many bytes, and what they point to outlives the call.
    Ok(nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) })?)
}

pub(super) fn load(denied: &[DeviceNumber]) -> io::Result<OwnedFd> {
    const PROG_LOAD: libc::c_int = 5;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    /// The type, the instructions' count and address, and that of the licence.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);
    let program = program(denied);
    let fd =
        bpf(PROG_LOAD, &Load(TYPE_CGROUP_DEVICE, program.len() as u32, program.as_ptr() as u64, c"".as_ptr() as u64))?;
    // SAFETY: the descriptor is new, and nobody else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// It takes the place of the group's earlier program.
pub(super) fn deny_in_v2(group: &Path, denied: &[DeviceNumber]) -> io::Result<()> {
    const PROG_ATTACH: libc::c_int = 8;
    const CGROUP_DEVICE: i32 = 6;
    let (group, program) = (File::open(group)?, load(denied)?);
    bpf(PROG_ATTACH, &[group.as_raw_fd(), program.as_raw_fd(), CGROUP_DEVICE]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_denies_its_devices_until_the_next_replaces_it() {
        let group =
            super::super::discover::own(None).map(|own| own.join(format!("muster-devices-{}", std::process::id())));
        let Some(group) = group.filter(|group| load(&[]).is_ok() && fs::create_dir(group).is_ok()) else {
            return eprintln!("skipped: this test needs root and a v2 hierarchy");
        };
        let opened = |denied: &[&str]| {
            deny_in_v2(&group, &denied.iter().filter_map(DeviceNumber::of).collect::<Vec<_>>()).unwrap();
            let script =
                "echo 0 >$0/cgroup.procs; for name in null zero full; do (: </dev/$name) && printf '%s ' $name; done";
            String::from_utf8(
                std::process::Command::new("sh").args(["-c", script]).arg(&group).output().unwrap().stdout,
            )
            .unwrap()
        };
        let results = [opened(&["/dev/null", "/dev/zero", "/dev/full"]), opened(&["/dev/zero"]), opened(&[])];
        fs::remove_dir(&group).unwrap();
        assert_eq!(results, ["null ", "null full ", "null zero full "]);
    }
}
