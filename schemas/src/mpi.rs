//! How the tasks of a step find each other.

use serde::{Deserialize, Serialize};

use crate::text::Invalid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mpi {
    /// Whichever of the two the program speaks.
    #[default]
    Auto,
    None,
    /// Versions 1 and 2 of PMI, on a socket that each task inherits.
    Pmi,
    Pmix,
}

impl Mpi {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Pmi => "pmi2",
            Self::Pmix => "pmix",
        }
    }
}

impl std::str::FromStr for Mpi {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.to_ascii_lowercase().trim_start_matches("mpi/") {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            "pmi2" => Ok(Self::Pmi),
            // Each version of libpmix serves the clients of the others.
            "pmix" | "pmix_v2" | "pmix_v3" | "pmix_v4" | "pmix_v5" | "pmix_v6" => Ok(Self::Pmix),
            _ => Err(Invalid::new("MPI type (auto, none, pmi2 or pmix)", text)),
        }
    }
}

/// Whether a variable ties a process to one step's PMI or PMIx server, and so must not be inherited by another's.
pub fn names_a_server(name: &[u8]) -> bool {
    const PMI: [&str; 6] = ["FD", "PORT", "ID", "RANK", "SIZE", "JOBID"];
    const PMIX: [&str; 7] = ["NAMESPACE", "RANK", "SERVER_", "SECURITY_MODE", "GDS_MODULE", "HOSTNAME", "VERSION"];
    name == b"MPIR_PARAM_PMI_VERSION"
        || name.strip_prefix(b"PMI_").is_some_and(|rest| PMI.iter().any(|known| rest == known.as_bytes()))
        || name.strip_prefix(b"PMIX_").is_some_and(|rest| PMIX.iter().any(|known| rest.starts_with(known.as_bytes())))
}

/// What makes each library's `mpirun` start its daemons as a step that uses nothing up, unless the user chose otherwise.
pub fn launcher_variables(value_of: impl Fn(&str) -> Option<String>) -> Vec<(&'static str, &'static str)> {
    const OPTION: &str = "--external-launcher";
    let hydras = [
        ("HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER_EXTRA_ARGS"),
        ("I_MPI_HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"),
    ];
    let hydras = hydras.into_iter().filter(|(bootstrap, _)| value_of(bootstrap).is_none_or(|chosen| chosen == "slurm"));
    hydras
        .flat_map(|(bootstrap, arguments)| [(bootstrap, "slurm"), (arguments, OPTION)])
        .chain([("OMPI_MCA_plm_slurm_args", OPTION), ("PRTE_MCA_plm_slurm_args", OPTION)])
        .filter(|(name, _)| value_of(name).is_none())
        .collect()
}
