use super::table::{Cure, Known, Purpose, Sign};

const CONCATENATING: Sign = Sign::Frame("transformers/trainer_pt_utils.py", "nested_concat");

pub const HOLDERS: &[Known] = &[
    Known {
        signs: &[Sign::Both(&Sign::Frame("transformers/trainer.py", "predict"), &CONCATENATING)],
        cure: Some(Cure {
            holder: "the predictions that Trainer.predict gathers",
            fix: "set eval_accumulation_steps to gather them on the CPU, or give Trainer a preprocess_logits_for_metrics \
                  that keeps only what you need, such as `lambda logits, labels: logits.argmax(-1)`",
            purpose: Purpose::Requested,
            ..Cure::PLAIN
        }),
    },
    Known {
        signs: &[
            Sign::Attribute("EvalLoopContainer", ""),
            Sign::Variable("transformers/trainer.py", "all_preds"),
            CONCATENATING,
        ],
        cure: Some(Cure {
            holder: "the predictions that Trainer gathers for compute_metrics",
            fix: "give Trainer a preprocess_logits_for_metrics that keeps only what the metric needs, such as \
                  `lambda logits, labels: logits.argmax(-1)`. Or set eval_accumulation_steps to gather on the CPU, or \
                  batch_eval_metrics=True to score each batch as it comes, for which compute_metrics must take \
                  compute_result and keep its own totals",
            calls: &["Trainer", "Seq2SeqTrainer", "SFTTrainer"],
            label: "compute_metrics is given every batch's logits at once",
            purpose: Purpose::Hidden,
        }),
    },
    // What one call of `generate` collects ends with the sequence.
    Known { signs: &[Sign::Variable("transformers/generation/", "")], cure: None },
];
