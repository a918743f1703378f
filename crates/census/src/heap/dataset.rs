//! Sizes the plain Python containers in a loader worker's dataset, by sampling. Reading them from Python
//! is what copies their pages, so this writes no reference count of theirs.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use vramscope_wire::census::{Container, Path, Root};

use super::naming;
use crate::inert::{Builtin, Call, Object};

const MOST_OBJECTS: usize = 2000;
const DEEPEST: usize = 8;
const SAMPLE: usize = 32;
/// Anything shorter is looked into, since it may be a list of datasets.
const LONG: u64 = 64;
const WORTH_REPORTING: u64 = 1 << 20;

pub fn containers(calls: &[Call]) -> Vec<Container> {
    let worker_loop = calls.iter().rfind(|call| call.is_worker_loop());
    let Some((call, dataset)) = worker_loop.and_then(|call| Some((call, call.local("dataset")?))) else {
        return Vec::new();
    };
    let root =
        Root::Local { name: "dataset".into(), function: call.function.clone(), file: call.file.clone() };
    let (mut found, mut seen, mut queue) =
        (Vec::new(), FxHashSet::default(), VecDeque::from([vec![dataset]]));
    while let Some(chain) = queue.pop_front() {
        let object = chain[chain.len() - 1];
        if let Some(length) = object.length().map(|length| length.items).filter(|&length| length >= LONG) {
            let bytes = size(object, 4);
            let path = || Path {
                root: root.clone(),
                steps: naming::steps_along(&chain).into_iter().map(|(step, _)| step).collect(),
            };
            found.extend((bytes >= WORTH_REPORTING && object.pause.has_time()).then(|| Container {
                path: path(),
                class: object.class().name(),
                length,
                bytes,
            }));
        } else if chain.len() < DEEPEST {
            object.referents(|referent| {
                if is_data(referent) && seen.insert(referent) {
                    queue.push_back([&chain[..], &[referent]].concat());
                }
                seen.len() < MOST_OBJECTS
            });
        }
    }
    found
}

fn is_data(object: Object) -> bool {
    object.is_container()
        && !object.is_class()
        && !object.is_module()
        && object.builtin() != Some(Builtin::Function)
}

/// Roughly what CPython takes for an object and what is in it. A tensor's or an array's data is not in it.
fn size(object: Object, depth: u32) -> u64 {
    if let Some(length) = object.text_length() {
        return 48 + length as u64;
    }
    if !is_data(object) || depth == 0 {
        return 32;
    }
    let mut sample = Vec::new();
    object.referents(|referent| {
        sample.push(referent);
        sample.len() < SAMPLE >> (4 - depth)
    });
    // The same object over and over, such as a label, takes no more room than its slot.
    let distinct: FxHashSet<Object> =
        sample.iter().copied().filter(|item| item.references() < 1000 && !item.is_class()).collect();
    let sampled: u64 = distinct.into_iter().map(|item| size(item, depth - 1)).sum();
    let count = object.length().map_or(sample.len() as u64, |length| length.items);
    64 + count * if object.is_dict() { 40 } else { 8 } + sampled * count / sample.len().max(1) as u64
}
