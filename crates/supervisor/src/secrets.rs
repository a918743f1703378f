//! Keeps credentials on a command line out of recordings and reports.
//!
//! Any part of a URL can be a credential, as a webhook's path or host is. So a URL is shown only in a few forms
//! that cannot hold one, and a long run of letters and digits only if it reads as words. A short password looks
//! like any other word, so it is known by the name that it is given to.

use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};

const MASK: &str = "***";
/// A name that ends in one of these words, such as `--db-pass`, is a secret's.
const LAST_WORDS: [&str; 9] = ["auth", "authorization", "cookie", "creds", "jwt", "pass", "pat", "pw", "pwd"];
/// The same, with or without a break before it, such as `--accessKey`.
const ENDINGS: [&str; 6] = ["token", "key", "keys", "apitokens", "credential", "credentials"];
const ANYWHERE: [&str; 4] = ["secret", "password", "passwd", "passphrase"];
/// The flags that take `name:password`.
const USER_FLAGS: [&str; 4] = ["-u", "-U", "--user", "--proxy-user"];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// The forms in which well-known services issue their tokens.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?-u:\b)(?:hf_[A-Za-z0-9]{17,}|gh[pousr]_[A-Za-z0-9]{16,}|A[KS]IA[A-Z0-9]{16}",
        r"|(?:sk-|glpat-|xox[abp]-|github_pat_|wandb_v1_|AIza)[A-Za-z0-9_-]{16,}|eyJ[A-Za-z0-9_.-]{20,})",
    ))
});
/// What comes before a string in code: `token = `, `environ["KEY"] = `, `("KEY", `, `login(` or `--key `.
static STRING_FOLLOWS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"([A-Za-z0-9_-]+)(?:(?:\\?["'])?\]? *[=:]|\\?["'] *,|\(| ) *[\[(]? *[rbfu]?(\\?["'])"#)
});
/// `scheme://` or `user:password@`, and all that follows.
static ADDRESS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?s)([A-Za-z][A-Za-z0-9+.-]*://).*|([A-Za-z0-9_.-]+:)[^@]*@.*"));
static STARTS_WITH_URL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:[A-Za-z0-9_.+-]+=)?[A-Za-z0-9+.:-]+://"));
/// Places in storage, whose credentials are kept elsewhere, and ports of a machine or a cluster. Closing quotes
/// and brackets may follow.
static HARMLESS_URL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"^(?:(?:env|file|gs|hf|s3)://[A-Za-z0-9_./*{}=-]*|tcp://[A-Za-z0-9_.-]+:[0-9]+",
        r#"|[a-z]+://(?:[a-z0-9-]+|[0-9.]+):[0-9]+/?)["')\],;]*$"#,
    ))
});
static LONG_RUN: LazyLock<Regex> = LazyLock::new(|| pattern("[A-Za-z0-9]{20,}"));
/// Such as `LlamaForSequenceClassification` or `Qwen2ForCausalLM`.
static WORDS: LazyLock<Regex> =
    LazyLock::new(|| pattern("^[A-Z]{0,5}[a-z]*[0-9]?(?:[A-Z][a-z]{2,})*[A-Z]{0,3}$"));
static CAMEL_HUMP: LazyLock<Regex> = LazyLock::new(|| pattern("([a-z0-9])([A-Z])"));

/// What the word before says of this one.
#[derive(Clone, Copy, Default, PartialEq)]
enum Expected {
    #[default]
    Anything,
    Secret,
    /// Secrets, up to the next flag.
    Secrets,
    NameAndPassword,
}

/// The command as it may be shown.
pub fn masked(command: &[OsString]) -> Vec<String> {
    let mask_run = |run: &Captures| if WORDS.is_match(&run[0]) { run[0].to_owned() } else { MASK.into() };
    let mask_runs = |argument: String| {
        // The name of a file that exists, such as a model's revision in a cache, gives access to nothing.
        let value = argument.split_once('=').map_or(&*argument, |(_, value)| value);
        if Path::new(value).exists() { argument } else { LONG_RUN.replace_all(&argument, mask_run).into() }
    };
    with_identifiers(command).into_iter().map(mask_runs).collect()
}

