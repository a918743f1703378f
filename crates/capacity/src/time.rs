//! The order of a step's events.

/// A moment in a step. Recorded events are numbered from the step's start, and a replay puts new ones between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    event: i64,
    /// Orders the moments around one event, which itself has 0.
    slot: i64,
}

/// A number of events.
pub type Events = i64;

impl Time {
    /// The birth of a tensor that was made before the step.
    pub const BEFORE: Time = Time::at(-1);
    pub const START: Time = Time::at(0);
    /// The death of a tensor that outlives the step.
    pub const NEVER: Time = Time::at(i64::MAX);

    pub const fn at(event: i64) -> Time {
        Time { event, slot: 0 }
    }

    pub fn later_by(self, events: Events) -> Time {
        if self == Time::NEVER { self } else { Time { event: self.event + events, ..self } }
    }

    pub fn next_event(self) -> Time {
        self.later_by(1)
    }

    pub fn since(self, earlier: Time) -> Events {
        self.event - earlier.event
    }

    /// A moment that is later than this one, and earlier than the next event.
    pub fn just_after(self) -> Time {
        if self == Time::NEVER { self } else { Time { slot: self.slot + 1, ..self } }
    }

    /// A moment that is earlier than this one, and later than the previous event.
    pub fn just_before(self) -> Time {
        self.slots_before(1)
    }

    /// Any number of moments fit between two events. This is the one that is so many before this one.
    pub fn slots_before(self, slots: usize) -> Time {
        if self == Time::NEVER { self } else { Time { slot: self.slot - slots as i64, ..self } }
    }

    /// The death of a temporary that is born now, and that the next tensor is computed from.
    pub fn after_next_event(self) -> Time {
        self.next_event().just_after()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_moments_fall_between_events() {
        let (first, second) = (Time::at(4), Time::at(5));
        let moments = [first, first.just_after(), second.slots_before(1000), second.just_before(), second];
        assert!(moments.is_sorted_by(|earlier, later| earlier < later));
        assert!(second < first.after_next_event() && first.after_next_event() < Time::at(6).just_before());
    }

    #[test]
    fn never_does_not_move() {
        let moved = [Time::NEVER.later_by(-3), Time::NEVER.after_next_event(), Time::NEVER.just_before()];
        assert_eq!(moved, [Time::NEVER; 3]);
    }
}
