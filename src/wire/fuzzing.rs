//! Fuzz targets, which `make fuzz` gives to libFuzzer and the tests run briefly.
//!
//! A target panics if a property does not hold, and gives `None` if its parser refused the input.

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> Option<()>,
    /// Inputs that the parser accepts, from which mutation starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Lists a crate's targets as `FUZZ_TARGETS`, and makes a test of each. A target and its seeds are
/// functions in the `fuzz` module of the module that is named.
#[macro_export]
macro_rules! fuzz_targets {
    ($($module:ident: $name:ident, $seeds:ident;)*) => {
        pub const FUZZ_TARGETS: &[$crate::fuzzing::Target] = &[$($crate::fuzzing::Target {
            name: stringify!($name),
            run: $module::fuzz::$name,
            seeds: $module::fuzz::$seeds,
        }),*];

        #[cfg(test)]
        mod fuzz_tests {
            $(#[test]
            fn $name() {
                $crate::fuzzing::try_briefly(super::FUZZ_TARGETS, stringify!($name));
            })*
        }
    };
}

pub fn try_briefly(targets: &[Target], name: &str) {
    let target = targets.iter().find(|target| target.name == name).unwrap();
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
