//! The columns of accounting's tables, in their order there, and the part of a record that each holds.
//! Storing, listing and importing all go through these.

use std::{borrow::Cow, sync::LazyLock};

use crate::{
    accounting::{JobRecord, LocatedUsage, StepRecord},
    ids::{JobId, StepId, Uid},
    job::JobState,
    sheet::{Cell, Cells, Damaged},
    time::{Time, TimeLimit},
    usage::{Extreme, GpuUsage, Metric, Spread, StepUsage},
};

pub struct Column<R> {
    pub name: &'static str,
    pub get: fn(&R) -> Cell<'_>,
    pub set: fn(&mut R, Cell<'_>),
}

/// The columns that name one attempt of a job. They begin every table of jobs, steps and samples.
pub const KEY: [&str; 3] = ["id", "attempt", "origin"];

/// In the order of the names.
pub fn select<R>(table: &'static [Column<R>], names: &[impl AsRef<str>]) -> Result<Vec<&'static Column<R>>, Damaged> {
    names.iter().map(|name| table.iter().find(|column| column.name == name.as_ref()).ok_or(Damaged)).collect()
}

pub fn names<R>(table: &[Column<R>]) -> Vec<String> {
    table.iter().map(|column| column.name.into()).collect()
}

/// Reads jobs that are each followed by the number of their steps, and then those. One record is used for all, so
/// nothing is allocated; what no column names stays as `job` had it.
pub struct Unpacker {
    pub jobs: Vec<&'static Column<JobRecord>>,
    pub steps: Vec<&'static Column<StepRecord>>,
    pub spare: Vec<StepRecord>,
}

impl Unpacker {
    pub fn read(&mut self, cells: &mut Cells, job: &mut JobRecord) -> Result<(), Damaged> {
        for column in &self.jobs {
            (column.set)(job, cells.read()?);
        }
        let count = cells.read()?.count() as usize;
        if count > cells.0.len() {
            return Err(Damaged);
        }
        self.spare.extend(job.steps.drain(count.min(job.steps.len())..));
        job.steps.resize_with(count, || self.spare.pop().unwrap_or_default());
        for step in &mut job.steps {
            for column in &self.steps {
                (column.set)(step, cells.read()?);
            }
        }
        Ok(())
    }
}

trait Stored {
    fn cell(&self) -> Cell<'_>;
    fn set(&mut self, cell: Cell<'_>);
}

macro_rules! stored {
    ($($kind:ty: |$value:ident| $to:expr, |$cell:ident| $from:expr;)*) => {$(
        impl Stored for $kind {
            fn cell(&self) -> Cell<'_> {
                let $value = self;
                $to
            }

            fn set(&mut self, $cell: Cell<'_>) {
                *self = $from;
            }
        }
    )*};
}

const NAMED_STEPS: [(StepId, i64); 3] = [(StepId::Batch, -3), (StepId::Extern, -2), (StepId::Interactive, -1)];

/// It sorts as `sacct` lists steps.
pub fn step_number(step: StepId) -> i64 {
    match step {
        StepId::Number(number) => number.into(),
        // No other kind reaches accounting.
        _ => NAMED_STEPS.iter().find(|(named, _)| *named == step).map_or(i64::MIN, |(_, number)| *number),
    }
}

pub fn step_of(number: i64) -> StepId {
    NAMED_STEPS.iter().find(|(_, own)| *own == number).map_or(StepId::Number(number as u32), |(step, _)| *step)
}

stored! {
    u8: |value| Cell::Count((*value).into()), |cell| cell.count() as u8;
    u32: |value| Cell::Count((*value).into()), |cell| cell.count() as u32;
    u64: |value| Cell::Count(*value), |cell| cell.count();
    JobId: |value| Cell::Count(value.0), |cell| JobId(cell.count());
    Uid: |value| Cell::Count(value.0.into()), |cell| Uid(cell.count() as u32);
    Time: |value| Cell::Signed(value.0), |cell| Time(cell.signed());
    StepId: |value| Cell::Signed(step_number(*value)), |cell| step_of(cell.signed());
    JobState: |value| Cell::Text(value.name().into()), |cell| JobState::from_name(cell.text()).unwrap_or(JobState::Failed);
    TimeLimit: |value| Cell::Signed(value.seconds().map_or(-1, |seconds| seconds.try_into().unwrap_or(i64::MAX))),
        |cell| cell.signed().try_into().map_or(TimeLimit::Unlimited, TimeLimit::Seconds);
    Vec<GpuUsage>: |value| Some(value).filter(|gpus| !gpus.is_empty()).and_then(|gpus| serde_json::to_string(gpus).ok()).map_or(Cell::Null, |list| Cell::Text(list.into())),
        |cell| if cell == Cell::Null { Vec::new() } else { serde_json::from_str(cell.text()).unwrap_or_default() };
}

impl Stored for String {
    fn cell(&self) -> Cell<'_> {
        Cell::Text(self.into())
    }

    fn set(&mut self, cell: Cell<'_>) {
        self.clear();
        self.push_str(cell.text());
    }
}

impl<T: Stored + Default> Stored for Option<T> {
    fn cell(&self) -> Cell<'_> {
        self.as_ref().map_or(Cell::Null, T::cell)
    }

