//! How a link begins: each side proves that it knows the cluster's secret, and then says who it is.
//!
//! A [`Handshake`] asks for exactly the bytes of its next step. So it holds little for a stranger, and what follows the
//! last step stays in the socket for the link's owner.

use std::sync::Arc;
use std::{fmt, mem};

use ring::hmac;

use super::frame::{self, Frame, SMALL_FRAME_MAX, Violation};
use super::hello::{Hello, Refuse};
use super::links::{CloseCause, Side};
use crate::amqp::Put;

/// The version of the peer protocol that this release speaks.
pub const VERSION: u16 = 1;
pub const SECRET_LEN_MIN: usize = 16;

const MAGIC: &[u8; 8] = b"LEVERETP";
const OFFER_LEN: usize = 44;
const CHOICE_LEN: usize = 42;
const PROOF_LEN: usize = 32;

/// The random bytes of one side.
pub type Nonce = [u8; 32];

/// What all nodes of a cluster know. It cannot be read back or printed.
#[derive(Clone)]
pub struct Secret(hmac::Key);

impl Secret {
    /// Returns nothing if there are fewer than [`SECRET_LEN_MIN`] bytes.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (bytes.len() >= SECRET_LEN_MIN).then(|| Self(hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

/// What a handshake waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaited {
    /// The versions that the opener has.
    Offer,
    /// The one that the acceptor has chosen.
    Choice,
    Proof,
    Hello,
    Nothing,
}

/// What a handshake needs its caller for.
#[derive(Debug, PartialEq)]
pub enum Milestone {
    /// The acceptor has proved itself. The opener now appends its Hello to the output.
    Proved,
    /// The peer's Hello, which ends the handshake. The acceptor appends its own, or a Refuse.
    Hello(Box<Hello>),
}

pub struct Handshake {
    side: Side,
    awaited: Awaited,
    acceptor_name: Arc<str>,
    nonce: Nonce,
    /// The offer and the choice.
    transcript: Vec<u8>,
    /// Ties the proofs to one TLS connection. Set it before any input.
    pub binding: Option<[u8; 32]>,
    /// What has come of the current step.
    input: Vec<u8>,
    /// What is to be sent. The caller takes it from here, and tries to even after a failure.
    pub output: Vec<u8>,
}

impl Handshake {
    /// The opener gives the name that it has dialled, and the acceptor its own.
    pub fn new(side: Side, acceptor_name: Arc<str>, nonce: Nonce) -> Self {
        let (awaited, output) = match side {
            Side::Opener => {
                (Awaited::Choice, [MAGIC, &VERSION.to_be_bytes()[..], &VERSION.to_be_bytes(), &nonce].concat())
            }
            Side::Acceptor => (Awaited::Offer, Vec::new()),
        };
        Self {
            side,
            awaited,
            acceptor_name,
            nonce,
            transcript: output.clone(),
            binding: None,
            input: Vec::new(),
            output,
        }
    }

    /// The most that [`Handshake::receive`] takes now. It is zero once the handshake is over.
    pub fn bytes_wanted(&self) -> usize {
        match self.awaited {
            Awaited::Offer => OFFER_LEN - self.input.len(),
            Awaited::Choice => CHOICE_LEN - self.input.len(),
            Awaited::Proof => PROOF_LEN - self.input.len(),
            Awaited::Hello => frame::missing(&self.input, SMALL_FRAME_MAX).expect("a wrong length has ended it"),
            Awaited::Nothing => 0,
        }
    }

    pub fn awaits_proof(&self) -> bool {
        self.awaited == Awaited::Proof
    }

    /// The highest version in the opener's offer. The proofs cover it, so ask after them.
    pub fn offered_version(&self) -> u16 {
        version_at(&self.transcript, 1)
    }

    /// Has a new opener speak as a later release would.
    #[cfg(test)]
    pub fn offer_up_to(&mut self, version: u16) {
        self.output[MAGIC.len() + 2..][..2].copy_from_slice(&version.to_be_bytes());
        self.transcript = self.output.clone();
    }

    pub fn receive(&mut self, bytes: &[u8], secret: &Secret) -> Result<Option<Milestone>, CloseCause> {
        assert!((1..=self.bytes_wanted()).contains(&bytes.len()));
        self.input.extend_from_slice(bytes);
        self.take_step(secret).inspect_err(|_| self.awaited = Awaited::Nothing)
    }

