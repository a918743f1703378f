use crate::{Container, Cure, Intent, Layer, Library, Purpose, Sign};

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
    ],
    module_classes: &["PreTrainedModel"],
    containers: CONTAINERS,
    ..Library::EMPTY
};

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
            fix: "give Trainer a preprocess_logits_for_metrics that keeps only what the metric needs, such as \
                  `lambda logits, labels: logits.argmax(-1)`. Or set eval_accumulation_steps to gather on the CPU, or \
                  batch_eval_metrics=True to score each batch as it comes, for which compute_metrics must take \
                  compute_result and keep its own totals",
            calls: &["Trainer", "Seq2SeqTrainer", "SFTTrainer"],
            label: "compute_metrics is given every batch's logits at once",
            intent: Intent::Hidden,
        }),
    },
    // What one call of `generate` collects ends with the sequence.
    Container { signs: &[Sign::Variable("transformers/generation/", "")], cure: None },
];
