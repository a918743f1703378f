//! Only the cycle collector frees these tensors.
//!
//! Objects that refer to each other outlive their last use until Python's collector runs. It runs by the
//! count of objects, and knows nothing of the GPU memory behind them.
//!
//! ```python
//! self.activation = lambda h: leaky_relu(h, self.slope)  # self -> lambda -> self
//! self.activation = nn.LeakyReLU(slope)
//! ```
//!
//! It is reported when a census finds unreachable objects that hold tensors from a line that has run
//! more than once. A cycle that is garbage only because the program is ending is not. The census itself
//! collects nothing.

use vramscope_ledger::{Holder, Place};
use vramscope_libraries::torch::TENSOR;
use vramscope_report::Severity;
use vramscope_source::{Form, Node, Use};
use vramscope_wire::census::{Path, Root, Step};

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::finding::Finding;
use crate::growth::leak::{self, Extent, Leak, Part};
use crate::holders::{Held, is_cycle};
use crate::lines::{self, Label, Line};
use crate::paths::first_container;

pub struct ReferenceCycle<'a> {
    pub extent: Extent<'a>,
    /// The class of the object that the cycle starts at.
    pub class: &'a str,
    pub link: Link<'a>,
}

/// The reference that closes the cycle.
pub enum Link<'a> {
    Traceback,
    Closure {
        attribute: &'a str,
        variable: &'a str,
    },
    BoundMethod {
        attribute: &'a str,
    },
    /// A custom autograd function keeps its output in this attribute of its context.
    AutogradContext {
        attribute: &'a str,
    },
    /// The Python expression that leads back to the object.
    Expression(String),
    Unknown,
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let mut parts = Vec::new();
    for (process, heap) in case.tensor_heaps() {
        for site in &heap.sites {
            let Some(holder) = site.holders.iter().find(|holder| is_cycle(site, holder)) else {
                continue;
            };
            // Censuses are rare, so more may have piled up than one saw, if that was nearly all there was.
            let is_the_rule = holder.blocks > 1 && site.holders[0].bytes == holder.bytes;
            let bytes = if is_the_rule {
                holder.bytes.max(site.series.highest().saturating_sub(site.largest_block))
            } else {
                holder.bytes
            };
            parts.push(Part { bytes, ..Part::held(process, heap, site, holder) });
        }
    }
    leak::group(case, parts).iter().filter_map(|leak| finding(case, leak)).collect()
}

fn finding<'a>(case: &'a Case<'a>, leak: &Leak<'a>) -> Option<Finding<'a>> {
    let holder = leak.holder(|_| true)?;
    let Root::Garbage { class, cycle } = &holder.path.root else { return None };
    let cycle = &holder.path.steps[..holder.path.steps.len().min(*cycle as usize)];
    let attribute = cycle
        .iter()
        .find_map(|step| if let Step::Attribute { name, .. } = step { Some(name.as_str()) } else { None });
    let link = match (attribute, cycle.last()) {
        _ if cycle.iter().any(|step| matches!(step, Step::Traceback { .. })) => Link::Traceback,
        (Some(attribute), Some(Step::Closure { variable, .. })) => Link::Closure { attribute, variable },
        (Some(attribute), Some(Step::Method { .. })) => Link::BoundMethod { attribute },
        (Some(attribute), _) if class == TENSOR && matches!(cycle[0], Step::Inside { .. }) => {
            Link::AutogradContext { attribute }
        }
        (Some(_), _) if matches!(cycle[0], Step::Attribute { .. }) => {
            Link::Expression(first_container(&Path { root: holder.path.root.clone(), steps: cycle.into() }))
        }
        _ => Link::Unknown,
    };
    let evidence = |extent| Evidence::ReferenceCycle(ReferenceCycle { extent, class, link });
    let mut finding = leak.finding(case, Some(holder), Vec::new(), evidence);
    // A library leaves one piece of garbage at start-up now and then, which is not worth an alarm.
    let recurs =
        leak.is_mostly(|part| part.holder.is_some_and(|holder| recurs(holder, part.site.allocations)));
    finding.severity = alarm_if(recurs, leak.bytes, Severity::Warning);
    finding.holder = Some(Held::Path((*holder.path).clone()));
    lines::insert(&mut finding.lines, 1, closing_line(case, cycle, attribute));
    Some(finding)
}

fn recurs(holder: &Holder, allocations: u64) -> bool {
    allocations > 1 && (holder.blocks > 1 || holder.usage.is_some())
}

fn closing_line<'a>(case: &'a Case, cycle: &'a [Step], attribute: Option<&str>) -> Option<Line<'a>> {
    let closure = cycle.iter().find_map(|step| match step {
        Step::Closure { function, file, line, .. } if case.sources.contains_key(file.as_str()) => {
            Some(Line::at(Place::in_users_file(file, *line, function), Label::ClosesCycle))
        }
        _ => None,
    });
    let names = cycle
        .iter()
        .rev()
        .filter_map(|step| if let Step::Attribute { name, .. } = step { Some(name.as_str()) } else { None });
    let assigns = |name: &str| {
        let may_refer_back = |statement: &Node| {
            statement.assignment().is_some_and(|(_, value)| match value.form() {
                Form::Literal => false,
                Form::Sequence(items) | Form::Dict(items) => !items.is_empty(),
                _ => !value.mentions("weakref"),
            })
        };
        let bindings = case.attributes(name).into_iter().filter(|it| matches!(it.usage(), Use::Bound));
        Line::only(case, bindings.filter_map(Node::statement).filter(may_refer_back), Label::ClosesCycle)
    };
    closure.or_else(|| names.chain(attribute).find_map(assigns))
}
