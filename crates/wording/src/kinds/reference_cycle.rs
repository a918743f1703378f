use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::reference_cycle::{Link, ReferenceCycle};

use crate::finding::Words;
use crate::leak;

pub fn words(finding: &Finding, ReferenceCycle { extent, class, link }: &ReferenceCycle) -> Words {
    let fix = match link {
        Link::Traceback => {
            "a frame keeps an exception whose traceback keeps that frame: keep str(error) in its \
                            place, or del the variable before returning"
                .into()
        }
        Link::Closure { attribute, variable } => format!(
            "{class}.{attribute} holds a function that closes over {variable}: have it capture only the values \
             that it needs, or make it a method or a module"
        ),
        Link::BoundMethod { attribute } => format!(
            "{class}.{attribute} holds one of the object's own bound methods: remove it when done, or hold it \
             through weakref.WeakMethod"
        ),
        Link::AutogradContext { attribute } => format!(
            "a custom autograd function keeps its own output as ctx.{attribute}: use ctx.save_for_backward and \
             ctx.saved_tensors"
        ),
        Link::Expression(link) => {
            format!("break the cycle at {link}: set it to None when done, or make the way back a weakref")
        }
        Link::Unknown => {
            "break the cycle: clear one of its references when done, or make one a weakref".into()
        }
    };
    let fix = format!("{fix}. Calling gc.collect() after each use also frees it");
    leak::words(finding, extent, "is garbage that waits for the cycle collector", fix)
}
