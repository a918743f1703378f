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
use vramscope_report::{Finding, Kind, Location, Severity};
use vramscope_source::{Form, Node, Use};
use vramscope_wire::census::{Path, Root, Step};

use crate::case::{Case, alarm_if, inserted};
use crate::growth::leak::{self, Leak, Part};
use crate::holders::is_cycle;
use crate::paths::first_container;

pub fn check<'a>(case: &'a Case<'a>) -> Vec<Finding> {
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

fn finding(case: &Case, leak: &Leak) -> Option<Finding> {
    let holder = leak.holder(|_| true)?;
    let Root::Garbage { class, cycle } = &holder.path.root else { return None };
    let cycle = &holder.path.steps[..holder.path.steps.len().min(*cycle as usize)];
    let finding = leak.finding(
        case,
        Kind::ReferenceCycle,
        "is garbage that waits for the cycle collector",
        Some(holder),
        Vec::new(),
    );
    let attribute = cycle
        .iter()
        .find_map(|step| if let Step::Attribute { name, .. } = step { Some(name.as_str()) } else { None });
    let fix = match (attribute, cycle.last()) {
        _ if cycle.iter().any(|step| matches!(step, Step::Traceback { .. })) => {
            "a frame keeps an exception whose traceback keeps that frame: keep str(error) in its place, or del the variable before returning".into()
        }
        (Some(name), Some(Step::Closure { variable, .. })) => {
            format!("{class}.{name} holds a function that closes over {variable}: have it capture only the values that it needs, or make it a method or a module")
        }
        (Some(name), Some(Step::Method { .. })) => {
            format!("{class}.{name} holds one of the object's own bound methods: remove it when done, or hold it through weakref.WeakMethod")
        }
        (Some(name), _) if class == "Tensor" && matches!(cycle[0], Step::Inside { .. }) => {
            format!("a custom autograd function keeps its own output as ctx.{name}: use ctx.save_for_backward and ctx.saved_tensors")
        }
        (Some(_), _) if matches!(cycle[0], Step::Attribute { .. }) => {
            let way_back = first_container(&Path { root: holder.path.root.clone(), steps: cycle.into() });
            format!("break the cycle at {way_back}: set it to None when done, or make the way back a weakref")
        }
        _ => "break the cycle: clear one of its references when done, or make one a weakref".into(),
    };
    // A library leaves one piece of garbage at start-up now and then, which is not worth an alarm.
    let recurs =
        leak.is_mostly(|part| part.holder.is_some_and(|holder| recurs(holder, part.site.allocations)));
    Some(Finding {
        holder: Some(holder.path.to_string()),
        severity: alarm_if(recurs, leak.bytes, Severity::Warning),
        locations: inserted(&finding.locations, 1, closing_line(case, cycle, attribute)),
        fix: Some(format!("{fix}. Calling gc.collect() after each use also frees it")),
        ..finding
    })
}

fn recurs(holder: &Holder, allocations: u64) -> bool {
    allocations > 1 && (holder.blocks > 1 || holder.usage.is_some())
}

fn closing_line(case: &Case, cycle: &[Step], attribute: Option<&str>) -> Option<Location> {
    const LABEL: &str = "the cycle is closed here";
    let closure = cycle.iter().find_map(|step| match step {
        Step::Closure { function, file, line, .. } if case.sources.contains_key(file.as_str()) => {
            Some(case.at(Place { file, line: *line, function, is_users: true }, LABEL))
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
        case.only(bindings.filter_map(Node::statement).filter(may_refer_back), LABEL)
    };
    closure.or_else(|| names.chain(attribute).find_map(assigns))
}
