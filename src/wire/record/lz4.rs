//! LZ4's frame format. Kafka's reader takes only a part of it, and `lz4_flex` does not tell which
//! part a frame uses, so frames are read here and only their blocks by the library.

use std::io::{self, Write};

use bytes::Buf;
use lz4_flex::block::{decompress_into, decompress_into_with_dict};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

use super::Magic;
use super::codec::{Framing, Plain, require, take};

const MAGIC: u32 = 0x184d_2204;
const LEGACY_MAGIC: u32 = 0x184c_2102;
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
        // Format 0 has a wrong checksum here: see `write`.
        let is_intact = data.try_get_u8()? == checksum || magic == Magic::V0;
        require(is_intact, "the frame's header has a wrong checksum")?;
        Ok(Self { flags, largest_block: 1 << (8 + 2 * (block_code >> 4)), content_size })
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

pub fn read(magic: Magic, mut data: &[u8], plain: &mut Plain) -> io::Result<Framing> {
    let (frame, mut framing) = match data.try_get_u32_le()? {
        MAGIC => (Descriptor::read(magic, &mut data)?, Framing::Standard),
        LEGACY_MAGIC => (Descriptor::LEGACY, Framing::Unreadable("LZ4's legacy frame")),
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

pub fn write(magic: Magic, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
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
