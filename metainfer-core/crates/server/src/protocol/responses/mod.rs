//! OpenAI's `/v1/responses`, without the state that OpenAI keeps between requests.

mod request;
mod response;
mod tools;

pub(super) use self::request::translate;
