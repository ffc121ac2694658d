//! From the protocol header to an open connection.

use std::fmt::Display;
use std::num::NonZeroU16;

use super::{Connection, Phase, TokenWait};
use crate::amqp::frame::{ContentHeader, FRAME_MAX, FRAME_MAX_MIN, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{Exception, Name, ReplyCode, Table, TableBuilder, Value, text};
use crate::catalog::{NodeSettings, claimed_name, is_jwt};
use crate::client::login::{self, Credentials};
use crate::client::{Client, ClientOptions};
use crate::protocol::amqp091::info::Capabilities;
use crate::protocol::{BROKER_ID, Context};
use crate::queue::PropertiesMax;
use crate::time::Time;

/// Room for long credentials, and little for a stranger to fill.
pub const FRAME_MAX_BEFORE_LOGIN: usize = 32 << 10;
/// RabbitMQ answers it as 0-9-1, and Perl's client relies on that.
const HEADER_OF_0_9: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// The user and the password in a SASL response.
fn password_credentials<'a>(mechanism: &str, response: &'a [u8]) -> Option<Credentials<'a>> {
    if mechanism == "AMQPLAIN" {
        let table = Table::parse(response).ok()?;
        return Some(Credentials::Password {
            user: table.get("LOGIN")?.as_str()?,
            password: table.get("PASSWORD")?.as_str()?,
        });
    }
    let mut parts = response.splitn(3, |byte| *byte == 0).skip(1);
    Some(Credentials::Password { user: parts.next()?, password: parts.next()? })
}

/// The value of a limit that the client has answered. Zero asks for no limit, and gets ours.
fn negotiate<T: Ord + Default + Copy + Display>(name: &str, asked: T, offered: T) -> Result<T, Exception> {
    if asked > offered {
        return Err(ReplyCode::NotAllowed
            .because(format!("negotiated {name} = {asked} is higher than the maximum allowed ({offered})")));
    }
    Ok(if asked == T::default() { offered } else { asked })
}

impl Connection {
    fn certificate_users(&self) -> &[Name] {
        self.info.socket.tls.as_ref().map_or(&[], |tls| &tls.user_names)
    }

    pub(super) fn on_protocol_header(&mut self, header: &[u8], cx: &mut Context<'_>) {
        if header != PROTOCOL_HEADER && header != HEADER_OF_0_9 {
            self.writer.tail(cx.services).extend_from_slice(PROTOCOL_HEADER);
            return self.enter(Phase::Finished, cx);
        }
        let (mut capabilities, mut properties) = (TableBuilder::default(), TableBuilder::default());
        for capability in CAPABILITIES {
            capabilities.put(capability, Value::Bool(true));
        }
        let cluster = cx.shard.cluster.as_ref().and_then(|cluster| cluster.view.identity.cluster);
        let id = cluster.map_or(cx.shard.instance_id, |cluster| cluster.0.get() as u64);
        properties
            .put(BROKER_ID, &*format!("{id:016x}"))
            .put("capabilities", Value::Table(capabilities.view()))
            .put("cluster_name", &*cx.shard.catalog.cluster_name())
            .put("copyright", "Copyright (c) the Leveret authors")
            .put("information", "Licensed under MIT or Apache-2.0")
            .put("platform", "Rust")
            .put("product", "Leveret")
            .put("version", env!("CARGO_PKG_VERSION"));
        let mechanisms =
            LongStr(if self.certificate_users().is_empty() { b"PLAIN AMQPLAIN" } else { b"PLAIN AMQPLAIN EXTERNAL" });
        let start = ConnectionStart {
            major: 0,
            minor: 9,
            properties: properties.view(),
            mechanisms,
            locales: LongStr(b"en_US"),
        };
        self.send(0, start, cx);
        self.phase = Phase::Starting;
    }

    pub(super) fn on_start_ok(&mut self, start: ConnectionStartOk<'_>, cx: &mut Context<'_>) -> Result<(), Exception> {
        self.info.properties = start.properties.to_owned();
        self.writer.capabilities = Capabilities::of(start.properties);
        let Some(mechanism) =
            ["PLAIN", "AMQPLAIN", "EXTERNAL"].into_iter().find(|name| name.as_bytes() == start.mechanism)
        else {
            return Err(ReplyCode::CommandInvalid
                .because(format!("unknown authentication mechanism '{}'", text(start.mechanism))));
        };
        let credentials = match (mechanism, &self.info.link_user) {
            ("EXTERNAL", Some(creator)) => Some(Credentials::Link(creator)),
            ("EXTERNAL", None) => Some(Credentials::Certificate(self.certificate_users())),
            _ => password_credentials(mechanism, start.response.0),
        };
        let claimed = if let Some(Credentials::Password { user, .. }) = credentials { user } else { &[] };
        let claimed = Name::from(claimed_name(claimed));
        let credentials = credentials.ok_or_else(|| "the credentials are malformed".to_owned());
        let user = credentials.and_then(|it| login::authenticate(&cx.shard.catalog, it, self.info.socket.remote.ip()));
        // A stored user's own password may look like a token, so that is tried first.
        if user.is_err()
            && mechanism != "EXTERNAL"
            && let Some(Credentials::Password { password, .. }) = password_credentials(mechanism, start.response.0)
            && is_jwt(password)
            && self.check_token(password, TokenWait::Login(mechanism), cx)
        {
            return Ok(());
        }
        self.finish_login(user, &claimed, mechanism, cx)
    }

