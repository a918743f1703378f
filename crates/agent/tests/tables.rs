//! Runs the unit tests of the modules that need no hook. The agent as a whole cannot be linked into a test.

#![allow(dead_code, reason = "the rest of the agent is not here")]

#[path = "../src/state/memo.rs"]
mod memo;
#[path = "../src/state/repeats.rs"]
mod repeats;
#[path = "../src/state/shapes.rs"]
mod shapes;
