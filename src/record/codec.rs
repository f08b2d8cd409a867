//! The four compression codecs, framed as Kafka's clients frame them.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use parking_lot::Mutex;
use twox_hash::XxHash32;
use zstd::zstd_safe::{CCtx, DCtx, ResetDirective};

use super::{Compression, Corrupt, Magic};

/// The most that one batch may decompress to. It is above the largest default request, so whatever
/// could be sent plain can be sent compressed.
pub const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;
const HUGE_BYTES: usize = 8 << 20;

/// Java's snappy streams begin with this mark and two version numbers. Other clients send raw.
const SNAPPY_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const SNAPPY_BLOCK_BYTES: usize = 32 << 10;
const ZSTD_LEVEL: i32 = 3;

/// Huge batches take turns, so that memory does not grow with the number of threads.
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

/// Replaces the contents of `plain` with the decompressed `data`.
pub fn decompress(
    codec: Compression,
    magic: Magic,
    data: &[u8],
    plain: &mut Vec<u8>,
) -> Result<(), Corrupt> {
    plain.clear();
    let outcome = match codec {
        Compression::None => read_bounded(data, plain),
        Compression::Gzip => read_bounded(flate2::bufread::MultiGzDecoder::new(data), plain),
        Compression::Snappy => read_snappy(data, plain),
        Compression::Lz4 => read_lz4(magic, data, plain),
        Compression::Zstd => ZSTD_READER.with_borrow_mut(|context| {
            context.reset(ResetDirective::SessionOnly).map_err(|_| io::ErrorKind::Other)?;
            let outcome = read_bounded(zstd::Decoder::with_context(data, context), plain);
            // It keeps the window that the frame asked for, which may have 128 MiB.
            if context.sizeof() > HUGE_BYTES {
                *context = DCtx::create();
            }
            outcome
        }),
    };
    let is_too_large = outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::FileTooLarge);
    let bytes = if is_too_large { MAX_DECOMPRESSED_BYTES } else { plain.len() };
    DECOMPRESSED.set(DECOMPRESSED.get() + bytes);
    outcome.map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => Corrupt::DecompressedSize,
        _ => Corrupt::Decompression { codec, reason: error.to_string() },
    })
}

fn within_bound(size: usize) -> io::Result<()> {
    if size <= MAX_DECOMPRESSED_BYTES { Ok(()) } else { Err(io::ErrorKind::FileTooLarge.into()) }
}

fn read_bounded(reader: impl Read, plain: &mut Vec<u8>) -> io::Result<()> {
    let mut reader = reader.take(HUGE_BYTES as u64);
    if reader.read_to_end(plain)? < HUGE_BYTES {
        return Ok(());
    }
    let _turn = TURN.lock();
    reader.set_limit((MAX_DECOMPRESSED_BYTES - HUGE_BYTES + 1) as u64);
    let read = reader.read_to_end(plain).and_then(|_| within_bound(plain.len()));
    read.inspect_err(|_| *plain = Vec::new())
}

fn read_snappy(data: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    let mut turn = None;
    let mut read_block = |block: &[u8]| {
        let (start, length) = (plain.len(), snap::raw::decompress_len(block)?);
        within_bound(start + length)?;
        // Snappy's densest element turns 3 bytes into 64, so a larger claim earns no memory.
        if length > block.len() * 22 {
            return Err(io::Error::other("a block claims more than it can hold"));
        }
        if start + length > HUGE_BYTES {
            turn.get_or_insert_with(|| TURN.lock());
        }
        plain.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
        Ok(())
    };
    if !data.starts_with(&SNAPPY_HEADER[..8]) {
        return read_block(data);
    }
    let mut blocks = data.get(SNAPPY_HEADER.len()..).ok_or(io::ErrorKind::UnexpectedEof)?;
    while !blocks.is_empty() {
        let length = blocks.try_get_u32()? as usize;
        read_block(blocks.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?)?;
    }
    Ok(())
}

fn read_lz4(magic: Magic, data: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    if magic > Magic::V0 {
        return read_bounded(FrameDecoder::new(data), plain);
    }
    // Format 0 has a wrong header checksum (see `write_lz4`), so the decoder is shown a right one.
    let has_content_size = data.get(4).is_some_and(|flags| flags & 0x08 != 0);
    let Some((header, [_, blocks @ ..])) =
        data.split_at_checked(if has_content_size { 14 } else { 6 })
    else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let checksum = [lz4_header_checksum(&header[4..])];
    read_bounded(FrameDecoder::new(Read::chain(Read::chain(header, &checksum[..]), blocks)), plain)
}

fn lz4_header_checksum(bytes: &[u8]) -> u8 {
    (XxHash32::oneshot(0, bytes) >> 8) as u8
}

/// Appends the compressed form of `plain` to `out`.
pub fn compress(codec: Compression, magic: Magic, plain: &[u8], out: &mut Vec<u8>) {
    let outcome = match codec {
        Compression::None => out.write_all(plain),
        Compression::Gzip => write_gzip(plain, out),
        Compression::Snappy => write_snappy(plain, out),
        Compression::Lz4 => write_lz4(magic, plain, out),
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

fn write_lz4(magic: Magic, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, &mut *out);
    encoder.write_all(plain)?;
    encoder.finish()?;
    if magic == Magic::V0 {
        // Clients of format 0 include the frame's magic number in the checksum, and insist on it.
        out[start + 6] = lz4_header_checksum(&out[start..start + 6]);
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
