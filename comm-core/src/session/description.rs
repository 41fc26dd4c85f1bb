//! Says how ranks differ, once their fingerprints have shown that they do.
//!
//! Each rank describes its call as a fixed-size record of text fields. A record has no length,
//! count or enum that a reader must trust, so any bytes from a peer are safe to read.

use crate::base::{Error, ErrorKind, RankList, contrast, group_ranks, hash_bytes, peer_text};
use crate::record::{Intent, Label, Signature};

/// The length of each field of a record. A longer value is cut short, and gets a hash at its end so
/// that different values still differ.
const FIELD_BYTES: usize = 256;

/// The names of a call's fields. The first, unnamed field holds a *refusal*: the error of a rank
/// whose own arguments are invalid. If a rank has refused, or the operations differ, the other
/// fields are not reported.
const CALL_FIELDS: [&str; 11] = [
    "",
    "operation",
    "label",
    "dtype",
    "reduce op",
    "root",
    "dim",
    "length",
    "shape",
    "sizes",
    "graph capture",
];

// Indices in `CALL_FIELDS`.
const REFUSAL: usize = 0;
const OPERATION: usize = 1;
const FIRST_ARGUMENT: usize = 2;

/// How much of a value that is too long is kept. The rest of its field has room for the hash.
const KEPT_BYTES: usize = FIELD_BYTES - 32;

/// Packs values into one record. When records are compared, an empty value matches any other value.
pub(crate) fn encode(values: &[String]) -> Vec<u8> {
    let mut record = Vec::with_capacity(values.len() * FIELD_BYTES);
    for (index, value) in values.iter().enumerate() {
        if value.len() > FIELD_BYTES {
            let start = &value[..value.floor_char_boundary(KEPT_BYTES)];
            record.extend(format!("{start}... (hash {:x})", hash_bytes(value.as_bytes())).bytes());
        } else {
            record.extend(value.bytes());
        }
        record.resize((index + 1) * FIELD_BYTES, 0);
    }
    record
}

