//! Requests to the hub: redirects, the token, retries, and what each refusal means.

use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use super::curl::{Curl, Head};
use super::settings;
use crate::error::{Error, Result, note};
use crate::json::{self, Value};

const MAX_REDIRECTS: usize = 10;
const MAX_JSON_BYTES: u64 = 32 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const SIGN_IN: &str = "set HF_TOKEN, or run hf auth login";

/// For one repository.
pub struct Client {
    pub repository: String,
    pub endpoint: String,
    token: Option<String>,
}

pub struct Response {
    pub head: Head,
    pub body: Curl,
    /// After redirects.
    url: String,
}

pub enum Failure {
    /// Trying again may help, after as many seconds as the server asked for.
    Transient(Error, Option<u64>),
    Final(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

/// How long to keep trying. The pause doubles each time.
#[derive(Clone, Copy)]
pub struct Retries {
    pub count: u32,
    /// A rate limit that lasts longer is reported.
    pub longest_wait_s: u64,
}

impl Retries {
    pub const FEW: Self = Self { count: 2, longest_wait_s: 10 };

    /// The count starts afresh whenever a failed attempt has raised `progress`.
    pub fn run<T>(
        self,
        progress: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let before = progress();
            let (error, wait_s) = match attempt() {
                Ok(done) => return Ok(done),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(error, wait_s)) => (error, wait_s.unwrap_or(0)),
            };
            if progress() > before {
                failures = 0;
                continue;
            }
            if failures == self.count || wait_s > self.longest_wait_s {
                return Err(error);
            }
            if wait_s > Self::FEW.longest_wait_s {
                note!("note: waiting {wait_s} s, as the hub asks");
            }
            std::thread::sleep((FIRST_PAUSE * (1 << failures)).max(Duration::from_secs(wait_s)));
            failures += 1;
        }
    }
}

impl Client {
    pub fn new(repository: &str) -> Result<Self> {
        if settings::is_offline() {
            let error =
                Error::new(format!("{repository} would have to be fetched, in offline mode"));
            return Err(error.cure("unset HF_HUB_OFFLINE; pulsar list shows what is here"));
        }
        let endpoint = settings::endpoint();
        if origin(&endpoint).is_none() {
            let error = Error::new("HF_ENDPOINT is not a web address");
            return Err(error.cure("begin it with https://, or unset it"));
        }
        Ok(Self { repository: repository.into(), endpoint, token: settings::token()? })
    }

    pub fn get(&self, url: &str, range: Option<Range<u64>>) -> Result<Response, Failure> {
        let (mut url, mut token) = (url.to_owned(), self.token.as_ref());
        for _ in 0..=MAX_REDIRECTS {
            token = token.filter(|_| origin(&url) == origin(&self.endpoint));
            let mut headers = vec![format!("User-Agent: pulsar/{}", env!("CARGO_PKG_VERSION"))];
            headers.extend(token.map(|token| format!("Authorization: Bearer {token}")));
            headers
                .extend(range.iter().map(|it| format!("Range: bytes={}-{}", it.start, it.end - 1)));
            let mut body = Curl::get(&url, &headers)?;
            let head = body.head().map_err(|error| self.broken(error))?;
            match (head.status, head.field("location")) {
                (200 | 206, _) => return Ok(Response { head, body, url }),
                (300..400, Some(location)) => url = follow(&url, location)?,
                _ => return Err(self.refusal(&head, origin(&url) == origin(&self.endpoint))),
            }
        }
        Err(Error::new("the hub redirects in a circle").cure("check HF_ENDPOINT").into())
    }

    /// A document, and the address of its next page.
    pub fn json(&self, url: &str) -> Result<(Value, Option<String>)> {
        let attempt = || {
            let (Response { head, body, url }, mut bytes) = (self.get(url, None)?, Vec::new());
            body.take(MAX_JSON_BYTES)
                .read_to_end(&mut bytes)
                .map_err(|error| self.broken(error))?;
            let value =
                json::parse(&String::from_utf8_lossy(&bytes)).map_err(|_| self.nonsense())?;
            Ok((value, head.next_page().map(|next| follow(&url, next)).transpose()?))
        };
        Retries::FEW.run(|| 0, attempt)
    }

    pub fn broken(&self, cause: impl ToString) -> Failure {
        let error = Error::new(format!("the connection to the hub failed: {}", self.quote(cause)));
        let cure = "check the network, https_proxy and HF_ENDPOINT, and run this again to resume";
        Failure::Transient(error.cure(cure), None)
    }

