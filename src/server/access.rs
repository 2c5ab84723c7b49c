//! Who may use the server: the API key, and the checks that keep other sites' pages out.

use std::net::IpAddr;

use super::http::Head;
use super::refusal::{Outcome, Refusal};

pub struct Access {
    pub api_key: Option<String>,
    /// Names that the server goes by, beside `localhost` and addresses. `*` is any.
    pub hosts: Vec<String>,
    /// Sites whose pages may call it, such as `https://chat.example`. `*` is any.
    pub origins: Vec<String>,
}

impl Access {
    /// A hostile page can point a name of its own at this machine, but cannot hide that name.
    pub fn check_host(&self, head: &Head) -> Outcome<()> {
        let Some(name) = head.header("host").map(host_name) else { return Ok(()) };
        let is_local = name.rsplit('.').next() == Some("localhost");
        let listed = |allowed: &String| allowed == "*" || host_name(allowed) == name;
        if is_local || name.parse::<IpAddr>().is_ok() || self.hosts.iter().any(listed) {
            return Ok(());
        }
        Err(Refusal::new(403, format!("the host {name:?} is not allowed; see --allow-host")))
    }

    /// The page that made this request, if it is from another site and allowed.
    pub fn check_origin<'a>(&self, head: &'a Head) -> Outcome<Option<&'a str>> {
        let Some(origin) = head.header("origin") else { return Ok(None) };
        let listed = |allowed: &String| {
            allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin)
        };
        let authority = origin.split_once("://").map(|(_, authority)| authority);
        if self.origins.iter().any(listed) {
            Ok(Some(origin))
        } else if authority.zip(head.header("host")).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
        {
            Ok(None)
        } else {
            let message = format!("pages from {origin:?} are not allowed; see --allow-origin");
            Err(Refusal::new(403, message))
        }
    }

    pub fn check_key(&self, head: &Head) -> Outcome<()> {
        let Some(key) = &self.api_key else { return Ok(()) };
        let authorization = head.header("authorization").and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let offered = [bearer.map(|(_, token)| token.trim()), head.header("x-api-key")];
        if offered.into_iter().flatten().any(|offered| same_secret(offered, key)) {
            return Ok(());
        }
        let message = "missing or wrong API key; send it as 'Authorization: Bearer KEY'";
        Err(Refusal::new(401, message).code("invalid_api_key"))
    }
}

/// Without its port, its brackets or a final dot.
fn host_name(authority: &str) -> String {
    let name = match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split(':').next(),
    };
    name.unwrap_or_default().trim_end_matches('.').to_ascii_lowercase()
}

/// Takes as long wherever the first difference is.
fn same_secret(offered: &str, secret: &str) -> bool {
    let pairs = offered.bytes().zip(secret.bytes().cycle());
    let difference = pairs.fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
    (difference == 0) & (offered.len() == secret.len())
}
