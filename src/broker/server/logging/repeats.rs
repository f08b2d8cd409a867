//! Limits the lines that repeat, so that no client and no retry can flood the log.
//!
//! Two lines are alike if they differ only in numbers and UUIDs, such as a port, an epoch or the
//! end of a member's id. Names count, and so do brokers' ids: a line about one partition, group,
//! host or broker never hides a line about another.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use uuid::Uuid;
use uuid::fmt::Hyphenated;

/// How often [`Repeats::end_period`] is to be called.
pub const PERIOD: Duration = Duration::from_secs(10);
/// How many alike lines are written at once.
const BURST: u32 = 20;
/// How many more are written in each period after that.
const PER_PERIOD: u32 = 5;

#[derive(Default)]
pub struct Repeats(HashMap<u64, Series>);

/// The recent lines that are alike.
#[derive(Default)]
struct Series {
    /// How much of [`BURST`] is used up.
    written: u32,
    left_out: u64,
    last_left_out: String,
}

impl Repeats {
    /// Says whether to write a line, which starts with its time.
    pub fn admit(&mut self, line: &str) -> bool {
        let series = self.0.entry(fingerprint(line)).or_default();
        if series.written < BURST {
            series.written += 1;
            return true;
        }
        series.left_out += 1;
        line.clone_into(&mut series.last_left_out);
        false
    }

    /// Gives the last line of each series that had some left out, so that the log always ends up
    /// with the latest state.
    pub fn end_period(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        self.0.retain(|_, series| {
            let last = std::mem::take(&mut series.last_left_out);
            match std::mem::take(&mut series.left_out) {
                0 => {}
                1 => lines.push(last),
                count => lines.push(format!(
                    "{} (the last of {count} such lines; the others are left out)\n",
                    last.trim_end()
                )),
            }
            series.written = series.written.saturating_sub(PER_PERIOD);
            series.written > 0
        });
        lines.sort();
        lines
    }
}

fn fingerprint(line: &str) -> u64 {
    let text = line.split_once(' ').map_or(line, |(_time, text)| text);
    let is_in_name = |it: char| it.is_alphanumeric() || matches!(it, '.' | '_' | '-');
    let (mut hasher, mut previous) = (DefaultHasher::new(), "");
    for word in text.split(|it| !is_in_name(it)).filter(|word| !word.is_empty()) {
        if word.parse::<i64>().is_err() || previous.eq_ignore_ascii_case("broker") {
            without_uuid(word).hash(&mut hasher);
        }
        previous = word;
    }
    hasher.finish()
}

fn without_uuid(word: &str) -> &str {
    let parts = word.split_at_checked(word.len().saturating_sub(Hyphenated::LENGTH));
    parts.filter(|(_, end)| Uuid::try_parse(end).is_ok()).map_or(word, |(start, _)| start)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(repeats: &mut Repeats, line: impl Fn(u32) -> String) -> u32 {
        (0..100).filter(|&n| repeats.admit(&format!("12:00:{n}Z  WARN {}\n", line(n)))).count()
            as u32
    }

    #[test]
    fn a_flood_is_cut_short_and_its_last_line_is_written_with_a_count() {
        let (mut repeats, line) = (Repeats::default(), |n| format!("closed 10.0.0.1:{n}: idle"));
        assert_eq!(written(&mut repeats, line), BURST);
        let last = "12:00:99Z  WARN closed 10.0.0.1:99: idle";
        let summary = format!("{last} (the last of 80 such lines; the others are left out)\n");
        assert_eq!(repeats.end_period(), [summary]);
        assert_eq!(written(&mut repeats, line), PER_PERIOD);

        let later: Vec<_> = (0..BURST / PER_PERIOD).flat_map(|_| repeats.end_period()).collect();
        assert_eq!(later.len(), 1);
        assert!(repeats.0.is_empty());
    }

    #[test]
    fn a_new_member_id_does_not_make_a_new_line() {
        let line = |n| format!("generation {n}: \"rdkafka-{}\" joined", Uuid::new_v4());
        assert_eq!(written(&mut Repeats::default(), line), BURST);
    }

    #[test]
    fn lines_about_different_things_are_all_written() {
        for form in ["orders-#: leading", "group \"g#\" is empty", "broker # is gone", "10.0.0.#:1"]
        {
            let line = |n: u32| form.replace('#', &n.to_string());
            assert_eq!(written(&mut Repeats::default(), line), 100, "{form}");
        }
    }
}
