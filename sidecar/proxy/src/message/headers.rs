use http::{HeaderMap, HeaderName, HeaderValue, header};

/// Headers that start with this are the proxy's own. Neither a client nor the app can set one.
const OWN_PREFIX: &str = "understudy-";

/// The protocol that a request asks to switch to, or that a reply has switched to.
pub(crate) const UPGRADE: HeaderName = HeaderName::from_static("understudy-upgrade");

/// Removes the headers that belong to one connection, and any that pose as the proxy's own.
pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    // The message has been framed and addressed already, and must stay so.
    let spared = |name: &&str| {
        ["keep-alive", "close", "content-length", "host"]
            .iter()
            .any(|it| name.eq_ignore_ascii_case(it))
    };
    let (mut doomed, mut has_connection) = (Vec::new(), false);
    for (name, value) in &*headers {
        if name == header::CONNECTION {
            has_connection = true;
            let named = tokens(value).filter(|name| !spared(name));
            doomed.extend(named.filter_map(|name| HeaderName::try_from(name).ok()));
        } else if is_hop_by_hop(name) {
            doomed.push(name.clone());
        }
    }
    for name in doomed.into_iter().chain(has_connection.then_some(header::CONNECTION)) {
        headers.remove(name);
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade")
        || name.starts_with(OWN_PREFIX)
}

/// Whether the comma-separated list in the header `name` has `token`, in any case.
pub(crate) fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    headers.get_all(name).iter().flat_map(tokens).any(|found| found.eq_ignore_ascii_case(token))
}

fn tokens(value: &HeaderValue) -> impl Iterator<Item = &str> {
    value.to_str().unwrap_or_default().split(',').map(str::trim)
}

/// Makes one header of all that are called `name`, and of `last` after them.
pub(crate) fn join(
    headers: &mut HeaderMap,
    name: HeaderName,
    separator: &[u8],
    last: Option<&[u8]>,
) {
    let values: Vec<_> = headers.get_all(&name).iter().map(AsRef::as_ref).chain(last).collect();
    if !values.is_empty()
        && let Ok(joined) = HeaderValue::from_bytes(&values.join(separator))
    {
        headers.insert(name, joined);
    }
}

/// Turns the proxy's mark of an upgrade back into HTTP/1's, and says whether there was one.
pub(crate) fn restore_upgrade(headers: &mut HeaderMap) -> bool {
    let Some(protocol) = headers.remove(UPGRADE) else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}

/// Whether the request's credentials log in the connection that carries it, not just itself.
pub(crate) fn authenticates_connection(headers: &HeaderMap) -> bool {
    headers.get_all(header::AUTHORIZATION).iter().any(|credentials| {
        let scheme = credentials.as_bytes().split(u8::is_ascii_whitespace).next();
        let is = |name: &[u8]| scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case(name));
        is(b"NTLM") || is(b"Negotiate")
    })
}

/// Whether the body has no transfer coding, or none but `chunked`.
pub(crate) fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    codings.next().is_none_or(|first| first.as_bytes().eq_ignore_ascii_case(b"chunked"))
        && codings.next().is_none()
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub(crate) fn content_type_starts_with(headers: &HeaderMap, prefix: &str) -> bool {
    let start = headers.get(header::CONTENT_TYPE).and_then(|it| it.as_bytes().get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}
