//! Learns the shape of a message from `kafka-protocol`'s own decoder, which publishes no schema.
//!
//! The decoder reads fields in order, and takes a field's bytes either all or not at all. So how
//! far it gets in a made-up message tells what the next field is. If it takes 4 more bytes but not
//! 1 or 2, the field is 4 wide. If the shortest whole message grows when that field holds 1 instead
//! of 0, the field is an array, and the added bytes are its element. The made-up lengths are tiny,
//! so the decoder reserves no memory to speak of.

use bytes::Bytes;

/// One field in the layout of a message.
#[derive(Debug, PartialEq, Eq)]
pub enum Field {
    /// A run of numbers, booleans and ids, of this many bytes.
    Fixed(usize),
    String,
    Bytes,
    /// A count, and that many times these fields.
    Array(Box<[Field]>),
    /// A byte, and these fields if it is 1.
    Optional(Box<[Field]>),
    /// The tagged fields that end a flexible struct, with the shape of each tag that is known.
    Tagged(Box<[Box<[Field]>]>),
}

/// Decodes a message from the front of the bytes, and says whether it succeeded.
pub type Decoder<'a> = &'a dyn Fn(&mut Bytes) -> bool;

/// No number has this width, so a decoder that takes this many bytes is reading a content.
const CONTENT: u8 = 3;
const WIDTHS: [usize; 6] = [1, 2, CONTENT as usize, 4, 8, 16];
/// No message knows this tag.
const UNKNOWN_TAG: u8 = 127;
/// More than any message has when its strings and arrays are empty.
const PADDING: usize = 512;

/// `flexible` says whether lengths are varints and structs end in tagged fields.
pub fn shape(decoder: Decoder, flexible: bool) -> Box<[Field]> {
    Probe { decoder, flexible }.fields(Vec::new(), 0)
}

/// In its methods, `start` is the start of a message, and ends just before a field.
struct Probe<'a> {
    decoder: Decoder<'a>,
    flexible: bool,
}

impl Probe<'_> {
    /// The fields after `start`, up to where the shortest message has `after` bytes left.
    fn fields(&self, mut start: Vec<u8>, after: usize) -> Box<[Field]> {
        let mut fields = Vec::new();
        while self.shortest_rest(&start).expect("the decoder takes empty fields") > after {
            let (field, empty) = self.field(&start);
            match (fields.last_mut(), field) {
                (Some(Field::Fixed(width)), Field::Fixed(more)) => *width += more,
                (_, field) => fields.push(field),
            }
            start.extend(empty);
        }
        fields.into()
    }

    /// The field after `start`, and its shortest bytes.
    fn field(&self, start: &[u8]) -> (Field, Vec<u8>) {
        let width = self.next_width(start).expect("the decoder reads a number or a length");
        let then = |bytes: &[u8]| [start, bytes].concat();
        let length = |length: u8| {
            let mut bytes = vec![0; width];
            bytes[width - 1] = length + u8::from(self.flexible);
            bytes
        };
        if self.reads_content(&then(&length(CONTENT))) {
            let not_utf8 = [then(&length(1)), vec![0xff]].concat();
            let is_text = self.shortest_rest(&not_utf8).is_none();
            return (if is_text { Field::String } else { Field::Bytes }, length(0));
        }
        let zero = vec![0; width];
        if self.flexible && self.reads_tagged_fields(start) {
            return (Field::Tagged(self.known_tags(start)), zero);
        }
        let rest = |bytes: &[u8]| self.shortest_rest(&then(bytes)).expect("0 and 1 are valid");
        let (empty, one) = (length(0), length(1));
        if rest(&one) > rest(&empty) {
            (Field::Array(self.fields(then(&one), rest(&empty))), empty)
        } else if rest(&one) < rest(&empty) {
            // A struct that may be null follows a byte of 1, which is also an empty length.
            (Field::Optional(self.fields(then(&empty), rest(&zero))), zero)
        } else {
            (Field::Fixed(width), empty)
        }
    }

    /// The value of each tag that the decoder knows. Kafka numbers them from 0 without a gap.
    fn known_tags(&self, start: &[u8]) -> Box<[Box<[Field]>]> {
        let after = self.shortest_rest(&[start, &[0]].concat()).expect("tags may be left out");
        let tags = (0..UNKNOWN_TAG).map(|tag| [start, &[1, tag, CONTENT]].concat());
        let value = |start: Vec<u8>| match self.shortest_rest(&start) {
            Some(_) => self.fields(start, after),
            // The tag belongs to another version, and the decoder refuses it.
            None => Box::default(),
        };
        tags.take_while(|start| !self.reads_content(start)).map(value).collect()
    }

    /// Tagged fields are a count, and for each a tag, a size and that many bytes.
    fn reads_tagged_fields(&self, start: &[u8]) -> bool {
        let message = [start, &[1, UNKNOWN_TAG, CONTENT]].concat();
        (start.len()..message.len()).all(|end| self.next_width(&message[..end]) == Some(1))
            && self.reads_content(&message)
    }

    fn reads_content(&self, start: &[u8]) -> bool {
        self.next_width(start) == Some(CONTENT.into())
    }

    fn next_width(&self, start: &[u8]) -> Option<usize> {
        let takes = |width: &usize| {
            let message = [start, &vec![0; *width]].concat();
            self.run(&message).1 == message.len()
        };
        WIDTHS.into_iter().find(takes)
    }

    /// The fewest bytes that complete the message. `None` if the decoder refuses its start.
    fn shortest_rest(&self, start: &[u8]) -> Option<usize> {
        let mut message = [start, &[0; PADDING]].concat();
        loop {
            match self.run(&message) {
                (true, taken) => return taken.checked_sub(start.len()),
                // A flexible length of 0 is a null, which this field does not allow. 1 is empty.
                (false, taken) if taken > start.len() && message[taken - 1] == 0 => {
                    message[taken - 1] = 1;
                }
                (false, _) => return None,
            }
        }
    }

    /// Whether the decoder succeeds, and how many bytes it takes.
    fn run(&self, message: &[u8]) -> (bool, usize) {
        let mut rest = Bytes::copy_from_slice(message);
        ((self.decoder)(&mut rest), message.len() - rest.len())
    }
}
