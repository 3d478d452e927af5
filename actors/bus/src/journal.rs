//! The journal: a JetStream stream that syncs before it acknowledges, with one writer.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::jetstream::{
    self, ErrorCode,
    consumer::{AckPolicy, DeliverPolicy, pull},
    context::GetStreamErrorKind,
    message::PublishMessage,
    stream::{self, RawMessageErrorKind},
};
use bytes::Bytes;
use futures::StreamExt;
use muster_schemas::{codec, subjects};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::Bus;

const STREAM: &str = "journal";
const FORMAT: u32 = 1;
const FRAGMENT_BYTES: usize = 1 << 20;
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

#[derive(Clone)]
pub struct Journal {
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
        context.set_timeout(Duration::from_secs(2));
        Ok(Self { stream: context.get_stream_no_info(STREAM).await?, context })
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
        let subjects = vec![subjects::JOURNAL.into()];
        let config = stream::Config { name: STREAM.into(), subjects, deny_delete: true, ..Default::default() };
        self.context.create_stream(config).await.context("cannot create the journal")?;
        Ok(())
    }

    pub async fn last_sequence(&self) -> u64 {
        patiently("read the journal", async || self.stream.get_info().await).await.state.last_sequence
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
        let mut reader = Reader { journal: self, consumer: None, sequence: after };
        let mut commit = Vec::new();
        while reader.sequence < end {
            let messages = patiently("read the journal", async || reader.fetch(end).await).await;
            ensure!(!messages.is_empty(), "the journal is damaged: it ends at {}, not at {end}", reader.sequence);
            for (sequence, payload) in messages {
                reader.sequence += 1;
                if sequence != reader.sequence {
                    bail!("the journal is damaged: record {} is missing", reader.sequence);
                }
                let fragment: Fragment =
                    codec::decode(&payload).with_context(|| format!("journal record {sequence} is damaged"))?;
                ensure!(
                    fragment.format == FORMAT,
                    "the journal has format {}, and this release reads {FORMAT}",
                    fragment.format
                );
                // What a writer left unfinished when it died was never promised to anyone.
                if fragment.first {
                    commit.clear();
                }
                commit.extend_from_slice(&fragment.bytes);
                if fragment.last {
                    visit(sequence, std::mem::take(&mut commit).into())
                        .with_context(|| format!("journal record {sequence}"))?;
                }
            }
        }
        reader.close().await;
        Ok(end)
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

struct Reader<'a> {
    journal: &'a Journal,
    consumer: Option<jetstream::consumer::PullConsumer>,
    sequence: u64,
}

impl Reader<'_> {
    /// The next messages. None means that the server has no more. After an error the consumer is
    /// made anew, since messages that it sent may not have arrived.
    async fn fetch(&mut self, end: u64) -> Result<Vec<(u64, Bytes)>> {
        let consumer = match self.consumer.take() {
            Some(consumer) => consumer,
            None => {
                let config = pull::Config {
                    deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: self.sequence + 1 },
                    ack_policy: AckPolicy::None,
                    memory_storage: true,
                    inactive_threshold: Duration::from_secs(60),
                    ..Default::default()
                };
                self.journal.stream.create_consumer(config).await?
            }
        };
        let wanted = (end - self.sequence).min(4096) as usize;
        let mut batch = consumer.fetch().max_messages(wanted).max_bytes(32 * FRAGMENT_BYTES).messages().await?;
        let mut delivered = None;
        let mut messages = Vec::new();
        while let Some(message) = tokio::time::timeout(Duration::from_secs(5), batch.next()).await? {
            let message = match message {
                Ok(message) => message,
                // The server reports a full batch as an error too.
                Err(_) if !messages.is_empty() => return Ok(messages),
                Err(error) => return Err(anyhow!(error)),
            };
            let info = message.info().map_err(|error| anyhow!(error))?;
            let previous = delivered.replace(info.consumer_sequence);
            ensure!(previous.is_none_or(|previous| previous + 1 == info.consumer_sequence), "a delivery was lost");
            messages.push((info.stream_sequence, message.payload.clone()));
        }
        if messages.len() == wanted {
            self.consumer = Some(consumer);
        } else if messages.is_empty() {
            ensure!(consumer.cached_info().num_pending == 0, "nothing was delivered");
        }
        Ok(messages)
    }

    async fn close(self) {
        if let Some(consumer) = self.consumer {
            // Otherwise the server drops it after its idle time.
            let _ = self.journal.stream.delete_consumer(&consumer.cached_info().name).await;
        }
    }
}
