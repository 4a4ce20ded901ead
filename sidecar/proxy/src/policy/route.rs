use http::Method;
use percent_encoding::percent_decode;

use super::Policy;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Empty matches any method.
    pub methods: Vec<Method>,
    /// Matches whole segments: `/a` matches `/a` and `/a/b`, but not `/ab`.
    pub path_prefix: String,
    pub to: Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Primary,
    /// The ready replicas, or the primary when there is none.
    Workers,
    /// The ready replicas and the primary alike.
    Any,
}

impl Policy {
    /// Where a request goes.
    ///
    /// The app gets the path as it came, and apps disagree on what an unusual one means. So the
    /// path is read both literally and as loosely as any app might. If that makes a difference,
    /// the request goes to the primary, where it is always safe.
    pub(crate) fn destination(&self, method: &Method, path: &str) -> Destination {
        let routes = || self.routes.iter().filter(|route| route.allows(method));
        let literal = routes().find(|route| is_under(path, &route.path_prefix));
        let Some(to) = literal.map(|route| route.to).filter(|to| *to != Destination::Primary)
        else {
            return Destination::Primary;
        };
        let Some(path) = loosely(path) else { return Destination::Primary };
        let loose = routes()
            .find(|route| loosely(&route.path_prefix).is_some_and(|it| is_under(&path, &it)));
        if loose.is_some_and(|route| route.to == to) { to } else { Destination::Primary }
    }

    /// Where a TCP connection goes, which has no method or path to match.
    pub(crate) fn stream_destination(&self) -> Destination {
        let matches_all = |route: &&Route| route.methods.is_empty() && route.path_prefix == "/";
        self.routes.iter().find(matches_all).map_or(Destination::Primary, |route| route.to)
    }
}

impl Route {
    fn allows(&self, method: &Method) -> bool {
        self.methods.is_empty() || self.methods.contains(method)
    }
}

fn is_under(path: &str, prefix: &str) -> bool {
    let rest = path.strip_prefix(prefix.trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The path decoded twice, in lower case, without empty segments or `;` parameters.
///
/// `None` if it has a dot segment or a NUL, which could lead anywhere.
fn loosely(path: &str) -> Option<String> {
    let once: Vec<u8> = percent_decode(path.as_bytes()).collect();
    let mut loose = String::with_capacity(path.len());
    for segment in percent_decode(&once).decode_utf8_lossy().split(['/', '\\']) {
        match segment.split(';').next().unwrap_or_default() {
            "" => {}
            "." | ".." => return None,
            name if name.contains('\0') => return None,
            name => loose.extend(["/", name]),
        }
    }
    loose.make_ascii_lowercase();
    Some(loose)
}

#[cfg(test)]
mod tests {
    use Destination::{Any, Primary, Workers};

    use super::*;

    fn policy() -> Policy {
        let route = |methods: &[Method], prefix: &str, to| Route {
            methods: methods.to_vec(),
            path_prefix: prefix.into(),
            to,
        };
        let routes = vec![
            route(&[], "/admin", Primary),
            route(&[], "/Jobs/", Any),
            route(&[Method::GET], "/", Workers),
        ];
        Policy { routes, ..Policy::default() }
    }

    #[test]
    fn the_first_match_wins_by_method_and_whole_segments() {
        for (method, path, expected) in [
            (Method::GET, "/admin", Primary),
            (Method::GET, "/admin/users", Primary),
            (Method::GET, "/administrator", Workers),
            (Method::GET, "/projects/a%2Fb//c%20d;v=1/..hidden", Workers),
            (Method::POST, "/Jobs", Any),
            (Method::POST, "/Jobs/1", Any),
            (Method::POST, "/other", Primary),
        ] {
            assert_eq!(policy().destination(&method, path), expected, "{method} {path}");
        }
    }

    #[test]
    fn no_spelling_of_a_primarys_path_reaches_a_worker() {
        for path in [
            "/x/../admin",
            "/./admin",
            "/x/%2e%2E/admin",
            "/x/%252e%252e/admin",
            "/x/..;/admin",
            "/x\\..\\admin",
            "/x%2f..%2fadmin",
            "/Jobs/../admin",
            "//admin",
            "/%61dmin",
            "/admin%2Fusers",
            "/admin;x/users",
            "/admin%00",
            "/ADMIN",
        ] {
            assert_eq!(policy().destination(&Method::GET, path), Primary, "{path}");
        }
    }

    #[test]
    fn a_tcp_connection_matches_only_a_route_without_conditions() {
        let mut policy = policy();
        assert_eq!(policy.stream_destination(), Primary);
        policy.routes[2].methods.clear();
        assert_eq!(policy.stream_destination(), Workers);
    }
}
