use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::stale_reference::{Release, StaleReference};

use crate::finding::Words;
use crate::leak;
use crate::phrases::listed;

pub fn words(finding: &Finding, evidence: &StaleReference) -> Words {
    match evidence {
        StaleReference::Variables { names, releases, loaded_onto_gpu } => {
            let names = listed(names.iter().map(|&name| name.into()));
            let why =
                |it: &Release| if it.is_del { "" } else { ", which frees it as del would, and cannot fail" };
            let releases: Vec<String> = releases.iter().map(|it| instruction(it) + why(it)).collect();
            let load = match loaded_onto_gpu {
                true => "; loading with map_location='cpu' keeps it off the GPU altogether",
                false => "",
            };
            let what = format!("stays bound to {names}, and is never read again");
            leak::amount(finding, &finding.processes, &what, format!("add {}{load}", releases.join("; and ")))
        }
        StaleReference::Checkpoint { extent, attribute, release } => {
            let what = format!(
                "is a checkpoint that stays in the attribute {attribute} after it has been restored from"
            );
            leak::words(finding, extent, &what, format!("add {}, or del it there", instruction(release)))
        }
        StaleReference::Weights { extent, output } => {
            let what = format!("is the weights of a model that is gone, kept by the graph of {output}");
            let fix = format!(
                "a tensor that needs gradients keeps the weights that made it: del {output} along with the \
                 model, keep only {output}.detach(), or compute it under torch.no_grad()"
            );
            leak::words(finding, extent, &what, fix)
        }
    }
}

fn instruction(Release { statement, after_line, .. }: &Release) -> String {
    match after_line {
        Some(line) => format!("`{statement}` after line {line}"),
        None => format!("`{statement}` once it has served"),
    }
}
