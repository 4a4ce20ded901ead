use std::net::IpAddr;

use http::header::{CONNECTION, COOKIE, EXPECT, Entry, FORWARDED, HOST, TE, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version};
use hyper::body::Body as _;

use super::rejection::Rejection;
use crate::message::{Request, headers};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// A client's address, ready to be put in each of its requests.
pub(super) struct Origin {
    ip: IpAddr,
    text: HeaderValue,
}

impl Origin {
    pub(super) fn new(ip: IpAddr) -> Self {
        let text = HeaderValue::try_from(ip.to_string()).expect("an address is plain ASCII");
        Self { ip, text }
    }

    /// Adds the address last, after whatever earlier proxies, or the client itself, have claimed.
    fn add_to(&self, headers: &mut HeaderMap) {
        if let Entry::Vacant(first) = headers.entry(FORWARDED_FOR) {
            first.insert(self.text.clone());
        } else {
            headers::join(headers, FORWARDED_FOR, b", ", Some(self.text.as_bytes()));
        }
        headers.entry(FORWARDED_PROTO).or_insert(const { HeaderValue::from_static("http") });
        if headers.contains_key(FORWARDED) {
            let element = match self.ip {
                IpAddr::V4(ip) => format!("for={ip}"),
                IpAddr::V6(ip) => format!("for=\"[{ip}]\""),
            };
            headers::join(headers, FORWARDED, b", ", Some(element.as_bytes()));
        }
    }
}

/// Puts a client's request into the [proxy's own form](crate::message), and returns whether it
/// asks to switch protocols.
pub(super) fn normalize(
    request: &mut Request,
    origin: &Origin,
    may_upgrade: bool,
) -> Result<bool, Rejection> {
    if request.method() == Method::CONNECT {
        return Err(Rejection::Connect);
    }
    move_host_to_header(request)?;
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    let may_upgrade = may_upgrade && version == Version::HTTP_11 && request.body().is_end_stream();
    request.extensions_mut().clear();

    let fields = request.headers_mut();
    if !headers::is_plainly_framed(fields) {
        return Err(Rejection::TransferCoding);
    }
    // After a switch to h2c, further requests would reach the app without being routed.
    let upgrade = fields.get(UPGRADE).cloned().filter(|_| {
        may_upgrade
            && headers::has_token(fields, CONNECTION, "upgrade")
            && !headers::has_token(fields, UPGRADE, "h2c")
    });
    let takes_trailers = headers::has_token(fields, TE, "trailers");
    headers::strip_hop_by_hop(fields);
    // The client is told to continue when its body is first read.
    fields.remove(EXPECT);
    if takes_trailers {
        fields.insert(TE, HeaderValue::from_static("trailers"));
    }
    if version == Version::HTTP_2 {
        headers::join(fields, COOKIE, b"; ", None);
    }
    origin.add_to(fields);
    Ok(upgrade.map(|protocol| fields.insert(headers::UPGRADE, protocol)).is_some())
}

fn move_host_to_header(request: &mut Request) -> Result<(), Rejection> {
    if let Some(authority) = request.uri().authority() {
        let host = authority.as_str().rsplit('@').next().unwrap_or_default();
        let host = HeaderValue::from_str(host).map_err(|_| Rejection::Host)?;
        let path = request.uri().path_and_query().map_or("/".into(), ToString::to_string);
        *request.uri_mut() = Uri::try_from(path).map_err(|_| Rejection::Host)?;
        request.headers_mut().insert(HOST, host);
    }
    match request.headers().get_all(HOST).iter().count() {
        1 => Ok(()),
        0 if request.version() == Version::HTTP_10 => {
            request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
            Ok(())
        }
        _ => Err(Rejection::Host),
    }
}
