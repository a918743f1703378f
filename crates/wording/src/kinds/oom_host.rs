use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::oom_host::OomHost;
use vramscope_report::Bytes;

use crate::advice::CHECK_SHAPES;
use crate::failure;
use crate::finding::Words;

pub fn words(finding: &Finding, OomHost { scene }: &OomHost) -> Words {
    let (requested, live) = (scene.requested, scene.failure.live);
    let summary = format!(
        "{} on the host, asking for {} with {} in CPU tensors",
        failure::headline(finding.case, scene),
        Bytes(requested),
        Bytes(live)
    );
    match requested > live {
        true => Words::new(summary, format!("this one request is most of the need: {CHECK_SHAPES}")),
        false => Words::new(summary, "hold fewer CPU tensors at once, or raise the job's memory limit"),
    }
}
