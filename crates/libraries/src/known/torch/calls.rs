//! PyTorch's operators and layers.
//!
//! Attention and the Transformer layers are left out, since they pick other kernels where no gradient is needed.

use crate::Behaviour::*;
use crate::Calls;

const METHODS: &[&str] = &["Tensor"];
const BOTH: &[&str] = &["Tensor", "torch"];
const TORCH: &[&str] = &["torch"];
const FUNCTIONAL: &[&str] = &["torch.nn.functional"];
const NN: &[&str] = &["torch.nn"];
const MODULE: &[&str] = &["Module"];

/// A tensor's attributes that are no methods. Any other that matches [`describes_tensor`] is not allowed.
pub const TENSOR_ATTRIBUTES: &[(&str, crate::Behaviour)] = &[
    ("shape ndim dtype", Reads),
    ("device indices", Discrete),
    ("T mT real imag values", Views),
    ("data", Untracks),
];

/// Whether an attribute may tell how a tensor is stored or differentiated, as `grad_fn`, `is_leaf` and `_base` do.
pub fn describes_tensor(attribute: &str) -> bool {
    ["_", "is_", "grad"].iter().any(|start| attribute.starts_with(start))
        || ["requires_grad", "retains_grad", "output_nr", "layout", "volatile"].contains(&attribute)
}

/// The methods that change a tensor's shape or storage in place. These are all that have PyTorch's `inplace_view` tag.
pub const RESHAPES_IN_PLACE: &str =
    "as_strided_ rename_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_";
/// The ways in which Python code can use a tensor's memory without keeping the tensor.
pub const USES_MEMORY_WITHOUT_REFERENCE: &str = "data_ptr __array_interface__ __cuda_array_interface__ CUDAGraph make_graphed_callables Stream ExternalStream";
/// The ways in which code can come between a model's call and its `forward`.
pub const REGISTERS_FORWARD_HOOK: &str = "register_forward_hook register_forward_pre_hook register_module_forward_hook register_module_forward_pre_hook";
/// The attributes that change what a listed layer does, if they are set after it is made.
pub const LAYER_OPTIONS: &str = "forward inplace reduction return_indices";
/// The attributes in which a module keeps those hooks.
pub const FORWARD_HOOKS: [&str; 2] = ["_forward_hooks", "_forward_pre_hooks"];
/// The ways in which a model can do more with a checkpoint than copy it.
pub const CUSTOMISES_LOADING: &str = "_load_from_state_dict set_extra_state register_load_state_dict_pre_hook _register_load_state_dict_pre_hook";

