//! Who has done something, and from where.

use std::net::IpAddr;

use crate::amqp::Name;

/// The way by which something was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Amqp,
    Http,
    Console,
    /// The settings, which a start applies.
    Start,
    /// A command that works on the data directory while no broker runs.
    Command,
    /// Nobody asked. It follows from a rule, or from something that was asked earlier.
    Broker,
}

impl Via {
    pub fn name(self) -> &'static str {
        match self {
            Self::Amqp => "amqp",
            Self::Http => "http",
            Self::Console => "console",
            Self::Start => "start",
            Self::Command => "command",
            Self::Broker => "broker",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Actor {
    /// It is empty for the broker itself.
    pub user: Name,
    /// The user is the holder of a token, and not the stored user of that name.
    pub has_token: bool,
    pub via: Via,
    pub from: Option<IpAddr>,
    /// What led to a change that was not asked for by itself.
    pub cause: Option<&'static str>,
}

impl Actor {
    const IMPORT: Option<&'static str> = Some("import");

    pub fn without_user(via: Via) -> Self {
        Self { user: Name::default(), has_token: false, via, from: None, cause: None }
    }

    pub fn importing(self) -> Self {
        Self { cause: Self::IMPORT, ..self }
    }

    /// Whether it puts many definitions at once, most of which may be there already.
    pub fn is_loading(&self) -> bool {
        self.cause == Self::IMPORT || self.via == Via::Start
    }
}