/// The same, but long identifiers stay, since one of them may tell which job a node belongs to.
pub fn with_identifiers(command: &[OsString]) -> Vec<String> {
    let mut expected = Expected::Anything;
    let mask_argument = |argument: &OsString| {
        let argument = argument.to_string_lossy();
        // An argument that is a flag's value is masked whole, though it has spaces.
        if expected != Expected::Anything && !argument.starts_with("--") {
            return mask_next(&argument, &mut expected);
        }
        if let Some((flag, _)) =
            argument.split_once('=').filter(|(flag, _)| is_flag(flag) && names_secret(flag))
        {
            expected = Expected::Anything;
            return format!("{flag}={MASK}");
        }
        // A URL's password may have spaces.
        if STARTS_WITH_URL.is_match(&argument) && argument.contains('@') {
            return mask_next(&argument, &mut expected);
        }
        // Otherwise its words are masked one by one, so that a whole script after `-c` is covered too.
        let mask_piece = |piece: &str| match piece.trim_end() {
            "" => piece.to_owned(),
            word => mask_next(word, &mut expected) + &piece[word.len()..],
        };
        mask_strings(&argument).split_inclusive(char::is_whitespace).map(mask_piece).collect()
    };
    command.iter().map(mask_argument).collect()
}

fn is_flag(word: &str) -> bool {
    word.starts_with('-') && !word.contains(char::is_whitespace)
}

fn mask_next(word: &str, expected: &mut Expected) -> String {
    match std::mem::replace(expected, expected_after(word)) {
        Expected::Secrets if !word.starts_with('-') => {
            *expected = Expected::Secrets;
            MASK.into()
        }
        Expected::Secret | Expected::Secrets if !word.starts_with("--") => MASK.into(),
        Expected::NameAndPassword if word.contains(':') => without_password(word),
        _ => mask_word(word),
    }
}

fn expected_after(word: &str) -> Expected {
    // A flag, or a key in JSON, YAML or an HTTP header.
    let is_name = (word.starts_with('-') || word.ends_with(':')) && !word.contains('=');
    match word {
        "Bearer" | "Basic" => Expected::Secret,
        _ if USER_FLAGS.contains(&word) => Expected::NameAndPassword,
        _ if !is_name || !names_secret(word) => Expected::Anything,
        _ if word.ends_with("keys") || word.ends_with("tokens") => Expected::Secrets,
        _ => Expected::Secret,
    }
}

fn names_secret(name: &str) -> bool {
    let name = CAMEL_HUMP.replace_all(name, "${1}_$2").to_lowercase();
    let words: Vec<&str> =
        name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let joined = words.concat();
    words.last().is_some_and(|last| LAST_WORDS.contains(last))
        || ENDINGS.iter().any(|ending| joined.ends_with(ending))
        || ANYWHERE.iter().any(|word| joined.contains(word))
}

/// Masks the quoted strings in code that are given to a secret's name.
fn mask_strings(code: &str) -> String {
    let (mut masked, mut rest) = (String::new(), code);
    while let Some(found) = STRING_FOLLOWS.captures(rest) {
        let (opening, [name, quote]) = Captures::extract(&found);
        let opened = found.get(0).map_or(0, |whole| whole.end());
        // A bare word before a string, as in `echo key "a"`, gives it no name.
        let is_given = name.starts_with('-') || opening.contains(['=', ':', ',', '(']);
        if is_given && (names_secret(name) || name == "login") {
            let length = rest[opened..].find(quote).unwrap_or(rest.len() - opened);
            masked.extend([&rest[..opened], MASK]);
            rest = &rest[opened + length..];
        } else {
            masked.push_str(&rest[..opened]);
            rest = &rest[opened..];
        }
    }
    masked + rest
}

fn without_password(word: &str) -> String {
    word.split_once(':').map_or(word.into(), |(name, _)| format!("{name}:{MASK}"))
}

