//! The port, its TLS, and the names by which it may be reached.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use hyper::{header::HOST, http::uri::Authority, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use muster_schemas::{config::Http, directory::ClusterDir};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig, crypto,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tracing::info;

use crate::{Site, routes};

const CONNECTIONS: usize = 512;
/// For a handshake or the head of a request.
const SLOWEST_CLIENT: Duration = Duration::from_secs(10);
const LONGEST_CONNECTION: Duration = Duration::from_secs(600);
const HEAD_BYTES: usize = 32 << 10;

pub struct Listener {
    pub settings: Http,
    pub url: String,
    accepting: JoinHandle<()>,
}

impl Listener {
    pub async fn open(site: &Rc<Site>, dir: &ClusterDir, settings: Http) -> Result<Self> {
        let tls = tls(&settings)?;
        let socket = match settings.address {
            Some(address) => TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?,
            None => bind_usual_port(dir).await?,
        };
        let address = socket.local_addr()?;
        let mut names = settings.hosts.clone();
        names.extend((!address.ip().is_loopback()).then(|| muster_host::machine::host_name().to_ascii_lowercase()));
        let named = names.first().filter(|_| !settings.hosts.is_empty() || address.ip().is_unspecified());
        let authority = named.map_or(address.to_string(), |name| format!("{name}:{}", address.port()));
        let url = format!("{}://{authority}", if tls.is_some() { "https" } else { "http" });
        info!("serving {url}");
        Ok(Self { settings, url, accepting: tokio::task::spawn_local(accept(site.clone(), socket, tls, names.into())) })
    }

    /// Its connections end too.
    pub async fn close(self) {
        self.accepting.abort();
        let _ = self.accepting.await;
    }
}

fn tls(settings: &Http) -> Result<Option<TlsAcceptor>> {
    let (certificate, key) = match (&settings.certificate, &settings.key) {
        (Some(certificate), Some(key)) => (certificate, key),
        (None, None) if settings.address.is_none_or(|address| address.ip().is_loopback()) => return Ok(None),
        (None, None) => bail!("an HttpAddress off loopback needs HttpCertificate and HttpKey"),
        _ => bail!("HttpCertificate and HttpKey go together"),
    };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("cannot read the certificate {}", certificate.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read the key {}", key.display()))?;
    #[expect(deprecated, reason = "it is the provider that the bus has; the others need a C toolchain of their own")]
    let builder = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
    let config = builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key);
    Ok(Some(Arc::new(config.context("cannot use HttpCertificate with HttpKey")?).into()))
}

/// A scraper is configured once, so the cluster keeps its port for as long as nobody else takes it.
async fn bind_usual_port(dir: &ClusterDir) -> Result<TcpListener> {
    let path = dir.state("web-port");
    let usual: Option<u16> = std::fs::read_to_string(&path).ok().and_then(|text| text.trim().parse().ok());
    for port in usual.into_iter().chain((0..200).map(|_| fastrand::u16(11_000..32_000))) {
        if let Ok(socket) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
            if usual != Some(port) {
                muster_host::files::write_durably(&path, &[format!("{port}\n").as_bytes()])?;
            }
            return Ok(socket);
        }
    }
    bail!("found no free port on loopback")
}

async fn accept(site: Rc<Site>, socket: TcpListener, tls: Option<TlsAcceptor>, names: Rc<[String]>) {
    let (room, mut connections) = (Arc::new(Semaphore::new(CONNECTIONS)), JoinSet::new());
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = socket.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let (site, tls, names) = (site.clone(), tls.clone(), names.clone());
        connections.spawn_local(tokio::time::timeout(LONGEST_CONNECTION * 2, async move {
            let (_place, local) = (place, stream.local_addr().ok()?);
            stream.set_nodelay(true).ok()?;
            match tls {
                Some(tls) => {
                    let stream = tokio::time::timeout(SLOWEST_CLIENT, tls.accept(stream)).await.ok()?.ok()?;
                    converse(&site, stream, local, &names).await
                }
                None => converse(&site, stream, local, &names).await,
            }
        }));
    }
}

async fn converse(
    site: &Site,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    local: SocketAddr,
    names: &[String],
) -> Option<()> {
    let service = service_fn(|request: hyper::Request<_>| async move {
        let host = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let is_ours = host.is_some_and(|host| is_our_name(host.host(), local, names));
        Ok::<_, Infallible>(routes::respond(site, request.into_parts().0, is_ours).await)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(SLOWEST_CLIENT).max_buf_size(HEAD_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if tokio::time::timeout(LONGEST_CONNECTION, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok()?;
    }
    Some(())
}

/// A page of another site can make its own name lead here, and the browser then lets it read the reply.
fn is_our_name(host: &str, local: SocketAddr, names: &[String]) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.is_loopback() || address == local.ip().to_canonical())
        || names.iter().map(String::as_str).chain(["localhost"]).any(|name| name.eq_ignore_ascii_case(host))
}
