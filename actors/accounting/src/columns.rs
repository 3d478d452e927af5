//! Records to rows and back, in the tables' order of columns.

use duckdb::{
    Result, Row,
    types::{FromSql, ToSqlOutput, Value, ValueRef},
};
use muster_schemas::{
    accounting::{JobRecord, LocatedUsage, Run, StepRecord},
    ids::{JobId, StepId, StepKey, Uid},
    job::{Exit, JobState},
    time::{Pauses, Time, TimeLimit},
    usage::{Extreme, HistoryPoint, Spread, StepUsage},
};

const UNLIMITED: i64 = -1;
const BATCH: i64 = -1;

pub type Values<'a> = Vec<ToSqlOutput<'a>>;

/// A value that goes into a row without being copied.
trait Column<'a> {
    fn value(self) -> ValueRef<'a>;
}

macro_rules! columns {
    ($($kind:ty => $wrap:expr;)*) => {$(
        impl<'a> Column<'a> for $kind {
            fn value(self) -> ValueRef<'a> {
                $wrap(self)
            }
        }
    )*};
}

columns! {
    u8 => ValueRef::UTinyInt;
    u32 => ValueRef::UInt;
    u64 => ValueRef::UBigInt;
    i64 => ValueRef::BigInt;
    f32 => ValueRef::Float;
    Time => |time: Time| ValueRef::BigInt(time.0);
    &'a str => |text: &'a str| ValueRef::Text(text.as_bytes());
    &'a String => |text: &'a String| ValueRef::Text(text.as_bytes());
}

impl<'a, T: Column<'a>> Column<'a> for Option<T> {
    fn value(self) -> ValueRef<'a> {
        self.map_or(ValueRef::Null, T::value)
    }
}

macro_rules! put {
    ($row:ident: $($value:expr),* $(,)?) => {
        $row.extend([$(ToSqlOutput::Borrowed($value.value())),*])
    };
}

pub fn step_number(step: StepId) -> i64 {
    match step {
        StepId::Number(number) => number.into(),
        // No other kind reaches accounting.
        _ => BATCH,
    }
}

fn put_run<'a>(row: &mut Values<'a>, run: &'a Run) {
    put!(row: &run.name, run.state.name(), run.cancelled_by.map(|uid| uid.0), run.exit.code, run.exit.signal);
    put!(row: run.started, run.ended, &run.node_list, run.nodes, run.cpus, run.memory_mb, run.gpus, &run.gres);
    put!(row: &run.submit_line, run.pauses.since, run.pauses.total_us);
}

pub fn of_job(job: &JobRecord) -> Values<'_> {
    let mut row = Vec::with_capacity(40);
    put!(row: job.id.0, job.attempt, job.family.0, &job.array_id);
    put_run(&mut row, &job.run);
    put!(row: job.uid.0, job.gid, &job.user, &job.group, &job.account, &job.partition, job.submitted, job.eligible);
    put!(row: job.time_limit.map(|limit| limit.seconds().map_or(UNLIMITED, |seconds| seconds as i64)), job.priority);
    put!(row: &job.qos, &job.reservation, &job.licenses, job.billing, job.requested_billing);
    put!(row: job.derived_exit.code, job.derived_exit.signal, job.requested_nodes, job.requested_cpus, job.requested_memory_mb);
    put!(row: &job.requested_gres, &job.constraints, &job.comment, &job.admin_comment, &job.extra, &job.exclusive);
    put!(row: &job.launch_error, &job.wckey, &job.work_dir, &job.input, &job.output, &job.error);
    row
}

pub fn of_step<'a>(key: StepKey, step: &'a StepRecord, unmeasured: &'a LocatedUsage) -> Values<'a> {
    let mut row = Vec::with_capacity(64);
    put!(row: key.job.0, key.attempt, step_number(key.step), step.tasks);
    put_run(&mut row, &step.run);
    let LocatedUsage { usage, nodes } = step.usage.as_deref().unwrap_or(unmeasured);
    put!(row: usage.tasks, usage.system_us, usage.cpu_khz, usage.energy_joules);
    put!(row: usage.gpu_joules(), usage.gpus.iter().map(|gpu| gpu.busy_us).sum::<u64>());
    let each_gpu = Some(&usage.gpus).filter(|gpus| !gpus.is_empty()).and_then(|gpus| serde_json::to_string(gpus).ok());
    row.push(ToSqlOutput::Owned(each_gpu.map_or(Value::Null, Value::Text)));
    for (spread, (max_node, min_node)) in usage.spreads.iter().zip(nodes) {
        put!(row: spread.total, spread.max.0, spread.max.1, max_node, spread.min.0, spread.min.1, min_node);
    }
    row
}

