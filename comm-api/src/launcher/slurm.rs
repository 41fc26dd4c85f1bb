//! SLURM's compressed lists, read without `scontrol`, which containers seldom have.
//!
//! Only one entry of each is needed, so none is expanded. All of a list must still be well-formed.

/// The longest name that DNS allows.
const MAX_NAME: usize = 253;

/// The first host of a list: `a01`, for `a[01-02],b`.
pub(super) fn first_host(list: &str) -> Result<String, String> {
    let mut in_brackets = false;
    let separates = |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    let firsts = list.split(separates).map(|pattern| first_match(pattern.trim()));
    Ok(firsts.collect::<Result<Vec<_>, _>>()?.swap_remove(0))
}

/// The name that has the first number of each of `pattern`'s brackets, with its zero padding.
fn first_match(pattern: &str) -> Result<String, String> {
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((text, opened)) = rest.split_once('[') {
        let ranges;
        (ranges, rest) = opened.split_once(']').ok_or("a \"[\" is not closed")?;
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            if number(first)? > number(last)? {
                return Err(format!("the range {range} runs backwards"));
            }
        }
        name += text;
        name.extend(ranges.chars().take_while(char::is_ascii_digit));
    }
    name += rest;
    match name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c)) {
        Some(odd) => Err(format!("{odd:?} cannot be part of a host name")),
        None if name.is_empty() => Err("a host name is empty".into()),
        None if name.len() > MAX_NAME => {
            Err(format!("a host name is longer than {MAX_NAME} characters"))
        }
        None => Ok(name),
    }
}

/// The count for `node` in a list such as `3(x2),1`, which stands for 3, 3, 1.
pub(super) fn tasks_on_node(list: &str, node: usize) -> Result<Option<usize>, String> {
    let (mut found, mut listed) = (None, 0usize);
    for item in list.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, nodes) = repeated.unwrap_or((item, "1"));
        listed = listed.saturating_add(number(nodes)?);
        found = found.or((node < listed).then_some(number(count)?));
    }
    Ok(found)
}

fn number(text: &str) -> Result<usize, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_plain).ok_or_else(|| format!("{text:?} is not a number"))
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
    fn task_counts_repeat() {
        let counts = [0, 1, 2, 3].map(|node| tasks_on_node("3(x2),1", node).unwrap());
        assert_eq!(counts, [Some(3), Some(3), Some(1), None]);
        assert_eq!(tasks_on_node("1(x99999999999),2", 99999999999), Ok(Some(2)));
        assert!(tasks_on_node("1,3(x2", 0).unwrap_err().contains("not a number"));
    }

    proptest! {
        #[test]
        fn any_list_is_refused_or_bounded(list in r"([a,\[\]\-]|[0-9]{1,4}|\(x|\)|9{12}|\PC){0,12}") {
            if let Ok(host) = first_host(&list) {
                prop_assert!((1..=MAX_NAME).contains(&host.len()));
            }
            let [first, second] = [0, 1].map(|node| tasks_on_node(&list, node));
            prop_assert_eq!(first.err(), second.err());
        }
    }
}
