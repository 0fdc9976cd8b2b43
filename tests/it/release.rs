//! The Rust programs in the manual of release 0.1.0, which must build and give the same answers.
//!
//! `fixtures/release` has them with their hidden lines, and has what they printed when they were
//! built against that release. Most check their own answers too. Never change either.

use std::process::{Command, ExitCode, Termination};

use crate::common::rerun;

/// What stands before and after a program's output, among that of the test harness.
const MARK: &str = "\n--------\n";

/// Runs `main` in a process of its own, since it may change the working folder or join a job.
/// `expected` is what it prints, and the relative tolerance of the number that ends a line.
fn check<T: Termination>(main: fn() -> T, expected: Option<(&str, f64)>) {
    if std::env::var_os("HETR_TEST_IS_CHILD").is_some() {
        print!("{MARK}");
        assert_eq!(main().report(), ExitCode::SUCCESS);
        return print!("{MARK}");
    }
    let [printed, _] = rerun(Command::new("env").env("HETR_TEST_IS_CHILD", "1"));
    let printed = printed.split(MARK).nth(1).unwrap();
    let Some((expected, tolerance)) = expected else { return };
    let number = |line: &str| {
        let (words, number) = line.rsplit_once(' ').unwrap_or(("", line));
        Some((words.to_owned(), number.parse::<f64>().ok()?))
    };
    let agree = |(line, expected): (&str, &str)| match (number(line), number(expected)) {
        (Some((words, got)), Some((same, wanted))) => {
            words == same && (got - wanted).abs() <= tolerance * wanted.abs()
        }
        _ => line == expected,
    };
    assert_eq!(printed.lines().count(), expected.lines().count(), "{printed}");
    assert!(printed.lines().zip(expected.lines()).all(agree), "{printed}is not\n{expected}");
}

macro_rules! programs {
    ($($name:ident $(prints within $tolerance:literal)? $({ $($item:item)* })?,)*) => {$(
        #[allow(unused_variables)]
        mod $name {
            include!(concat!("fixtures/release/", stringify!($name), ".rs"));
            $($($item)*)?

            #[test]
            fn gives_the_same_answers() {
                let expected = [$((
                    include_str!(concat!("fixtures/release/", stringify!($name), ".txt")),
                    $tolerance,
                ))?];
                super::check(main, expected.first().copied());
            }
        }
    )*};
}

// `placement` prints a plan, whose wording is not promised.
programs! {
    checkpoints,
    collectives_1,
    collectives_2,
    communication,
    data_1,
    data_2,
    federated_1,
    federated_2,
    getting_started prints within 5e-3 {
        impl Arguments {
            /// In place of clap's, which would read the arguments of the test harness.
            fn parse() -> Self {
                Self::parse_from(["program"])
            }
        }
    },
    graphs prints within 1e-5,
    kvstore_1,
    kvstore_2,
    kvstore_3,
    language prints within 1e-4,
    launchers,
    onnx,
    placement,
    readme prints within 1e-5,
    training,
}
