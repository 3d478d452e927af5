//! `sbcast`: copies a file to a job's nodes. A helper step receives it there, as the job's user.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs::{File, FileTimes, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, hint, optional, put, value},
    say,
};
use muster_bus::client::Client;
use muster_schemas::{
    api::scheduler::{Abandon, ListNodes, StartStep},
    codec,
    ids::{Name, Selector, StepId},
    job::Job,
    request::NodeRange,
    step::{Context as TaskContext, StepRequest, StepSpec, Stream, Streams},
    text::{self, pattern},
};
use serde::{Deserialize, Serialize};

use super::{
    libraries::{self, Libraries},
    srun::{follow, input, output::Printer},
    submit, values,
};

/// The first argument of the process that receives the file.
const RECEIVE: &str = "--receive-broadcast";

#[derive(Default)]
pub(super) struct Options {
    job: Option<Selector>,
    nodes: Vec<Name>,
    libraries: Libraries,
    force: bool,
    preserve: bool,
    verbose: bool,
}

impl Options {
    pub fn forced(libraries: Libraries) -> Self {
        Self { libraries, force: true, ..Self::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct Delivery {
    /// `%n` stands for the node's name.
    path: String,
    size: u64,
    mode: u32,
    /// When it was last read and written.
    times: Option<(SystemTime, SystemTime)>,
    force: bool,
    makes_directory: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    optional("C,compress", "library", "a hint, with no effect").does(hint),
    value("exclude", "directories", "with --send-libs, leave out the libraries here; or NONE").from(&["SBCAST_EXCLUDE"])
        .does(|o, v| put(&mut o.libraries.excluded, v.to_owned())),
    flag("f,force", "replace a file that exists").from(&["SBCAST_FORCE"])
        .does(|o, _| put(&mut o.force, true)),
    value("j,jobid", "job[+offset][.step]", "the job, or the step whose nodes get it").from(&["SLURM_JOB_ID"])
        .does(|o, v| put(&mut o.job, v.parse::<Selector>()?)),
    value("w,nodelist", "hosts", "only these of the job's nodes")
        .does(|o, v| put(&mut o.nodes, values::hosts(v)?)),
    flag("p,preserve", "keep the file's times as well as its mode").from(&["SBCAST_PRESERVE"])
        .does(|o, _| put(&mut o.preserve, true)),
    optional("send-libs", "yes|no", "copy the program's shared libraries too, into DEST_libs").from(&["SBCAST_SEND_LIBS"])
        .does(|o, v| put(&mut o.libraries.are_sent, submit::grammar::yes_or_no(v)?)),
    value("s,size", "bytes", "a hint, with no effect").does(hint),
    value("t,timeout", "seconds", "a hint, with no effect").does(hint),
    value("F,treewidth", "n", "a hint, with no effect").or(&["fanout"]).does(hint),
    flag("v,verbose", "say what is done")
        .does(|o, _| put(&mut o.verbose, true)),
];

pub(super) static SBCAST: Command<Options> = Command::new("sbcast", "SOURCE DEST", TABLE, "Z,no-allocation");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    if let [first, delivery] = &arguments[..]
        && first == RECEIVE
    {
        return receive(serde_json::from_slice(delivery.as_encoded_bytes())?);
    }
    let (mut options, operands) = SBCAST.read(arguments)?;
    let [source, destination] = &operands[..] else { bail!("Need two file names, have {} names", operands.len()) };
    let selector = options
        .job
        .clone()
        .context("Need a job id to run this command.  Run from within a Slurm job or use the --jobid option.")?;
    let mut client = locate::connect()?;
    let listing = muster::sites::steps_of(&mut client, &selector)?;
    locate::aim_like(&client);
    // Inside an array, its id is that of one task.
    let jobs: Vec<Job> = listing
        .jobs
        .0
        .into_iter()
        .filter(|job| selector.tasks.is_some() || job.leader() == selector.job || job.id == selector.job)
        .collect();
    ensure!(!jobs.is_empty(), "Slurm JobId={selector} lookup error: Invalid job id specified");
    if let Some(id) = selector.step {
        let shares = listing.steps.iter().filter(|step| step.key.step == id).flat_map(|step| &step.shares);
        options.nodes = shares.map(|share| share.node.clone()).collect();
        ensure!(!options.nodes.is_empty(), "step {selector} is not running");
    }
    send(&mut client, &jobs, Path::new(source), destination, &options)
}

/// Returns the exit code of the node that fared worst.
pub(super) fn send(
    client: &mut Client,
    jobs: &[Job],
    source: &Path,
    destination: &str,
    options: &Options,
) -> Result<u8> {
    let name = source.file_name().filter(|_| destination.ends_with('/')).unwrap_or_default();
    let step = options.job.as_ref().and_then(|job| job.step).unwrap_or(StepId::Batch);
    let values = pattern::Values { node: "%n", ..jobs[0].pattern_values(step) };
    let path = pattern::expand(&destination.replace("%n", "%N"), values) + &name.to_string_lossy();
    let code = send_file(client, jobs, source, (&path, false), options)?;
    options.libraries.of(source)?.iter().try_fold(code, |code, library| {
        let path = format!("{}/{}", libraries::directory(&path), library.file_name().unwrap_or_default().display());
        if code > 0 { Ok(code) } else { send_file(client, jobs, library, (&path, true), options) }
    })
}

fn send_file(
    client: &mut Client,
    jobs: &[Job],
    source: &Path,
    (path, makes_directory): (&str, bool),
    options: &Options,
) -> Result<u8> {
    let file = File::open(source).with_context(|| format!("Can't open `{}`", source.display()))?;
    let facts = file.metadata()?;
    ensure!(facts.is_file(), "`{}` is not a regular file", source.display());
    let delivery = Delivery {
        path: std::path::absolute(path)?.to_string_lossy().into(),
        size: facts.len(),
        mode: facts.permissions().mode() & 0o777,
        times: options.preserve.then(|| anyhow::Ok((facts.accessed()?, facts.modified()?))).transpose()?,
        force: options.force,
        makes_directory,
    };
    let is_ours = |node: &Name| jobs.iter().flat_map(|job| &job.shares).any(|share| share.node == *node);
    if let Some(outside) = options.nodes.iter().find(|node| !is_ours(node)) {
        bail!("{outside} is not one of the job's nodes");
    }
    // Nodes that share a host would write the same file.
    let (mut wanted, mut places) = (client.call(&ListNodes::default())?.nodes, HashSet::new());
    wanted.retain(|node| {
        let (name, host) = (&node.config.name, node.status.inventory.as_ref().map(|inventory| inventory.host.clone()));
        is_ours(name)
            && (options.nodes.is_empty() || options.nodes.contains(name))
            && places.insert((host, delivery.path.replace("%n", name)))
    });
    let command = [
        locate::cluster().commands().join("sbcast").display().to_string(),
        RECEIVE.into(),
        serde_json::to_string(&delivery)?,
    ];
    let spec = |job: &Job| {
        let required: Vec<Name> = wanted
            .extract_if(.., |node| job.shares.iter().any(|share| share.node == node.config.name))
            .map(|node| node.config.name)
            .collect();
        let count = required.len() as u32;
        let request = StepRequest {
            tasks: Some(count),
            nodes: Some(NodeRange { min: count, max: count }),
            required,
            overlap: true,
            overcommit: true,
            ..StepRequest::default()
        };
        let streams = Streams { input: Stream::Client, output: Stream::Client, ..Streams::default() };
        let spec = StepSpec {
            request,
            command: command.clone().map(Into::into).into(),
            work_dir: "/".into(),
            streams,
            ..StepSpec::default()
        };
        (count > 0).then_some(((job.id.0 - jobs[0].id.0) as u32, spec))
    };
    let specs: Vec<_> = jobs.iter().filter_map(spec).collect();
    ensure!(!specs.is_empty(), "job {} is not running", jobs[0].id);
    let context = codec::encode(&TaskContext::default());
    let start = StartStep {
        job: jobs[0].id,
        token: submit::new_token()?,
        specs,
        contexts: vec![context],
        immediate: true,
        is_helper: true,
    };
    if !client.has_will() {
        client.leave_will(Some(&Abandon { token: start.token }));
    }
    let steps = client.wait(&start).with_context(|| format!("Slurm JobId={} lookup error", start.job))?.steps;
    input::forward(&steps, file.take(delivery.size));
    let conduct = follow::Conduct { quiet: true, hides_exits: true, ..follow::Conduct::default() };
    let exit = follow::until_ended(client, conduct, &steps, Printer::plain(None, true)?)?;
    if options.verbose && exit.is_success() {
        say!("sbcast: sent {} bytes to {}", delivery.size, delivery.path);
    }
    Ok(exit.status())
}

/// The file appears whole, or not at all.
fn receive(delivery: Delivery) -> Result<u8> {
    let node = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let path = delivery.path.replace("%n", &node);
    let store = || {
        if !delivery.force && std::fs::exists(&path)? {
            return Err(nix::errno::Errno::EEXIST.into());
        }
        let directory = Path::new(&path).parent().unwrap_or("/".as_ref());
        if delivery.makes_directory {
            std::fs::create_dir_all(directory)?;
        }
        std::fs::metadata(directory)?;
        let mut partial = tempfile::Builder::new().prefix(".sbcast").tempfile_in(directory)?;
        if std::io::copy(&mut std::io::stdin(), partial.as_file_mut())? != delivery.size {
            return Err(std::io::Error::other("the file was cut short"));
        }
        partial.as_file().set_permissions(Permissions::from_mode(delivery.mode))?;
        if let Some((accessed, modified)) = delivery.times {
            partial.as_file().set_times(FileTimes::new().set_accessed(accessed).set_modified(modified))?;
        }
        Ok(partial.persist(&path).map(|_| 0)?)
    };
    store().map_err(|error: std::io::Error| {
        let cause = text::without_error_numbers(&error.to_string());
        verbatim(
            error.raw_os_error().map_or(1, |code| code as u8),
            format!("sbcast: error: REQUEST_FILE_BCAST({node}): {cause}: {path}"),
        )
    })
}
