//! The standard library.

use crate::{Container, Cure, CureEdit, Layer, Library, Purpose, Sign};

pub static LIBRARY: Library = Library {
    name: "Python",
    layer: Layer::System,
    generates: |file| file.starts_with("<frozen") || file == "<string>",
    frames: &[
        ("copy.py", "deepcopy", Purpose::Build),
        ("threading.py", "", Purpose::Thread),
        ("multiprocessing/queues.py", "", Purpose::Queue),
        ("multiprocessing/pool.py", "worker", Purpose::ReceivesTask),
        ("concurrent/futures/process.py", "_process_worker", Purpose::ReceivesTask),
        ("multiprocessing/spawn.py", "_main", Purpose::ReceivesTask),
        ("multiprocessing/spawn.py", "_main", Purpose::Spawned),
        ("multiprocessing/process.py", "_bootstrap", Purpose::RunsTarget),
    ],
    containers: CONTAINERS,
    plain_classes: "object NoneType ellipsis bool int float complex str bytes bytearray range slice list tuple dict set \
                    frozenset collections.deque collections.OrderedDict collections.defaultdict types.SimpleNamespace \
                    function method builtin_function_or_method method_descriptor cell code module functools.partial \
                    datetime.date datetime.datetime datetime.timedelta re.Pattern",
    ..Library::EMPTY
};

const CONTAINERS: &[Container] = &[
    Container {
        signs: &[Sign::Inside("itertools.cycle")],
        cure: Some(Cure {
            fix: "itertools.cycle keeps every item of its first pass in order to replay it. Loop instead: \
                  `while True: yield from loader`",
            calls: &["cycle"],
            ..Cure::PLAIN
        }),
    },
    Container {
        signs: &[Sign::Inside("itertools._tee")],
        cure: Some(Cure {
            fix: "itertools.tee keeps every item until all of its iterators have passed it: advance them together, or \
                  drop the unused one",
            calls: &["tee"],
            ..Cure::PLAIN
        }),
    },
    Container {
        signs: &[Sign::Inside("_lru_cache")],
        cure: Some(Cure {
            fix: "functools' cache keeps every argument and result, and tensors are keyed by identity: give it a small \
                  maxsize, or remove it",
            calls: &["lru_cache"],
            ..Cure::PLAIN
        }),
    },
    Container {
        signs: &[Sign::Attribute("Queue", "queue"), Sign::Attribute("Queue", UNSENT_MESSAGES)],
        cure: Some(Cure {
            fix: "{name} is filled faster than it is read: give it a small maxsize, and see that its consumer \
                  runs",
            edit: Some(CureEdit::BoundQueue),
            ..Cure::PLAIN
        }),
    },
];

/// The attribute in which a queue of multiprocessing's keeps what it has not yet written to its pipe.
pub const UNSENT_MESSAGES: &str = "_buffer";
/// The attribute in which a log record keeps an exception.
pub const LOGGED_EXCEPTION: &str = "exc_info";
