//! PMI, versions 1 and 2: a table of keys and values, which each barrier spreads to all parts. A thread serves each task.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use itertools::Itertools;

use super::{
    MOST_BYTES,
    fence::Party,
    server::{Event, Events},
    world::{World, process_mapping},
};

const MESSAGE_BYTES: usize = 64 << 10;
/// Clients size their buffers by these.
const NAME_BYTES: usize = 256;
const KEY_BYTES: usize = 64;
const VALUE_BYTES: usize = 1024;
const LENGTH_DIGITS: usize = 6;

type Fields = HashMap<String, String>;

#[derive(Default)]
struct Table {
    values: Fields,
    /// Seen by this part's ranks only.
    node_values: Fields,
    /// The keys and values since the last barrier, each ended by a NUL byte.
    unshared: Vec<u8>,
    stored_bytes: usize,
    waiting: usize,
    barriers: u64,
}

struct Store {
    world: Arc<World>,
    name: String,
    table: Mutex<Table>,
    changed: Condvar,
}

pub fn serve(world: &Arc<World>, sockets: Vec<(u32, UnixStream)>, events: &Events) -> Result<()> {
    let store = Store::new(world, world.name.clone());
    for (rank, socket) in sockets {
        let store = store.clone();
        events.spawn(move |events| {
            let mut session = Session { rank, store, events, is_second_version: false };
            session.converse(&mut BufReader::new(socket)).with_context(|| format!("rank {rank}"))
        })?;
    }
    Ok(())
}

/// Serves one of a lone task's programs, as a world of its own.
pub fn serve_alone(socket: TcpStream, world: &Arc<World>, password: u32, events: &Events) -> Result<()> {
    socket.set_nodelay(true)?;
    let store = Store::new(world, format!("{}.{}", world.name, socket.peer_addr()?.port()));
    let (mut session, mut socket) =
        (Session { rank: 0, store, events, is_second_version: false }, BufReader::new(socket));
    let greeting = first_version_fields(&session.next_message(&mut socket)?.unwrap_or_default());
    if greeting.get("pmiid") == Some(&password.to_string()) {
        socket.get_mut().write_all(b"cmd=initack\ncmd=set size=1\ncmd=set rank=0\ncmd=set debug=0\n")?;
        session.converse(&mut socket)?;
    }
    Ok(())
}

impl Store {
    fn new(world: &Arc<World>, name: String) -> Arc<Self> {
        // Without a mapping, ranks work out who shares their node for themselves.
        let mapping = Some(process_mapping(&world.homes)).filter(|text| text.len() < VALUE_BYTES);
        let values = mapping.map(|text| ("PMI_process_mapping".into(), text)).into_iter().collect();
        let table = Mutex::new(Table { values, ..Table::default() });
        Arc::new(Self { world: world.clone(), name, table, changed: Condvar::new() })
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn when(&self, holds: impl Fn(&Table) -> bool) -> MutexGuard<'_, Table> {
        self.changed.wait_while(self.table(), |table| !holds(table)).unwrap_or_else(PoisonError::into_inner)
    }

