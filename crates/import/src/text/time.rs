//! The times that loggers and monitors print, in seconds. Only their differences are used, so zones do not matter.

use chrono::NaiveDateTime;

/// The first in a text: `2031/01/02 03:04:05.678`, or `Thu Jan  2 03:04:05 2031`.
pub(super) fn find(text: &str) -> Option<f64> {
    let numeric =
        regex!(r"([0-9]{4})[-/]?([0-9]{2})[-/]?([0-9]{2})[T ]+([0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]{1,9})?)");
    let worded = regex!(r"[A-Z][a-z]{2} +[0-9]{1,2} [0-9]{2}:[0-9]{2}:[0-9]{2} [0-9]{4}");
    let time = match numeric.captures(text).map(|found| found.extract()) {
        Some((_, [year, month, day, time])) => {
            NaiveDateTime::parse_from_str(&[year, month, day, time].join(" "), "%Y %m %d %T%.f")
        }
        None => NaiveDateTime::parse_from_str(worded.find(text)?.as_str(), "%b %e %T %Y"),
    };
    Some(time.ok()?.and_utc().timestamp_millis() as f64 / 1e3)
}
