//! The user's files, together with the flow of values through them.

use std::rc::Rc;

use self_cell::self_cell;
use vramscope_source::Source;
use vramscope_source::flow::Flow;

pub struct File {
    pub module_names: Vec<String>,
    pub is_package: bool,
    pub source: Rc<Source>,
}

type Analysis<'a> = Option<Flow<'a>>;

self_cell!(
    pub struct Program {
        owner: Vec<File>,
        #[covariant]
        dependent: Analysis,
    }
);
