//! The parts of libraries that a stack passes through.

use vramscope_ledger::{Code, Stack};
use vramscope_libraries::{Purpose, Purposes};

#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub all: Purposes,
    /// Those of the frame that made the call.
    pub innermost: Purposes,
    pub ends_in_users_code: bool,
}

impl Route {
    pub fn of(code: &Code, stack: Stack) -> Route {
        let innermost = code.places(stack).next().map(|place| place.class);
        Route {
            all: code.places(stack).map(|place| place.class.purposes).collect(),
            innermost: innermost.map(|class| class.purposes).unwrap_or_default(),
            ends_in_users_code: innermost.is_some_and(|class| class.is_users()),
        }
    }

    pub fn passes(self, purpose: Purpose) -> bool {
        self.all.has(purpose)
    }

    pub fn ends_in(self, purpose: Purpose) -> bool {
        self.innermost.has(purpose)
    }
}
