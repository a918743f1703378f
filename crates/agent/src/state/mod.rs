//! What is known of this process. Nothing here knows of the session that holds it, or of the hooks that fill it.

pub mod contexts;
pub mod late;
pub mod level;
pub mod memo;
pub mod nodes;
pub mod operations;
pub mod passes;
pub mod repeats;
pub mod schedule;
pub mod shapes;
pub mod shortcuts;
mod sizes;
pub mod stacks;
pub mod thread;
pub mod totals;