    fn take_step(&mut self, secret: &Secret) -> Result<Option<Milestone>, CloseCause> {
        let has_wrong_magic = self.input.iter().zip(MAGIC).any(|(byte, expected)| byte != expected);
        match self.awaited {
            Awaited::Offer | Awaited::Choice if has_wrong_magic => {
                Err(CloseCause::Unreachable("it does not speak the peer protocol, or only one side has TLS".into()))
            }
            Awaited::Hello => self.read_hello(),
            _ if self.bytes_wanted() > 0 => Ok(None),
            Awaited::Offer => {
                let is_common = (version_at(&self.input, 0)..=version_at(&self.input, 1)).contains(&VERSION);
                let version = if is_common { VERSION } else { 0 };
                self.output.put_all([MAGIC, &version.to_be_bytes(), &self.nonce]);
                self.transcript = [&mem::take(&mut self.input)[..], &self.output].concat();
                self.awaited = Awaited::Proof;
                if is_common { Ok(None) } else { Err(no_common_version()) }
            }
            Awaited::Choice if version_at(&self.input, 0) != VERSION => Err(no_common_version()),
            Awaited::Choice => {
                self.transcript.append(&mut self.input);
                self.write_proof(secret);
                self.awaited = Awaited::Proof;
                Ok(None)
            }
            Awaited::Proof => {
                let prover = if self.side == Side::Opener { Side::Acceptor } else { Side::Opener };
                // This compares in constant time.
                if hmac::verify(&secret.0, &self.proved_bytes(prover), &self.input).is_err() {
                    // Zeros tell a stranger nothing, and an opener that the acceptor has not merely hung up.
                    if self.side == Side::Acceptor {
                        self.output.extend([0; PROOF_LEN]);
                    }
                    return Err(CloseCause::NoProof);
                }
                self.input.clear();
                self.awaited = Awaited::Hello;
                if self.side == Side::Acceptor {
                    self.write_proof(secret);
                }
                Ok((self.side == Side::Opener).then_some(Milestone::Proved))
            }
            Awaited::Nothing => unreachable!("it wants no bytes"),
        }
    }

    /// The nonces stop a replay, the role an echo, and the versions a downgrade. The name keeps a stranger from passing
    /// a proof on to another node, and the binding from relaying between two TLS connections.
    fn proved_bytes(&self, prover: Side) -> Vec<u8> {
        let mut bytes = vec![if prover == Side::Opener { 1 } else { 2 }];
        bytes.extend_from_slice(&self.transcript);
        bytes.put_short_str(self.acceptor_name.as_bytes());
        bytes.extend(self.binding.iter().flatten());
        bytes
    }

    fn write_proof(&mut self, secret: &Secret) {
        let proof = hmac::sign(&secret.0, &self.proved_bytes(self.side));
        self.output.extend_from_slice(proof.as_ref());
    }

    fn read_hello(&mut self) -> Result<Option<Milestone>, CloseCause> {
        let Some(Frame { frame_type, fields }) = Frame::parse(&self.input, SMALL_FRAME_MAX)? else { return Ok(None) };
        self.awaited = Awaited::Nothing;
        match frame_type {
            frame::HELLO => Ok(Some(Milestone::Hello(Box::new(Hello::parse(fields)?)))),
            frame::REFUSE if self.side == Side::Opener => Err(CloseCause::Refused(Refuse::parse(fields)?)),
            _ => Err(Violation::from("a link begins with a frame that is no Hello").into()),
        }
    }
}

