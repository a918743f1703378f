//! The step does not fit. Nothing leaks.
//!
//! The finding lists what was live by role and line, and marks what is new since the first step. That
//! explains a job that dies in step 2: Adam's state, twice the parameters, appears only at the end of
//! step 1, and DDP's buckets are a second copy of the gradients.
//!
//! | Large | Try |
//! |---|---|
//! | Activations | A smaller batch with gradient accumulation, activation checkpointing, mixed precision |
//! | The old value of the variable that is being assigned | `model = None` before `model = build()` |
//! | DDP buckets | `gradient_as_bucket_view=True` |
//! | Gradients during the forward pass | `zero_grad(set_to_none=True)` before it |
//! | Optimizer state | `ZeroRedundancyOptimizer`, FSDP, or an optimizer with less state |
//! | The optimizer's temporaries | `fused=True` or `foreach=False` |

use std::collections::BTreeMap;

use vramscope_ledger::{Account, Stack};
use vramscope_report::{Bytes, Finding, Kind, Role, Table};

use crate::case::{Case, distinct, listed};
use crate::failure::Scene;

pub fn finding(case: &Case, scene: &Scene) -> Finding {
    breakdown(case, scene, Kind::OomCapacity, "")
}

/// `limit` says what it did not fit in, if that is not the GPU.
pub fn breakdown(case: &Case, scene: &Scene, kind: Kind, limit: &str) -> Finding {
    let verdict = if scene.process.dropped > 0 {
        "The"
    } else if scene.failure.backwards > 0 {
        "Nothing leaks; the"
    } else {
        "No leak was seen; the"
    };
    let work =
        if scene.failure.backwards > 0 || scene.live_as(Role::Activation) > 0 { "step" } else { "work" };
    let finding =
        scene.finding(case, kind, &format!(". {verdict} {work} does not fit{limit}"), scene.failure.live);
    let roles = by_role(scene);
    let rows: Vec<Vec<String>> =
        roles.iter().map(|&(role, bytes, stack)| row(case, scene, role, bytes, stack)).collect();
    let (fix, saves_bytes) = fixes(case, scene);
    let largest = roles.iter().take(3).map(|&(role, bytes, stack)| {
        case.blame(stack, format!("{role}: {} in all, most of it from here", Bytes(bytes)))
    });
    let mut details = finding.details.clone();
    let new: Vec<String> = roles
        .iter()
        .filter(|(role, bytes, _)| is_new(scene, *role, *bytes))
        .map(|(role, bytes, _)| format!("{} of {role}", Bytes(*bytes)))
        .collect();
    details.extend(
        (!new.is_empty()).then(|| format!("step 1 fitted because its peak came before {}", listed(new))),
    );
    let is_second_step = details.len() > 1 && scene.live_as(Role::OptimizerState) > 0;
    Finding {
        summary: finding.summary.clone()
            + if is_second_step { " now that the optimizer has its state" } else { "" },
        table: Some(Table { header: Vec::new(), rows }),
        locations: distinct([scene.location(case)].into_iter().chain(largest)),
        fix: Some(fix),
        details,
        saves_bytes,
        ..finding
    }
}

/// Each role's bytes and the stack with most of them, largest first.
fn by_role(scene: &Scene) -> Vec<(Role, u64, Stack)> {
    let mut roles = BTreeMap::<Role, (u64, Account)>::new();
    for account in &scene.failure.accounts {
        let (bytes, largest) = roles.entry(account.role).or_insert((0, *account));
        *bytes += account.bytes;
        *largest = if account.bytes > largest.bytes { *account } else { *largest };
    }
    let mut roles: Vec<_> = roles
        .into_iter()
        .map(|(role, (bytes, largest))| (role, bytes, scene.heap.sites[largest.site as usize].stack))
        .collect();
    roles.retain(|&(_, bytes, _)| bytes * 100 >= scene.failure.live);
    roles.sort_by_key(|&(_, bytes, _)| std::cmp::Reverse(bytes));
    roles
}

fn is_new(scene: &Scene, role: Role, bytes: u64) -> bool {
    let then: u64 = scene
        .heap
        .first_step
        .iter()
        .filter(|account| account.role == role)
        .map(|account| account.bytes)
        .sum();
    let is_second_step =
        scene.failure.backwards > u64::from(scene.failure.oom.in_backward) && scene.failure.backwards <= 2;
    is_second_step
        && !scene.heap.first_step.is_empty()
        && then * 4 < bytes
        && matches!(role, Role::OptimizerState | Role::Gradient)
}

