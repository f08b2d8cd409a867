//! The CSV of `--export` and `--from-file`: topic, partition and offset, with the group in front
//! unless the command names exactly one. People edit it in a spreadsheet between the two.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use regex::Regex;
use zurau_client::consumer::Offsets;
use zurau_wire::config::text;
use zurau_wire::ids::TopicName;

use crate::cli::output::say;

/// A spreadsheet separates cells with one of these, depending on its locale and the chosen format.
const DELIMITERS: [u8; 4] = *b",;\t|";

/// The offsets of each group.
pub type Plan = BTreeMap<String, Offsets>;

struct Row {
    line: u64,
    cells: Vec<String>,
}

/// Which cell of a row holds what.
struct Columns {
    group: Option<usize>,
    topic: usize,
    partition: usize,
    offset: usize,
    /// The cells from this one on must be empty.
    end: usize,
}

pub fn read(path: &Path, only_group: Option<&str>) -> anyhow::Result<Plan> {
    let text = text::read(path).with_context(|| format!("Cannot read {}", path.display()))?;
    let rows = rows(&text)?;
    let (columns, entries) = find_entries(&rows);
    let mut plan = Plan::new();
    for row in entries {
        columns
            .add(row, only_group, &mut plan)
            .with_context(|| format!("Line {} of {} is not valid", row.line, path.display()))?;
    }
    Ok(plan)
}

/// The rows that are not empty, split at the delimiter that gives most of them enough cells.
fn rows(text: &str) -> csv::Result<Vec<Row>> {
    // The reader counts only LF as the end of a line when it numbers them.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let tables: Vec<Vec<Row>> = DELIMITERS.iter().map(|&it| split(&text, it)).try_collect()?;
    let short_rows = |rows: &Vec<Row>| rows.iter().filter(|row| row.cells.len() < 3).count();
    Ok(tables.into_iter().min_by_key(short_rows).unwrap_or_default())
}

fn split(text: &str, delimiter: u8) -> csv::Result<Vec<Row>> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    let rows = builder.from_reader(text.as_bytes()).into_records().map_ok(|record| {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        // A record's position lies before the blank lines that the reader skipped.
        let blank_lines = text[start..].bytes().take_while(|&byte| byte == b'\n').count() as u64;
        let line = record.position().map_or(1, csv::Position::line) + blank_lines;
        let mut cells = record.iter().map(|cell| cell.trim().to_owned()).collect_vec();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Row { line, cells }
    });
    rows.filter_ok(|row| !row.cells.is_empty()).collect()
}

/// The entries begin at the first row with a number in it. A title or a header may come before.
fn find_entries(rows: &[Row]) -> (Columns, &[Row]) {
    let has_number = |row: &Row| {
        // An entry with another delimiter than the rest must not pass for a title.
        let mut parts = row.cells.iter().flat_map(|cell| cell.split(DELIMITERS.map(char::from)));
        parts.any(|part| part.trim().parse::<f64>().is_ok())
    };
    let (heading, entries) = rows.split_at(rows.iter().position(has_number).unwrap_or(0));
    let named = heading.iter().rev().find_map(Columns::named_in);
    (named.unwrap_or_else(|| Columns::as_exported(entries)), entries)
}

impl Columns {
    /// A header may put the columns in any order, and add others.
    fn named_in(header: &Row) -> Option<Self> {
        let find = |names: &[&str]| {
            let letters =
                |cell: &str| cell.to_lowercase().replace(|c: char| !c.is_alphabetic(), "");
            header.cells.iter().position(|cell| names.contains(&letters(cell).as_str()))
        };
        Some(Self {
            group: find(&["group", "groupid", "consumergroup"]),
            topic: find(&["topic", "topicname"])?,
            partition: find(&["partition", "partitionid"])?,
            offset: find(&["newoffset"]).or_else(|| find(&["offset"]))?,
            end: header.cells.len(),
        })
    }

    /// The order of `--export`. The first entry shows whether there are groups.
    fn as_exported(entries: &[Row]) -> Self {
        let indent = |row: &Row| row.cells.iter().take_while(|cell| cell.is_empty()).count();
        let start = entries.iter().map(indent).min().unwrap_or(0);
        let group = entries.first().is_some_and(|row| row.cells.len() > start + 3).then_some(start);
        let topic = start + usize::from(group.is_some());
        Self { group, topic, partition: topic + 1, offset: topic + 2, end: topic + 3 }
    }

    fn add(&self, row: &Row, only_group: Option<&str>, plan: &mut Plan) -> anyhow::Result<()> {
        ensure!(row.cells.len() <= self.end, "it has more than {} cells", self.end);
        let cell = |index: usize, name: &str| {
            let cell = row.cells.get(index).map(String::as_str).filter(|cell| !cell.is_empty());
            cell.with_context(|| {
                format!("it has no {name}; expected [GROUP,]TOPIC,PARTITION,OFFSET")
            })
        };
        let group = match self.group {
            Some(index) => cell(index, "group")?,
            None => only_group.context("it has no group; expected GROUP,TOPIC,PARTITION,OFFSET")?,
        };
        ensure!(
            !group.contains(char::REPLACEMENT_CHARACTER),
            "its group is not UTF-8 text; save the file as CSV in UTF-8"
        );
        let number = whole_number(cell(self.partition, "partition")?, "partition")?;
        let offset = whole_number(cell(self.offset, "offset")?, "offset")?;
        let partition = TopicName::new(cell(self.topic, "topic")?)?.partition(number);
        match plan.entry(group.to_owned()).or_default().insert(partition.clone(), offset) {
            Some(earlier) if earlier != offset => {
                bail!("an earlier line gives {partition} the offset {earlier}")
            }
            _ => Ok(()),
        }
    }
}

/// Also takes what a spreadsheet's number formats make of an integer, where no digit is lost.
fn whole_number<T: FromStr>(cell: &str, name: &str) -> anyhow::Result<T> {
    static FORMATTED: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"^([0-9]+|[1-9][0-9]{0,2}(?:[,.'’\s][0-9]{3})+)(?:[.,]00?)?$";
        Regex::new(pattern).expect("the pattern is valid")
    });
    ensure!(
        !(cell.contains(['e', 'E']) && cell.replace(',', ".").parse::<f64>().is_ok()),
        "its {name} {cell} has an exponent, as a spreadsheet writes a large number after \
         rounding it; format the column as a number without decimals, and save again"
    );
    ensure!(
        !(cell.len() <= 7 && (cell.ends_with(".000") || cell.ends_with(",000"))),
        "its {name} {cell} may be thousands or have three decimals; write only its digits"
    );
    let integer =
        FORMATTED.captures(cell).map(|it| it[1].replace(|c: char| !c.is_ascii_digit(), ""));
    let number = integer.as_deref().unwrap_or(cell).parse().ok();
    number.with_context(|| format!("its {name} {cell:?} is not a whole number"))
}

pub fn print(plan: &Plan, one_group: bool) -> anyhow::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (group, offsets) in plan {
        for (id, offset) in offsets {
            let fields = [group, id.topic.as_str(), &id.partition.to_string(), &offset.to_string()];
            writer.write_record(&fields[usize::from(one_group)..])?;
        }
    }
    say!("{}", String::from_utf8(writer.into_inner()?)?);
    Ok(())
}
