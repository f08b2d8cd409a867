//! The difference between two JSON values. The page applies it in `core/patch.js`.
//!
//! | Patch | Means |
//! |---|---|
//! | `[value]` | This value instead. |
//! | `[count, items]` | The list without its first `count` items, and with these at its end. |
//! | `{key: patch}` | These fields of an object, or places of a list, change. `0` removes a field. |
//!
//! JSON Patch has no short form for the second, which is how logs and charts move on.

use serde_json::{Map, Value, json};

pub fn whole(value: &Value) -> Value {
    Value::Array(vec![value.clone()])
}

/// `None` if the two are equal.
pub fn between(old: &Value, new: &Value) -> Option<Value> {
    (old != new).then(|| match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let removed = old.keys().filter(|&key| !new.contains_key(key));
            let changed = new.iter().filter_map(|(key, value)| {
                let known = old.get(key);
                Some((key, known.map_or_else(|| Some(whole(value)), |old| between(old, value))?))
            });
            let fields = removed.map(|key| (key, json!(0))).chain(changed);
            fields.map(|(key, patch)| (key.clone(), patch)).collect()
        }
        (Value::Array(before), Value::Array(after)) => {
            if let Some(count) = (0..before.len()).find(|&at| after.starts_with(&before[at..])) {
                json!([count, after[before.len() - count..]])
            } else if before.len() == after.len() {
                let places = before.iter().zip(after).enumerate();
                let changed = places
                    .filter_map(|(at, (old, new))| Some((at.to_string(), between(old, new)?)));
                Value::Object(changed.collect::<Map<_, _>>())
            } else {
                whole(new)
            }
        }
        _ => whole(new),
    })
}

/// Panics unless the patch was made for this value.
pub fn apply(value: &mut Value, patch: Value) {
    match (value, patch) {
        (value, Value::Array(mut parts)) if parts.len() == 1 => *value = parts.remove(0),
        (Value::Array(items), patch @ Value::Array(_)) => {
            let (count, added): (usize, Vec<Value>) =
                serde_json::from_value(patch).expect("a list's patch is a count and items");
            items.drain(..count);
            items.extend(added);
        }
        (Value::Array(items), Value::Object(places)) => {
            for (at, patch) in places {
                apply(&mut items[at.parse::<usize>().expect("a list has numbered places")], patch);
            }
        }
        (Value::Object(fields), Value::Object(patches)) => {
            for (key, patch) in patches {
                if patch == 0 {
                    fields.shift_remove(&key);
                } else {
                    apply(fields.entry(key).or_insert(Value::Null), patch);
                }
            }
        }
        (value, patch) => unreachable!("{patch} was not made for {value}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_value(dice: &mut fastrand::Rng, depth: u8) -> Value {
        match dice.u8(..if depth == 0 { 2 } else { 6 }) {
            0 => Value::Null,
            1 => json!(dice.u8(..2)),
            2 | 3 => (0..dice.u8(..4)).map(|_| any_value(dice, depth - 1)).collect(),
            _ => (0..dice.u8(..4))
                .map(|_| (dice.u8(..3).to_string(), any_value(dice, depth - 1)))
                .collect(),
        }
    }

    #[test]
    fn a_patch_turns_any_value_into_any_other() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (mut value, new) = (any_value(&mut dice, 3), any_value(&mut dice, 3));
            if let Some(patch) = between(&value, &new) {
                apply(&mut value, patch);
            }
            assert_eq!(value, new);
        }
    }

    #[test]
    fn a_window_that_moves_on_costs_only_what_is_new() {
        let (old, new) = (json!({"a": [1, 2, 3], "b": 7}), json!({"a": [2, 3, 4], "b": 7}));
        assert_eq!(between(&old, &new), Some(json!({"a": [1, [4]]})));
    }
}
