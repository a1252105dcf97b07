//! The interface between the state machine and its host: rules and events are inputs, actions are outputs.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::provider;
use crate::provider::{Instance, Offer};

/// The nomad's limits, intervals and timeouts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rules {
    /// The maximum hourly price. An instance above it is not created or started, and is stopped if running.
    pub max_price: f64,
    /// Whether to accept an offer with no price, and check the price after creation. By default false.
    pub allow_unknown_price: bool,
    /// The maximum number of instances created in any 24 hours. By default 4.
    pub moves_per_day: u32,
    /// Whether an instance that the nomad created and that cannot serve may be deleted when the account's quota allows
    /// no second one. By default false.
    pub delete_first: bool,
    /// How long a GPU may be idle before it is stopped. By default unlimited.
    pub idle_timeout: Option<Duration>,
    /// Whether instances may be started or created. False for a keeper.
    pub(super) may_rent: bool,
    /// Whether [`Action::Dismiss`] powers off a machine with no API.
    pub(super) has_off_command: bool,
    /// If not empty, the only work left is to stop the instances with these ids or names.
    pub(super) instances_to_stop: Vec<String>,
    /// The interval between health probes. By default 10 s.
    pub probe: Duration,
    /// The interval between listings while an instance is in transition. By default 5 s.
    pub poll: Duration,
    /// The interval between searches for stock. By default 60 s.
    pub retry: Duration,
    /// The timeout for a call to appear in a listing, and for a running instance to accept SSH. By default 3 minutes.
    pub settle: Duration,
    /// The timeout for an instance to start or stop. By default 15 minutes.
    pub boot: Duration,
    /// How long an instance is paid for after its first failure to serve. By default 30 minutes.
    pub deadline: Duration,
}

impl Rules {
    /// The defaults, with this `max_price`.
    pub fn new(max_price: f64) -> Self {
        Self {
            max_price,
            allow_unknown_price: false,
            moves_per_day: 4,
            delete_first: false,
            idle_timeout: None,
            may_rent: true,
            has_off_command: false,
            instances_to_stop: Vec::new(),
            probe: Duration::from_secs(10),
            poll: Duration::from_secs(5),
            retry: Duration::from_secs(60),
            settle: Duration::from_secs(180),
            boot: Duration::from_secs(900),
            deadline: Duration::from_secs(1800),
        }
    }
}

/// A machine to serve from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Place {
    /// A provider's instance, by its id.
    Instance(String),
    /// A machine with no API, by its SSH command.
    Line(String),
}

/// An action for the host to perform. Only the last action of a step produces a result event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Sleep for this duration. Result: [`Event::Tick`].
    Wait(Duration),
    /// List the account's instances. Result: [`Event::Listed`].
    List,
    /// Query the offers. Result: [`Event::Offers`].
    #[non_exhaustive]
    FindOffers {
        /// Omit the user's image from the query.
        stock_image: bool,
    },
    /// Create an instance, without retrying. Result: [`Event::Created`].
    #[non_exhaustive]
    Create {
        /// The instance name.
        name: String,
        /// The offer to create it from.
        offer: Offer,
    },
    /// Start this instance. Result: [`Event::Called`].
    Start(String),
    /// Stop this instance. Result: [`Event::Called`].
    Stop(String),
    /// Delete this instance and keep its data disks. Result: [`Event::Called`].
    Delete(String),
    /// Verify that each model has a copy outside the instances. Result: [`Event::Done`].
    CheckModels,
    /// Upload the binary, the config and the keys, run `up`, and open a tunnel. Result: [`Event::Done`].
    SetUp(Place),
    /// Refresh the endpoint file, once the server is ready through the tunnel. Result: [`Event::Done`].
    Publish(Place),
    /// Probe the published server's health. Result: [`Event::Healthy`] or [`Event::Missed`].
    Probe,
    /// Close the tunnel, if there is one.
    Disconnect,
    /// Stop the server on the machine with this SSH command, and power it off if possible. Result: [`Event::Done`].
    Dismiss(String),
}

/// An input to the state machine. The first four are valid at any time, and discard the pending action.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The host has started or restarted, and has no tunnel.
    Start,
    /// The operator requests a GPU. The nomad adopts the machine, if one is specified.
    On(Option<Place>),
    /// The operator turns the GPU off.
    Off,
    /// A client request arrived. It only wakes the nomad from [`Status::Asleep`](super::Status::Asleep).
    Demand,
    /// The wait has elapsed.
    Tick,
    /// Every instance of the account.
    Listed(Result<Vec<Instance>, provider::Error>),
    /// The offers, best first.
    Offers(Result<Vec<Offer>, provider::Error>),
    /// The new instance's id.
    Created(Result<String, provider::Error>),
    /// The provider's result for a start, stop or delete call.
    Called(Result<(), provider::Error>),
    /// The result of an action that the host performs itself.
    Done(Result<(), Fault>),
    /// The server is ready. Holds its total response count, if no request is running or queued.
    Healthy(Option<u64>),
    /// The server is not ready, for this reason.
    Missed(String),
}

/// A failure of an action that the host performs. The message is stored, so it must contain no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The host cannot log in to the machine.
    #[error("{0}")]
    Unreachable(String),
    /// The machine was reachable, but the server did not start.
    #[error("{0}")]
    Broken(String),
    /// The cause is not specific to the machine, so another one would fail too.
    #[error("{0}")]
    Elsewhere(String),
}

/// An event that is not a result of the pending action.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unexpected event: it is not a result of the nomad's pending action")]
#[non_exhaustive]
pub struct UnexpectedEvent;

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wait(duration) => write!(formatter, "wait for {duration:?}"),
            Self::List => write!(formatter, "list the instances"),
            Self::FindOffers { stock_image: false } => write!(formatter, "look for stock"),
            Self::FindOffers { stock_image: true } => write!(formatter, "look for stock, with a stock image"),
            Self::Create { name, offer: Offer { zone, gpu, price, image, own_image, .. } } => {
                let kind = if *own_image { "your" } else { "the stock" };
                let price = price.map_or_else(|| "an unknown price".to_owned(), |price| format!("{price} an hour"));
                write!(formatter, "create {name}: {gpu} in {zone}, from {kind} image {image}, at {price}")
            }
            Self::Start(id) => write!(formatter, "start {id}"),
            Self::Stop(id) => write!(formatter, "stop {id}"),
            Self::Delete(id) => write!(formatter, "delete {id}"),
            Self::CheckModels => write!(formatter, "check that the models have copies elsewhere"),
            Self::SetUp(target) => write!(formatter, "set up {target}"),
            Self::Publish(target) => write!(formatter, "point the endpoint at {target}"),
            Self::Probe => write!(formatter, "probe the server"),
            Self::Disconnect => write!(formatter, "close the tunnel"),
            Self::Dismiss(line) => write!(formatter, "stop the server at {line}"),
        }
    }
}
