//! The grammars in which users write and read values.

pub mod cron;
pub mod duration;
pub mod hostlist;
mod index_set;
pub mod pattern;
pub mod rlimits;
pub mod size;
pub mod swf;
pub mod timestamp;

pub use index_set::IndexSet;
use itertools::Itertools;

/// Text that does not fit its grammar.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid {what} \"{text}\"")]
pub struct Invalid {
    what: &'static str,
    text: String,
}

impl Invalid {
    pub fn new(what: &'static str, text: &str) -> Self {
        Self { what, text: text.chars().take(200).collect() }
    }
}

/// Digits only: `str::parse` would also take a sign.
pub fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// The items of a list whose items may hold commas inside `[` and `]`.
pub fn split_outside_brackets(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    text.split(move |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    })
    .filter(|item| !item.is_empty())
}

/// The same for commas inside single or double quotation marks, which stay.
pub fn split_outside_quotes(text: &str) -> impl Iterator<Item = &str> {
    let mut quote = None;
    text.split(move |c: char| {
        quote = if quote == Some(c) { None } else { quote.or("'\"".contains(c).then_some(c)) };
        c == ',' && quote.is_none()
    })
    .filter(|item| !item.is_empty())
}

pub fn unquoted(value: &str) -> &str {
    ['\'', '"'].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

/// `2,2,2,1` as `2(x3),1`.
pub fn repeats(counts: impl Iterator<Item = u64>) -> String {
    let run = |(times, count)| match times {
        1 => format!("{count}"),
        _ => format!("{count}(x{times})"),
    };
    counts.dedup_with_count().map(run).join(",")
}

/// The text of a file as editors save it: UTF-8, perhaps behind a byte order mark, with any line ends.
pub fn saved_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(without_bom(bytes)).replace("\r\n", "\n").replace('\r', "\n")
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// A message as C programs word it, without the ` (os error 2)` that Rust adds.
pub fn without_error_numbers(message: &str) -> String {
    let mut pieces = message.split(" (os error ");
    let first = pieces.next().into_iter();
    first.chain(pieces.map(|piece| piece.split_once(')').map_or(piece, |(_, rest)| rest))).collect()
}
