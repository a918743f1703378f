//! The thresholds that several rules share. Each rule names its own at the top of its file.

use vramscope_report::MIB;

/// Growth or waste below this is no alarm.
pub const WORTH_AN_ALARM: u64 = 32 * MIB;
/// What this many censuses have found is not there by the accident of one's timing.
pub const CENSUSES_TO_LAST: u64 = 2;

/// A vote among blocks or bytes, where a few of them may be something else that the same line makes.
pub fn is_half_or_more(part: u64, whole: u64) -> bool {
    part >= whole.div_ceil(2)
}

/// The same vote, where a tie is not enough.
pub fn is_most(part: u64, whole: u64) -> bool {
    part > whole / 2
}
