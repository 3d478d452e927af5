//! Which of accounting's columns each of `sacct`'s fields reads. A field that is not listed gets them all.

use muster_schemas::columns::{self, JOBS, STEPS};

const TIMES: &str = "started ended suspended_since suspended_us";

/// Fields, and the columns that they read in a job's row or a step's, in whichever table has them.
#[rustfmt::skip]
const READS: &[(&str, &[&str])] = &[
    ("JobID JobIDRaw Cluster Reason", &[]),
    ("Account", &["account"]),
    ("AllocCPUS NCPUS", &["cpus"]),
    ("AllocNodes", &["nodes"]),
    ("AllocTRES", &["nodes cpus memory_mb gres billing licenses"]),
    ("Comment", &["comment"]),
    ("CPUTime CPUTimeRAW", &["cpus", TIMES]),
    ("Elapsed ElapsedRaw Suspended", &[TIMES]),
    ("Eligible", &["eligible started"]),
    ("End Start", &["started ended"]),
    ("ExitCode", &["exit_code exit_signal"]),
    ("GID Group", &["gid group_name"]),
    ("JobName", &["name"]),
    ("MaxRSS AveRSS", &["measured_tasks rss_bytes_max rss_bytes_total"]),
    ("NNodes ReqNodes", &["nodes requested_nodes"]),
    ("NodeList", &["nodes node_list"]),
    ("NTasks", &["tasks"]),
    ("Partition", &["partition_name"]),
    ("Planned", &["eligible started ended"]),
    ("Priority", &["priority"]),
    ("QOS", &["qos"]),
    ("ReqCPUS", &["requested_cpus cpus"]),
    ("ReqMem", &["requested_memory_mb"]),
    ("ReqTRES", &["requested_billing requested_cpus requested_memory_mb requested_nodes requested_gres licenses"]),
    ("State", &["state cancelled_by"]),
    ("Submit", &["submitted started"]),
    ("Timelimit TimelimitRaw", &["time_limit"]),
    ("TotalCPU UserCPU SystemCPU", &["measured_tasks cpu_us_total system_us used_cpu_us"]),
    ("UID", &["uid"]),
    ("User", &["user_name"]),
    ("WCKey", &["wckey"]),
    ("WorkDir", &["work_dir"]),
];

/// The columns of jobs, and those of steps. With no fields, all of them.
pub fn read_by<'a>(fields: Option<impl Iterator<Item = &'a str>>, with_usage: bool) -> (Vec<String>, Vec<String>) {
    let reads = |field: &str| READS.iter().find(|(names, _)| names.split(' ').any(|name| name == field));
    let read: Option<Vec<_>> = fields.and_then(|fields| fields.map(reads).collect());
    let is_read = |name: &String| {
        let lists = read.iter().flatten().flat_map(|(_, lists)| *lists).chain(&["id family array_id step"]);
        read.is_none() || lists.flat_map(|list| list.split(' ')).any(|own| own == name)
    };
    let of_steps = columns::names(STEPS).into_iter().take_while(|name| with_usage || name != "measured_tasks");
    (columns::names(JOBS).into_iter().filter(is_read).collect(), of_steps.filter(is_read).collect())
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use muster_schemas::{
        accounting::{JobRecord, StepRecord},
        columns::Column,
        sheet::Cell,
    };

    use super::{
        super::{
            Style, Units,
            accounted::{FIELDS, Row},
        },
        *,
    };

    /// Every one of these columns has a value of its own.
    fn filled<R: Default>(table: &[Column<R>], names: &[String]) -> R {
        let mut record = R::default();
        for (column, place) in
            table.iter().zip(1u64..).filter(|(column, _)| names.iter().any(|name| name == column.name))
        {
            let is_text = matches!((column.get)(&record), Cell::Text(_));
            let number = if TIMES.contains(column.name) {
                [1, 9, 8, 2][TIMES.split(' ').position(|name| name == column.name).unwrap()] * 100
            } else {
                place
            };
            (column.set)(
                &mut record,
                if is_text { Cell::Text(format!("{}:1", column.name).into()) } else { Cell::Count(number * 1_000_003) },
            );
        }
        record
    }

    #[test]
    fn a_field_prints_the_same_from_its_own_columns_as_from_all() {
        let style = Style::new(Units::Fitting);
        for name in READS.iter().flat_map(|(names, _)| names.split(' ')) {
            let field = FIELDS.iter().find(|field| field.name == name).unwrap();
            let print = |(of_jobs, of_steps): (Vec<String>, Vec<String>)| {
                let job = Rc::new(JobRecord {
                    steps: vec![filled::<StepRecord>(STEPS, &of_steps)],
                    ..filled(JOBS, &of_jobs)
                });
                [None, Some(0)].map(|step| (field.get)(&Row { job: job.clone(), step, pids: None }, &style))
            };
            assert_eq!(
                print(read_by(Some([name].into_iter()), true)),
                print((columns::names(JOBS), columns::names(STEPS))),
                "{name}"
            );
        }
    }
}
