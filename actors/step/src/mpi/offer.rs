//! What a step's tasks are told about the server, before there is one.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use muster_host::{machine, roles};
use muster_schemas::{
    codec, directory::ClusterDir, environment::Variables, ids::StepId, job::Job, mpi::Mpi, request, step::Step,
};

use super::{PROGRAM, pmix, world::Charter};
use crate::protocol::MpiPlan;

/// High enough to stay clear of the descriptors that scripts choose.
pub const PMI_FD: i32 = 57;
const ABSENCE_LIFE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Offers {
    /// libpmix's version, or why it cannot be used; and when that was found.
    library: Option<(Result<String, String>, Instant)>,
    host_cpus: Option<u32>,
}

/// Open MPI names its files after the host and a rank's place on its node, so nodes that share a host would share those.
pub const DIRECTORY_VARIABLES: [&str; 6] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_btl_sm_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
    "OMPI_MCA_orte_tmpdir_base",
    "PRTE_MCA_prte_tmpdir_base",
];

/// Whether this part may be on the same host as another of its world.
pub fn needs_own_directory(dir: &ClusterDir, job: &Job, step: &Step, node: usize) -> bool {
    let is_spread = match (&step.spec.world, step.spec.mpi) {
        (Some(world), _) if world.shares.iter().filter(|share| share.node == step.shares[node].node).count() > 1 => {
            return true;
        }
        (Some(_), _) => true,
        // These may be the daemons of an `mpirun` on another node.
        (None, Some(Mpi::None)) => job.shares.len() > 1,
        (None, _) => step.shares.len() > 1,
    };
    matches!(step.key.step, StepId::Number(_)) && is_spread && shares_host(dir)
}

fn shares_host(dir: &ClusterDir) -> bool {
    std::fs::read_dir(dir.spool("")).is_ok_and(|mut nodes| nodes.nth(1).is_some())
}

impl Offers {
    /// Another process loads it, so that the daemon does not carry it and cannot be brought down by it.
    fn library(&mut self) -> Result<String, String> {
        self.library.take_if(|(found, since)| found.is_err() && since.elapsed() > ABSENCE_LIFE);
        let probe = || {
            let run = |program| Command::new(program).arg("version").stdin(Stdio::null()).output();
            let output = roles::sibling(PROGRAM).and_then(run).map_err(|cause| format!("{PROGRAM}: {cause}"))?;
            let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
            if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
        };
        self.library.get_or_insert_with(|| (probe(), Instant::now())).0.clone()
    }

    pub fn make(
        &mut self,
        dir: &ClusterDir,
        step: &Step,
        node: usize,
        variables: &mut Variables,
    ) -> Result<Option<MpiPlan>> {
        let StepId::Number(_) = step.key.step else { return Ok(None) };
        let size = request::task_count(step.spec.world.as_ref().map_or(&step.shares, |world| &world.shares));
        let (has_pmi, library) = match step.spec.mpi.unwrap_or(Mpi::None) {
            Mpi::None => (false, None),
            Mpi::Pmi => (true, None),
            Mpi::Pmix => match self.library() {
                Ok(version) => (false, Some(version)),
                Err(problem) => bail!("--mpi=pmix: {problem}"),
            },
            Mpi::Auto => (size > 1, self.library().ok()),
        };
        if !has_pmi && library.is_none() {
            return Ok(None);
        }
        let charter = Charter::of(dir, step, node);
        if has_pmi {
            variables.set("PMI_FD", PMI_FD);
            variables.set("PMI_SIZE", size);
            variables.set("PMI_JOBID", charter.first_key());
        }
        let own = &step.shares[node];
        let host_cpus =
            *self.host_cpus.get_or_insert_with(|| machine::cpus().map_or(u32::MAX, |cpus| cpus.len() as u32));
        if u64::from(own.tasks) > own.resources.cpus.min(host_cpus.into()) || (size > host_cpus && shares_host(dir)) {
            // As its own `mpirun` would say, so that ranks which wait give way to those which work.
            variables.set("OMPI_MCA_mpi_oversubscribe", 1);
        }
        let mut addresses = library.map(|version| pmix::describe(&charter, &version, variables)).unwrap_or_default();
        if step.spec.mpi == Some(Mpi::Auto) && !addresses.is_empty() {
            // A recent MPICH stops if it finds both, unless it is told which. A user's `MPIR_CVAR_` form wins.
            variables.set("MPIR_PARAM_PMI_VERSION", 1);
            if !has_pmi {
                // Nor will it run alone beside PMIx. A lone task, such as a shell, may start any number of programs,
                // at once or with its descriptors closed, so it gets a port instead of a socket.
                variables.set("PMI_ID", charter.password);
                addresses.push("PMI_PORT=127.0.0.1:".into());
            }
        }
        Ok(Some(MpiPlan { has_pmi, address_variables: addresses, charter: codec::encode(&charter) }))
    }
}
