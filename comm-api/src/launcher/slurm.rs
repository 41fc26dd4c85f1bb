//! SLURM's compressed lists, read without `scontrol`, which containers seldom have.
//!
//! A short list may stand for a huge number of hosts, so lists are never expanded. The whole list
//! is still checked for errors.

use std::ops::RangeInclusive;

/// The longest name that DNS allows.
const MAX_NAME: usize = 253;

/// The first host of a list: `a01`, for `a[01-02],b`.
pub(super) fn first_host(list: &str) -> Result<String, String> {
    // Every pattern is read, so that an error anywhere in the list is reported.
    let mut firsts = Vec::new();
    for pattern in patterns(list) {
        firsts.push(Pattern::parse(pattern)?.first()?);
    }
    // Even an empty list has one pattern.
    Ok(firsts.swap_remove(0))
}

/// The index of `host` in the expanded list, or `None` if the list does not have that host.
pub(super) fn position(list: &str, host: &str) -> Result<Option<usize>, String> {
    let mut skipped = 0usize;
    for pattern in patterns(list) {
        let pattern = Pattern::parse(pattern)?;
        if let Some(position) = pattern.position(host) {
            return Ok(Some(skipped.saturating_add(position)));
        }
        skipped = skipped.saturating_add(pattern.count());
    }
    Ok(None)
}

/// Splits a list at the commas that are not inside brackets.
fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let separates = move |c| {
        match c {
            '[' => in_brackets = true,
            ']' => in_brackets = false,
            _ => {}
        }
        c == ',' && !in_brackets
    };
    list.split(separates).map(str::trim)
}

/// One entry of a list, such as `rack[1-2]n[01-16,20].ib`. When its hosts are counted, the number
/// in the last brackets changes fastest.
struct Pattern<'a> {
    brackets: Vec<Brackets<'a>>,
    suffix: &'a str,
}

/// A pair of brackets, with the text before it.
struct Brackets<'a> {
    prefix: &'a str,
    ranges: Vec<NumberRange>,
}

struct NumberRange {
    numbers: RangeInclusive<usize>,
    /// Numbers with fewer digits than this are padded with leading zeros.
    width: usize,
}

impl<'a> Pattern<'a> {
    fn parse(mut text: &'a str) -> Result<Self, String> {
        let mut brackets = Vec::new();
        while let Some((prefix, opened)) = text.split_once('[') {
            let (ranges, rest) = opened.split_once(']').ok_or("a \"[\" is not closed")?;
            let ranges = ranges.split(',').map(NumberRange::parse).collect::<Result<_, _>>()?;
            brackets.push(Brackets { prefix, ranges });
            text = rest;
        }
        Ok(Self { brackets, suffix: text })
    }

    fn count(&self) -> usize {
        self.brackets.iter().map(Brackets::count).fold(1, usize::saturating_mul)
    }

    /// The name of the pattern's first host. Fails if that is not a valid host name.
    fn first(&self) -> Result<String, String> {
        let mut name = String::new();
        for Brackets { prefix, ranges } in &self.brackets {
            name += prefix;
            name += &ranges[0].show(*ranges[0].numbers.start());
        }
        name += self.suffix;
        if let Some(odd) = name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c))
        {
            return Err(format!("{odd:?} cannot be part of a host name"));
        }
        if name.is_empty() {
            return Err("a host name is empty".into());
        }
        if name.len() > MAX_NAME {
            return Err(format!("a host name is longer than {MAX_NAME} characters"));
        }
        Ok(name)
    }

    /// The index of `host` among this pattern's hosts, or `None` if `host` does not match. The
    /// hosts are in row-major order, with one dimension for each pair of brackets. For example,
    /// `r1n3` has the index 1 * 3 + 1 in `r[0-1]n[2-4]`.
    fn position(&self, host: &str) -> Option<usize> {
        let mut rest = host.strip_suffix(self.suffix)?;
        let mut position = 0usize;
        for brackets in &self.brackets {
            let numbered = rest.strip_prefix(brackets.prefix)?;
            rest = numbered.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &numbered[..numbered.len() - rest.len()];
            let within = brackets.position(digits)?;
            position = position.saturating_mul(brackets.count()).saturating_add(within);
        }
        rest.is_empty().then_some(position)
    }
}

impl Brackets<'_> {
    fn count(&self) -> usize {
        self.ranges.iter().map(NumberRange::count).fold(0, usize::saturating_add)
    }

    /// The index of the number `digits` among the numbers in these brackets. Returns `None` if the
    /// number is not there, or is padded differently.
    fn position(&self, digits: &str) -> Option<usize> {
        let number = digits.parse().ok()?;
        let mut skipped = 0usize;
        for range in &self.ranges {
            if range.numbers.contains(&number) && range.show(number) == digits {
                return Some(skipped.saturating_add(number - range.numbers.start()));
            }
            skipped = skipped.saturating_add(range.count());
        }
        None
    }
}

