use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::grad_in_eval::GradInEval;
use vramscope_report::Bytes;

use crate::finding::Words;
use crate::{failure, leak};

const NO_GRAD: &str = "run this forward pass under `with torch.no_grad():` or torch.inference_mode(); \
                       model.eval() alone does not turn gradients off";
const BESIDE_TRAINING: &str = "this line also trains: run it under `with torch.set_grad_enabled(training):`, \
                               which is no_grad for evaluation. If a step skips its backward pass, `del` its \
                               loss and outputs before the next one starts";

pub fn words(finding: &Finding, evidence: &GradInEval) -> Words {
    match *evidence {
        GradInEval::Dropped { sets_peak, also_trains } => {
            let effect = if sets_peak { ", and that sets the peak" } else { "; the peak is elsewhere" };
            let what = format!("is saved for a backward pass that never comes{effect}");
            leak::amount(
                finding,
                &finding.processes,
                &what,
                if also_trains { BESIDE_TRAINING } else { NO_GRAD },
            )
        }
        GradInEval::InTheWay(ref scene) => {
            let bytes = Bytes(finding.bytes.unwrap_or(0));
            let why = format!(" while {bytes} was saved for a backward pass, in what looks like evaluation");
            failure::words(finding.case, scene, &why, NO_GRAD)
        }
    }
}