fn is_ddp(case: &Case, stack: Stack) -> bool {
    case.ledger.code.passes_through(stack, "nn/parallel/distributed.py")
}

fn row(case: &Case, scene: &Scene, role: Role, bytes: u64, stack: Stack) -> Vec<String> {
    let name = match (role, &scene.process.census.optimizers[..]) {
        (Role::OptimizerState, [optimizer]) => format!("{role} ({optimizer})"),
        (Role::Communication, _) if is_ddp(case, stack) => "DDP buckets".into(),
        _ => role.to_string(),
    };
    let place = case.ledger.code.blame(stack).map_or(String::new(), |at| {
        format!("{}:{}", at.file.rsplit('/').next().unwrap_or_default(), at.line)
    });
    let remark = match role {
        Role::Gradient if keeps_gradients(case, scene) => "kept by zero_grad(set_to_none=False)",
        _ if is_new(scene, role, bytes) => "new since step 1's peak",
        Role::Communication if duplicated_by_buckets(case, scene) > 0 => "a second copy of the gradients",
        _ => "",
    };
    vec![Bytes(bytes).to_string(), name, place, remark.into()]
}

fn keeps_gradients(case: &Case, scene: &Scene) -> bool {
    scene.live_as(Role::Gradient) > 0
        && case
            .calls("zero_grad")
            .iter()
            .any(|call| call.argument(0, "set_to_none").is_some_and(|it| it.text() == "False"))
}

/// What `gradient_as_bucket_view=True` would save.
fn duplicated_by_buckets(case: &Case, scene: &Scene) -> u64 {
    let buckets =
        scene.failure.accounts.iter().filter(|a| {
            a.role == Role::Communication && is_ddp(case, scene.heap.sites[a.site as usize].stack)
        });
    buckets.map(|account| account.bytes).sum::<u64>().min(scene.live_as(Role::Gradient))
}

/// The edits that cost nothing come first.
fn fixes(case: &Case, scene: &Scene) -> (String, Option<u64>) {
    let live = |role| scene.live_as(role);
    let in_optimizer = case.ledger.code.passes_through(scene.failure.stack, "torch/optim/");
    let in_forward = !scene.failure.oom.in_backward && !in_optimizer && live(Role::Activation) > 0;
    let free = [
        (duplicated_by_buckets(case, scene), "DistributedDataParallel(..., gradient_as_bucket_view=True)"),
        (if keeps_gradients(case, scene) { live(Role::Gradient) } else { 0 }, "zero_grad(set_to_none=True)"),
        (
            if in_forward && !keeps_gradients(case, scene) { live(Role::Gradient) } else { 0 },
            "calling zero_grad() before the forward pass, unless you accumulate gradients,",
        ),
    ];
    let free: Vec<_> =
        free.into_iter().filter(|&(bytes, _)| bytes * 50 >= scene.failure.live && bytes > 0).collect();
    let is_multi_tensor =
        case.ledger.code.places(scene.failure.stack).any(|place| place.function.starts_with("_multi_tensor"));
    let lasting = live(Role::Parameter) + live(Role::Gradient) + live(Role::OptimizerState);
    let costly = match () {
        _ if is_multi_tensor => {
            "give the optimizer fused=True or foreach=False, so that it needs no temporaries the size of the model"
        }
        _ if live(Role::Activation) * 4 > scene.failure.live => {
            "shrink the activations: a smaller batch with gradient accumulation, activation checkpointing, or mixed precision"
        }
        _ if lasting * 2 >= scene.failure.live && (in_optimizer || live(Role::OptimizerState) > 0) => {
            "a smaller batch will not help much: shard the optimizer's state (ZeroRedundancyOptimizer or FSDP), or use an optimizer with less of it"
        }
        _ if lasting * 2 > scene.failure.live => {
            "the weights are most of it: load them in a smaller dtype, or shard them across GPUs"
        }
        _ => "use a smaller batch, or do this line's work in pieces",
    };
    let savings: Vec<String> =
        free.iter().map(|(bytes, edit)| format!("{edit} saves {}", Bytes(*bytes))).collect();
    let fix = if savings.is_empty() {
        costly.into()
    } else {
        format!("{}. If that is not enough, {costly}", savings.join(", or "))
    };
    (fix, free.iter().map(|&(bytes, _)| bytes).max())
}
