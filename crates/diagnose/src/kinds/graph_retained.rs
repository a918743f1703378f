//! An autograd graph lives on across steps.
//!
//! A tensor that needs gradients keeps the graph that made it, and the graph keeps its saved
//! activations until a backward pass runs through them. So a running sum, a list of outputs or a buffer
//! filled by `copy_` can keep every step alive.
//!
//! ```python
//! total += error           # keeps this step's graph
//! total += error.detach()  # keeps a number
//! ```
//!
//! It is reported when memory held through a `grad_fn` piles up, and no backward pass uses it. That is an
//! error if it is still growing at the end of its loop, and a warning if it is dropped now and then, as a
//! summed validation loss is. Losses that are summed and then backpropagated together are left alone, as are
//! graphs that wait in a queue for their pass.
//!
//! [`vramscope fix`](../fix.md) adds the `.detach()`.

use vramscope_ledger::{BackwardSite, Holder, Stack};
use vramscope_report::{Bytes, Finding, Kind, Location, Severity};
use vramscope_source::{Form, How, Node, Store};
use vramscope_wire::census::Step;

use crate::case::{Case, inserted};
use crate::edits::{Patch, cut, no_grad, with_fix};
use crate::growth::fate::{self, Fate};
use crate::growth::leak::{Leak, Part};
use crate::growth::trend::{Course, RISES_TO_JUDGE, RISES_TO_MENTION, Trend};
use crate::libraries::torch::{Cut, is_differentiated};
use crate::paths::{first_container, has_graph};
use crate::retainer::{self, Retainer};
use crate::thresholds::{WORTH_AN_ALARM, is_half_or_more, is_most};

/// The tensors that keep the graph are part of the leak too, and may be the larger part.
const GRAPHS_SHARE: f64 = 0.25;

pub fn claims(case: &Case, leak: &Leak) -> bool {
    let is_saved =
        |part: &Part| part.holder.is_none() && is_half_or_more(part.site.saved, part.site.most_blocks);
    leak.share(is_graph) > GRAPHS_SHARE
        || (leak.share(is_saved) > GRAPHS_SHARE
            && (leak.is_beyond_python() || keeps_whole_passes(case, leak)))
}

/// Where no census says, events do: a graph keeps all that a forward pass saved, and a container only some of it.
fn keeps_whole_passes(case: &Case, leak: &Leak) -> bool {
    let Part { process, heap, site, trend, .. } = *leak.lead();
    let saving = || heap.sites.iter().filter(|other| other.call == site.call && other.saved > 0);
    let growing = saving().filter(|other| other.climb.latest.rises >= RISES_TO_MENTION).count() as u64;
    // A job that stopped early may have been on its way to a pass.
    let has_had_its_chance = case.has_finished(process) || trend.is_some_and(|trend| trend.backwards() > 0);
    site.call.is_some() && has_had_its_chance && growing > 1 && is_most(growing, saving().count() as u64)
}

fn is_graph(part: &Part) -> bool {
    part.holder.is_some_and(|holder| has_graph(&holder.path))
}

/// A graph that piles up, and what the user's code does with it.
struct Graph<'a> {
    leak: &'a Leak<'a>,
    /// The largest part that is held through the graph.
    lead: &'a Part<'a>,
    trend: Trend<'a>,
    holder: Option<&'a Holder>,
    retainer: Option<Retainer<'a>>,
    stores: Vec<Store<'a>>,
}

