//! A kept exception keeps its frames' tensors.
//!
//! An exception holds its traceback, the traceback holds each frame that it passed through, and a frame
//! holds its local variables: the whole failed step. The same goes for a retry inside an `except` block,
//! which runs while the first attempt's tensors are still alive.
//!
//! ```python
//! except FloatingPointError as error:
//!     skipped.append(error)       # keeps the step
//!     skipped.append(str(error))  # keeps the message
//! ```
//!
//! It is reported when memory that is held only through a traceback grows, lasts, or is in the way when
//! an allocation fails.
//!
//! [`vramscope fix --unsafe`](../fix.md) keeps the exception without its traceback.

use vramscope_report::{Finding, Kind};
use vramscope_source::{Form, Store};
use vramscope_wire::census::{Root, Step};

use crate::case::Case;
use crate::edits::{Patch, with_fix};
use crate::growth::leak::{self, Leak};
use crate::libraries::torch::Cut;
use crate::paths::has_traceback;
use crate::retainer;
use crate::thresholds::CENSUSES_TO_LAST;

pub fn claims(leak: &Leak) -> bool {
    leak.is_mostly(|part| part.holder.is_some_and(|holder| has_traceback(&holder.path)))
}

/// Frames that last, or are in the way, without growing in number.
pub fn check<'a>(case: &'a Case<'a>) -> Vec<Finding> {
    let leaks = leak::held(case, |_, holder| {
        has_traceback(&holder.path) && (holder.sightings >= CENSUSES_TO_LAST || holder.at_failure)
    });
    leaks.iter().map(|leak| finding(case, leak)).filter(Finding::is_alarm).collect()
}

pub fn finding<'a>(case: &'a Case, leak: &'a Leak<'a>) -> Finding {
    let holder = leak.holder(has_traceback);
    let retainer = leak.retainer(case, holder);
    let stores = retainer
        .as_ref()
        .map_or(Vec::new(), |retainer| retainer.stores(case, leak.lead().site.stack, Cut::Drop));
    let is_log_record = |step: &Step| matches!(step, Step::Attribute { name, .. } if name == "exc_info");
    let is_being_handled = holder.is_some_and(|holder| holder.path.root == Root::Handling);
    let fix = match retainer.map(|retainer| retainer.name) {
        _ if holder.is_some_and(|holder| holder.path.steps.iter().any(is_log_record)) => {
            "a log record that is kept keeps its exc_info: log traceback.format_exc() as text in its place, or use a handler that keeps no records".into()
        }
        Some(name) if !is_being_handled => format!(
            "put the exception's text in {name}, not the exception: str(error), or traceback.format_exc() for the whole trace. \
             If the object is needed, keep error.with_traceback(None)"
        ),
        _ => "leave the except block before trying again: set a flag in it, and retry after it".into(),
    };
    let what = "is kept by the frames in an exception's traceback";
    let finding =
        leak.finding(case, Kind::ExceptionPinsFrames, what, holder, retainer::locations(case, &stores));
    with_fix(case, finding, fix, without_tracebacks(&stores))
}

/// Code that prints or raises the exception later would no longer show where it came from.
fn without_tracebacks<'a>(stores: &[Store<'a>]) -> Option<Patch<'a>> {
    let items = stores.iter().flat_map(|store| match store.value.form() {
        Form::Sequence(items) | Form::Dict(items) => items,
        _ => vec![store.value],
    });
    let caught = items.filter(|item| item.is_caught_exception());
    Patch::new(
        caught
            .map(|error| (error, error.replace(format!("{}.with_traceback(None)", error.text()))))
            .collect(),
        false,
    )
}
