//! Sends standard input to the tasks that read from it.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, ErrorKind, Read},
    sync::Mutex,
    thread,
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use muster::{locate, say};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{Refusal, node::WriteInput},
    ids::{Name, StepKey},
    step::{Step, Stream},
};
use nix::sys::stat::{fstat, makedev};

const PIECE_BYTES: usize = 1 << 20;
const PAUSE: Duration = Duration::from_millis(50);

pub fn is_null() -> bool {
    fstat(io::stdin()).is_ok_and(|facts| facts.st_rdev == makedev(1, 3))
}

type Part = (StepKey, Name);

/// Those whose tasks have all ended.
static FINISHED: Mutex<BTreeSet<Part>> = Mutex::new(BTreeSet::new());

pub fn note_finished(key: StepKey, node: &Name) {
    FINISHED.lock().into_iter().for_each(|mut parts| _ = parts.insert((key, node.clone())));
}

fn finished(call: &WriteInput) -> bool {
    FINISHED.lock().is_ok_and(|parts| parts.contains(&(call.key, call.node.clone())))
}

fn readers(step: &Step) -> impl Iterator<Item = Part> {
    let streams = &step.spec.streams;
    let reads = |ranks: &[u32]| match streams.input {
        _ if streams.terminal.is_some() => ranks.contains(&0),
        Stream::Client => true,
        Stream::ClientForTask(task) => ranks.contains(&task),
        Stream::Null | Stream::File(_) => false,
    };
    step.shares
        .iter()
        .zip(step.ranks())
        .filter(move |(_, ranks)| reads(ranks))
        .map(|(share, _)| (step.key, share.node.clone()))
}

/// Starts a thread for it, which ends with the process.
pub fn forward(steps: &[Step], source: impl Read + Send + 'static) {
    let parts: Vec<Part> = steps.iter().flat_map(readers).collect();
    if !parts.is_empty() {
        thread::spawn(move || {
            pump(parts, source).inspect_err(|problem| say!("srun: error: cannot forward standard input: {problem:#}"))
        });
    }
}

fn read_piece(source: &mut impl Read, buffer: &mut [u8]) -> Bytes {
    loop {
        match source.read(buffer) {
            Ok(count) => return Bytes::copy_from_slice(&buffer[..count]),
            // In the background a terminal gives EIO, until the job comes to the foreground.
            Err(error)
                if error.raw_os_error() == Some(nix::libc::EIO)
                    || matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                thread::sleep(PAUSE);
            }
            Err(_) => return Bytes::new(),
        }
    }
}

fn pump(mut nodes: Vec<Part>, mut source: impl Read) -> Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    let mut bytes = read_piece(&mut source, &mut buffer);
    // The step goes on through an outage of any length, and so must its input.
    let mut client = loop {
        match locate::connect() {
            Ok(client) => break client,
            Err(_) => thread::sleep(PAUSE),
        }
    };
    for piece in 0.. {
        nodes = write_piece(&mut client, nodes, |(key, node)| WriteInput { node, key, piece, bytes: bytes.clone() })?;
        if bytes.is_empty() || nodes.is_empty() {
            break;
        }
        bytes = read_piece(&mut source, &mut buffer);
    }
    Ok(())
}

/// Returns the nodes that still have the step.
fn write_piece(client: &mut Client, nodes: Vec<Part>, call: impl Fn(Part) -> WriteInput) -> Result<Vec<Part>> {
    let mut waiting: HashMap<_, _> =
        nodes.into_iter().map(&call).map(|call| Ok((client.begin(&call)?, call))).collect::<Result<_>>()?;
    let (mut served, mut pause) = (Vec::new(), Duration::from_millis(1));
    while !waiting.is_empty() {
        let Some((answer, call)) =
            client.next_answer(None)?.and_then(|answer| waiting.remove(&answer.ticket).map(|call| (answer, call)))
        else {
            continue;
        };
        match answer.decode::<WriteInput>() {
            Ok(()) => served.push((call.key, call.node)),
            Err(CallError::Refused(Refusal::UnknownStep)) if finished(&call) => {}
            // Its launch may not have arrived, or its daemon may not have adopted it yet.
            Err(CallError::Refused(Refusal::UnknownStep)) => {
                thread::sleep(pause);
                pause = PAUSE.min(pause * 2);
                waiting.insert(client.begin(&call)?, call);
            }
            Err(problem) => return Err(problem.into()),
        }
    }
    Ok(served)
}
