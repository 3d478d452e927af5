//! Charts over time, in SVG.

use std::fmt::Write;

use itertools::Itertools;

use crate::{
    curves::{Unit, peak},
    html::Text,
};

const COLOURS: [&str; 8] = ["#2f74d9", "#e08a00", "#a259d9", "#1d9e6c", "#d95f8c", "#12a3b8", "#8f7a2e", "#7a8699"];
const LEFT: f64 = 66.0;
const RIGHT: f64 = 26.0;
const TOP: f64 = 10.0;
const BELOW: f64 = 22.0;

pub struct Chart<'a> {
    pub title: &'a str,
    pub width: f64,
    pub unit: Unit,
    /// Each with its name, and a value for each equal slice of the time.
    pub lines: Vec<(String, &'a [f64])>,
    /// What was there to be used, with its name.
    pub given: Option<(&'a str, &'a [f64])>,
    /// Each at its part of the whole time.
    pub ticks: Vec<(f64, String)>,
}

/// A round number of about this size.
fn round_up(value: f64, unit: Unit) -> f64 {
    if matches!(unit, Unit::Bytes(_)) {
        return 2f64.powf(value.max(1.0).log2().ceil());
    }
    let power = 10f64.powf(value.max(0.01).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|step| step * power).find(|step| *step >= value).unwrap_or(10.0 * power)
}

/// Marks for a run of this length, at round times from its start.
pub fn elapsed_ticks(seconds: f64) -> Vec<(f64, String)> {
    let units = [
        (86_400.0, " d", &[1.0, 2.0, 7.0, 28.0][..]),
        (3600.0, " h", &[1.0, 2.0, 6.0, 12.0]),
        (60.0, " min", &[1.0, 2.0, 5.0, 10.0, 30.0]),
    ];
    let steps = units
        .iter()
        .rev()
        .flat_map(|(unit, name, counts)| counts.iter().map(move |count| (count * unit, *unit, *name)));
    let plain = round_up(seconds / 6.0, Unit::Plain(""));
    let (step, unit, name) = match steps.into_iter().find(|(step, ..)| *step >= seconds / 6.0) {
        _ if plain < 30.0 => (plain, 1.0, " s"),
        found => found.unwrap_or((round_up(seconds / 6.0 / 86_400.0, Unit::Plain("")) * 86_400.0, 86_400.0, " d")),
    };
    (0..=(seconds / step) as usize)
        .map(|place| place as f64 * step)
        .map(|at| (at / seconds, Unit::Plain(name).show(at / unit)))
        .collect()
}

/// The start of a picture, and the marks along its lower edge.
pub fn frame(title: &str, (width, height): (f64, f64), left: f64, ticks: &[(f64, String)]) -> String {
    let mut svg = format!("<svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{}\">", Text(title));
    for (part, label) in ticks {
        let x = left + part * (width - left - RIGHT);
        let _ = write!(svg, "<path class=\"grid\" d=\"M{x:.1} {TOP}V{}\"/>", height - BELOW);
        let _ = write!(svg, "<text x=\"{x:.1}\" y=\"{}\" text-anchor=\"middle\">{}</text>", height - 6.0, Text(label));
    }
    svg
}

impl Chart<'_> {
    pub fn html(&self) -> String {
        let (width, height) = (self.width, 190.0);
        let all = self.lines.iter().map(|(_, values)| *values).chain(self.given.map(|(_, values)| values));
        let highest = all.map(peak).fold(0.0, f64::max);
        let step = if highest > 0.0 { round_up(highest / 5.0, self.unit) } else { 1.0 };
        let top = (highest * 1.04).max(step);
        let y = |value: f64| height - BELOW - value / top * (height - BELOW - TOP);
        let mut svg = frame(self.title, (width, height), LEFT, &self.ticks);
        for value in (0..=(top / step) as usize).map(|place| place as f64 * step) {
            let _ = write!(svg, "<path class=\"grid\" d=\"M{LEFT} {:.1}H{}\"/>", y(value), width - RIGHT);
            let _ = write!(
                svg,
                "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{}</text>",
                LEFT - 6.0,
                y(value) + 4.0,
                self.unit.show(value)
            );
        }
        let stairs = |values: &[f64]| {
            let x = |place: usize| LEFT + (width - LEFT - RIGHT) * place as f64 / values.len() as f64;
            let runs = (1..)
                .zip(values)
                .coalesce(|a, b| if (y(*a.1) - y(*b.1)).abs() < 0.05 { Ok((b.0, a.1)) } else { Err((a, b)) });
            let steps = runs.map(|(place, value)| format!("V{:.1}H{:.1}", y(*value), x(place))).join("");
            format!("M{LEFT} {:.1}{steps}", y(values.first().copied().unwrap_or(0.0)))
        };
        let mut legend = String::new();
        for (place, (name, values)) in self.lines.iter().enumerate() {
            let (colour, path) = (COLOURS[place.min(COLOURS.len() - 1)], stairs(values));
            if self.lines.len() <= 2 {
                let _ = write!(svg, "<path d=\"{path}V{:.1}H{LEFT}z\" fill=\"{colour}\" opacity=\".12\"/>", y(0.0));
            }
            let _ = write!(
                svg,
                "<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.6\"><title>{}: at most {}</title></path>",
                Text(name),
                self.unit.show(peak(values))
            );
            let others = self.lines.len() - place;
            let label =
                if place + 1 == COLOURS.len() && others > 1 { format!("{others} others") } else { name.clone() };
            if place < COLOURS.len() {
                let _ = write!(legend, "<span><i style=\"color:{colour}\"></i>{}</span>", Text(label));
            }
        }
        if let Some((name, values)) = self.given {
            let _ = write!(svg, "<path class=\"given\" d=\"{}\"/>", stairs(values));
            let _ = write!(legend, "<span><i class=\"given\"></i>{}</span>", Text(name));
        }
        crate::html::section(self.title, format!("{svg}</svg><div class=\"legend\">{legend}</div>"))
    }
}

/// A bar for each of these: its name, the parts of the whole time from and until which it ran, its colour's class, and
/// what it says under the pointer.
pub fn timeline(title: &str, bars: &[(String, f64, f64, &str, String)], ticks: &[(f64, String)]) -> String {
    let (width, left, row) = (1100.0, 170.0, if bars.len() > 40 { 4.0 } else { 20.0 });
    let mut svg = frame(title, (width, TOP + row * bars.len() as f64 + BELOW), left, ticks);
    for (place, (name, from, until, class, remark)) in bars.iter().enumerate() {
        let (y, room) = (TOP + row * place as f64, width - left - RIGHT);
        if row > 10.0 || place % 5 == 0 {
            let _ = write!(
                svg,
                "<text x=\"0\" y=\"{}\">{}</text>",
                y + row / 2.0 + 4.0,
                Text(name.chars().take(26).join(""))
            );
        }
        let _ = write!(
            svg,
            "<rect class=\"{class}\" x=\"{:.1}\" y=\"{:.1}\" width=\"{:.1}\" height=\"{:.1}\" rx=\"2\"><title>{}</title></rect>",
            left + from * room,
            y + row * 0.15,
            ((until - from) * room).max(2.0),
            row * 0.7,
            Text(remark)
        );
    }
    svg + "</svg>"
}
