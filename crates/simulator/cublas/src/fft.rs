//! cuFFT. PyTorch gives each plan its scratch memory, so only that size matters.

use vramscope_sim_machine::abi::{Array, Code, Out, Status, code};
use vramscope_sim_machine::{export_alike, library};

const INTERNAL_ERROR: Code = code(5);

#[unsafe(no_mangle)]
extern "C" fn cufftCreate(plan: Out<i32>) -> Status {
    library::bind().or(Err(INTERNAL_ERROR))?;
    plan.give(1)
}

export_alike! { Ok(()) => cufftDestroy, cufftSetAutoAllocation, cufftSetStream, cufftSetWorkArea, cufftXtExec }

#[unsafe(no_mangle)]
extern "C" fn cufftXtMakePlanMany(
    _plan: i32,
    rank: u32,
    lengths: Array<usize>,
    _input_shape: usize,
    _input_stride: usize,
    _input_distance: usize,
    input_type: i32,
    _output_shape: usize,
    _output_stride: usize,
    _output_distance: usize,
    output_type: i32,
    batch: usize,
    size: Out<usize>,
) -> Status {
    // In `cudaDataType`, 0 to 2 are float, double and half, and 4 to 6 are their complex forms.
    let complex_bytes = [8, 16, 4].get(input_type as usize % 4).unwrap_or(&4);
    let (lengths, is_real) = (lengths.read(rank as usize), input_type != output_type);
    let signal = batch * lengths.iter().product::<usize>() * complex_bytes;
    size.give((signal as f64 * copies(&lengths, is_real)) as usize)
}

/// The workspace, in copies of the signal as complex numbers.
fn copies(lengths: &[usize], is_real: bool) -> f64 {
    let along = |length: usize, is_halved: bool| {
        let factor = largest_prime_factor(length);
        let one_copy = if is_real { 0.5 } else { 1.0 };
        match () {
            // Bluestein's algorithm convolves with a chirp of twice the length.
            () if factor > 127 && length > 2048 => {
                if is_real {
                    2.6
                } else {
                    4.1
                }
            }
            () if is_halved && length % 2 == 1 => 1.0,
            () if factor > 7 && factor < length => one_copy,
            // The transform no longer fits in a multiprocessor's shared memory.
            () if length >> usize::from(is_halved) > 32768 => one_copy,
            () if is_halved && length > 8192 && factor > 2 => one_copy,
            () => 0.0,
        }
    };
    let each = lengths.iter().rev().enumerate().map(|(at, &length)| along(length, is_real && at == 0));
    each.fold(0.0, f64::max)
}

fn largest_prime_factor(mut number: usize) -> usize {
    let mut factor = 2;
    while factor * factor <= number {
        if number.is_multiple_of(factor) {
            number /= factor;
        } else {
            factor += 1;
        }
    }
    number
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workspaces_are_those_measured_on_an_h100() {
        let cases: [(&[usize], f64, f64); 8] = [
            (&[400], 0.0, 0.0),
            (&[1021], 1.0, 0.0),
            (&[4099], 2.61, 4.22),
            (&[16000], 0.5, 0.0),
            (&[65536], 0.0, 1.0),
            (&[160_000], 0.5, 1.0),
            (&[85, 85], 1.0, 1.0),
            (&[197, 768], 0.0, 0.0),
        ];
        for (lengths, real, complex) in cases {
            assert!((copies(lengths, true) - real).abs() <= 0.03 * real, "{lengths:?}");
            assert!((copies(lengths, false) - complex).abs() <= 0.03 * complex, "{lengths:?}");
        }
    }
}
