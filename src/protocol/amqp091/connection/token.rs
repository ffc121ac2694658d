//! A connection's OAuth 2 token: the login with it, its renewal by `connection.update-secret`, and its end.
//!
//! Another thread checks a token. Until that has answered and the answer is in force, the connection handles no input
//! and stays on its reactor. So all that a client sends behind a token is done with the rights of that token.

use std::sync::Arc;

use super::handshake::FRAME_MAX_BEFORE_LOGIN;
use super::{Connection, Phase, TokenWait};
use crate::amqp::frame::{Frame, FrameError};
use crate::amqp::method::{ConnectionStartOk, ConnectionUpdateSecret, ConnectionUpdateSecretOk};
use crate::amqp::{Exception, ReplyCode};
use crate::catalog::Token;
use crate::client::{Failure, Review};
use crate::protocol::Context;
use crate::protocol::amqp091::methods::{NO_METHOD, operation_id};
use crate::time::Time;

/// How a method frame of channel 0 begins.
const CONNECTION_METHOD: [u8; 3] = [1, 0, 0];

impl Connection {
    /// Returns whether tokens are in use here, and this one is on its way.
    pub(super) fn check_token(&mut self, jwt: &[u8], wait: TokenWait, cx: &mut Context<'_>) -> bool {
        let Some(check) = &cx.shard.token_checker else { return false };
        check(self.id(), jwt);
        self.token_wait = Some(Box::new(wait));
        true
    }

    pub(super) fn on_update_secret(&mut self, secret: &[u8], cx: &mut Context<'_>) {
        // A password is checked at login and does not expire, so there is nothing to renew.
        if self.info.token.is_none() || !self.check_token(secret, TokenWait::Renewal, cx) {
            self.send(0, ConnectionUpdateSecretOk {}, cx);
        }
    }

    /// A client cannot split a method, and a token that has logged in may be longer than the frames agreed on since.
    #[cold]
    pub(super) fn parse_long_renewal<'a>(
        &self,
        bytes: &'a [u8],
        error: FrameError,
    ) -> Result<Option<Frame<'a>>, FrameError> {
        if self.info.token.is_none() || !bytes.starts_with(&CONNECTION_METHOD) {
            return Err(error);
        }
        Frame::parse(bytes, self.writer.frame_max.max(FRAME_MAX_BEFORE_LOGIN))
    }

    pub(super) fn on_token_checked(&mut self, verdict: Result<Arc<Token>, String>, cx: &mut Context<'_>) {
        let wait = self.token_wait.take().expect("a connection gets only the verdicts that it waits for");
        let outcome = match (*wait, self.phase) {
            (TokenWait::Login(mechanism), Phase::Starting) => {
                self.info.token = verdict.as_ref().ok().cloned();
                let user = verdict.map(|token| token.user.as_str().into());
                self.finish_login(user, &[], mechanism, cx).map_err(|error| (error, ConnectionStartOk::ID))
            }
            (TokenWait::Renewal, Phase::Running) => {
                self.renew(verdict, cx).map_err(|error| (error, ConnectionUpdateSecret::ID))
            }
            // It has begun to close meanwhile.
            _ => Ok(()),
        };
        if let Err((error, method)) = outcome {
            self.fail(&error, method, cx);
        }
        self.arm_timer(cx);
        self.request_resume(cx);
    }

    fn renew(&mut self, verdict: Result<Arc<Token>, String>, cx: &mut Context<'_>) -> Result<(), Exception> {
        let client = self.client.as_mut().expect("a running connection has been opened");
        let token = verdict.and_then(|token| client.login.renew(token, &cx.shard.catalog));
        let token =
            token.map_err(|cause| ReplyCode::NotAllowed.because(format!("the new secret was refused: {cause}")))?;
        let old = self.info.token.replace(token.clone());
        if old.is_some_and(|old| old.scopes == token.scopes && old.tags == token.tags) {
            self.send(0, ConnectionUpdateSecretOk {}, cx);
        } else {
            self.token_wait = Some(Box::new(TokenWait::Review { channel: 0, consumer: 0 }));
            self.writer.request_slice(cx.services);
        }
        Ok(())
    }

    /// Reviews a slice of one channel, if a review is under way. The client is answered after the last.
    pub(super) fn continue_review(&mut self, cx: &mut Context<'_>) {
        let Some(&TokenWait::Review { channel, consumer }) = self.token_wait.as_deref() else { return };
        let next = self.channels.iter_from(channel).next().map(|channel| channel.id().number);
        let Some(number) = next.filter(|_| self.phase < Phase::Closing) else {
            self.token_wait = None;
            if self.phase < Phase::Closing {
                self.send(0, ConnectionUpdateSecretOk {}, cx);
            }
            return self.request_resume(cx);
        };
        let (from, id) = (if usize::from(number) == channel { consumer } else { 0 }, operation_id(NO_METHOD));
        let review = self.with_channel(number, cx, |channel, cx| channel.inner.review_rights(from, id, cx));
        let review = review.expect("it has just been found").unwrap_or_else(|Failure { error, .. }| {
            self.fail_channel(number, &error, NO_METHOD, cx);
            Review::Done
        });
        let (channel, consumer) = match review {
            Review::Done => (usize::from(number) + 1, 0),
            Review::GoOn(consumer) | Review::Wait(consumer) => (number.into(), consumer),
        };
        self.token_wait = Some(Box::new(TokenWait::Review { channel, consumer }));
        if !matches!(review, Review::Wait(_)) {
            self.writer.request_slice(cx.services);
        }
    }

    /// When its token ends, if that would close it.
    pub(super) fn token_deadline(&self, cx: &Context<'_>) -> Time {
        let token = self.info.token.as_ref().filter(|_| self.phase < Phase::Closing);
        token.map_or(Time::NEVER, |token| cx.shard.wall_offset.to_time(token.expires_at()))
    }

    pub(super) fn close_if_token_expired(&mut self, cx: &mut Context<'_>) {
        if self.token_deadline(cx) <= cx.shard.now {
            self.fail(&ReplyCode::ConnectionForced.because("the token has expired"), NO_METHOD, cx);
        }
    }
}
