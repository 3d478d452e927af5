//! What users may ask. Each request names its verb and its reply.

pub mod accounting;
pub mod analytics;
pub mod events;
pub mod federation;
pub mod hosts;
pub mod metrics;
pub mod node;
pub mod policy;
mod refusal;
pub mod scheduler;

use bytes::Bytes;
pub use refusal::Refusal;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::subjects::Service;

/// A request. Every one may be sent again after a lost reply.
pub trait Call: Serialize + DeserializeOwned {
    /// The last token of its subject.
    const VERB: &'static str;
    type Reply: Serialize + DeserializeOwned;

    fn service(&self) -> Service;
}

macro_rules! calls {
    ($($call:ident: $verb:literal -> $reply:ty;)* |$this:ident| $service:expr) => {$(
        impl $crate::api::Call for $call {
            const VERB: &'static str = $verb;
            type Reply = $reply;

            fn service(&self) -> $crate::subjects::Service {
                let $this = self;
                $service
            }
        }
    )*};
}
use calls;

/// The payload of every reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply<T> {
    Ok(T),
    Err(Refusal),
    /// The first piece of a long encoded `Reply`. The caller asks for each further one.
    Page(Page),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub bytes: Bytes,
    /// Unset on the last.
    pub next: Option<NextPage>,
}

/// Every service answers this, with a [`Reply::Page`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NextPage {
    pub reply: u64,
    pub offset: usize,
}

impl NextPage {
    pub const VERB: &str = "page";
}
