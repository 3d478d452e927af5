//! A cluster is its own certificate authority. Only controllers have certificates; other hosts just check them.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result};
use muster_host::files;
use muster_schemas::directory::ClusterDir;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, PKCS_ED25519,
};
use serde::{Deserialize, Serialize};

use crate::stored;

/// Every controller's certificate has this name, so that clients need not know which one they reach.
pub const SERVER_NAME: &str = "muster";
pub(crate) const FILE: &str = "authority";
/// A controller's certificate and key.
pub const SERVER_FILE: &str = "server.pem";

#[derive(Serialize, Deserialize)]
struct Kept {
    key: String,
    certificate: String,
}

fn authority_facts() -> CertificateParams {
    let mut facts = CertificateParams::default();
    facts.distinguished_name.push(DnType::CommonName, "Muster");
    facts.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    facts
}

/// Puts the authority's certificate where every user can read it.
pub(crate) fn trust(dir: &ClusterDir, certificate: &str) -> Result<()> {
    if fs::read_to_string(dir.authority()).ok().as_deref() != Some(certificate) {
        files::write_durably(&dir.authority(), &[certificate.as_bytes()])?;
    }
    Ok(fs::set_permissions(dir.authority(), fs::Permissions::from_mode(0o644))?)
}

fn create_authority_if_missing(dir: &ClusterDir) -> Result<()> {
    if !dir.state(FILE).exists() {
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = authority_facts().self_signed(&key)?.pem();
        stored::save(dir, FILE, &Kept { key: key.serialize_pem(), certificate })?;
    }
    trust(dir, &stored::load::<Kept>(dir, FILE)?.certificate)
}

/// Controllers check each other's by address, and show theirs both as client and as server.
pub fn certify_server(dir: &ClusterDir, host: &str, file: &str) -> Result<()> {
    create_authority_if_missing(dir)?;
    let issuer = Issuer::new(authority_facts(), KeyPair::from_pem(&stored::load::<Kept>(dir, FILE)?.key)?);
    let mut facts = CertificateParams::new([SERVER_NAME.into(), host.into()])?;
    facts.distinguished_name.push(DnType::CommonName, SERVER_NAME.to_owned() + " controller");
    facts.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let key = KeyPair::generate_for(&PKCS_ED25519)?;
    let parts = [facts.signed_by(&key, &issuer)?.pem(), key.serialize_pem()];
    files::write_durably(&dir.state(file), &parts.each_ref().map(String::as_bytes))
        .context("cannot write the server's certificate")
}
