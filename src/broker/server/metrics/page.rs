//! Writes the OpenMetrics text format, and makes other people's names fit to be labels.

use std::fmt::{Display, Write};
use std::sync::Arc;

use zurau_wire::histogram::{BOUNDS, Counts};

/// The label of the series that sums up all names that have none of their own.
pub const OTHER: &str = "(other)";
/// In bytes. The longest name of a topic fits.
const LONGEST_LABEL: usize = 255;

/// A name as it is shown: short, without control characters, and never [`OTHER`]. Series are keyed
/// by this, so that two names which look the same are one series.
pub fn label(name: &str) -> Arc<str> {
    let kept = &name[..name.floor_char_boundary(LONGEST_LABEL)];
    let mark = if kept.len() < name.len() || name == OTHER { "…" } else { "" };
    (kept.replace(char::is_control, "\u{fffd}") + mark).into()
}

pub fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.gauges(name, help, [], [([""; 0], value)]);
    }

    /// The name is given without `_total`.
    pub fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.counters(name, help, [], [([""; 0], value)]);
    }

    pub fn gauges<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&str; N],
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], impl Display)>,
    ) {
        let name = self.begin(name, "gauge", help);
        for (labels, value) in rows {
            self.sample(&name, "", keys.into_iter().zip(labels.iter().map(AsRef::as_ref)), value);
        }
    }

    pub fn counters<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&str; N],
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], impl Display)>,
    ) {
        let name = self.begin(name, "counter", help);
        for (labels, value) in rows {
            let labels = keys.into_iter().zip(labels.iter().map(AsRef::as_ref));
            self.sample(&name, "_total", labels, value);
        }
    }

    pub fn histograms<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&str; N],
        rows: impl IntoIterator<Item = ([&'a str; N], Counts)>,
    ) {
        let name = self.begin(name, "histogram", help);
        let bounds = BOUNDS.map(|bound| seconds(bound).to_string());
        for (labels, counts) in rows {
            let (labels, mut so_far) = (keys.into_iter().zip(labels), 0);
            let bounds = bounds.iter().map(String::as_str).chain(["+Inf"]);
            for (bound, count) in bounds.zip(counts.buckets) {
                so_far += count;
                self.sample(&name, "_bucket", labels.clone().chain([("le", bound)]), so_far);
            }
            self.sample(&name, "_count", labels.clone(), so_far);
            self.sample(&name, "_sum", labels, seconds(counts.micros));
        }
    }

    pub fn finish(self) -> String {
        self.0 + "# EOF\n"
    }

    /// Returns the full name. The process's own metrics have the names that every exporter uses.
    fn begin(&mut self, name: &str, kind: &str, help: &str) -> String {
        let prefix = if name.starts_with("process_") { "" } else { "zurau_" };
        let _ = writeln!(self.0, "# HELP {prefix}{name} {help}.\n# TYPE {prefix}{name} {kind}");
        format!("{prefix}{name}")
    }

    fn sample<'a>(
        &mut self,
        name: &str,
        suffix: &str,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
        value: impl Display,
    ) {
        let (page, mut separator) = (&mut self.0, "{");
        page.extend([name, suffix]);
        for (key, text) in labels {
            page.extend([std::mem::replace(&mut separator, ","), key, "=\""]);
            for character in text.chars() {
                match character {
                    '"' | '\\' => page.extend(['\\', character]),
                    _ if character.is_control() => page.push(char::REPLACEMENT_CHARACTER),
                    _ => page.push(character),
                }
            }
            page.push('"');
        }
        let _ = writeln!(page, "{} {value}", if separator == "," { "}" } else { "" });
    }
}
