//! Text that names a message without reporting it, as source code and settings do.

/// `before` and `after` are the squeezed text on each side of the message's words.
pub(super) fn is_mention(before: &str, after: &str) -> bool {
    is_tested_for(after) || is_setting(before, after)
}

/// `if "CUDA error: out of memory" in str(error)`
fn is_tested_for(after: &str) -> bool {
    regex!(r#"^[^"']{0,40}["'](?:not)?in(?:str\(|repr\(|e)"#).is_match(after)
}

/// `"retry_on": ["CUDA error: out of memory"]`. A structured log quotes real errors too, so the key decides.
fn is_setting(before: &str, after: &str) -> bool {
    let key_and_value = regex!(concat!(
        r#"(?<key>[a-z_-]+)["']?(?:[:=](?<list>[\[({](?:["'][^"']*["'],)*)?)?"#,
        r#"["'][^"']{0,30}$"#
    ));
    let ends_soon = regex!(r#"^[^"'0-9]{0,30}["']"#).is_match(after);
    let Some(found) = key_and_value.captures(before).filter(|_| ends_soon) else { return false };
    let reports =
        regex!(r"err|exc|fail|fatal|message|msg|reason|cause|detail|log|line|out|trace|status|result|args");
    selects_messages(&found["key"]) || (found.name("list").is_some() && !reports.is_match(&found["key"]))
}

/// Whether a key's name says that its value picks out messages, as `retry_on` does.
pub(super) fn selects_messages(key: &str) -> bool {
    regex!(
        r"(?:[_-](?:on|if)|retryon|patterns?|regex|keywords?|markers?|grep)$|retry[_-]|retryable|ignore[_-]"
    )
    .is_match(key)
}
