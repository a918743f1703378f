//! Says what a reference is called.

use vramscope_libraries::torch::CHILDREN;
use vramscope_wire::census::Step;

use crate::inert::{Builtin, Object};

/// A dict with more keys than this is a collection, not a record.
const MOST_KEYS: u64 = 32;

/// The step from `parent` to `child`, or `None` where the reference is only plumbing, as from an object to
/// its `__dict__`. `above` is the object before `parent`.
pub fn step<'s>(above: Option<Object<'s>>, parent: Object<'s>, child: Object<'s>) -> Option<Step> {
    let class = parent.class().name();
    let function = above.filter(|above| above.builtin() == Some(Builtin::Function));
    let local = || parent.variable_for(child).map(|(function, name)| Step::Local { name, function });
    match parent.builtin() {
        // A traceback may be kept without its exception, as in `sys.exc_info()`.
        Some(Builtin::Traceback) => Some(Step::Traceback { exception: "an exception".into() }),
        Some(Builtin::Cell | Builtin::Function) => None,
        Some(Builtin::Method) => Some(in_method(parent, child)),
        Some(Builtin::Frame) => local(),
        Some(Builtin::Generator) if child.builtin() == Some(Builtin::Frame) => None,
        Some(Builtin::Generator) => local().or(Some(Step::Inside { class })),
        // An instance refers to its class, whose attributes it shares.
        None if child == parent.class() || parent.namespace() == Some(child) => None,
        None if parent.is_dict() => Some(in_dict(above, parent, child)),
        None if parent.is_tuple() && function.is_some() => in_function(function?, parent, child),
        None if parent.array_base().is_some() => Some(Step::Attribute { name: "base".into(), class }),
        None if parent.is_exception() && child.builtin() == Some(Builtin::Traceback) => {
            Some(Step::Traceback { exception: class })
        }
        None if parent.length().is_some() => Some(Step::Item { container: class }),
        None => Some(match key_of(parent.attributes(), child).or_else(|| parent.slot_of(child)) {
            Some(name) => Step::Attribute { name, class },
            None => Step::Inside { class },
        }),
    }
}

fn key_of<'s>(
    mut entries: impl Iterator<Item = (Object<'s>, Object<'s>)>,
    value: Object<'s>,
) -> Option<String> {
    entries.find(|&(_, found)| found == value)?.0.text()
}

fn in_dict<'s>(owner: Option<Object<'s>>, dict: Object<'s>, child: Object<'s>) -> Step {
    let owner = owner.filter(|owner| owner.namespace() == Some(dict));
    if let Some((owner, name)) = owner.and_then(|owner| Some((owner, key_of(dict.entries(), child)?))) {
        return Step::Attribute {
            name,
            class: if owner.is_class() { owner.name() } else { owner.class().name() },
        };
    }
    // A numbered key names one of many, except for a child of `nn.Sequential`.
    let is_layer = child.class().is_heap_class() && child.attribute(CHILDREN).is_some();
    let is_record = dict.length().is_some_and(|length| length.items <= MOST_KEYS);
    let key = (is_record || is_layer).then(|| key_of(dict.entries(), child)).flatten();
    match key.filter(|key| {
        key.len() <= 40 && (is_layer || !key.contains(|c: char| c.is_ascii_digit() || c == '/'))
    }) {
        Some(key) => Step::Key(key),
        None => Step::Item { container: dict.class().name() },
    }
}

/// `tuple` is the function's closure, or its default arguments. Either lines up with the end of its variables.
fn in_function<'s>(function: Object<'s>, tuple: Object<'s>, child: Object<'s>) -> Option<Step> {
    let (code, position) = (function.function()?, tuple.items().position(|item| item == child)?);
    let end = if function.closure() == Some(tuple) { code.variables().count() } else { code.arguments() };
    let index = (end + position).checked_sub(tuple.length()?.items as usize)?;
    Some(Step::Closure {
        variable: code.variables().nth(index)?.text()?,
        function: code.name(),
        file: code.file(),
        line: code.first_line(),
    })
}

fn in_method(method: Object, child: Object) -> Step {
    match method.function().filter(|_| child.builtin() != Some(Builtin::Function)) {
        Some(function) => Step::Method { name: function.name(), class: child.class().name() },
        None => Step::Inside { class: "a method".into() },
    }
}

/// Each link of a traceback's chain is a reference, and all of them are one step.
pub fn continues_traceback(last: Option<&Step>, step: &Step) -> bool {
    matches!((last, step), (Some(Step::Traceback { .. }), Step::Traceback { .. }))
}

/// The steps along a chain of objects, each of which refers to the next, with the object that each leaves.
pub fn steps_along<'s>(chain: &[Object<'s>]) -> Vec<(Step, Object<'s>)> {
    let above = |index: usize| index.checked_sub(1).map(|at| chain[at]);
    let mut steps: Vec<_> = (0..chain.len().saturating_sub(1))
        .filter_map(|index| Some((step(above(index), chain[index], chain[index + 1])?, chain[index])))
        .collect();
    steps.dedup_by(|(later, _), (earlier, _)| continues_traceback(Some(earlier), later));
    steps
}
