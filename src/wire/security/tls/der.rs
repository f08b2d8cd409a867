//! Walks DER, for the few fields of certificates and stores that the `openssl` crate does not show.

use itertools::Itertools;

/// One tag with its length and content. Every method gives `None` for a malformed encoding.
#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub tag: u8,
    pub content: &'a [u8],
    /// The tag, the length and the content.
    pub encoding: &'a [u8],
}

impl<'a> Element<'a> {
    /// The element with which `bytes` begin.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[tag, first], rest) = bytes.split_first_chunk()?;
        let (length, rest) = match first {
            ..=0x7f => (first.into(), rest),
            0x81..=0x84 => {
                let (length, rest) = rest.split_at_checked((first & 0x7f).into())?;
                (big_endian(length), rest)
            }
            _ => return None,
        };
        let content = rest.get(..length)?;
        Some(Self { tag, content, encoding: &bytes[..bytes.len() - rest.len() + length] })
    }

    /// The elements that make up the content.
    pub fn children(self) -> Option<Vec<Self>> {
        let (mut children, mut rest) = (Vec::new(), self.content);
        while !rest.is_empty() {
            let child = Self::parse(rest)?;
            rest = &rest[child.encoding.len()..];
            children.push(child);
        }
        Some(children)
    }

    /// The descendant that is reached by taking the child at each index in turn.
    pub fn at(self, path: &[usize]) -> Option<Self> {
        path.iter().try_fold(self, |parent, &index| parent.children()?.get(index).copied())
    }

    pub fn integer(self) -> usize {
        big_endian(self.content)
    }

    /// The object identifier that is the first child, as numbers with dots.
    pub fn identifier(self) -> Option<String> {
        let arcs = self.at(&[0])?.content.split_inclusive(|byte| byte & 0x80 == 0);
        let mut arcs =
            arcs.map(|arc| arc.iter().fold(0, |sum, byte| sum << 7 | u128::from(byte & 0x7f)));
        // The first two numbers share one arc.
        let both = arcs.next()?;
        let first = (both / 40).min(2);
        Some([first, both - first * 40].into_iter().chain(arcs).join("."))
    }
}

fn big_endian(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}
