//! Gives libFuzzer the target that `FUZZ_TARGET` names, with its seeds written to `FUZZ_CORPUS`.
//! Without a name, lists the targets. `run` builds and starts it.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use zurau_wire::fuzzing::Target;

const TARGETS: [&[Target]; 4] = [
    zurau_wire::FUZZ_TARGETS,
    zurau_storage::FUZZ_TARGETS,
    zurau_client::FUZZ_TARGETS,
    zurau_broker::FUZZ_TARGETS,
];

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.into_iter().flatten().for_each(|target| println!("{}", target.name));
        process::exit(0)
    };
    TARGETS
        .into_iter()
        .flatten()
        .find(|target| target.name == name)
        .expect("FUZZ_TARGET names a target")
});

fn write_seeds() {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        let corpus = env::var("FUZZ_CORPUS").expect("FUZZ_CORPUS names a directory");
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |data: &[u8]| {
    (TARGET.run)(data);
});