pub fn finding<'a>(case: &'a Case, leak: &'a Leak<'a>) -> Option<Finding> {
    let lead = leak.parts.iter().find(|part| is_graph(part)).unwrap_or(leak.lead());
    let holder = leak.holder(has_graph);
    let retainer = leak.retainer(case, holder);
    let stores =
        retainer.as_ref().map_or(Vec::new(), |retainer| retainer.stores(case, lead.site.stack, Cut::Detach));
    let graph = Graph { leak, lead, trend: lead.trend?, holder, retainer, stores };
    if graph.is_used() || (graph.trend.course != Course::Growing && graph.is_one_forward_pass(case)) {
        return None;
    }
    let mut finding = leak.finding(
        case,
        Kind::GraphRetained,
        "is kept by an autograd graph",
        holder,
        retainer::locations(case, &graph.stores),
    );
    finding.holder = finding.holder.or(graph.retainer.as_ref().map(Retainer::as_holder));
    if graph.awaits_its_pass(case) {
        let fix = "this graph is kept for a backward pass that is still to come, so .detach() would break it. Call \
                   backward() on each piece as it is made, which adds up the same gradients, or put fewer pieces in one pass";
        let finding = Finding { severity: Severity::Note, growth: None, details: Vec::new(), ..finding };
        return (!graph.is_one_forward_pass(case) && !graph.stores.is_empty())
            .then(|| with_fix(case, finding, fix, None));
    }
    // A graph that no pass uses is no buffer, however small a part of the run it took.
    let is_sure = graph.trend.run.rises >= RISES_TO_JUDGE && leak.bytes >= WORTH_AN_ALARM;
    let severity = finding.severity.max(if is_sure { Severity::Warning } else { Severity::Note });
    Some(graph.cure(case, Finding { severity, ..finding }))
}

impl<'a> Graph<'a> {
    /// The passes that ran while it grew.
    fn passes(&self) -> impl Iterator<Item = (Stack, BackwardSite)> {
        let passes = self.lead.process.backward_sites.iter().map(|(&stack, &pass)| (stack, pass));
        passes.filter(|_| self.trend.backwards() > 0)
    }

    /// Whether a backward pass ran through what was kept.
    fn is_used(&self) -> bool {
        let is_used = |part: &Part| {
            part.trend.is_some_and(|trend| {
                is_half_or_more(trend.run.used, trend.bytes)
                    || (trend.course != Course::Growing && part.site.used_later > 0)
            })
        };
        // A pass that retains its graph frees nothing, and so leaves no trace of what it used.
        let mut passes = self.lead.process.backward_sites.values();
        let is_untraceable = passes.any(|pass| pass.retain_graph && (pass.accumulates || !pass.create_graph));
        self.leak.share(is_used) > GRAPHS_SHARE || (self.trend.course != Course::Growing && is_untraceable)
    }

    /// Whether it is only a value that goes through layer after layer, as in `hidden = layer(hidden)`.
    fn is_one_forward_pass(&self, case: &Case) -> bool {
        let feeds_a_call = |store: &Store| {
            let mut arguments = store.value.calls().flat_map(|call| call.arguments());
            arguments.any(|argument| store.target.last_name().is_some_and(|name| argument.mentions(name)))
        };
        let is_collected = self
            .retainer
            .as_ref()
            .and_then(|retainer| retainer.steps)
            .is_some_and(|(_, within)| !within.is_empty());
        let mut callers =
            self.lead.site.call.into_iter().flat_map(|call| case.ledger.code.places(call.caller));
        let is_in_comprehension = callers.any(|place| {
            case.sources
                .get(place.file)
                .is_some_and(|source| source.loops_at(place.line).iter().any(|it| it.collects()))
        });
        self.trend.backwards() == 0
            && self.stores.iter().all(feeds_a_call)
            && (!self.stores.is_empty() || !(is_collected || is_in_comprehension))
    }

    /// Whether the job stopped, or is still running, before the pass that the source leads to.
    fn awaits_its_pass(&self, case: &Case) -> bool {
        let process = self.lead.process;
        let will_train = !process.census.optimizers.is_empty() && !process.census.in_eval_mode;
        let leads_to_one =
            self.retainer.as_ref().map_or(will_train, |retainer| retainer.may_reach_backward(will_train));
        process.backwards == self.trend.start.backwards && !case.has_finished(process) && leads_to_one
    }

