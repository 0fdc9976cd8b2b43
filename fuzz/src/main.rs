//! Has libFuzzer drive the target that `HETR_FUZZ_TARGET` names. Without one, it writes each
//! target's seeds to a folder of its name.
#![no_main]

use std::sync::LazyLock;
use std::{env, fs, process};

use hetr_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("HETR_FUZZ_TARGET") else {
        for target in TARGETS {
            fs::create_dir_all(target.name).unwrap();
            for (number, seed) in (target.seeds)().iter().enumerate() {
                fs::write(format!("{}/seed-{number}", target.name), seed).unwrap();
            }
        }
        process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).expect("there is such a target")
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});
