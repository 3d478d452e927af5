//! Which page a request is for, and who may have it.

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, StatusCode,
    header::{self, HeaderValue},
    http::request::Parts,
};
use muster_schemas::{
    api::{Refusal, metrics::GetScraping},
    ids::{Selector, Uid},
    text::digits,
};

use crate::{Site, dashboard, metrics};

type Response = hyper::Response<Full<Bytes>>;

const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";

fn response(status: StatusCode, kind: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, muster_pages::html::POLICY),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let more = match status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "GET, HEAD")),
        _ => None,
    };
    let headers = headers.into_iter().chain(more).map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

fn refuse(status: StatusCode, why: impl std::fmt::Display) -> Response {
    response(status, TEXT, format!("{why}\n"))
}

pub async fn respond(site: &Site, request: Parts, is_our_host: bool) -> Response {
    if !is_our_host {
        return refuse(StatusCode::FORBIDDEN, "This server does not go by that name; HttpHosts lists further names.");
    } else if ![Method::GET, Method::HEAD].contains(&request.method) {
        return refuse(StatusCode::METHOD_NOT_ALLOWED, "Everything here is read-only.");
    }
    let path: Vec<&str> = request.uri.path().split('/').filter(|part| !part.is_empty()).collect();
    let answer = match path[..] {
        ["metrics"] => Ok(response(StatusCode::OK, TEXT, metrics::index())),
        ["metrics", name] => scrape(site, &request, name).await,
        ["d", token, ref page @ ..] if let Some(viewer) = site.tokens.holder(token) => {
            show(site, &request, viewer, page).await
        }
        _ => Ok(refuse(StatusCode::UNAUTHORIZED, "Open the link that `muster status` prints.")),
    };
    answer.unwrap_or_else(|refusal| refuse(StatusCode::SERVICE_UNAVAILABLE, refusal))
}

async fn show(site: &Site, request: &Parts, viewer: Uid, page: &[&str]) -> Result<Response, Refusal> {
    let _turn = site.pages.acquire().await;
    let parameter = |name| request.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let missing = |why| Ok(refuse(StatusCode::NOT_FOUND, why));
    let html = match page {
        // The links in a page are relative, so that only its address has the token.
        [] if !request.uri.path().ends_with('/') => {
            let mut moved = refuse(StatusCode::TEMPORARY_REDIRECT, "The link ends with a slash.");
            moved.headers_mut().extend(
                HeaderValue::try_from(format!("{}/", site.tokens.mint(viewer))).map(|to| (header::LOCATION, to)),
            );
            return Ok(moved);
        }
        [] => dashboard::front(site, viewer, parameter("days").and_then(digits)).await,
        // A form writes a space as `+`, and the `+` of a component's id as `%2B`.
        ["job"] => {
            match parameter("id").and_then(|id| id.trim_matches('+').replace("%2B", "+").parse::<Selector>().ok()) {
                Some(selector) => dashboard::report(site, viewer, Selector { step: None, ..selector }).await,
                None => return missing("That is not a job's id."),
            }
        }
        _ => return missing("There is no such page."),
    };
    match html {
        Err(Refusal::UnknownJob) => missing("There is no such job, or PrivateData keeps it from you."),
        html => Ok(response(StatusCode::OK, HTML, html?)),
    }
}

async fn scrape(site: &Site, request: &Parts, name: &str) -> Result<Response, Refusal> {
    let _turn = site.scrapes.acquire().await;
    let header =
        |name| request.headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok()).unwrap_or_default();
    let bearer = header(header::AUTHORIZATION).split_once(' ').filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    let holder = bearer.and_then(|(_, token)| site.tokens.holder(token.trim()));
    let may = site.ask(holder.unwrap_or(site.owner), &GetScraping {}).await?;
    if !may.anybody && holder.is_none() {
        let why = "PrivateData or MetricsAuthUsers is set: send the token of `muster status --json` as a bearer token.";
        return Ok(refuse(StatusCode::UNAUTHORIZED, why));
    } else if !may.anybody && !may.caller {
        return Ok(refuse(StatusCode::FORBIDDEN, "Only operators and MetricsAuthUsers may read the metrics."));
    }
    let is_open = header(header::ACCEPT).contains("application/openmetrics-text");
    Ok(match metrics::scrape(site, name).await? {
        Some(text) => response(StatusCode::OK, if is_open { OPENMETRICS } else { PROMETHEUS }, text),
        None => refuse(StatusCode::NOT_FOUND, metrics::index()),
    })
}
