//! The journal: a JetStream stream that syncs before it acknowledges, with one writer.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{
    self, ErrorCode,
    context::GetStreamErrorKind,
    message::PublishMessage,
    stream::{self, RawMessageErrorKind},
};
use bytes::Bytes;
use futures::StreamExt;
use muster_schemas::{codec, subjects};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{Bus, stored::Versioned};

const STREAM: &str = "journal";
const FORMAT: u32 = 1;
const FRAGMENT_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// One message of the stream. A commit is a run of these, and counts once its last is stored.
#[derive(Serialize, Deserialize)]
struct Fragment {
    format: u32,
    /// Of the scheduler that wrote it.
    epoch: u64,
    first: bool,
    last: bool,
    bytes: Bytes,
}

/// The journal lacks a record that it should have, or has been trimmed past it.
#[derive(Debug, thiserror::Error)]
#[error("the journal is damaged: record {0} is missing")]
pub struct Missing(u64);

#[derive(Clone)]
pub struct Journal {
    client: async_nats::Client,
    context: jetstream::Context,
    stream: stream::Stream<()>,
}

/// Repeats `attempt` until the server answers.
async fn patiently<T, E: std::fmt::Display>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
    let mut complained = false;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if !std::mem::replace(&mut complained, true) => warn!("cannot {what} yet: {error}"),
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

impl Journal {
    pub async fn open(bus: &Bus) -> Result<Self> {
        let mut context = jetstream::new(bus.client.clone());
        context.set_timeout(TIMEOUT);
        Ok(Self { client: bus.client.clone(), stream: context.get_stream_no_info(STREAM).await?, context })
    }

    pub async fn exists(&self) -> bool {
        patiently("find the journal", async || match self.context.get_stream(STREAM).await {
            Ok(_) => Ok(true),
            Err(error) => match error.kind() {
                GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(false),
                _ => Err(error),
            },
        })
        .await
    }

    pub async fn create(&self) -> Result<()> {
        self.create_after(0, 1).await
    }

    /// An empty journal that goes on from `sequence`, on so many servers.
    pub async fn create_after(&self, sequence: u64, replicas: usize) -> Result<()> {
        let config = stream::Config {
            name: STREAM.into(),
            subjects: vec![subjects::JOURNAL.into()],
            deny_delete: true,
            allow_direct: true,
            first_sequence: Some(sequence + 1),
            num_replicas: replicas,
            ..Default::default()
        };
        patiently("create the journal", async || self.context.create_stream(config.clone()).await).await;
        Ok(())
    }

    pub async fn last_sequence(&self) -> u64 {
        patiently("read the journal", async || self.stream.get_info().await).await.state.last_sequence
    }

    /// The names of those from which the journal's leader has not heard for so long.
    pub async fn silent_servers(&self, span: Duration) -> Result<Vec<String>> {
        let replicas = self.stream.get_info().await?.cluster.into_iter().flat_map(|cluster| cluster.replicas);
        Ok(replicas.filter(|replica| replica.offline || replica.active > span).map(|replica| replica.name).collect())
    }

    /// A replay can begin after this commit, and no earlier.
    pub async fn trimmed_up_to(&self) -> u64 {
        patiently("read the journal", async || self.stream.get_info().await)
            .await
            .state
            .first_sequence
            .saturating_sub(1)
    }

    /// Stores a commit after `sequence` and returns its own. It waits out any outage, and fails
    /// only when the journal does not end where the writer thinks it does.
    pub async fn append(&self, epoch: u64, mut sequence: u64, commit: Bytes) -> Result<u64> {
        for start in (0..commit.len()).step_by(FRAGMENT_BYTES) {
            let end = commit.len().min(start + FRAGMENT_BYTES);
            let bytes = commit.slice(start..end);
            let message =
                codec::encode(&Fragment { format: FORMAT, epoch, first: start == 0, last: end == commit.len(), bytes });
            let ours = patiently("write the journal", async || self.try_append(sequence, &message).await).await;
            ensure!(
                ours,
                "the journal no longer ends at {sequence}: another scheduler has written it, or it lost its tail"
            );
            sequence += 1;
        }
        Ok(sequence)
    }

