//! `muster top`: the usual questions, as SQL over the views.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use muster_schemas::{text::timestamp::Lean, time::Time};

use super::sql::Output;
use crate::slurm::values;

#[derive(clap::Args)]
pub struct Arguments {
    /// Without one, all are asked
    #[arg(ignore_case = true)]
    question: Option<Question>,
    /// The start of the period, as `sacct -S` takes it
    #[arg(short = 'S', long, value_name = "TIME", default_value = "now-30days")]
    since: String,
    /// Its end
    #[arg(short = 'E', long, value_name = "TIME", default_value = "now+1")]
    until: String,
    /// So many rows
    #[arg(short = 'n', long, default_value_t = 10)]
    limit: u32,
    /// Print the query instead of running it
    #[arg(long)]
    sql: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Question {
    /// Users who hold most
    Users,
    /// Accounts that hold most
    Accounts,
    /// Users who leave most CPU time unused
    Cpu,
    /// Users who leave most memory unused
    Memory,
    /// Users who leave most GPU time unused
    Gpu,
    /// How long jobs wait in each partition
    Waits,
}

impl Question {
    fn sql(self, since: Time, until: Time, limit: u32) -> String {
        let (since, until) =
            (format!("to_timestamp({})", since.seconds()), format!("to_timestamp({})", until.seconds()));
        let holding = |whom: &str| {
            format!(
                "SELECT {whom}, count(*) AS jobs, round(sum(cpus * hours), 2) AS cpu_hours,\n    \
                     round(sum(memory_mb * hours) / 1024, 2) AS memory_gib_hours, round(sum(gpus * hours), 2) AS gpu_hours\n\
                 FROM (\n    \
                     SELECT *, epoch_us(started) / 1e6 AS first, epoch_us(coalesce(ended, now())) / 1e6 AS last,\n        \
                         (least(last, epoch_us({until}) / 1e6) - greatest(first, epoch_us({since}) / 1e6)) * elapsed_seconds / greatest(last - first, 1) / 3600 AS hours\n    \
                     FROM jobs WHERE started < {until} AND (ended IS NULL OR ended >= {since})\n\
                 ) GROUP BY 1 ORDER BY sum(cpus * hours) DESC, 1"
            )
        };
        let wasting = |unit: &str, held: &str, used: &str| {
            format!(
                "SELECT \"user\", count(*) AS jobs, round(sum(held) / 3600, 2) AS {unit}_hours,\n    \
                     round(sum(held - used) / 3600, 2) AS wasted_{unit}_hours, round(100 * sum(used) / sum(held), 1) AS percent_used\n\
                 FROM (\n    \
                     SELECT \"user\", {held} AS held, least({used}, held) AS used FROM usage\n    \
                     WHERE ended >= {since} AND ended < {until} AND {used} IS NOT NULL AND held > 0\n\
                 ) GROUP BY \"user\" ORDER BY sum(held - used) DESC, 1"
            )
        };
        let query = match self {
            Self::Users => holding("\"user\""),
            Self::Accounts => holding("account"),
            Self::Cpu => wasting("cpu", "cpu_seconds", "cpu_seconds_used"),
            Self::Memory => {
                wasting("gib", "memory_mb * elapsed_seconds / 1024", "memory_mb_used * elapsed_seconds / 1024")
            }
            Self::Gpu => wasting("gpu", "gpu_seconds", "gpu_seconds_used"),
            Self::Waits => format!(
                "SELECT \"partition\", count(*) AS jobs, round(avg(wait_seconds))::BIGINT AS mean_seconds,\n    \
                     quantile_disc(wait_seconds, 0.5) AS median_seconds, quantile_disc(wait_seconds, 0.95) AS p95_seconds,\n    \
                     max(wait_seconds) AS longest_seconds\n\
                 FROM jobs WHERE started >= {since} AND started < {until}\n\
                 GROUP BY 1 ORDER BY mean_seconds DESC, 1"
            ),
        };
        format!("{query} LIMIT {limit}")
    }
}

pub fn run(Arguments { question, since, until, limit, sql, output }: Arguments) -> Result<()> {
    let (since, until) = (values::time(&since, Lean::Today)?, values::time(&until, Lean::Today)?);
    ensure!(since <= until, "the start of the period is after its end");
    ensure!(
        question.is_some() || output.is_for_reading(),
        "name one question: users, accounts, cpu, memory, gpu or waits"
    );
    let (questions, mut out) =
        (question.as_ref().map_or(Question::value_variants(), std::slice::from_ref), std::io::stdout());
    for (place, question) in questions.iter().enumerate() {
        if let Some(title) =
            question.to_possible_value().as_ref().and_then(|value| value.get_help()).filter(|_| questions.len() > 1)
        {
            writeln!(out, "{}{}{title}", if place > 0 { "\n" } else { "" }, if sql { "-- " } else { "" })?;
        }
        let query = question.sql(since, until, limit);
        if sql { writeln!(out, "{query}")? } else { output.show(query)? }
    }
    Ok(())
}