    fn put(&self, key: &str, value: &str, is_for_node: bool) -> Result<()> {
        let mut table = self.table();
        table.stored_bytes += key.len() + value.len() + 2 * size_of::<String>();
        ensure!(table.stored_bytes <= MOST_BYTES, "the node's ranks have put more than {MOST_BYTES} bytes");
        if is_for_node {
            table.node_values.insert(key.into(), value.into());
            self.changed.notify_all();
        } else {
            table.unshared.extend([key, "\0", value, "\0"].concat().bytes());
            table.values.insert(key.into(), value.into());
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Option<String> {
        self.table().values.get(key).cloned()
    }

    fn barrier(self: &Arc<Self>, events: &Events) {
        let mut table = self.table();
        let passed = table.barriers;
        table.waiting += 1;
        if table.waiting == self.world.own_ranks().len() {
            let store = self.clone();
            let release = Box::new(move |all| store.release(&all));
            events.send(Event::Enter(Party::Pmi, std::mem::take(&mut table.unshared), release));
        } else if table.waiting == 1 {
            events.send(Event::Waiting);
        }
        drop(table);
        drop(self.when(|table| table.barriers > passed));
    }

    fn release(&self, all: &Bytes) {
        let mut table = self.table();
        table.values.extend(String::from_utf8_lossy(all).split('\0').map(String::from).tuples::<(_, _)>());
        (table.waiting, table.barriers) = (0, table.barriers + 1);
        self.changed.notify_all();
    }
}

/// `name=value` between spaces. A field called `value` takes the rest of the line.
fn first_version_fields(line: &str) -> Fields {
    let (named, value) = line.split_once(" value=").map_or((line, None), |(named, value)| (named, Some(value)));
    let pairs = named.split(' ').filter_map(|word| word.split_once('=')).chain(value.map(|value| ("value", value)));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// `name=value;`, in which a semicolon is doubled.
fn second_version_fields(text: &str) -> Fields {
    let text = text.replace(";;", "\0");
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.replace('\0', ";"))).collect()
}

fn found(value: Option<String>) -> String {
    value.map_or("found=FALSE;".into(), |value| format!("found=TRUE;value={};", value.replace(';', ";;")))
}

struct Session<'a> {
    rank: u32,
    store: Arc<Store>,
    events: &'a Events,
    is_second_version: bool,
}

