//! A daemon's own requests to a service, in the name of a user.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use muster_schemas::{
    api::{Call, NextPage, Page, Refusal, Reply},
    codec,
    ids::Uid,
    subjects::Service,
};

use crate::Bus;

const REPEAT: Duration = Duration::from_secs(1);
const UNHEARD_PAUSE: Duration = Duration::from_millis(50);

impl Bus {
    /// Repeats the request until it is answered, or `patience` has run out.
    pub async fn call_as<C: Call>(&self, uid: Uid, call: &C, patience: Duration) -> Result<C::Reply, Refusal> {
        let silent = || Err(Refusal::Failed(format!("the cluster's {} did not answer", call.service())));
        self.ask(uid, call, patience).await.unwrap_or_else(silent)
    }

    /// The same, for a caller who must tell silence from a refusal.
    pub async fn ask<C: Call>(&self, uid: Uid, call: &C, patience: Duration) -> Option<Result<C::Reply, Refusal>> {
        let service = call.service();
        let whole = async {
            let (mut verb, mut payload, mut received) = (C::VERB, codec::encode(call), Vec::new());
            loop {
                let reply = self.exchange(uid, &service, verb, payload).await?;
                let Page { bytes, next } = match read::<C>(&reply)? {
                    Ok(value) => return Ok(value),
                    Err(page) => page,
                };
                received.extend_from_slice(&bytes);
                match next {
                    Some(next) => (verb, payload) = (NextPage::VERB, codec::encode(&next)),
                    None => {
                        return read::<C>(&received)?.map_err(|_| Refusal::Malformed("a page inside a page".into()));
                    }
                }
            }
        };
        tokio::time::timeout(patience, whole).await.ok()
    }

    /// Once. The reply goes to what follows the uid in the user's inbox.
    pub async fn send_as(&self, uid: Uid, route: &str, reply: String, payload: Bytes) -> Result<(), Refusal> {
        let sent =
            self.client.publish_with_reply(self.subjects.api(uid, route), self.subjects.inbox(uid, reply), payload);
        sent.await.map_err(|problem| Refusal::Failed(problem.to_string()))
    }

    async fn exchange(&self, uid: Uid, service: &Service, verb: &str, payload: Bytes) -> Result<Bytes, Refusal> {
        let (route, name) = (service.route(verb), format!("call.{:x}", crate::secret_number()));
        let inbox = self.subjects.inbox(uid, &name);
        let mut replies =
            self.subscribe(inbox.clone()).await.map_err(|problem| Refusal::Failed(problem.to_string()))?;
        loop {
            self.send_as(uid, &route, name.clone(), payload.clone()).await?;
            match tokio::time::timeout(REPEAT, replies.next()).await {
                Ok(Some(reply)) if reply.status.is_none() && *reply.subject == *inbox => return Ok(reply.payload),
                _ => tokio::time::sleep(UNHEARD_PAUSE).await,
            }
        }
    }
}

/// The value, or else a page of it.
fn read<C: Call>(reply: &[u8]) -> Result<Result<C::Reply, Page>, Refusal> {
    match codec::decode(reply).map_err(|problem| Refusal::Malformed(problem.to_string()))? {
        Reply::Ok(value) => Ok(Ok(value)),
        Reply::Err(refusal) => Err(refusal),
        Reply::Page(page) => Ok(Err(page)),
    }
}
