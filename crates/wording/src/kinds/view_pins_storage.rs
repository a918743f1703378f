use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::view_pins_storage::ViewPinsStorage;
use vramscope_report::Bytes;

use crate::finding::Words;
use crate::leak;

pub fn words(finding: &Finding, ViewPinsStorage { extent, viewed, edited }: &ViewPinsStorage) -> Words {
    let fix = match edited {
        Some(edited) => format!("copy the slice, so that the rest can be freed: `{edited}`"),
        None => "call .clone() on each slice that is kept, so that the rest can be freed".into(),
    };
    leak::words(finding, extent, &format!("is pinned by views that use only {} of it", Bytes(*viewed)), fix)
}
