//! Accounting's records, part by part, so that a listing of any length starts at once and takes little memory.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::Result;
use muster::sites::{self, Way};
use muster_bus::client::{Answer, Client, Ticket};
use muster_schemas::{
    accounting::JobRecord,
    api::accounting::{ListRecords, Packed},
    columns::Unpacker,
    ids::JobId,
    sheet::Cells,
};

/// Accounting works on these while the one before them is printed.
const PARTS_AHEAD: usize = 2;
/// After a longer wait for the reader of the listing, accounting may have dropped the parts that were asked for.
const FRESH: Duration = Duration::from_secs(10);

pub struct Records<'a> {
    pub cluster: String,
    client: &'a mut Client,
    /// The first answers of the sites whose turn has not come.
    sites: VecDeque<(Way, Packed)>,
    is_of_several: bool,
    call: ListRecords,
    unpacker: Unpacker,
    cells: bytes::Bytes,
    unasked: VecDeque<(JobId, JobId)>,
    asked: VecDeque<(Ticket, (JobId, JobId), Option<Answer>)>,
    heard: Instant,
}

impl<'a> Records<'a> {
    pub fn ask(client: &'a mut Client, ways: &[Way], call: ListRecords) -> Result<Self> {
        let mut records = Self {
            cluster: String::new(),
            sites: sites::ask_all(client, ways, &call)?.into(),
            is_of_several: ways.len() > 1,
            client,
            unpacker: call.unpacker()?,
            call,
            cells: bytes::Bytes::new(),
            unasked: VecDeque::new(),
            asked: VecDeque::new(),
            heard: Instant::now(),
        };
        records.next_site();
        Ok(records)
    }

    fn next_site(&mut self) -> bool {
        let Some((way, Packed { cluster, cells, parts })) = self.sites.pop_front() else { return false };
        (self.client.site, self.cluster, self.cells, self.unasked) = (way, cluster, cells, parts.into());
        self.asked.clear();
        true
    }

    /// Says whether there was another.
    pub fn read(&mut self, job: &mut JobRecord) -> Result<bool> {
        while self.cells.is_empty() {
            match self.next_part() {
                Ok(true) => continue,
                Ok(false) => {}
                Err(problem) if self.is_of_several => sites::leave_out(&self.client.site, &problem),
                Err(problem) => return Err(problem),
            }
            if !self.next_site() {
                return Ok(false);
            }
        }
        job.cluster.clone_from(&self.cluster);
        let mut cells = Cells(&self.cells);
        self.unpacker.read(&mut cells, job)?;
        let read = self.cells.len() - cells.0.len();
        bytes::Buf::advance(&mut self.cells, read);
        Ok(true)
    }

    fn next_part(&mut self) -> Result<bool> {
        if self.heard.elapsed() > FRESH {
            self.asked.drain(..).rev().for_each(|(_, part, _)| self.unasked.push_front(part));
        }
        while let Some(part) = self.unasked.pop_front_if(|_| self.asked.len() <= PARTS_AHEAD) {
            self.call.part = Some(part);
            self.asked.push_back((self.client.begin(&self.call)?, part, None));
        }
        while self.asked.front().is_some_and(|(.., answer)| answer.is_none()) {
            let answer = self.client.next_answer(Some(Instant::now() + self.client.patience))?;
            let answer = answer.ok_or_else(|| self.client.silence(&self.call))?;
            if let Some((.., place)) = self.asked.iter_mut().find(|(ticket, ..)| *ticket == answer.ticket) {
                *place = Some(answer);
            }
        }
        let Some((.., Some(answer))) = self.asked.pop_front() else { return Ok(false) };
        (self.cells, self.heard) = (answer.decode::<ListRecords>()?.cells, Instant::now());
        Ok(true)
    }
}
