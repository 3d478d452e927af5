//! The frame of every page, and text inside it.

use std::fmt::{self, Display, Write};

use itertools::Itertools;

/// Anything that users or administrators have named. It is safe between tags and in a quoted attribute.
pub struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            // The second kind would turn the text that follows round.
            _ if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') => f.write_char(' '),
            _ => f.write_char(c),
        })
    }
}

pub const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'";

/// `head` and `body` are HTML.
pub fn page(title: &str, head: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"><link rel=\"icon\" href=\"data:,\">{head}\
         <title>{}</title>\n<style>\n{}</style></head>\n<body><main>\n{body}</main></body></html>\n",
        Text(title),
        include_str!("style.css")
    )
}

/// `body` is HTML.
pub(crate) fn section(title: &str, body: impl Display) -> String {
    format!("<section><h2>{}</h2>\n{body}</section>\n", Text(title))
}

pub(crate) fn note(text: impl Display) -> String {
    format!("<p class=\"note\">{}</p>\n", Text(text))
}

/// Large figures, each with its name above and a remark below.
pub(crate) fn tiles(tiles: impl IntoIterator<Item = (&'static str, String, String)>) -> String {
    let tile = |(name, figure, remark)| {
        format!("<div><span>{name}</span><b>{}</b><span>{}</span></div>", Text(figure), Text(remark))
    };
    format!("<div class=\"tiles\">{}</div>\n", tiles.into_iter().map(tile).join(""))
}

/// The cells are HTML. A heading that begins with `>` aligns its column right.
pub(crate) fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let cell = |tag: &str, heading: &str, html: &str| {
        format!("<{tag}{}>{html}</{tag}>", if heading.starts_with('>') { " class=\"number\"" } else { "" })
    };
    let head = headings.iter().map(|heading| cell("th", heading, heading.trim_start_matches('>'))).join("");
    let row = |cells: [String; N]| {
        format!("<tr>{}</tr>\n", headings.iter().zip(cells).map(|(heading, html)| cell("td", heading, &html)).join(""))
    };
    format!(
        "<div class=\"scroll\"><table><thead><tr>{head}</tr></thead><tbody>\n{}</tbody></table></div>\n",
        rows.map(row).join("")
    )
}

pub(crate) fn state(state: muster_schemas::job::JobState) -> String {
    format!("<span class=\"state {}\">{}</span>", tone(state), state.name())
}

pub(crate) fn tone(state: muster_schemas::job::JobState) -> &'static str {
    use muster_schemas::job::JobState::*;
    match state {
        Completed => "good",
        Running | Completing => "busy",
        Pending | Suspended | SpecialExit | Requeued | Preempted | Cancelled => "quiet",
        _ => "bad",
    }
}

pub(crate) fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.0}%", 100.0 * part / whole) } else { "–".into() }
}
