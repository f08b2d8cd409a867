//! The four compression codecs, framed as Kafka's clients frame them.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use flate2::bufread::GzDecoder;
use parking_lot::{Mutex, MutexGuard};
use zstd::zstd_safe::{CCtx, DCtx, ResetDirective};

use super::{Compression, Corrupt, Magic, lz4};

/// The most that one batch may decompress to. It is above the largest default request, so whatever
/// could be sent plain can be sent compressed.
pub const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;
const HUGE_BYTES: usize = 8 << 20;

/// Java's snappy streams begin with this mark and two version numbers. Other clients send raw.
const SNAPPY_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const SNAPPY_BLOCK_BYTES: usize = 32 << 10;
const ZSTD_LEVEL: i32 = 3;

/// Only one very large batch is decompressed at a time, so that memory does not grow with the
/// number of threads.
static TURN: Mutex<()> = Mutex::new(());

thread_local! {
    static DECOMPRESSED: Cell<usize> = const { Cell::new(0) };
    // Setting up a zstd context costs more than a small batch does.
    static ZSTD_READER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    static ZSTD_WRITER: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
}

/// All that this thread has decompressed so far, by which a caller can bound a run of batches.
pub fn decompressed_by_thread() -> usize {
    DECOMPRESSED.get()
}

/// Which consumers can read compressed bytes that this broker can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// All can.
    Standard,
    /// Some may not, as with padding or with two streams in a row. A leader compresses these anew.
    Unusual,
    /// Kafka's own consumer cannot read what the text names. A leader refuses these.
    Unreadable(&'static str),
}

impl Framing {
    pub fn standard_if(is_standard: bool) -> Self {
        if is_standard { Self::Standard } else { Self::Unusual }
    }

    /// The worse of the two.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unreadable(_), _) | (_, Self::Standard) => self,
            _ => other,
        }
    }
}

/// Replaces the contents of `bytes` with the decompressed `data`.
pub fn decompress(
    codec: Compression,
    magic: Magic,
    data: &[u8],
    bytes: &mut Vec<u8>,
) -> Result<Framing, Corrupt> {
    bytes.clear();
    let plain = &mut Plain { bytes, turn: None };
    let outcome = match codec {
        Compression::None => plain.read_from(data).map(|()| Framing::Standard),
        Compression::Gzip => read_gzip(data, plain),
        Compression::Snappy => read_snappy(data, plain),
        Compression::Lz4 => lz4::read(magic, data, plain),
        Compression::Zstd => read_zstd(data, plain),
    };
    let is_too_large = outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::FileTooLarge);
    let size = if is_too_large { MAX_DECOMPRESSED_BYTES } else { plain.bytes.len() };
    DECOMPRESSED.set(DECOMPRESSED.get() + size);
    if outcome.is_err() && plain.turn.is_some() {
        *plain.bytes = Vec::new();
    }
    outcome.map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => Corrupt::DecompressedSize,
        _ => Corrupt::Decompression { codec, reason: error.to_string() },
    })
}

/// The output of a decompression, which cannot grow past [`MAX_DECOMPRESSED_BYTES`].
pub struct Plain<'a> {
    pub bytes: &'a mut Vec<u8>,
    turn: Option<MutexGuard<'static, ()>>,
}

impl Plain<'_> {
    /// Adds `more` zeros. Gives the earlier bytes, and the new ones for the caller to fill.
    pub fn grow(&mut self, more: usize) -> io::Result<(&mut [u8], &mut [u8])> {
        let start = self.bytes.len();
        self.allow(start + more)?;
        self.bytes.resize(start + more, 0);
        Ok(self.bytes.split_at_mut(start))
    }

    fn read_from(&mut self, mut reader: impl Read) -> io::Result<()> {
        for bound in [HUGE_BYTES, MAX_DECOMPRESSED_BYTES] {
            let room = (bound + 1).saturating_sub(self.bytes.len());
            if reader.by_ref().take(room as u64).read_to_end(self.bytes)? < room {
                break;
            }
            self.allow(self.bytes.len())?;
        }
        Ok(())
    }

    fn allow(&mut self, size: usize) -> io::Result<()> {
        if size > MAX_DECOMPRESSED_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if size > HUGE_BYTES {
            self.turn.get_or_insert_with(|| TURN.lock());
        }
        Ok(())
    }
}

