//! Every failure as a kind, a message and the field at fault. It crosses the pipe from a worker as it is.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use plimsoll_engine::{Cause, InvalidRequest, OptionError, Problem};
use plimsoll_guard::Plan;
use plimsoll_placement::SettingsError;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What went wrong. It decides the HTTP status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub enum Kind {
    /// 400: the request or its settings are wrong.
    #[serde(rename = "invalid_request_error")]
    Invalid,
    /// 400: the model is damaged, or cannot be run.
    #[serde(rename = "unreadable_model")]
    Unreadable,
    /// 401: the key is missing or wrong.
    #[serde(rename = "authentication_error")]
    Unauthorized,
    /// 403: a foreign origin or host, or a model outside the allowed folders.
    #[serde(rename = "permission_error")]
    Forbidden,
    /// 404: no such model or route.
    #[serde(rename = "not_found_error")]
    NotFound,
    /// 405: the route has no such method.
    #[serde(rename = "method_not_allowed")]
    Method,
    /// 409: the load does not fit, or a hold forbids it.
    #[serde(rename = "refused")]
    Refused,
    /// 409: the load was cancelled.
    #[serde(rename = "cancelled")]
    Cancelled,
    /// 413: the request, or its answer, needs more memory than one may have.
    #[serde(rename = "request_too_large")]
    TooLarge,
    /// 429: the queue is full.
    #[serde(rename = "queue_full")]
    QueueFull,
    /// 500: a download, a disk or a device failed.
    #[serde(rename = "server_error")]
    Failed,
    /// 503: a worker or the server stopped, and another try may succeed.
    #[serde(rename = "unavailable")]
    Unavailable,
}

/// Why a request, or the server itself, failed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// The cause, in a sentence.
    pub message: String,
    /// What went wrong.
    #[serde(rename = "type")]
    pub kind: Kind,
    /// The field at fault.
    pub param: Option<String>,
    /// OpenAI's code for it, where clients look for one.
    pub code: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plan: Option<Box<Plan>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore, value_type = Object)]
    pub(crate) overflow: Option<Box<Overflow>>,
}

/// A prompt that is longer than the context. Each dialect has its own words for that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Overflow {
    /// With its unit, which is not always tokens.
    pub(crate) size: String,
    pub(crate) context: usize,
}

/// The body of every answer that is not a success.
#[derive(Serialize, ToSchema)]
pub(crate) struct ErrorBody {
    error: Error,
    /// The plan of a load that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Box<Plan>>,
}

impl Kind {
    /// An error of this kind.
    pub fn because(self, message: impl Display) -> Error {
        Error {
            kind: self,
            message: message.to_string(),
            param: None,
            code: None,
            plan: None,
            overflow: None,
        }
    }

