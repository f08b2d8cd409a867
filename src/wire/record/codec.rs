//! The four compression codecs, framed as Kafka's clients frame them.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};

use bytes::{Buf, BufMut};
use flate2::bufread::GzDecoder;
use lz4_flex::block::{decompress_into, decompress_into_with_dict};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use parking_lot::{Mutex, MutexGuard};
use twox_hash::XxHash32;
use zstd::zstd_safe::{
    CCtx, DCtx, ResetDirective, find_frame_compressed_size, get_frame_content_size,
};

use super::{Compression, Corrupt, Magic};

/// The most that one batch may decompress to. It is above the largest default request, so whatever
/// could be sent plain can be sent compressed.
pub const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;
const HUGE_BYTES: usize = 8 << 20;

/// Java's snappy streams begin with this mark and two version numbers. Other clients send raw.
const SNAPPY_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const SNAPPY_BLOCK_BYTES: usize = 32 << 10;
const ZSTD_LEVEL: i32 = 3;
/// The most memory that is set aside only because a frame claims to need it.
const ZSTD_CLAIMED_BYTES: u64 = 128 << 10;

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
        Compression::Lz4 => read_lz4(magic, data, plain),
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
struct Plain<'a> {
    bytes: &'a mut Vec<u8>,
    turn: Option<MutexGuard<'static, ()>>,
}

impl Plain<'_> {
    /// Adds `more` zeros. Gives the earlier bytes, and the new ones for the caller to fill.
    fn grow(&mut self, more: usize) -> io::Result<(&mut [u8], &mut [u8])> {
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

fn require(holds: bool, otherwise: &'static str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise)) }
}

fn take<'a>(data: &mut &'a [u8], length: usize) -> io::Result<&'a [u8]> {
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
    let is_one_frame = find_frame_compressed_size(data) == Ok(data.len());
    ZSTD_READER.with_borrow_mut(|context| {
        // One call saves a copy.
        if is_one_frame
            && !declares_window
            && let Ok(Some(size @ 1..=ZSTD_CLAIMED_BYTES)) = get_frame_content_size(data)
        {
            let (_, room) = plain.grow(size as usize)?;
            return context.decompress(room, data).map(drop).map_err(zstd_error);
        }
        context.reset(ResetDirective::SessionOnly).map_err(|_| io::ErrorKind::Other)?;
        let outcome =
            plain.read_from(zstd::Decoder::with_context(Read::chain(head, rest), context));
        // It keeps the window that the frame asked for, which may have 128 MiB.
        if context.sizeof() > HUGE_BYTES {
            *context = DCtx::create();
        }
        outcome
    })?;
    Ok(Framing::standard_if(is_one_frame))
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::other(zstd::zstd_safe::get_error_name(code))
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

fn write_zstd(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.resize(start + zstd::zstd_safe::compress_bound(plain.len()), 0);
    let length = ZSTD_WRITER
        .with_borrow_mut(|context| context.compress(&mut out[start..], plain, ZSTD_LEVEL))
        .map_err(zstd_error)?;
    out.truncate(start + length);
    Ok(())
}

const LZ4_MAGIC: u32 = 0x184d_2204;
const LZ4_LEGACY_MAGIC: u32 = 0x184c_2102;
const LEGACY_BLOCK_BYTES: usize = 8 << 20;

// The bits of a frame's flags.
const VERSION_1: u8 = 0x40;
const VERSION_AND_RESERVED: u8 = 0xc3;
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;

/// The bit of a block's size that marks the block as not compressed.
const UNCOMPRESSED: u32 = 1 << 31;

struct Descriptor {
    flags: u8,
    largest_block: usize,
    content_size: Option<u64>,
}

impl Descriptor {
    /// The legacy frame has no descriptor, and behaves as if it had this one.
    const LEGACY: Self =
        Self { flags: INDEPENDENT_BLOCKS, largest_block: LEGACY_BLOCK_BYTES, content_size: None };