    fn cure(&self, case: &'a Case, finding: Finding) -> Finding {
        let by_source = self.retainer.as_ref().filter(|retainer| retainer.steps.is_none());
        let holder = self.holder.filter(|_| by_source.is_none());
        let name = holder.map(|holder| holder.path.expression().0).or(by_source.map(|it| it.name.into()));
        let pointing_at = |stack: Stack, label: &str| Finding {
            locations: inserted(&finding.locations, 1 + self.stores.len().min(1), case.blame(stack, label)),
            ..finding.clone()
        };
        let is_in_grad = self.holder.is_none_or(|holder| holder.path.steps.contains(&Step::Grad));
        if let Some((stack, _)) =
            self.passes().find(|(_, pass)| pass.create_graph && pass.accumulates && is_in_grad)
        {
            let label = "create_graph=True stores a gradient in .grad whose graph refers back to the tensor, a cycle that gc cannot see";
            let fix = "get the gradient with torch.autograd.grad(output, input, create_graph=True) in place of \
                       backward(create_graph=True), or set the tensor's .grad to None after each use";
            return with_fix(case, pointing_at(stack, label), fix, None);
        }
        let is_carried = self
            .stores
            .iter()
            .all(|store| matches!(store.how, How::Derived | How::Augmented | How::InPlace(_)));
        let scopes: Vec<Node> = self.stores.iter().map(|store| store.target.scope()).collect();
        let is_beside_store = |stack: Stack| {
            scopes.is_empty() || case.statement(stack).is_some_and(|it| scopes.contains(&it.scope()))
        };
        if let Some((stack, _)) =
            self.passes().find(|&(stack, pass)| pass.create_graph && is_carried && is_beside_store(stack))
        {
            let name = self.retainer.as_ref().map_or("the result", |retainer| retainer.name);
            let fix = format!(
                "no outer backward pass follows these updates, so they need not be differentiable: pass create_graph=False \
                 here when not training, and start each turn from .detach().requires_grad_() of each tensor in {name}. \
                 The inner loop needs gradients, so torch.no_grad() would break it"
            );
            return with_fix(
                case,
                pointing_at(stack, "create_graph=True keeps each turn's graph for an outer pass"),
                fix,
                None,
            );
        }
        let retaining =
            self.passes().find(|(_, pass)| pass.retain_graph && !pass.create_graph && pass.calls > 1);
        if let Some(((stack, _), name)) = retaining.zip(name.as_ref()).filter(|_| is_carried) {
            let what = match holder.map(|holder| first_container(&holder.path)).filter(|it| it != name) {
                Some(container) => format!(".detach() on each tensor in {container}"),
                None => format!("{name} = {name}.detach()"),
            };
            let fix = format!("cut the history once a step with {what}, and remove retain_graph=True");
            let finding = pointing_at(stack, "retain_graph=True keeps the activations after this pass");
            return with_fix(case, finding, fix, self.truncating(case, stack));
        }
        self.detaching(case, finding, name.as_deref())
    }

