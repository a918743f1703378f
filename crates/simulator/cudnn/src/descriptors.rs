//! The descriptors of cuDNN's older interface, which norms, RNNs and losses use.

use vramscope_sim_machine::abi::{Array, Out, Status};

use crate::rnn::{Network, Sequences};
use crate::workspace::Tensor;

/// One type serves for every kind, each of which fills its own part.
#[derive(Default)]
pub struct Descriptor {
    pub tensor: Tensor,
    pub network: Network,
    pub sequences: Sequences,
    pub drops_out: bool,
}

macro_rules! export_lifetimes {
    ($($create:ident $destroy:ident),+ $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $create(descriptor: Out<Box<Descriptor>>) -> Status {
            descriptor.give(Box::default())
        }

        #[unsafe(no_mangle)]
        extern "C" fn $destroy(_descriptor: Option<Box<Descriptor>>) -> Status {
            Ok(())
        }
    )+};
}

export_lifetimes! {
    cudnnCreateActivationDescriptor cudnnDestroyActivationDescriptor,
    cudnnCreateCTCLossDescriptor cudnnDestroyCTCLossDescriptor,
    cudnnCreateDropoutDescriptor cudnnDestroyDropoutDescriptor,
    cudnnCreateFilterDescriptor cudnnDestroyFilterDescriptor,
    cudnnCreateRNNDataDescriptor cudnnDestroyRNNDataDescriptor,
    cudnnCreateRNNDescriptor cudnnDestroyRNNDescriptor,
    cudnnCreateSpatialTransformerDescriptor cudnnDestroySpatialTransformerDescriptor,
    cudnnCreateTensorDescriptor cudnnDestroyTensorDescriptor,
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensorNdDescriptor(
    descriptor: &mut Descriptor,
    data_type: i32,
    rank: u32,
    dimensions: Array<i32>,
    strides: Array<i32>,
) -> Status {
    let read = |array: Array<i32>| array.read(rank as usize).into_iter().map(|item| item as usize).collect();
    descriptor.tensor = Tensor { data_type, dimensions: read(dimensions), strides: read(strides) };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetTensorNdDescriptor(
    descriptor: &Descriptor,
    room: u32,
    data_type: Out<i32>,
    rank: Out<i32>,
    dimensions: Array<i32>,
    strides: Array<i32>,
) -> Status {
    let tensor = &descriptor.tensor;
    let narrow =
        |items: &[usize]| items.iter().take(room as usize).map(|&item| item as i32).collect::<Vec<_>>();
    dimensions.write(0, &narrow(&tensor.dimensions));
    strides.write(0, &narrow(&tensor.strides));
    data_type.give(tensor.data_type)?;
    rank.give(tensor.dimensions.len() as i32)
}

vramscope_sim_machine::export_alike! { Ok(()) => cudnnSetFilterNdDescriptor }

#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutGetStatesSize(_handle: usize, size: Out<usize>) -> Status {
    size.give(1 << 20)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetDropoutDescriptor(descriptor: &mut Descriptor, _handle: usize, rate: f32) -> Status {
    descriptor.drops_out = rate > 0.0;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRestoreDropoutDescriptor(descriptor: &mut Descriptor, handle: usize, rate: f32) -> Status {
    cudnnSetDropoutDescriptor(descriptor, handle, rate)
}
