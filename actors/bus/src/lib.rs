//! How Muster's processes reach each other: typed requests and the journal over NATS, and the
//! identities that NATS enforces.

mod calls;
pub mod certificates;
pub mod client;
mod connection;
pub mod direct;
mod elections;
pub mod frames;
pub mod gateway;
pub mod identity;
mod inlet;
pub mod joining;
pub mod journal;
pub mod mending;
mod relay;
mod roster;
pub mod seat;
mod service;
pub mod stored;
mod turns;
mod vouching;
mod wills;

pub use async_nats::{Message, Subscriber};
pub use connection::{Bus, Outgoing};
pub use service::{Request, Responder};

/// For what must not be guessed, such as a reply subject: a compute host may publish to any that it knows.
pub fn secret_number() -> u64 {
    getrandom::u64().expect("the kernel gives random numbers")
}
