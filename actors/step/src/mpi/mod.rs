//! Brings the tasks of a step together as one MPI world, through PMI or PMIx.
//!
//! Tasks are given sockets that the keeper watches. Only when one is used does the keeper start `muster-mpi`, as the
//! job's user, to serve that node's part of the step; so a step that is no MPI program pays next to nothing.

mod fence;
mod offer;
mod pmi;
mod pmix;
mod post;
mod server;
mod world;

pub(crate) use offer::{DIRECTORY_VARIABLES, Offers, PMI_FD, needs_own_directory};
pub use pmix::version;
pub use server::serve;

pub(crate) const PROGRAM: &str = "muster-mpi";
/// Of what the ranks of a step tell each other.
const MOST_BYTES: usize = 1 << 30;
