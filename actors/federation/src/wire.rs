//! What two linked daemons say to each other. Any of it may be lost.

use bytes::Bytes;
use muster_schemas::{
    federation::{Member, Post},
    hosts::Address,
    ids::{Name, Token, Uid},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    pub id: Token,
    /// That of the site which made the first invitation.
    pub name: String,
}

/// A site, as one site knows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub member: Member,
    pub address: Option<Address>,
    /// The sites that relay to it, the nearest first.
    pub path: Vec<Name>,
}

/// Sent on every link each second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Advert {
    pub charter: Charter,
    /// Of the numbers that sites have ever had.
    pub highest: u16,
    /// The sender is first.
    pub sites: Vec<Known>,
    pub silent: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The inviter's.
    pub advert: Advert,
    pub member: Member,
    /// The number and the password of the lasting link.
    pub link: (u64, String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Packet {
    /// This and the next travel on an invitation's link.
    Hello {
        name: Name,
        advert: Option<Advert>,
    },
    Welcome(Result<Box<Welcome>, String>),
    Advert(Advert),
    Goodbye,
    Farewell,
    Routed {
        from: Name,
        to: Name,
        hops: u16,
        body: Body,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Body {
    Call(Call),
    Reply {
        id: u64,
        payload: Bytes,
    },
    Post(Post),
    /// So many of the letters of the site with this id have been journaled.
    Taken {
        of: Token,
        count: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// The same for its repeats.
    pub id: u64,
    pub user: String,
    /// The names behind the uids in the payload.
    pub mentioned: Vec<(Uid, String)>,
    pub route: String,
    pub payload: Bytes,
}