/// Returns the record that describes this rank's call, with a value for each of [`CALL_FIELDS`]. If
/// this rank's arguments are invalid, `refusal` is its error.
pub(crate) fn describe(
    intent: &Intent,
    label: Option<&Label>,
    signature: &Signature<'_>,
    is_captured: bool,
    refusal: Option<&Error>,
) -> Vec<u8> {
    // An absent value becomes an empty field, which matches any other rank's value.
    fn text(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let shape = signature.shape.map(|shape| {
        // The ranks' lengths may differ along `dim`, so that length is shown as `_`. But if the
        // ranks must agree on the count, every length matters.
        let free_dim = if signature.count.is_none() { signature.dim } else { None };
        let mut lengths = Vec::new();
        for (dim, len) in shape.iter().enumerate() {
            lengths.push(if Some(dim) == free_dim { "_".to_owned() } else { len.to_string() });
        }
        format!("[{}]", lengths.join(", "))
    });
    encode(&[
        text(refusal),
        intent.operation.name().to_owned(),
        label.map_or("none".to_owned(), |label| format!("{:?}", label.text)),
        text(signature.dtype),
        text(intent.op),
        text(intent.root),
        text(signature.dim),
        text(signature.count),
        text(shape),
        text(signature.sizes.map(|sizes| format!("{sizes:?}"))),
        // An error shows this as in "graph capture: rank 1 has it on".
        if is_captured { "it on" } else { "it off" }.to_owned(),
    ])
}

/// The `Mismatch` error that says how the ranks differ, given every rank's [`describe`]d call.
pub(crate) fn mismatch(records: &[u8]) -> Error {
    let refusals = column(records, CALL_FIELDS.len(), REFUSAL);
    if !refusals.is_empty() {
        let mut clauses = Vec::new();
        let mut refusing_ranks = Vec::new();
        for (ranks, cause) in refusals {
            let list = RankList(&ranks);
            let has = list.agree("has", "have");
            clauses.push(format!("{list} {has} invalid arguments: {cause}"));
            refusing_ranks.extend(ranks);
        }
        let error = Error::new(ErrorKind::Mismatch, clauses.join("; "));
        return error.with_ranks(sorted(refusing_ranks));
    }
    // Compare the operations first, since the arguments of different operations are not comparable.
    if let Some(error) = compare(records, &CALL_FIELDS, OPERATION..FIRST_ARGUMENT) {
        return error;
    }
    if let Some(error) = compare(records, &CALL_FIELDS, FIRST_ARGUMENT..CALL_FIELDS.len()) {
        return error;
    }
    Error::new(ErrorKind::Mismatch, "ranks disagree on the call")
}

/// Whether every rank has [`describe`]d one and the same valid call.
pub(crate) fn are_alike(records: &[u8]) -> bool {
    let fields = CALL_FIELDS.len();
    let nobody_refused = column(records, fields, REFUSAL).is_empty();
    nobody_refused && compare(records, &CALL_FIELDS, OPERATION..fields).is_none()
}

/// Compares the ranks' `records` on the `fields` with these indices. Returns a `Mismatch` that
/// lists the fields that differ, or `None` if none does. `names` names every field of a record.
pub(crate) fn compare(
    records: &[u8],
    names: &[&str],
    fields: std::ops::Range<usize>,
) -> Option<Error> {
    let mut cause = String::new();
    let mut blamed = Vec::new();
    for field in fields {
        let groups = column(records, names.len(), field);
        if groups.len() < 2 {
            continue;
        }
        cause += if cause.is_empty() { "ranks disagree on " } else { "; and on " };
        let (who_has_what, outliers) = contrast(&groups);
        cause += &format!("{}: {who_has_what}", names[field]);
        blamed.extend(outliers);
    }
    if cause.is_empty() {
        return None;
    }
    Some(Error::new(ErrorKind::Mismatch, cause).with_ranks(sorted(blamed)))
}

/// Returns the distinct, non-empty values that the ranks have in the field with index `field`. Each
/// value is paired with the ranks that have it. A record has `field_count` fields.
fn column(records: &[u8], field_count: usize, field: usize) -> Vec<(Vec<usize>, String)> {
    let value_in = |record: &[u8]| peer_text(&record[field * FIELD_BYTES..][..FIELD_BYTES]);
    let values_by_rank = records.chunks_exact(field_count * FIELD_BYTES).map(value_in).enumerate();
    group_ranks(values_by_rank.filter(|(_rank, value)| !value.is_empty()))
}

/// Sorts `ranks`, and removes repeats.
fn sorted(mut ranks: Vec<usize>) -> Vec<usize> {
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::DType;

    #[test]
    fn the_odd_rank_is_named() {
        let record = |dtype: DType, shape| {
            let signature = Signature { dtype: Some(dtype.into()), shape, ..Signature::default() };
            describe(&Intent::default(), None, &signature, false, None)
        };
        let mut records = [record(DType::F32, None), record(DType::F32, Some(&[2][..]))].concat();
        records.extend([record(DType::F32, None), record(DType::BF16, None)].concat());
        let error = mismatch(&records);
        let expected = "ranks disagree on dtype: ranks 0-2 have f32, rank 3 has bf16";
        assert_eq!((error.to_string().as_str(), error.ranks()), (expected, &[3][..]));
    }

    #[test]
    fn long_values_that_differ_only_at_the_end_still_differ() {
        let records = ["a", "b"].map(|end| encode(&["é".repeat(300) + end])).concat();
        assert_eq!(compare(&records, &["label"], 0..1).unwrap().ranks(), [1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_give_a_printable_mismatch(records in prop::collection::vec(any::<u8>(), 0..9000)) {
            let error = mismatch(&records);
            prop_assert_eq!(error.kind(), ErrorKind::Mismatch);
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