    fn read(magic: Magic, data: &mut &[u8]) -> io::Result<Self> {
        let start = *data;
        let (flags, block_code) = (data.try_get_u8()?, data.try_get_u8()?);
        require(flags & VERSION_AND_RESERVED == VERSION_1, "the frame has unknown flags")?;
        require(block_code & 0xcf == 0x40, "the frame names an invalid block size")?;
        let content_size =
            (flags & CONTENT_SIZE != 0).then(|| data.try_get_u64_le()).transpose()?;
        let checksum = descriptor_checksum(&start[..start.len() - data.len()]);
        // Format 0 has a wrong checksum here: see `write_lz4`.
        let is_intact = data.try_get_u8()? == checksum || magic == Magic::V0;
        require(is_intact, "the frame's header has a wrong checksum")?;
        Ok(Self { flags, largest_block: 1 << (8 + 2 * (block_code >> 4)), content_size })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// LZ4's frame format. Kafka's reader takes only a part of it, and `lz4_flex` does not tell which
/// part a frame uses, so frames are read here and only their blocks by the library.
fn read_lz4(magic: Magic, mut data: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    let (frame, mut framing) = match data.try_get_u32_le()? {
        LZ4_MAGIC => (Descriptor::read(magic, &mut data)?, Framing::Standard),
        LZ4_LEGACY_MAGIC => (Descriptor::LEGACY, Framing::Unreadable("LZ4's legacy frame")),
        _ => return Err(io::Error::other("they do not begin with a frame")),
    };
    if !frame.has(INDEPENDENT_BLOCKS) {
        framing = Framing::Unreadable("linked LZ4 blocks");
    }
    loop {
        let Ok(size) = data.try_get_u32_le() else {
            return Ok(framing.or(Framing::Unreadable("an LZ4 frame without an end mark")));
        };
        if size & !UNCOMPRESSED == 0 {
            // Kafka's reader checks nothing from here on, but those of other clients do.
            let checksum =
                frame.has(CONTENT_CHECKSUM).then(|| data.try_get_u32_le()).transpose()?;
            let is_standard = size == 0
                && checksum.is_none_or(|sum| sum == XxHash32::oneshot(0, plain.bytes))
                && frame.content_size.is_none_or(|size| size == plain.bytes.len() as u64)
                && data.is_empty();
            return Ok(framing.or(Framing::standard_if(is_standard)));
        }
        let block = take(&mut data, (size & !UNCOMPRESSED) as usize)?;
        require(block.len() <= frame.largest_block, "a block is larger than the frame allows")?;
        if frame.has(BLOCK_CHECKSUMS) {
            let is_intact = data.try_get_u32_le()? == XxHash32::oneshot(0, block);
            require(is_intact, "a block has a wrong checksum")?;
        }
        if size & UNCOMPRESSED == 0 {
            framing = framing.or(read_block(&frame, block, plain)?);
        } else {
            plain.grow(block.len())?.1.copy_from_slice(block);
        }
    }
}

fn read_block(frame: &Descriptor, block: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    let (size, framing) = measure(block).ok_or(io::ErrorKind::UnexpectedEof)?;
    require(size <= frame.largest_block, "a block is larger than the frame allows")?;
    let (earlier, room) = plain.grow(size)?;
    let outcome = if frame.has(INDEPENDENT_BLOCKS) {
        decompress_into(block, room)
    } else {
        decompress_into_with_dict(block, room, earlier)
    };
    outcome.map(|_| framing).map_err(io::Error::other)
}

/// The size of a block's content. A block is a run of sequences, each of literal bytes and then a
/// match, which the last one lacks. A standard block ends in five literals or more, and its last
/// match starts twelve bytes or more before its end. The C library, which Java's and most other
/// clients use, relies on that, and `lz4_flex` does not.
fn measure(block: &[u8]) -> Option<(usize, Framing)> {
    let length = |nibble: u8, at: &mut usize| {
        let (mut length, mut goes_on) = (usize::from(nibble), nibble == 15);
        while goes_on {
            let byte = *block.get(*at)?;
            (length, goes_on, *at) = (length + usize::from(byte), byte == 255, *at + 1);
        }
        Some(length)
    };
    let (mut at, mut size, mut last_match) = (0, 0, 0);
    loop {
        let token = *block.get(at)?;
        at += 1;
        let literals = length(token >> 4, &mut at)?;
        (at, size) = (at + literals, size + literals);
        if at == block.len() {
            let ends_well = last_match == 0 || (literals >= 5 && last_match + literals >= 12);
            return Some((size, Framing::standard_if(ends_well && size > 0)));
        }
        // Two bytes say how far back the match lies, and a match has four bytes or more.
        at += 2;
        last_match = 4 + length(token & 15, &mut at)?;
        size += last_match;
    }
}

fn descriptor_checksum(bytes: &[u8]) -> u8 {
    (XxHash32::oneshot(0, bytes) >> 8) as u8
}

fn write_lz4(magic: Magic, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, &mut *out);
    encoder.write_all(plain)?;
    encoder.finish()?;
    if magic == Magic::V0 {
        // Clients of format 0 include the frame's magic number in the checksum, and insist on it.
        out[start + 6] = descriptor_checksum(&out[start..start + 6]);
    }
    Ok(())
}
