//! How much scratch memory each operation asks for.

/// The partial sums of a filter's gradient: their medians in half and single precision, for volumes of few channels
/// in half precision, and with the engine that splits the work most.
const HALF_SUMS: usize = 1700 << 10;
const SINGLE_SUMS: usize = 4 << 20;
const NARROW_VOLUME_SUMS: usize = 7 << 20;
const MOST_SUMS: usize = 15 << 20;
/// `CUDNN_DATA_FLOAT`
const FLOAT: i32 = 0;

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

    pub fn bytes(&self) -> usize {
        self.items() * item_size(self.data_type)
    }

    fn extent(&self) -> usize {
        self.dimensions.iter().skip(2).product()
    }

    fn is_volume(&self) -> bool {
        self.dimensions.len() > 4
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
    /// The largest along any axis.
    pub stride: usize,
}

impl Convolution {
    fn copies(&self) -> usize {
        [&self.input, &self.filter, &self.output].into_iter().map(Tensor::padded_bytes).sum()
    }

    fn is_grouped(&self) -> bool {
        self.filter.dimension(1) < self.input.dimension(1)
    }

    /// For the engine that cuDNN's heuristics put first.
    pub fn workspace(&self, pass: Pass) -> usize {
        let Convolution { input, filter, output, .. } = self;
        let is_filter = pass == Pass::FilterGradient;
        let is_single = item_size(input.data_type) >= 4;
        let usual_sums = match () {
            () if is_single => SINGLE_SUMS,
            () if input.is_volume() && input.dimension(1) <= 32 => NARROW_VOLUME_SUMS,
            () => HALF_SUMS,
        };
        let sums = if is_filter { usual_sums.min(256 * filter.bytes()) } else { 0 };
        let is_grouped = self.is_grouped();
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
            return match (is_filter, input.is_volume()) {
                (false, _) => 0,
                (true, false) => self.copies().min(input.dimension(0) * filter.items() * 4),
                (true, true) => self.copies(),
            };
        }
        // Padding a first layer's few channels does not pay, unless the filter is large.
        let is_narrow =
            input.dimension(1) < 4 && (!input.is_volume() || (is_single && pass == Pass::Forward));
        let is_direct = match pass {
            Pass::Forward => filter.extent() <= 27,
            Pass::InputGradient => is_single,
            Pass::FilterGradient => is_single && filter.extent() <= 27,
        };
        // One engine writes its output channels first, and so copies only its input.
        let copies_only_input = pass == Pass::Forward
            && is_single
            && !is_grouped
            && filter.dimension(2) <= 4
            && (32..=64).contains(&input.dimension(1))
            && (64..=128).contains(&output.dimension(1));
        match () {
            () if is_narrow && is_direct => 0,
            () if copies_only_input => input.padded_bytes(),
            () => self.copies() + sums,
        }
    }

    /// For the engine that takes most, of those that `cudnn.benchmark` tries and that are no FFT.
    pub fn largest_workspace(&self, pass: Pass) -> usize {
        let Convolution { input, filter, output, .. } = self;
        let (channels, is_single) = (input.dimension(1), item_size(input.data_type) >= 4);
        let (is_volume, is_strided, is_grouped) = (input.is_volume(), self.stride > 1, self.is_grouped());
        let copies = self.copies();
        let extra = match pass {
            // The output is padded to 128 channels.
            Pass::Forward if is_single && !is_grouped && filter.dimension(2) < 7 => {
                output.bytes() / output.dimension(1) * 128_usize.saturating_sub(output.dimension(1))
            }
            _ if is_single => 0,
            // Each group is padded to 16 channels.
            Pass::Forward if is_grouped && filter.dimension(1) > 1 && !is_volume => {
                copies / filter.dimension(1) * filter.dimension(1).next_multiple_of(16) - copies
            }
            Pass::Forward if channels <= 32 && filter.dimension(2) > 2 && !is_volume => {
                output.padded_bytes()
                    + if is_strided { 0 } else { input.padded_bytes() * usize::from(channels > 8) }
            }
            // The gradient is summed in single precision.
            Pass::InputGradient if !is_grouped && !is_volume && (is_strided || channels < 8) => {
                input.items() / channels * channels.next_multiple_of(32) * 4
            }
            Pass::FilterGradient if (16..=32).contains(&channels) && !is_grouped && !is_strided => copies,
            _ => 0,
        };
        copies + extra + if pass == Pass::FilterGradient { MOST_SUMS } else { 0 }
    }

    /// For the FFT engines, which can take a hundred times the tensors. They are for images in single precision.
    /// They transform each channel of each image, and the filter of each pair of channels.
    pub fn fft_workspace(&self, pass: Pass) -> usize {
        let Convolution { input, filter, output, .. } = self;
        if input.data_type != FLOAT || input.is_volume() {
            return 0;
        }
        let planes = |tensor: &Tensor| tensor.dimension(0) * tensor.dimension(1);
        let (inputs, filters, outputs) = (planes(input), planes(filter), planes(output));
        let padded = |axis: usize| output.dimension(axis) + filter.dimension(axis) - 1;
        let [height, width] = [2, 3].map(|axis| padded(axis).next_power_of_two().max(16));
        let (plane, tile) = (8 * height * (width / 2 + 1), 8 * 32 * 17);
        match pass {
            Pass::InputGradient if filter.dimension(2) < 3 => 0,
            Pass::InputGradient if self.stride > 1 => {
                tile * (4 * (inputs + filters) + outputs) + input.bytes()
            }
            Pass::InputGradient if height.max(width) <= 32 => tile * (inputs + filters + outputs),
            Pass::InputGradient => tile * (2 * (inputs + outputs) + filters),
            _ if self.stride > 1 || height.max(width) > 256 => 0,
            Pass::Forward => 2 * plane * (inputs.max(outputs) + filters),
            Pass::FilterGradient => 2 * plane * (inputs + filters + outputs),
        }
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