    /// `user` has the cause, if the login is refused. `claimed` is the name that the client gave.
    pub(super) fn finish_login(
        &mut self,
        user: Result<Name, String>,
        claimed: &[u8],
        mechanism: &'static str,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        cx.shard.meters.logins.count(user.is_ok());
        match user {
            Ok(user) => {
                self.announce_login("user.authentication.success", &user, mechanism, cx);
                (self.info.login, self.phase) = (Some((user, mechanism)), Phase::Tuning);
                let NodeSettings { channel_max, heartbeat, .. } = *cx.shard.catalog.node_settings;
                self.send(0, ConnectionTune { channel_max, frame_max: FRAME_MAX as u32, heartbeat }, cx);
                Ok(())
            }
            Err(cause) => {
                self.log_refused_login(&cause);
                self.announce_login("user.authentication.failure", claimed, mechanism, cx);
                if !self.writer.capabilities.authentication_failure_close {
                    self.enter(Phase::Finished, cx);
                    return Ok(());
                }
                let reason = format!(
                    "Login was refused using authentication mechanism {mechanism}. For details see the broker's log."
                );
                Err(ReplyCode::AccessRefused.because(reason))
            }
        }
    }

    pub(super) fn on_tune_ok(&mut self, tune: ConnectionTuneOk, cx: &Context<'_>) -> Result<(), Exception> {
        let frame_max = negotiate("frame_max", tune.frame_max, FRAME_MAX as u32)? as usize;
        if frame_max < FRAME_MAX_MIN {
            let reason =
                format!("negotiated frame_max = {frame_max} is lower than the minimum allowed ({FRAME_MAX_MIN})");
            return Err(ReplyCode::NotAllowed.because(reason));
        }
        let offered = NonZeroU16::new(cx.shard.catalog.node_settings.channel_max).unwrap_or(NonZeroU16::MAX);
        self.info.channel_max = negotiate("channel_max", tune.channel_max, offered.get())?;
        (self.writer.frame_max, self.info.heartbeat, self.phase) = (frame_max, tune.heartbeat, Phase::Opening);
        Ok(())
    }

    pub(super) fn on_open(&mut self, vhost: &[u8], cx: &mut Context<'_>) -> Result<(), Exception> {
        if let Some(limit) = self.info.socket.reached_file_limit {
            let reason = format!("the node's connection limit is reached: it may have {limit} files open");
            return Err(ReplyCode::NotAllowed.because(reason));
        }
        let (user, _) = self.info.login.as_ref().expect("the login comes before the open");
        let options = ClientOptions {
            connection_name: self.info.name.clone(),
            from: self.info.socket.remote.ip(),
            own_name: self.info.own_name().map(Name::from),
            properties_max: PropertiesMax(self.writer.frame_max - ContentHeader::basic(0, &[]).wire_len()),
            live_prefetch: self.info.properties.view().get("product") == Some("py-amqp".into()),
            is_link: self.info.link_user.as_ref() == Some(user) && self.info.token.is_none(),
        };
        let client = Client::open(self.id(), user, self.info.token.clone(), vhost, options, cx.shard)?;
        self.announce_connection(&client, true, cx);
        self.client = Some(client);
        self.log_opened();
        self.phase = Phase::Admitting;
        if !self.has_open_claims() {
            self.finish_opening(cx);
        }
        Ok(())
    }

    pub(super) fn has_open_claims(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.open_claims > 0)
    }

    pub(super) fn on_admission(&mut self, verdict: Result<(), Exception>, cx: &mut Context<'_>) {
        // Its other claim may have been refused, or the broker may be stopping.
        let Some(client) = self.client.as_mut().filter(|_| self.phase < Phase::Closing) else { return };
        client.open_claims -= 1;
        match verdict {
            Err(refusal) => self.fail(&refusal, ConnectionOpen::ID, cx),
            Ok(()) if self.has_open_claims() => {}
            Ok(()) => {
                self.finish_opening(cx);
                self.parked.mark_all_ready();
                self.request_resume(cx);
                // Its user or its vhost may have been deleted meanwhile.
                self.close_if_unwelcome(cx);
                self.continue_closing(cx);
            }
        }
    }

    /// The client may have closed already, while it waited to be admitted.
    fn finish_opening(&mut self, cx: &mut Context<'_>) {
        (self.phase, self.liveness.deadline) = (self.phase.max(Phase::Running), Time::NEVER);
        self.send(0, ConnectionOpenOk::default(), cx);
        self.arm_timer(cx);
    }
}