/// Reads a version of an offer or a choice.
fn version_at(bytes: &[u8], index: usize) -> u16 {
    let offset = MAGIC.len() + 2 * index;
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

fn no_common_version() -> CloseCause {
    CloseCause::Unreachable(format!(
        "it does not speak version {VERSION} of the peer protocol, so the two releases are too far apart"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &[u8] = b"a secret of enough bytes";

    /// Gives `to` all of `bytes`, one at a time. Returns its answer.
    fn deliver(bytes: &[u8], to: &mut Handshake) -> Result<Vec<u8>, CloseCause> {
        let secret = Secret::new(KEY).unwrap();
        bytes.chunks(1).try_for_each(|byte| to.receive(byte, &secret).map(drop))?;
        Ok(mem::take(&mut to.output))
    }

    fn pair(dialled: &str, nonce: u8) -> (Handshake, Handshake) {
        (Handshake::new(Side::Opener, dialled.into(), [1; 32]), Handshake::new(Side::Acceptor, "b".into(), [nonce; 32]))
    }

    /// Takes both through the first two steps, and returns the opener's proof.
    fn openers_proof(opener: &mut Handshake, acceptor: &mut Handshake) -> Vec<u8> {
        let choice = deliver(&mem::take(&mut opener.output), acceptor).unwrap();
        deliver(&choice, opener).unwrap()
    }

    fn assert_refuses(acceptor: &mut Handshake, proof: &[u8]) {
        assert_eq!(deliver(proof, acceptor), Err(CloseCause::NoProof));
        assert_eq!(acceptor.output, [0; PROOF_LEN], "a stranger gets no proof");
        assert_eq!(acceptor.bytes_wanted(), 0);
    }

    #[test]
    fn the_proofs_are_those_of_the_specification() {
        let (mut opener, mut acceptor) = pair("b", 2);
        let covered = [&b"LEVERETP\0\x01\0\x01"[..], &[1; 32], b"LEVERETP\0\x01", &[2; 32], b"\x01b"].concat();
        let expected =
            |role: u8| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY), &[&[role], &covered[..]].concat());
        let proof = openers_proof(&mut opener, &mut acceptor);
        assert_eq!(proof, expected(1).as_ref());
        let answer = deliver(&proof, &mut acceptor).unwrap();
        assert_eq!(answer, expected(2).as_ref());
        assert_eq!(opener.receive(&answer, &Secret::new(KEY).unwrap()), Ok(Some(Milestone::Proved)));
    }

    #[test]
    fn a_replayed_proof_fails() {
        let (mut opener, mut acceptor) = pair("b", 2);
        let recorded = openers_proof(&mut opener, &mut acceptor);
        let (mut opener, mut acceptor) = pair("b", 3);
        openers_proof(&mut opener, &mut acceptor);
        assert_refuses(&mut acceptor, &recorded);
    }

    #[test]
    fn a_reflected_proof_fails() {
        let (mut opener, mut acceptor) = pair("b", 2);
        let proof = openers_proof(&mut opener, &mut acceptor);
        assert_eq!(deliver(&proof, &mut opener), Err(CloseCause::NoProof));
    }

    #[test]
    fn a_proof_fails_if_the_offered_versions_were_changed_on_the_way() {
        let (mut opener, mut acceptor) = pair("b", 2);
        // The opener is a later release, which also has version 2.
        opener.transcript[11] = 2;
        let proof = openers_proof(&mut opener, &mut acceptor);
        assert_refuses(&mut acceptor, &proof);
    }

    #[test]
    fn a_proof_for_another_name_or_another_tls_connection_fails() {
        for (dialled, bindings) in
            [("c", [None; 2]), ("b", [Some([1; 32]), Some([2; 32])]), ("b", [None, Some([0; 32])])]
        {
            let (mut opener, mut acceptor) = pair(dialled, 2);
            [opener.binding, acceptor.binding] = bindings;
            let proof = openers_proof(&mut opener, &mut acceptor);
            assert_refuses(&mut acceptor, &proof);
        }
    }

    #[test]
    fn without_a_common_version_both_sides_say_so() {
        let (mut opener, mut acceptor) = pair("b", 2);
        let mut offer = mem::take(&mut opener.output);
        offer[8..12].copy_from_slice(&[0, 2, 0, 3]);
        assert_eq!(deliver(&offer, &mut acceptor), Err(no_common_version()));
        assert_eq!(deliver(&acceptor.output, &mut opener), Err(no_common_version()));
        assert!(opener.output.is_empty());
    }

    #[test]
    fn the_first_wrong_byte_ends_it_without_an_answer() {
        let (_, mut acceptor) = pair("b", 2);
        assert!(deliver(b"LEVA", &mut acceptor).is_err());
        assert!(acceptor.output.is_empty());
    }

    #[test]
    fn a_secret_is_long_enough_and_is_not_printed() {
        assert!(Secret::new(&[7; SECRET_LEN_MIN - 1]).is_none());
        assert_eq!(format!("{:?}", Secret::new(&[7; SECRET_LEN_MIN]).unwrap()), "Secret(..)");
    }
}
