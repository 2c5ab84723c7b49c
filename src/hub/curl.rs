//! One GET by a curl child process. It follows no redirect, so the caller decides who sees a token.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::settings::TOKEN_VARIABLES;
use crate::error::{Error, Result};

/// `--disable` leaves out the user's .curlrc, which could follow redirects or log headers.
const ARGUMENTS: &str = "--disable --silent --show-error --include --suppress-connect-headers \
    --globoff --no-buffer --proto =http,https --connect-timeout 15 --speed-limit 1 --speed-time 60 \
    --config -";
const MAX_HEAD_BYTES: u64 = 256 << 10;

#[derive(Debug, Default)]
pub struct Head {
    pub status: u16,
    fields: Vec<(String, String)>,
}

/// Reading gives the body, and fails if that was cut short. Dropping it ends the transfer.
pub struct Curl {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Curl {
    /// The address and the headers go in by a pipe, since anyone can read a process's arguments.
    pub fn get(url: &str, headers: &[String]) -> Result<Self> {
        let mut command = Command::new("curl");
        command.args(ARGUMENTS.split(' '));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        for variable in TOKEN_VARIABLES {
            command.env_remove(variable);
        }
        let mut child = command.spawn().map_err(|error| {
            Error::new(format!("cannot start curl: {error}"))
                .cure("install curl, and put it on PATH")
        })?;
        let options = headers.iter().map(|header| ("header", &**header)).chain([("url", url)]);
        let config: String = options.map(|(key, value)| option(key, value)).collect();
        // If curl has ended already, its own message says why.
        let _ = child.stdin.take().expect("it is piped").write_all(config.as_bytes());
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, output })
    }

    pub fn head(&mut self) -> io::Result<Head> {
        Head::parse(&mut self.output).ok_or_else(|| {
            let has_ended = self.output.fill_buf().is_ok_and(<[u8]>::is_empty);
            let failure = has_ended.then(|| self.finish().err()).flatten();
            failure.unwrap_or_else(|| io::Error::other("the answer is not HTTP"))
        })
    }

    fn finish(&mut self) -> io::Result<()> {
        let mut message = Vec::new();
        if let Some(mut stderr) = self.child.stderr.take() {
            stderr.read_to_end(&mut message)?;
        }
        let (status, message) = (self.child.wait()?, String::from_utf8_lossy(&message));
        match message.lines().next() {
            _ if status.success() => Ok(()),
            Some(line) => Err(io::Error::other(line)),
            None => Err(io::Error::other(format!("curl ended with {status}"))),
        }
    }
}

fn option(key: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, "");
    format!("{key} = \"{value}\"\n")
}

impl Read for Curl {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.output.read(buffer)? {
            0 if !buffer.is_empty() => self.finish().map(|()| 0),
            bytes => Ok(bytes),
        }
    }
}

impl Drop for Curl {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Head {
    /// Passes over interim answers, such as 103.
    fn parse(input: impl BufRead) -> Option<Self> {
        let lines = input.take(MAX_HEAD_BYTES).split(b'\n').map_while(io::Result::ok);
        let mut lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
        loop {
            let status = lines.next()?.strip_prefix("HTTP/")?.split(' ').nth(1)?.parse().ok()?;
            let mut fields = Vec::new();
            while let Some(line) = Some(lines.next()?).filter(|line| !line.is_empty()) {
                let (name, value) = line.split_once(':').unwrap_or_default();
                fields.push((name.to_ascii_lowercase(), value.trim().to_owned()));
            }
            if status >= 200 {
                return Some(Self { status, fields });
            }
        }
    }

    /// `name` is in lower case.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|field| field.0 == name).map(|field| &*field.1)
    }

    /// Where in the file the body begins.
    pub fn first_byte(&self) -> Option<u64> {
        match self.status {
            206 => {
                self.field("content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
            }
            _ => Some(0),
        }
    }

    pub fn next_page(&self) -> Option<&str> {
        let mut links = self.field("link")?.split('<').filter_map(|link| link.split_once('>'));
        links.find(|link| link.1.replace('"', "").contains("rel=next")).map(|link| link.0)
    }

    /// How long a rate limit lasts.
    pub fn retry_after_s(&self) -> Option<u64> {
        let window =
            || self.field("ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t="));
        self.field("retry-after").or_else(window)?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz;

    const ANSWER: &str = "HTTP/1.1 103 Early\r\n\r\nHTTP/2 206 \r\nContent-Range: bytes 7-9/10\r\n\
        link: <a>; rel=\"prev\", <b>; rel=\"next\"\r\nratelimit: \"api\";r=0;t=55\r\n\r\nbody";

    #[test]
    fn a_head_is_read_up_to_the_body() {
        let mut rest = ANSWER.as_bytes();
        let head = Head::parse(&mut rest).unwrap();
        assert_eq!((head.first_byte(), head.next_page()), (Some(7), Some("b")));
        assert_eq!((head.retry_after_s(), rest), (Some(55), &b"body"[..]));
    }

    #[test]
    fn a_fuzzed_head_is_refused_or_final() {
        fuzz("hub", 2000, [ANSWER], |bytes| {
            let Some(head) = Head::parse(bytes) else { return false };
            let _ = (head.first_byte(), head.retry_after_s());
            assert!(head.status >= 200);
            assert_eq!(option("url", head.next_page().unwrap_or_default()).lines().count(), 1);
            true
        });
    }
}
