//! The part of torch's `TCPStore` protocol that we use. Our own server speaks it too, so that there
//! is one client.
//!
//! A request is an opcode and its fields in host byte order, where a blob is a `u64` length and the
//! bytes. torch 2.1 has no `VALIDATE`, so its other opcodes are one less; later releases have only
//! added to them.

use std::io;

/// Opens a connection, and is followed by [`VALIDATION`]. It has no answer.
pub const VALIDATE: u8 = 0;
/// Sets a key. It is followed by the key and the value, and has no answer.
pub const SET: u8 = 1;
/// Reads a key, which must exist. The answer is its value.
pub const GET: u8 = 3;
/// Asks whether keys exist. It is followed by their number, which for us is always 1, and the keys.
/// The answer is [`READY`] or [`NOT_READY`].
pub const CHECK: u8 = 5;

/// The magic number with which torch's clients open a connection.
pub const VALIDATION: [u8; 4] = 0x3C85_F7CEu32.to_ne_bytes();
/// The number of keys in a [`CHECK`], as it is sent.
pub const ONE_KEY: [u8; 8] = 1u64.to_ne_bytes();
pub const READY: u8 = 0;
pub const NOT_READY: u8 = 1;
/// Our server's answer to a `CHECK`, if it has discarded a value for lack of memory since the
/// previous `CHECK` on that connection.
pub const FULL: u8 = 2;

/// A key that only our server has.
pub const OURS: &str = "comm-api/rendezvous";
/// The key of the dummy `SET` in a [`greeting`]. Our server discards its value.
pub const PADDING_KEY: &[u8] = &[b'-'; 1024];

/// A value that our server stores under `key` when the client's connection closes, unless `key`
/// already has a value. Setting an empty value cancels a will. Any other store treats a will as
/// just one more key.
#[derive(PartialEq, Eq, Hash)]
pub struct Will {
    pub key: String,
    /// Tells apart the wills of ranks that share a connection.
    pub holder: u64,
}

impl Will {
    const INFIX: &str = "/on-disconnect/";

    /// The key that a client sets in order to leave this will.
    pub fn encode(&self) -> String {
        format!("{}{}{:016x}", self.key, Self::INFIX, self.holder)
    }

    /// The inverse of [`encode`](Self::encode). Returns `None` for an ordinary key.
    pub fn parse(encoded: &str) -> Option<Self> {
        let (key, holder) = encoded.rsplit_once(Self::INFIX)?;
        let holder = u64::from_str_radix(holder, 16).ok()?;
        if key.starts_with(super::PREFIX) { Some(Self { key: key.into(), holder }) } else { None }
    }
}

/// The kinds of server, which speak slightly different forms of the protocol.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Ours,
    /// torch 2.2 and later.
    Torch,
    Torch2_1,
}

impl Dialect {
    /// Works out the kind of server from its `answer` to a [`greeting`]. Returns `None` if the
    /// answer is not valid. torch 2.1 never answers a greeting, so this never returns `Torch2_1`.
    pub fn of(answer: &[u8]) -> Option<Self> {
        // The greeting checks two keys. Only the first, `OURS`, tells the servers apart.
        let &[has_our_key, READY | NOT_READY] = answer else { return None };
        match has_our_key {
            READY => Some(Self::Ours),
            NOT_READY => Some(Self::Torch),
            _ => None,
        }
    }

    /// The prefix to put before each key. torch's own clients add `/`, so Python sees only the keys
    /// that begin with `/`.
    fn key_prefix(self) -> &'static str {
        if self == Self::Ours { "" } else { "/" }
    }

    pub fn max_key_bytes(self) -> usize {
        (8 << 10) - self.key_prefix().len()
    }

    /// The longest value that the server accepts. torch's server closes the connection on a longer
    /// one.
    pub const fn max_value_bytes(self) -> usize {
        if matches!(self, Self::Ours) { 64 << 20 } else { 8 << 20 }
    }

    pub fn check_lengths(self, key: &str, value: &[u8]) -> io::Result<()> {
        check_len("key", key.len(), self.max_key_bytes())?;
        check_len("value", value.len(), self.max_value_bytes())
    }

    /// The bytes of a [`SET`] request.
    pub fn set(self, key: &str, value: &[u8]) -> Vec<u8> {
        let len = (value.len() as u64).to_ne_bytes();
        [&self.opcode(SET)[..], &self.key(key), &len, value].concat()
    }

    pub fn get(self, key: &str) -> Vec<u8> {
        [&self.opcode(GET)[..], &self.key(key)].concat()
    }

    pub fn check(self, key: &str) -> Vec<u8> {
        [&self.opcode(CHECK)[..], &ONE_KEY, &self.key(key)].concat()
    }

    fn key(self, key: &str) -> Vec<u8> {
        blob([self.key_prefix(), key].concat().as_bytes())
    }

    fn opcode(self, opcode: u8) -> [u8; 1] {
        if self == Self::Torch2_1 { [opcode - 1] } else { [opcode] }
    }
}

/// The length of the answer to a [`greeting`].
pub const GREETING_ANSWER_BYTES: usize = 2;

/// The first bytes to send to any server except torch 2.1's. They check [`OURS`], which shows whose
/// server it is, and then `rank_key`, which shows our server that this is a real client.
pub fn greeting(rank_key: &str) -> Vec<u8> {
    // The server may turn out to be torch 2.1's. That server takes `VALIDATE` for `SET`, takes the
    // next 8 bytes for a key's length, and tries to allocate that much. So `VALIDATION` is followed
    // by a dummy `SET`, whose first bytes make that length about 2^50. The allocation then fails at
    // once, whereas a smaller one might succeed and use up the machine's memory.
    let padding = [&[SET][..], &blob(PADDING_KEY), &blob(&[0])].concat();
    let checks = [OURS, rank_key].map(|key| Dialect::Ours.check(key)).concat();
    [&[VALIDATE][..], &VALIDATION, &padding, &checks].concat()
}

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn check_len(what: &str, len: usize, limit: usize) -> io::Result<()> {
    if len > limit {
        let cause = format!("a {what} has {len} bytes, over {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
    }
    Ok(())
}
