//! Errors, as the OpenAI API has them.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hetr_runtime::Error;
use serde_json::{Value, json};

pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    pub param: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Request { .. } | Error::Setting(_) => (StatusCode::BAD_REQUEST, "invalid_value"),
            Error::PromptTooLong { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Error::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Error::Launch(_) | Error::Backend { .. } | Error::Closed => {
                (StatusCode::SERVICE_UNAVAILABLE, "service_unavailable")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        };
        let param =
            if let Error::Request { field, .. } = &error { Some(field.clone()) } else { None };
        Self { param, ..Self::new(status, code, error) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((RETRY_AFTER, "1"))
            }
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        let header = header.map(|(name, value)| [(name, HeaderValue::from_static(value))]);
        (self.status, header, Json(self.body())).into_response()
    }
}
