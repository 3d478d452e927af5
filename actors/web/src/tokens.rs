//! A token is a uid, signed with a key that only the cluster has.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use muster_schemas::{directory::ClusterDir, ids::Uid, text::digits};
use ring::hmac;

const KEY_BYTES: usize = 32;

pub struct Tokens(hmac::Key);

impl Tokens {
    pub fn load(dir: &ClusterDir) -> Result<Self> {
        let path = dir.state("web-key");
        let mut key = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if key.len() != KEY_BYTES {
            key.resize(KEY_BYTES, 0);
            getrandom::fill(&mut key).ok().context("the kernel gives no random bytes")?;
            muster_host::files::write_durably(&path, &[&key])?;
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &key)))
    }

    pub fn mint(&self, uid: Uid) -> String {
        format!("{uid}.{}", URL_SAFE_NO_PAD.encode(hmac::sign(&self.0, &uid.0.to_be_bytes())))
    }

    pub fn holder(&self, token: &str) -> Option<Uid> {
        let (uid, signature) = token.split_once('.')?;
        let uid: Uid = digits(uid)?;
        hmac::verify(&self.0, &uid.0.to_be_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok().map(|()| uid)
    }
}
