//! The cluster's keys, the credentials made with them, and the server configuration that trusts them.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use muster_schemas::{
    codec,
    directory::{ClusterDir, Role},
    ids::Uid,
    limits,
    subjects::{Service, Subjects},
    time::Time,
};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use muster_host::files;

const USER_CREDENTIAL_LIFE: Duration = Duration::from_secs(3600);

/// All that a process needs to join the bus as somebody.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub address: SocketAddr,
    pub site: String,
    pub name: String,
    pub jwt: String,
    pub seed: String,
}

/// What the processes of one run of a cluster must agree on.
#[derive(Serialize, Deserialize)]
pub struct Endpoint {
    pub port: u16,
    pub site: String,
}

impl Endpoint {
    const FILE: &str = "endpoint";

    pub fn load(dir: &ClusterDir) -> Result<Self> {
        read(dir, Self::FILE)
    }

    /// Finds a free port below those that the kernel hands to clients. Root takes a privileged
    /// one, so that no user can pose as the server while it restarts.
    pub fn choose(dir: &ClusterDir, site: &str) -> Result<()> {
        let tries = |range: std::ops::Range<u16>| (0..200).map(move |_| fastrand::u16(range.clone()));
        let privileged = tries(640..990).filter(|_| nix::unistd::geteuid().is_root());
        let is_free = |port: &u16| std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok();
        let port = privileged.chain(tries(10_000..32_000)).find(is_free).context("found no free port on loopback")?;
        Ok(files::write_durably(&dir.state(Self::FILE), &[&codec::encode(&Self { port, site: site.into() })])?)
    }
}

fn read<T: serde::de::DeserializeOwned>(dir: &ClusterDir, name: &str) -> Result<T> {
    let path = dir.state(name);
    let read = || anyhow::Ok(codec::decode(&std::fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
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
    endpoint: Endpoint,
}

impl Authority {
    const FILE: &str = "keys";

    pub fn create_if_missing(dir: &ClusterDir) -> Result<()> {
        if !dir.state(Self::FILE).exists() {
            let account = || KeyPair::new_account().seed();
            let seeds = Seeds {
                operator: KeyPair::new_operator().seed()?,
                system: account()?,
                account: account()?,
                users: account()?,
            };
            files::write_durably(&dir.state(Self::FILE), &[&codec::encode(&seeds)])?;
        }
        Ok(())
    }

    pub fn load(dir: &ClusterDir) -> Result<Self> {
        let seeds: Seeds = read(dir, Self::FILE)?;
        Ok(Self {
            operator: KeyPair::from_seed(&seeds.operator)?,
            system: KeyPair::from_seed(&seeds.system)?,
            account: KeyPair::from_seed(&seeds.account)?,
            users: KeyPair::from_seed(&seeds.users)?,
            endpoint: Endpoint::load(dir)?,
        })
    }

    fn subjects(&self) -> Subjects {
        Subjects::new(&self.endpoint.site)
    }

    /// nats-server's configuration, in the JSON form that it also reads.
    pub fn server_config(&self, dir: &ClusterDir) -> Result<String> {
        let (subjects, name) = (self.subjects(), "{{name()}}");
        let user_template = permissions(&[subjects.api(name, ">")], &[subjects.inbox(name, ">")]);
        // A limit that is left out is zero.
        let limits =
            json!({"subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "conn": -1, "leaf": -1});
        let storage = json!({"mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1});
        let account = json!({
            "limits": merged(limits.clone(), storage),
            "signing_keys": [{"kind": "user_scope", "key": self.users.public_key(), "role": "user", "template": user_template}],
        });
        let issue = |subject: &KeyPair, kind, claims| jwt(&self.operator, subject, kind, kind, claims, None);
        let config = json!({
            "listen": format!("{}:{}", Ipv4Addr::LOCALHOST, self.endpoint.port),
            "max_payload": limits::MESSAGE_BYTES,
            "max_pending": 32 * limits::MESSAGE_BYTES,
            "operator": issue(&self.operator, "operator", json!({}))?,
            "system_account": self.system.public_key(),
            "resolver": "MEMORY",
            "resolver_preload": {
                self.system.public_key(): issue(&self.system, "account", json!({"limits": limits}))?,
                self.account.public_key(): issue(&self.account, "account", account)?,
            },
            "jetstream": {"store_dir": dir.state("journal"), "sync_interval": "always"},
        });
        Ok(serde_json::to_string_pretty(&config)?)
    }

    pub fn for_user(&self, uid: Uid) -> Result<Credential> {
        let claims = json!({"issuer_account": self.account.public_key()});
        self.mint(&self.users, uid.to_string(), claims, Some(Time::now() + USER_CREDENTIAL_LIFE))
    }

    pub fn for_daemon(&self, role: &Role) -> Result<Credential> {
        let subjects = self.subjects();
        let claims = match role {
            Role::Gateway => permissions(&[subjects.api("*", ">")], &[subjects.inbox("*", ">")]),
            Role::Node(name) => {
                let served = |service: Service| subjects.api("*", &service.route("*"));
                let heard = [
                    served(Service::Steps(name.clone())),
                    served(Service::Profiler(name.clone())),
                    subjects.all_orders(name),
                    subjects.roll_call(),
                ];
                permissions(&[subjects.reports(name), subjects.inbox("*", ">")], &heard)
            }
            _ => permissions(&[">".into()], &[">".into()]),
        };
        self.mint(&self.account, role.to_string(), claims, None)
    }

    fn mint(&self, signer: &KeyPair, name: String, claims: Value, expires: Option<Time>) -> Result<Credential> {
        let user = KeyPair::new_user();
        Ok(Credential {
            address: (Ipv4Addr::LOCALHOST, self.endpoint.port).into(),
            site: self.endpoint.site.clone(),
            jwt: jwt(signer, &user, "user", &name, claims, expires)?,
            seed: user.seed()?,
            name,
        })
    }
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
    subject: &KeyPair,
    kind: &str,
    name: &str,
    claims: Value,
    expires: Option<Time>,
) -> Result<String> {
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let body = json!({
        "iss": signer.public_key(),
        "sub": subject.public_key(),
        "name": name,
        "iat": Time::now().seconds(),
        "exp": expires.map_or(0, Time::seconds),
        "nats": merged(claims, json!({"type": kind, "version": 2})),
    });
    let signed = [header, body].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = URL_SAFE_NO_PAD.encode(signer.sign(signed.as_bytes())?);
    Ok(format!("{signed}.{signature}"))
}
