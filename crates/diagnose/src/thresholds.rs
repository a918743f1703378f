//! The thresholds that several rules share. Each rule names its own at the top of its file.

use vramscope_report::MIB;

/// Growth or waste below this is no alarm.
pub const WORTH_AN_ALARM: u64 = 32 * MIB;
/// What this many censuses have found is not there by the accident of one's timing.
pub const CENSUSES_TO_LAST: u64 = 2;
