//! Why a request gets no answer, in the shapes that OpenAI's and Anthropic's clients read.

use crate::error::Error;
use crate::json::{Value, object};

pub type Outcome<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
    /// OpenAI's name for the cause, where its clients act on one.
    pub code: Option<&'static str>,
    /// The request field at fault.
    pub field: Option<String>,
}

/// Until a job reaches the engine, whatever goes wrong is the request's doing.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::invalid(error.to_string())
    }
}

impl Refusal {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None, field: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(400, message)
    }

    pub fn shutting_down() -> Self {
        Self::new(503, "the server is shutting down")
    }

    /// Agents shorten their history when they see OpenAI's code or either API's words.
    pub fn too_long(prompt_tokens: usize, context_tokens: usize) -> Self {
        Self::invalid(format!(
            "prompt is too long: {prompt_tokens} tokens > {} maximum. This model's maximum context \
             length is {context_tokens} tokens; shorten the prompt, or serve with a larger --ctx",
            context_tokens - 1
        ))
        .code("context_length_exceeded")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self.status, 429 | 503)
    }

    pub fn for_openai(&self) -> Value {
        let kind = if self.status >= 500 { "server_error" } else { self.kind() };
        object! {"error": object! {
            "message": &self.message,
            "type": kind,
            "param": self.field.as_ref(),
            "code": self.code,
        }}
    }

    pub fn for_anthropic(&self) -> Value {
        object! {"type": "error", "error": object! {"type": self.kind(), "message": &self.message}}
    }

    fn kind(&self) -> &'static str {
        match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }
}