    pub fn nonsense(&self) -> Error {
        Error::new(format!("the answer about {} is not that of a model hub", self.repository))
            .cure("check HF_ENDPOINT, and whether this network wants you to sign in")
    }

    pub fn gated(&self) -> Error {
        let repository = &self.repository;
        let error = Error::new(format!("{repository} is gated"))
            .cure(format!("accept its terms at https://huggingface.co/{repository}"));
        match self.token {
            Some(_) => error.cure("with the account of your token (HF_TOKEN, or hf auth login)"),
            None => error.cure(format!("then {SIGN_IN}")),
        }
    }

    fn refusal(&self, head: &Head, is_hub: bool) -> Failure {
        let (repository, status) = (&self.repository, head.status);
        let said = head.field("x-error-message").map(|text| format!(": {}", self.quote(text)));
        let answer = format!("HTTP {status}{}", said.unwrap_or_default());
        let error = |cause: &str| Error::new(format!("{repository}: {cause} ({answer})"));
        let wait_s = head.retry_after_s();
        match (status, head.field("x-error-code")) {
            (_, Some("GatedRepo")) => self.gated().into(),
            (429, _) => {
                let wait = wait_s.map_or("a few minutes".into(), |wait_s| format!("{wait_s} s"));
                let error = error("the hub's rate limit is reached")
                    .cure(format!("wait {wait}, and run this again to resume"));
                let cure = format!("for a higher limit, {SIGN_IN}");
                Failure::Transient(
                    if self.token.is_some() { error } else { error.cure(cure) },
                    wait_s,
                )
            }
            // A signed address can expire, and the next try gets a new one.
            _ if status >= 500 || status == 408 || !is_hub => Failure::Transient(
                error("the hub failed").cure("run this again later to resume"),
                wait_s,
            ),
            (_, Some("EntryNotFound" | "RevisionNotFound")) => {
                error("a file has gone from the hub").cure("run this again").into()
            }
            (401, None) if self.token.is_some() => error("the hub refused your token")
                .cure(format!(
                    "make a new one at https://huggingface.co/settings/tokens, and {SIGN_IN}"
                ))
                .into(),
            (401 | 403 | 404, _) => error("the repository was not found, or is not open to you")
                .cure(format!("check the name; if it is private or gated, {SIGN_IN}"))
                .into(),
            _ => error("the hub refused").cure("check HF_ENDPOINT").into(),
        }
    }

    /// A server's words, fit for a message.
    fn quote(&self, text: impl ToString) -> String {
        let text = text.to_string().replace(char::is_control, " ");
        let text = self.token.iter().fold(text, |text, token| text.replace(token, "[token]"));
        text.chars().take(300).collect()
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<&str> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    let path_bytes = rest.find(['/', '?', '#']).map_or(0, |at| rest.len() - at);
    Some(&url[..url.len() - path_bytes])
}

/// Where `location` leads from `url`.
fn follow(url: &str, location: &str) -> Result<String> {
    let (scheme, path) =
        (url.split("//").next().unwrap_or(""), url.split('?').next().unwrap_or(""));
    let next = match location {
        _ if origin(location).is_some() => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}{location}"),
        _ if location.starts_with('/') => format!("{}{location}", origin(url).unwrap_or("")),
        _ if location.starts_with('?') => format!("{path}{location}"),
        _ => format!("{}{location}", path.trim_end_matches(|c| c != '/')),
    };
    if scheme == "https:" && !next.starts_with(scheme) {
        let error = Error::new("the hub redirects from HTTPS to plain HTTP");
        return Err(error.cure("check HF_ENDPOINT and your proxy"));
    }
    Ok(next.replace(' ', "%20"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_and_never_leaves_https() {
        let from = |location| follow("https://a/b/c?d/e", location).ok();
        for (location, want) in [("/x", "a/x"), ("x", "a/b/x"), ("?x", "a/b/c?x"), ("//z/x", "z/x")]
        {
            assert_eq!(from(location), Some(format!("https://{want}")));
        }
        assert_eq!(from("http://a/x"), None);
    }

    #[test]
    fn only_the_same_scheme_host_and_port_are_one_origin() {
        assert_eq!(origin("https://a/b"), origin("https://a"));
        for other in ["http://a/", "https://a:1/", "https://a.b/", "https://a@b/"] {
            assert_ne!(origin(other), origin("https://a"));
        }
    }
}
