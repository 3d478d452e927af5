//! The federation daemon. It keeps this site's links to others, carries users' requests and the schedulers' letters over
//! them, and relays between the sites that it is linked with. What becomes of a job is for the schedulers to decide.
//!
//! The links are NATS leaf nodes of a server of their own, each in an account of its own. This daemon is the only thing
//! that is connected to both that server and the site's, so nothing crosses but what it takes over.

mod book;
mod couriers;
mod forwarding;
mod joining;
mod office;
pub mod server;
mod translation;
mod wire;

pub use office::start;
