//! What is known of PyTorch's operators, by name.

/// The operators that autocast runs in half precision, from `AT_FORALL_LOWER_PRECISION_FP`.
#[rustfmt::skip]
const PRODUCTS: [&str; 25] = [
    "_convolution", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum", "gru", "linear", "lstm",
    "matmul", "mm", "mv", "prelu", "rnn_tanh", "scaled_dot_product_attention", "tensordot",
];

/// Those that it runs in float32, from `AT_FORALL_FP32` and its neighbours. So are losses and upsampling.
#[rustfmt::skip]
const PRECISE: [&str; 24] = [
    "binary_cross_entropy_with_logits", "cdist", "cosine_similarity", "cumprod", "cumsum", "exp", "expm1",
    "group_norm", "kl_div", "layer_norm", "linalg_vector_norm", "log", "log1p", "log_softmax", "logsumexp",
    "norm", "pow", "prod", "reciprocal", "rms_norm", "rsqrt", "softmax", "softplus", "sum",
];

#[rustfmt::skip]
const SAVE_THEIR_RESULT: [&str; 10] = [
    "cross_entropy_loss", "exp", "log_softmax", "relu", "rsqrt", "scaled_dot_product_attention", "sigmoid",
    "softmax", "sqrt", "tanh",
];

const BROADCASTING: [&str; 12] =
    ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum"];

/// The operators that were running when a tensor was allocated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operator<'a> {
    /// The one that Python called. Empty if not known.
    pub name: &'a str,
    /// The tensor is a copy of another, in some other type or on this device.
    pub is_cast: bool,
    /// Autocast made that copy.
    pub is_autocast: bool,
    pub is_softmax: bool,
    pub is_log_softmax: bool,
    /// `scaled_dot_product_attention` found no fused kernel, and writes out its matrix.
    pub is_unfused_attention: bool,
}

impl<'a> Operator<'a> {
    /// `chain` is outermost first.
    pub fn of(chain: &'a [String]) -> Operator<'a> {
        let has = |name: &str| chain.iter().any(|link| link == name);
        Operator {
            name: chain.first().map_or("", String::as_str),
            is_cast: has("_to_copy"),
            is_autocast: has("autocast"),
            is_softmax: has("_softmax"),
            is_log_softmax: has("_log_softmax"),
            is_unfused_attention: has("_scaled_dot_product_attention_math"),
        }
    }

    pub fn named(name: &'a str) -> Operator<'a> {
        Operator { name, ..Operator::default() }
    }

    /// A matrix product or a convolution.
    pub fn is_product(self) -> bool {
        PRODUCTS.contains(&self.name) && !self.is_unfused_attention
    }

    pub fn is_convolution(self) -> bool {
        self.name.starts_with("conv") && !self.is_cast
    }

    /// Autocast runs it in float32.
    pub fn is_precise(self) -> bool {
        PRECISE.contains(&self.name)
            || self.name.contains("_loss")
            || self.name.starts_with("upsample_")
            || self.is_unfused_attention
    }

    pub fn saves_its_result(self) -> bool {
        SAVE_THEIR_RESULT.contains(&self.name) && !self.is_cast
    }

    pub fn broadcasts(self) -> bool {
        BROADCASTING.contains(&self.name)
    }

    /// It copies the rows that an index picks, and so can make more rows than it is given.
    pub fn gathers(self) -> bool {
        matches!(self.name, "index" | "index_select" | "gather" | "repeat_interleave")
    }

    /// It adds or writes rows at the places that an index gives.
    pub fn scatters(self) -> bool {
        self.name.starts_with("scatter") || matches!(self.name, "index_add" | "index_reduce")
    }

    pub fn is_batch_norm(self) -> bool {
        self.name.contains("batch_norm")
    }

    /// Instance norm works on one sample that has the channels of all.
    pub fn hides_batch(self) -> bool {
        self.name == "instance_norm"
    }

    pub fn is_cross_entropy(self) -> bool {
        self.name == "cross_entropy_loss"
    }

    pub fn is_fused_attention(self) -> bool {
        self.name == "scaled_dot_product_attention" && !self.is_unfused_attention
    }

    /// It can give one figure for each pair of rows of its inputs.
    pub fn compares_rows(self) -> bool {
        let is_pairwise =
            matches!(self.name, "matmul" | "mm" | "linear" | "einsum" | "cdist" | "cosine_similarity");
        is_pairwise && !self.is_cast
    }

    /// As it is called in Python.
    pub fn display(self) -> &'a str {
        if self.is_cross_entropy() { "cross_entropy" } else { self.name }
    }
}