    /// Gradients then no longer reach earlier steps, so the results change.
    fn truncating(&self, case: &'a Case, pass: Stack) -> Option<Patch<'a>> {
        let statement = case.statement(pass)?;
        let call = statement.calls().find(|call| call.name() == Some("backward"))?;
        let state = self.stores.iter().find(|store| store.target.scope() == statement.scope())?.target;
        let cut = match self.retainer.as_ref()?.steps?.1 {
            [] => format!("{0} = {0}.detach()", state.text()),
            [Step::Item { container }] if container == "tuple" => {
                format!("{0} = tuple(part.detach() for part in {0})", state.text())
            }
            _ => return None,
        };
        let is_only_pass =
            self.passes().count() == 1 && matches!(state.form(), Form::Name(_) | Form::Attribute(..));
        let changes = vec![
            (statement, call.remove_keyword("retain_graph")?),
            (statement, statement.insert_after(&cut)?),
        ];
        Patch::new(changes, false).filter(|_| is_only_pass)
    }

    /// Each call of a model that made a part of the graph, if the largest part's can be changed.
    fn without_gradients(&self, case: &'a Case) -> Option<Patch<'a>> {
        let mut parts: Vec<&Part> = self.leak.parts.iter().filter(|part| is_graph(part)).collect();
        parts.sort_by_key(|part| no_grad::model_call(case, part.site));
        parts.dedup_by_key(|part| no_grad::model_call(case, part.site));
        let others = parts.into_iter().filter_map(|part| no_grad::patch(case, part.process, part.site));
        Patch::joined(
            [no_grad::patch(case, self.lead.process, self.lead.site)?].into_iter().chain(others).collect(),
        )
    }

    fn detaching(&self, case: &'a Case, finding: Finding, name: Option<&str>) -> Finding {
        let (process, never_trains) = (self.lead.process, self.trend.backwards() == 0);
        let is_proved = self.passes().all(|(_, pass)| !pass.retain_graph)
            && (case.has_finished(process) || !never_trains);
        let is_an_input = self.retainer.iter().flat_map(|it| &it.references).any(|&it| is_differentiated(it));
        // A pass may start from a few of the tensors that are kept, such as the latest.
        let is_partly_used = self.leak.parts.iter().any(|part| part.site.used > 0)
            && self.retainer.as_ref().is_some_and(|retainer| retainer.may_reach_backward(false));
        let detach = self.retainer.as_ref().filter(|_| !is_partly_used).and_then(|retainer| {
            let is_safe = is_proved || !retainer.may_reach_backward(true);
            match is_an_input {
                true => cut::new_leaf(retainer, &self.stores, is_safe),
                false => cut::patch(case, self.leak, retainer, &self.stores, Cut::Detach, is_safe),
            }
        });
        let kept = self
            .retainer
            .as_ref()
            .map(|retainer| retainer.name)
            .or(name)
            .unwrap_or("whatever outlives the step");
        let mut fix = match (
            self.stores.first().map(|store| store.how),
            detach.as_ref().and_then(Patch::quote),
        ) {
            _ if is_partly_used => format!(
                "a backward pass starts from some of what {kept} holds: give that pass its tensor directly, and put only \
                 a .detach() of each in {kept}"
            ),
            (_, Some(edited)) if is_an_input => format!("start each turn from a new leaf: `{edited}`"),
            _ if is_an_input => format!(
                "start each turn from a new leaf: .detach().requires_grad_() of each tensor in {kept}"
            ),
            (Some(How::InPlace(_)), Some(edited)) => format!("copy without history: `{edited}`"),
            (Some(How::InPlace(method)), None) => {
                format!(
                    "autograd records {method}, so write without history: .detach() its argument, or call it under torch.no_grad()"
                )
            }
            (_, Some(edited)) => {
                format!("keep the value without its history: `{edited}` (or .item() for a single number)")
            }
            _ => format!(
                "call .detach() on each tensor that goes into {kept} (or .item() for a single number)"
            ),
        };
        // Detached, each turn would still build a graph that is worth an alarm of its own.
        let is_large = self.leak.recorded / (self.trend.run.rises + 1) >= WORTH_AN_ALARM;
        let without_gradients =
            self.without_gradients(case).filter(|_| !is_an_input && (is_large || detach.is_none()));
        let mut finding = finding;
        if let Some(&(statement, _)) = without_gradients.as_ref().and_then(|patch| patch.changes.first()) {
            fix = format!(
                "no backward pass uses the model's call at line {}, so put it under `with torch.no_grad():`. Or {fix}",
                statement.line()
            );
            finding.locations = inserted(
                &finding.locations,
                2,
                Some(Location { columns: None, ..case.span(statement, "runs with gradients enabled") }),
            );
        } else if never_trains {
            fix += ". No backward pass ran meanwhile: if none should, put the loop under torch.no_grad()";
        }
        let mut patch = without_gradients.or(detach);
        let is_kept = |part: &&Part| {
            let trend = part
                .trend
                .filter(|trend| trend.course == Course::Growing && part.holder.is_some() && !is_graph(part));
            trend.is_some_and(|trend| {
                matches!(fate::of(case, part, &trend, self.retainer.as_ref()), Fate::Kept)
            })
        };
        let left: u64 = self.leak.parts.iter().filter(is_kept).map(|part| part.bytes).sum();
        if left >= WORTH_AN_ALARM {
            fix += &format!(
                ". The tensors themselves are {} of it, and would still pile up: keep less of each",
                Bytes(left)
            );
            patch = None;
        }
        with_fix(case, Finding { saves_bytes: Some(self.leak.bytes - left), ..finding }, fix, patch)
    }
}
