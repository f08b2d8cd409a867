//! `kafka-dump-log.sh`: what a partition's files hold. It only reads, so the broker may be running.

mod batches;
mod indexes;
mod lookup;
mod segment;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use zurau_wire::ids::Offset;

use self::batches::{Decoder, Detail, Layout};
use self::indexes::Depth;
use crate::cli::output::{ignore_closed_pipe, say_error};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau dump-log --files data/orders-0/00000000000000000000.log --print-data-log
  zurau dump-log --files data/orders-0/00000000000000000000.index
  zurau dump-log --files data/orders-0 --offset 368")]
pub struct Args {
    /// Files ending in .log, .index, .timeindex, .txnindex or .snapshot, with commas
    #[arg(long, required = true, value_delimiter = ',')]
    files: Vec<PathBuf>,
    /// Show each step of finding this offset; --files then names the partition's directory
    #[arg(long)]
    offset: Option<Offset>,
    /// Show each record, not only each batch
    #[arg(long)]
    deep_iteration: bool,
    /// Show each record with its key and value
    #[arg(long)]
    print_data_log: bool,
    /// Read keys and values as those of __consumer_offsets
    #[arg(long, conflicts_with = "transaction_log_decoder")]
    offsets_decoder: bool,
    /// Read keys and values as those of __transaction_state
    #[arg(long)]
    transaction_log_decoder: bool,
    /// Compare an index with its segment, without printing it
    #[arg(long)]
    verify_index_only: bool,
    /// Check only that an index's entries are whole and in order
    #[arg(long)]
    index_sanity_check: bool,
    /// Show keys by StringDecoder, IntegerDecoder or LongDecoder
    #[arg(long, num_args = 0..=1, default_missing_value = "StringDecoder", value_name = "CLASS")]
    key_decoder_class: Option<Decoder>,
    /// Show values by one of the same classes
    #[arg(long, num_args = 0..=1, default_missing_value = "StringDecoder", value_name = "CLASS")]
    value_decoder_class: Option<Decoder>,
    /// Show only the key and the value of each record
    #[arg(long)]
    skip_record_metadata: bool,
    /// Show only the batches that end within this many bytes of a .log file
    #[arg(long, conflicts_with = "offset", value_name = "BYTES")]
    max_bytes: Option<u64>,
    /// Ignored: a batch of any size is read
    #[arg(long = "max-message-size", value_name = "BYTES")]
    _max_message_size: Option<u32>,
}

/// Standard output, and the count of the faults that were reported beside it.
struct Report {
    out: io::BufWriter<io::StdoutLock<'static>>,
    faults: usize,
}

impl Report {
    fn fault(&mut self, path: &Path, what: impl std::fmt::Display) -> io::Result<()> {
        self.faults += 1;
        let flushed = self.out.flush();
        say_error!("{}: {what}", path.display());
        flushed
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let mut report = Report { out: io::BufWriter::new(io::stdout().lock()), faults: 0 };
        ignore_closed_pipe(self.dump_all(&mut report))?;
        ensure!(report.faults == 0, "Faults found: {}", report.faults);
        Ok(())
    }

    fn dump_all(&self, report: &mut Report) -> anyhow::Result<()> {
        for path in &self.files {
            let is_directory = path
                .metadata()
                .with_context(|| format!("Cannot read {}", path.display()))?
                .is_dir();
            match self.offset {
                Some(offset) if is_directory => {
                    lookup::explain(report, path, offset, self.layout())?
                }
                Some(_) => bail!(
                    "With --offset, --files names a partition's directory, such as data/orders-0"
                ),
                None if is_directory => {
                    bail!("{} is a directory; name its files, or add --offset", path.display())
                }
                None => self.dump(report, path)?,
            }
        }
        Ok(report.out.flush()?)
    }

    fn dump(&self, report: &mut Report, path: &Path) -> anyhow::Result<()> {
        writeln!(report.out, "Dumping {}", path.display())?;
        let depth = match (self.index_sanity_check, self.verify_index_only) {
            (true, _) => Depth::Sanity,
            (_, true) => Depth::Verify,
            _ => Depth::Print,
        };
        match path.extension().and_then(OsStr::to_str) {
            Some("log") => batches::dump(report, path, self.layout(), self.max_bytes),
            Some("index") => indexes::dump_offsets(report, path, depth),
            Some("timeindex") => indexes::dump_times(report, path, depth),
            Some("txnindex") => indexes::dump_aborts(report, path),
            Some("snapshot") => indexes::dump_producers(report, path),
            _ => {
                report.out.flush()?;
                say_error!("Ignoring unknown file {}", path.display());
                Ok(())
            }
        }
    }

    fn layout(&self) -> Layout {
        let decoders = [self.key_decoder_class, self.value_decoder_class];
        Layout {
            detail: self.detail(),
            decoders: decoders.map(Option::unwrap_or_default),
            skips_metadata: self.skip_record_metadata,
            is_3_9: self.skip_record_metadata
                || self.max_bytes.is_some()
                || decoders.iter().flatten().any(|decoder| decoder.is_3_9),
        }
    }

    fn detail(&self) -> Detail {
        let decodes = self.key_decoder_class.is_some() || self.value_decoder_class.is_some();
        if self.offsets_decoder {
            Detail::Offsets
        } else if self.transaction_log_decoder {
            Detail::Transactions
        } else if self.print_data_log || decodes {
            Detail::Text
        } else if self.deep_iteration {
            Detail::Records
        } else {
            Detail::Batches
        }
    }
}