pub const CALLS: &[Calls] = &[
    (
        BOTH,
        "abs add addcdiv addcmul addmm baddbmm bmm ceil clamp clamp_max clamp_min clip clone cos cumprod cumsum div \
         divide dot erf exp expm1 flip floor gather index_select lerp log log10 log1p log2 log_softmax logaddexp \
         masked_fill masked_select matmul maximum minimum mm mul multiply mv nan_to_num neg outer pow reciprocal relu \
         repeat repeat_interleave roll round rsqrt sigmoid sign sin softmax sqrt square sub subtract tanh tile tril triu",
        Computes,
    ),
    (TORCH, "cat concat concatenate stack hstack vstack cdist cosine_similarity", Computes),
    (BOTH, "mean nanmean sum nansum prod norm std var amax amin logsumexp dist trace", Reduces),
    (&["torch.linalg"], "norm vector_norm", Reduces),
    (BOTH, "max min median", Selects),
    (BOTH, "topk", ComputesSeveral),
    // The method is left out, since an array's and a list's work in place.
    (TORCH, "sort", ComputesSeveral),
    (BOTH, "where", ComputesAnything),
    (METHODS, "tolist", GivesList),
    (
        BOTH,
        "all any argmax argmin argsort count_nonzero eq ge gt isfinite isinf isnan le logical_and logical_not \
         logical_or lt multinomial ne",
        Discrete,
    ),
    (
        TORCH,
        "arange empty empty_like eye full full_like linspace ones ones_like rand rand_like randint randint_like randn \
         randn_like randperm tensor zeros zeros_like",
        Discrete,
    ),
    (METHODS, "new_empty new_full new_ones new_zeros", Discrete),
    (METHODS, "item size dim numel nelement element_size is_floating_point", Reads),
    (TORCH, "allclose equal is_tensor numel", Reads),
    (
        BOTH,
        "diagonal flatten movedim narrow permute reshape select squeeze t transpose unflatten unsqueeze",
        Views,
    ),
    (
        METHODS,
        "astype bfloat16 bool contiguous copy cpu cuda double expand expand_as float half int long pin_memory \
         reshape_as share_memory_ to type_as view view_as",
        Views,
    ),
    (TORCH, "as_tensor", Views),
    (BOTH, "chunk split unbind", Splits),
    (BOTH, "detach", Detaches),
    (TORCH, "from_numpy", Untracks),
    (METHODS, "numpy", GivesArray),
    (
        METHODS,
        "abs_ add_ addcdiv_ addcmul_ clamp_ copy_ div_ exp_ fill_ index_add_ index_copy_ lerp_ masked_fill_ mul_ \
         normal_ pow_ relu_ scatter_ scatter_add_ sqrt_ sub_ uniform_ zero_",
        Writes,
    ),
    (TORCH, "save", Saves),
    (
        FUNCTIONAL,
        "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d conv1d conv2d conv3d cosine_similarity gelu glu \
         group_norm interpolate layer_norm linear log_softmax logsigmoid normalize pad rms_norm sigmoid softmax \
         softplus tanh",
        Computes,
    ),
    (FUNCTIONAL, "max_pool1d max_pool2d", ComputesAnything),
    (FUNCTIONAL, "one_hot", Discrete),
    (FUNCTIONAL, "hardsigmoid hardswish mish relu relu6 selu silu", Activates(0)),
    (FUNCTIONAL, "celu elu leaky_relu", Activates(1)),
    (FUNCTIONAL, "dropout", DropsOut(2)),
    (
        FUNCTIONAL,
        "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss l1_loss mse_loss nll_loss \
         smooth_l1_loss",
        Loss,
    ),
    (
        NN,
        "AdaptiveAvgPool1d AdaptiveAvgPool2d AvgPool1d AvgPool2d BatchNorm1d BatchNorm2d BatchNorm3d Conv1d Conv2d \
         Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Embedding GELU GRUCell GroupNorm InstanceNorm2d \
         LayerNorm Linear LogSoftmax PReLU RMSNorm RNNCell Sigmoid Softmax Softplus Tanh Upsample",
        Layer(&Computes),
    ),
    (NN, "MaxPool1d MaxPool2d MaxPool3d", Layer(&ComputesAnything)),
    (NN, "GRU LSTM LSTMCell RNN", Layer(&ComputesSeveral)),
    (NN, "Hardsigmoid Hardswish Mish ReLU ReLU6 SELU SiLU", Layer(&Activates(0))),
    (NN, "CELU ELU LeakyReLU", Layer(&Activates(1))),
    (NN, "Dropout Dropout2d", Layer(&DropsOut(1))),
    (NN, "Flatten Unflatten", Layer(&Views)),
    (
        NN,
        "BCELoss BCEWithLogitsLoss CrossEntropyLoss HuberLoss L1Loss MSELoss NLLLoss SmoothL1Loss",
        Layer(&Loss),
    ),
    (
        NN,
        "Identity MultiheadAttention Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder \
         TransformerEncoderLayer",
        Layer(&Runs),
    ),
    (&["torch.nn.Embedding"], "from_pretrained", Layer(&Runs)),
    (NN, "Sequential", Pipeline),
    (NN, "ModuleList", List),
    (NN, "Module", ModelClass),
    (NN, "DataParallel", Runs),
    (&["torch.nn.parallel"], "DataParallel DistributedDataParallel", Runs),
    (&["torch.utils.data"], "DataLoader", Runs),
    (TORCH, "compile", Runs),
    (&["torch", "torch.amp", "torch.cuda.amp"], "autocast", Mode),
    (TORCH, "enable_grad inference_mode no_grad set_grad_enabled", Mode),
    (
        &["torch.optim"],
        "Adadelta Adafactor Adagrad Adam Adamax AdamW NAdam RAdam RMSprop SGD SparseAdam",
        Object,
    ),
    (&["torch.optim.*()"], "load_state_dict", Restores),
    (&["torch.optim.lr_scheduler"], "ReduceLROnPlateau", Object),
    (&["torch.optim.lr_scheduler.ReduceLROnPlateau()"], "step", Reads),
    (&["torch.utils.tensorboard"], "SummaryWriter", Object),
    (&["torch.utils.tensorboard.SummaryWriter()"], "add_histogram add_scalar add_scalars", Reads),
    (MODULE, "bfloat16 cpu cuda double eval float half requires_grad_ share_memory to train", Itself),
    (MODULE, "__init__ named_parameters parameters state_dict zero_grad", Inert),
    (MODULE, "__call__", Calls("forward")),
    (MODULE, "register_buffer", SetsAttribute),
    (MODULE, "load_state_dict", Restores),
    (
        MODULE,
        "apply children compile modules named_children named_modules register_forward_hook register_forward_pre_hook \
         register_full_backward_hook",
        Runs,
    ),
];
