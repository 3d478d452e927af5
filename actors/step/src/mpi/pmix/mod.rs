//! PMIx, through the node's libpmix. The library serves this part's ranks, and asks us for what other parts know.
//!
//! The tasks were given the keeper's port before the library could choose its own, so their connections are passed on.

mod abi;
mod host;

use std::{
    ffi::CStr,
    io,
    net::{Shutdown, SocketAddr, TcpStream},
    ptr,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

pub use abi::NOT_FOUND;
use abi::{Infos, Item, Library, Proc};
use anyhow::{Context, Result, bail};
pub use host::Fetched;
use itertools::Itertools;
use muster_schemas::environment::Variables;
use nix::unistd;
use tempfile::TempDir;

use super::{
    server::Events,
    world::{Charter, World},
};

/// A client looks for the name of the newest protocol that it knows.
const ADDRESS_VARIABLES: [&str; 5] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21", "PMIX_SERVER_URI2"];
const SERVER_NAMESPACE: &str = "muster-server";
/// The other stores need files that the tasks would have to be told of at their start.
const STORE: &str = "hash";

struct Running {
    library: Library,
    namespace: String,
    events: Events,
    scratch: TempDir,
    is_finished: Mutex<bool>,
}

/// The library's callbacks carry no context.
static RUNNING: OnceLock<Running> = OnceLock::new();

pub fn version() -> Result<String> {
    Ok(Library::load()?.version)
}

/// Sets the variables that the tasks share, and returns those that lack only the port.
pub fn describe(charter: &Charter, version: &str, variables: &mut Variables) -> Vec<String> {
    variables.set("PMIX_NAMESPACE", &charter.name);
    variables.set("PMIX_HOSTNAME", charter.own_host());
    variables.set("PMIX_VERSION", version);
    variables.set("PMIX_SECURITY_MODE", "native");
    variables.set("PMIX_GDS_MODULE", STORE);
    ADDRESS_VARIABLES.map(|name| format!("{name}={SERVER_NAMESPACE}.0;tcp4://127.0.0.1:")).into()
}

/// The library is loaded when it is first needed, which it never is by a PMI program.
fn started(world: &World, charter: &Charter, events: &Events) -> Result<(&'static Running, SocketAddr)> {
    static ADDRESS: OnceLock<Result<SocketAddr>> = OnceLock::new();
    match ADDRESS.get_or_init(|| start(world, &charter.hosts(), events)) {
        Ok(address) => Ok((RUNNING.get().context("libpmix has not started")?, *address)),
        Err(problem) => bail!("{problem:#}"),
    }
}

/// Passes a rank's connection on.
pub fn serve(rank: TcpStream, world: &World, charter: &Charter, events: &Events) -> Result<()> {
    let (_, address) = started(world, charter, events)?;
    join(rank, TcpStream::connect(address)?, world.size() == 1, events).context("cannot serve PMIx")
}

fn join(rank: TcpStream, library: TcpStream, is_alone: bool, events: &Events) -> Result<()> {
    let pass_on = |mut from: &TcpStream, mut to: &TcpStream| {
        // Either end learns of the other's failure by being hung up on.
        let _ = to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to));
        let _ = to.shutdown(Shutdown::Write);
    };
    let ends = Arc::new((rank, library));
    let same = ends.clone();
    events.spawn(move |_| {
        pass_on(&same.0, &same.1);
        Ok(())
    })?;
    pass_on(&ends.1, &ends.0);
    if is_alone { expect_again() } else { Ok(()) }
}

/// The library counts a rank out for good once it has crashed, and the next program of a lone task, such as a shell,
/// would wait for ever.
fn expect_again() -> Result<()> {
    let Some(Running { library, namespace, is_finished, .. }) = RUNNING.get() else { return Ok(()) };
    let (rank, facts) = (Proc::new(namespace, 0), Infos::of([("pmix.reg.nodata", Item::Flag(true))]));
    let is_finished = is_finished.lock().unwrap_or_else(PoisonError::into_inner);
    if *is_finished {
        return Ok(());
    }
    // SAFETY: with no callback, the call has finished with its arguments when it returns.
    let status =
        unsafe { (library.register_namespace)(rank.namespace(), 1, facts.items.as_ptr(), 1, None, ptr::null_mut()) };
    library.check("register the step again", status)
}

