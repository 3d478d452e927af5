//! An invitation as text, and the new host's side of joining.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::ConnectErrorKind;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use muster_host::{files, machine};
use muster_schemas::{
    api::hosts::Join,
    codec,
    directory::ClusterDir,
    hosts::{Address, Applicant},
    ids::{Digest, Name, Uid},
};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Bus, certificates,
    identity::{Authority, Credential},
    roster,
    seat::{Endpoint, Membership, Seat},
    stored,
};

/// The digit is the format's version.
const PREFIX: &str = "muster1-";
const CHECK_LENGTH: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);
/// The keys that went out with an invitation, so that a join which was cut short can be repeated.
const ATTEMPT: &str = "joining";

/// It proves the cluster to the host, and the host to the cluster.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    /// The head is first.
    pub(crate) credential: Credential,
    pub(crate) certificate: String,
    /// If the invitation is for one host, by name.
    pub name: Option<Name>,
    pub is_for_standby: bool,
}

fn check_of(body: &str) -> String {
    format!("{:.CHECK_LENGTH$}", Digest::of(body.as_bytes()).to_string())
}

/// An invitation as one word.
pub fn seal(prefix: &str, value: &impl Serialize) -> String {
    let body = URL_SAFE_NO_PAD.encode(codec::encode(value));
    format!("{prefix}{body}{}", check_of(&body))
}

/// Mail and terminals break long lines, and people paste the whole command.
pub fn unseal<T: DeserializeOwned>(prefix: &str, text: &str, maker: &str) -> Result<T> {
    let text: String = text.split_whitespace().collect();
    let (_, rest) = text.split_once(prefix).with_context(|| format!("this is no invitation: `{maker}` prints one"))?;
    let parts = rest.split_at_checked(rest.len().saturating_sub(CHECK_LENGTH));
    let (body, _) = parts
        .filter(|(body, check)| check_of(body) == *check)
        .context("the invitation is cut short or altered: copy the whole line")?;
    Ok(codec::decode(&URL_SAFE_NO_PAD.decode(body)?)?)
}

impl Ticket {
    pub(crate) fn text(&self) -> String {
        seal(PREFIX, self)
    }

    pub fn parse(text: &str) -> Result<Self> {
        unseal(PREFIX, text, "muster invite")
    }
}

/// Leaves in `dir` all that the host's daemons need.
pub async fn join(dir: &ClusterDir, ticket: Ticket, name: Name, address: Option<Address>) -> Result<()> {
    certificates::trust(dir, &ticket.certificate)?;
    let credential = Credential { authority: Some(dir.authority()), ..ticket.credential };
    let head = credential.servers.first().context("the invitation names no controller")?.clone();
    let bus = Bus::connect_once(&credential).await.map_err(|error| match error.kind() {
        ConnectErrorKind::AuthorizationViolation => {
            anyhow!("the invitation has expired: `muster invite` makes another")
        }
        _ => anyhow!("cannot reach the cluster at {head}: {error}"),
    })?;
    let seeds = match stored::find::<(String, [String; 2])>(dir, ATTEMPT)? {
        Some((invitation, seeds)) if invitation == credential.seed => seeds,
        _ => [KeyPair::new_user().seed()?, KeyPair::new_user().seed()?],
    };
    stored::save(dir, ATTEMPT, &(&credential.seed, &seeds))?;
    let public = |seed| KeyPair::from_seed(seed).map(|key| key.public_key());
    let facts = Applicant {
        keys: [public(&seeds[0])?, public(&seeds[1])?],
        cpus: machine::cpus()?.len() as u32,
        memory_mb: machine::memory_mb()?.0,
        address: address.clone(),
    };
    let call = Join { name: name.clone(), owner: Uid(machine::own_uid()), facts };
    let Some(admission) = bus.ask(credential.name.parse()?, &call, PATIENCE).await else {
        bail!("the cluster's scheduler did not answer; `muster status` on {} shows its health", head.host);
    };
    let admission = admission?;
    for (file, bytes) in &admission.secrets {
        ensure!(Authority::SECRETS.contains(&file.as_str()), "the cluster sent a file that no standby needs");
        files::write_durably(&dir.state(file), &[bytes])?;
    }
    let membership =
        Membership { name, guest: admission.guest, duties: admission.duties, jwt: admission.jwt, seeds, address };
    let endpoint = Endpoint { site: credential.site, address: head, listens: true, membership: Some(membership) };
    endpoint.save(dir)?;
    roster::keep(&Seat { dir: dir.clone(), endpoint, roster: admission.roster })
}
