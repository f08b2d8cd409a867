//! `--offset`: the steps by which a broker finds a record.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, bail};
use zurau_storage::inspect::{Lookup, OffsetEntry, look_up, segments};
use zurau_wire::ids::Offset;

use super::Report;
use super::batches::{Detail, Layout, for_each_record, print_batch, print_record};
use super::segment::Segment;

pub fn explain(
    report: &mut Report,
    directory: &Path,
    offset: Offset,
    layout: Layout,
) -> anyhow::Result<()> {
    let bases = segments(directory)?;
    let first =
        bases.first().with_context(|| format!("{} holds no segment", directory.display()))?;
    let steps = look_up(directory, offset)?;
    let Some(last) = steps.last() else {
        bail!("Offset {offset} lies before the first segment, which starts at {first}")
    };

    writeln!(report.out, "Looking for offset {offset} in {}", directory.display())?;
    let mut why =
        format!("of {} segments, the last whose base offset is not above {offset}", bases.len());
    for step in &steps {
        let name = step.segment.file_name().unwrap_or_default().display();
        writeln!(report.out, "1. Segment: {name} ({why})")?;
        print_step(&mut report.out, step, offset)?;
        why = "the next, since no batch reached the offset".to_owned();
    }
    let Some(&(position, _)) = last.scanned.last().filter(|_| last.found) else {
        bail!("Offset {offset} lies past the end of the log");
    };

    let mut segment = Segment::open(&last.segment)?;
    let batch =
        segment.batch_at(position)?.context("The segment changed while it was being read")?;
    writeln!(
        report.out,
        "5. Batch: a fetch starts with all of it, and the consumer skips what lies before {offset}"
    )?;
    print_batch(report, &last.segment, &batch, position, layout)?;
    let mut found = None;
    for_each_record(report, &last.segment, &batch, |report, record| {
        if record.offset < offset || found.is_some() {
            return Ok(());
        }
        found = Some(record.offset);
        let layout = Layout { detail: layout.detail.max(Detail::Text), ..layout };
        print_record(report, &last.segment, &batch, record, layout)
    })?;
    if found != Some(offset) {
        writeln!(report.out, "No record has offset {offset} any more; a consumer gets the next.")?;
    }
    Ok(())
}

fn print_step(out: &mut impl Write, step: &Lookup, offset: Offset) -> io::Result<()> {
    let entries = step.index_entries;
    match step.entry {
        Some(OffsetEntry { offset: indexed, position }) => {
            writeln!(
                out,
                "2. Index entry: offset {indexed}, stored as {} past the base (of {entries} \
                 entries, the last not above {offset})",
                indexed - step.base_offset
            )?;
            writeln!(out, "3. Position: byte {position}")?;
        }
        None => {
            writeln!(out, "2. Index entry: none of {entries} is at or below {offset}")?;
            writeln!(out, "3. Position: byte 0")?;
        }
    }
    writeln!(out, "4. Scan:")?;
    for (position, batch) in &step.scanned {
        let verdict = if batch.last_offset < offset { "skip" } else { "stop" };
        let (last, size) = (batch.last_offset, batch.size);
        writeln!(
            out,
            "   byte {position}: a batch of {size} bytes ends at offset {last}: {verdict}"
        )?;
    }
    Ok(())
}