    pub(crate) fn status(self) -> StatusCode {
        match self {
            Self::Invalid | Self::Unreadable => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Method => StatusCode::METHOD_NOT_ALLOWED,
            Self::Refused | Self::Cancelled => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Self::Failed => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl Error {
    /// The plan of a load that was refused.
    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_deref()
    }

    /// A request whose `field` is wrong.
    pub(crate) fn field(field: &str, problem: impl Display) -> Self {
        Self { param: Some(field.into()), ..Kind::Invalid.because(format_args!("{field}: {problem}")) }
    }

    /// A prompt, in `field`, that is longer than the context. `size` says how long.
    pub(crate) fn past_context(field: &str, size: impl Display, context: usize) -> Self {
        // Clients look for these first words, and then shorten the conversation.
        let error = Kind::Invalid.because(format_args!(
            "This model's maximum context length is {context} tokens. However, your {field} resulted in {size}, and must be shortened."
        ));
        let overflow = Some(Box::new(Overflow { size: size.to_string(), context }));
        Self { param: Some(field.into()), code: Some("context_length_exceeded".into()), overflow, ..error }
    }

    pub(crate) fn too_large(field: &str, limit: usize) -> Self {
        let error = Self::field(field, format_args!("it takes more than the limit of {} MiB", limit >> 20));
        Self { kind: Kind::TooLarge, ..error }
    }

    pub(crate) fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    pub(crate) fn no_model(message: impl Display) -> Self {
        let param = Some("model".into());
        let code = Some("model_not_found".into());
        Self { param, code, ..Kind::NotFound.because(message) }
    }

    pub(crate) fn refused(plan: Plan) -> Self {
        let error = Kind::Refused
            .because(plan.refusal.as_ref().map_or("the model does not fit", |refusal| &refusal.message));
        Self { plan: Some(Box::new(plan)), ..error }
    }

    /// `error`, as the fault of the model that `field` names.
    pub(crate) fn at(field: &str, error: Self) -> Self {
        Self { param: Some(field.into()), ..error.about(field) }
    }

    /// The same error, where a dialect's request was translated: `rename` gives the client's name for a field.
    pub(crate) fn renamed(mut self, rename: impl FnOnce(&str) -> Option<String>) -> Self {
        let Some((old, new)) = self.param.clone().and_then(|old| rename(&old).map(|new| (old, new))) else {
            return self;
        };
        self.message = match self.message.strip_prefix(&old) {
            Some(problem) => format!("{new}{problem}"),
            None => self.message.replacen(&format!("your {old} "), &format!("your {new} "), 1),
        };
        Self { param: Some(new), ..self }
    }

    fn about(mut self, what: &str) -> Self {
        self.message = format!("{what}: {}", self.message);
        self
    }

    /// The same error with more said about it.
    pub(crate) fn and(mut self, more: impl Display) -> Self {
        self.message = format!("{}; {more}", self.message);
        self
    }

    pub(crate) fn without_plan(self) -> Self {
        Self { plan: None, ..self }
    }

    pub(crate) fn body(self) -> ErrorBody {
        ErrorBody { plan: self.plan.clone(), error: Self { overflow: None, ..self } }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let extra = match self.kind {
            Kind::Unauthorized => Some((header::WWW_AUTHENTICATE, "Bearer")),
            Kind::QueueFull | Kind::Unavailable => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        // The log reads the error back, and so do the dialects that have another shape for it.
        let mut response = (self.kind.status(), Extension(self.clone()), Json(self.body())).into_response();
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl From<SettingsError> for Error {
    fn from(error: SettingsError) -> Self {
        error.field().map_or_else(|| Kind::Invalid.because(&error), |field| Self::field(&field, &error))
    }
}

impl From<InvalidRequest> for Error {
    fn from(InvalidRequest { field, problem, .. }: InvalidRequest) -> Self {
        match problem {
            Problem::TooLong { size, context }
                if ["input", "documents"].iter().any(|own| field.starts_with(own)) =>
            {
                let mut error = Self::past_context(&field, size, context);
                error.message += " A request with \"truncate\": true shortens what can be.";
                error
            }
            Problem::TooLong { size, context } => Self::past_context(&field, size, context),
            Problem::TooLarge { .. }
            | Problem::Memory { .. }
            | Problem::Template(plimsoll_text::Error::TooLarge { .. }) => {
                Self { kind: Kind::TooLarge, ..Self::field(&field, problem) }
            }
            Problem::NoTemplate => Self::field(&field, problem).and("use /v1/completions"),
            Problem::Encoder => Self::field(&field, problem).and("use /v1/embeddings"),
            Problem::Reranker => Self::field(&field, problem).and("use /v1/rerank"),
            _ => Self::field(&field, problem),
        }
    }
}

impl From<plimsoll_engine::Error> for Error {
    fn from(error: plimsoll_engine::Error) -> Self {
        use plimsoll_engine::Error::{Companion, ContextFull, Model, NotFinite, Refused, Request, Settings};
        let kind = match error {
            Refused(plan) => return Self::refused(*plan),
            Settings(error) => return error.into(),
            Request(error) => return error.into(),
            ContextFull { needed, context } => {
                return Self::past_context("prompt", format_args!("{needed} tokens"), context as usize);
            }
            Companion { what, error } => return Self::from(*error).about(what),
            Model(plimsoll_model::Error::NoMtp)
            | plimsoll_engine::Error::Option(OptionError::MtpWithDraftModel) => {
                return Self::field("mtp", error);
            }
            // The model has loaded, so the request that met this is not a bad one.
            NotFinite => Kind::Failed,
            _ => match error.blame() {
                Cause::Request => Kind::Invalid,
                Cause::Model => Kind::Unreadable,
                _ => Kind::Failed,
            },
        };
        kind.because(error)
    }
}