impl Session<'_> {
    fn converse(&mut self, socket: &mut BufReader<impl Read + Write>) -> Result<()> {
        while let Some(text) = self.next_message(socket)? {
            ensure!(!text.contains('\0'), "a PMI request has a NUL byte");
            let reply = if self.is_second_version { self.second_version(&text)? } else { self.first_version(&text)? };
            // A lone program that aborts is not killed, and exits when it is hung up on.
            if reply.is_empty() && self.store.world.size() == 1 {
                break;
            }
            // If the task has gone, the keeper says how.
            let _ = socket.get_mut().write_all(reply.as_bytes());
        }
        Ok(())
    }

    fn next_message(&self, reader: &mut impl BufRead) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        let is_whole = if self.is_second_version {
            let mut digits = [0; LENGTH_DIGITS];
            let Ok(()) = reader.read_exact(&mut digits) else { return Ok(None) };
            let length = String::from_utf8_lossy(&digits).trim().parse().context("a PMI request has no length")?;
            bytes.resize(length, 0);
            reader.read_exact(&mut bytes).is_ok()
        } else {
            let _ = reader.take(MESSAGE_BYTES as u64).read_until(b'\n', &mut bytes);
            ensure!(bytes.len() < MESSAGE_BYTES, "a PMI request is longer than {MESSAGE_BYTES} bytes");
            bytes.pop() == Some(b'\n')
        };
        Ok(is_whole.then(|| String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn first_version(&mut self, line: &str) -> Result<String> {
        let (fields, world) = (first_version_fields(line), &self.store.world);
        let field = |name: &str| fields.get(name).map_or("", String::as_str);
        let reply = match field("cmd") {
            "init" => {
                self.events.send(Event::Joined(self.rank));
                self.is_second_version = field("pmi_version") == "2";
                let (version, subversion) = if self.is_second_version { (2, 0) } else { (1, 1) };
                format!("response_to_init rc=0 pmi_version={version} pmi_subversion={subversion}")
            }
            "get_maxes" => {
                format!("maxes rc=0 kvsname_max={NAME_BYTES} keylen_max={KEY_BYTES} vallen_max={VALUE_BYTES}")
            }
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", world.size()),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.store.name),
            "put" => self.store.put(field("key"), field("value"), false).map(|()| "put_result rc=0".into())?,
            "get" => match self.store.get(field("key")) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=key_not_found".into(),
            },
            "barrier_in" => {
                self.store.barrier(self.events);
                "barrier_out rc=0".into()
            }
            "finalize" => {
                self.events.send(Event::Left(self.rank));
                "finalize_ack rc=0".into()
            }
            "abort" => {
                self.events.abort(self.rank, field("exitcode").parse().unwrap_or(1), "");
                return Ok(String::new());
            }
            name @ ("publish_name" | "unpublish_name" | "lookup_name") => {
                format!("{}_result rc=1 msg=names_need_mpirun", name.trim_end_matches("_name"))
            }
            _ if field("mcmd") == "spawn" => return Err(no_spawning()),
            _ => bail!("{:?} is no PMI request", line.chars().take(80).collect::<String>()),
        };
        Ok(format!("cmd={reply}\n"))
    }

    fn second_version(&mut self, text: &str) -> Result<String> {
        let (fields, store, rank) = (second_version_fields(text), &self.store, self.rank);
        let field = |name: &str| fields.get(name).map_or("", String::as_str);
        let (command, key, size) = (field("cmd"), field("key"), store.world.size());
        let mut code = 0;
        let details = match command {
            "fullinit" => format!(
                "pmi-version=2;pmi-subversion=0;rank={rank};size={size};appnum=0;debugged=FALSE;pmiverbose=FALSE;"
            ),
            "job-getid" => format!("jobid={};", store.name),
            "kvs-put" | "info-putnodeattr" => {
                store.put(key, field("value"), command != "kvs-put").map(|()| "".into())?
            }
            "info-getjobattr" if key == "universeSize" => found(Some(size.to_string())),
            "kvs-get" | "info-getjobattr" => found(store.get(key)),
            "info-getnodeattr" => {
                let waits = field("wait").eq_ignore_ascii_case("true");
                found(store.when(|table| !waits || table.node_values.contains_key(key)).node_values.get(key).cloned())
            }
            "kvs-fence" => {
                store.barrier(self.events);
                String::new()
            }
            "ring" => self.ring(field("ring-left"), field("ring-right"))?,
            "finalize" => {
                self.events.send(Event::Left(rank));
                self.is_second_version = false;
                String::new()
            }
            "abort" => {
                self.events.abort(rank, 1, field("msg"));
                return Ok(String::new());
            }
            "spawn" => return Err(no_spawning()),
            _ => {
                code = 1;
                "errmsg=srun does not serve this request;".into()
            }
        };
        let thread = fields.get("thrid").map(|id| format!("thrid={id};")).unwrap_or_default();
        let reply = format!("cmd={command}-response;{thread}rc={code};{details}");
        Ok(format!("{:<LENGTH_DIGITS$}{reply}", reply.len()))
    }

    /// Slurm's addition, with which MVAPICH starts: each rank learns a value from both of its neighbours.
    fn ring(&self, for_left: &str, for_right: &str) -> Result<String> {
        let (rank, size) = (self.rank, self.store.world.size());
        self.store.put(&format!("ring right of {}", (rank + size - 1) % size), for_left, false)?;
        self.store.put(&format!("ring left of {}", (rank + 1) % size), for_right, false)?;
        self.store.barrier(self.events);
        let from = |side| self.store.get(&format!("ring {side} of {rank}")).unwrap_or_default().replace(';', ";;");
        let reply = format!("ring-count={rank};ring-left={};ring-right={};", from("left"), from("right"));
        // A neighbour's next ring would replace these.
        self.store.barrier(self.events);
        Ok(reply)
    }
}

fn no_spawning() -> anyhow::Error {
    anyhow!("MPI_Comm_spawn needs a program that was started by mpirun")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_value_reads_back(value in "([ ;=a]|value=){0,12}") {
            prop_assert_eq!(&first_version_fields(&format!("cmd=put key=k value={value}"))["value"], &value);
            prop_assert_eq!(&second_version_fields(&(found(Some(value.clone())) + "rc=0;"))["value"], &value);
        }
    }
}