    fn set(&mut self, cell: Cell<'_>) {
        match cell {
            Cell::Null => *self = None,
            cell => self.get_or_insert_default().set(cell),
        }
    }
}

macro_rules! field {
    ($name:expr, $($path:tt)+) => {
        Column { name: $name, get: |record| Stored::cell(&record.$($path)+), set: |record, cell| Stored::set(&mut record.$($path)+, cell) }
    };
}

/// One of a step's usage. `measured_tasks` comes before these, and says whether it has any.
macro_rules! measured {
    ($name:expr, $($path:tt)+) => {
        Column {
            name: $name,
            get: |step| Stored::cell(&located(step).$($path)+),
            set: |step, cell| step.usage.iter_mut().for_each(|located| Stored::set(&mut located.$($path)+, cell.clone())),
        }
    };
}

/// A table whose first columns are these, then those of a [`crate::accounting::Run`], then the rest.
macro_rules! around_run {
    ([$($before:expr),* $(,)?] [$($after:expr),* $(,)?]) => {&[
        $($before,)*
        field!("name", run.name),
        field!("state", run.state),
        field!("cancelled_by", run.cancelled_by),
        field!("exit_code", run.exit.code),
        field!("exit_signal", run.exit.signal),
        field!("started", run.started),
        field!("ended", run.ended),
        field!("node_list", run.node_list),
        field!("nodes", run.nodes),
        field!("cpus", run.cpus),
        field!("memory_mb", run.memory_mb),
        field!("gpus", run.gpus),
        field!("gres", run.gres),
        field!("submit_line", run.submit_line),
        field!("suspended_since", run.pauses.since),
        field!("suspended_us", run.pauses.total_us),
        $($after,)*
    ]};
}

fn located(step: &StepRecord) -> &LocatedUsage {
    static UNMEASURED: LazyLock<LocatedUsage> = LazyLock::new(LocatedUsage::default);
    step.usage.as_deref().unwrap_or(&UNMEASURED)
}

fn set_measured(step: &mut StepRecord, tasks: Cell<'_>) {
    match tasks.count() as u32 {
        0 => step.usage = None,
        tasks => step.usage.get_or_insert_default().usage.tasks = tasks,
    }
}

/// For each metric, its highest and its lowest value, each with its task and node.
type Extremes<'a> = [[(u64, u32, Cow<'a, str>); 2]; Metric::ALL.len()];

fn extremes(step: &StepRecord) -> Cell<'_> {
    let Some(LocatedUsage { usage, nodes }) = step.usage.as_deref() else { return Cell::Null };
    let all: Extremes = std::array::from_fn(|place| {
        let (Spread { max, min, .. }, (max_node, min_node)) = (usage.spreads[place], &nodes[place]);
        [(max.0, max.1, max_node.into()), (min.0, min.1, min_node.into())]
    });
    serde_json::to_string(&all).map_or(Cell::Null, |list| Cell::Text(list.into()))
}