    /// Whether the message after `sequence` is now ours. An error leaves that open.
    async fn try_append(&self, sequence: u64, message: &Bytes) -> Result<bool> {
        let publish = PublishMessage::build().payload(message.clone()).expected_last_sequence(sequence);
        let Err(failure) = async { self.context.send_publish(subjects::JOURNAL, publish).await?.await }.await else {
            return Ok(true);
        };
        // The message, or an earlier try of it, may have been stored although no answer said so.
        let last = self.stream.get_info().await?.state.last_sequence;
        if last == sequence {
            return Err(failure.into());
        }
        match self.stream.get_raw_message(sequence + 1).await {
            Ok(stored) => Ok(stored.payload == message),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Hands each commit after `after` to `visit`, with its sequence, up to the journal's present
    /// end, which it returns. A missing message is an error, never skipped.
    pub async fn replay(&self, after: u64, mut visit: impl FnMut(u64, Bytes) -> Result<()>) -> Result<u64> {
        let end = self.last_sequence().await;
        ensure!(end >= after, "the journal ends at {end}, but {after} was already read from it: it has lost its tail");
        let (mut sequence, mut commit) = (after, Vec::new());
        while sequence < end {
            let messages = patiently("read the journal", async || self.read(sequence, end).await).await;
            ensure!(!messages.is_empty(), Missing(sequence + 1));
            for payload in messages {
                sequence += 1;
                let damaged = || format!("journal record {sequence} is damaged");
                let Versioned { format } = codec::decode(&payload).with_context(damaged)?;
                ensure!(format == FORMAT, "the journal has format {format}, and this release reads {FORMAT}");
                let fragment: Fragment = codec::decode(&payload).with_context(damaged)?;
                // What a writer left unfinished when it died was never promised to anyone.
                if fragment.first {
                    commit.clear();
                } else if commit.is_empty() {
                    // Trimming leaves the end of the commit up to which it goes.
                    continue;
                }
                commit.extend_from_slice(&fragment.bytes);
                if fragment.last {
                    visit(sequence, std::mem::take(&mut commit).into())
                        .with_context(|| format!("journal record {sequence}"))?;
                }
            }
        }
        Ok(end)
    }

    /// The messages that follow `after` without a gap. None means that the next is not there.
    ///
    /// Any replica may send a batch, which needs no consumer and so no agreement among the servers. A replica can lag,
    /// so only the stream's leader is believed when it says that a message is missing.
    async fn read(&self, after: u64, end: u64) -> Result<Vec<Bytes>> {
        let (inbox, wanted) = (self.client.new_inbox(), (end - after).min(4096));
        let mut replies = self.client.subscribe(inbox.clone()).await?;
        let request = serde_json::json!({
            "seq": after + 1, "next_by_subj": subjects::JOURNAL, "batch": wanted, "max_bytes": 32 * FRAGMENT_BYTES,
        });
        self.client
            .publish_with_reply(format!("$JS.API.DIRECT.GET.{STREAM}"), inbox, request.to_string().into())
            .await?;
        let mut messages = Vec::new();
        for expected in after + 1..=after + wanted {
            let Ok(Some(message)) = tokio::time::timeout(TIMEOUT, replies.next()).await else { break };
            let sequence = message.headers.as_ref().and_then(|headers| headers.get(async_nats::header::NATS_SEQUENCE));
            if message.status.is_some() || sequence.and_then(|text| text.as_str().parse().ok()) != Some(expected) {
                break;
            }
            messages.push(message.payload);
        }
        if !messages.is_empty() {
            return Ok(messages);
        }
        match self.stream.get_raw_message(after + 1).await {
            Ok(stored) => Ok(vec![stored.payload]),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(Vec::new()),
            Err(error) => Err(error.into()),
        }
    }

    /// Drops the commits up to and including `sequence`.
    pub async fn trim(&self, sequence: u64) -> Result<()> {
        // The server takes "below 1" for "everything", and the very last stays to be compared with.
        if sequence > 1 {
            self.stream.purge().sequence(sequence).await?;
        }
        Ok(())
    }
}
