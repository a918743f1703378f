//! cuDNN's graph interface, which convolutions and attention use.
//!
//! A descriptor is a bag of attributes. Every graph is accepted, and is looked at only for its workspace.

use std::collections::BTreeMap;
use std::sync::Arc;

use vramscope_sim_machine::abi::{Array, Out, Status};

use crate::workspace::{Convolution, Pass, Tensor, attention_backward};

// `cudnnBackendAttributeType_t`
const INT64: i32 = 3;
const DATA_TYPE: i32 = 1;
const DESCRIPTOR: i32 = 15;
const INT32: i32 = 23;
const CHARACTER: i32 = 24;

// `cudnnBackendAttributeName_t`
const CONVOLUTION_STRIDES: i32 = 103;
const HEURISTIC_GRAPH: i32 = 201;
const HEURISTIC_RESULTS: i32 = 202;
const CONFIG_ENGINE: i32 = 300;
const CONFIG_WORKSPACE: i32 = 303;
const CONFIG_SHARED_MEMORY: i32 = 304;
const PLAN_CONFIG: i32 = 401;
const PLAN_WORKSPACE: i32 = 402;
const GRAPH_OPERATIONS: i32 = 801;
const GRAPH_ENGINE_COUNT: i32 = 802;
const TENSOR_TYPE: i32 = 901;
const TENSOR_DIMENSIONS: i32 = 902;
const TENSOR_STRIDES: i32 = 903;
const ENGINE_GRAPH: i32 = 1300;
const ENGINE_INDEX: i32 = 1301;
const MATMUL_A: i32 = 1520;
const MATMUL_B: i32 = 1521;
/// The settings, and the input, filter and output of each pass.
const CONVOLUTIONS: [(Pass, i32, [i32; 3]); 3] = [
    (Pass::Forward, 702, [704, 703, 705]),
    (Pass::InputGradient, 708, [710, 709, 711]),
    (Pass::FilterGradient, 714, [716, 715, 717]),
];

/// The heuristics' choice, a slow engine that needs no workspace, and two that `cudnn.benchmark` tries if
/// there is room: the largest of the others, and an FFT.
const ENGINES: i64 = 4;

#[derive(Clone, Default)]
struct Bag {
    numbers: BTreeMap<i32, Vec<i64>>,
    /// Copies, since the caller may destroy a descriptor once it has been used.
    parts: BTreeMap<i32, Vec<Arc<Bag>>>,
}

impl Bag {
    fn part(&self, name: i32) -> Option<&Bag> {
        Some(self.parts.get(&name)?.first()?)
    }

    fn number(&self, name: i32) -> Option<i64> {
        self.numbers.get(&name)?.first().copied()
    }

    fn tensor(&self, name: i32) -> Option<Tensor> {
        let tensor = self.part(name)?;
        let list = |name| Some(tensor.numbers.get(&name)?.iter().map(|&item| item as usize).collect());
        let data_type = tensor.number(TENSOR_TYPE)? as i32;
        Some(Tensor { data_type, dimensions: list(TENSOR_DIMENSIONS)?, strides: list(TENSOR_STRIDES)? })
    }

    /// Of an engine's configuration.
    fn workspace(&self) -> Option<usize> {
        let engine = self.part(CONFIG_ENGINE)?;
        let operations = engine.part(ENGINE_GRAPH)?.parts.get(&GRAPH_OPERATIONS)?;
        // Attention has two products going forward, and five going back, of which the first is Q by K.
        let products: Vec<_> = operations
            .iter()
            .filter_map(|operation| operation.tensor(MATMUL_A).zip(operation.tensor(MATMUL_B)))
            .collect();
        if let [(queries, keys), _, _, ..] = products.as_slice() {
            return Some(attention_backward(queries, keys));
        }
        let (pass, convolution) = operations.iter().find_map(|operation| {
            CONVOLUTIONS.into_iter().find_map(|(pass, settings, names)| {
                let [input, filter, output] = names.map(|name| operation.tensor(name));
                let stride =
                    *operation.part(settings)?.numbers.get(&CONVOLUTION_STRIDES)?.iter().max()? as usize;
                Some((pass, Convolution { input: input?, filter: filter?, output: output?, stride }))
            })
        })?;
        Some(match engine.number(ENGINE_INDEX)? {
            0 => convolution.workspace(pass),
            1 => 0,
            2 => convolution.largest_workspace(pass),
            _ => convolution.fft_workspace(pass),
        })
    }
}

