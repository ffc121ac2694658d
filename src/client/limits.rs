//! The limits on the connections of a vhost, and on the connections and channels of a user.
//!
//! A client takes a place in its node's count. In a cluster, a place under a limit is only a [`Claim`] until the other
//! nodes have told their counts, and the client must wait for the answer to that.

use super::login::{Login, access_refused};
use crate::amqp::{Exception, Name, ReplyCode};
use crate::catalog::{LimitCounter, LimitPermit};
use crate::context::{Claim, Claimant, ClusterCommand, Command, Counted, CounterName, ShardContext};
use crate::ids::{ChannelId, ConnectionId};

/// One limit, as the catalog has it.
struct Limit<'a> {
    counted: Counted,
    name: &'a Name,
    counter: &'a LimitCounter,
    max: Option<i64>,
}

impl Limit<'_> {
    /// `refuse` makes the error from the limit.
    fn take(
        self,
        claimant: Claimant,
        shard: &ShardContext,
        refuse: impl Fn(u64) -> String,
    ) -> Result<(LimitPermit, Option<Claim>), Exception> {
        let refuse = |max| ReplyCode::NotAllowed.because(refuse(max));
        let permit = self.counter.take(self.max).map_err(refuse)?;
        let max = self.max.and_then(|max| u64::try_from(max).ok()).filter(|_| shard.cluster.is_some());
        let claim = max.map(|max| Claim {
            counter: CounterName { counted: self.counted, name: self.name.clone() },
            room: max.saturating_sub(self.counter.count()),
            refusal: refuse(max),
            claimant,
        });
        Ok((permit, claim))
    }
}

/// The broker's own connections and channels count against no limit, and those of a token's holder against no user's.
fn unlimited() -> LimitPermit {
    LimitCounter::default().take(None).expect("there is no limit")
}

fn send(claim: Claim, shard: &mut ShardContext) {
    shard.outboxes.send_to_first_reactor(Command::Cluster(ClusterCommand::Claim(Box::new(claim))));
}

/// Takes a new connection's places under the limits of its vhost and its user. Also returns how many claims it made.
pub fn admit_connection(
    id: ConnectionId,
    login: &Login,
    shard: &mut ShardContext,
) -> Result<([LimitPermit; 2], u8), Exception> {
    let vhost = &shard.catalog.vhost(login.vhost).expect("it has just been opened").definition;
    if login.user.is_empty() {
        return Ok(([unlimited(), unlimited()], 0));
    }
    let take = |whose, counted, name, counter, max| {
        Limit { counted, name, counter, max }.take(Claimant::Connection(id), shard, |max| {
            format!("{}: the {whose} connection limit ({max}) is reached", access_refused(&vhost.name, &login.user))
        })
    };
    let of_vhost = take("vhost's", Counted::VhostConnections, &vhost.name, &vhost.connections, vhost.max_connections)?;
    let of_user = match shard.catalog.users.get(&login.user).filter(|_| login.is_of_stored_user()) {
        Some(user) => take("user's", Counted::UserConnections, &user.name, &user.connections, user.max_connections)?,
        None => (unlimited(), None),
    };
    let mut claims = 0;
    for claim in of_vhost.1.into_iter().chain(of_user.1) {
        send(claim, shard);
        claims += 1;
    }
    Ok(([of_vhost.0, of_user.0], claims))
}

/// Takes a new channel's place under the limit of its user. Also returns whether it made a claim.
pub fn admit_channel(id: ChannelId, login: &Login, shard: &mut ShardContext) -> Result<(LimitPermit, bool), Exception> {
    if !login.is_of_stored_user() {
        return Ok((unlimited(), false));
    }
    let user = shard.catalog.users.get(&login.user);
    let user = user.ok_or_else(|| ReplyCode::ConnectionForced.because("the user was deleted"))?;
    let limit =
        Limit { counted: Counted::UserChannels, name: &user.name, counter: &user.channels, max: user.max_channels };
    let (permit, claim) = limit.take(Claimant::Channel(id), shard, |max| {
        format!("number of channels opened for user '{}' has reached the limit ({max})", user.name)
    })?;
    Ok((permit, claim.map(|claim| send(claim, shard)).is_some()))
}
