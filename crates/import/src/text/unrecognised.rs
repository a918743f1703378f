//! Errors that speak of a lack of memory in no wording that is known. They are quoted, and not interpreted.

use crate::text::messages::squeeze;
use crate::text::{Message, mentions};

const LONGEST_QUOTE: usize = 240;

/// `is_raised` says that the line starts with an exception's class.
pub(super) fn read(line: &str, is_raised: bool) -> Option<Message> {
    let lack = regex!(concat!(
        r"(?i-u)out[ _]?of[ _]?(?:device|host|gpu|system|video)?[ _]?memory|\boom\b|memory (?:is )?exhausted",
        r"|(?:insufficient|not enough|no enough|no more)[a-z ]{0,24}(?:memory|vram)|memory (?:is )?(?:not enough|insufficient)",
        r"|(?:failed to|cannot|can't|could not|couldn't|unable to) allocate|(?:memory|buffer) allocation (?:of [0-9a-z ]{1,30})?fail",
    ))
    .find(line)?;
    // People write about errors too, and a traceback shows the source that handles them.
    let is_reported =
        regex!(r"(?-u)\b(?:ERROR|FATAL)\b|(?:[Ee]rror|[Ff]atal|panic):").is_match(&line[..lack.start()]);
    let is_whole_line =
        line[..lack.start()].trim().is_empty() && line.trim_start().starts_with(char::is_uppercase);
    let is_source =
        regex!(r"^\s*(?:[-> ]*[0-9]+ +)?(?:(?:if|elif|except|raise|print|assert)[ (]|#|logg)").is_match(line);
    let is_survived = regex!(r"(?i-u)warn|retry|ignoring|skipping|falling back").is_match(line);
    let [before, after] =
        [&line[..lack.start()], &line[lack.end()..]].map(|side| squeeze(side).collect::<String>());
    let is_mention = !is_raised && mentions::is_mention(&before, &after);
    let quote = || line.trim().chars().take(LONGEST_QUOTE).collect();
    ((is_raised || is_reported || is_whole_line) && !is_source && !is_survived && !is_mention)
        .then(|| Message::Unrecognised { quote: quote() })
}
