//! Recurrent networks: where their weights lie, and the scratch memory of a pass.

use vramscope_sim_machine::abi::{Out, Status};

use crate::descriptors::Descriptor;
use crate::workspace::{Tensor, item_size};

// `cudnnRNNMode_t`
const LSTM: i32 = 2;
const GRU: i32 = 3;

#[derive(Default)]
pub struct Network {
    data_type: i32,
    gates: usize,
    directions: usize,
    layers: usize,
    input: usize,
    hidden: usize,
    /// Less than `hidden` in an LSTM with a projection.
    output: usize,
    drops_out: bool,
}

impl Network {
    /// The shapes of one direction of one layer: the input's gates, the state's, then any projection.
    fn matrices(&self, part: usize) -> Vec<[usize; 2]> {
        let input = if part < self.directions { self.input } else { self.output * self.directions };
        let mut shapes =
            [[self.hidden, input], [self.hidden, self.output]].map(|shape| vec![shape; self.gates]).concat();
        shapes.extend((self.output < self.hidden).then_some([self.output, self.hidden]));
        shapes
    }

    /// In items. All the matrices come first, and then all the biases.
    fn matrix_offset(&self, part: usize, matrix: usize) -> usize {
        let before = (0..part)
            .flat_map(|part| self.matrices(part))
            .chain(self.matrices(part).into_iter().take(matrix));
        before.map(|[rows, columns]| rows * columns).sum()
    }

    fn bias_offset(&self, part: usize, matrix: usize) -> usize {
        self.matrix_offset(self.layers * self.directions, 0) + (part * 2 * self.gates + matrix) * self.hidden
    }

    fn weight_bytes(&self) -> usize {
        self.bias_offset(self.layers * self.directions, 0) * item_size(self.data_type)
    }

    /// What the forward pass keeps for the backward pass. This matched every measurement exactly.
    fn reserve(&self, positions: usize) -> usize {
        let kept_per_layer = match self.gates {
            4 => 5,
            3 => 6,
            _ => 1,
        };
        let (items, between) = (positions * self.hidden * self.directions, self.layers.saturating_sub(1));
        let masks = if self.drops_out { between * items / 8 } else { 0 };
        (kept_per_layer * self.layers + between) * items * item_size(self.data_type) + masks
    }

    /// A copy of the weights and of the input, one layer's gates, and buffers that are fitted to measurements.
    fn workspace(&self, positions: usize, batch: usize) -> usize {
        let buffers = match (self.directions, self.hidden) {
            (2, hidden) => (8 * hidden).max(2200),
            (_, ..1024) => 2200,
            (_, hidden) => hidden * (1 + usize::from(self.drops_out)),
        };
        let per_position = self.input + self.directions * self.gates.max(3) * self.hidden + buffers;
        let items = positions * per_position + 20 * self.layers * batch * self.hidden;
        (16 << 20) + self.weight_bytes() + items * item_size(self.data_type)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDescriptor_v8(
    descriptor: &mut Descriptor,
    _algorithm: i32,
    cell: i32,
    _bias: i32,
    is_bidirectional: u32,
    _input_mode: i32,
    data_type: i32,
    _precision: i32,
    _math: i32,
    input: u32,
    hidden: u32,
    projection: u32,
    layers: u32,
    dropout: Option<&Descriptor>,
) -> Status {
    descriptor.network = Network {
        data_type,
        gates: match cell {
            LSTM => 4,
            GRU => 3,
            _ => 1,
        },
        directions: 1 + is_bidirectional as usize,
        layers: layers as usize,
        input: input as usize,
        hidden: hidden as usize,
        output: if projection == 0 { hidden } else { projection } as usize,
        drops_out: dropout.is_some_and(|dropout| dropout.drops_out),
    };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDataDescriptor(
    data: &mut Descriptor,
    _type: i32,
    _layout: i32,
    steps: u32,
    batch: u32,
) -> Status {
    data.tensor.dimensions = vec![steps as usize, batch as usize];
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightSpaceSize(
    _handle: usize,
    descriptor: &Descriptor,
    size: Out<usize>,
) -> Status {
    size.give(descriptor.network.weight_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNTempSpaceSizes(
    _handle: usize,
    descriptor: &Descriptor,
    is_training: i32,
    data: &Descriptor,
    workspace: Out<usize>,
    reserve: Out<usize>,
) -> Status {
    let (network, positions) = (&descriptor.network, data.tensor.items());
    workspace.give(network.workspace(positions, data.tensor.dimension(1)))?;
    reserve.give(if is_training == 0 { 0 } else { network.reserve(positions) })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightParams(
    _handle: usize,
    descriptor: &Descriptor,
    part: u32,
    _size: usize,
    weights: usize,
    index: u32,
    matrix: Option<&mut Descriptor>,
    matrix_address: Out<usize>,
    bias: Option<&mut Descriptor>,
    bias_address: Out<usize>,
) -> Status {
    let (network, part, index) = (&descriptor.network, part as usize, index as usize);
    let &[rows, columns] = network.matrices(part).get(index).ok_or(crate::BAD_PARAMETER)?;
    for (described, columns) in [(matrix, columns), (bias, 1)] {
        if let Some(described) = described {
            let (dimensions, strides) = (vec![1, rows, columns], vec![rows * columns, columns, 1]);
            described.tensor = Tensor { data_type: network.data_type, dimensions, strides };
        }
    }
    let address = |items: usize| weights + items * item_size(network.data_type);
    matrix_address.give(address(network.matrix_offset(part, index)))?;
    bias_address.give(address(network.bias_offset(part, index)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_those_measured_on_an_h100() {
        // Gates, input, hidden, layers, directions, steps and batch; then the workspace and reserve in MiB.
        for ([gates, input, hidden, layers, directions, steps, batch], workspace, reserve) in [
            ([4, 1024, 1024, 3, 1, 128, 64], 319.5, 544),
            ([4, 128, 128, 2, 1, 1000, 256], 2769.0, 1375),
            ([3, 1024, 1024, 3, 1, 128, 512], 1470.0, 5120),
            ([3, 512, 512, 2, 2, 200, 32], 238.75, 325),
            ([1, 1024, 1024, 3, 1, 256, 64], 379.75, 320),
        ] {
            let network =
                Network { gates, input, hidden, output: hidden, layers, directions, ..Network::default() };
            assert_eq!(network.reserve(steps * batch), reserve << 20);
            let error = (network.workspace(steps * batch, batch) >> 20) as f64 / workspace - 1.0;
            assert!(error.abs() < 0.17, "{error} for {workspace}");
        }
    }
}