pub fn of_point<'a>(key: StepKey, node: &'a str, point: &HistoryPoint) -> Values<'a> {
    let mut row = Vec::with_capacity(10);
    put!(row: key.job.0, key.attempt, step_number(key.step), node, point.until, point.cpu_us, point.peak_cpus);
    put!(row: point.peak_rss_bytes, point.read_bytes, point.written_bytes);
    put!(row: point.gpu_us, point.peak_gpu_bytes, point.gpu_millijoules, point.peak_gpu_mhz);
    row
}

/// Reads a row from left to right.
pub struct Reader<'a>(pub &'a Row<'a>, pub usize);

impl Reader<'_> {
    fn next<T: FromSql>(&mut self) -> Result<T> {
        self.1 += 1;
        self.0.get(self.1 - 1)
    }

    fn time(&mut self) -> Result<Option<Time>> {
        Ok(self.next::<Option<i64>>()?.map(Time))
    }

    fn exit(&mut self) -> Result<Exit> {
        Ok(Exit { code: self.next()?, signal: self.next()? })
    }

    fn run(&mut self) -> Result<Run> {
        Ok(Run {
            name: self.next()?,
            state: JobState::from_name(&self.next::<String>()?).unwrap_or(JobState::Failed),
            cancelled_by: self.next::<Option<u32>>()?.map(Uid),
            exit: self.exit()?,
            started: self.time()?,
            ended: self.time()?,
            node_list: self.next()?,
            nodes: self.next()?,
            cpus: self.next()?,
            memory_mb: self.next()?,
            gpus: self.next()?,
            gres: self.next()?,
            submit_line: self.next()?,
            pauses: Pauses { since: self.time()?, total_us: self.next()? },
        })
    }

    pub fn job(&mut self) -> Result<JobRecord> {
        Ok(JobRecord {
            id: JobId(self.next()?),
            attempt: self.next()?,
            family: JobId(self.next()?),
            array_id: self.next()?,
            run: self.run()?,
            uid: Uid(self.next()?),
            gid: self.next()?,
            user: self.next()?,
            group: self.next()?,
            account: self.next()?,
            partition: self.next()?,
            submitted: Time(self.next()?),
            eligible: self.time()?,
            time_limit: self
                .next::<Option<i64>>()?
                .map(|seconds| seconds.try_into().map_or(TimeLimit::Unlimited, TimeLimit::Seconds)),
            priority: self.next()?,
            qos: self.next()?,
            reservation: self.next()?,
            licenses: self.next()?,
            billing: self.next()?,
            requested_billing: self.next()?,
            derived_exit: self.exit()?,
            requested_nodes: self.next()?,
            requested_cpus: self.next()?,
            requested_memory_mb: self.next()?,
            requested_gres: self.next()?,
            constraints: self.next()?,
            comment: self.next()?,
            admin_comment: self.next()?,
            extra: self.next()?,
            exclusive: self.next()?,
            launch_error: self.next()?,
            wckey: self.next()?,
            work_dir: self.next()?,
            input: self.next()?,
            output: self.next()?,
            error: self.next()?,
            steps: Vec::new(),
        })
    }

    /// With the id and attempt of its job.
    pub fn step(&mut self, with_usage: bool) -> Result<((JobId, u32), StepRecord)> {
        let job = (JobId(self.next()?), self.next()?);
        let id = self.next::<i64>()?.try_into().map_or(StepId::Batch, StepId::Number);
        let (tasks, run) = (self.next()?, self.run()?);
        let usage = with_usage.then(|| self.usage()).transpose()?.filter(|located| located.usage.tasks > 0);
        Ok((job, StepRecord { id, run, tasks, usage }))
    }

    fn usage(&mut self) -> Result<Box<LocatedUsage>> {
        let (tasks, system_us, cpu_khz, energy_joules) = (self.next()?, self.next()?, self.next()?, self.next()?);
        // The two sums are for those who write SQL.
        self.1 += 2;
        let gpus = self.next::<Option<String>>()?.and_then(|list| serde_json::from_str(&list).ok()).unwrap_or_default();
        let usage = StepUsage { tasks, system_us, cpu_khz, energy_joules, gpus, ..StepUsage::default() };
        let mut located = Box::new(LocatedUsage { usage, ..LocatedUsage::default() });
        for (spread, nodes) in located.usage.spreads.iter_mut().zip(&mut located.nodes) {
            let total = self.next()?;
            let (max, max_node) = (Extreme(self.next()?, self.next()?), self.next()?);
            let (min, min_node) = (Extreme(self.next()?, self.next()?), self.next()?);
            (*spread, *nodes) = (Spread { max, min, total }, (max_node, min_node));
        }
        Ok(located)
    }
}
