//! The table of fuzz targets, which `make fuzz` gives to libFuzzer and the tests run briefly.
//!
//! A target panics if a property does not hold, and gives `None` if its parser refused the input.

use crate::{client, config, group, log, protocol, record, security, transaction};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> Option<()>,
    /// Inputs that the parser accepts, from which mutation starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($($module:ident)::+: $name:ident, $seeds:ident;)*) => {
        pub const TARGETS: &[Target] = &[$(Target {
            name: stringify!($name),
            run: $($module)::+::fuzz::$name,
            seeds: $($module)::+::fuzz::$seeds,
        }),*];

        #[cfg(test)]
        mod tests {
            $(#[test]
            fn $name() {
                super::try_briefly(stringify!($name));
            })*
        }
    };
}

targets! {
    protocol: messages, message_seeds;
    record: batches, batch_seeds;
    record: codecs, codec_seeds;
    log: indexes, index_seeds;
    log: snapshots, snapshot_seeds;
    log: checkpoints, checkpoint_seeds;
    log: segments, segment_seeds;
    group: offset_records, offset_record_seeds;
    transaction: transaction_records, transaction_record_seeds;
    client::consumer: consumer_protocol, consumer_protocol_seeds;
    security: jaas, jaas_seeds;
    security: sasl, sasl_seeds;
    security: principal_rules, principal_rule_seeds;
    config: settings, setting_seeds;
}

#[cfg(test)]
fn try_briefly(name: &str) {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
    for seed in &seeds {
        assert!((target.run)(seed).is_some(), "refused the seed {}", seed.escape_ascii());
    }
    for _ in 0..300 {
        let mut input = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=input.len());
            let end = input.len().min(start + random.usize(..5));
            let added = if random.bool() { end - start } else { random.usize(..5) };
            let byte = [0, 1, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..6)];
            input.splice(start..end, vec![byte; added]);
        }
        let outcome = std::panic::catch_unwind(|| (target.run)(&input));
        assert!(outcome.is_ok(), "failed on {}", input.escape_ascii());
    }
}
