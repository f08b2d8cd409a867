//! Rewriting a znode's JSON without dropping the fields that a later Kafka has put there.

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::{Map, Value};

use crate::write::to_json;

/// `ours`, with the fields that only `stored` has and with the higher of the two versions. An item
/// of a list that is unchanged, such as one ACL, keeps its further fields too.
pub(crate) fn keep_unknown_fields(stored: &[u8], ours: Vec<u8>) -> Vec<u8> {
    let parse = serde_json::from_slice::<Map<String, Value>>;
    let (Ok(stored), Ok(mut merged)) = (parse(stored), parse(&ours)) else { return ours };
    for (name, old) in stored {
        match (merged.get_mut(&name), old) {
            (None, old) => drop(merged.insert(name, old)),
            (Some(new), old) if name == "version" && old.as_i64() > new.as_i64() => *new = old,
            (Some(Value::Array(new)), Value::Array(old)) => keep_in_items(old, new),
            _ => {}
        }
    }
    to_json(&merged)
}

fn keep_in_items(stored: Vec<Value>, ours: &mut [Value]) {
    let Some(Value::Object(first)) = ours.first() else { return };
    let names: Vec<String> = first.keys().cloned().collect();
    let known = |item: &Value| to_json(&Vec::from_iter(names.iter().map(|name| item.get(name))));
    let mut stored: HashMap<_, _> = stored.into_iter().map(|item| (known(&item), item)).collect();
    for item in ours {
        if let Some(whole) = stored.remove(&known(item)) {
            *item = whole;
        }
    }
}

/// The state znodes that had unknown fields when they were last read, by path. The controller
/// writes a state without reading it again, under the version that it read earlier.
#[derive(Debug, Default)]
pub(crate) struct UnknownStateFields(Mutex<HashMap<String, Vec<u8>>>);

impl UnknownStateFields {
    pub fn note(&self, path: &str, data: Option<&[u8]>) {
        let mut znodes = self.0.lock().expect("a panic ends the process");
        match data {
            Some(data) => znodes.insert(path.to_owned(), data.to_vec()),
            None => znodes.remove(path),
        };
    }

    pub fn keep(&self, path: &str, ours: Vec<u8>) -> Vec<u8> {
        match self.0.lock().expect("a panic ends the process").get(path) {
            Some(stored) => keep_unknown_fields(stored, ours),
            None => ours,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_fields_stay_and_known_ones_are_replaced() {
        let stored =
            br#"{"version":3,"id":"x","map":{"0":1},"list":[{"a":1,"z":7},{"a":2,"z":8}]}"#;
        let ours = br#"{"version":2,"map":{"1":1},"list":[{"a":2},{"a":3}]}"#;

        let merged = String::from_utf8(keep_unknown_fields(stored, ours.to_vec())).unwrap();

        assert_eq!(
            merged,
            r#"{"version":3,"map":{"1":1},"list":[{"a":2,"z":8},{"a":3}],"id":"x"}"#
        );
    }
}
