//! Undoes what JSON, HTML and terminals do to a line.

use std::borrow::Cow;

use super::mentions::selects_messages;

/// The fields in which log collectors keep the line itself.
const MESSAGE_FIELDS: [&str; 6] = ["log", "message", "msg", "MESSAGE", "textPayload", "data"];

/// The text within a line of JSON or a `repr`, which may be several lines.
pub(super) fn unquote(line: &str) -> Cow<'_, str> {
    if let Some(text) = collected_line(line).or_else(|| json_strings(line)) {
        return Cow::Owned(text);
    }
    // `C:\new\train.py` holds no escapes, so it takes one that no path would have.
    let escaped = regex!(
        r#"\\(?:n[ \[|+]|n(?:torch\.|Traceback|[A-Za-z]+Error|Currently)|u00[01]|x0[0-9]|x1b|033\[)|File \\""#
    );
    if line.contains('\\') && escaped.is_match(line) {
        Cow::Owned(unescape(line))
    } else {
        Cow::Borrowed(line)
    }
}

/// A record of Docker, journald or a structured logger that holds nothing else of interest.
fn collected_line(line: &str) -> Option<String> {
    let is_record = line.starts_with('{') && line.ends_with('}');
    let record: serde_json::Map<_, _> = serde_json::from_str(is_record.then_some(line)?).ok()?;
    let (name, text) = MESSAGE_FIELDS.iter().find_map(|&name| Some((name, record.get(name)?.as_str()?)))?;
    let is_brief = |value: &serde_json::Value| value.to_string().len() < 80;
    record.iter().all(|(key, value)| key == name || is_brief(value)).then(|| text.to_owned())
}

/// The string values of a line that holds only JSON, whole or not, as a notebook's lines do.
fn json_strings(line: &str) -> Option<String> {
    if !regex!(r#"^(?: +"|\s*[\[{][\s\[{]*"|"[^"]*":|".*\\)"#).is_match(line) {
        return None;
    }
    let literal = regex!(r#""(?:[^"\\]|\\.)*"(?:\s*:)?"#);
    let is_punctuation = |between| regex!(r"^(?:[\s\[\]{},0-9.eE+-]|true|false|null)*$").is_match(between);
    // A setting is told from a failure by its key, so such a line keeps its keys.
    let mut keys = regex!(r#""([\w-]+)"\s*:"#).captures_iter(line);
    if keys.any(|key| selects_messages(&key[1].to_lowercase())) {
        return None;
    }
    literal.split(line).all(is_punctuation).then(|| {
        let values = literal.find_iter(line).filter_map(|found| found.as_str()[1..].strip_suffix('"'));
        values.map(|value| unescape(value.strip_suffix("\\n").unwrap_or(value)) + "\n").collect()
    })
}

fn unescape(text: &str) -> String {
    let escape = regex!(r#"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|033|[nrtb"'/\\])"#);
    let replaced = escape.replace_all(text, |found: &regex::Captures| {
        let character = match &found[0][1..] {
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "b" => '\x08',
            "033" => '\x1b',
            code if code.len() > 1 => {
                u32::from_str_radix(&code[1..], 16).ok().and_then(char::from_u32).unwrap_or(' ')
            }
            itself => itself.as_bytes()[0].into(),
        };
        character.to_string()
    });
    replaced.into_owned()
}

/// One line as a terminal or browser would show it, less any progress bar.
pub(super) fn plain(line: &str) -> String {
    let mut text = line.to_owned();
    let mut replace = |pattern: &regex::Regex, with: &str| {
        if let Cow::Owned(changed) = pattern.replace_all(&text, with) {
            text = changed;
        }
    };
    // Pastes lose the escape character, or show it as a symbol.
    replace(
        regex!(concat!(
            r"(?:\x1b|\^\[|#033|[␛←\u{fffd}])\[[0-9;?]*[A-Za-z]",
            r"|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(B|\[[0-9]{1,2}(?:;[0-9]{1,3})*m"
        )),
        "",
    );
    replace(regex!(r"^[^|]*?[0-9]%\|[^|]*\| *[^ ]+ \[[^\]]*\]"), "");
    // Colab and VS Code paste a frame's file or line as a Markdown link.
    if line.contains("](") {
        replace(regex!(r"\[([^\[\]]*)\]\((?:https?|file|vscode-[a-z-]+):[^)\s]*\)"), "$1");
    }
    if text.contains('&') {
        for (entity, character) in [
            ("&gt;", ">"),
            ("&lt;", "<"),
            ("&quot;", "\""),
            ("&#39;", "'"),
            ("&#x27;", "'"),
            ("&nbsp;", " "),
            ("&amp;", "&"),
        ] {
            text = text.replace(entity, character);
        }
    }
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text;
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            // PyTorch 2.3 writes the device's index as a raw byte.
            '\x01'..='\x0f' if shown.ends_with("GPU ") => shown += &(character as u32).to_string(),
            '“' | '”' => shown.push('"'),
            '‘' | '’' => shown.push('\''),
            '\u{feff}' | '\u{200b}' => {}
            '\t' => shown.push('\t'),
            blank if blank.is_whitespace() => shown.push(' '),
            control if control.is_control() => {}
            other => shown.push(other),
        }
    }
    shown
}
