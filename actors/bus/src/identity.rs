//! The cluster's keys, the credentials made with them, and the server configuration that trusts them.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use muster_host::files;
use muster_schemas::{
    api::{Call, hosts::Join},
    directory::{ClusterDir, Role},
    hosts::{Address, Duty, Host, Invitation},
    ids::{Name, Uid},
    limits,
    subjects::{Service, Subjects},
    time::Time,
};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{certificates, joining::Ticket, seat::Seat, stored};

const USER_CREDENTIAL_LIFE: Duration = Duration::from_secs(3600);
/// How long a compute host can speak for a user whose last job on it has ended.
pub(crate) const VOUCHED_LIFE: Duration = Duration::from_secs(600);
/// Of one connection of a user's. Each costs the server memory.
const USER_SUBSCRIPTIONS: u32 = 1024;

/// All that a process needs to join the bus as somebody.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    /// In the order in which to try them.
    pub servers: Vec<Address>,
    /// It does not move to a server that it hears of later.
    pub is_pinned: bool,
    /// The certificate to check theirs against. Unset: they are on loopback, without TLS.
    pub authority: Option<PathBuf>,
    pub site: String,
    pub name: String,
    pub jwt: String,
    pub seed: String,
}

#[derive(Serialize, Deserialize)]
struct Seeds {
    operator: String,
    system: String,
    account: String,
    users: String,
}

/// The signing keys. Only the cluster's owner can read them.
pub struct Authority {
    operator: KeyPair,
    system: KeyPair,
    account: KeyPair,
    /// A scoped key: whatever a credential signed with it claims, it gets one user's subjects.
    users: KeyPair,
    seat: Seat,
}

impl Authority {
    const FILE: &str = "keys";
    /// What a standby is given.
    pub(crate) const SECRETS: [&str; 2] = [Self::FILE, certificates::FILE];

    pub fn create_if_missing(dir: &ClusterDir) -> Result<()> {
        if !dir.state(Self::FILE).exists() {
            let account = || KeyPair::new_account().seed();
            let seeds = Seeds {
                operator: KeyPair::new_operator().seed()?,
                system: account()?,
                account: account()?,
                users: account()?,
            };
            stored::save(dir, Self::FILE, &seeds)?;
        }
        Ok(())
    }

    pub fn load(dir: &ClusterDir) -> Result<Self> {
        Self::of(Seat::load(dir)?)
    }

    pub fn of(seat: Seat) -> Result<Self> {
        let seeds: Seeds = stored::load(&seat.dir, Self::FILE)?;
        Ok(Self {
            operator: KeyPair::from_seed(&seeds.operator)?,
            system: KeyPair::from_seed(&seeds.system)?,
            account: KeyPair::from_seed(&seeds.account)?,
            users: KeyPair::from_seed(&seeds.users)?,
            seat,
        })
    }

    fn subjects(&self) -> Subjects {
        Subjects::new(&self.seat.endpoint.site)
    }

