//! The part of torch's `TCPStore` protocol that we use. Our own server speaks it too, so that there is
//! one client.
//!
//! A request is an opcode and its fields in host byte order, where a blob is a `u64` length and the bytes.
//! torch 2.1 has no `VALIDATE`, so its other opcodes are one less; later releases have only added to them.

/// `VALIDATION`. It must come first, and has no answer.
pub const VALIDATE: u8 = 0;
/// The key and the value. It has no answer.
pub const SET: u8 = 1;
/// A key that exists. The answer is its value.
pub const GET: u8 = 3;
/// The number of keys, which we keep to 1, and each key. The answer is `READY` or `NOT_READY`.
pub const CHECK: u8 = 5;

pub const VALIDATION: [u8; 4] = 0x3C85_F7CEu32.to_ne_bytes();
pub const ONE_KEY: [u8; 8] = 1u64.to_ne_bytes();
pub const READY: u8 = 0;
pub const NOT_READY: u8 = 1;

/// The first is torch's limit too.
pub const MAX_KEY_BYTES: usize = 8 << 10;
pub const MAX_VALUE_BYTES: usize = 1 << 30;

/// Our server keeps the value of a key with this suffix aside. When the client's connection closes, the
/// key without the suffix gets it, unless that has a value. An empty value cancels this.
pub const WILL: &str = "/on-disconnect";
/// A key that only our server has.
pub const OURS: &str = "comm-api/rendezvous";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Current,
    Torch2_1,
}

impl Dialect {
    pub fn set(self, key: &str, value: &[u8]) -> Vec<u8> {
        [&self.opcode(SET)[..], &blob(key.as_bytes()), &blob(value)].concat()
    }

    pub fn get(self, key: &str) -> Vec<u8> {
        [&self.opcode(GET)[..], &blob(key.as_bytes())].concat()
    }

    pub fn check(self, key: &str) -> Vec<u8> {
        [&self.opcode(CHECK)[..], &ONE_KEY, &blob(key.as_bytes())].concat()
    }

    /// What opens a connection. The answer is `READY` from our server, and `NOT_READY` from torch's.
    pub fn greeting(self) -> Vec<u8> {
        if self == Self::Torch2_1 {
            return self.check(OURS);
        }
        // An old store reads `VALIDATE` as `SET`, and the next 8 bytes as a length. This key's length makes
        // that 2^50, so it fails at once; a smaller one it might try to allocate.
        let padding = self.set(&"-".repeat(1024), &[0]);
        [&[VALIDATE][..], &VALIDATION, &padding, &self.check(OURS)].concat()
    }

    fn opcode(self, opcode: u8) -> [u8; 1] {
        [opcode - u8::from(self == Self::Torch2_1)]
    }
}

fn blob(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