impl NumberRange {
    /// Reads a range such as `01-16`, or a single number.
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let numbers = number(first)?..=number(last)?;
        if numbers.is_empty() {
            return Err(format!("the range {text} runs backwards"));
        }
        // Cap the width, because formatting panics at a width over 65,535. A name with the capped
        // width is still too long, so `first` still rejects it.
        Ok(Self { numbers, width: first.len().min(MAX_NAME + 1) })
    }

    fn count(&self) -> usize {
        (self.numbers.end() - self.numbers.start()).saturating_add(1)
    }

    fn show(&self, number: usize) -> String {
        format!("{number:0width$}", width = self.width)
    }
}

/// Reads a list of task counts such as `3(x2),3`. Returns the count if every node has the same, and
/// otherwise `None`. It cannot just pick this node's entry, because in a heterogeneous job the list
/// is not in the order of `SLURM_NODEID`.
pub(super) fn tasks_on_each_node(list: &str) -> Result<Option<usize>, String> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        // `3(x2)` means 3 tasks on each of 2 nodes, and a plain `3` is for one node.
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, nodes) = repeated.unwrap_or((item, "1"));
        // The number of nodes is only checked, since it does not change the answer.
        number(nodes)?;
        counts.push(number(count)?);
    }
    counts.dedup();
    Ok(if counts.len() == 1 { Some(counts[0]) } else { None })
}

/// Reads a number that is digits only. `str::parse` alone would accept a leading `+`.
fn number(text: &str) -> Result<usize, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit());
    match text.parse() {
        Ok(number) if is_plain => Ok(number),
        _ => Err(format!("{text:?} is not a number")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_host_keeps_its_place_and_padding() {
        for (list, expected) in [
            ("b04-[09-10]", "b04-09"),
            ("beta,alpha", "beta"),
            ("gpu-a-n[810-811]", "gpu-a-n810"),
            ("nodeB[001,003-004],nodeA", "nodeB001"),
            ("rack[0-1]_blade[2-3]", "rack0_blade2"),
            ("n[9-11,2].ib,a", "n9.ib"),
            ("a[0-999999999999][7-999999999999]", "a07"),
        ] {
            assert_eq!(first_host(list).unwrap(), expected);
        }
    }

    #[test]
    fn bad_host_lists_say_what_is_wrong() {
        for (list, expected) in [
            ("a,,b", "empty"),
            ("a[1-2", "not closed"),
            ("a1]", "cannot be part"),
            ("a[]", "not a number"),
            ("a[[1]]", "not a number"),
            ("a[3-1]", "backwards"),
            ("a,b[1,3-2]", "backwards"),
            (&"a".repeat(300), "longer"),
        ] {
            let error = first_host(list).unwrap_err();
            assert!(error.contains(expected), "{list}: {error}");
        }
    }

    #[test]
    fn a_host_is_found_without_expanding_the_list() {
        for (list, host, expected) in [
            ("beta,alpha", "alpha", Some(1)),
            ("cpu[01-03,07],gpu[9-11]", "cpu07", Some(3)),
            ("cpu[01-03,07],gpu[9-11]", "gpu10", Some(5)),
            ("cpu[01-03,07],gpu[9-11]", "cpu1", None),
            ("cpu[01-03,07],gpu[9-11]", "cpu011", None),
            ("rack[0-1]_blade[2-4].ib", "rack1_blade3.ib", Some(4)),
            ("a[0-999999999999],b", "b", Some(1_000_000_000_000)),
        ] {
            assert_eq!(position(list, host), Ok(expected), "{host} in {list}");
        }
    }

    #[test]
    fn a_task_count_is_known_only_if_all_nodes_have_it() {
        assert_eq!(tasks_on_each_node("3(x99999999999),3"), Ok(Some(3)));
        assert_eq!(tasks_on_each_node("3(x2),1"), Ok(None));
        assert!(tasks_on_each_node("1,3(x2").unwrap_err().contains("not a number"));
    }

    proptest! {
        #[test]
        fn any_list_is_refused_or_bounded(list in r"([a,\[\]\-]|[0-9]{1,4}|\(x|\)|9{12}|\PC){0,12}") {
            if let Ok(host) = first_host(&list) {
                prop_assert!((1..=MAX_NAME).contains(&host.len()));
                prop_assert!(position(&list, &host).is_ok());
            }
            if let Err(why) = tasks_on_each_node(&list) {
                prop_assert!(why.contains("not a number"));
            }
        }
    }
}