    /// nats-server's configuration, in the JSON form that it also reads.
    pub fn write_server_config(&self) -> Result<PathBuf> {
        let path = self.seat.dir.state("nats.json");
        let text = serde_json::to_string_pretty(&self.server_config()?)?;
        files::write_durably(&path, &[text.as_bytes()]).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Where this controller listens.
    pub fn address(&self) -> Result<Address> {
        Ok(self.seat.controllers().swap_remove(self.seat.place().context("this host is no controller")?))
    }

    fn server_config(&self) -> Result<Value> {
        let (subjects, name, seat) = (self.subjects(), "{{name()}}", &self.seat);
        let user_template = permissions(&[subjects.api(name, ">")], &[subjects.inbox(name, ">")]);
        let user_template = merged(user_template, json!({"subs": USER_SUBSCRIPTIONS}));
        // Whenever a credential for such a key was or will be issued.
        let revoked = seat.roster.members.iter().flat_map(|members| &members.revoked_keys);
        let revocations: BTreeMap<&String, u64> = revoked.map(|key| (key, 1 << 40)).collect();
        // A limit that is left out is zero.
        let limits =
            json!({"subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "conn": -1, "leaf": -1});
        let storage = json!({"mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1});
        let account = json!({
            "limits": merged(limits.clone(), storage),
            "revocations": revocations,
            "signing_keys": [{"kind": "user_scope", "key": self.users.public_key(), "role": "user", "template": user_template}],
        });
        let issue =
            |subject: &KeyPair, kind, claims| jwt(&self.operator, &subject.public_key(), kind, kind, claims, None);
        let address = self.address()?;
        let mut config = json!({
            "listen": address.to_string(),
            "max_payload": limits::MESSAGE_BYTES,
            "max_pending": 32 * limits::MESSAGE_BYTES,
            "operator": issue(&self.operator, "operator", json!({}))?,
            "system_account": self.system.public_key(),
            "resolver": "MEMORY",
            "resolver_preload": {
                self.system.public_key(): issue(&self.system, "account", json!({"limits": limits}))?,
                self.account.public_key(): issue(&self.account, "account", account)?,
            },
            // Left to itself, the server takes three quarters of what is free at its start for a limit.
            "jetstream": {"store_dir": seat.journal_dir(), "sync_interval": "always", "max_file_store": 1u64 << 50},
        });
        let own = seat.dir.state(certificates::SERVER_FILE);
        let tls = json!({"cert_file": own, "key_file": own, "min_version": "1.3", "timeout": 10});
        if seat.endpoint.listens {
            config["tls"] = merged(tls.clone(), json!({"handshake_first": true}));
            config["authorization"] = json!({"timeout": 10});
        }
        if seat.has_peers() {
            let peers = seat.controllers().into_iter().map(|peer| format!("nats-route://{}", peer.for_peers()));
            config["server_name"] = server_name(seat.place().unwrap_or_default()).into();
            config["cluster"] = json!({
                "name": "muster",
                "listen": address.for_peers().to_string(),
                "routes": peers.collect::<Vec<_>>(),
                // One connection keeps the order of messages, and a dead one is missed within seconds.
                "pool_size": -1,
                "ping_interval": "1s",
                "tls": merged(tls, json!({"ca_file": seat.dir.authority(), "verify": true})),
            });
        }
        Ok(config)
    }

    fn user_jwt(&self, key: &str, uid: Uid, life: Duration) -> Result<String> {
        let claims = json!({"issuer_account": self.account.public_key()});
        jwt(&self.users, key, "user", &uid.to_string(), claims, Some(Time::now() + life))
    }

    pub fn for_user(&self, uid: Uid) -> Result<Credential> {
        let key = KeyPair::new_user();
        let jwt = self.user_jwt(&key.public_key(), uid, USER_CREDENTIAL_LIFE)?;
        Ok(self.seat.credential(uid.to_string(), jwt, key.seed()?))
    }

    /// It is made out to a key of the host's, and so is revoked with it.
    pub fn vouch(&self, host: &Host, uid: Uid, is_lent: bool) -> Result<String> {
        self.user_jwt(&host.facts.keys[usize::from(is_lent)], uid, VOUCHED_LIFE)
    }

    /// What a node may publish, and what it may hear.
    fn node_subjects(&self, name: &Name) -> (Vec<String>, Vec<String>) {
        let subjects = self.subjects();
        let served = |service: Service| subjects.api("*", &service.route("*"));
        let heard = vec![
            served(Service::Steps(name.clone())),
            served(Service::Profiler(name.clone())),
            subjects.all_orders(name),
            subjects.roll_call(),
        ];
        (vec![subjects.reports(name), subjects.inbox("*", ">")], heard)
    }

    pub fn for_daemon(&self, role: &Role) -> Result<Credential> {
        let subjects = self.subjects();
        let claims = match role {
            Role::Gateway => permissions(&[subjects.api("*", ">")], &[subjects.inbox("*", ">")]),
            Role::Web => {
                // It speaks for any user, so it may only read.
                let routes = "scheduler.census scheduler.scraping scheduler.nodes scheduler.glance scheduler.diagnose \
                    scheduler.config scheduler.page accounting.jobs accounting.histories accounting.load accounting.page \
                    profiler.*.usage profiler.*.history profiler.*.page";
                let asked = routes.split(' ').map(|route| subjects.api("*", route));
                let heard = [subjects.api("*", &Service::Web.route("*")), subjects.inbox("*", "call.*")];
                permissions(&asked.chain([subjects.inbox("*", ">")]).collect::<Vec<_>>(), &heard)
            }
            Role::Federation => {
                let heard = [subjects.api("*", &Service::Federation.route("*")), subjects.inbox("*", ">")];
                permissions(&[subjects.api("*", ">"), subjects.inbox("*", ">")], &heard)
            }
            Role::Node(name) => {
                let (said, heard) = self.node_subjects(name);
                permissions(&said, &heard)
            }
            _ => permissions(&[">".into()], &[">".into()]),
        };
        self.mint(role.to_string(), claims, None)
    }

    pub(crate) fn account_key(&self) -> String {
        self.account.public_key()
    }

    /// For asking this host's own server about its health, and calling an election.
    pub(crate) fn for_monitor(&self) -> Result<Credential> {
        let said = ["$SYS.REQ.SERVER.*.HEALTHZ", "$SYS.REQ.SERVER.*.RAFTZ", "$NRG.V.*"].map(String::from);
        let (key, claims) = (KeyPair::new_user(), permissions(&said, &["_INBOX.>".into()]));
        let jwt = jwt(&self.system, &key.public_key(), "user", "monitor", claims, None)?;
        Ok(Credential {
            servers: vec![self.address()?],
            is_pinned: true,
            ..self.seat.credential("monitor".into(), jwt, key.seed()?)
        })
    }

    pub fn for_host(&self, name: &Name, host: &Host) -> Result<String> {
        let (mut said, mut heard) =
            if host.duties.contains(&Duty::Compute) { self.node_subjects(name) } else { Default::default() };
        said.push(self.subjects().api(host.guest, ">"));
        heard.push(self.subjects().inbox(host.guest, ">"));
        jwt(&self.account, &host.facts.keys[0], "user", name, permissions(&said, &heard), None)
    }

    /// The text of an invitation. Its credential can do nothing but ask to join.
    pub fn for_invitation(&self, guest: Uid, invitation: &Invitation) -> Result<String> {
        let subjects = self.subjects();
        let join = subjects.api(guest, &Service::Scheduler.route(Join::VERB));
        let claims = merged(permissions(&[join], &[subjects.inbox(guest, ">")]), json!({"subs": 4, "payload": 4096}));
        // The scheduler holds it to the second, and can say so. The server would only hang up.
        let mut credential = self.mint(guest.to_string(), claims, Some(invitation.expires.plus_seconds(60)))?;
        credential.servers.sort_by_key(|server| *server != self.seat.endpoint.address);
        credential.authority = None;
        let ticket = Ticket {
            credential,
            certificate: std::fs::read_to_string(self.seat.dir.authority())?,
            name: invitation.names.as_ref().filter(|names| names.len() == 1).map(|names| names[0].clone()),
            is_for_standby: invitation.duties.contains(&Duty::Standby),
        };
        Ok(ticket.text())
    }

    pub fn secrets(&self) -> Result<Vec<(String, Bytes)>> {
        let read = |name: &&str| Ok((name.to_string(), std::fs::read(self.seat.dir.state(name))?.into()));
        Self::SECRETS.iter().map(read).collect()
    }

    fn mint(&self, name: String, claims: Value, expires: Option<Time>) -> Result<Credential> {
        let key = KeyPair::new_user();
        let jwt = jwt(&self.account, &key.public_key(), "user", &name, claims, expires)?;
        Ok(self.seat.credential(name, jwt, key.seed()?))
    }
}

/// Of the server of the controller in this place.
pub fn server_name(place: usize) -> String {
    format!("controller{place}")
}

/// Whether this is the public key of a NATS user.
pub fn is_user_key(key: &str) -> bool {
    key.starts_with('U') && KeyPair::from_public_key(key).is_ok()
}

fn permissions(publish: &[String], subscribe: &[String]) -> Value {
    json!({"pub": {"allow": publish}, "sub": {"allow": subscribe}, "subs": -1, "data": -1, "payload": -1})
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

fn jwt(
    signer: &KeyPair,
    subject: &str,
    kind: &str,
    name: &str,
    claims: Value,
    expires: Option<Time>,
) -> Result<String> {
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let body = json!({
        "iss": signer.public_key(),
        "sub": subject,
        "name": name,
        // The server refuses to reload a configuration in which the operator differs by a byte.
        "iat": if kind == "operator" { 1 } else { Time::now().seconds() },
        "exp": expires.map_or(0, Time::seconds),
        "nats": merged(claims, json!({"type": kind, "version": 2})),
    });
    let signed = [header, body].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = URL_SAFE_NO_PAD.encode(signer.sign(signed.as_bytes())?);
    Ok(format!("{signed}.{signature}"))
}
