//! Host lists: `n[1-3,7],gpu[01-02]`.

use std::fmt::Write;

use itertools::Itertools;

use super::{Invalid, digits, split_outside_brackets};
use crate::{ids::Name, limits};

/// The names, in the order written.
pub fn expand(text: &str) -> Result<Vec<Name>, Invalid> {
    let mut hosts = Vec::new();
    for item in split_outside_brackets(text) {
        let names = expand_item(item, limits::HOSTS - hosts.len())?;
        hosts.extend(names.into_iter().map(Name::from));
    }
    Ok(hosts)
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>, Invalid> {
    let invalid = || Invalid::new("host list", item);
    let too_long = || Invalid::new("host list (too many or too long names)", item);
    let mut names = vec![String::new()];
    let mut rest = item;
    loop {
        let (literal, bracketed) = rest.split_once('[').map_or((rest, None), |(a, b)| (a, Some(b)));
        if literal.contains(']') {
            return Err(invalid());
        }
        if room == 0 || names[0].len() + literal.len() > limits::HOST_NAME_BYTES {
            return Err(too_long());
        }
        names.iter_mut().for_each(|name| name.push_str(literal));
        let Some(bracketed) = bracketed else { return Ok(names) };
        let (ranges, after) = bracketed.split_once(']').ok_or_else(invalid)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = digits::<u32>(low).zip(digits::<u32>(high)).ok_or_else(invalid)?;
            let count = last.checked_sub(first).ok_or_else(invalid)? as usize + 1;
            if (numbers.len() + count) * names.len() > room || low.len() > 10 {
                return Err(too_long());
            }
            numbers.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
        }
        names = names.iter().cartesian_product(&numbers).map(|(name, number)| format!("{name}{number}")).collect();
        rest = after;
    }
}

/// A name's stem, and its trailing digits with their value.
fn split_number(name: &str) -> (&str, Option<(&str, u32)>) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = &name[stem.len()..];
    match number.parse() {
        Ok(value) if number.len() < 10 => (stem, Some((number, value))),
        _ => (name, None),
    }
}

/// The list of these names, with `n2` before `n10`.
pub fn sorted<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    let key = |name: &&'a Name| {
        let (stem, number) = split_number(name);
        (stem, number.map(|(_, value)| value))
    };
    compress(names.into_iter().sorted_by_key(key))
}

/// The shortest list that expands to these names in this order.
pub fn compress<'a, S: AsRef<str> + ?Sized + 'a>(names: impl IntoIterator<Item = &'a S>) -> String {
    let mut list = String::new();
    let mut names = names.into_iter().map(|name| split_number(name.as_ref())).peekable();
    while let Some((stem, number)) = names.next() {
        if !list.is_empty() {
            list.push(',');
        }
        list.push_str(stem);
        let Some((text, value)) = number else { continue };
        let mut ranges = vec![(text, text, value)];
        while let Some((_, Some((text, value)))) = names.next_if(|next| next.0 == stem && next.1.is_some()) {
            match ranges.last_mut() {
                Some((first, last, previous))
                    if value == *previous + 1 && format!("{value:0width$}", width = first.len()) == text =>
                {
                    (*last, *previous) = (text, value);
                }
                _ => ranges.push((text, text, value)),
            }
        }
        match ranges[..] {
            [(first, last, _)] if first == last => list.push_str(first),
            _ => {
                let ranges = ranges.iter().format_with(",", |(first, last, _), put| match first == last {
                    true => put(first),
                    false => put(&format_args!("{first}-{last}")),
                });
                let _ = write!(list, "[{ranges}]");
            }
        }
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_and_compress() {
        let names = expand("n[1-2,09-10],login r[1-2]x[3]").unwrap();
        assert_eq!(names.join(" "), "n1 n2 n09 n10 login r1x3 r2x3");
        assert_eq!(compress(&names), "n[1-2,09-10],login,r1x3,r2x3");
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for text in ["n[", "n]", "n[]", "n[2-1]", "n[a]", "n[[1]]", "n[0-4000000000]", "a[1-2000]b[1-2000]"] {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
