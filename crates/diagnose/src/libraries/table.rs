//! One row of a library's table: the signs that show an object, and its cure.

use vramscope_ledger::Stack;
use vramscope_wire::census::{Path, Root, Step};

use crate::case::Case;
use crate::paths::growing_container;

/// An object in which tensors pile up.
pub struct Known {
    /// Any one of them shows it.
    pub(super) signs: &'static [Sign],
    /// Absent where it grows by design, within a bound of its own.
    pub cure: Option<Cure>,
}

pub struct Cure {
    /// What to call the object. Here and in `fix`, `{name}` is the user's name for it.
    pub holder: &'static str,
    pub fix: &'static str,
    /// The user's calls that start it, and their label.
    pub calls: &'static [&'static str],
    pub label: &'static str,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It keeps them until it is told to stop.
    None,
    /// It gathers them for work of its own and then lets them go, but the user never asked for that.
    Hidden,
    /// They are the result that the user asked for.
    Requested,
}

impl Cure {
    pub(super) const PLAIN: Cure =
        Cure { holder: "{name}", fix: "", calls: &[], label: "kept here", purpose: Purpose::None };
}

pub(super) enum Sign {
    /// The path has this attribute, of an object whose class's name ends so. An empty name is any.
    Attribute(&'static str, &'static str),
    /// The path goes into a container in such an attribute.
    Items(&'static str, &'static str),
    /// The path goes through one of the many callbacks in a container whose name ends so.
    Callbacks(&'static str),
    /// The path goes through an object with no named references, whose class's name has this in it.
    Inside(&'static str),
    /// The path goes into a dict that lies directly inside an object of this class.
    DictInside(&'static str),
    /// The path has an object of a class that the user takes from this package.
    Package(&'static str),
    /// The path starts at a variable in a file whose path has this in it. An empty name is any.
    Variable(&'static str, &'static str),
    /// It was allocated under this function, in a file whose path has this in it. An empty name is any.
    Frame(&'static str, &'static str),
    Both(&'static Sign, &'static Sign),
}

impl Sign {
    pub(super) fn shows(&self, case: &Case, path: Option<&Path>, allocated: Stack) -> bool {
        let steps = path.map_or(&[][..], |path| &path.steps);
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let mut attributes = steps.iter().enumerate().filter_map(|(index, step)| match step {
            Step::Attribute { name, class } => Some((name, class, &steps[index + 1..])),
            _ => None,
        });
        match *self {
            Sign::Attribute(owner, wanted) => attributes.any(|(name, class, _)| class.ends_with(owner) && is(wanted, name)),
            Sign::Items(owner, wanted) => attributes.any(|(name, class, rest)| {
                class.ends_with(owner) && name == wanted && rest.first().and_then(growing_container).is_some()
            }),
            Sign::Both(one, other) => one.shows(case, path, allocated) && other.shows(case, path, allocated),
            Sign::Callbacks(ending) => attributes.any(|(name, _, rest)| {
                name.ends_with(ending) && matches!(rest, [Step::Item { .. }, Step::Method { .. } | Step::Closure { .. }, ..])
            }),
            Sign::Inside(part) => steps.iter().any(|step| matches!(step, Step::Inside { class } if class.contains(part))),
            Sign::DictInside(owner) => steps.windows(2).any(|pair| {
                matches!(pair, [Step::Inside { class }, Step::Item { container }] if class == owner && container.ends_with("Dict"))
            }),
            Sign::Package(package) => {
                attributes.any(|(_, class, _)| case.sources.values().any(|source| source.takes_from(package, class)))
            }
            Sign::Variable(part, wanted) => path.is_some_and(|path| {
                matches!(&path.root, Root::Local { name, file, .. } if file.contains(part) && is(wanted, name))
            }),
            Sign::Frame(part, function) => {
                case.ledger.code.places(allocated).any(|place| place.file.contains(part) && is(function, place.function))
            }
        }
    }
}
