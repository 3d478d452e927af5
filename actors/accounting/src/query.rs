//! A caller's view of the records, and the questions about one job's samples and texts.

use std::collections::HashMap;

use anyhow::Result;
use duckdb::{Connection, OptionalExt, params};
use muster_schemas::{
    api::{
        Refusal,
        accounting::{GetHistories, GetKept},
    },
    columns,
    event::PartHistory,
    ids::{StepId, StepKey},
    time::Time,
    usage::HistoryPoint,
};

use crate::sight::Sight;

const HISTORY_POINTS: usize = 2_000_000;

pub struct Reader<'a> {
    pub connection: &'a Connection,
    pub sight: &'a Sight<'a>,
}

impl Reader<'_> {
    pub fn histories(&self, GetHistories { job, attempt, origin }: GetHistories) -> Result<Vec<PartHistory>> {
        let key = format!("id = {job} AND attempt = {attempt} AND origin = {origin}");
        if let Some(visible) = self.sight.jobs(&["jobs"]).map(|clause| clause.literally()) {
            let mut seen = self.connection.prepare(&format!("SELECT 1 FROM jobs WHERE {key} AND ({visible})"))?;
            anyhow::ensure!(seen.exists([])?, Refusal::UnknownJob);
        }
        let mut points = self.connection.prepare(&format!(
            "SELECT step, node, until, cpu_us, peak_cpus, peak_rss_bytes, read_bytes, written_bytes, gpu_us, peak_gpu_bytes, \
             gpu_millijoules, peak_gpu_mhz FROM history WHERE {key} ORDER BY until LIMIT {}",
            HISTORY_POINTS + 1
        ))?;
        let (mut rows, mut count) = (points.query([])?, 0);
        let mut parts: HashMap<(StepId, String), Vec<HistoryPoint>> = HashMap::new();
        while let Some(row) = rows.next()? {
            count += 1;
            parts.entry((columns::step_of(row.get(0)?), row.get(1)?)).or_default().push(HistoryPoint {
                until: Time(row.get(2)?),
                cpu_us: row.get(3)?,
                peak_cpus: row.get(4)?,
                peak_rss_bytes: row.get(5)?,
                read_bytes: row.get(6)?,
                written_bytes: row.get(7)?,
                gpu_us: row.get(8)?,
                peak_gpu_bytes: row.get(9)?,
                gpu_millijoules: row.get(10)?,
                peak_gpu_mhz: row.get(11)?,
            });
        }
        Refusal::check_limit("The number of the job's samples", count, HISTORY_POINTS)?;
        let part = |((step, node), points): ((_, String), _)| PartHistory {
            key: StepKey { job, attempt, step },
            node: node.into(),
            points,
        };
        Ok(parts.into_iter().map(part).collect())
    }

    /// With its owner.
    pub fn kept(&self, GetKept { job, kind }: GetKept) -> Result<Option<(u32, Vec<u8>)>> {
        let sql = "SELECT uid, bytes FROM texts WHERE id = ? AND kind = ?";
        Ok(self.connection.query_row(sql, params![job.0, kind as u8], |row| row.try_into()).optional()?)
    }
}
