//! A process's environment variables, read with errors that name the variable.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use comm_core::base::{hash_bytes, mix};
use comm_core::{Error, Result};

/// A snapshot of variables. Values are trimmed, and an empty one counts as unset.
#[derive(Debug, Default)]
pub(super) struct Environment(BTreeMap<String, String>);

impl Environment {
    pub fn of_this_process() -> Self {
        let text = |value: std::ffi::OsString| value.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// Parses the NUL-separated form of `/proc/PID/environ`.
    pub fn from_block(block: &[u8]) -> Self {
        String::from_utf8_lossy(block).split('\0').filter_map(|pair| pair.split_once('=')).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The variable's value, if it is set. An error says what was `expected`.
    pub fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let Some(text) = self.get(name) else { return Ok(None) };
        match text.parse() {
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(self.invalid(name, format!("expected {expected}"))),
        }
    }

    /// The variable's value, if that is a whole number.
    pub fn number(&self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    /// Shows the variables among `names` that are set, as `A=1 B=2`.
    pub fn show<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> String {
        let mut pairs = Vec::new();
        for name in names {
            if let Some(value) = self.get(name) {
                pairs.push(format!("{name}={value}"));
            }
        }
        pairs.join(" ")
    }

    /// Returns the variables among `names` that are set, with their values.
    pub fn values(&self, names: &[&'static str]) -> BTreeMap<&'static str, String> {
        names.iter().filter_map(|&name| Some((name, self.get(name)?.to_owned()))).collect()
    }

    /// A hash of the values of `names`. A variable that is not set counts as empty.
    pub fn fingerprint<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> u64 {
        let value = |name| self.get(name).unwrap_or_default();
        names.into_iter().fold(0, |hash, name| mix(hash, hash_bytes(value(name).as_bytes())))
    }

    /// The error for a variable whose value is wrong.
    pub fn invalid(&self, name: &str, why: impl Display) -> Error {
        let value = self.get(name).unwrap_or_default();
        Error::launch(format!("{name} is {value:?}: {why}"))
    }
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut variables = BTreeMap::new();
        for (name, value) in pairs {
            let name = name.as_ref();
            let value = value.as_ref().trim();
            if !name.is_empty() && !value.is_empty() {
                variables.insert(name.to_owned(), value.to_owned());
            }
        }
        Self(variables)
    }
}
