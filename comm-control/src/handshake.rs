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

type Digest = [u8; 32];

/// Step 2: a nonce, a little-endian rank, and a proof.
pub const HELLO_BYTES: usize = 32 + 8 + 32;

pub struct Secret(pub [u8; Self::BYTES]);

impl Secret {
    pub const BYTES: usize = 32;

    pub fn draw() -> Result<Self> {
        let mut bytes = [0; Self::BYTES];
        // So few bytes always come whole.
        retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty())).map_err(|cause| {
            Error::backend(format!("cannot draw a random secret: {cause}")).with_source(cause)
        })?;
        Ok(Self(bytes))
    }
}

/// What a rank needs for its side of any handshake.
pub struct Identity {
    pub rank: usize,
    secret: Secret,
    nonces: u64,
}

impl Identity {
    pub fn new(rank: usize, secret: Secret) -> Self {
        Self { rank, secret, nonces: 0 }
    }

    /// From now on, a connection must prove that it knows this one.
    pub fn replace_secret(&mut self, secret: Secret) {
        self.secret = secret;
    }

    fn mac(&self, step: u8, nonces: &[&[u8]], numbers: [u64; 2]) -> HMAC {
        let mut mac = HMAC::new(self.secret.0);
        mac.update([step]);
        nonces.iter().for_each(|nonce| mac.update(nonce));
        mac.update(numbers.map(u64::to_le_bytes).as_flattened());
        mac
    }

    /// It never repeats in the job, and nobody outside the job can foresee it.
    fn nonce(&mut self) -> Digest {
        self.nonces += 1;
        self.mac(1, &[], [self.rank as u64, self.nonces]).finalize()
    }
}

/// The bytes of one step that have come so far.
struct Step<const LEN: usize> {
    bytes: [u8; LEN],
    filled: usize,
}

impl<const LEN: usize> Step<LEN> {
    const EMPTY: Self = Self { bytes: [0; LEN], filled: 0 };

    /// Reads no further than the step's end, and gives its bytes once, when they are whole.
    fn read(&mut self, socket: &Socket) -> rustix::io::Result<Option<[u8; LEN]>> {
        self.filled = match socket.read(&mut self.bytes[self.filled..])? {
            0 => return Ok(None),
            len => (self.filled + len) % LEN,
        };
        Ok((self.filled == 0).then_some(self.bytes))
    }
}

/// The side that dialed.
pub struct Dialer {
    step: Step<32>,
    /// The proof to expect, once this side has sent its own.
    expected: Option<HMAC>,
}

impl Default for Dialer {
    fn default() -> Self {
        Self { step: Step::EMPTY, expected: None }
    }
}

impl Dialer {
    /// Says whether `peer` has accepted this rank, and proved itself. A wrong proof is the error `ACCESS`.
    pub fn advance(
        &mut self,
        socket: &Socket,
        own: &mut Identity,
        peer: usize,
    ) -> rustix::io::Result<bool> {
        while let Some(theirs) = self.step.read(socket)? {
            if let Some(expected) = self.expected.take() {
                return if expected.finalize_verify(&theirs) {
                    Ok(true)
                } else {
                    Err(Errno::ACCESS)
                };
            }
            let (ours, ranks) = (own.nonce(), [own.rank as u64, peer as u64]);
            let proof = own.mac(2, &[&theirs, &ours], ranks).finalize();
            socket.write_whole(&[&ours[..], &ranks[0].to_le_bytes(), &proof].concat())?;
            self.expected = Some(own.mac(3, &[&theirs, &ours], ranks));
        }
        Ok(false)
    }
}

/// The side that accepted.
pub struct Acceptor {
    nonce: Digest,
    hello: Step<HELLO_BYTES>,
}

impl Acceptor {
    pub fn begin(socket: &Socket, own: &mut Identity) -> rustix::io::Result<Self> {
        let nonce = own.nonce();
        socket.write_whole(&nonce).map(|()| Self { nonce, hello: Step::EMPTY })
    }

    /// Gives the rank that dialed, once it has proved itself, if it `is_expected`.
    pub fn advance(
        &mut self,
        socket: &Socket,
        own: &Identity,
        is_expected: impl FnOnce(usize) -> bool,
    ) -> rustix::io::Result<Option<usize>> {
        let Some(hello) = self.hello.read(socket)? else { return Ok(None) };
        let peer = u64::from_le_bytes(std::array::from_fn(|at| hello[32 + at]));
        let mac = |step| own.mac(step, &[&self.nonce, &hello[..32]], [peer, own.rank as u64]);
        let is_proved = hello.last_chunk().is_some_and(|proof| mac(2).finalize_verify(proof));
        let peer = usize::try_from(peer).ok().filter(|&peer| is_proved && is_expected(peer));
        let peer = peer.ok_or(Errno::ACCESS)?;
        socket.write_whole(&mac(3).finalize()).map(|()| Some(peer))
    }
}
