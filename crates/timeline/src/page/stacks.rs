//! The stacks of all machines as one tree, with only the frames that the page shows.

use rustc_hash::FxHashMap;
use serde::Serialize;
use vramscope_ledger::{Code, Stack};
use vramscope_report::Location;
use vramscope_report::render::Style;

const LONGEST_SOURCE_LINE: usize = 200;
/// Deep recursion keeps its innermost frames.
const DEEPEST: usize = 200;

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Place {
    file: String,
    line: u32,
    function: Option<String>,
    source: Option<String>,
    users: bool,
}

#[derive(Default, Serialize)]
pub(crate) struct Stacks {
    places: Vec<Place>,
    /// Each frame's caller and place.
    frames: Vec<(Option<u32>, u32)>,
    #[serde(skip)]
    place_index: FxHashMap<Place, u32>,
    #[serde(skip)]
    frame_index: FxHashMap<(Option<u32>, u32), u32>,
}

/// A stack's innermost frame, and the place that it is blamed on.
pub(crate) type Origin = (Option<u32>, Option<u32>);

pub(crate) fn excerpt(source: &str) -> String {
    source.trim().chars().take(LONGEST_SOURCE_LINE).collect()
}

impl Stacks {
    pub fn of_stack(&mut self, code: &Code, stack: Stack, style: &Style) -> Origin {
        let (places, blamed): (Vec<_>, _) = (code.places(stack).take(DEEPEST).collect(), code.blame(stack));
        let mut origin = (None, None);
        for &place in places.iter().rev() {
            let index = self.place(code.location(place), place.is_users, style);
            origin = (
                Some(self.frame(origin.0, index)),
                if Some(place) == blamed { Some(index) } else { origin.1 },
            );
        }
        origin
    }

    pub fn of_location(&mut self, location: &Location, style: &Style) -> Origin {
        let place = self.place(location.clone(), true, style);
        (Some(self.frame(None, place)), Some(place))
    }

    fn place(
        &mut self,
        Location { file, line, function, source, .. }: Location,
        users: bool,
        style: &Style,
    ) -> u32 {
        let place = Place {
            file: style.shorten(&file).into(),
            line,
            function,
            source: source.as_deref().map(excerpt),
            users,
        };
        *self.place_index.entry(place).or_insert_with_key(|place| {
            self.places.push(place.clone());
            self.places.len() as u32 - 1
        })
    }

    fn frame(&mut self, caller: Option<u32>, place: u32) -> u32 {
        *self.frame_index.entry((caller, place)).or_insert_with(|| {
            self.frames.push((caller, place));
            self.frames.len() as u32 - 1
        })
    }
}
