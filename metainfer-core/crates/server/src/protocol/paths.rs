//! Route paths, shared by the server and its upstream client.

pub const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const SWITCH: &str = "/v1/switch-model";
pub(crate) const MODELS: &str = "/v1/models";
pub const HEALTH: &str = "/v1/health";
pub(crate) const ACTIVE: &str = "/v1/active-model";
pub const CURRENT: &str = "/v1/current-model";
pub const METRICS: &str = "/metrics";

pub(crate) const ALL: [&str; 10] =
    [CHAT, COMPLETIONS, RESPONSES, MESSAGES, SWITCH, MODELS, HEALTH, ACTIVE, CURRENT, METRICS];
