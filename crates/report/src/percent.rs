//! Thresholds that are shares of a size or a count.

/// A share of some whole.
#[derive(Clone, Copy)]
pub struct Percent(pub f64);

impl Percent {
    pub fn of(self, whole: u64) -> u64 {
        (whole as f64 * self.0 / 100.0) as u64
    }

    /// Whether `part` is at least this share of `whole`.
    pub fn is_reached(self, part: u64, whole: u64) -> bool {
        part as f64 * 100.0 >= whole as f64 * self.0
    }
}