fn mask_word(word: &str) -> String {
    if word.starts_with("-u") || word.split_once('=').is_some_and(|(flag, _)| USER_FLAGS.contains(&flag)) {
        return without_password(word);
    }
    // Whatever follows a secret's name goes, even if it looks like an address.
    let in_address = word.find("://").unwrap_or(word.len());
    for (at, _) in word[..in_address].match_indices(['=', ':']).filter(|&(at, _)| at + 1 < word.len()) {
        let name = word[..at].rsplit(['=', ',', ';', '(']).next().unwrap_or_default();
        if names_secret(name) {
            return format!("{}{MASK}", TOKEN.replace_all(&word[..=at], MASK));
        }
    }
    let mask_address = |address: &Captures| {
        let opening = address.get(1).or(address.get(2)).map_or("", |opening| opening.as_str());
        if HARMLESS_URL.is_match(&address[0]) { address[0].to_owned() } else { format!("{opening}{MASK}") }
    };
    TOKEN.replace_all(&ADDRESS.replace(word, mask_address), MASK).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(command: &[&str]) -> String {
        masked(&command.iter().map(OsString::from).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn secrets_go_from_json_headers_and_addresses() {
        assert_eq!(mask(&[r#"{"lr":1,"authToken":"x"}"#]), r#"{"lr":1,"authToken":***"#);
        assert_eq!(mask(&[r#"{"api_key": "x", "lr": 1}"#]), r#"{"api_key": *** "lr": 1}"#);
        assert_eq!(mask(&["-H", "Authorization: Basic eDp5"]), "-H Authorization: *** ***");
        assert_eq!(
            mask(&["--secret-url=https://h/x", "--rdzv-endpoint=h:29500"]),
            "--secret-url=*** --rdzv-endpoint=h:29500"
        );
    }

    #[test]
    fn secrets_go_and_the_rest_stays() {
        assert_eq!(
            mask(&["t.py", "--hub-token", "a b", "--api_key=x", "--max-tokens", "9"]),
            "t.py --hub-token *** --api_key=*** --max-tokens 9"
        );
        assert_eq!(
            mask(&["sh", "-c", "HF_TOKEN=x t.py --password  y z"]),
            "sh -c HF_TOKEN=*** t.py --password  *** z"
        );
        assert_eq!(mask(&["--data=s3://me:pw@host/a@b?sig=1", "hf_train.py"]), "--data=s3://*** hf_train.py");
        assert_eq!(
            mask(&["hf_abcdefghijklmnopqrstuvwxyz", "--use-token", "--fp16"]),
            "*** --use-token --fp16"
        );
    }

    #[test]
    fn every_spelling_of_a_flag_is_masked() {
        for command in [
            &["--auth", "hunter2"][..],
            &["--pass", "hunter2"],
            &["--passphrase", "a hunter2"],
            &["--passphrase=a hunter2"],
            &["--accessKey=hunter2"],
            &["--dbPass", "hunter2"],
            &["--api_keys", "a", "hunter2"],
            &["curl", "-u", "me:hunter2"],
            &["curl", "-ume:hunter2"],
            &["curl", "--user=me:hunter2"],
            &["sh", "-c", "curl -u me:hunter2 x; t.py --password 'a hunter2'"],
        ] {
            assert!(!mask(command).contains("hunter2"), "{}", mask(command));
        }
    }

    #[test]
    fn secrets_go_from_code() {
        for code in [
            "login('hunter2')",
            "wandb.login(key = \"a hunter2\")",
            "import os;os.environ['HF_TOKEN']='hunter2';run()",
            "os.environ.setdefault(\"WANDB_API_KEY\", \"hunter2\")",
            "x = 1\ntoken = 'hunter2'\n",
            "f(['hf_hunter2abcdefghijklmnopq'])",
            "f('http://a/b','ftp://me:hunter2@c')",
        ] {
            let masked = mask(&["python", "-c", code]);
            assert!(!masked.contains("hunter2"), "{masked}");
        }
        assert_eq!(mask(&["token = 'a b'; train('c')"]), "token = '***'; train('c')");
    }

    #[test]
    fn no_part_of_an_unknown_url_or_of_a_long_code_is_shown() {
        for argument in [
            "postgresql://me:hunter2/x@db/runs",
            "--db=postgresql://me:hunter2?x@db",
            "redis://me:6379/hunter2@db",
            "tcp://me:1 hunter2@db:1",
            "jdbc:mysql://db;pwd2=hunter2",
            "me:hunter2@tcp(db:3306)/runs",
            "https://hooks.chat.example/services/T0/B0/hunter2",
            "https://hunter2.requests.example",
            "hooks.chat.example/services/T0/B0/hunter2XXXXXXXXXXXXXXXXX",
            "f('s3://a/b','https://c.example/hunter2')",
            "s3://bucket/data?signature=hunter2",
            "--run=0123456789abcdef0123hunter2",
        ] {
            assert!(!mask(&[argument]).contains("hunter2"), "{}", mask(&[argument]));
        }
    }

    #[test]
    fn an_ordinary_command_is_untouched() {
        let command = "python -u hf_train_large_model_v2.py --author me --passes 3 --bypass 1 --tokenizer t5 \
                       --max_new_tokens 9 --rdzv-endpoint h:7 --init tcp://10.0.0.1:29500 env:// \
                       --data=s3://bucket/train-{0..9}.tar Qwen2ForSequenceClassification -c print('task-abcdefghijklmnopqrstuvwxyz')";
        assert_eq!(mask(&command.split(' ').collect::<Vec<_>>()), command);
    }
}
