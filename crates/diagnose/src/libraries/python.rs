//! The standard library.

use super::table::{Cure, Known, Sign};

pub const HOLDERS: &[Known] = &[
    Known {
        signs: &[Sign::Inside("itertools.cycle")],
        cure: Some(Cure {
            fix: "itertools.cycle keeps every item of its first pass in order to replay it. Loop instead: \
                  `while True: yield from loader`",
            calls: &["cycle"],
            ..Cure::PLAIN
        }),
    },
    Known {
        signs: &[Sign::Inside("itertools._tee")],
        cure: Some(Cure {
            fix: "itertools.tee keeps every item until all of its iterators have passed it: advance them together, or \
                  drop the unused one",
            calls: &["tee"],
            ..Cure::PLAIN
        }),
    },
    Known {
        signs: &[Sign::Inside("_lru_cache")],
        cure: Some(Cure {
            fix: "functools' cache keeps every argument and result, and tensors are keyed by identity: give it a small \
                  maxsize, or remove it",
            calls: &["lru_cache"],
            ..Cure::PLAIN
        }),
    },
    Known {
        signs: &[Sign::Attribute("Queue", "queue")],
        cure: Some(Cure {
            fix: "{name} is filled faster than it is read: give it a maxsize, and see that its consumer runs",
            ..Cure::PLAIN
        }),
    },
];