fn configuration(graph: &[Arc<Bag>], index: i64) -> Bag {
    let engine =
        Bag { numbers: [(ENGINE_INDEX, vec![index])].into(), parts: [(ENGINE_GRAPH, graph.into())].into() };
    Bag { parts: [(CONFIG_ENGINE, vec![engine.into()])].into(), ..Bag::default() }
}

/// An attribute's items, whose type comes in another argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Items(usize);

impl Items {
    fn of<T>(self) -> Array<T> {
        // SAFETY: both types are the caller's pointer, and it has said which type the items have.
        unsafe { std::mem::transmute(self) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(_kind: i32, descriptor: Out<Box<Bag>>) -> Status {
    descriptor.give(Box::default())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendDestroyDescriptor(_descriptor: Option<Box<Bag>>) -> Status {
    Ok(())
}

vramscope_sim_machine::export_alike! { Ok(()) => cudnnBackendFinalize }

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendSetAttribute(
    bag: &mut Bag,
    name: i32,
    kind: i32,
    count: usize,
    items: Items,
) -> Status {
    match kind {
        INT64 => drop(bag.numbers.insert(name, items.of().read(count))),
        DATA_TYPE => {
            drop(bag.numbers.insert(name, items.of::<i32>().read(count).into_iter().map(i64::from).collect()))
        }
        DESCRIPTOR => {
            let parts = items.of::<Option<&Bag>>().read(count).into_iter().flatten();
            bag.parts.insert(name, parts.cloned().map(Arc::new).collect());
        }
        _ => {}
    }
    Ok(())
}

/// What was never set and is not modelled, such as knobs and notes, has no items.
#[unsafe(no_mangle)]
extern "C" fn cudnnBackendGetAttribute(
    bag: &Bag,
    name: i32,
    kind: i32,
    room: usize,
    count: Out<usize>,
    items: Items,
) -> Status {
    match kind {
        INT64 => {
            let numbers = match name {
                CONFIG_WORKSPACE => vec![bag.workspace().unwrap_or(0) as i64],
                PLAN_WORKSPACE => vec![bag.part(PLAN_CONFIG).and_then(Bag::workspace).unwrap_or(0) as i64],
                GRAPH_ENGINE_COUNT => vec![ENGINES],
                _ => bag.numbers.get(&name).cloned().unwrap_or_default(),
            };
            items.of().write(0, &numbers[..numbers.len().min(room)]);
            count.give(numbers.len())
        }
        DESCRIPTOR => {
            let parts: Vec<Bag> = match bag.parts.get(&HEURISTIC_GRAPH).filter(|_| name == HEURISTIC_RESULTS)
            {
                Some(graph) => (0..ENGINES).map(|index| configuration(graph, index)).collect(),
                None => bag.parts.get(&name).into_iter().flatten().map(|part| Bag::clone(part)).collect(),
            };
            count.give(if room == 0 { parts.len() } else { parts.len().min(room) })?;
            for (place, part) in items.of::<*mut Bag>().read(room).into_iter().zip(parts) {
                // SAFETY: the caller passes descriptors that it has created, for these to fill.
                unsafe { *place = part };
            }
            Ok(())
        }
        INT32 if name == CONFIG_SHARED_MEMORY => {
            items.of().write(0, &[0_i32][..room.min(1)]);
            count.give(1)
        }
        CHARACTER => {
            let empty_json = b"{}\0";
            items.of().write(0, &empty_json[..empty_json.len().min(room)]);
            count.give(empty_json.len())
        }
        _ => count.give(0),
    }
}
