//! Finds a loop that clears its gradients only just before its backward pass.

use vramscope_source::{Call, Change, Node};

/// The calls of one turn of training that clears its gradients first.
#[derive(Clone, Copy)]
pub struct LateClearing<'a> {
    pub zero_grad: Call<'a>,
    pub step: Node<'a>,
    /// The step is known to be that of the optimizer which is cleared.
    pub steps_owner: bool,
}

impl<'a> LateClearing<'a> {
    /// `pass` runs the backward pass.
    pub fn around(pass: Node<'a>) -> Option<LateClearing<'a>> {
        let beside =
            |name| pass.source.calls(name).into_iter().filter(move |call| call.node.scope() == pass.scope());
        let zero_grad = beside("zero_grad").rfind(|call| call.node.precedes(pass))?;
        let owner = zero_grad.receiver()?.text();
        let runs_with_it = |call: &Call| {
            call.node.loop_statements().eq(zero_grad.node.loop_statements())
                && call.node.guards().eq(zero_grad.node.guards())
        };
        let steps: Vec<Call> =
            beside("step").filter(|call| pass.precedes(call.node)).filter(runs_with_it).collect();
        // A gradient scaler takes the optimizer as its argument, and a model may be cleared in the optimizer's place.
        let names_owner =
            |call: &&Call| call.receiver().into_iter().chain(call.arguments()).any(|it| it.text() == owner);
        let owners = steps.iter().find(names_owner);
        let step = owners.or(steps.last())?.node.statement()?;
        Some(LateClearing { zero_grad, step, steps_owner: owners.is_some() })
    }

    pub fn statement(&self) -> String {
        let owner = self.zero_grad.receiver().map_or("optimizer", Node::text);
        format!("{owner}.zero_grad(set_to_none=True)")
    }

    /// Drops the gradients as soon as the optimizer has used them.
    pub fn clear_after_step(&self) -> Option<Change> {
        self.step.insert_after(&self.statement())
    }
}
