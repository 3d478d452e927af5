//! Requests to a node about a step. The node checks that the caller owns it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::calls;
use crate::{
    ids::{JobId, Name, StepId, StepKey, Token},
    job::Exit,
    step::WindowSize,
    subjects::Service,
    usage::StepUsage,
};

calls! {
    ReadOutput: "read" -> Output;
    WriteInput: "write" -> ();
    Resize: "resize" -> ();
    Overhear: "overhear" -> (u64, Output);
    Interject: "interject" -> ();
    Post: "post" -> ();
    |call| Service::Steps(call.node.clone())
}

calls! {
    SampleStep: "sample" -> Sampled;
    ListUsage: "usage" -> Vec<LiveUsage>;
    GetHistory: "history" -> Vec<crate::event::PartHistory>;
    ListProfiles: "list" -> Vec<StepId>;
    ReadProfile: "read" -> Bytes;
    RemoveProfile: "remove" -> ();
    |call| Service::Profiler(call.node.clone())
}

/// Asks for the next piece of output, and is answered when there is one. The node keeps a piece
/// until the one after it is asked for, so nothing is lost with a reply.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadOutput {
    pub node: Name,
    pub key: StepKey,
    /// Counts from 0.
    pub piece: u64,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub chunks: Vec<OutputChunk>,
    /// Muster's own lines for the user's standard error.
    pub notices: String,
    /// The ranks that have exited since the piece before.
    pub exits: Vec<(u32, Exit)>,
    /// The step has just been told to stop.
    pub stopping: bool,
    /// The end of these tasks is journaled, and nothing follows.
    pub last: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputChunk {
    pub rank: u32,
    pub is_error: bool,
    pub bytes: Bytes,
}

/// Answered when every task that reads from the client has taken the bytes. None means the end.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteInput {
    pub node: Name,
    pub key: StepKey,
    /// Counts from 0. A piece that is sent twice is written once.
    pub piece: u64,
    pub bytes: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Resize {
    pub node: Name,
    pub key: StepKey,
    pub size: WindowSize,
}

/// The usage so far of a running step's tasks on one node.
#[derive(Debug, Serialize, Deserialize)]
pub struct SampleStep {
    pub node: Name,
    pub key: StepKey,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sampled {
    pub usage: StepUsage,
    pub pids: Vec<i32>,
    /// The first process of each task, after its rank.
    pub leaders: Vec<(u32, i32)>,
}

/// The latest samples of all the steps on a node that the caller may see. It takes no new one.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListUsage {
    pub node: Name,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LiveUsage {
    pub key: StepKey,
    pub user: Name,
    pub usage: StepUsage,
    pub rss_bytes: u64,
    /// The latest point of its history, and the seconds that it covers.
    pub latest: crate::usage::HistoryPoint,
    pub seconds: f64,
}

/// The history so far of a job's running steps, which accounting gets only when they end.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetHistory {
    pub node: Name,
    pub job: JobId,
}

/// Where a job's profiles are on a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProfilesOf {
    pub job: JobId,
    pub user: Name,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListProfiles {
    pub node: Name,
    pub of: ProfilesOf,
}

/// The next megabytes of a step's HDF5 file. An empty reply is the end.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadProfile {
    pub node: Name,
    pub of: ProfilesOf,
    pub step: StepId,
    pub offset: u64,
}

/// The file of a step that still runs is left alone.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveProfile {
    pub node: Name,
    pub of: ProfilesOf,
    pub step: StepId,
}

/// Asks for a copy of a piece of output that the step's own client has had: this one, or else the next that the
/// node still has. The reply has its number.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overhear {
    pub node: Name,
    pub key: StepKey,
    pub piece: u64,
}

/// Input from another than the step's own client. What the tasks cannot take at once is dropped.
#[derive(Debug, Serialize, Deserialize)]
pub struct Interject {
    pub node: Name,
    pub key: StepKey,
    /// Bytes that are sent twice in a row with one token are written once.
    pub token: Token,
    /// Unset: every task that reads from the client.
    pub rank: Option<u32>,
    pub bytes: Bytes,
}

/// From the MPI server of one of a step's parts to that of another. Answered when the keeper has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Post {
    pub node: Name,
    pub key: StepKey,
    pub piece: Piece,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    /// The sender's place among the parts.
    pub from: u32,
    /// Counts from 0 for each sender. A piece that is sent twice is read once.
    pub number: u64,
    /// It completes a letter.
    pub is_last: bool,
    pub bytes: Bytes,
}
