//! The two ends of a new connection prove that they know the job's secret, and neither sends it.
//!
//! 1. The rank that accepts sends a nonce.
//! 2. The rank that dialed sends a nonce, its rank, and its proof.
//! 3. The rank that accepts checks that, and sends its own proof.
//!
//! A proof is an HMAC-SHA256 of the step, both nonces and both ranks. Each step has a fixed length.

use comm_core::{Error, Result};
use hmac_sha256::HMAC;
use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};

use super::socket::Socket;

// The number of each step goes into its HMAC, so that one step's value is useless in another.
const NONCE: u8 = 1;
const DIALER_PROOF: u8 = 2;
const ACCEPTOR_PROOF: u8 = 3;

/// The length of a nonce, and of a proof.
const DIGEST_BYTES: usize = 32;
type Digest = [u8; DIGEST_BYTES];

/// The length of the dialer's message: a nonce, a little-endian rank, and a proof.
pub const HELLO_BYTES: usize = DIGEST_BYTES + size_of::<u64>() + DIGEST_BYTES;

pub struct Secret(pub [u8; Self::BYTES]);

impl Secret {
    pub const BYTES: usize = 32;

    pub fn draw() -> Result<Self> {
        let mut bytes = [0; Self::BYTES];
        // `getrandom` never returns fewer bytes than asked for when they are this few.
        retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty())).map_err(|cause| {
            Error::backend(format!("cannot draw a random secret: {cause}")).with_source(cause)
        })?;
        Ok(Self(bytes))
    }
}

/// What a rank needs for its side of any handshake.
pub struct Credentials {
    pub rank: usize,
    secret: Secret,
    /// How many nonces this rank has made.
    nonces: u64,
}

impl Credentials {
    pub fn new(rank: usize, secret: Secret) -> Self {
        Self { rank, secret, nonces: 0 }
    }

    /// Makes later handshakes use `secret`. Connections that are already open stay open.
    pub fn replace_secret(&mut self, secret: Secret) {
        self.secret = secret;
    }

    /// Returns an HMAC of `step`, `nonces` and `numbers`, keyed with the secret. The caller
    /// finalizes or verifies it. In a proof, `numbers` are the dialer's rank and the acceptor's
    /// rank.
    fn mac(&self, step: u8, nonces: &[&[u8]], numbers: [u64; 2]) -> HMAC {
        let mut mac = HMAC::new(self.secret.0);
        mac.update([step]);
        for nonce in nonces {
            mac.update(nonce);
        }
        mac.update(numbers.map(u64::to_le_bytes).as_flattened());
        mac
    }

    /// Returns a nonce that never repeats in the job, and that nobody outside the job can predict.
    fn nonce(&mut self) -> Digest {
        self.nonces += 1;
        self.mac(NONCE, &[], [self.rank as u64, self.nonces]).finalize()
    }
}

/// The part of a handshake message of `LEN` bytes that has arrived so far.
struct PartialMessage<const LEN: usize> {
    bytes: [u8; LEN],
    filled: usize,
}

impl<const LEN: usize> PartialMessage<LEN> {
    const EMPTY: Self = Self { bytes: [0; LEN], filled: 0 };

    /// Reads what has arrived, but never past the end of the message. Returns the message once it
    /// is complete, or `None` until then. After a complete message, the next call starts a new one.
    fn read(&mut self, socket: &Socket) -> rustix::io::Result<Option<[u8; LEN]>> {
        self.filled += socket.read(&mut self.bytes[self.filled..])?;
        if self.filled < LEN {
            return Ok(None);
        }
        self.filled = 0;
        Ok(Some(self.bytes))
    }
}

/// The side that dialed.
pub struct Dialer {
    /// The acceptor's next message: first its nonce, and then its proof.
    step: PartialMessage<DIGEST_BYTES>,
    /// The proof to expect from the acceptor. It is `None` until the dialer has sent its own proof.
    expected: Option<HMAC>,
}

impl Default for Dialer {
    fn default() -> Self {
        Self { step: PartialMessage::EMPTY, expected: None }
    }
}

impl Dialer {
    /// Continues the handshake. Returns true once `peer` has accepted this rank and proved itself.
    /// A wrong proof gives the error `ACCESS`.
    pub fn advance(
        &mut self,
        socket: &Socket,
        own: &mut Credentials,
        peer: usize,
    ) -> rustix::io::Result<bool> {
        while let Some(theirs) = self.step.read(socket)? {
            // The second message is the acceptor's proof.
            if let Some(expected) = self.expected.take() {
                if !expected.finalize_verify(&theirs) {
                    return Err(Errno::ACCESS);
                }
                return Ok(true);
            }
            // The first message is the acceptor's nonce. Answer with our nonce, rank and proof.
            let ours = own.nonce();
            let own_rank = own.rank as u64;
            let ranks = [own_rank, peer as u64];
            let proof = own.mac(DIALER_PROOF, &[&theirs, &ours], ranks).finalize();
            socket.write_whole(&[&ours[..], &own_rank.to_le_bytes(), &proof].concat())?;
            self.expected = Some(own.mac(ACCEPTOR_PROOF, &[&theirs, &ours], ranks));
        }
        Ok(false)
    }
}

/// The side that accepted.
pub struct Acceptor {
    nonce: Digest,
    hello: PartialMessage<HELLO_BYTES>,
}

impl Acceptor {
    /// Starts the handshake on a newly accepted `socket`, by sending a nonce.
    pub fn begin(socket: &Socket, own: &mut Credentials) -> rustix::io::Result<Self> {
        let nonce = own.nonce();
        socket.write_whole(&nonce)?;
        Ok(Self { nonce, hello: PartialMessage::EMPTY })
    }

    /// Continues the handshake. Returns the dialer's rank once it has proved itself. A wrong proof,
    /// or a rank for which `is_expected` returns false, gives the error `ACCESS`.
    pub fn advance(
        &mut self,
        socket: &Socket,
        own: &Credentials,
        is_expected: impl FnOnce(usize) -> bool,
    ) -> rustix::io::Result<Option<usize>> {
        let Some(hello) = self.hello.read(socket)? else { return Ok(None) };
        let (their_nonce, rank_and_proof) = hello.split_at(DIGEST_BYTES);
        let rank_bytes = rank_and_proof.first_chunk().ok_or(Errno::ACCESS)?;
        let their_proof = rank_and_proof.last_chunk().ok_or(Errno::ACCESS)?;
        let peer = u64::from_le_bytes(*rank_bytes);

        let mac = |step| own.mac(step, &[&self.nonce, their_nonce], [peer, own.rank as u64]);
        let is_proved = mac(DIALER_PROOF).finalize_verify(their_proof);
        let peer = usize::try_from(peer).map_err(|_| Errno::ACCESS)?;
        if !is_proved || !is_expected(peer) {
            return Err(Errno::ACCESS);
        }
        socket.write_whole(&mac(ACCEPTOR_PROOF).finalize())?;
        Ok(Some(peer))
    }
}
