//! The thread that checks tokens, and decides when the keys are fetched.
//!
//! A fetch runs on a short-lived thread of its own. So a slow issuer delays only the tokens whose key is not known.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::fetch::{FETCH_TIMEOUT, KeySource};
use super::jwt::Jwt;
use super::keys::{Keys, Signature};
use super::{OAuthConfig, claims};
use crate::catalog::{JWT_LEN_MAX, Token};
use crate::{clock, system};

/// How long a key that the issuer has withdrawn may still be taken.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// The shortest time between the fetches that unknown keys cause, and before a failed one is tried again.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(5);
/// The memory of all tokens that have not been answered. Beyond it, one is refused at once.
const BACKLOG_BYTES_MAX: usize = 16 << 20;
/// Above this backlog no token waits for a fetch, so that those with unknown keys leave room for the others.
const WAITING_BYTES_MAX: usize = BACKLOG_BYTES_MAX / 2;
/// What a token counts for beside its own bytes. It also bounds how many there are.
const JOB_BYTES: usize = 1024;

/// An error is the cause, for the log.
type Verdict = Result<Arc<Token>, String>;

struct Job {
    jwt: Vec<u8>,
    reply: Box<dyn FnOnce(Verdict) + Send>,
}

enum Message {
    Verify(Job),
    Fetched(Result<Keys, String>),
    Stop,
}

/// How any thread has a token checked.
#[derive(Clone, Debug)]
pub struct Verifier {
    inbox: Sender<Message>,
    backlog_bytes: Arc<AtomicUsize>,
}

impl Verifier {
    /// It never waits. `reply` may run on either thread, and is dropped if the broker stops first.
    pub fn verify(&self, jwt: &[u8], reply: impl FnOnce(Verdict) + Send + 'static) {
        if jwt.len() > JWT_LEN_MAX {
            return reply(Err(format!("the token has over {JWT_LEN_MAX} bytes")));
        }
        let add = |bytes: usize| Some(bytes + jwt.len() + JOB_BYTES).filter(|sum| *sum <= BACKLOG_BYTES_MAX);
        if self.backlog_bytes.fetch_update(Relaxed, Relaxed, add).is_err() {
            return reply(Err("too many tokens are waiting to be checked".into()));
        }
        let _ = self.inbox.send(Message::Verify(Job { jwt: jwt.into(), reply: Box::new(reply) }));
    }
}

/// Dropping this stops the thread. A fetch that is under way is left to end by itself.
#[derive(Debug)]
pub struct VerifierThread {
    pub verifier: Verifier,
    thread: Option<JoinHandle<()>>,
}

impl VerifierThread {
    pub fn spawn(config: OAuthConfig, source: KeySource, cores: Vec<usize>) -> io::Result<Self> {
        let ((sender, inbox), now) = (mpsc::channel(), Instant::now());
        let verifier = Verifier { inbox: sender, backlog_bytes: Arc::default() };
        let worker = Worker {
            config,
            source,
            own: verifier.clone(),
            keys: Keys::default(),
            is_fetching: false,
            has_failed: false,
            next_fetch: now,
            next_demand: now,
            is_demanded: false,
            waiting: VecDeque::new(),
        };
        let thread = thread::Builder::new().name("tokens".into()).spawn(move || {
            let _ = system::pin(&cores);
            system::lower_priority();
            worker.run(&inbox);
        })?;
        Ok(Self { verifier, thread: Some(thread) })
    }
}

impl Drop for VerifierThread {
    fn drop(&mut self) {
        let _ = self.verifier.inbox.send(Message::Stop);
        // A thread that panicked has already said why.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    config: OAuthConfig,
    source: KeySource,
    own: Verifier,
    keys: Keys,
    is_fetching: bool,
    /// The last fetch failed, and that has been logged.
    has_failed: bool,
    next_fetch: Instant,
    /// From when an unknown key may cause a fetch.
    next_demand: Instant,
    /// A token with an unknown key has come since the last fetch began, and not during it.
    is_demanded: bool,
    /// The tokens that wait for the running fetch, each with when it gives up.
    waiting: VecDeque<(Instant, Job)>,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<Message>) {
        loop {
            let now = Instant::now();
            while let Some((_, job)) = self.waiting.pop_front_if(|(deadline, _)| *deadline <= now) {
                self.answer(job, None);
            }
            self.fetch_if_due(now);
            let wake_at = match self.waiting.front() {
                Some((deadline, _)) => *deadline,
                None if self.is_fetching => now + REFRESH_INTERVAL,
                None => self.next_fetch,
            };
            match inbox.recv_timeout(wake_at.saturating_duration_since(now)) {
                Ok(Message::Verify(job)) => self.on_job(job),
                Ok(Message::Fetched(result)) => self.on_fetched(result),
                Ok(Message::Stop) => return,
                // It has a sender itself, so this is a timeout.
                Err(_) => {}
            }
        }
    }

