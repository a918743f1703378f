//! How much scratch memory each operation asks for.

/// The partial sums of a weight's gradient took up to a few tens of MiB, and about this as a rule.
const PARTIAL_SUMS: usize = 8 << 20;

#[derive(Clone, Default)]
pub struct Tensor {
    /// `cudnnDataType_t`
    pub data_type: i32,
    /// For an image: batch, channels, then its extent. For a filter: outputs, inputs, then its extent.
    pub dimensions: Vec<usize>,
    pub strides: Vec<usize>,
}

pub fn item_size(data_type: i32) -> usize {
    match data_type {
        0 | 4 => 4,
        1 | 10 => 8,
        2 | 9 => 2,
        _ => 1,
    }
}

impl Tensor {
    pub fn dimension(&self, index: usize) -> usize {
        self.dimensions.get(index).copied().unwrap_or(1)
    }

    pub fn items(&self) -> usize {
        self.dimensions.iter().product()
    }

    fn bytes(&self) -> usize {
        self.items() * item_size(self.data_type)
    }

    fn extent(&self) -> usize {
        self.dimensions.iter().skip(2).product()
    }

    fn is_channels_last(&self) -> bool {
        self.strides.get(1) == Some(&1) && self.dimension(1) > 1
    }

    /// The size of a copy that tensor cores can read: channels last, and padded to 16 bytes.
    fn padded_bytes(&self) -> usize {
        self.dimension(0)
            * self.extent()
            * (self.dimension(1) * item_size(self.data_type)).next_multiple_of(16)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    InputGradient,
    FilterGradient,
}

pub struct Convolution {
    pub input: Tensor,
    pub filter: Tensor,
    pub output: Tensor,
}

impl Convolution {
    pub fn copies(&self) -> usize {
        [&self.input, &self.filter, &self.output].into_iter().map(Tensor::padded_bytes).sum()
    }

    /// For the engine that cuDNN's heuristics put first.
    pub fn workspace(&self, pass: Pass) -> usize {
        let Convolution { input, filter, output } = self;
        let is_filter = pass == Pass::FilterGradient;
        let sums = if is_filter { PARTIAL_SUMS.min(64 * filter.bytes()) } else { 0 };
        let is_single = item_size(input.data_type) >= 4;
        let is_grouped = filter.dimension(1) < input.dimension(1);
        if input.is_channels_last() || output.is_channels_last() {
            if is_filter && is_grouped && is_single && filter.dimension(1) > 1 {
                return self.copies() + sums;
            }
            let unaligned =
                [input, output].into_iter().filter(|tensor| tensor.padded_bytes() > tensor.bytes());
            return unaligned.map(Tensor::padded_bytes).sum::<usize>() + sums;
        }
        // This is a matrix product for each image, which needs no change of layout.
        if filter.extent() == 1 && input.extent() == output.extent() && input.extent() % 4 == 0 && !is_grouped
        {
            return if is_filter { self.copies().min(input.dimension(0) * filter.items() * 4) } else { 0 };
        }
        // Padding a first layer's few channels does not pay, unless the filter is large.
        let is_narrow = input.dimension(1) < 4;
        let is_direct = match pass {
            Pass::Forward => filter.extent() <= 27,
            Pass::InputGradient => is_single,
            Pass::FilterGradient => is_single && filter.extent() <= 27,
        };
        if is_narrow && is_direct { 0 } else { self.copies() + sums }
    }
}

/// With grouped heads, the keys' and values' gradients are first made for every head. The other buffers of
/// attention are laid out by code inside PyTorch.
pub fn attention_backward(queries: &Tensor, keys: &Tensor) -> usize {
    let (heads, key_heads) = (queries.dimension(1), keys.dimension(1));
    if heads > key_heads { 2 * keys.bytes() / key_heads * heads } else { 0 }
}

pub fn batch_norm(input: &Tensor) -> usize {
    if input.is_channels_last() { input.items() / 10 } else { 0 }
}

/// `scores` is steps by batch by classes.
pub fn ctc_loss(scores: &Tensor, longest_label: usize) -> usize {
    scores.bytes() + 8 * scores.dimension(0) * scores.dimension(1) * (2 * longest_label + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(data_type: i32, dimensions: [usize; 4]) -> Tensor {
        Tensor { data_type, dimensions: dimensions.into(), strides: Vec::new() }
    }

    #[test]
    fn convolutions_take_what_was_measured_on_an_h100() {
        // The measurements of the three passes are shares of the three tensors' size.
        for (data_type, [inputs, outputs, filter, from, to], shares) in [
            (0, [256, 256, 3, 56, 56], [1.0, 1.0, 1.01]),
            (0, [256, 512, 1, 28, 28], [0.0, 0.0, 0.22]),
            (0, [3, 64, 7, 224, 112], [1.0, 0.0, 1.06]),
            (9, [3, 64, 3, 224, 224], [0.0, 1.07, 1.08]),
            (9, [256, 512, 1, 56, 28], [1.0, 1.0, 1.01]),
        ] {
            let convolution = Convolution {
                input: tensor(data_type, [128, inputs, from, from]),
                filter: tensor(data_type, [outputs, inputs, filter, filter]),
                output: tensor(data_type, [128, outputs, to, to]),
            };
            let size = convolution.input.bytes() + convolution.filter.bytes() + convolution.output.bytes();
            for (pass, share) in
                [Pass::Forward, Pass::InputGradient, Pass::FilterGradient].into_iter().zip(shares)
            {
                let modelled = convolution.workspace(pass) as f64 / size as f64;
                assert!((modelled - share).abs() < 0.06, "{modelled} for {share}, with {inputs} inputs");
            }
        }
    }
}
