use crate::{Container, Cure, Flag, InLogs, Intent, Layer, Library, Purpose, Setting, Sign};

pub static LIBRARY: Library = Library {
    name: "Transformers",
    layer: Layer::Application,
    packages: &["transformers"],
    landmark: Some("transformers/modeling_utils.py"),
    frames: &[
        ("transformers/modeling_utils.py", "from_pretrained", Purpose::Load),
        ("transformers/trainer.py", "", Purpose::Trainer),
        ("transformers/models/", "", Purpose::Model),
        ("transformers/models/", "forward", Purpose::Forward),
        ("transformers/loss/", "", Purpose::Loss),
        ("transformers/generation/", "", Purpose::Generation),
        ("transformers/cache_utils.py", "", Purpose::KvCache),
        ("transformers/modeling_utils.py", "save_pretrained", Purpose::Save),
        ("transformers/trainer.py", "save_model", Purpose::Save),
        ("transformers/trainer.py", "_save_checkpoint", Purpose::Save),
        ("transformers/trainer.py", "evaluation_loop", Purpose::Evaluation),
        ("transformers/trainer.py", "prediction_loop", Purpose::Evaluation),
        ("transformers/trainer.py", "prediction_step", Purpose::Evaluation),
        ("transformers/trainer_pt_utils.py", "nested_concat", Purpose::GathersPredictions),
        ("transformers/trainer_pt_utils.py", "torch_pad_and_concatenate", Purpose::GathersPredictions),
        ("transformers/models/", "eager_attention_forward", Purpose::EagerAttention),
    ],
    module_classes: &["PreTrainedModel"],
    flags: &[
        (Flag::SupportsFusedAttention, "_supports_sdpa"),
        (Flag::SupportsCheckpointing, "supports_gradient_checkpointing"),
    ],
    arguments: Some(("transformers.training_args", "TrainingArguments")),
    settings: SETTINGS,
    containers: CONTAINERS,
    logs: InLogs {
        source_folders: &[
            "transformers/models/",
            "transformers/generation/",
            "transformers/trainer",
            "transformers/modeling_utils.py",
        ],
        calls: &[
            ("transformers/models/", "attn_weights", Purpose::EagerAttention),
            ("transformers/models/", "attention_scores", Purpose::EagerAttention),
            ("transformers/models/", "lm_head(", Purpose::Loss),
            ("transformers/models/", "logits.float()", Purpose::Loss),
            ("transformers/models/", "shift_logits", Purpose::Loss),
            ("transformers/trainer.py", "model.to(", Purpose::Build),
        ],
        remedies: &[
            (
                &[Purpose::Load],
                "give from_pretrained a dtype of torch.bfloat16 or torch.float16, a quantization_config, \
                 or device_map=\"auto\", which offloads what does not fit. A smaller batch will not help. \
                 If the process has loaded a model before, delete that one first",
            ),
            (
                &[Purpose::Generation],
                "use fewer or shorter prompts at once, lower max_new_tokens or num_beams, or quantise the \
                 weights",
            ),
            (&[Purpose::GathersPredictions], GATHER_LESS),
            (
                &[Purpose::Evaluation],
                "lower per_device_eval_batch_size, and set eval_accumulation_steps so that predictions \
                 are gathered on the CPU",
            ),
            (
                &[Purpose::Trainer],
                "lower per_device_train_batch_size and raise gradient_accumulation_steps to match, or \
                 turn on gradient_checkpointing if the model supports it. If a batch of 1 does not fit, \
                 shorten the inputs, train fewer weights or shard the model",
            ),
            (
                &[Purpose::EagerAttention, Purpose::Model],
                "eager attention makes a whole matrix of scores: load the model with \
                 attn_implementation=\"sdpa\" or \"flash_attention_2\" if it supports them, or use a \
                 shorter input or a smaller image",
            ),
        ],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};

const GATHER_LESS: &str = "give Trainer a preprocess_logits_for_metrics that keeps only what the metric needs, such as \
                           `lambda logits, labels: logits.argmax(-1)`. Or set eval_accumulation_steps to gather on the CPU, or \
                           batch_eval_metrics=True to score each batch as it comes, for which compute_metrics must take \
                           compute_result and keep its own totals";

const SETTINGS: &[(Setting, &str)] = &[
    (Setting::TrainBatch, "per_device_train_batch_size"),
    (Setting::EvalBatch, "per_device_eval_batch_size"),
    (Setting::Accumulation, "gradient_accumulation_steps"),
    // transformers 4 takes the reentrant kind by default.
    (Setting::NotReentrant, "gradient_checkpointing_kwargs={\"use_reentrant\": False}"),
    (Setting::TrainerCheckpointing, "set `gradient_checkpointing=True{arguments}` in TrainingArguments"),
    (
        Setting::ModelCheckpointing,
        "call `model.gradient_checkpointing_enable({arguments})`, and `model.train()`",
    ),
    (
        Setting::PartialCheckpointing,
        "checkpoint the first {count} {blocks} blocks: call `model.gradient_checkpointing_enable({arguments})`, and \
         then set `gradient_checkpointing = False` on each later block",
    ),
    (Setting::LeaveEvalMode, "call `.train()` on {module}, and put only its dropout layers in eval mode"),
    (
        Setting::FusedAttention,
        "load the model with `attn_implementation=\"sdpa\"`, and leave output_attentions off",
    ),
    (Setting::Bfloat16Autocast, "set `bf16=True` in TrainingArguments"),
    (Setting::Float16Autocast, "set `fp16=True` in TrainingArguments"),
    (Setting::LoadInHalf, "load the model with `dtype=torch.{dtype}` (torch_dtype before transformers 4.56)"),
    (Setting::CustomLoss, "override Trainer.compute_loss"),
    (
        Setting::FusedLoss,
        "install liger-kernel and set `use_liger_kernel=True` in TrainingArguments, if Liger supports the model",
    ),
    (
        Setting::LastLogits,
        "call the model with `logits_to_keep=1`, so that it computes only the last position's logits",
    ),
    (
        Setting::OffloadCache,
        "keep the KV cache on the host: give generate `cache_implementation=\"offloaded\"`",
    ),
    (
        Setting::OffloadActivations,
        "keep the activations on the host: call trainer.train() under `torch.autograd.graph.save_on_cpu(pin_memory=True)`",
    ),
    (
        Setting::DeviceMap,
        "leave the last layers on the host: load the model with `device_map=\"auto\", max_memory={0: \"{size}\", \
         \"cpu\": \"1000GiB\"}`, and do not move it afterwards",
    ),
    (
        Setting::Quantise,
        "install bitsandbytes, and load {model} with `quantization_config=transformers.BitsAndBytesConfig({arguments})`",
    ),
    (Setting::OffloadShards, "add `\"cpu_offload\": True` to fsdp_config in TrainingArguments"),
    (Setting::PagedAdamW, "install bitsandbytes and set `optim=\"paged_adamw_32bit\"` in TrainingArguments"),
    (Setting::FusedAdamW, "set `optim=\"adamw_torch_fused\"` in TrainingArguments"),
    (Setting::EightBitAdamW, "install bitsandbytes and set `optim=\"adamw_bnb_8bit\"` in TrainingArguments"),
    (
        Setting::BucketView,
        "set `trainer.accelerator.ddp_handler.gradient_as_bucket_view = True` before training (transformers 5 or later)",
    ),
    (
        Setting::ShardModel,
        "shard each {blocks}: set `fsdp=True` in TrainingArguments (`fsdp=\"full_shard auto_wrap\"` in older releases)",
    ),
];

const CONCATENATING: Sign = Sign::Frame("transformers/trainer_pt_utils.py", "nested_concat");

const CONTAINERS: &[Container] = &[
    Container {
        signs: &[Sign::Both(&Sign::Frame("transformers/trainer.py", "predict"), &CONCATENATING)],
        cure: Some(Cure {
            holder: "the predictions that Trainer.predict gathers",
            fix: "set eval_accumulation_steps to gather them on the CPU, or give Trainer a preprocess_logits_for_metrics \
                  that keeps only what you need, such as `lambda logits, labels: logits.argmax(-1)`",
            intent: Intent::Requested,
            ..Cure::PLAIN
        }),
    },
    Container {
        signs: &[
            Sign::Attribute("EvalLoopContainer", ""),
            Sign::Variable("transformers/trainer.py", "all_preds"),
            CONCATENATING,
        ],
        cure: Some(Cure {
            holder: "the predictions that Trainer gathers for compute_metrics",
            fix: GATHER_LESS,
            calls: &["Trainer", "Seq2SeqTrainer", "SFTTrainer"],
            label: "compute_metrics is given every batch's logits at once",
            intent: Intent::Hidden,
            ..Cure::PLAIN
        }),
    },
    // What one call of `generate` collects ends with the sequence.
    Container { signs: &[Sign::Variable("transformers/generation/", "")], cure: None },
];

/// The arguments and values that edits write or look for.
pub mod names {
    /// Every job under `Trainer` has it, so new arguments can go beside it.
    pub const OUTPUT_FOLDER: &str = "output_dir";
    pub const BFLOAT16: &str = "bf16";
    pub const FLOAT16: &str = "fp16";
    pub const CHECKPOINTING: &str = "gradient_checkpointing";
    pub const CHECKPOINTING_OPTIONS: &str = "gradient_checkpointing_kwargs";
    pub const FUSED_LOSS: &str = "use_liger_kernel";
    pub const OPTIMIZER: &str = "optim";
    pub const FUSED_ADAMW: &str = "adamw_torch_fused";
    pub const EIGHT_BIT_ADAMW: &str = "adamw_bnb_8bit";
    pub const PAGED_ADAMW: &str = "paged_adamw_32bit";
    pub const ATTENTION: &str = "attn_implementation";
    pub const QUANTISATION: &str = "quantization_config";
    pub const DTYPE_BEFORE_4_56: &str = "torch_dtype";
    pub const DEVICE_MAP: &str = "device_map";
    pub const MEMORY_LIMITS: &str = "max_memory";
    pub const CACHE: &str = "cache_implementation";
    pub const LOGITS_KEPT: &str = "logits_to_keep";
    /// The keywords under which a model takes a batch.
    pub const BATCHED: [&str; 6] =
        ["input_ids", "inputs", "attention_mask", "inputs_embeds", "pixel_values", "input_features"];
}
