//! SLURM's compressed lists, expanded without `scontrol`, which containers seldom have.

/// No list may expand to more entries than this, so a typing slip cannot exhaust memory.
const MAX_ENTRIES: usize = 1 << 17;
/// The longest name that DNS allows.
const MAX_NAME: usize = 253;

/// Expands `a[01-02],b` to `a01`, `a02`, `b`, keeping order and zero padding.
pub(super) fn hosts(list: &str) -> Result<Vec<String>, String> {
    let mut hosts = Vec::new();
    let mut in_brackets = false;
    let separates = |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    for pattern in list.split(separates) {
        hosts.extend(expand(pattern.trim(), MAX_ENTRIES - hosts.len())?);
    }
    Ok(hosts)
}

/// Expands one pattern, whose leftmost brackets vary slowest, to at most `room` names.
fn expand(pattern: &str, room: usize) -> Result<Vec<String>, String> {
    if pattern.is_empty() {
        return Err("a host name is empty".into());
    }
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while !rest.is_empty() {
        let parts;
        if let Some(opened) = rest.strip_prefix('[') {
            let ranges;
            (ranges, rest) = opened.split_once(']').ok_or("a \"[\" is not closed")?;
            parts = numbers(ranges)?;
        } else {
            let text;
            (text, rest) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
            if !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
                return Err(format!("{text:?} cannot be part of a host name"));
            }
            parts = vec![text.to_owned()];
        }
        if names.len().saturating_mul(parts.len()) > room {
            return Err(too_many());
        }
        if longest(&names) + longest(&parts) > MAX_NAME {
            return Err(format!("a host name is longer than {MAX_NAME} characters"));
        }
        names = names
            .iter()
            .flat_map(|name| parts.iter().map(move |part| format!("{name}{part}")))
            .collect();
    }
    Ok(names)
}

fn longest(names: &[String]) -> usize {
    names.iter().map(String::len).max().unwrap_or(0)
}

/// Expands `001,003-004`. The first number of a range sets its width.
fn numbers(ranges: &str) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), number(first)?, number(last)?);
        let span =
            last.checked_sub(first).ok_or_else(|| format!("the range {range} runs backwards"))?;
        if span >= MAX_ENTRIES - numbers.len() {
            return Err(too_many());
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

/// Expands `3(x2),1` to 3, 3, 1.
pub(super) fn tasks_per_node(list: &str) -> Result<Vec<usize>, String> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, nodes) = repeated.unwrap_or((item, "1"));
        let (count, nodes) = (number(count)?, number(nodes)?);
        if nodes > MAX_ENTRIES - counts.len() {
            return Err(too_many());
        }
        counts.extend(std::iter::repeat_n(count, nodes));
    }
    Ok(counts)
}

fn number(text: &str) -> Result<usize, String> {
    // The bound on digits also bounds the zero padding.
    let digits = text.len() <= 18 && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| digits).ok_or_else(|| format!("{text:?} is not a number"))
}

fn too_many() -> String {
    format!("it lists more than {MAX_ENTRIES} nodes")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn host_lists_keep_order_and_padding() {
        for (list, expected) in [
            ("b04-[09-10]", "b04-09 b04-10"),
            ("alpha,beta", "alpha beta"),
            ("gpu-a-n[810-811]", "gpu-a-n810 gpu-a-n811"),
            ("nodeA,nodeB[001,003-004],nodeC", "nodeA nodeB001 nodeB003 nodeB004 nodeC"),
            ("rack[0-1]_blade[0-1]", "rack0_blade0 rack0_blade1 rack1_blade0 rack1_blade1"),
            ("n[9-11,2].ib,a", "n9.ib n10.ib n11.ib n2.ib a"),
        ] {
            assert_eq!(hosts(list).unwrap().join(" "), expected);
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
            ("a[0-999999999999]", "more than"),
            ("a[0-999][0-999][0-999]", "more than"),
            ("a[1-70000],b[1-70000]", "more than"),
            (&"a".repeat(300), "longer"),
        ] {
            let error = hosts(list).unwrap_err();
            assert!(error.contains(expected), "{list}: {error}");
        }
    }

    #[test]
    fn task_counts_repeat() {
        assert_eq!(tasks_per_node("3(x2),1").unwrap(), [3, 3, 1]);
        assert!(tasks_per_node("1(x99999999999)").unwrap_err().contains("more than"));
        assert!(tasks_per_node("3(x2").unwrap_err().contains("not a number"));
    }

    proptest! {
        #[test]
        fn any_list_is_refused_or_bounded(list in r"([a,\[\]\-]|[0-9]{1,4}|\(x|\)|9{12}|\PC){0,12}") {
            if let Ok(hosts) = hosts(&list) {
                prop_assert!((1..=MAX_ENTRIES).contains(&hosts.len()));
                prop_assert!(hosts.iter().all(|host| (1..=MAX_NAME).contains(&host.len())));
            }
            prop_assert!(tasks_per_node(&list).map_or(0, |counts| counts.len()) <= MAX_ENTRIES);
        }
    }
}
