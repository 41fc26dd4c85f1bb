//! An object's bytes, which are CBOR.

use std::io;

use ciborium::{de, ser};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checked::{Checked, MAX_DEPTH};
use crate::{Error, Result};

/// The limit on how many characters of a decoder's message an error shows. The decoder's message
/// may quote a string of any length.
const QUOTED_CHARS: usize = 200;

/// A writer that fails rather than grow past `limit` bytes, so that encoding a huge object stops
/// before it uses up the memory.
struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if more.len() > self.limit - self.bytes.len() {
            let limit = self.limit;
            return Err(io::Error::other(format!("it is over the limit of {limit} bytes")));
        }
        self.bytes.try_reserve(more.len())?;
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn encode(object: &(impl Serialize + ?Sized), limit: usize) -> Result<Vec<u8>> {
    let mut writer = Bounded { bytes: Vec::new(), limit };
    let cause = match ciborium::into_writer(&Checked::new(object), &mut writer) {
        Ok(()) => return Ok(writer.bytes),
        Err(ser::Error::Io(error)) => error.to_string(),
        Err(ser::Error::Value(cause)) => cause,
    };
    Err(Error::invalid(format!("the object cannot be serialized: {cause}")))
}

/// Decodes an object from `bytes`, which come from a peer and may be anything. The error says why
/// the bytes are not a valid `T`.
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> std::result::Result<T, String> {
    match de::from_reader_with_recursion_limit(&mut bytes, MAX_DEPTH) {
        Ok(object) if bytes.is_empty() => Ok(object),
        Ok(_) => Err(format!("{} of its bytes are left over", bytes.len())),
        Err(de::Error::Io(_)) => Err("it ends too soon".into()),
        Err(de::Error::Syntax(at)) => Err(format!("it is malformed at byte {at}")),
        Err(de::Error::Semantic(_, cause)) => Err(printable(&cause)),
        Err(de::Error::RecursionLimitExceeded) => {
            Err(format!("it is nested more than {MAX_DEPTH} deep"))
        }
    }
}

/// Shortens a text that may come from a peer, and replaces its control characters.
pub fn printable(text: &str) -> String {
    text.chars().take(QUOTED_CHARS).map(|c| if c.is_control() { '?' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde::Deserialize;

    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf,
        Numbers(i128, f32, char),
        Named { name: String, next: Option<Box<Tree>> },
        List(Vec<Tree>),
        Map(BTreeMap<u64, Tree>),
    }

    fn sample() -> Tree {
        let numbers = Tree::Numbers(i128::MIN, 0.1, 'é');
        let named = Tree::Named { name: "näme".into(), next: Some(numbers.into()) };
        Tree::List(vec![Tree::Map([(7, named), (u64::MAX, Tree::Leaf)].into()), Tree::Leaf])
    }

    /// Whatever the type, `bytes` give an object or a short, printable reason.
    fn is_handled(bytes: &[u8]) -> bool {
        let errors = [
            decode::<Tree>(bytes).err(),
            decode::<ciborium::Value>(bytes).err(),
            decode::<Vec<Option<String>>>(bytes).err(),
            decode::<serde::de::IgnoredAny>(bytes).err(),
        ];
        let is_fit = |text: &String| text.len() < 1000 && !text.contains(char::is_control);
        errors.iter().flatten().all(is_fit)
    }

    #[test]
    fn the_limit_is_exact() {
        let bytes = encode(&sample(), usize::MAX).unwrap();
        assert_eq!(decode(&encode(&sample(), bytes.len()).unwrap()), Ok(sample()));
        let error = encode(&sample(), bytes.len() - 1).unwrap_err().to_string();
        assert!(error.contains(&format!("limit of {} bytes", bytes.len() - 1)), "{error}");
    }

    #[test]
    fn deep_nesting_is_refused() {
        let arrays_tags_and_maps = [&[0x81][..], &[0x9f], &[0xc6], &[0xa1, 0]];
        for level in arrays_tags_and_maps {
            let error = decode::<ciborium::Value>(&level.repeat(100_000)).unwrap_err();
            assert!(error.contains("nested more than 128"), "{error}");
        }
        let error = decode::<Tree>(&b"\xa1\x64List\x81".repeat(100_000)).unwrap_err();
        assert!(error.contains("nested more than 128"), "{error}");
    }

    #[test]
    fn the_sender_refuses_exactly_what_is_too_deep_for_the_receiver() {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        enum Chain {
            End,
            Newtype(Box<Chain>),
            Tuple(u8, Box<Chain>),
            Struct { next: Option<Box<Chain>> },
            List(Vec<Chain>),
            Map(BTreeMap<u8, Chain>),
        }
        let links: [fn(Chain) -> Chain; 5] = [
            |next| Chain::Newtype(next.into()),
            |next| Chain::Tuple(1, next.into()),
            |next| Chain::Struct { next: Some(next.into()) },
            |next| Chain::List(vec![next]),
            |next| Chain::Map([(1, next)].into()),
        ];
        for link in links {
            let mut chain = Chain::End;
            while let Ok(bytes) = encode(&chain, usize::MAX) {
                assert_eq!(decode(&bytes).as_ref(), Ok(&chain));
                chain = link(chain);
            }
            let mut unchecked = Vec::new();
            ciborium::into_writer(&chain, &mut unchecked).unwrap();
            assert!(decode::<Chain>(&unchecked).unwrap_err().contains("nested more than 128"));
        }
    }

    #[test]
    fn options_and_newtypes_are_checked_though_they_are_not_written() {
        #[derive(Serialize)]
        struct Link(Option<Box<Link>>);
        #[derive(Serialize)]
        struct Unit;
        let refusal = |result: Result<Vec<u8>>| result.unwrap_err().to_string();
        let chain = |len| (0..len).fold(Link(None), |next, _| Link(Some(next.into())));
        assert!(refusal(encode(&chain(1000), 100)).contains("more than 512 options and newtypes"));
        assert!(refusal(encode(&chain(1), 100)).contains("would arrive as `None`"));
        assert!(refusal(encode(&Some(Unit), 100)).contains("would arrive as `None`"));
    }

    #[test]
    fn a_length_that_the_bytes_do_not_bear_out_is_not_allocated() {
        let claim = |kind: u8| [&[kind, 0x0f][..], &[0xff; 7]].concat();
        let too_soon = Some("it ends too soon".to_owned());
        assert_eq!(decode::<Vec<u64>>(&claim(0x9b)).err(), too_soon);
        assert_eq!(decode::<Vec<u8>>(&claim(0x5b)).err(), too_soon);
        assert_eq!(decode::<String>(&claim(0x7b)).err(), too_soon);
        assert_eq!(decode::<std::collections::HashMap<u8, u8>>(&claim(0xbb)).err(), too_soon);
    }

    #[test]
    fn bytes_left_over_are_an_error() {
        assert_eq!(decode::<u8>(&[1, 2]), Err("1 of its bytes are left over".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_are_handled(bytes in prop::collection::vec(any::<u8>(), 0..40)) {
            prop_assert!(is_handled(&bytes));
        }

        #[test]
        fn damaged_objects_are_handled(
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut bytes = encode(&sample(), usize::MAX).unwrap();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            prop_assert!(is_handled(&bytes));
        }
    }
}
