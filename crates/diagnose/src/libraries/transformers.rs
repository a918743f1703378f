use super::{Cure, Known, Sign};

pub const HOLDERS: &[Known] = &[
    Known {
        signs: &[
            Sign::Attribute("EvalLoopContainer", ""),
            Sign::Variable("transformers/trainer.py", "all_preds"),
            Sign::Frame("transformers/trainer_pt_utils.py", "nested_concat"),
        ],
        cure: Some(Cure {
            holder: "the predictions that Trainer gathers for compute_metrics",
            fix: "give Trainer a preprocess_logits_for_metrics that keeps only what the metric needs, such as \
                  `lambda logits, labels: logits.argmax(-1)`. Or set batch_eval_metrics=True to score each batch as it \
                  comes, or eval_accumulation_steps to gather on the CPU",
            calls: &["Trainer", "Seq2SeqTrainer", "SFTTrainer"],
            label: "compute_metrics is given every batch's logits at once",
            is_gathered: true,
        }),
    },
    // A key-value cache, and what one call of `generate` collects, end with the sequence.
    Known {
        signs: &[
            Sign::Frame("transformers/cache_utils.py", "update"),
            Sign::Variable("transformers/generation/", ""),
        ],
        cure: None,
    },
];