pub fn require(holds: bool, otherwise: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

pub fn take<'a>(data: &mut &'a [u8], length: usize) -> io::Result<&'a [u8]> {
    Ok(data.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?)
}

/// Java ignores the bytes after a gzip member unless they begin another member. Whether it reads
/// that one depends on where its buffer ends.
fn read_gzip(mut data: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    plain.read_from(GzDecoder::new(&mut data))?;
    let framing = Framing::standard_if(data.is_empty());
    while !data.is_empty() {
        let member = GzDecoder::new(&mut data);
        if member.header().is_none() {
            break;
        }
        plain.read_from(member)?;
    }
    Ok(framing)
}

fn read_snappy(mut data: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    let mut read_block = |block: &[u8]| {
        let length = snap::raw::decompress_len(block)?;
        // Snappy expands 3 bytes to at most 64, so no memory is reserved for a block that claims
        // more.
        require(length <= block.len() * 22, "a block claims more than it can hold")?;
        snap::raw::Decoder::new().decompress(block, plain.grow(length)?.1)?;
        Ok(Framing::Standard)
    };
    let mark = &SNAPPY_HEADER[..8];
    if !data.starts_with(mark) {
        return read_block(data);
    }
    let (whole, mut framing) = (data.len(), Framing::Standard);
    // Java ignores a rest that is too short for a block's length.
    while data.len() >= 4 {
        framing = framing.or(if data.starts_with(mark) {
            let (is_first, header) = (data.len() == whole, take(&mut data, SNAPPY_HEADER.len())?);
            Framing::standard_if(is_first && header == SNAPPY_HEADER)
        } else {
            let length = data.get_u32() as usize;
            read_block(take(&mut data, length)?)?
        });
    }
    Ok(framing.or(Framing::standard_if(data.is_empty())))
}

fn read_zstd(data: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    // Java reads a frame piece by piece, and so within the window that the frame declares. The
    // library ignores the window of a frame that it gets whole, so such a frame goes in two parts.
    const SINGLE_SEGMENT: u8 = 0x20;
    let declares_window = data.get(4).is_some_and(|flags| flags & SINGLE_SEGMENT == 0);
    let (head, rest) = data.split_at(if declares_window { 5 } else { 0 });
    ZSTD_READER.with_borrow_mut(|context| {
        context.reset(ResetDirective::SessionOnly).map_err(|_| io::ErrorKind::Other)?;
        let outcome =
            plain.read_from(zstd::Decoder::with_context(Read::chain(head, rest), context));
        // It keeps the window that the frame asked for, which may have 128 MiB.
        if context.sizeof() > HUGE_BYTES {
            *context = DCtx::create();
        }
        outcome
    })?;
    Ok(Framing::standard_if(zstd::zstd_safe::find_frame_compressed_size(data) == Ok(data.len())))
}

/// Appends the compressed form of `plain` to `out`.
pub fn compress(codec: Compression, magic: Magic, plain: &[u8], out: &mut Vec<u8>) {
    let outcome = match codec {
        Compression::None => out.write_all(plain),
        Compression::Gzip => write_gzip(plain, out),
        Compression::Snappy => write_snappy(plain, out),
        Compression::Lz4 => lz4::write(magic, plain, out),
        Compression::Zstd => write_zstd(plain, out),
    };
    outcome.expect("compressing into memory does not fail");
}

fn write_gzip(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    encoder.write_all(plain)?;
    encoder.try_finish()
}

fn write_snappy(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    out.put_slice(SNAPPY_HEADER);
    let mut encoder = snap::raw::Encoder::new();
    for block in plain.chunks(SNAPPY_BLOCK_BYTES) {
        let start = out.len() + 4;
        out.resize(start + snap::raw::max_compress_len(block.len()), 0);
        let length = encoder.compress(block, &mut out[start..])?;
        (&mut out[start - 4..]).put_u32(length as u32);
        out.truncate(start + length);
    }
    Ok(())
}

fn write_zstd(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.resize(start + zstd::zstd_safe::compress_bound(plain.len()), 0);
    let length = ZSTD_WRITER
        .with_borrow_mut(|context| context.compress(&mut out[start..], plain, ZSTD_LEVEL))
        .map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))?;
    out.truncate(start + length);
    Ok(())
}
