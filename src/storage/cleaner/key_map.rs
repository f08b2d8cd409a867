//! The latest offset of each key, in a fixed amount of memory.

use std::hash::{BuildHasher, RandomState};

use zurau_wire::ids::Offset;

/// 96 bits of the key's hash, and its offset counted from just before the first. Zero is free.
type Slot = u128;

/// An open-addressed table. Keys are known only by a hash under a random secret, so nobody can
/// craft a key that displaces another, and chance does so once in 10^15 full passes.
pub struct KeyMap {
    slots: Vec<Slot>,
    /// How many more keys fit.
    room: usize,
    first: Option<Offset>,
    hashers: [RandomState; 2],
}

impl KeyMap {
    /// A map of at most `bytes`, and no larger than `max_keys` need. It holds at least one key.
    pub fn new(bytes: usize, load_factor: f64, max_keys: usize) -> Self {
        // Linear probing crawls in a table that is nearly full.
        let load_factor = load_factor.clamp(0.01, 0.95);
        let needed = (max_keys as f64 / load_factor.min(0.75)) as usize;
        let size = (bytes / size_of::<Slot>()).min(needed.saturating_add(2)).max(2);
        let room = ((size as f64 * load_factor) as usize).max(1);
        Self { slots: vec![0; size], room, first: None, hashers: Default::default() }
    }

    /// Takes offsets in rising order. Says whether there was room.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let Ok(distance) = u32::try_from(offset - *self.first.get_or_insert(offset) + 1) else {
            return false;
        };
        let (hash, place) = self.find(key);
        if self.slots[place] == 0 {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        self.slots[place] = hash << 32 | Slot::from(distance);
        true
    }

    pub fn latest(&self, key: &[u8]) -> Option<Offset> {
        let first = self.first?;
        let distance = self.slots[self.find(key).1] as u32;
        Some(first + i64::from(distance.checked_sub(1)?))
    }

    /// The key's hash, and its slot or else the free one where it belongs.
    fn find(&self, key: &[u8]) -> (u128, usize) {
        let [high, low] = self.hashers.each_ref().map(|hasher| u128::from(hasher.hash_one(key)));
        let hash = high << 32 | low >> 32;
        let mut place = ((high * self.slots.len() as u128) >> 64) as usize;
        while self.slots[place] != 0 && self.slots[place] >> 32 != hash {
            place = if place + 1 == self.slots.len() { 0 } else { place + 1 };
        }
        (hash, place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_refuses_new_keys_and_still_follows_known_ones() {
        let mut map = KeyMap::new(160, 0.9, 1000);
        let taken =
            (0..100u8).take_while(|&key| map.insert(&[key], Offset(50) + key.into())).count();
        assert_eq!((taken, size_of_val(&map.slots[..])), (9, 160));
        assert!(map.insert(&[3], Offset(70)));
        assert!(!map.insert(&[3], Offset(1 << 33)));
        let latest = [0, 3, 9].map(|key| map.latest(&[key]));
        assert_eq!(latest, [Some(Offset(50)), Some(Offset(70)), None]);
    }
}
