use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::ipc_producer_exit::IpcProducerExit;
use vramscope_report::Bytes;

use crate::finding::Words;
use crate::phrases::{role, who};

const UNDEFINED: &str =
    "a received CUDA tensor is the sender's memory, and using it after the sender has gone is undefined";
const HARMLESS: &str =
    "if PyTorch printed \"Producer process has been terminated\", this is why, and here it does no harm";

pub fn words(finding: &Finding, evidence: &IpcProducerExit) -> Words {
    let case = finding.case;
    match evidence {
        IpcProducerExit::StillUsed { senders, receiver } => {
            let summary = format!(
                "{} exited while {} still held {} of what was sent, on {}",
                who(case, senders),
                role(case, receiver),
                Bytes(finding.bytes.unwrap_or(0)),
                finding.device
            );
            let fix = ".clone() each tensor on receipt and drop the original before letting its sender exit, or \
                       send .cpu() copies. With vramscope.Channel a sender may exit at any time";
            Words::new(summary, fix).with_detail(UNDEFINED)
        }
        IpcProducerExit::Harmless { senders, receivers } => {
            let (when, fix) = match receivers.is_empty() {
                true => (
                    "before it had taken back all that it sent. No receiver still held any".into(),
                    "have the sender drop what it sent and call torch.cuda.ipc_collect() before it exits",
                ),
                false => (
                    format!(
                        "while {} still held what was sent. No work was seen after that",
                        who(case, receivers)
                    ),
                    "drop the received tensors, or .clone() them, before letting their sender exit",
                ),
            };
            let summary = format!("{} exited {when}", who(case, senders));
            Words::new(summary, format!("to be rid of the warning, {fix}")).with_detail(HARMLESS)
        }
    }
}