    /// There is no verdict if the token's key is not known.
    fn judge(&self, text: &[u8]) -> Option<Verdict> {
        let jwt = match Jwt::parse(text) {
            Ok(jwt) => jwt,
            Err(cause) => return Some(Err(cause.into())),
        };
        let claims = match self.keys.check(&jwt) {
            Signature::Valid => jwt.claims(),
            Signature::Invalid => Err("the token's signature is wrong"),
            Signature::UnknownKey => return None,
        };
        let claims = claims.map_err(String::from);
        Some(claims.and_then(|claims| claims::read(&claims, &self.config, clock::wall_time())).map(Arc::new))
    }

    fn answer(&self, Job { jwt, reply }: Job, verdict: Option<Verdict>) {
        self.own.backlog_bytes.fetch_sub(jwt.len() + JOB_BYTES, Relaxed);
        let unknown = match self.has_failed || self.is_fetching {
            true => "the token's key is not known, and the issuer's keys could not be fetched",
            false => "the token's key is not among the issuer's",
        };
        reply(verdict.unwrap_or_else(|| Err(unknown.into())));
    }

    fn on_job(&mut self, job: Job) {
        let (verdict, now) = (self.judge(&job.jwt), Instant::now());
        if verdict.is_none() && !self.is_fetching {
            // If it is too early, this token is refused, and the fetch still comes in time for the client's next try.
            (self.next_fetch, self.is_demanded) = (self.next_fetch.min(self.next_demand), true);
            self.fetch_if_due(now);
        }
        if verdict.is_none() && self.is_fetching && self.own.backlog_bytes.load(Relaxed) <= WAITING_BYTES_MAX {
            self.waiting.push_back((now + FETCH_TIMEOUT, job));
        } else {
            self.answer(job, verdict);
        }
    }

    fn fetch_if_due(&mut self, now: Instant) {
        if self.is_fetching || now < self.next_fetch {
            return;
        }
        // A refresh does not count against the rate, so that the first token of a new key is not refused for one.
        if std::mem::take(&mut self.is_demanded) {
            self.next_demand = now + FETCH_INTERVAL_MIN;
        }
        self.is_fetching = true;
        let (source, inbox) = (self.source.clone(), self.own.inbox.clone());
        let fetch = move || drop(inbox.send(Message::Fetched(source.fetch())));
        if let Err(error) = thread::Builder::new().name("keys".into()).spawn(fetch) {
            self.on_fetched(Err(error.to_string()));
        }
    }

    /// After a failure the known keys stay, so that clients can log in while the issuer is down.
    fn on_fetched(&mut self, result: Result<Keys, String>) {
        let url = &self.config.jwks_url;
        match &result {
            Err(cause) if !self.has_failed => tracing::warn!(url, cause, "cannot fetch the keys for OAuth 2"),
            Ok(keys) if keys.is_empty() => tracing::warn!(url, "the issuer has no key that can check a token"),
            Ok(_) if self.has_failed => tracing::info!(url, "the keys for OAuth 2 have been fetched again"),
            _ => {}
        }
        (self.is_fetching, self.has_failed) = (false, result.is_err());
        self.next_fetch = Instant::now() + if self.has_failed { FETCH_INTERVAL_MIN } else { REFRESH_INTERVAL };
        if let Ok(keys) = result {
            self.keys = keys;
        }
        while let Some((_, job)) = self.waiting.pop_front() {
            let verdict = self.judge(&job.jwt);
            self.answer(job, verdict);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_refuses_at_once() {
        let ((sender, inbox), (refusals, refused)) = (mpsc::channel(), mpsc::channel());
        let verifier = Verifier { inbox: sender, backlog_bytes: Arc::default() };
        let room = BACKLOG_BYTES_MAX / (JWT_LEN_MAX + JOB_BYTES);
        for _ in 0..room + 3 {
            let refusals = refusals.clone();
            verifier.verify(&[b'e'; JWT_LEN_MAX], move |verdict| refusals.send(verdict.unwrap_err()).unwrap());
        }
        assert_eq!(Vec::from_iter(refused.try_iter()), ["too many tokens are waiting to be checked"; 3]);
        assert_eq!(inbox.try_iter().count(), room);
    }
}