fn start(world: &World, hosts: &[String], events: &Events) -> Result<SocketAddr> {
    let scratch = tempfile::Builder::new().prefix("muster-pmix-").tempdir().context("cannot make PMIx's directory")?;
    let running = Running {
        library: Library::load()?,
        namespace: world.name.clone(),
        events: events.clone(),
        scratch,
        is_finished: Mutex::new(false),
    };
    let Running { library, namespace, scratch, .. } = RUNNING.get_or_init(|| running);
    let directory = scratch.path().display().to_string();
    let settings = Infos::of([
        ("pmix.srv.nspace", Item::Text(SERVER_NAMESPACE.into())),
        ("pmix.srv.rank", Item::Rank(0)),
        ("pmix.srvr.tmpdir", Item::Text(directory.clone())),
        ("pmix.sys.tmpdir", Item::Text(directory.clone())),
        ("pmix.hname", Item::Text(hosts[world.own].clone())),
        ("pmix.gds.mod", Item::Text(STORE.into())),
    ]);
    let (facts, ranks) = (facts(world, hosts, &directory), world.own_ranks());
    let (first, nothing, mut variables) = (Proc::new(namespace, ranks[0]), ptr::null_mut(), ptr::null());
    // SAFETY: with no callback, each call has finished with its arguments when it returns. The last gives a list of
    // strings that a null pointer ends.
    let variables = unsafe {
        library.check("start", (library.init)(&host::MODULE, settings.items.as_ptr(), settings.items.len()))?;
        let (items, count) = (facts.items.as_ptr(), facts.items.len());
        let status = (library.register_namespace)(first.namespace(), ranks.len() as _, items, count, None, nothing);
        library.check("register the step", status)?;
        for rank in ranks {
            let (rank, uid, gid) = (Proc::new(namespace, *rank), unistd::geteuid().into(), unistd::getegid().into());
            library.check("register a rank", (library.register_client)(&rank, uid, gid, nothing, None, nothing))?;
        }
        library.check("describe itself", (library.setup_fork)(&first, &mut variables))?;
        let entries = (0..).map(|place| *variables.add(place)).take_while(|entry| !entry.is_null());
        entries.map(|entry| CStr::from_ptr(entry).to_string_lossy()).collect_vec()
    };
    let address = variables.iter().find_map(|entry| entry.strip_prefix("PMIX_SERVER_URI")?.split_once("tcp4://"));
    Ok(address.context("libpmix does not listen on TCP")?.1.parse()?)
}

/// What ranks may ask about their world. The library works out the rest from the two maps.
fn facts(world: &World, hosts: &[String], directory: &str) -> Infos {
    let (size, own) = (world.size(), world.own_ranks());
    let of_world = [
        ("pmix.jobid", Item::Text(world.name.clone())),
        ("pmix.univ.size", Item::Long(size)),
        ("pmix.job.size", Item::Long(size)),
        ("pmix.max.size", Item::Long(size)),
        ("pmix.job.napps", Item::Long(1)),
        ("pmix.nmap", Item::Text(hosts.join(","))),
        ("pmix.pmap", Item::Text(world.parts.iter().map(|part| part.ranks.iter().join(",")).join(";"))),
        ("pmix.lpeers", Item::Text(own.iter().join(","))),
        ("pmix.local.size", Item::Long(own.len() as u32)),
        ("pmix.node.size", Item::Long(own.len() as u32)),
        ("pmix.lldr", Item::Rank(own[0])),
        ("pmix.tmpdir", Item::Text(directory.into())),
        ("pmix.nsdir", Item::Text(directory.into())),
        ("pmix.tdir.rmclean", Item::Flag(true)),
    ];
    let ranks = world.parts.iter().enumerate().flat_map(|(node, part)| {
        part.ranks.iter().enumerate().map(move |(local, rank)| {
            let of_rank = [
                ("pmix.rank", Item::Rank(*rank)),
                ("pmix.grank", Item::Rank(*rank)),
                ("pmix.apprank", Item::Rank(*rank)),
                ("pmix.appnum", Item::Long(0)),
                ("pmix.lrank", Item::Short(local as u16)),
                ("pmix.nrank", Item::Short(local as u16)),
                ("pmix.nodeid", Item::Long(node as u32)),
                ("pmix.hname", Item::Text(hosts[node].clone())),
            ];
            ("pmix.pdata", Item::List(Infos::of(of_rank)))
        })
    });
    Infos::of(of_world.into_iter().chain(ranks))
}

/// Has the library say what one of this part's ranks has told it, once it has.
pub fn fetch(rank: u32, world: &World, charter: &Charter, events: &Events, fetched: Fetched) -> Result<()> {
    host::ask(started(world, charter, events)?.0, rank, fetched)
}

/// Removes the files of the library and of the ranks.
pub fn finish() {
    if let Some(Running { library, namespace, scratch, is_finished, .. }) = RUNNING.get() {
        *is_finished.lock().unwrap_or_else(PoisonError::into_inner) = true;
        // SAFETY: nothing calls the library after this.
        unsafe {
            (library.deregister_namespace)(Proc::new(namespace, 0).namespace(), None, ptr::null_mut());
            (library.finalize)();
        }
        let _ = std::fs::remove_dir_all(scratch);
    }
}