fn set_extremes(step: &mut StepRecord, cell: Cell<'_>) {
    let Some(LocatedUsage { usage, nodes }) = step.usage.as_deref_mut() else { return };
    let all: Extremes = serde_json::from_str(cell.text()).unwrap_or_default();
    for ((spread, nodes), [max, min]) in usage.spreads.iter_mut().zip(nodes).zip(all) {
        (spread.max, spread.min) = (Extreme(max.0, max.1), Extreme(min.0, min.1));
        *nodes = (max.2.into(), min.2.into());
    }
}

fn gpu_busy_us(usage: &StepUsage) -> u64 {
    usage.gpus.iter().map(|gpu| gpu.busy_us).sum()
}

pub static JOBS: &[Column<JobRecord>] = around_run!(
    [field!("id", id), field!("attempt", attempt), field!("origin", origin), field!("family", family), field!("array_id", array_id)]
    [
        field!("uid", uid),
        field!("gid", gid),
        field!("user_name", user),
        field!("group_name", group),
        field!("account", account),
        field!("partition_name", partition),
        field!("submitted", submitted),
        field!("eligible", eligible),
        field!("time_limit", time_limit),
        field!("priority", priority),
        field!("qos", qos),
        field!("reservation", reservation),
        field!("licenses", licenses),
        field!("billing", billing),
        field!("requested_billing", requested_billing),
        field!("derived_exit_code", derived_exit.code),
        field!("derived_exit_signal", derived_exit.signal),
        field!("requested_nodes", requested_nodes),
        field!("requested_cpus", requested_cpus),
        field!("requested_memory_mb", requested_memory_mb),
        field!("requested_gres", requested_gres),
        field!("constraints", constraints),
        field!("comment", comment),
        field!("admin_comment", admin_comment),
        field!("extra", extra),
        field!("exclusive", exclusive),
        field!("launch_error", launch_error),
        field!("wckey", wckey),
        field!("work_dir", work_dir),
        field!("input", input),
        field!("output", output),
        field!("error", error),
        field!("used_cpu_us", used.cpu_us),
        field!("used_memory_bytes", used.memory_bytes),
        field!("used_gpu_us", used.gpu_us),
        field!("used_joules", used.joules),
    ]
);

/// They follow those of [`KEY`].
pub static STEPS: &[Column<StepRecord>] = around_run!(
    [field!("step", id), field!("tasks", tasks)]
    [
        Column { name: "measured_tasks", get: |step| located(step).usage.tasks.cell(), set: set_measured },
        measured!("system_us", usage.system_us),
        measured!("cpu_khz_total", usage.cpu_khz),
        measured!("energy_joules", usage.energy_joules),
        // These two are for those who write SQL.
        Column { name: "gpu_joules", get: |step| located(step).usage.gpu_joules().map_or(Cell::Null, Cell::Count), set: |_, _| {} },
        Column { name: "gpu_busy_us", get: |step| Cell::Count(gpu_busy_us(&located(step).usage)), set: |_, _| {} },
        measured!("gpu_usage", usage.gpus),
        Column { name: "extremes", get: extremes, set: set_extremes },
        measured!("rss_bytes_max", usage.spreads[Metric::Rss as usize].max.0),
        measured!("cpu_us_total", usage.spreads[Metric::Cpu as usize].total),
        measured!("rss_bytes_total", usage.spreads[Metric::Rss as usize].total),
        measured!("virtual_bytes_total", usage.spreads[Metric::Virtual as usize].total),
        measured!("pages_total", usage.spreads[Metric::Pages as usize].total),
        measured!("read_bytes_total", usage.spreads[Metric::Read as usize].total),
        measured!("written_bytes_total", usage.spreads[Metric::Written as usize].total),
        measured!("gpu_bytes_total", usage.spreads[Metric::GpuMemory as usize].total),
        measured!("gpu_percent_total", usage.spreads[Metric::GpuUtilization as usize].total),
    ]
);
